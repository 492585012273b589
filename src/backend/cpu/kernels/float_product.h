/* Float panels times float rows, for any vector type: one fused multiply-add for each column, in ascending order. */
#pragma once

#include "backend/cpu/kernels/fp8.h"
#include "backend/cpu/kernels/vector.h"

enum {
    FLOAT_TILE_VECTORS = LANES == 4 ? 4 : 2,
    FLOAT_TILE_ROWS = LANES == 16 ? 8 : 6,
    LINE_FLOATS = CACHE_LINE / sizeof(float),
    FLOAT_SLAB = 128, /* columns: as float32 they take half of the smallest L1 cache */
    FLOAT_STREAMS = 8,
    STREAMED_ROWS = 4,
    TURN_BYTES = 1024, /* of one stream. Shorter turns cost more in calls than they gain */
    WIDE_SLAB = 512,   /* 16 lanes are fed as fast from L2, so float32 weights are read where they lie */
};

INLINE int float_size(enum layout_id layout)
{
    return layout == LAYOUT_F32 ? 4 : layout == PLAIN_BYTES ? 1 : 2;
}

INLINE vec load_weights(enum layout_id layout, const uint8_t *column, int vector)
{
    const void *weights = column + vector * LANES * float_size(layout);
    return layout == LAYOUT_F32    ? vec_load(weights)
           : layout == PLAIN_BYTES ? vec_load_bytes(weights)
           : layout == LAYOUT_F16  ? vec_load_f16(weights)
                                   : vec_load_bf16(weights);
}

typedef vec float_sums[FLOAT_TILE_ROWS][2 * FLOAT_TILE_VECTORS];

INLINE void add_column(enum layout_id layout, int rows, int vectors, const uint8_t *column, const float **inputs, int i,
                       float_sums sums)
{
    vec weights[2 * FLOAT_TILE_VECTORS];
    UNROLLED (v, vectors)
        weights[v] = load_weights(layout, column, v);
    UNROLLED (r, rows) {
        vec x = vec_splat(inputs[r][i]);
        UNROLLED (v, vectors)
            sums[r][v] = vec_fma(weights[v], x, sums[r][v]);
    }
}

/* Otherwise GCC derives it from other pointers, by more offsets than it has registers for. */
#define KEEP_POINTER(pointer) __asm__ volatile("" : "+r"(pointer))

/* It waits either for weights that stream from memory, or for rows that lie in the L2 cache. So it prefetches those
 * weights, or else the next tile's rows. */
INLINE void float_tile(enum layout_id layout, int rows, int vectors, bool streams, const struct float_product *p,
                       int first_row, int first_vector)
{
    const float *inputs[FLOAT_TILE_ROWS];
    float *out = p->sums + (size_t)first_row * p->sums_stride + first_vector * LANES, *at = out;
    size_t input_stride = p->input_stride, sums_stride = p->sums_stride;
    float_sums sums;
    KEEP_POINTER(at);
    UNROLLED (r, rows) {
        inputs[r] = r ? inputs[r - 1] + input_stride : p->input + (size_t)first_row * input_stride;
        KEEP_POINTER(inputs[r]);
        UNROLLED (v, vectors)
            sums[r][v] = p->resume ? vec_load(at + v * LANES) : vec_splat(0);
        at += sums_stride;
    }
    const uint8_t *column = (const uint8_t *)p->panel + first_vector * LANES * float_size(layout);
    int column_bytes = PANEL * float_size(layout), left = p->columns;
    int distance = p->prefetch_distance ? p->prefetch_distance : PREFETCH_DISTANCE;
    for (; !streams && left >= LINE_FLOATS; left -= LINE_FLOATS, column += LINE_FLOATS * column_bytes) {
        UNROLLED (i, LINE_FLOATS) {
            if (i % 2 == 0 && i / 2 < rows)
                __builtin_prefetch(inputs[i / 2] + (size_t)rows * input_stride);
            add_column(layout, rows, vectors, column + i * column_bytes, inputs, i, sums);
        }
        UNROLLED (r, rows) {
            inputs[r] += LINE_FLOATS;
            KEEP_POINTER(inputs[r]);
        }
    }
    for (int i = 0; i < left; i++, column += column_bytes) {
        if (streams)
            prefetch(column + distance, vectors * LANES * float_size(layout));
        add_column(layout, rows, vectors, column, inputs, i, sums);
    }
    UNROLLED (r, rows) {
        KEEP_POINTER(out);
        UNROLLED (v, vectors)
            vec_store(out + v * LANES, sums[r][v]);
        out += sums_stride;
    }
}

/* Few rows take wider tiles, to have enough independent sums in flight. */
INLINE void float_tile_row(enum layout_id layout, int rows, bool streams, const struct float_product *p, int first_row)
{
    int vectors = rows <= 2 ? MIN(2 * FLOAT_TILE_VECTORS, PANEL_VECTORS) : FLOAT_TILE_VECTORS;
    for (int first_vector = 0; first_vector < PANEL_VECTORS; first_vector += vectors)
        float_tile(layout, rows, vectors, streams, p, first_row, first_vector);
}

INLINE void stream_rows(enum layout_id layout, const struct float_product *p, int row)
{
    for (; row + 4 <= p->rows; row += 4)
        float_tile_row(layout, 4, true, p, row);
    if (p->rows - row == 3)
        float_tile_row(layout, 3, true, p, row);
    else if (p->rows - row == 2)
        float_tile_row(layout, 2, true, p, row);
    else if (p->rows - row == 1)
        float_tile_row(layout, 1, true, p, row);
}

