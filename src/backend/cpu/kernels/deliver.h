/* What becomes of a panel's sums: scales, biases and activations, for any vector type. */
#pragma once

#include "backend/cpu/kernels/gelu.h"
#include "backend/cpu/kernels/vector.h"

static void scale_and_bias(float *sums, int rows, const float *scales, const float *biases)
{
    for (int i = 0; scales && i < rows * PANEL; i += LANES)
        vec_store(sums + i, vec_load(sums + i) * vec_load(scales + i % PANEL));
    for (int i = 0; biases && i < rows * PANEL; i += LANES)
        vec_store(sums + i, vec_load(sums + i) + vec_load(biases + i % PANEL));
}

/* Most activations are x * sigmoid(this). */
INLINE vec sigmoid_argument(enum delivery how, vec x)
{
    if (how == DELIVER_TANH_GELU || how == DELIVER_GEGLU)
        return x * vec_fma(x * x, vec_splat(GELU_CUBIC), vec_splat(GELU_LINEAR));
    return how == DELIVER_CLAMPED_SWIGLU ? x * SWIGLU_SLOPE : x;
}

INLINE void activate_each(enum delivery how, vec *x, int count)
{
    if (how == DELIVER_EXACT_GELU) {
        exact_gelu_each(x, count);
    } else if (how == DELIVER_RELU_SQUARED) {
        UNROLLED (i, count)
            x[i] = vec_zero_if_less(x[i] * x[i], x[i], vec_splat(0));
    } else if (how != DELIVER_STORE && how != DELIVER_ADD) {
        vec powers[BATCH];
        UNROLLED (i, count) {
            x[i] = how == DELIVER_CLAMPED_SWIGLU ? vec_min(vec_splat(SWIGLU_LIMIT), x[i]) : x[i];
            powers[i] = -sigmoid_argument(how, x[i]);
        }
        exp_each(powers, count);
        UNROLLED (i, count)
            x[i] /= 1.0f + powers[i];
    }
}

INLINE vec combine(enum delivery how, vec value, const float *second, int at, const float *out)
{
    if (how == DELIVER_ADD)
        return value + vec_load(out);
    if (how == DELIVER_CLAMPED_SWIGLU)
        return value *
               (vec_max(vec_splat(-SWIGLU_LIMIT), vec_min(vec_splat(SWIGLU_LIMIT), vec_load(second + at))) + 1.0f);
    return how == DELIVER_GATED || how == DELIVER_GEGLU ? value * vec_load(second + at) : value;
}

/* `count` vectors of the sums, from value `first` on. They lie in one row, or start one. */
INLINE void deliver_vectors(enum delivery how, const float *sums, const float *second, int first, int count, float *out,
                            size_t stride)
{
    vec values[BATCH];
    UNROLLED (i, count)
        values[i] = vec_load(sums + first + i * LANES);
    activate_each(how, values, count);
    out += (size_t)first / PANEL * stride + (size_t)first % PANEL;
    UNROLLED (i, count) {
        float *to = out + (size_t)(i / PANEL_VECTORS) * stride + i % PANEL_VECTORS * LANES;
        vec_store(to, combine(how, values[i], second, first + i * LANES, to));
    }
}

INLINE void deliver_rows(enum delivery how, const float *sums, const float *second, int rows, float *out, size_t stride)
{
    int first = 0;
    for (; first + BATCH * LANES <= rows * PANEL; first += BATCH * LANES)
        deliver_vectors(how, sums, second, first, BATCH, out, stride);
    if (BATCH * LANES > PANEL && first < rows * PANEL)
        deliver_vectors(how, sums, second, first, MIN(PANEL / LANES, BATCH), out, stride);
}

static void deliver(enum delivery how, const float *sums, const float *second, int rows, float *out, size_t stride)
{
    UNROLLED (constant, DELIVERIES)
        if ((int)how == constant)
            deliver_rows((enum delivery)constant, sums, second, rows, out, stride);
}
