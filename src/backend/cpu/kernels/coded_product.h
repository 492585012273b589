/* Coded panels times int8 rows, for any vector type with a dot product of bytes.
 *
 * A lane owns an output, and a quad of inputs is broadcast to all lanes. A few rows unpack the codes in registers;
 * many rows share a copy of the slab that is expanded to bytes in the L1 cache.
 *
 * Some cores read several places at once faster than one. There, while the rows fit one tile, a product's panels are
 * cut into as many as four streams, which take turns slab by slab. */
#pragma once

#include "backend/cpu/kernels/coded_slab.h"

enum {
    TILE_ROWS = 4,
    TILE_VECTORS = LANES == 4 ? 4 : 2,
    MAX_TILE_VECTORS = 4,
    EXPAND_FROM_ROWS = 12,
    STREAMS = 4,
    WIDE_DOTS = LANES == 16 && !NARROW_SUMS, /* AVX-512 VNNI */
    STAGE_DISTANCE = 1024,
};

INLINE bool fills_a_byte(struct layout coding)
{
    return coding.bits == 8 || coding.zero == 128;
}

/* Narrow sums would overflow on whole bytes, so those go in two planes: the high nibbles, then the low. */
INLINE int plane_count(struct layout coding)
{
    return NARROW_SUMS && fills_a_byte(coding) ? 2 : 1;
}

/* The quads between two widenings. Each half of a narrow lane must end within int16: sixteen products of 127 and
 * a value up to 16, or eight with one up to 32. It may wrap on the way there. */
INLINE int span_quads(struct layout coding)
{
    return NARROW_SUMS && coding.bits == 5 && !coding.zero ? 4 : MIN(coding.group, RUN) / 4;
}

/* The four places that are being prefetched: `first`, and that plus either gap or both. Each run of each tile moves
 * them on a little, so that memory is kept evenly busy. */
struct ahead {
    const uint8_t *first;
    size_t near_gap, far_gap;
};

struct slab {
    struct slab_scales scales;
    ivec expanded[1 + NARROW_SUMS][SLAB_QUADS][PANEL_VECTORS];
    uint8_t table[16];
    const uint8_t *bytes;
    int blocks;
    struct ahead ahead;
    int ahead_step;
    enum read_pattern pattern;
};

INLINE ivec read_plane(struct layout coding, const struct slab *slab, const uint8_t *lines, int plane, int quad, int v)
{
    ivec codes = read_quad(coding, slab->table, lines, quad, v);
    if (plane_count(coding) == 2)
        return (plane ? codes : codes >> 4) & each_byte(15);
    return SIGNED_CODES && fills_a_byte(coding) ? codes ^ each_byte(128) : codes;
}

INLINE void expand(struct layout coding, struct slab *slab)
{
    for (int run = 0; run < slab->blocks * block_runs(coding); run++) {
        const uint8_t *lines = run_lines(coding, slab->bytes, run);
        for (int v = 0; v < PANEL_VECTORS; v++)
            UNROLLED (quad, run_columns(coding) / 4)
                UNROLLED (plane, plane_count(coding))
                    slab->expanded[plane][run * run_columns(coding) / 4 + quad][v] =
                        read_plane(coding, slab, lines, plane, quad, v);
    }
}

/* All but `first_vector` are constants. */
struct tile {
    struct layout coding;
    int rows, vectors;
    bool expanded;
    bool staged; /* see READ_STAGED */
    int first_vector;
};

typedef ivec tile_sums[TILE_ROWS][MAX_TILE_VECTORS];

/* Quads of one run and plane whose products are summed before they are widened. They lie in one group. */
struct span {
    int run, plane, first_quad;
    int first_column;
    int group; /* in the slab, where a group that is longer than a run counts once for each */
    struct ahead ahead;
    const uint8_t *lines; /* of the run */
};

/* A run's prefetches are spread over its quads, since a burst of them stalls the loads behind it. */
INLINE void prefetch_for_quad(struct tile tile, struct span span, int i)
{
    int bytes = block_bytes(tile.coding) / block_runs(tile.coding) * tile.vectors / PANEL_VECTORS;
    int lines = tile.expanded ? 1 : ROUND_UP(DIVIDE_UP(bytes, CACHE_LINE), tile.staged ? 1 : STREAMS),
        quads = run_columns(tile.coding) / 4;
    UNROLLED (line, lines) {
        if (line * quads * plane_count(tile.coding) / lines != span.plane * quads + span.first_quad + i)
            continue;
        if (tile.staged) {
            prefetch(span.ahead.first + line * CACHE_LINE, CACHE_LINE);
            __builtin_prefetch(span.lines + STAGE_DISTANCE + line * CACHE_LINE);
        } else {
            prefetch(span.ahead.first + line % 2 * span.ahead.near_gap + line / 2 % 2 * span.ahead.far_gap +
                         line / STREAMS * CACHE_LINE,
                     CACHE_LINE);
        }
    }
}

