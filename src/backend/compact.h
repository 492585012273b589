/* Compact forms: how the types of 1 to 3 bits, and FP8, stay as small as their files.
 *
 * A loader presents a type of few bits in a 4-bit layout, and names the form that its codes also fit. A device may keep
 * that form, and expand it to the layout just before each product. Whether it does changes no bit. In every form,
 *
 *     code = (offset + size) ^ (negated ? 15 : 0)
 *
 * Without a grid, each size is stored, and none is negated. With one, the sizes of 4 or 8 neighbouring columns are a
 * *point* of the grid, which is stored by its index. The block is then 256 columns, and sub-scales are odd. */
#pragma once

#include "backend/layout.h"

enum sign_form {
    SIGNS_NONE,
    SIGNS_BY_COLUMN,
    SIGNS_EVEN,     /* by column, but every eight have an even number of negated codes, so seven signs are enough */
    SIGNS_BY_POINT, /* one for all of a point's columns */
    SIGNS_BY_RUN,   /* one for 32 columns, whose sub-scale is under 16 */
};

struct compact {
    int size_bits, offset;
    const uint16_t *grid; /* or NULL */
    int index_bits, point_columns;
    enum sign_form signs;
    int run_subs; /* the sub-scales that 32 columns have: 1 or 2 */
    const char *name;
};

extern const uint16_t iq1_grid[2048], iq2_xxs_grid[256], iq2_xs_grid[512], iq2_s_grid[1024], iq3_xxs_grid[256],
    iq3_s_grid[512];

/* clang-format off */
#define COMPACT_FORMS(X)                                                                    \
    /*                 size offset grid          index point signs            subs name */  \
    X(COMPACT_2,       2,   0,     NULL,         0,    0,    SIGNS_NONE,      0,   "2")       \
    X(COMPACT_3,       3,   0,     NULL,         0,    0,    SIGNS_NONE,      0,   "3")       \
    X(COMPACT_Q3_K,    3,   4,     NULL,         0,    0,    SIGNS_NONE,      0,   "Q3_K")    \
    X(COMPACT_IQ1_S,   2,   12,    iq1_grid,     11,   8,    SIGNS_BY_RUN,    1,   "IQ1_S")   \
    X(COMPACT_IQ1_M,   2,   12,    iq1_grid,     11,   8,    SIGNS_BY_POINT,  2,   "IQ1_M")   \
    X(COMPACT_IQ2_XXS, 2,   8,     iq2_xxs_grid, 8,    8,    SIGNS_EVEN,      1,   "IQ2_XXS") \
    X(COMPACT_IQ2_XS,  2,   8,     iq2_xs_grid,  9,    8,    SIGNS_EVEN,      2,   "IQ2_XS")  \
    X(COMPACT_IQ2_S,   2,   8,     iq2_s_grid,   10,   8,    SIGNS_BY_COLUMN, 2,   "IQ2_S")   \
    X(COMPACT_IQ3_XXS, 3,   8,     iq3_xxs_grid, 8,    4,    SIGNS_EVEN,      1,   "IQ3_XXS") \
    X(COMPACT_IQ3_S,   3,   8,     iq3_s_grid,   9,    4,    SIGNS_BY_COLUMN, 1,   "IQ3_S")
/* clang-format on */

#define COMPACT_ID(id, ...) id,
enum compact_id { COMPACT_FORMS(COMPACT_ID) COMPACT_COUNT };
#undef COMPACT_ID

extern const struct compact compacts[COMPACT_COUNT];

/* FP8 is presented as 16-bit floats. Beside those, a row has the E4M3 codes and the scales that they were made from. */
enum fp8_form {
    FP8_PLAIN,  /* float16(code / 256) */
    FP8_BLOCKS, /* float16(code * scales[i / FP8_BLOCK]), where no scale's size is over 1 */
    FP8_MX,     /* bfloat16(code * scales[i / MX_BLOCK]), where a scale is 2^-127, a normal power of two or infinite */
    FP8_FORMS,
};

enum { FP8_BLOCK = 128, MX_BLOCK = 32 };

extern const struct compact fp8_compacts[FP8_FORMS];

/* Shifted into a float16, an E4M3 number's bits give its value / 256, subnormals too. Its NaN reads as 480. */
static inline uint16_t e4m3_over_256(uint8_t code)
{
    return (uint16_t)((code & 0x80) << 8 | (code & 0x7f) << 7);
}

static inline const struct compact *fp8_form_of(const struct matrix_source *source)
{
    return layouts[source->layout].block ? NULL : source->compact;
}

/* What a device that keeps the compact form needs for a matrix, if it has one; as layout_bytes otherwise. */
size_t compact_bytes(const struct matrix_source *source);
