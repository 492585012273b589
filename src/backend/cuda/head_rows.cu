// Before and after a product that has a matrix for each head.
#include "backend/cuda/common.cuh"

extern "C" {
#include "backend/cuda/sparse_kernels.h"
}

constexpr int THREADS = 256;

__global__ void head_tiles_kernel(context ctx, const __grid_constant__ head_rows_args args)
{
    release_next_kernel();
    await_inputs(ctx);
    const int rows = ctx.batch->row_count, each = DIVIDE_UP(rows, args.tile_rows);
    for (int tile = threadIdx.x; tile < args.heads * each; tile += THREADS) {
        const int first = tile / each * args.head_rows;
        args.tiles->tiles[tile] = {tile / each, first + tile % each * args.tile_rows, first + rows};
    }
    if (threadIdx.x == 0)
        args.tiles->count = args.heads * each;
}

void launch_head_tiles(const struct launch *launch, const head_rows_args *args)
{
    start_kernel<head_tiles_kernel>(launch, {"heads: tiles"}, 1, THREADS, 0, *args);
}

// Each head's results and then its carried columns, with zeros after the last.
__global__ void join_heads_kernel(context ctx, const __grid_constant__ head_rows_args args)
{
    release_next_kernel();
    await_inputs(ctx);
    const int row = blockIdx.x, column = 4 * (blockIdx.y * THREADS + threadIdx.x);
    const int head = column / (args.outputs + args.carried), own = column % (args.outputs + args.carried);
    if (row >= ctx.batch->row_count || column >= args.stride)
        return;
    const float *from = own < args.outputs
                            ? args.results + size_t(head * args.head_rows + row) * args.results_stride + own
                            : args.input + size_t(row) * args.input_stride + head * (args.columns + args.carried) +
                                  args.columns + (own - args.outputs);
    at<float4>(args.output + size_t(row) * args.stride + column) = head < args.heads ? at<float4>(from) : float4{};
}

void launch_join_heads(const struct launch *launch, const head_rows_args *args)
{
    start_kernel<join_heads_kernel>(launch, {"heads: join"},
                                    dim3(launch->shape.rows, DIVIDE_UP(args->stride, 4 * THREADS)), THREADS, 0, *args);
}
