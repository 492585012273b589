// Hands a product to the CPU and takes its results back, through mapped memory. A kernel is sooner at that than a copy
// engine and an event, and can be part of a graph.
#include "backend/cuda/common.cuh"

extern "C" {
#include "backend/cuda/panel_kernels.h"
}

constexpr int THREADS = 256;

__global__ void __launch_bounds__(THREADS) handoff_kernel(context ctx, const __grid_constant__ handoff_args args)
{
    __shared__ int32_t slots[MAX_EXPERTS]; // read once, since the host may add to them
    for (int expert = threadIdx.x; expert < args.experts; expert += THREADS)
        slots[expert] = args.slots ? load_settled(&args.slots[expert]) : NO_SLOT;
    __syncthreads();
    await_inputs(ctx);
    release_next_kernel();
    for (int i = threadIdx.x; args.experts && i < ctx.batch->row_count * CHOICE_STRIDE; i += THREADS)
        if (const int expert = args.chosen[i].index; i % CHOICE_STRIDE < args.used)
            args.host_choices[i] = slots[expert] == NO_SLOT ? expert : ~expert;
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0)
        *args.ready = 1;
    for (int tile = threadIdx.x; args.slots && tile < args.tiles->count; tile += THREADS)
        args.tiles->tiles[tile].expert = slots[args.tiles->tiles[tile].expert];
}

void launch_handoff(const struct launch *launch, const handoff_args *args)
{
    start_kernel<handoff_kernel>(launch, {"to the host"}, 1, THREADS, 0, *args);
}

// A thread block takes one row, or with experts one of a row's choices.
__global__ void __launch_bounds__(THREADS) fetch_kernel(context ctx, const __grid_constant__ fetch_args args)
{
    release_next_kernel();
    int from = blockIdx.x, to = blockIdx.x;
    if (from >= ctx.batch->row_count)
        return leave_idle(ctx);
    if (const int choice = blockIdx.x * CHOICE_STRIDE + blockIdx.y; args.placed)
        from = load_settled(&args.host_choices[choice]);
    await_inputs(ctx);
    if (args.placed)
        to = args.placed[blockIdx.x * CHOICE_STRIDE + blockIdx.y].index;
    const int column = 4 * (blockIdx.z * THREADS + threadIdx.x);
    if (from >= 0 && column < ROUND_UP(args.width, PART_ROWS))
        at<float4>(args.to + size_t(to) * args.stride + column) =
            column < args.width ? at<float4>(args.from + size_t(from) * args.stride + column) : float4{};
}

void launch_fetch(const struct launch *launch, const fetch_args *args)
{
    const dim3 grid(launch->shape.rows, args->placed ? args->used : 1, DIVIDE_UP(args->width, 4 * THREADS));
    start_kernel<fetch_kernel>(launch, {"from the host"}, grid, THREADS, 0, *args);
}
