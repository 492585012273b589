/* The recurrence of Gated DeltaNet and Mamba-2, for any vector type. A lane owns one value column, so a strip of the
 * state stays in the L1 cache over all the rows, and each row reads and writes it once. */
#pragma once

#include "backend/cpu/kernels/vector.h"

enum { STRIP_VECTORS = LANES < 8 ? 4 : 2, STRIP = STRIP_VECTORS * LANES };

INLINE int strip_offset(const struct state_scan *scan, int column)
{
    return column / PANEL * scan->key_size * PANEL + column % PANEL;
}

/* recalled = S'k */
INLINE void recall(const float *state, const float *key, int key_size, vec *recalled)
{
    UNROLLED (v, STRIP_VECTORS)
        recalled[v] = vec_splat(0);
    for (int k = 0; k < key_size; k++, state += PANEL)
        UNROLLED (v, STRIP_VECTORS)
            recalled[v] = vec_fma(vec_load(state + v * LANES), vec_splat(key[k]), recalled[v]);
}

/* Takes a strip of the state past one row, and on the way recalls with the next row's key. The first row also fetches
 * a strip's worth of the next panel, which may be the next head's. */
INLINE void advance(const struct state_scan *scan, bool corrects, int column, int row, bool fetches, vec *recalled)
{
    int key_size = scan->key_size, offset = strip_offset(scan, column);
    const float *from = (row ? scan->to : scan->from) + offset, *ahead = scan->from + (column + PANEL) * key_size;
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
            prefetch(ahead + k * STRIP, STRIP * sizeof(float));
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

INLINE void scan_strips(const struct state_scan *scan, bool corrects)
{
    for (int column = 0; column < scan->value_size; column += STRIP) {
        vec recalled[STRIP_VECTORS];
        if (corrects)
            recall(scan->from + strip_offset(scan, column), scan->keys, scan->key_size, recalled);
        advance(scan, corrects, column, 0, true, recalled);
        for (int row = 1; row < scan->rows; row++)
            advance(scan, corrects, column, row, false, recalled);
    }
}

static void scan_state(const struct state_scan *scan)
{
    if (scan->corrects)
        scan_strips(scan, true);
    else
        scan_strips(scan, false);
}
