/* Steps of expand.h, which says what they do, with AVX-512 VBMI and GFNI. Include it before that. */
#pragma once

#include "backend/cpu/kernels/vector_x86.h"

#include "backend/cpu/kernels/vector.h"

#define HAS_BYTE_PERMUTES

enum {
    MAX_PERMUTED_BYTES = 1024, /* for a larger grid, gathers are faster */
    RUNS_UNROLLED = SLAB / RUN,
};

/* A permute looks 64 indices up among 64 bytes. `upper` has the indices' bits from the seventh on. */
INLINE __m512i look_up_bytes(const uint8_t *table, int count, __m512i indices, const __mmask64 *upper)
{
    __m512i found[MAX_PERMUTED_BYTES / 128];
    UNROLLED (i, count / 128)
        found[i] = _mm512_mask_permutexvar_epi8(_mm512_permutexvar_epi8(indices, _mm512_load_si512(table + 128 * i)),
                                                upper[0], indices, _mm512_load_si512(table + 128 * i + 64));
    UNROLLED (level, __builtin_ctz((unsigned)count / 128))
        UNROLLED (i, count / 256 >> level)
            found[i] = _mm512_mask_blend_epi8(upper[level + 1], found[2 * i], found[2 * i + 1]);
    return found[0];
}

INLINE void look_up_by_bytes(const struct compact *form, const struct shuffled_grid *grid, const uint8_t *lines,
                             int line, int v, ivec pairs[2])
{
    __m512i indices = (__m512i)load_line(lines, line, v);
    __mmask64 upper[4] = {_mm512_movepi8_mask(_mm512_slli_epi32(indices, 1)), _mm512_movepi8_mask(indices)};
    UNROLLED (bit, form->index_bits - 8) {
        ivec high = load_line(lines, high_index_line(form, bit, 2 * line), v);
        upper[2 + bit] = _mm512_movepi8_mask((__m512i)(high << (7 - high_index_shift(2 * line))));
    }
    ivec low = (ivec)look_up_bytes(grid->bytes[0], 1 << form->index_bits, indices, upper);
    ivec high = (ivec)look_up_bytes(grid->bytes[1], 1 << form->index_bits, indices, upper);
    enum { SELECT = 0xca }; /* the first ? the second : the third, bit by bit */
    __m512i even_bytes = _mm512_set1_epi16(0xff);
    pairs[0] = (ivec)_mm512_ternarylogic_epi32(even_bytes, (__m512i)low, (__m512i)(high << 8), SELECT);
    pairs[1] = (ivec)_mm512_ternarylogic_epi32(even_bytes, (__m512i)(low >> 8), (__m512i)high, SELECT);
}

INLINE ivec spread_point(ivec pair, int i)
{
    long long first_bits = 0x2a2228200a020800 + i * 0x1010101010101010; /* of each byte of two lanes */
    return (ivec)_mm512_multishift_epi64_epi8(_mm512_set1_epi64(first_bits), (__m512i)pair);
}

INLINE ivec sevens_and_eights(ivec bits, int i)
{
    /* A byte of the matrix says which bits make one of the result's. The highest comes first. */
    return (ivec)_mm512_gf2p8affine_epi64_epi8((__m512i)bits, _mm512_set1_epi64(0x0101010110101010LL << i), 0x88);
}
