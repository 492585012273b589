#include "backend/layout.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/half.h"

const int8_t code_tables[CODE_TABLES][16] = {
    [TABLE_NONLINEAR] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
    [TABLE_FP4] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12},
    [TABLE_ODD] = {-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15},
    [TABLE_IQ2] = {0, 7, -1, -9, 0, -43, -25, -8, 8, 25, 43, 0, -7, 1, 9, 0},
    [TABLE_IQ3] = {-31, -26, -22, -18, -14, -10, -6, -2, 2, 6, 10, 14, 18, 22, 26, 31},
};

#define LAYOUT_ENTRY(id, ...) [id] = {__VA_ARGS__},
const struct layout layouts[LAYOUT_COUNT] = {
    [LAYOUT_F32] = {.name = "f32", .bits = 32},
    [LAYOUT_F16] = {.name = "f16", .bits = 16},
    [LAYOUT_BF16] = {.name = "bf16", .bits = 16},
    CODED_LAYOUTS(LAYOUT_ENTRY) /* and the coded ones */
};

size_t layout_bytes(enum layout_id layout, size_t weights)
{
    const struct layout *l = &layouts[layout];
    size_t bytes = weights * (size_t)l->bits / 8;
    if (l->block)
        bytes += weights / (size_t)l->block * (size_t)(l->scale_bits / 8 * (1 + l->has_min));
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
        .points = xcalloc(4 * groups, sizeof(uint16_t)),
        .fp8 = xcalloc((size_t)columns, 1),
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
    free(row->points);
    free(row->fp8);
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
            int value = layout->table ? code_tables[layout->table][row->codes[i]] : row->codes[i] - layout->zero;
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
