/* The few weight layouts that kernels know, and how loaders hand weights over.
 *
 * A loader presents any file format as rows of unpacked codes and scales. Each back end packs those, without loss,
 * into the order its kernels read. For the coded layouts, the weight in column i is
 *
 *     scales[i / block] * sub_scales[i / group] * value(codes[i]) - mins[i / block] * sub_mins[i / group]
 *
 * where value(code) is table[code], or code - zero when there is no table. In any layout, it is then multiplied by
 * the row's `row_scale`. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Named by code width, what shifts or maps the codes, and the block size. */
enum layout_id {
    LAYOUT_F32,
    LAYOUT_F16,
    LAYOUT_BF16,
    LAYOUT_4_ZERO_32,
    LAYOUT_5_ZERO_32,
    LAYOUT_8_ZERO_32,
    LAYOUT_5_MIN_32,
    LAYOUT_4_MIN_256,   /* sub-scales and sub-mins in 0..63 */
    LAYOUT_5_MIN_256,   /* likewise */
    LAYOUT_6_ZERO_256,  /* sub-scales in -128..127, one for every 16 codes */
    LAYOUT_4_TABLE_256, /* sub-scales in -32..31 */
    LAYOUT_4_MIN_32,
    LAYOUT_4_MIN_64,
    LAYOUT_8_MIN_32,
    LAYOUT_4_TABLE_32,
    LAYOUT_4_FP4_32,   /* the table is twice the values of E2M1 */
    LAYOUT_4_FP4_16,   /* likewise, with short scales; `columns` is a multiple of 32 */
    LAYOUT_2_MIN_256,  /* sub-scales and sub-mins in 0..15, one of each for every 16 codes */
    LAYOUT_4_ZERO_256, /* sub-scales as LAYOUT_6_ZERO_256 has them */
    LAYOUT_4_ODD_256,  /* the table is the odd numbers from -15 to 15; sub-scales in -32..31 */
    LAYOUT_COUNT,
};

struct layout {
    const char *name;
    int bits;            /* of a code or a float */
    int block;           /* codes that share a scale; 0 for floats */
    int group;           /* codes that share a sub-scale; when it equals `block`, sub-scales and sub-mins are 1 */
    int zero;            /* the code that means 0 */
    bool has_min;        /* otherwise `mins` and `sub_mins` are not filled in */
    const int8_t *table; /* 16 entries, or NULL */
    bool short_scales;   /* a scale is 0 or a normal, positive float16 whose low 7 bits are 0, so a byte holds it */
};

extern const struct layout layouts[LAYOUT_COUNT];

/* About what a back end needs for so many weights. */
size_t layout_bytes(enum layout_id layout, size_t weights);

/* One unpacked row. Every scale and min is exactly a float16. */
struct matrix_row {
    uint8_t *codes; /* one a column; for the float layouts, the values as they are stored */
    int8_t *sub_scales;
    uint8_t *sub_mins;
    float *scales, *mins;
    /* Brings a format's wider scales into float16's range, and leaves the weights before it under 2^13.
     * It is 1 unless the source has `row_scales`. */
    float row_scale;
};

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
};

/* Room for a row of any layout. */
struct matrix_row matrix_row_new(int columns);
void matrix_row_free(struct matrix_row *row);

/* The row's weights, by the formula above. */
void matrix_row_values(const struct matrix_row *row, enum layout_id layout, int columns, float *values);
