/* What all vector types share. Include one of the vector_*.h first. */
#pragma once

#include <string.h>

#include "base/alloc.h"

enum { PANEL_VECTORS = PANEL / LANES };

/* Adding it leaves a float rounded to an integer, which the low bits of the sum hold. */
#define ROUNDING_BIAS 0x1.8p23f

INLINE vec vec_load(const float *values)
{
    vec x;
    memcpy(&x, values, sizeof x);
    return x;
}

INLINE void vec_store(float *values, vec x)
{
    memcpy(values, &x, sizeof x);
}

INLINE ivec ivec_load(const void *bytes)
{
    ivec x;
    memcpy(&x, bytes, sizeof x);
    return x;
}

INLINE ivec load_line(const uint8_t *lines, int line, int vector)
{
    return ivec_load(lines + line * LINE_BYTES + vector * LANES * 4);
}

INLINE ivec vec_bits(vec x)
{
    ivec bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE vec vec_from_bits(ivec bits)
{
    vec x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* For the ends of arrays: `count` values remain, and lanes past them read as `filler`. */
INLINE vec vec_load_some(const float *values, int count, float filler)
{
    if (__builtin_expect(count >= LANES, 1))
        return vec_load(values);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++)
        lanes[i] = i < count ? values[i] : filler;
    return vec_load(lanes);
}

INLINE void vec_store_some(float *values, int count, vec x)
{
    if (__builtin_expect(count >= LANES, 1)) {
        vec_store(values, x);
        return;
    }
    float lanes[LANES];
    vec_store(lanes, x);
    for (int i = 0; i < LANES; i++)
        if (i < count)
            values[i] = lanes[i];
}

/* A function such as exp is one long chain, and a core looks too few instructions ahead to overlap several. So loops
 * that are bound by one take this many vectors through it step by step. */
enum { BATCH = 4 };

/* sums[i] = the polynomial at x[i]. The series starts with its highest power. */
INLINE void polynomial_each(vec *sums, const vec *x, int count, const float *series, int terms)
{
    UNROLLED (i, count)
        sums[i] = vec_splat(series[0]);
    UNROLLED (term, terms - 1)
        UNROLLED (i, count)
            sums[i] = vec_fma(sums[i], x[i], vec_splat(series[term + 1]));
}

/* Of up to a batch. Within two units of the last place, between the limits. */
INLINE void exp_each(vec *x, int count)
{
    static const float series[] = {1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    vec biased[BATCH], rest[BATCH], sums[BATCH];
    UNROLLED (i, count) {
        vec bounded = vec_max(vec_splat(-EXP_LIMIT), vec_min(vec_splat(EXP_LIMIT), x[i]));
        biased[i] = vec_fma(bounded, vec_splat(1.44269504f), vec_splat(ROUNDING_BIAS));
        vec exponent = biased[i] - ROUNDING_BIAS;
        rest[i] = vec_fma(exponent, vec_splat(2.12194440e-4f), vec_fma(exponent, vec_splat(-0.693359375f), bounded));
    }
    polynomial_each(sums, rest, count, series, COUNT_OF(series));
    UNROLLED (i, count)
        x[i] =
            vec_zero_if_less(sums[i] * vec_from_bits((vec_bits(biased[i]) + 127) << 23), x[i], vec_splat(-EXP_LIMIT));
}

INLINE vec vec_exp(vec x)
{
    exp_each(&x, 1);
    return x;
}

INLINE vec vec_over_one_plus_exp(vec numerator, vec x)
{
    return numerator / (1.0f + vec_exp(-x));
}

INLINE vec vec_silu(vec x)
{
    return vec_over_one_plus_exp(x, x);
}

INLINE void prefetch(const void *bytes, int size)
{
    UNROLLED (line, DIVIDE_UP(size, CACHE_LINE))
        __builtin_prefetch((const char *)bytes + line * CACHE_LINE, 0, 2);
}

/* Asks early to own a panel's share of an output row. Other cores have read those lines, and the next task cannot be
 * claimed until the stores to them are done. */
INLINE void claim_row(const float *row)
{
    UNROLLED (line, LINE_BYTES / CACHE_LINE)
        __builtin_prefetch((const char *)row + line * CACHE_LINE, 1);
}
