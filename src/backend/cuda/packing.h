/* How matrices and activations lie in device memory. pack.c writes this, and decode.cuh reads it.
 *
 * A *strip* is 16 matrix rows: one warp's share of a tensor-core product. Lane 4g + t holds rows 2g (the even row)
 * and 2g + 1 (the odd row), and of every 16 columns (a *step*) the columns 2t, 2t + 1, 2t + 8 and 2t + 9.
 * A *chunk* is a strip's next chunk_columns: a plane of low bits, a plane of high bits, then the scales.
 * A *tile* is four strips, and is stored chunk by chunk, so that one copy fetches the next chunk of all four.
 *
 * Codes are never converted. Masked in place, they read as subnormal float16 numbers (code * 2^-24), and one fused
 * multiply-add makes them weights. Each row's scales are multiplied by a power of two that brings those weights into
 * float16's normal range, and the row's scale in `finishes` undoes it in the result. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "backend/layout.h"

#ifdef __cplusplus
#define PACKING_INLINE __host__ __device__ static constexpr
#else
#define PACKING_INLINE static inline
#endif

enum {
    STRIP_ROWS = 16,
    TILE_ROWS = 64,
    PART_ROWS = 128,     /* rows are padded to this: the two tiles that a thread block may take */
    SLICE_COLUMNS = 64,  /* four steps: 128 bytes of activations */
    BLOCK_COLUMNS = 256, /* columns are padded to this */
    MAX_PARTS = 4,       /* of a packed matrix, each in one layout */
    MAX_SEGMENTS = 4,
};

/* For each row pair, as words that hold the even row's value in the low half and the odd row's in the high half: */
enum scale_form {
    SCALES_NONE,
    SCALES_DIRECT,   /* a scale for every group */
    SCALES_SHORT,    /* the same in a byte each, so that a half has two groups' */
    SCALES_WITH_MIN, /* a scale and a min for every group */
    SCALES_SIX_BIT,  /* 64 * scale, 64 * min, then each group's sub-scale and sub-min in a stream of 6-bit fields */
    SCALES_BYTES,    /* a byte a row for each group's sub-scale + 128; the scales follow those of all pairs */
    SCALES_FP8,      /* a word for each row: a float, by which a code / 256 becomes its weight */
    SCALES_MXFP8,    /* the same, with the exponents of four such floats */
};

/* A matrix's *fragment form* is its layout, or for FP8 (backend/compact.h) one of these. */
enum { FRAGMENTS_FP8 = LAYOUT_COUNT, FRAGMENTS_MXFP8 };

struct format {
    int bits; /* 16 is float16 */
    enum scale_form scale_form;
    int group, zero;
    enum code_table table; /* codes stand for its values + 128, but FP4 codes are floats as they are */
};

PACKING_INLINE struct format coded_format(struct layout l)
{
    struct format f = {l.bits, SCALES_DIRECT, l.group, !l.table ? l.zero : l.table == TABLE_FP4 ? 0 : 128, l.table};
    if (l.sub_bits)
        f.scale_form = l.has_min ? SCALES_SIX_BIT : SCALES_BYTES;
    else if (l.has_min || l.scale_bits == 8)
        f.scale_form = l.has_min ? SCALES_WITH_MIN : SCALES_SHORT;
    return f;
}

/* Kernels need it at compile time. The other float layouts all become float16. */
PACKING_INLINE struct format format_of(int form)
{
#define FORMAT_CASE(id, ...)                                                                                           \
    if (form == (id)) {                                                                                                \
        struct layout traits = {__VA_ARGS__};                                                                          \
        return coded_format(traits);                                                                                   \
    }
    CODED_LAYOUTS(FORMAT_CASE)
#undef FORMAT_CASE
    struct format half = {16, SCALES_NONE, SLICE_COLUMNS, 0, NO_TABLE};
    struct format fp8 = {8, form == FRAGMENTS_FP8 ? SCALES_FP8 : SCALES_MXFP8, 32, 0, NO_TABLE};
    return form < LAYOUT_COUNT ? half : fp8;
}

/* Floats, and the types that most GGUF files are made of. Kernels for a few rows have a second build with only these,
 * since they wait for their own code, and wait less when it is short. */
PACKING_INLINE bool is_common_form(int form)
{
    return form <= LAYOUT_BF16 || form == LAYOUT_4_MIN_256 || form == LAYOUT_5_MIN_256 || form == LAYOUT_6_ZERO_256 ||
           form == LAYOUT_8_ZERO_32;
}

PACKING_INLINE bool is_fp8(struct format f)
{
    return f.scale_form == SCALES_FP8 || f.scale_form == SCALES_MXFP8;
}

PACKING_INLINE int chunk_columns(struct format f)
{
    return f.bits < 8 ? BLOCK_COLUMNS : 1024 / f.bits;
}

PACKING_INLINE int chunk_groups(struct format f)
{
    return chunk_columns(f) / f.group;
}

/* The low plane holds 4 bits of a code (all of 2, 8 or 16), as a slice or 16 bytes a lane at a time.
 * With 2 bits, a nibble holds the codes of two steps. */
