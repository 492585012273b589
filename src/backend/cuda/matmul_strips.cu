// The float16 product of a small matrix and up to eight rows, where latency is all that counts. It has matmul.cuh's
// bits.
//
// A thread block usually takes one segment of one strip, and each warp one block of its columns. The warps decode their
// weights into registers while the previous kernel still runs. What is left is the chain of tensor-core steps, whose
// sums pass from warp to warp.
#include "backend/cuda/decode.cuh"
#include "backend/cuda/matmul_store.cuh"
#include "backend/cuda/route.cuh"

constexpr int BLOCK_SLICES = BLOCK_COLUMNS / SLICE_COLUMNS, BLOCK_STEPS = BLOCK_COLUMNS / 16;
constexpr int HALF_A_TURN = 120; // nanoseconds, of the time that a warp holds the sums

template <bool COMMON>
static DEVICE void decode_block(fragment (&weights)[BLOCK_SLICES][4], const packed_matrix &matrix, int first_feature,
                                int block)
{
    matrix_part part = matrix.parts[0];
#pragma unroll
    for (int i = 1; i < MAX_PARTS; i++)
        if (i < matrix.part_count && first_feature >= matrix.parts[i].first_row)
            part = matrix.parts[i];
    const int tile = (first_feature - part.first_row) / TILE_ROWS, strip = first_feature % TILE_ROWS / STRIP_ROWS;
    with_decoder<COMMON>(part.form, [&](auto decoder) {
        const size_t first_chunk = (size_t(tile) * matrix.blocks + block) * (BLOCK_SLICES / decoder.SLICES);
#pragma unroll
        for (int slice = 0; slice < BLOCK_SLICES; slice++) {
            if (slice % decoder.SLICES == 0)
                decoder.open(part.tiles + (4 * (first_chunk + slice / decoder.SLICES) + strip) * decoder.BYTES);
            decoder.decode(slice % decoder.SLICES, weights[slice]);
        }
    });
}

static DEVICE void load_input(uint32_t (&input)[2 * BLOCK_STEPS], const matmul_args &args, int block)
{
    const int row = min(lane_index() / 4, args.rows - 1);
#pragma unroll
    for (int slice = 0; slice < BLOCK_SLICES; slice++) {
        const uint16_t *from = args.input.values +
                               activation_index(args.input.capacity, 0, (block * BLOCK_SLICES + slice) * SLICE_COLUMNS);
#pragma unroll
        for (int i = 0; i < 8; i++)
            input[8 * slice + i] = at<uint32_t>(from + activation_index(0, row, 8 * i + lane_index() % 4 * 2));
    }
}

// A *task* is one segment of one strip. Those of a second product follow the first one's.
struct strips_work {
    matmul_args products[2];
    int first_tasks, block_tasks, task_warps;
    routings routes; // they depend on the same kernel as a shared expert's second product, so they run beside it
};

template <bool COMMON>
__global__ void __launch_bounds__(32 * MAX_STRIP_WARPS)
    strips_kernel(context ctx, const __grid_constant__ strips_work work, warming warm)
{
    release_next_kernel();
    if (blockIdx.x < work.routes.count)
        return route_few_rows<false>(ctx, work.routes.list[blockIdx.x]);
    const int block_warp = threadIdx.x / 32, warp = block_warp % work.task_warps;
    if (block_warp >= work.block_tasks * work.task_warps)
        return leave_idle(ctx);
    const int task = (blockIdx.x - work.routes.count) * work.block_tasks + block_warp / work.task_warps;
    const int index = task < work.first_tasks ? task : task - work.first_tasks;
    const matmul_args &args = work.products[task >= work.first_tasks];
    const packed_matrix &matrix = args.matrix;
    const strip_place place = {index / matrix.segments * STRIP_ROWS, 0, args.rows, index % matrix.segments};
    const int first_block = matrix.blocks * place.segment / matrix.segments;
    const int blocks = matrix.blocks * (place.segment + 1) / matrix.segments - first_block;
    if (warp >= blocks)
        return leave_idle(ctx);
    fragment weights[BLOCK_SLICES][4];
    decode_block<COMMON>(weights, matrix, place.first_feature, first_block + warp);
    const float4 finish = load_finish(args, place.first_feature, 0);

    await_inputs(ctx);
    if (args.input_ready && task == 0 && warp == blocks - 1 && lane_index() == 0)
        raise_flag(args.input_ready);
    if (HAS_HOPPER && warp > 0) // the first warp's turn comes first, so its loads should not queue behind the others'
        __nanosleep(warp * HALF_A_TURN);
    uint32_t input[2 * BLOCK_STEPS];
    load_input(input, args, first_block + warp);
    if (block_warp == blocks - 1)
        warm_weights(warm);
    // Each warp but the last leaves its sums in a place of its own.
    float4 *handed = reinterpret_cast<float4 *>(dynamic_shared_memory()) + threadIdx.x;
    float sums[4] = {};
    if (warp > 0) {
        pair_await(block_warp);
        const float4 before = handed[-32];
        sums[0] = before.x, sums[1] = before.y, sums[2] = before.z, sums[3] = before.w;
    }
#pragma unroll
    for (int step = 0; step < BLOCK_STEPS; step++)
        mma(sums, weights[step / 4][step % 4], input[2 * step], input[2 * step + 1]);
    if (warp < blocks - 1) {
        *handed = {sums[0], sums[1], sums[2], sums[3]};
        return pair_arrive(block_warp + 1);
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        sums[i] = fmaf(sums[i], (i < 2 ? finish.x : finish.y) * args.gain, i < 2 ? finish.z : finish.w);
    store_results<8>(args, place, sums);
}

static int task_count(const matmul_args *args)
{
    return args ? args->matrix.rows / STRIP_ROWS * args->matrix.segments : 0;
}

void start_matmul_strips(const struct launch *launch, const matmul_args *args, const matmul_plan *plan)
{
    strips_work work = {{*args, args->next_router ? *args->next_router : matmul_args{}},
                        task_count(args),
                        1,
                        strip_warps(&args->matrix),
                        routings_of(args->route)};
    // Its warps take many registers. Crowded together, they leave whole multiprocessors to the guessed experts.
    while (args->beside_guess && work.block_tasks < TILE_ROWS / STRIP_ROWS &&
           2 * work.block_tasks * work.task_warps <= MAX_STRIP_WARPS)
        work.block_tasks *= 2;
    const int blocks = (work.first_tasks + task_count(args->next_router)) / work.block_tasks + work.routes.count;
    const int warps = work.block_tasks * work.task_warps;
    const int threads = 32 * MAX(warps, args->route ? args->rows : 1), shared = (warps - 1) * 32 * sizeof(float4);
    if (plan->common)
        start_kernel<strips_kernel<true>>(launch, plan->traced, blocks, threads, shared, work, plan->warm);
    else
        start_kernel<strips_kernel<false>>(launch, plan->traced, blocks, threads, shared, work, plan->warm);
}
