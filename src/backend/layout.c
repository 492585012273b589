#include "backend/layout.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/half.h"

static const int8_t nonlinear_values[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
static const int8_t doubled_fp4_values[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
static const int8_t odd_values[16] = {-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15};

const struct layout layouts[LAYOUT_COUNT] = {
    [LAYOUT_F32] = {.name = "f32", .bits = 32},
    [LAYOUT_F16] = {.name = "f16", .bits = 16},
    [LAYOUT_BF16] = {.name = "bf16", .bits = 16},
    [LAYOUT_4_ZERO_32] = {.name = "4-zero-32", .bits = 4, .block = 32, .group = 32, .zero = 8},
    [LAYOUT_5_ZERO_32] = {.name = "5-zero-32", .bits = 5, .block = 32, .group = 32, .zero = 16},
    [LAYOUT_8_ZERO_32] = {.name = "8-zero-32", .bits = 8, .block = 32, .group = 32, .zero = 128},
    [LAYOUT_5_MIN_32] = {.name = "5-min-32", .bits = 5, .block = 32, .group = 32, .has_min = true},
    [LAYOUT_4_MIN_256] = {.name = "4-min-256", .bits = 4, .block = 256, .group = 32, .has_min = true},
    [LAYOUT_5_MIN_256] = {.name = "5-min-256", .bits = 5, .block = 256, .group = 32, .has_min = true},
    [LAYOUT_6_ZERO_256] = {.name = "6-zero-256", .bits = 6, .block = 256, .group = 16, .zero = 32},
    [LAYOUT_4_TABLE_256] = {.name = "4-table-256", .bits = 4, .block = 256, .group = 32, .table = nonlinear_values},
    [LAYOUT_4_MIN_32] = {.name = "4-min-32", .bits = 4, .block = 32, .group = 32, .has_min = true},
    [LAYOUT_4_MIN_64] = {.name = "4-min-64", .bits = 4, .block = 64, .group = 64, .has_min = true},
    [LAYOUT_8_MIN_32] = {.name = "8-min-32", .bits = 8, .block = 32, .group = 32, .has_min = true},
    [LAYOUT_4_TABLE_32] = {.name = "4-table-32", .bits = 4, .block = 32, .group = 32, .table = nonlinear_values},
    [LAYOUT_4_FP4_32] = {.name = "4-fp4-32", .bits = 4, .block = 32, .group = 32, .table = doubled_fp4_values},
    [LAYOUT_4_FP4_16] =
        {.name = "4-fp4-16", .bits = 4, .block = 16, .group = 16, .table = doubled_fp4_values, .short_scales = true},
    [LAYOUT_2_MIN_256] = {.name = "2-min-256", .bits = 2, .block = 256, .group = 16, .has_min = true},
    [LAYOUT_4_ZERO_256] = {.name = "4-zero-256", .bits = 4, .block = 256, .group = 16, .zero = 8},
    [LAYOUT_4_ODD_256] = {.name = "4-odd-256", .bits = 4, .block = 256, .group = 32, .table = odd_values},
};

size_t layout_bytes(enum layout_id layout, size_t weights)
{
    const struct layout *l = &layouts[layout];
    size_t bytes = weights * (size_t)l->bits / 8;
    if (l->block)
        bytes += weights / (size_t)l->block * (l->has_min ? 4 : l->short_scales ? 1 : 2);
    if (l->group < l->block)
        bytes += weights / (size_t)l->group * (l->has_min ? 3 : 2) / 2;
    return bytes;
}

struct matrix_row matrix_row_new(int columns)
{
    size_t groups = DIVIDE_UP((size_t)columns, 16);
    return (struct matrix_row){
        .codes = xcalloc((size_t)columns, sizeof(float)),
        .sub_scales = xcalloc(groups, 1),
        .sub_mins = xcalloc(groups, 1),
        .scales = xcalloc(groups, sizeof(float)),
        .mins = xcalloc(groups, sizeof(float)),
        .row_scale = 1,
    };
}

void matrix_row_free(struct matrix_row *row)
{
    free(row->codes);
    free(row->sub_scales);
    free(row->sub_mins);
    free(row->scales);
    free(row->mins);
    *row = (struct matrix_row){0};
}

static void coded_values(const struct matrix_row *row, const struct layout *layout, int columns, float *values)
{
    for (int group = 0; group < columns / layout->group; group++) {
        int first = group * layout->group, block = first / layout->block;
        float scale = row->scales[block] * (float)row->sub_scales[group];
        float min = layout->has_min ? row->mins[block] * (float)row->sub_mins[group] : 0;
        for (int i = first; i < first + layout->group; i++) {
            int value = layout->table ? layout->table[row->codes[i]] : row->codes[i] - layout->zero;
            values[i] = scale * (float)value - min;
        }
    }
}

void matrix_row_values(const struct matrix_row *row, enum layout_id layout, int columns, float *values)
{
    const uint16_t *halves = (const uint16_t *)row->codes;
    if (layouts[layout].block)
        coded_values(row, &layouts[layout], columns, values);
    else if (layout == LAYOUT_F32)
        memcpy(values, row->codes, (size_t)columns * sizeof(float));
    else
        for (int i = 0; i < columns; i++)
            values[i] = layout == LAYOUT_F16 ? f16_to_float(halves[i]) : bf16_to_float(halves[i]);
    for (int i = 0; i < columns && row->row_scale != 1; i++)
        values[i] *= row->row_scale;
}