INLINE ivec span_codes(struct tile tile, const struct slab *slab, struct span span, int i, int v)
{
    int vector = tile.first_vector + v;
    if (tile.expanded)
        return slab->expanded[span.plane][span.run * (run_columns(tile.coding) / 4) + span.first_quad + i][vector];
    return read_plane(tile.coding, slab, span.lines, span.plane, span.first_quad + i, vector);
}

INLINE const int8_t *span_inputs(const struct input_slab *input, struct span span, int i)
{
    return input->codes + span.first_column + i * 4;
}

/* Whether its sums start from an offset, to make up for the zero of the codes or for reading them as signed. */
INLINE bool span_has_offset(struct layout coding, struct span span)
{
    return SIGNED_CODES && fills_a_byte(coding) ? !coding.zero : span.plane == 0 && coding.zero;
}

INLINE ivec span_offset(struct layout coding, const struct input_slab *input, struct span span)
{
    ivec sum = ivec_load_splat(&input->parts[span.group].sum);
    return coding.zero ? sum : sum * 128;
}

#ifdef HAS_SQUARE_DOT
INLINE void sum_span_by_squares(struct tile tile, const struct slab *slab, const struct input_slab *input,
                                struct span span, tile_sums partials)
{
    struct squares sums[TILE_ROWS / 2][MAX_TILE_VECTORS] = {0};
    UNROLLED (i, span_quads(tile.coding))
        prefetch_for_quad(tile, span, i);
    UNROLLED (i, span_quads(tile.coding) / 2)
        UNROLLED (v, tile.vectors)
            UNROLLED (pair, tile.rows / 2)
                sums[pair][v] = squares_dot(
                    sums[pair][v], span_codes(tile, slab, span, 2 * i, v), span_codes(tile, slab, span, 2 * i + 1, v),
                    span_inputs(input + 2 * pair, span, 2 * i), span_inputs(input + 2 * pair + 1, span, 2 * i));
    UNROLLED (r, tile.rows)
        UNROLLED (v, tile.vectors)
            partials[r][v] =
                squares_row(sums[r / 2][v], r % 2) +
                (span_has_offset(tile.coding, span) ? span_offset(tile.coding, input + r, span) : ivec_splat(0));
}
#endif

INLINE void sum_span(struct tile tile, const struct slab *slab, const struct input_slab *input, struct span span,
                     tile_sums partials)
{
#ifdef HAS_SQUARE_DOT
    if (tile.rows % 2 == 0) {
        sum_span_by_squares(tile, slab, input, span, partials);
        return;
    }
#endif
    UNROLLED (i, span_quads(tile.coding)) {
        ivec codes[MAX_TILE_VECTORS];
        prefetch_for_quad(tile, span, i);
        UNROLLED (v, tile.vectors)
            codes[v] = span_codes(tile, slab, span, i, v);
        UNROLLED (r, tile.rows) {
            ivec inputs = ivec_load_splat(span_inputs(input + r, span, i));
            UNROLLED (v, tile.vectors) {
                if (i > 0)
                    partials[r][v] = ivec_dot_bytes(partials[r][v], codes[v], inputs);
                else if (span_has_offset(tile.coding, span))
                    partials[r][v] = ivec_dot_bytes(span_offset(tile.coding, input + r, span), codes[v], inputs);
                else
                    partials[r][v] = ivec_first_dot_bytes(codes[v], inputs);
            }
        }
    }
}

INLINE ivec widen(struct tile tile, const struct slab *slab, struct span span, int v, ivec total, ivec partial)
{
    bool has_sub_scales = tile.coding.block == SLAB;
    ivec factor = has_sub_scales ? slab->scales.sub_scales[span.group][tile.first_vector + v] : ivec_splat(0x00010001);
    if (!NARROW_SUMS)
        return total + (has_sub_scales ? partial * factor : partial);
    if (plane_count(tile.coding) == 2 && span.plane == 0)
        factor = factor << 4 & 0xfff0fff0;
    return ivec_dot_halves(total, partial, factor);
}

INLINE bool splits_nibbles(struct tile tile)
{
    return WIDE_DOTS && tile.rows == 1 && tile.coding.bits == 4 && tile.coding.has_min && tile.coding.block == SLAB;
}

