/* Unpacking the formats whose scales are tensors of their own. Each is exact unless it says otherwise. */
#pragma once

#include "backend/compact.h"
#include "base/half.h"
#include "weights/encoding.h"

static inline float e4m3_to_float(uint8_t code)
{
    return f16_to_float(e4m3_over_256(code)) * 256;
}

/* One value of a row of a part that holds floats. */
float stored_float(const struct stored_weights *weights, enum part_role role, const uint8_t *row, int index);

/* A row's codes from one stream of bits, the lowest first. Also sets the sub-scales, which these formats lack. */
void split_codes(const struct stored_weights *weights, const uint8_t *bytes, struct matrix_row *out);

/* Rounds the scales and mins in `out` to float16, under a row scale that brings them into its range. */
void settle_affine_scales(const struct stored_weights *weights, struct matrix_row *out);

/* weight = scale * code + bias. F32 scales and biases
 * are rounded to 11 bits, and so is one that is under 2^-24 of its row's largest weight. */
void unpack_mlx_affine(const struct stored_weights *weights, int row, struct matrix_row *out);

void unpack_mlx_mxfp4(const struct stored_weights *weights, int row, struct matrix_row *out);
void unpack_mlx_nvfp4(const struct stored_weights *weights, int row, struct matrix_row *out);
void unpack_mlx_mxfp8(const struct stored_weights *weights, int row, struct matrix_row *out);

/* ModelOpt multiplies by the tensor's own scale, and compressed-tensors divides. */
void unpack_nvfp4_multiplied(const struct stored_weights *weights, int row, struct matrix_row *out);
void unpack_nvfp4_divided(const struct stored_weights *weights, int row, struct matrix_row *out);

/* Where a row has several scales, its weights are rounded to 11 bits. */
void unpack_fp8(const struct stored_weights *weights, int row, struct matrix_row *out);

/* Turns the E8M0 exponents in `out->scales` into scales for the doubled FP4 table, and a row scale. */
void settle_mxfp4_scales(int blocks, struct matrix_row *out);
