/* Packs a stack of matrices into panels for a GPU, a stretch at a time, so that it is never whole in main memory. */
#pragma once

#include "backend/cpu/panel_stack.h"
#include "base/pool.h"

struct panel_packing {
    const struct matrix_source *source;
    int stack;
    struct panel_stack sizes;
    int packed, total;          /* panels */
    float *row_scales, *biases; /* for each lane of each panel */
};

struct panel_packing panel_packing_start(const struct matrix_source *source, int stack);
void panel_packing_free(struct panel_packing *packing);

/* Packs the next `count` panels, and releases their rows of the source. */
void panel_packing_next(struct panel_packing *packing, int count, uint8_t *staging, struct pool *pool);
