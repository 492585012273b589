/* Vectors on Arm NEON with the dot-product extension. vector_scalar.h and vector_x86.h define the operations. */
#pragma once

#include <arm_neon.h>

#include "backend/cpu/kernels.h"

enum { LANES = 4 };

typedef float32x4_t vec;
typedef uint32x4_t ivec;
typedef int32x4_t signed_ivec;

INLINE ivec ivec_look_up_halves(const uint16_t *table, int count, ivec indices)
{
    (void)count;
    uint16x8_t halves = vreinterpretq_u16_u32(indices);
    UNROLLED (i, 8)
        halves[i] = table[halves[i]];
    return vreinterpretq_u32_u16(halves);
}

INLINE vec vec_splat(float x)
{
    return vdupq_n_f32(x);
}

INLINE vec vec_fma(vec a, vec b, vec c)
{
    return vfmaq_f32(c, a, b);
}

/* Arm's own maximum and minimum treat NaN and the two zeros differently. */
INLINE vec vec_max(vec a, vec b)
{
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}

INLINE vec vec_min(vec a, vec b)
{
    return vbslq_f32(vcltq_f32(a, b), a, b);
}

INLINE vec vec_zero_if_less(vec value, vec a, vec b)
{
    return (vec)vbicq_u32((ivec)value, vcltq_f32(a, b));
}

INLINE vec vec_load_f16(const void *halves)
{
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)));
}

INLINE vec vec_load_bf16(const void *halves)
{
    return (vec)vshll_n_u16(vld1_u16(halves), 16);
}

INLINE vec vec_load_bytes(const void *bytes)
{
    const int8_t *four = bytes;
    return (vec){four[0], four[1], four[2], four[3]};
}

INLINE vec vec_load_e4m3(const uint8_t *codes)
{
    uint16x4_t extended = (uint16x4_t)vget_low_s16(vmovl_s8(vcreate_s8(load_word(codes))));
    return vcvt_f32_f16(vreinterpret_f16_u16(extended << 7 & 0xbf80));
}

INLINE vec vec_round_to_f16(vec x)
{
    return vcvt_f32_f16(vcvt_f16_f32(x));
}

INLINE void vec_store_f16(uint16_t *halves, vec x)
{
    vst1_u16(halves, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

INLINE ivec ivec_max(ivec a, ivec b)
{
    return vmaxq_u32(a, b);
}

INLINE uint32_t ivec_highest(ivec x)
{
    return vmaxvq_u32(x);
}

INLINE void ivec_store_low_bytes(int8_t *bytes, ivec x)
{
    uint8x8_t gathered = vqtbl1_u8((uint8x16_t)x, vcreate_u8(0x0c080400));
    __builtin_memcpy(bytes, &gathered, LANES);
}

/* The rest serves coded_product.h. */

#define NARROW_SUMS 0
#define SIGNED_CODES 1

INLINE ivec ivec_splat(uint32_t word)
{
    return vdupq_n_u32(word);
}

INLINE ivec ivec_load_splat(const void *word)
{
    uint32_t value;
    __builtin_memcpy(&value, word, sizeof value);
    return vdupq_n_u32(value);
}

INLINE ivec ivec_look_up(const void *table, ivec indices)
{
    return (ivec)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

INLINE ivec ivec_double_low_half(ivec x)
{
    return (ivec)vtrn1q_u16((uint16x8_t)x, (uint16x8_t)x);
}

INLINE ivec ivec_dot_bytes(ivec sums, ivec codes, ivec inputs)
{
    return (ivec)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)inputs);
}

INLINE ivec ivec_first_dot_bytes(ivec codes, ivec inputs)
{
    return ivec_dot_bytes(ivec_splat(0), codes, inputs);
}

INLINE ivec ivec_dot_halves(ivec sums, ivec a, ivec b)
{
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return sums + (ivec)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

INLINE ivec ivec_dot_word(ivec sums, ivec halves, const int32_t *word)
{
    return ivec_dot_halves(sums, halves, ivec_load_splat(word));
}

#ifdef __ARM_FEATURE_MATMUL_INT8
#define HAS_SQUARE_DOT

/* Two rows by four outputs, as two squares of two by two. */
struct squares {
    int32x4_t first, second;
};

/* Adds eight columns: two quads of codes, and eight inputs of each row. */
INLINE struct squares squares_dot(struct squares sums, ivec quad, ivec next_quad, const int8_t *row,
                                  const int8_t *next_row)
{
    int8x16_t inputs = vcombine_s8(vld1_s8(row), vld1_s8(next_row));
    return (struct squares){vmmlaq_s32(sums.first, inputs, (int8x16_t)vzip1q_u32(quad, next_quad)),
                            vmmlaq_s32(sums.second, inputs, (int8x16_t)vzip2q_u32(quad, next_quad))};
}

INLINE ivec squares_row(struct squares sums, int row)
{
    int64x2_t first = (int64x2_t)sums.first, second = (int64x2_t)sums.second;
    return (ivec)(row ? vzip2q_s64(first, second) : vzip1q_s64(first, second));
}
#endif
