/* Transpositions, in loops that compilers vectorise for any processor. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { SQUARE_ELEMENTS = 32 * 32 };

static inline void interleave_halves(uint8_t *restrict out, const uint8_t *restrict in, size_t size)
{
    for (size_t i = 0; i < SQUARE_ELEMENTS / 2; i++) {
        memcpy(out + 2 * i * size, in + i * size, size);
        memcpy(out + (2 * i + 1) * size, in + (i + SQUARE_ELEMENTS / 2) * size, size);
    }
}

/* 32 by 32 elements of 1 or 2 bytes. Interleaving rotates an index's ten bits by one, so five times swap row and
 * column. */
static inline void transpose_square(uint8_t *out, const uint8_t *in, size_t size)
{
    uint8_t spare[2 * SQUARE_ELEMENTS];
    for (int round = 0; round < 5; round++) {
        uint8_t *to = round % 2 ? spare : out;
        if (size == 1)
            interleave_halves(to, in, 1);
        else
            interleave_halves(to, in, 2);
        in = to;
    }
}

typedef float four_floats __attribute__((vector_size(16)));

#ifdef __clang__
#define SHUFFLE_FOURS __builtin_shufflevector
#else
#define SHUFFLE_FOURS(a, b, ...) __builtin_shuffle(a, b, (__attribute__((vector_size(16))) int){__VA_ARGS__})
#endif

static inline void interleave_fours(four_floats out[4], const four_floats in[4])
{
    out[0] = SHUFFLE_FOURS(in[0], in[2], 0, 4, 1, 5);
    out[1] = SHUFFLE_FOURS(in[0], in[2], 2, 6, 3, 7);
    out[2] = SHUFFLE_FOURS(in[1], in[3], 0, 4, 1, 5);
    out[3] = SHUFFLE_FOURS(in[1], in[3], 2, 6, 3, 7);
}

static inline void transpose_fours(float *out, size_t out_stride, const float *in, size_t in_stride)
{
    four_floats fours[4], spare[4];
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; i++)
        memcpy(&fours[i], in + i * in_stride, sizeof *fours);
    interleave_fours(spare, fours);
    interleave_fours(fours, spare);
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; i++)
        memcpy(out + i * out_stride, &fours[i], sizeof *fours);
}

/* `rows` and `columns` are those of `in`. */
static inline void transpose_floats(float *out, size_t out_stride, const float *in, size_t in_stride, size_t rows,
                                    size_t columns)
{
    size_t even_rows = rows / 4 * 4, even_columns = columns / 4 * 4;
    for (size_t row = 0; row < even_rows; row += 4)
        for (size_t column = 0; column < even_columns; column += 4)
            transpose_fours(out + column * out_stride + row, out_stride, in + row * in_stride + column, in_stride);
    for (size_t row = 0; row < rows; row++)
        for (size_t column = row < even_rows ? even_columns : 0; column < columns; column++)
            out[column * out_stride + row] = in[row * in_stride + column];
}
