/* Coded panels in a compact form (compact.h), which the CPU and a GPU both read.
 *
 * Without a grid, a block is as in panel_format.h, but a run has only 2 or 3 lines. With 2, each holds two ordinary
 * lines, the second 2 bits up. With 3, the fourth ordinary line lies in the top bits of their nibbles.
 *
 * With a grid, the block's scales are followed by these lines. Points go in pairs, one to each half of a word.
 *   Indices     The low bytes of two pairs a line. Then each higher bit, for eight of those lines in one, and in the
 *               same byte as the index.
 *   Signs       A line for each run: bit i of a nibble is for that nibble of the run's line i. Or a bit for each point.
 *   Sub-scales  (sub-scale - 1) / 2, a nibble for each run. With even signs, the first of a run takes the place of its
 *               top nibble of signs. With one sign for the run, that is the nibble's top bit. */
#pragma once

#include "backend/compact.h"
#include "backend/panel_format.h"

enum { EACH_NIBBLE = 0x11111111, GRID_BLOCK = 256 };

/* Of a block of a form with a grid, as words of 32 bits: */
PANEL_INLINE int compact_index_words(const struct compact *form)
{
    return GRID_BLOCK / form->point_columns * form->index_bits / 32;
}

PANEL_INLINE int compact_sign_words(const struct compact *form)
{
    return form->signs == SIGNS_BY_RUN ? 0 : form->signs == SIGNS_BY_POINT ? 1 : 8;
}

/* A sub-scale takes 4 bits, and even signs leave room for one in each run. */
PANEL_INLINE int compact_sub_words(const struct compact *form)
{
    return form->run_subs - (form->signs == SIGNS_EVEN);
}

PANEL_INLINE int compact_words(const struct compact *form)
{
    return compact_index_words(form) + compact_sign_words(form) + compact_sub_words(form);
}

/* Without a form, it is an ordinary block. */
PANEL_INLINE int stored_block_bytes(const struct compact *form, struct layout coding)
{
    if (!form)
        return block_bytes(coding);
    if (form->grid)
        return HALVES_BYTES + compact_words(form) * LINE_BYTES;
    return codes_offset(coding) + block_runs(coding) * form->size_bits * LINE_BYTES;
}

PANEL_INLINE int point_pairs(const struct compact *form)
{
    return GRID_BLOCK / form->point_columns / 2;
}

/* Where in each half of a word a pair's higher bits lie. */
PANEL_INLINE int high_index_shift(int pair)
{
    return pair % 2 * 8 + pair / 2 % 8;
}

/* The line that holds bit 8 + `bit` of a pair's indices. */
PANEL_INLINE int high_index_line(const struct compact *form, int bit, int pair)
{
    return point_pairs(form) / 2 + bit * (point_pairs(form) / 16) + pair / 16;
}

/* The layouts in which loaders present each form. A GPU's kernels have no code for the other pairs. */
PANEL_INLINE bool fits_form(enum layout_id id, struct compact form)
{
    if (form.point_columns == 8)
        return id == LAYOUT_4_IQ2_256;
    if (form.point_columns == 4)
        return id == (form.signs == SIGNS_EVEN ? LAYOUT_4_IQ3_256 : LAYOUT_4_ODD_256);
    return form.offset ? id == LAYOUT_4_ZERO_256 : id == LAYOUT_4_MIN_32 || id == LAYOUT_4_MIN_64;
}
