/* Kernels over one row of floats, for any vector type. */
#pragma once

#include <math.h>

#include "backend/cpu/kernels/vector.h"

/* Whatever the vector width, value i of a sum goes to partial sum i % 16, and those are then added by halves. */
enum { PARTIAL_SUMS = 16, PARTIAL_VECTORS = PARTIAL_SUMS / LANES };

INLINE float add_partials(const vec *partials)
{
    float sums[PARTIAL_SUMS];
    memcpy(sums, partials, sizeof sums);
    UNROLLED (level, 4)
        for (int half = PARTIAL_SUMS / 2 >> level, i = 0; i < half; i++)
            sums[i] += sums[i + half];
    return sums[0];
}

static float dot(const float *x, const float *y, int count)
{
    vec partials[PARTIAL_VECTORS] = {0};
    for (int first = 0; first < count; first += PARTIAL_SUMS) {
        UNROLLED (v, PARTIAL_VECTORS) {
            int i = first + v * LANES;
            partials[v] = vec_fma(vec_load_some(x + i, count - i, 0), vec_load_some(y + i, count - i, 0), partials[v]);
        }
    }
    return add_partials(partials);
}

static float highest(const float *x, int count)
{
    vec tops = vec_splat(-INFINITY);
    for (int i = 0; i < count; i += LANES)
        tops = vec_max(vec_load_some(x + i, count - i, -INFINITY), tops);
    float lanes[LANES], top = -INFINITY;
    vec_store(lanes, tops);
    for (int i = 0; i < LANES; i++)
        top = lanes[i] > top ? lanes[i] : top;
    return top + 0.0f; /* which zero wins would depend on the width */
}

static void scale(float *out, const float *x, float factor, const float *weights, int count)
{
    for (int i = 0; i < count; i += LANES) {
        vec value = vec_load_some(x + i, count - i, 0) * factor;
        vec_store_some(out + i, count - i, weights ? value * vec_load_some(weights + i, count - i, 0) : value);
    }
}

static void blend(float *out, float out_factor, const float *x, float factor, int count)
{
    for (int i = 0; i < count; i += LANES) {
        vec kept = vec_load_some(out + i, count - i, 0) * out_factor;
        vec_store_some(out + i, count - i, vec_fma(vec_load_some(x + i, count - i, 0), vec_splat(factor), kept));
    }
}

static float exponentiate(float *out, const float *x, float shift, float divisor, int count)
{
    vec partials[PARTIAL_VECTORS] = {0};
    for (int first = 0; first < count; first += PARTIAL_SUMS) {
        UNROLLED (v, PARTIAL_VECTORS) {
            int i = first + v * LANES;
            vec power = vec_load_some(x + i, count - i, -INFINITY) - shift;
            if (divisor != 1)
                power /= divisor;
            vec value = vec_exp(vec_max(power, vec_splat(-INFINITY)));
            vec_store_some(out + i, count - i, value);
            partials[v] += value;
        }
    }
    return add_partials(partials);
}

static void times_sigmoid(float *out, const float *x, const float *gate, int count)
{
    for (int i = 0, left = count; left > 0; i += LANES, left -= LANES)
        vec_store_some(out + i, left,
                       vec_over_one_plus_exp(vec_load_some(x + i, left, 0), vec_load_some(gate + i, left, 0)));
}

static void times_silu(float *out, const float *x, const float *gate, int count)
{
    for (int i = 0, left = count; left > 0; i += LANES, left -= LANES)
        vec_store_some(out + i, left, vec_load_some(x + i, left, 0) * vec_silu(vec_load_some(gate + i, left, 0)));
}

static void soft_cap(float *x, float cap, int count)
{
    for (int i = 0, left = count; left > 0; i += LANES, left -= LANES)
        vec_store_some(x + i, left,
                       vec_over_one_plus_exp(vec_splat(2 * cap), vec_load_some(x + i, left, 0) * (2 / cap)) - cap);
}

static void convolve(float *out, const float *bias, const float *const *rows, const float *weights,
                     size_t weights_stride, int taps, int count)
{
    for (int i = 0, left = count; left > 0; i += LANES, left -= LANES) {
        vec sum = vec_load_some(bias + i, left, 0);
        for (int tap = 0; tap < taps; tap++)
            sum = vec_fma(vec_load_some(rows[tap] + i, left, 0),
                          vec_load_some(weights + (size_t)tap * weights_stride + i, left, 0), sum);
        vec_store_some(out + i, left, sum);
    }
    /* A pass of its own, in which the long chains of neighbouring vectors overlap. */
    for (int i = 0, left = count; left > 0; i += LANES, left -= LANES)
        vec_store_some(out + i, left, vec_silu(vec_load_some(out + i, left, 0)));
}

static void to_halves(uint16_t *out, const float *x, int count)
{
    const float largest = 65504;
    for (int i = 0, left = count; left > 0; i += LANES, left -= LANES) {
        vec value = vec_max(vec_splat(-largest), vec_min(vec_splat(largest), vec_load_some(x + i, left, 0)));
        uint16_t rest[LANES];
        vec_store_f16(left >= LANES ? out + i : rest, value);
        for (int lane = 0; left < LANES && lane < left; lane++)
            out[i + lane] = rest[lane];
    }
}
