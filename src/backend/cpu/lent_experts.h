/* Routed experts that a CPU back end holds for a GPU's layer. It computes them for a few rows, and for many it shows
 * their panels (packed.h), so that the GPU can repeat its arithmetic. */
#pragma once

#include "backend/backend.h"

enum { CHOICE_STRIDE = 16 }; /* a row's chosen experts, then the shared one */

struct expert_choice {
    int32_t index; /* an expert, or the sorted row that holds this row's copy for it */
    float weight;
};

enum stack_role { STACK_GATE, STACK_UP, STACK_DOWN, STACK_ROLES };

struct panel_stack {
    const uint8_t *panels;
    const float *row_scales; /* for each lane of each panel, or NULL */
    size_t bytes, scale_bytes, panel_bytes;
    enum layout_id layout;
    int rows, columns, panel_count; /* of one expert; `rows` is 0 for an absent gate */
    int sub_scales_offset, codes_offset, run_bytes, block_bytes;
    bool paged;
};

struct lent_experts;

/* The back end owns the result, and then needs a `reserve` for the most rows that it will be given. */
struct lent_experts *lent_experts_load(struct backend *cpu, const struct experts_spec *spec, struct error *err);

struct panel_stack lent_experts_stack(const struct lent_experts *lent, enum stack_role role);

/* Makes a paged stack whole, until the back end's next work. */
void lent_experts_fetch(struct lent_experts *lent, enum stack_role role);

/* Each choice's index goes in as an expert, and comes out as the row of `output` that has its result.
 * Input and output rows are `stride` apart, which is a multiple of 32. */
void lent_experts_run(struct lent_experts *lent, int rows, float *input, struct expert_choice *choices, float *output,
                      size_t stride);