/* Returns how many rows it has done. Between tiles it asks for the weights of the next slab, and for the destination.
 */
static int widened_rows(struct float_product p, const float *widened)
{
    int tiles = p.rows / FLOAT_TILE_ROWS, bytes = p.columns * PANEL * float_size(p.layout);
    int share = ROUND_UP(DIVIDE_UP(bytes, tiles), CACHE_LINE);
    const uint8_t *ahead = (const uint8_t *)p.panel + bytes;
    p.panel = widened;
    for (int tile = 0; tile < tiles; tile++) {
        for (int i = 0; i < share; i += CACHE_LINE, ahead += CACHE_LINE)
            prefetch(ahead, CACHE_LINE);
        if (p.destination)
            UNROLLED (r, FLOAT_TILE_ROWS)
                claim_row(p.destination + (size_t)(tile * FLOAT_TILE_ROWS + r) * p.destination_stride);
        float_tile_row(LAYOUT_F32, FLOAT_TILE_ROWS, false, &p, tile * FLOAT_TILE_ROWS);
    }
    return tiles * FLOAT_TILE_ROWS;
}

INLINE bool reads_in_place(enum layout_id layout)
{
    return layout == LAYOUT_F32 && LANES == 16;
}

INLINE void float_slab(enum layout_id layout, const struct float_product *p)
{
    int done = 0;
    if (p->rows >= 2 * FLOAT_TILE_ROWS && reads_in_place(layout)) {
        done = widened_rows(*p, p->panel);
    } else if (p->rows >= 2 * FLOAT_TILE_ROWS) {
        alignas(CACHE_LINE) float widened[FLOAT_SLAB * PANEL];
        for (int i = 0; i < p->columns * PANEL_VECTORS; i++)
            vec_store(widened + i * LANES, load_weights(layout, p->panel, i));
        done = widened_rows(*p, widened);
    }
    stream_rows(layout, p, done);
}

/* FP8 takes more work to widen than to multiply, so even one row has it done in a pass of its own. */
static void fp8_slab(struct float_product p)
{
    _Static_assert((int)FLOAT_SLAB == (int)FP8_SLAB, "a slab has one line of scales");
    alignas(CACHE_LINE) float widened[FLOAT_SLAB * PANEL];
    widen_fp8(p.compact, p.panel, p.columns, widened);
    p.layout = PLAIN_BYTES; /* for the size of the next slab */
    int done = p.rows >= FLOAT_TILE_ROWS ? widened_rows(p, widened) : 0;
    p.panel = widened;
    stream_rows(LAYOUT_F32, &p, done);
}

static void multiply_float_panel(const struct float_product *product)
{
    struct float_product slab = *product;
    int width = reads_in_place(slab.layout) ? WIDE_SLAB : FLOAT_SLAB;
    for (int first = 0; first < product->columns; first += width) {
        slab.columns = MIN(width, product->columns - first);
        slab.destination = first + width < product->columns ? NULL : product->destination;
        if (slab.compact)
            fp8_slab(slab);
        else if (slab.layout == LAYOUT_F32)
            float_slab(LAYOUT_F32, &slab);
        else if (slab.layout == LAYOUT_F16)
            float_slab(LAYOUT_F16, &slab);
        else if (slab.layout == PLAIN_BYTES)
            float_slab(PLAIN_BYTES, &slab);
        else
            float_slab(LAYOUT_BF16, &slab);
        slab.panel =
            (const uint8_t *)slab.panel + (slab.compact ? fp8_panel_bytes(slab.compact, slab.columns)
                                                        : (size_t)(slab.columns * PANEL * float_size(slab.layout)));
        slab.input += slab.columns;
        slab.resume = true;
    }
}

/* Some columns of the product's panel number `panel`. */
INLINE void take_turn(const struct float_product *p, int panel, int first, int columns, int distance)
{
    size_t column_bytes = PANEL * (size_t)float_size(p->layout);
    size_t panel_bytes = p->compact ? fp8_panel_bytes(p->compact, p->columns) : (size_t)p->columns * column_bytes;
    struct float_product turn = *p;
    turn.panel = (const uint8_t *)p->panel + (size_t)panel * panel_bytes + (size_t)first * column_bytes;
    turn.columns = columns, turn.input += first, turn.resume |= first > 0;
    turn.sums += (size_t)(panel * p->rows) * p->sums_stride;
    turn.destination = p->destination ? p->destination + panel * PANEL : NULL;
    turn.prefetch_distance = distance;
    multiply_float_panel(&turn);
}

/* As in coded_product.h, few rows may read the panels as several streams, which take turns. Each has `length` panels.
 */
static void multiply_floats(const struct float_product *p)
{
    if (!p->more_panels) {
        multiply_float_panel(p);
        return;
    }
    int streams = p->rows <= STREAMED_ROWS && !p->compact && p->pattern == READ_STREAMS ? FLOAT_STREAMS : 1;
    for (int done = 0, length; done <= p->more_panels; done += streams * length, streams /= 2) {
        int width = streams > 1 ? TURN_BYTES / (PANEL * float_size(p->layout)) : p->columns;
        length = (1 + p->more_panels - done) / streams;
        for (int first = done; first < done + length; first++)
            for (int column = 0; column < p->columns; column += width)
                for (int panel = first; panel < done + streams * length; panel += length)
                    take_turn(p, panel, column, MIN(width, p->columns - column),
                              2 * PREFETCH_DISTANCE / MAX(streams, 2));
    }
}
