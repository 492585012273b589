// How both kernels of the float16 product end: where a warp's sums go, and what is fetched for the next product.
#pragma once

#include "backend/cuda/common.cuh"
#include "backend/cuda/matmul_plan.h"

// By one warp of each thread block.
DEVICE void warm_weights(const warming &warm)
{
    for (int run = blockIdx.x + gridDim.x * lane_index(); run < warm.runs; run += 32 * gridDim.x)
        prefetch_bulk(warm.start + run * warm.stride, warm.bytes);
}

struct strip_place {
    int first_feature, first_row, end_row, segment;
};

// The scales and then the biases of a lane's two features.
DEVICE float4 load_finish(const matmul_args &args, int first_feature, int expert)
{
    return at<float4>(args.matrix.finishes + (expert * args.matrix.rows + first_feature) / 2 + lane_index() / 4);
}

template <int WIDTH>
DEVICE void store_sums(const matmul_args &args, const strip_place &place, const float (&sums)[WIDTH / 2])
{
    int feature = place.first_feature + lane_index() / 4 * 2, row = place.first_row + threadIdx.x % 4 * 2;
    int stride = args.stride;
    float *output = args.output + place.segment * args.segment_stride + size_t(row) * stride + feature;
#pragma unroll
    for (int n = 0; n < WIDTH / 8; n++)
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (row + 8 * n + i < place.end_row)
                at<float2>(output + (8 * n + i) * stride) = {sums[4 * n + i], sums[4 * n + 2 + i]};
}

// Rows are written eight at a time: each expert's start at a multiple of that, and the buffers end at one.
template <int WIDTH>
DEVICE void store_swiglu(const matmul_args &args, const strip_place &place, const float (&sums)[WIDTH / 2])
{
    int column = place.first_feature / 2 + threadIdx.x % 4 * 2;
    uint16_t *output =
        args.activated.values + activation_index(args.activated.capacity, place.first_row + lane_index() / 4, column);
#pragma unroll
    for (int n = 0; n < WIDTH / 8; n++) {
        const float *four = &sums[4 * n];
        uint32_t two_columns = transpose_matrix(to_halves(swiglu(four[0], four[2]), swiglu(four[1], four[3])));
        if (place.first_row + 8 * n < place.end_row)
            at<uint32_t>(output + 8 * n * SLICE_COLUMNS) = two_columns;
    }
}

template <int WIDTH>
DEVICE void store_squared_relu(const matmul_args &args, const strip_place &place, const float (&sums)[WIDTH / 2])
{
    int column = place.first_feature + lane_index() / 4 * 2;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int row = place.first_row + threadIdx.x % 4 * 2 + i;
        uint16_t *output = args.activated.values + activation_index(args.activated.capacity, row, column);
#pragma unroll
        for (int n = 0; n < WIDTH / 8; n++)
            if (row + 8 * n < place.end_row)
                at<uint32_t>(output + 8 * n * SLICE_COLUMNS) =
                    to_halves(squared_relu(sums[4 * n + i]), squared_relu(sums[4 * n + 2 + i]));
    }
}

template <int WIDTH>
DEVICE void store_results(const matmul_args &args, const strip_place &place, const float (&sums)[WIDTH / 2])
{
    if (place.first_feature >= args.activated_rows)
        store_sums<WIDTH>(args, place, sums);
    else if (args.activation == ACTIVATION_SWIGLU)
        store_swiglu<WIDTH>(args, place, sums);
    else
        store_squared_relu<WIDTH>(args, place, sums);
}