/* One row spends more on unpacking than on products. So high nibbles stay where they are, in a sum of their own that is
 * 16 times too large. Each true sum has 16 products, so it fits int16, and one instruction scales and adds it. */
INLINE void add_nibbles(struct tile tile, const struct slab *slab, const struct input_slab *input, struct span span,
                        tile_sums totals)
{
    ivec sums[2][MAX_TILE_VECTORS] = {0};
    UNROLLED (i, RUN / 4) {
        prefetch_for_quad(tile, span, i);
        ivec inputs = ivec_load_splat(span_inputs(input, span, i));
        UNROLLED (v, tile.vectors) {
            ivec codes = load_line(span.lines, i / 2, tile.first_vector + v) & each_byte(i % 2 ? 0xf0 : 0x0f);
            sums[i % 2][v] = ivec_dot_bytes(sums[i % 2][v], codes, inputs);
        }
    }
    UNROLLED (v, tile.vectors) {
        ivec sub_scale = slab->scales.sub_scales[span.group][tile.first_vector + v];
        totals[0][v] = ivec_dot_halves(totals[0][v], sums[0][v], sub_scale);
        totals[0][v] = ivec_dot_halves(totals[0][v], sums[1][v] >> 4, sub_scale);
    }
}

INLINE void add_span(struct tile tile, const struct slab *slab, const struct input_slab *input, int run, int plane,
                     int first_quad, struct ahead ahead, tile_sums totals)
{
    int columns = run_columns(tile.coding), group = MIN(tile.coding.group, RUN);
    struct span span = {run,
                        plane,
                        first_quad,
                        run * columns + first_quad * 4,
                        run * (columns / group) + first_quad * 4 / group,
                        ahead,
                        run_lines(tile.coding, slab->bytes, run)};
    if (splits_nibbles(tile)) {
        add_nibbles(tile, slab, input, span, totals);
        return;
    }
    tile_sums partials;
    sum_span(tile, slab, input, span, partials);
    UNROLLED (r, tile.rows)
        UNROLLED (v, tile.vectors)
            totals[r][v] = widen(tile, slab, span, v, totals[r][v], partials[r][v]);
}

INLINE void multiply_tile(struct tile tile, struct slab *slab, const struct input_slab *input, float *sums)
{
    struct layout coding = tile.coding;
    int runs = block_runs(coding), blocks = coding.block == SLAB ? 1 : slab->blocks;
    struct ahead ahead = slab->ahead;
    for (int block = 0; block < blocks; block++) {
        tile_sums totals = {0};
#pragma GCC unroll 1
        for (int run = block * runs; run < (block + 1) * runs; run++, ahead.first += slab->ahead_step)
            UNROLLED (plane, plane_count(coding))
                UNROLLED (span, run_columns(coding) / 4 / span_quads(coding))
                    add_span(tile, slab, input, run, plane, span * span_quads(coding), ahead, totals);
        UNROLLED (r, tile.rows)
            UNROLLED (v, tile.vectors) {
                float *sum = sums + r * PANEL + (tile.first_vector + v) * LANES;
                vec_store(sum, add_block(coding, &slab->scales, block, tile.first_vector + v, totals[r][v], input + r,
                                         vec_load(sum)));
            }
    }
    slab->ahead.first = ahead.first;
}

INLINE int tile_vectors(int rows)
{
    return rows == 1 ? MIN(MAX_TILE_VECTORS, PANEL / LANES) : TILE_VECTORS;
}

INLINE void multiply_rows(struct layout coding, int rows, bool expanded, struct slab *slab,
                          const struct input_slab *input, float *sums)
{
#pragma GCC unroll 1
    for (int first = 0; first < PANEL_VECTORS; first += tile_vectors(rows))
        multiply_tile((struct tile){coding, rows, tile_vectors(rows), expanded, false, first}, slab, input, sums);
}

INLINE void multiply_slab(struct layout coding, int rows, struct slab *slab, const struct input_slab *input,
                          float *sums)
{
    bool expanded = rows >= EXPAND_FROM_ROWS;
    read_scales(coding, NARROW_SUMS, slab->bytes, slab->blocks, &slab->scales);
    if (WIDE_DOTS && rows == 1 && slab->pattern == READ_STAGED) {
        multiply_tile((struct tile){coding, 1, PANEL_VECTORS, .staged = true}, slab, input, sums);
        return;
    }
    if (expanded)
        expand(coding, slab);
    for (; rows >= TILE_ROWS; rows -= TILE_ROWS, input += TILE_ROWS, sums += TILE_ROWS * PANEL) {
        if (expanded)
            multiply_rows(coding, TILE_ROWS, true, slab, input, sums);
        else
            multiply_rows(coding, TILE_ROWS, false, slab, input, sums);
    }
    if (rows == 3)
        multiply_rows(coding, 3, false, slab, input, sums);
    else if (rows == 2)
        multiply_rows(coding, 2, false, slab, input, sums);
    else if (rows == 1)
        multiply_rows(coding, 1, false, slab, input, sums);
}

