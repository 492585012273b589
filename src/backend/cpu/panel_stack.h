/* What the CPU and a GPU's kernels hand each other: panels (backend/panel_format.h), and choices of experts. */
#pragma once

#include "backend/layout.h"

enum { CHOICE_STRIDE = 16 }; /* a row's chosen experts, then the shared one */

struct expert_choice {
    int32_t index; /* an expert, or the sorted row that holds this row's copy for it */
    float weight;
};

/* One matrix, or one for each expert. */
struct panel_stack {
    const uint8_t *panels;
    const float *row_scales, *biases; /* for each lane of each panel, or NULL */
    size_t panel_bytes;
    enum layout_id layout;
    int panel_count;               /* of one matrix */
    const struct compact *compact; /* or NULL */
};

/* The sizes of a source that is a stack of so many, with no memory yet. */
struct panel_stack panel_stack_plan(const struct matrix_source *source, int stack);

/* Packs one panel, counted through the whole stack. It also fills in the lanes' scales and biases, if there are any. */
void panel_stack_pack(const struct matrix_source *source, int stack, int panel, uint8_t *bytes, float *row_scales,
                      float *biases);
