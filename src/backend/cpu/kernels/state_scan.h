/* The recurrence of Gated DeltaNet and Mamba-2, for any vector type. A lane owns one value column, so a strip of the
 * state stays in the L1 cache over all the rows, and each row reads and writes it once. */
#pragma once

#include "backend/cpu/kernels/vector.h"

enum { STRIP_VECTORS = LANES < 8 ? 4 : 2, STRIP = STRIP_VECTORS * LANES };

/* recalled = S'k */
INLINE void recall(const float *state, const float *key, int key_size, vec *recalled)
{
    UNROLLED (v, STRIP_VECTORS)
        recalled[v] = vec_splat(0);
    for (int k = 0; k < key_size; k++, state += PANEL) {
        prefetch(state + PREFETCH_DISTANCE / sizeof(float), STRIP * sizeof(float));
        UNROLLED (v, STRIP_VECTORS)
            recalled[v] = vec_fma(vec_load(state + v * LANES), vec_splat(key[k]), recalled[v]);
    }
}

/* Takes the state past one row, and on the way recalls with the next row's key. */
INLINE void advance(const struct state_scan *scan, bool corrects, int row, const float *from, float *to, float *values,
                    vec *recalled)
{
    int key_size = scan->key_size;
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
        UNROLLED (v, STRIP_VECTORS) {
            vec state = vec_fma(key_k, deltas[v], vec_load(from + k * PANEL + v * LANES) * decay);
            vec_store(to + k * PANEL + v * LANES, state);
            outputs[v] = vec_fma(state, query_k, outputs[v]);
            if (corrects)
                recalled[v] = vec_fma(state, next_key_k, recalled[v]);
            else if (v == 0 && row == 0)
                prefetch(from + k * PANEL + PREFETCH_DISTANCE / sizeof(float), STRIP * sizeof(float));
        }
    }
    UNROLLED (v, STRIP_VECTORS)
        vec_store(values + v * LANES, outputs[v]);
}

INLINE void scan_strips(const struct state_scan *scan, bool corrects)
{
    for (int column = 0; column < scan->value_size; column += STRIP) {
        int offset = column / PANEL * scan->key_size * PANEL + column % PANEL;
        vec recalled[STRIP_VECTORS];
        if (corrects)
            recall(scan->from + offset, scan->keys, scan->key_size, recalled);
        for (int row = 0; row < scan->rows; row++)
            advance(scan, corrects, row, (row ? scan->to : scan->from) + offset, scan->to + offset,
                    scan->values + row * scan->value_size + column, recalled);
    }
}

static void scan_state(const struct state_scan *scan)
{
    if (scan->corrects)
        scan_strips(scan, true);
    else
        scan_strips(scan, false);
}