INLINE void claim_destination(const struct coded_product *p, int panel, int first_row, int rows)
{
    for (int row = first_row; p->destination && row < MIN(first_row + rows, p->rows); row++)
        claim_row(p->destination + (size_t)row * p->destination_stride + panel * PANEL);
}

/* Each stream has `length` panels, and follows the one before. */
INLINE void multiply_streams(struct layout coding, const struct coded_product *p, int streams, int length,
                             struct slab *slab)
{
    alignas(CACHE_LINE) uint8_t room[MAX_EXPANDED_SLAB];
    bool compact = coding.bits == 4 && p->compact;
    int stored_block = stored_block_bytes(compact ? p->compact : NULL, coding);
    size_t stored_slab = (size_t)(SLAB / coding.block) * (size_t)stored_block;
    size_t panel_bytes = (size_t)(p->columns / coding.block) * (size_t)stored_block, gap = (size_t)length * panel_bytes;
    int slabs = DIVIDE_UP(p->columns, SLAB), claimed_rows = DIVIDE_UP(p->rows, slabs);
    int tiles = DIVIDE_UP(p->rows, TILE_ROWS) * (PANEL_VECTORS / tile_vectors(p->rows));
    int step = DIVIDE_UP(stored_block, tiles * block_runs(coding));
    slab->ahead_step = DIVIDE_UP(step, streams);
    slab->ahead.near_gap = streams == STREAMS ? 2 * gap : (size_t)step / STREAMS;
    slab->ahead.far_gap = streams > 1 ? gap : (size_t)step / 2;
    /* One stream stays whole slabs ahead, so that its prefetches leave the panels exactly at their end. */
    size_t distance = streams == 1 ? ROUND_UP(PREFETCH_DISTANCE, stored_slab) : (size_t)(PREFETCH_DISTANCE / streams);
    const uint8_t *next = streams == 1 && p->next ? p->next : p->panel + (size_t)streams * gap;
    memset(p->sums, 0, (size_t)(streams * length * p->rows) * PANEL * sizeof(float));
    for (int turn = 0; turn < length; turn++) {
        for (int i = 0; i < slabs; i++) {
            size_t at = (size_t)turn * panel_bytes + (size_t)i * stored_slab;
            /* The distance is from the slab's end, since small blocks' scales are all read first. Past their own ends,
             * the streams go on to where those of a next product would begin. */
            size_t ahead = at + stored_slab + distance;
            const uint8_t *first_ahead = slab->ahead.first = ahead < gap ? p->panel + ahead : next + (ahead - gap);
            slab->blocks = coding.block == SLAB ? 1 : MIN(SLAB, p->columns - i * SLAB) / coding.block;
#pragma GCC unroll 1
            for (int stream = 0, panel = turn; stream < streams; stream++, panel += length) {
                slab->bytes = p->panel + (size_t)stream * gap + at;
                /* Without a grid an expansion is so short that its prefetches would come as a burst. */
                if (compact)
                    slab->bytes =
                        ordinary_blocks(p, slab->bytes, slab->blocks,
                                        p->compact->grid ? first_ahead + (size_t)stream * gap : slab->bytes, room);
                claim_destination(p, panel, i * claimed_rows, claimed_rows);
                multiply_slab(coding, p->rows, slab, p->input + (size_t)i * p->input_stride,
                              p->sums + panel * p->rows * PANEL);
            }
        }
    }
}

INLINE void multiply_panels(enum layout_id layout, const struct coded_product *p)
{
    struct slab slab;
    read_table(layout, slab.table);
    slab.pattern = p->pattern;
    int streams = p->rows <= TILE_ROWS && p->pattern == READ_STREAMS ? STREAMS : 1;
    for (int done = 0; done < p->panels; streams /= 2) {
        struct coded_product rest = one_panel(coding_of(layout), *p, done);
        int length = (p->panels - done) / streams;
        if (length)
            multiply_streams(coding_of(layout), &rest, streams, length, &slab);
        done += streams * length;
    }
}

#include "backend/cpu/kernels/by_layout.h"
