/* Compact panels (compact_panel.h) to ordinary ones, for any vector type. byte_permutes.h has faster ways to some of
 * the steps. */
#pragma once

#include "backend/cpu/compact_panel.h"
#include "backend/cpu/kernels/vector.h"

INLINE void store_line(uint8_t *lines, int line, int vector, ivec words)
{
    memcpy(lines + line * LINE_BYTES + vector * LANES * 4, &words, sizeof words);
}

INLINE void expand_sizes(const struct compact *form, const uint8_t *from, uint8_t *to, int v)
{
    uint32_t offset = (uint32_t)form->offset * EACH_NIBBLE;
    ivec fourth = {0};
    UNROLLED (line, form->size_bits) {
        ivec words = load_line(from, line, v);
        if (form->size_bits == 2) {
            store_line(to, 2 * line, v, (words & 3 * EACH_NIBBLE) + offset);
            store_line(to, 2 * line + 1, v, (words >> 2 & 3 * EACH_NIBBLE) + offset);
        } else {
            store_line(to, line, v, (words & 7 * EACH_NIBBLE) + offset);
            fourth |= words >> (3 - line) & (uint32_t)EACH_NIBBLE << line;
        }
    }
    if (form->size_bits == 3)
        store_line(to, 3, v, fourth + offset);
}

/* The two pairs of points whose indices' low bytes are a line. */
INLINE void look_up_line(const struct compact *form, const struct shuffled_grid *grid, const uint8_t *lines, int line,
                         int v, ivec pairs[2])
{
#ifdef HAS_BYTE_PERMUTES
    if (1 << form->index_bits <= MAX_PERMUTED_BYTES) {
        look_up_by_bytes(form, grid, lines, line, v, pairs);
        return;
    }
#endif
    UNROLLED (i, 2) {
        int pair = 2 * line + i;
        ivec indices = load_line(lines, line, v) >> i * 8 & 0x00ff00ff;
        UNROLLED (bit, form->index_bits - 8)
            indices |= (load_line(lines, high_index_line(form, bit, pair), v) >> high_index_shift(pair) & 0x00010001)
                       << (8 + bit);
        pairs[i] = ivec_look_up_halves(grid->points, 1 << form->index_bits, indices);
    }
}

#ifndef HAS_BYTE_PERMUTES
enum { RUNS_UNROLLED = 1 };

/* One of a pair of points of eight, with a size in the low bits of each nibble. */
INLINE ivec spread_point(ivec pair, int i)
{
    return i ? pair >> 16 | (pair >> 2 & 0xffff0000) : (pair & 0xffff) | (pair << 14 & 0xffff0000);
}

/* 7 in each nibble whose bit i is set, and 8 in the others. */
INLINE ivec sevens_and_eights(ivec bits, int i)
{
    return 8u * EACH_NIBBLE - (bits >> i & EACH_NIBBLE);
}
#endif

/* The sizes of a run's four lines. */
INLINE void look_up_run(const struct compact *form, const struct shuffled_grid *grid, const uint8_t *lines, int run,
                        int v, ivec sizes[4])
{
    ivec pairs[4];
    int run_lines = RUN / form->point_columns / 4;
    UNROLLED (i, run_lines)
        look_up_line(form, grid, lines, run * run_lines + i, v, pairs + 2 * i);
    UNROLLED (i, 4) {
        if (form->point_columns == 8) {
            sizes[i] = spread_point(pairs[i / 2], i % 2) & 3 * EACH_NIBBLE;
        } else { /* the first point's odd nibbles change places with the second's even ones */
            ivec swapped = (pairs[i] ^ pairs[i] >> 12) & 0xf0f0;
            sizes[i] = pairs[i] ^ swapped ^ swapped << 12;
        }
    }
}

/* Gives the top nibble the value that makes each of the four sums of signs even. */
INLINE ivec complete_signs(ivec signs)
{
    ivec sums = signs << 4;
    sums ^= sums << 16;
    sums ^= sums << 8;
    sums ^= sums << 4;
    return (signs & 0x0fffffff) | (sums & 0xf0000000);
}

/* The codes of a run's line i if its sizes were 0. No size shares a bit with the offset, which is 8 wherever each
 * column has a sign. */
