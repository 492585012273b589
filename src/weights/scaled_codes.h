/* Unpacking the formats whose scales are tensors of their own. Each is exact unless it says otherwise. */
#pragma once

#include "weights/encoding.h"

/* weight = scale * code + bias, where a row's codes are one stream of bits, the lowest first. F32 scales and biases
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
