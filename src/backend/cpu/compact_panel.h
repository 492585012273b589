/* Packing coded panels in a compact form (backend/compact_format.h). kernels/expand.h turns one back into an ordinary
 * panel. */
#pragma once

#include <stdalign.h>

#include "backend/compact_format.h"
#include "backend/cpu/packed.h"

enum {
    MAX_POINTS = 2048,
    MAX_EXPANDED_SLAB = (SLAB / RUN + SLAB / 8) * LINE_BYTES, /* blocks of 32 with mins take the most */
};

/* Packs the codes of the block that starts at `column`, and with a grid its sub-scales too. */
void compact_pack_block(const struct compact *form, struct layout coding, const struct matrix_row *row, int column,
                        uint8_t *block, int lane);

/* A grid with each point's sizes in the order from which expand.h reaches a line's nibbles soonest. */
struct shuffled_grid {
    alignas(64) uint16_t points[MAX_POINTS + 32];
    uint8_t bytes[2][MAX_POINTS]; /* the low ones of the points, and the high */
};

const struct shuffled_grid *compact_shuffled_grid(const struct compact *form);

/* Whole blocks of a panel, from a compact form to the ordinary one. */
struct expansion {
    const struct compact *form;
    const struct shuffled_grid *grid;
    enum layout_id layout;
    const uint8_t *from;
    uint8_t *to;
    int blocks;
    const uint8_t *ahead; /* as many bytes as it reads, which it prefetches on the side */
};

typedef void expand_function(const struct expansion *expansion);
