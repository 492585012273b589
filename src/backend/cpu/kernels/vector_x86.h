/* Vectors on AVX2 or AVX-512, by the flags of the file that includes this. vector_scalar.h defines the operations. */
#pragma once

#include <immintrin.h>

#include "backend/cpu/kernels.h"

#ifdef __AVX512F__
enum { LANES = 16, MAX_PERMUTED = 1024 /* for a larger table, gathers are faster */ };
#define MM(name) _mm512_##name
typedef __m512i native_words;
#else
enum { LANES = 8 };
#define MM(name) _mm256_##name
typedef __m256i native_words;
#endif

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef uint32_t ivec __attribute__((vector_size(LANES * 4)));
typedef int32_t signed_ivec __attribute__((vector_size(LANES * 4)));

INLINE vec vec_splat(float x)
{
    return MM(set1_ps)(x);
}

INLINE vec vec_fma(vec a, vec b, vec c)
{
    return MM(fmadd_ps)(a, b, c);
}

INLINE vec vec_max(vec a, vec b)
{
    return MM(max_ps)(a, b);
}

INLINE vec vec_min(vec a, vec b)
{
    return MM(min_ps)(a, b);
}

INLINE vec vec_zero_if_less(vec value, vec a, vec b)
{
    return (vec)((ivec)value & ~(ivec)(a < b));
}

INLINE ivec ivec_max(ivec a, ivec b)
{
    return (ivec)MM(max_epu32)((native_words)a, (native_words)b);
}

#ifdef __AVX512F__
#define LOAD_HALVES(halves) _mm256_loadu_si256((const __m256i *)(halves))
#define STORE_HALVES(halves, x) _mm256_storeu_si256((__m256i *)(halves), x)
#define REPEAT_128(x) _mm512_broadcast_i32x4(x)

INLINE uint32_t ivec_highest(ivec x)
{
    return _mm512_reduce_max_epu32((__m512i)x);
}

INLINE void ivec_store_low_bytes(int8_t *bytes, ivec x)
{
    _mm_storeu_si128((__m128i *)bytes, _mm512_cvtepi32_epi8((__m512i)x));
}
#else
#define LOAD_HALVES(halves) _mm_loadu_si128((const __m128i *)(halves))
#define STORE_HALVES(halves, x) _mm_storeu_si128((__m128i *)(halves), x)
#define REPEAT_128(x) _mm256_broadcastsi128_si256(x)

INLINE uint32_t ivec_highest(ivec x)
{
    __m128i four = _mm_max_epu32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    __m128i two = _mm_max_epu32(four, _mm_srli_si128(four, 8));
    return (uint32_t)_mm_cvtsi128_si32(_mm_max_epu32(two, _mm_srli_si128(two, 4)));
}

INLINE void ivec_store_low_bytes(int8_t *bytes, ivec x)
{
    __m256i gathered = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64((__m128i *)bytes,
                     _mm_unpacklo_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1)));
}
#endif

INLINE vec vec_load_f16(const void *halves)
{
    return MM(cvtph_ps)(LOAD_HALVES(halves));
}

INLINE vec vec_load_bf16(const void *halves)
{
    return (vec)((ivec)MM(cvtepu16_epi32)(LOAD_HALVES(halves)) << 16);
}

INLINE vec vec_load_bytes(const void *bytes)
{
    return MM(cvtepi32_ps)(MM(cvtepi8_epi32)(LANES == 16 ? _mm_loadu_si128(bytes) : _mm_loadl_epi64(bytes)));
}

INLINE vec vec_load_e4m3(const uint8_t *codes)
{
    typedef uint16_t halves __attribute__((vector_size(LANES * 2)));
#ifdef __AVX512F__
    halves extended = (halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)codes));
#else
    halves extended = (halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)codes));
#endif
    halves bits = extended << 7 & 0xbf80;
    return vec_load_f16(&bits);
}

