/* Vectors of one lane. This file says what each operation means; the other vector_*.h give the same bits.
 * `vec` holds floats and `ivec` 32-bit words, and C's operators work on both. */
#pragma once

#include <math.h>

#include "backend/cpu/kernels.h"
#include "base/half.h"

enum { LANES = 1 };

typedef float vec;
typedef uint32_t ivec;

/* Each 16-bit half of `indices` picks one of a table's `count` entries. Past those, the table has one to spare. */
INLINE ivec ivec_look_up_halves(const uint16_t *table, int count, ivec indices)
{
    (void)count;
    return table[indices & 0xffff] | (uint32_t)table[indices >> 16] << 16;
}

/* Each byte of `indices` picks one of 16. */
INLINE ivec ivec_look_up(const void *table, ivec indices)
{
    ivec found = 0;
    UNROLLED (i, 4)
        found |= (uint32_t)((const uint8_t *)table)[indices >> 8 * i & 15] << 8 * i;
    return found;
}

INLINE vec vec_splat(float x)
{
    return x;
}

/* a * b + c, rounded once */
INLINE vec vec_fma(vec a, vec b, vec c)
{
#if defined(__x86_64__) && !defined(__FMA__)
    if (__builtin_expect(__builtin_cpu_supports("fma"), 1)) { /* the same result, without a call */
        __asm__ volatile("vfmadd231ss %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
        return c;
    }
#endif
    return fmaf(a, b, c);
}

/* Both give b when either is NaN. */
INLINE vec vec_max(vec a, vec b)
{
    return a > b ? a : b;
}

INLINE vec vec_min(vec a, vec b)
{
    return a < b ? a : b;
}

INLINE vec vec_zero_if_less(vec value, vec a, vec b)
{
    return a < b ? 0 : value;
}

INLINE vec vec_load_f16(const void *halves)
{
    return f16_to_float(*(const uint16_t *)halves);
}

INLINE vec vec_load_bf16(const void *halves)
{
    return bf16_to_float(*(const uint16_t *)halves);
}

INLINE vec vec_load_bytes(const void *bytes)
{
    return *(const int8_t *)bytes;
}

/* Gives a 256th of their values. */
INLINE vec vec_load_e4m3(const uint8_t *codes)
{
    return f16_to_float(e4m3_over_256(*codes));
}

INLINE vec vec_round_to_f16(vec x)
{
    return round_to_f16(x);
}

INLINE void vec_store_f16(uint16_t *halves, vec x)
{
    *halves = float_to_f16(x);
}

INLINE ivec ivec_max(ivec a, ivec b)
{
    return a > b ? a : b;
}

INLINE uint32_t ivec_highest(ivec x)
{
    return x;
}

INLINE void ivec_store_low_bytes(int8_t *bytes, ivec x)
{
    *bytes = (int8_t)x;
}
