// An encoder's small kernels: patches, LayerNorm, learned positions, clamps, joining and pooling.
#include "backend/cuda/common.cuh"

extern "C" {
#include "backend/cuda/encoder_kernels.h"
#include "backend/patch_grid.h"
}

constexpr int THREADS = 256;

__global__ void patches_kernel(context ctx, activations patches, int width)
{
    release_next_kernel();
    await_inputs(ctx);
    const int row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (row < ctx.batch->row_count && column < width)
        store_activations(patches, row, column, uint16_t(to_halves(ctx.batch->rows[row].embedding[column], 0)));
}

void launch_patches(const struct launch *launch, activations patches, int width)
{
    start_kernel<patches_kernel>(launch, {"patches"}, dim3(launch->shape.rows, DIVIDE_UP(width, THREADS)), THREADS, 0,
                                 patches, width);
}

// A thread block a row. Each thread has four columns in each of its parts.
__global__ void __launch_bounds__(MAX_HIDDEN / 8)
    layer_norm_kernel(context ctx, const __grid_constant__ layer_norm_args args)
{
    release_next_kernel();
    const int row = blockIdx.x, columns[2] = {int(4 * threadIdx.x), int(4 * (threadIdx.x + blockDim.x))};
    if (row >= ctx.batch->row_count)
        return leave_idle(ctx);
    await_inputs(ctx);
    const size_t start = size_t(row) * args.stride;
    float4 x[2] = {};
    float sum = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if (columns[i] < args.width)
            x[i] = at<float4>(args.input + start + columns[i]) + sum_segments(args.update, start + columns[i]);
        if (columns[i] < args.width && args.update.count)
            at<float4>(args.input + start + columns[i]) = x[i];
        sum = add_dot(sum, x[i], {1, 1, 1, 1});
    }
    const float shift = -block_sum(sum) / float(args.width);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if (columns[i] < args.width)
            x[i] = x[i] + float4{shift, shift, shift, shift};
        squares = add_dot(squares, x[i], x[i]);
    }
    __syncthreads();
    const float factor = rms_factor(block_sum(squares), args.width, args.epsilon);
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if (columns[i] >= args.width)
            continue;
        const float4 normed = x[i] * factor * at<float4>(args.weight + columns[i]) + at<float4>(args.bias + columns[i]);
        if (args.floats)
            at<float4>(args.floats + start + columns[i]) = normed;
        if (args.halves.values)
            store_activations(args.halves, row, columns[i], to_halves(normed));
    }
}

void launch_layer_norm(const struct launch *launch, const layer_norm_args *args)
{
    start_kernel<layer_norm_kernel>(launch, {"layer norm"}, launch->shape.rows, ROUND_UP(DIVIDE_UP(args->width, 8), 32),
                                    0, *args);
}

__global__ void positions_kernel(context ctx, const __grid_constant__ positions_args args)
{
    release_next_kernel();
    await_inputs(ctx);
    const int row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (row >= ctx.batch->row_count || column >= args.width)
        return;
    const batch_row &place = ctx.batch->rows[row];
    float &x = args.rows[size_t(row) * args.stride + column];
    if (args.types)
        x += args.types[place.token_type * args.width + column];
    if (args.table && !args.side)
        x += args.table[place.position * args.width + column];
    if (args.by_axis)
        x = x + args.table[place.rope[1] * args.width + column] +
            args.table[(args.side + place.rope[0]) * args.width + column];
    for (int i = 0; args.side && !args.by_axis && i < 4; i++) {
        const table_corner corner =
            patch_corner(args.side, place.rope, (&place)[place.span.last - place.position].rope, i);
        x = fmaf(args.table[corner.index * args.width + column], corner.weight, x);
    }
}

void launch_positions(const struct launch *launch, const positions_args *args)
{
    start_kernel<positions_kernel>(launch, {"positions"}, dim3(launch->shape.rows, DIVIDE_UP(args->width, THREADS)),
                                   THREADS, 0, *args);
}

__global__ void clamp_kernel(context ctx, const __grid_constant__ clamp_args args)
{
    release_next_kernel();
    await_inputs(ctx);
    const int row = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (row >= ctx.batch->row_count || column >= args.width)
        return;
    const activations &halves = args.input_halves;
    float x = args.input ? args.input[size_t(row) * args.input_stride + column]
                         : __half22float2(as_half2(halves.values[activation_index(halves.capacity, row, column)])).x;
    if (args.up)
        x = tanh_gelu(x) * args.up[size_t(row) * args.up_stride + column];
    x = fminf(fmaxf(x, args.least), args.most);
    if (args.floats)
        args.floats[size_t(row) * args.stride + column] = x;
    if (args.halves.values)
        store_activations(args.halves, row, column, uint16_t(to_halves(x * args.shrink, 0)));
}

void launch_clamp(const struct launch *launch, const clamp_args *args)
{
    start_kernel<clamp_kernel>(launch, {"clamp"}, dim3(launch->shape.rows, DIVIDE_UP(args->width, THREADS)), THREADS, 0,
                               *args);
}

__global__ void join_kernel(context ctx, const __grid_constant__ join_args args)
{
    release_next_kernel();
    await_inputs(ctx);
    const int output = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (output >= ctx.batch->output_count || column >= args.count * args.width)
        return;
    const int row = ctx.batch->outputs[output].row + 1 - args.count + column / args.width;
    store_activations(args.joined, output, column,
                      uint16_t(to_halves(args.rows[size_t(row) * args.stride + column % args.width], 0)));
}

// It also clears the row's padding, which the norm after it reads.
__global__ void sum_rows_kernel(context ctx, const __grid_constant__ join_args args)
{
    release_next_kernel();
    await_inputs(ctx);
    const int output = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (output >= ctx.batch->output_count || column >= args.stride)
        return;
    float sum = 0;
    for (int last = ctx.batch->outputs[output].row, row = last + 1 - args.count; row <= last; row++)
        sum += args.rows[size_t(row) * args.stride + column];
    args.sums[size_t(output) * args.stride + column] =
        column < args.width ? sum * args.scale[column] + args.bias[column] : 0;
}

void launch_join(const struct launch *launch, const join_args *args)
{
    if (args->scale)
        return start_kernel<sum_rows_kernel>(
            launch, {"join"}, dim3(launch->shape.outputs, DIVIDE_UP(args->stride, THREADS)), THREADS, 0, *args);
    const dim3 grid(launch->shape.outputs, DIVIDE_UP(args->count * args->width, THREADS));
    start_kernel<join_kernel>(launch, {"join"}, grid, THREADS, 0, *args);
}

__global__ void pool_kernel(context ctx, const __grid_constant__ pool_args args)
{
    release_next_kernel();
    await_inputs(ctx);
    const int output = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    if (output >= ctx.batch->output_count || column >= args.width)
        return;
    const int last = args.picked ? output : ctx.batch->outputs[output].row;
    const int count = args.averages ? ctx.batch->rows[last].position + 1 : 1;
    float sum = 0;
    for (int row = last + 1 - count; row <= last; row++)
        sum += args.rows[size_t(row) * args.stride + column];
    args.pooled[size_t(output) * args.stride + column] = sum / float(count);
}

void launch_pool(const struct launch *launch, const pool_args *args)
{
    start_kernel<pool_kernel>(launch, {"pool"}, dim3(launch->shape.outputs, DIVIDE_UP(args->width, THREADS)), THREADS,
                              0, *args);
}
