/* A softmax that goes on from one segment of keys to the next, with a query in each lane, for any vector type. */
#pragma once

#include <math.h>

#include "backend/cpu/kernels/vector.h"

_Static_assert((int)SOFTMAX_KEY_STEP == (int)BATCH, "a batch is one vector of so many keys");

INLINE vec highest_in_lanes(const float *scores, int keys, vec top)
{
    vec tops[BATCH] = {top, top, top, top};
    for (int key = 0; key < keys; key += BATCH)
        UNROLLED (i, BATCH)
            tops[i] = vec_max(vec_load(scores + (key + i) * PANEL), tops[i]);
    return vec_max(vec_max(tops[0], tops[1]), vec_max(tops[2], tops[3])) + 0.0f;
}

static void lane_softmax(struct running_softmax *running, float *scores, int keys, float *sums, int columns)
{
    for (int i = keys * PANEL; i < ROUND_UP(keys, BATCH) * PANEL; i += LANES)
        vec_store(scores + i, vec_splat(-INFINITY));
    for (int lane = 0; lane < PANEL; lane += LANES) {
        vec last_top = vec_load(running->tops + lane), top = highest_in_lanes(scores + lane, keys, last_top);
        vec decay = vec_exp(last_top - top), total = vec_load(running->totals + lane) * decay;
        for (int i = 0; i < columns; i++)
            vec_store(sums + i * PANEL + lane, vec_load(sums + i * PANEL + lane) * decay);
        for (float *at = scores + lane; at < scores + keys * PANEL; at += BATCH * PANEL) {
            vec weights[BATCH];
            UNROLLED (i, BATCH)
                weights[i] = vec_load(at + i * PANEL) - top;
            exp_each(weights, BATCH);
            UNROLLED (i, BATCH)
                vec_store(at + i * PANEL, weights[i]);
            total += (weights[0] + weights[1]) + (weights[2] + weights[3]);
        }
        vec_store(running->tops + lane, top);
        vec_store(running->totals + lane, total);
    }
}
