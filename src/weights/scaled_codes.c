#include "weights/scaled_codes.h"

#include <math.h>

#include "base/alloc.h"

enum { RUN = 32, E8M0_BIAS = 127 };

float stored_float(const struct stored_weights *weights, enum part_role role, const uint8_t *row, int index)
{
    enum layout_id layout = weights->parts[role].tensor->type->layout;
    if (layout == LAYOUT_F32) {
        float value;
        memcpy(&value, row + (size_t)index * sizeof value, sizeof value);
        return value;
    }
    uint16_t bits = (uint16_t)(row[2 * index] | row[2 * index + 1] << 8);
    return layout == LAYOUT_F16 ? f16_to_float(bits) : bf16_to_float(bits);
}

static inline void split_pairs(const uint8_t *restrict bytes, uint8_t *restrict codes)
{
    for (int i = 0; i < RUN / 2; i++) {
        codes[2 * i] = bytes[i] & 15;
        codes[2 * i + 1] = bytes[i] >> 4;
    }
}

/* Eight codes fill a whole number of bytes. */
static void split_eight(const uint8_t *bytes, int bits, uint8_t *codes)
{
    uint64_t stream = 0;
    for (int i = 0; i < bits; i++)
        stream |= (uint64_t)bytes[i] << 8 * i;
    for (int i = 0; i < 8; i++)
        codes[i] = (uint8_t)(stream >> bits * i & ((1u << bits) - 1));
}

void split_codes(const struct stored_weights *weights, const uint8_t *bytes, struct matrix_row *out)
{
    int columns = weights->columns, bits = weights->bits;
    if (bits == 8)
        memcpy(out->codes, bytes, (size_t)columns);
    else if (bits == 4)
        for (int i = 0; i < columns; i += RUN)
            split_pairs(bytes + i / 2, out->codes + i);
    else
        for (int i = 0; i < columns; i += 8)
            split_eight(bytes + i / 8 * bits, bits, out->codes + i);
    size_t blocks = (size_t)(columns / layouts[weights->layout].block);
    memset(out->sub_scales, 1, blocks);
    memset(out->sub_mins, 1, blocks);
}

void settle_affine_scales(const struct stored_weights *weights, struct matrix_row *out)
{
    int blocks = weights->columns / layouts[weights->layout].block, exponent;
    float bound = 0;
    for (int block = 0; block < blocks; block++)
        bound = MAX(bound, fabsf(out->scales[block]) * (float)(1 << weights->bits) + fabsf(out->mins[block]));
    frexpf(bound, &exponent);
    out->row_scale = ldexpf(1, MAX(exponent - 13, -126));
    for (int block = 0; block < blocks; block++) {
        out->scales[block] = round_to_f16(out->scales[block] / out->row_scale);
        out->mins[block] = round_to_f16(out->mins[block] / out->row_scale);
    }
}

void unpack_mlx_affine(const struct stored_weights *weights, int row, struct matrix_row *out)
{
    split_codes(weights, stored_row(weights, PART_CODES, row), out);
    const uint8_t *scales = stored_row(weights, PART_SCALES, row), *biases = stored_row(weights, PART_EXTRA, row);
    int block_size = layouts[weights->layout].block;
    for (int block = 0; block < weights->columns / block_size; block++) {
        int group = block * block_size / weights->group;
        out->scales[block] = stored_float(weights, PART_SCALES, scales, group);
        out->mins[block] = -stored_float(weights, PART_EXTRA, biases, group);
    }
    settle_affine_scales(weights, out);
}

void settle_mxfp4_scales(int blocks, struct matrix_row *out)
{
    enum { LARGEST = 8 }; /* the exponent that the row's largest scale gets */
    int highest = LARGEST + 2;
    for (int block = 0; block < blocks; block++)
        highest = MAX(highest, (int)out->scales[block]);
    for (int block = 0; block < blocks; block++)
        out->scales[block] = round_to_f16(ldexpf(1, (int)out->scales[block] - highest + LARGEST));
    out->row_scale = ldexpf(0.5f, highest - E8M0_BIAS - LARGEST);
}

void unpack_mlx_mxfp4(const struct stored_weights *weights, int row, struct matrix_row *out)
{
    split_codes(weights, stored_row(weights, PART_CODES, row), out);
    const uint8_t *exponents = stored_row(weights, PART_SCALES, row);
    for (int block = 0; block < weights->columns / RUN; block++)
        out->scales[block] = exponents[block];
    settle_mxfp4_scales(weights->columns / RUN, out);
}

void unpack_mlx_nvfp4(const struct stored_weights *weights, int row, struct matrix_row *out)
{
    split_codes(weights, stored_row(weights, PART_CODES, row), out);
    const uint8_t *scales = stored_row(weights, PART_SCALES, row);
    for (int block = 0; block < weights->columns / weights->group; block++) {
        out->scales[block] = e4m3_to_float(scales[block] & 0x7f) / 2;    /* the table is doubled */
        for (int i = 0; scales[block] & 0x80 && i < weights->group; i++) /* the layout's scales have no sign */
            out->codes[block * weights->group + i] ^= 8;
    }
    out->row_scale = 1;
}

void unpack_nvfp4_multiplied(const struct stored_weights *weights, int row, struct matrix_row *out)
{
    unpack_mlx_nvfp4(weights, row, out);
    out->row_scale = stored_float(weights, PART_EXTRA, stored_row(weights, PART_EXTRA, row), 0);
}

void unpack_nvfp4_divided(const struct stored_weights *weights, int row, struct matrix_row *out)
{
    unpack_nvfp4_multiplied(weights, row, out);
    out->row_scale = 1 / out->row_scale;
}

void unpack_mlx_mxfp8(const struct stored_weights *weights, int row, struct matrix_row *out)
{
    const uint8_t *codes = stored_row(weights, PART_CODES, row), *exponents = stored_row(weights, PART_SCALES, row);
    uint16_t *values = (uint16_t *)out->codes;
    memcpy(out->fp8, codes, (size_t)weights->columns);
    for (int first = 0; first < weights->columns; first += MX_BLOCK) {
        float scale = out->scales[first / MX_BLOCK] = ldexpf(1, exponents[first / MX_BLOCK] - E8M0_BIAS);
        for (int i = first; i < first + MX_BLOCK; i++)
            values[i] = float_to_bf16(e4m3_to_float(codes[i]) * scale);
    }
    out->row_scale = 1;
}

void unpack_fp8(const struct stored_weights *weights, int row, struct matrix_row *out)
{
    const uint8_t *codes = stored_row(weights, PART_CODES, row), *scales = stored_row(weights, PART_SCALES, row);
    uint16_t *values = (uint16_t *)out->codes;
    int columns = weights->columns, group = weights->group;
    memcpy(out->fp8, codes, (size_t)columns);
    if (group >= columns) {
        for (int i = 0; i < columns; i++)
            values[i] = e4m3_over_256(codes[i]);
        out->row_scale = 256 * stored_float(weights, PART_SCALES, scales, 0);
        return;
    }
    out->row_scale = 0x1p-126f;
    for (int block = 0; block < DIVIDE_UP(columns, group); block++)
        out->row_scale = fmaxf(out->row_scale, fabsf(stored_float(weights, PART_SCALES, scales, block)));
    for (int first = 0; first < columns; first += group) {
        float share = stored_float(weights, PART_SCALES, scales, first / group) / out->row_scale;
        out->scales[first / group] = share;
        for (int i = first; i < MIN(first + group, columns); i++)
            values[i] = float_to_f16(e4m3_to_float(codes[i]) * share);
    }
}