INLINE ivec signed_offsets(const struct compact *form, ivec signs, int i)
{
    if (form->signs == SIGNS_BY_POINT || form->signs == SIGNS_BY_RUN)
        return -(signs >> (form->signs == SIGNS_BY_RUN ? 3 : i) & 1) ^ (uint32_t)form->offset * EACH_NIBBLE;
    return sevens_and_eights(signs, i);
}

/* Each run of each vector asks for its share of a block, since a burst of prefetches would stall the loads. */
INLINE void prefetch_share(const uint8_t *ahead, int run_bytes, int run, int runs, int v)
{
    int share = DIVIDE_UP(run_bytes, PANEL_VECTORS);
    prefetch(ahead + (v * runs + run) * share, share);
}

INLINE void expand_points(const struct compact *form, const struct shuffled_grid *grid, const uint8_t *lines,
                          uint8_t *out, int v, const uint8_t *ahead)
{
    int group = form->point_columns == 8 ? RUN / 2 : RUN;
    const uint8_t *sign_lines = lines + compact_index_words(form) * LINE_BYTES;
    const uint8_t *sub_lines = sign_lines + compact_sign_words(form) * LINE_BYTES;
    bool even = form->signs == SIGNS_EVEN, by_column = even || form->signs == SIGNS_BY_COLUMN;
    uint8_t *code_lines = out + SLAB / group / 4 * LINE_BYTES;
    ivec sub_bytes = {0};
#pragma GCC unroll RUNS_UNROLLED
    for (int run = 0; run < SLAB / RUN; run++, code_lines += 4 * LINE_BYTES) {
        prefetch_share(ahead, (HALVES_BYTES + compact_words(form) * LINE_BYTES) / (SLAB / RUN), run, SLAB / RUN, v);
        /* Where one sign serves a run, there is no line of signs, and this reads the sub-scales' line. */
        ivec signs = by_column ? load_line(sign_lines, run, v) : load_line(sign_lines, 0, v) >> 4 * run;
        ivec first =
            even ? signs >> 28 : load_line(sub_lines, 0, v) >> 4 * run & (form->signs == SIGNS_BY_RUN ? 7 : 15);
        ivec second = form->run_subs == 2 ? load_line(sub_lines, !even, v) >> 4 * run & 15 : first;
        if (group == RUN)
            sub_bytes = sub_bytes >> 8 | first << 25;
        else
            sub_bytes = sub_bytes >> 16 | first << 17 | second << 25;
        store_line(out, run * RUN / group / 4, v, sub_bytes | 0x01010101);

        ivec sizes[4];
        look_up_run(form, grid, lines, run, v, sizes);
        signs = even ? complete_signs(signs) : signs;
        UNROLLED (i, 4)
            store_line(code_lines, i, v, sizes[i] ^ signed_offsets(form, signs, i));
    }
}

/* `form` is a constant. Only the vectors from `first` to `end` of each line are expanded. */
INLINE void expand_form(const struct compact *form, struct expansion e, int first, int end)
{
    struct layout coding = layouts[e.layout];
    int from_bytes = stored_block_bytes(form, coding), header = form->grid ? HALVES_BYTES : codes_offset(coding);
    int to_bytes = block_bytes(coding), runs = block_runs(coding), run_bytes = form->size_bits * LINE_BYTES;
    assert(!form->grid || coding.group == (form->point_columns == 8 ? RUN / 2 : RUN));
    for (int block = 0; block < e.blocks; block++, e.from += from_bytes, e.ahead += from_bytes, e.to += to_bytes) {
        for (int at = 0; at < header; at += CACHE_LINE)
            memcpy(e.to + at, e.from + at, CACHE_LINE);
        for (int v = first; v < end; v++) {
            if (form->grid)
                expand_points(form, e.grid, e.from + header, e.to + header, v, e.ahead);
            for (int run = 0; !form->grid && run < runs; run++) {
                prefetch_share(e.ahead + header, run_bytes, run, runs, v);
                expand_sizes(form, e.from + header + run * run_bytes, e.to + header + run * 4 * LINE_BYTES, v);
            }
        }
    }
}

INLINE void expand_vectors(const struct expansion *expansion, int first, int end)
{
#define EXPAND_CASE(id, ...)                                                                                           \
    if (expansion->form == &compacts[id]) {                                                                            \
        static const struct compact constant = {__VA_ARGS__};                                                          \
        expand_form(&constant, *expansion, first, end);                                                                \
    }
    COMPACT_FORMS(EXPAND_CASE)
}
