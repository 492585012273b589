/* MLX's affine quantisation: a row is one stream of unsigned codes, lowest bit first, with a scale and a bias for each
 * group of columns. The widths follow from the shapes, so config.json's overrides by module are not needed. */
#pragma once

#include "weights/tensor.h"

#define MLX_LAYOUT LAYOUT_5_MIN_32

struct mlx_format {
    const struct tensor *scales, *biases;
    int bits, group;
};

/* Fills in the widths, given the scales and biases of `codes`. Fails unless they are [rows, columns] weights that fit
 * the layout. */
bool mlx_measure(struct mlx_format *format, const struct tensor *codes, int rows, int columns, struct error *err);

/* The layout's scales are float16, which holds MLX's BF16 ones exactly from 2^-17 up. Any other is rounded. */
void mlx_unpack(const struct mlx_format *format, const uint8_t *codes, const uint8_t *scales, const uint8_t *biases,
                int columns, struct matrix_row *out);
