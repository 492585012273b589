// Quantises activations as the CPU does, into `coded_rows` (packing.h).
#pragma once

#include "backend/cuda/common.cuh"

// Adding it rounds a float to an integer, which is then the sum's low bits.
constexpr float ROUNDING_BIAS = 0x1.8p23f;

// Magnitudes are compared as integers, so that a NaN reaches the scale.
DEVICE uint32_t largest_magnitude(float4 x)
{
    auto size = [](float value) { return __float_as_uint(value) & 0x7fffffff; };
    return max(max(size(x.x), size(x.y)), max(size(x.z), size(x.w)));
}

DEVICE void store_quad(const coded_rows &to, int row, int column, float4 x, float largest)
{
    const float inverse = largest > 0x1p-100f ? 127 / largest : 0, values[4] = {x.x, x.y, x.z, x.w};
    uint32_t word = 0;
    int sum = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint32_t code = __float_as_uint(fmaf(values[i], inverse, ROUNDING_BIAS)) & 0xff;
        word |= code << 8 * i;
        sum += int8_t(code);
    }
    const bool large = to.block == BLOCK_COLUMNS;
    for (int distance = 1; distance < (large ? 4 : to.block / 4); distance *= 2)
        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    const int columns = coded_columns(to.block), place = column & (columns - 1), block = place >> (__ffs(to.block) - 1);
    uint8_t *chunk = coded_chunk(to, column >> (large ? 8 : 7), row);
    at<uint32_t>(chunk + place / 64 * 64 + place % 16 * 4 + place / 16 % 4 * 4) = word;
    if (large && place % 16 == 0)
        at<uint16_t>(chunk + coded_sums_offset(BLOCK_COLUMNS) + place / 8) = uint16_t(to_halves(float(sum), 0));
    if (place & (to.block - 1))
        return;
    at<float>(chunk + coded_scales_offset(to.block) + 4 * block) = largest / 127;
    if (!large && to.block >= 32)
        at<float>(chunk + coded_sums_offset(to.block) + 4 * block) = float(sum);
}

// By all threads of a block, which together hold whole blocks of one row, and at most MAX_HIDDEN columns. A warp has
// 128 consecutive columns in each of its parts. Those from `end` on, which is a multiple of 128, are left out.
template <int PARTS>
DEVICE void store_coded(const coded_rows &to, int row, const int *columns, const float4 (&x)[PARTS], int end)
{
    __shared__ uint32_t warp_magnitudes[MAX_HIDDEN / 128];
    uint32_t magnitudes[PARTS];
#pragma unroll
    for (int i = 0; i < PARTS; i++) {
        magnitudes[i] = largest_magnitude(x[i]);
        if (to.block != BLOCK_COLUMNS)
            for (int distance = 1; distance < to.block / 4; distance *= 2)
                magnitudes[i] = max(magnitudes[i], __shfl_xor_sync(ALL_LANES, magnitudes[i], distance));
        else if (magnitudes[i] = __reduce_max_sync(ALL_LANES, magnitudes[i]); lane_index() == 0)
            warp_magnitudes[columns[i] % MAX_HIDDEN / 128] = magnitudes[i];
    }
    if (to.block == BLOCK_COLUMNS)
        __syncthreads();
#pragma unroll
    for (int i = 0; i < PARTS; i++) {
        if (columns[i] >= end)
            continue;
        if (to.block == BLOCK_COLUMNS)
            magnitudes[i] = max(magnitudes[i], warp_magnitudes[(columns[i] % MAX_HIDDEN / 128) ^ 1]);
        store_quad(to, row, columns[i], x[i], __uint_as_float(magnitudes[i]));
    }
}
