/* Coded panels in a compact form (backend/compact.h). kernels/expand.h turns one back into an ordinary panel.
 *
 * Without a grid, a block is as in packed.h, but a run has only 2 or 3 lines. With 2, each holds two ordinary lines,
 * the second 2 bits up. With 3, the fourth ordinary line lies in the top bits of their nibbles.
 *
 * With a grid, the block's scales are followed by these lines. Points go in pairs, one to each half of a word.
 *   Indices     The low bytes of two pairs a line. Then each higher bit, for eight of those lines in one, and in the
 *               same byte as the index.
 *   Signs       A line for each run: bit i of a nibble is for that nibble of the run's line i. Or a bit for each point.
 *   Sub-scales  (sub-scale - 1) / 2, a nibble for each run. With even signs, the first of a run takes the place of its
 *               top nibble of signs. With one sign for the run, that is the nibble's top bit. */
#pragma once

#include <stdalign.h>

#include "backend/compact.h"
#include "backend/cpu/packed.h"

enum {
    EACH_NIBBLE = 0x11111111,
    MAX_POINTS = 2048,
    MAX_EXPANDED_SLAB = (SLAB / RUN + SLAB / 8) * LINE_BYTES, /* blocks of 32 with mins take the most */
};

/* Without a form, it is an ordinary block. */
INLINE int stored_block_bytes(const struct compact *form, struct layout coding)
{
    if (!form)
        return block_bytes(coding);
    if (form->grid)
        return HALVES_BYTES + compact_words(form) * LINE_BYTES;
    return codes_offset(coding) + block_runs(coding) * form->size_bits * LINE_BYTES;
}

INLINE int point_pairs(const struct compact *form)
{
    return SLAB / form->point_columns / 2;
}

/* Where in each half of a word a pair's higher bits lie. */
INLINE int high_index_shift(int pair)
{
    return pair % 2 * 8 + pair / 2 % 8;
}

/* The line that holds bit 8 + `bit` of a pair's indices. */
INLINE int high_index_line(const struct compact *form, int bit, int pair)
{
    return point_pairs(form) / 2 + bit * (point_pairs(form) / 16) + pair / 16;
}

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
