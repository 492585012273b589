/* The few weight layouts that kernels know, and how loaders hand weights over.
 *
 * A loader presents any file format as rows of unpacked codes and scales. Each back end packs those, without loss,
 * into the order its kernels read. For the coded layouts, the weight in column i is
 *
 *     scales[i / block] * sub_scales[i / group] * value(codes[i]) - mins[i / block] * sub_mins[i / group]
 *
 * where value(code) is code - zero, or an entry of the layout's table. In any layout, it is then multiplied by
 * the row's `row_scale`. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* What codes stand for, where they are not plain integers. */
enum code_table {
    NO_TABLE,
    TABLE_NONLINEAR, /* GGUF's IQ4 values */
    TABLE_FP4,       /* twice the values of E2M1 */
    TABLE_ODD,       /* the odd numbers from -15 to 15 */
    TABLE_IQ2,       /* GGUF's IQ2 values from code 5 to 10, and around them eight times its IQ1 values */
    TABLE_IQ3,       /* half of GGUF's IQ3_XXS values */
    CODE_TABLES,
};

extern const int8_t code_tables[CODE_TABLES][16];

struct layout {
    int bits;  /* of a code or a float */
    int block; /* codes that share a scale; 0 for floats */
    int group; /* codes that share a sub-scale; when it equals `block`, sub-scales and sub-mins are 1 */
    /* The code that means 0. With a table: what kernels add to its values, to read them as unsigned bytes. */
    int zero;
    bool has_min; /* otherwise `mins` and `sub_mins` are not filled in */
    enum code_table table;
    /* 16 is a float16. With 8, a scale is 0 or a normal, positive float16 whose low 7 bits are 0. */
    int scale_bits;
    int sub_bits; /* of a sub-scale, which is signed, or of a sub-scale and a sub-min, which are not */
    const char *name;
};

/* The one table of coded layouts. Every back end derives its packing and its kernels from these traits. A layout is
 * named by its code width, what shifts or maps the codes, and its block. Columns are always a multiple of 32. */
/* clang-format off */
#define CODED_LAYOUTS(X)                                                                    \
    /*                    bits block group zero has_min table            scale sub  name */ \
    X(LAYOUT_4_ZERO_32,   4,   32,   32,   8,   false,  NO_TABLE,        16,   0,   "4-zero-32")   \
    X(LAYOUT_5_ZERO_32,   5,   32,   32,   16,  false,  NO_TABLE,        16,   0,   "5-zero-32")   \
    X(LAYOUT_8_ZERO_32,   8,   32,   32,   128, false,  NO_TABLE,        16,   0,   "8-zero-32")   \
    X(LAYOUT_5_MIN_32,    5,   32,   32,   0,   true,   NO_TABLE,        16,   0,   "5-min-32")    \
    X(LAYOUT_4_MIN_256,   4,   256,  32,   0,   true,   NO_TABLE,        16,   6,   "4-min-256")   \
    X(LAYOUT_5_MIN_256,   5,   256,  32,   0,   true,   NO_TABLE,        16,   6,   "5-min-256")   \
    X(LAYOUT_6_ZERO_256,  6,   256,  16,   32,  false,  NO_TABLE,        16,   8,   "6-zero-256")  \
    X(LAYOUT_4_TABLE_256, 4,   256,  32,   128, false,  TABLE_NONLINEAR, 16,   6,   "4-table-256") \
    X(LAYOUT_4_MIN_32,    4,   32,   32,   0,   true,   NO_TABLE,        16,   0,   "4-min-32")    \
    X(LAYOUT_4_MIN_64,    4,   64,   64,   0,   true,   NO_TABLE,        16,   0,   "4-min-64")    \
    X(LAYOUT_8_MIN_32,    8,   32,   32,   0,   true,   NO_TABLE,        16,   0,   "8-min-32")    \
    X(LAYOUT_4_TABLE_32,  4,   32,   32,   128, false,  TABLE_NONLINEAR, 16,   0,   "4-table-32")  \
    X(LAYOUT_4_FP4_32,    4,   32,   32,   12,  false,  TABLE_FP4,       16,   0,   "4-fp4-32")    \
    X(LAYOUT_4_FP4_16,    4,   16,   16,   12,  false,  TABLE_FP4,       8,    0,   "4-fp4-16")    \
    X(LAYOUT_2_MIN_256,   2,   256,  16,   0,   true,   NO_TABLE,        16,   4,   "2-min-256")   \
    X(LAYOUT_4_ZERO_256,  4,   256,  16,   8,   false,  NO_TABLE,        16,   8,   "4-zero-256")  \
    X(LAYOUT_4_ODD_256,   4,   256,  32,   15,  false,  TABLE_ODD,       16,   6,   "4-odd-256")   \
    X(LAYOUT_4_IQ2_256,   4,   256,  16,   128, false,  TABLE_IQ2,       16,   6,   "4-iq2-256")   \
    X(LAYOUT_4_IQ3_256,   4,   256,  32,   128, false,  TABLE_IQ3,       16,   6,   "4-iq3-256")   \
    X(LAYOUT_2_ZERO_64,   2,   64,   64,   1,   false,  NO_TABLE,        16,   0,   "2-zero-64")
/* clang-format on */

#define LAYOUT_ID(id, ...) id,
enum layout_id { LAYOUT_F32, LAYOUT_F16, LAYOUT_BF16, CODED_LAYOUTS(LAYOUT_ID) LAYOUT_COUNT };
#undef LAYOUT_ID

/* For code that runs with any layout. Kernels are specialised for each, from the table's rows as constants. */
extern const struct layout layouts[LAYOUT_COUNT];

/* About what a back end needs for so many weights. */
size_t layout_bytes(enum layout_id layout, size_t weights);

/* One unpacked row. Every scale and min is exactly a float16. */
struct matrix_row {
    uint8_t *codes; /* one a column; for the float layouts, the values as they are stored */
    int8_t *sub_scales;
    uint8_t *sub_mins;
    uint16_t *points; /* for a compact form with a grid: the point that each few codes came from */
    uint8_t *fp8;     /* for a compact form of FP8: the code that each value came from */
    float *scales, *mins;
    /* Brings a format's wider scales into float16's range, and leaves the weights before it under 2^13.
     * It is 1 unless the source has `row_scales`. */
    float row_scale;
};

struct compact;

/* A matrix of [rows, columns] = [outputs, inputs], readable in any order and from any thread.
 * In a coded layout, `columns` is a multiple of the block. */
struct matrix_source {
    int rows, columns;
    enum layout_id layout;
    void (*read_row)(const struct matrix_source *source, int row, struct matrix_row *out);
    /* Says that these rows are packed, so that the weights are never resident twice. May be NULL. */
    void (*release_rows)(const struct matrix_source *source, int first, int count);
    const void *context;
    bool row_scales;
    const float *bias;             /* [rows], which a product adds to its result; or NULL */
    const struct compact *compact; /* a narrower form that holds these codes (compact.h), or NULL */
};

/* Room for a row of any layout. */
struct matrix_row matrix_row_new(int columns);
void matrix_row_free(struct matrix_row *row);

/* The row's weights, by the formula above. */
void matrix_row_values(const struct matrix_row *row, enum layout_id layout, int columns, float *values);