PACKING_INLINE int low_plane_bytes(struct format f)
{
    return STRIP_ROWS * chunk_columns(f) * (f.bits == 5 || f.bits == 6 ? 4 : f.bits) / 8;
}

PACKING_INLINE int code_bytes(struct format f)
{
    return STRIP_ROWS * chunk_columns(f) * f.bits / 8;
}

/* Of one row pair. */
PACKING_INLINE int scale_words(struct format f)
{
    if (is_fp8(f))
        return 2;
    return f.scale_form == SCALES_DIRECT                                  ? chunk_groups(f)
           : f.scale_form == SCALES_WITH_MIN                              ? 2 * chunk_groups(f)
           : f.scale_form == SCALES_SIX_BIT                               ? chunk_groups(f)
           : f.scale_form == SCALES_BYTES || f.scale_form == SCALES_SHORT ? chunk_groups(f) / 2
                                                                          : 0;
}

PACKING_INLINE int chunk_bytes(struct format f)
{
    return code_bytes(f) + 8 * 4 * (scale_words(f) + (f.scale_form == SCALES_BYTES));
}

/* The odd row's codes are read four bits up, which saves a shift, so they count 16 times as much. */
PACKING_INLINE bool odd_row_raised(struct format f)
{
    return f.bits < 8 && !f.table;
}

/* Where, in each half of its word, a high plane keeps the even row's bits of a lane's n-th column pair.
 * The odd row's are four bits up. */
PACKING_INLINE int high_bit_position(struct format f, int n)
{
    int per_nibble = 4 / (f.bits - 4);
    return n % per_nibble * (f.bits - 4) + n / per_nibble % 2 * 8;
}

/* Where the n-th of a step's four FP4 codes has its size and its sign, in each half of the word. Moved to bits 9 and
 * 15, they are a float16 of 2^-14 times the value. */
PACKING_INLINE int fp4_size_position(int n)
{
    return 9 - 3 * n;
}

PACKING_INLINE int fp4_sign_position(int n)
{
    return n < 2 ? 15 - 3 * n : 16 - n;
}

/* A row's result is fma(sum, scale, bias). Without a bias that is minus zero, which changes no bit and needs no branch.
 */
struct pair_finish {
    float scales[2], biases[2];
};

/* Rows of one fragment form. */
struct matrix_part {
    const uint8_t *tiles;
    size_t bytes; /* of one matrix of the stack */
    int form, first_row;
};

/* Projections that share an input are one matrix, even when their layouts differ. */
struct packed_matrix {
    struct matrix_part parts[MAX_PARTS];
    int part_count;
    int stack;        /* experts, each with these rows; otherwise 1 */
    int rows, blocks; /* padded rows; padded columns / BLOCK_COLUMNS */
    /* Each sum is cut into this many runs of blocks, which are added in order. It depends on the shape alone. */
    int segments;
    int largest_chunk;                  /* bytes */
    const struct pair_finish *finishes; /* for each pair of rows of each matrix of the stack */
    size_t bytes;
};

/* Float16 rows in the order that the tensor cores read them from shared memory: by slice of 64 columns, then by row,
 * with the 16-byte pieces of a row permuted so that eight rows never share a bank. A page's keys lie the same way. */
struct activations {
    uint16_t *values;
    int capacity; /* rows; a multiple of 8 */
};

PACKING_INLINE size_t activation_index(int capacity, int row, int column)
{
    return ((size_t)(column / SLICE_COLUMNS) * capacity + row) * SLICE_COLUMNS + (column % SLICE_COLUMNS ^ row % 8 * 8);
}

/* Rows as int8, with a scale for each `block` columns: by chunk of coded_columns, then by row. A row's chunk holds
 *   codes   in each 64, quad t of every 16 side by side, so that a lane reads its four with one load
 *   sums    of the codes: a float16 for each 16 in a block of 256, and otherwise a float for each block
 *   scales  a float for each block */
struct coded_rows {
    uint8_t *chunks;
    int capacity, block;
};

PACKING_INLINE int coded_columns(int block)
{
    return block == BLOCK_COLUMNS ? BLOCK_COLUMNS : 128;
}

PACKING_INLINE int coded_sums_offset(int block)
{
    return coded_columns(block);
}

PACKING_INLINE int coded_scales_offset(int block)
{
    return coded_columns(block) + (block == BLOCK_COLUMNS ? 32 : 16);
}

/* In shared memory, where an odd number of 16-byte pieces spreads rows over the banks. */
PACKING_INLINE int coded_row_bytes(int block)
{
    return coded_columns(block) + 48;
}

/* In device memory, where it is whole sectors. */
PACKING_INLINE int coded_row_stride(int block)
{
    return coded_columns(block) + 64;
}

PACKING_INLINE uint8_t *coded_chunk(struct coded_rows rows, int chunk, int row)
{
    return rows.chunks + ((size_t)chunk * rows.capacity + row) * coded_row_stride(rows.block);
}
