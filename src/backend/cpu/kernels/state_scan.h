/* The recurrence of Gated DeltaNet and Mamba-2, for any vector type. A lane owns one value column, so a strip of the
 * state stays in the L1 cache over all the rows, and each row reads and writes it once. */
#pragma once

#include "backend/cpu/kernels/vector.h"

enum { STRIP_VECTORS = LANES < 8 ? 4 : 2, STRIP = STRIP_VECTORS * LANES };

INLINE int strip_offset(const struct state_scan *scan, int column)
{
    return column / PANEL * scan->key_size * PANEL + column % PANEL;
}

/* A strip's first passes fetch a strip's worth of the next panel. Each takes an equal part, so that memory is never
 * idle. The last panel names itself, since the head after it may be another thread's. */
INLINE void fetch_state(const struct state_scan *scan, int column, int pass, int passes, int k)
{
    int line_floats = CACHE_LINE / (int)sizeof(float), floats = STRIP / passes;
    int next = column + PANEL < scan->value_size ? column + PANEL : column;
    const float *ahead = scan->from + (next + pass * floats) * scan->key_size;
    if (k * floats % line_floats == 0)
        prefetch(ahead + k * floats, floats * (int)sizeof(float));
}

/* recalled = S'k, for the first row */
INLINE void recall(const struct state_scan *scan, int column, vec *recalled)
{
    const float *state = scan->from + strip_offset(scan, column);
    UNROLLED (v, STRIP_VECTORS)
        recalled[v] = vec_splat(0);
#pragma GCC unroll 4
    for (int k = 0; k < scan->key_size; k++, state += PANEL) {
        fetch_state(scan, column, 0, 2, k);
        UNROLLED (v, STRIP_VECTORS)
            recalled[v] = vec_fma(vec_load(state + v * LANES), vec_splat(scan->keys[k]), recalled[v]);
    }
}

/* Takes a strip of the state past one row, and on the way recalls with the next row's key. */
INLINE void advance(const struct state_scan *scan, bool corrects, int column, int row, bool fetches, vec *recalled)
{
    int key_size = scan->key_size, offset = strip_offset(scan, column);
    const float *from = (row ? scan->to : scan->from) + offset;
    float *to = scan->to + offset, *values = scan->values + row * scan->value_size + column;
    const float *query = scan->queries + row * key_size, *key = scan->keys + row * key_size;
    const float *next_key = row + 1 < scan->rows ? key + key_size : key;
    vec decay = vec_splat(scan->decays[row]), deltas[STRIP_VECTORS], outputs[STRIP_VECTORS];
    UNROLLED (v, STRIP_VECTORS) {
        vec value = vec_load(values + v * LANES);
        deltas[v] = (corrects ? value - decay * recalled[v] : value) * scan->betas[row];
        outputs[v] = recalled[v] = vec_splat(0);
    }
#pragma GCC unroll 4
    for (int k = 0; k < key_size; k++) {
        vec key_k = vec_splat(key[k]), query_k = vec_splat(query[k]), next_key_k = vec_splat(next_key[k]);
        if (fetches)
            fetch_state(scan, column, corrects, 1 + corrects, k);
        UNROLLED (v, STRIP_VECTORS) {
            vec state = vec_fma(key_k, deltas[v], vec_load(from + k * PANEL + v * LANES) * decay);
            vec_store(to + k * PANEL + v * LANES, state);
            outputs[v] = vec_fma(state, query_k, outputs[v]);
            if (corrects)
                recalled[v] = vec_fma(state, next_key_k, recalled[v]);
        }
    }
    UNROLLED (v, STRIP_VECTORS)
        vec_store(values + v * LANES, outputs[v]);
}

/* The strips take turns at the parts. */
INLINE void fetch_wanted(const struct state_scan *scan, int column, int row)
{
    for (int i = column / STRIP; i < scan->wanted_count; i += scan->value_size / STRIP) {
        const struct wanted_rows *wanted = &scan->wanted[i];
        for (int first = 0; first < wanted->count; first += CACHE_LINE / (int)sizeof(float))
            prefetch(wanted->first + (size_t)row * wanted->stride + first, CACHE_LINE);
    }
}

INLINE void scan_strips(const struct state_scan *scan, bool corrects)
{
    for (int column = 0; column < scan->value_size; column += STRIP) {
        vec recalled[STRIP_VECTORS];
        if (corrects)
            recall(scan, column, recalled);
        fetch_wanted(scan, column, 0);
        advance(scan, corrects, column, 0, true, recalled);
        for (int row = 1; row < scan->rows; row++) {
            fetch_wanted(scan, column, row);
            advance(scan, corrects, column, row, false, recalled);
        }
    }
}

static void scan_state(const struct state_scan *scan)
{
    struct state_scan own = *scan; /* which no store can change */
    if (own.corrects)
        scan_strips(&own, true);
    else
        scan_strips(&own, false);
}