INLINE vec vec_round_to_f16(vec x)
{
    return MM(cvtph_ps)(MM(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void vec_store_f16(uint16_t *halves, vec x)
{
    STORE_HALVES(halves, MM(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE ivec ivec_look_up_halves(const uint16_t *table, int count, ivec indices)
{
#ifdef __AVX512F__
    if (count <= MAX_PERMUTED) { /* 64 entries at a time, and then the index's higher bits choose among those */
        __m512i found[MAX_PERMUTED / 64];
        UNROLLED (i, count / 64)
            found[i] = _mm512_permutex2var_epi16(_mm512_loadu_si512(table + 64 * i), (__m512i)indices,
                                                 _mm512_loadu_si512(table + 64 * i + 32));
        UNROLLED (level, __builtin_ctz((unsigned)count / 64)) {
            __mmask32 upper = _mm512_test_epi16_mask((__m512i)indices, _mm512_set1_epi16((short)(64 << level)));
            UNROLLED (i, count / 128 >> level)
                found[i] = _mm512_mask_blend_epi16(upper, found[2 * i], found[2 * i + 1]);
        }
        return (ivec)found[0];
    }
#define GATHER(at) (ivec) _mm512_i32gather_epi32((__m512i)(at), table, 2)
#else
    (void)count;
#define GATHER(at) (ivec) _mm256_i32gather_epi32((const int *)table, (__m256i)(at), 2)
#endif
    return (GATHER(indices & 0xffff) & 0xffff) | GATHER(indices >> 16) << 16;
}

/* The rest serves coded_product.h. */

INLINE ivec ivec_splat(uint32_t word)
{
    return (ivec)MM(set1_epi32)((int)word);
}

INLINE ivec ivec_load_splat(const void *word)
{
    ivec x; /* on AMD the float form takes no vector unit */
    __asm__ volatile("vbroadcastss %1, %0" : "=v"(x) : "m"(*(const char(*)[4])word));
    return x;
}

/* Each byte picks one of 16. */
INLINE ivec ivec_look_up(const void *table, ivec indices)
{
    return (ivec)MM(shuffle_epi8)(REPEAT_128(_mm_loadu_si128(table)), (native_words)indices);
}

INLINE ivec ivec_double_low_half(ivec x)
{
    __m128i order = _mm_setr_epi32(0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c);
    return (ivec)MM(shuffle_epi8)((native_words)x, REPEAT_128(order));
}

/* The dot products are assembly because GCC regroups and copies the accumulators of the intrinsics, which costs a
 * third of the speed. */
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define NARROW_SUMS 0
#ifdef __AVX512F__
#define ENCODING ""
#else
#define ENCODING "%{vex%} "
#endif

/* Adds the products of a lane's four unsigned codes and four signed inputs. */
INLINE ivec ivec_dot_bytes(ivec sums, ivec codes, ivec inputs)
{
    __asm__ volatile(ENCODING "vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
    return sums;
}

/* Adds the products of a lane's two int16 halves. */
INLINE ivec ivec_dot_halves(ivec sums, ivec a, ivec b)
{
    __asm__ volatile(ENCODING "vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}
#else
#define NARROW_SUMS 1

/* Here each half of a lane gathers two of the products, and wraps. */
INLINE ivec ivec_dot_bytes(ivec sums, ivec codes, ivec inputs)
{
    ivec pairs;
    __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sums), "=&v"(pairs) : "v"(codes), "v"(inputs));
    return sums;
}

INLINE ivec ivec_dot_halves(ivec sums, ivec a, ivec b)
{
    __asm__ volatile("vpmaddwd %2, %1, %0" : "=v"(a) : "v"(a), "vm"(b));
    return sums + a;
}
#endif

/* The same, with one word for all lanes. */
INLINE ivec ivec_dot_word(ivec sums, ivec halves, const int32_t *word)
{
#ifdef __AVX512VNNI__
    __asm__("vpdpwssd %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(halves), "m"(*word));
    return sums;
#else
    return ivec_dot_halves(sums, halves, ivec_load_splat(word));
#endif
}

/* ivec_dot_bytes from zero. */
INLINE ivec ivec_first_dot_bytes(ivec codes, ivec inputs)
{
    if (!NARROW_SUMS)
        return ivec_dot_bytes(ivec_splat(0), codes, inputs);
    __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(codes) : "v"(codes), "v"(inputs));
    return codes;
}

/* Whether the dot product reads codes as signed. */
#define SIGNED_CODES 0
