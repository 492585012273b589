// Mixture of experts: chooses each row's experts, and sorts copies of the rows by expert for the grouped products.
//
// Every thread block counts all the choices for itself, so none waits for another and there are no global atomics.
// Where a row lands has no effect on its bits.
#include "backend/cuda/route.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int MAX_SORTED_ROWS = 32;

template <bool SCALED>
__global__ void __launch_bounds__(THREADS) choose_kernel(context ctx, const __grid_constant__ route_args args)
{
    release_next_kernel();
    const int row = blockIdx.x * WARPS + threadIdx.x / 32, rows = ctx.batch->row_count;
    await_inputs(ctx);
    if (row >= rows)
        return;
    expert_choice choice = choose<SCALED>(args, row);
    if (lane_index() < CHOICE_STRIDE)
        args.chosen[row * CHOICE_STRIDE + lane_index()] = choice;
}

template <bool SCALED>
__global__ void __launch_bounds__(32 * FEW_ROUTED_ROWS)
    route_few_kernel(context ctx, const __grid_constant__ routings routes)
{
    release_next_kernel();
    route_few_rows<SCALED>(ctx, routes.list[blockIdx.x]);
}

struct sorting {
    int counts[MAX_EXPERTS];
    int next[MAX_EXPERTS]; // where this thread block's next row for the expert goes
    int places[MAX_SORTED_ROWS][CHOICE_STRIDE];
};

// By one warp: gives each expert its run of rows, which starts at a multiple of 8. The first block lists the tiles.
static DEVICE void lay_out_experts(const route_args &args, sorting &s)
{
    const int first = lane_index() * LANE_EXPERTS;
    int rows = 0, tiles = 0;
#pragma unroll
    for (int expert = first; expert < first + LANE_EXPERTS; expert++)
        rows += ROUND_UP(s.counts[expert], 8), tiles += (s.counts[expert] + args.width - 1) >> (__ffs(args.width) - 1);
    int row = warp_sum_before(rows), tile = warp_sum_before(tiles);
#pragma unroll 4
    for (int expert = first; expert < first + LANE_EXPERTS; expert++) {
        const int count = s.counts[expert];
        for (int done = 0; blockIdx.x == 0 && done < count; done += args.width)
            args.tiles->tiles[tile++] = {expert, row + done, row + count};
        s.next[expert] += row;
        row += ROUND_UP(count, 8);
    }
    if (blockIdx.x == 0 && lane_index() == 31)
        args.tiles->count = tile;
}

__global__ void __launch_bounds__(THREADS)
    sort_kernel(context ctx, const __grid_constant__ route_args args, int block_rows)
{
    __shared__ sorting s;
    release_next_kernel();
    const int rows = ctx.batch->row_count, first = blockIdx.x * block_rows, count = min(block_rows, rows - first);
    const int warp = threadIdx.x / 32, lane = lane_index(), pieces = DIVIDE_UP(args.hidden, 8);
    if (count <= 0)
        return leave_idle(ctx);
    for (int expert = threadIdx.x; expert < MAX_EXPERTS; expert += THREADS)
        s.counts[expert] = s.next[expert] = 0;

    await_inputs(ctx);
    const expert_choice *chosen = args.chosen;
    __syncthreads();
#pragma unroll 8
    for (int i = threadIdx.x; i < rows * CHOICE_STRIDE; i += THREADS) {
        int expert = chosen[i].index;
        if (i % CHOICE_STRIDE < args.used)
            atomicAdd(&s.counts[expert], 1);
        if (i % CHOICE_STRIDE < args.used && i / CHOICE_STRIDE < first)
            atomicAdd(&s.next[expert], 1);
    }
    __syncthreads();

    if (warp == 0) {
        lay_out_experts(args, s);
        for (int r = 0; r < count; r++) { // a row's experts all differ
            __syncwarp();
            if (lane > args.used)
                continue;
            expert_choice choice = chosen[(first + r) * CHOICE_STRIDE + lane];
            if (lane < args.used) {
                s.places[r][lane] = choice.index = s.next[choice.index]++;
                args.sources[choice.index] = first + r;
            }
            args.placed[(first + r) * CHOICE_STRIDE + lane] = choice;
        }
    }
    __syncthreads();

    for (int i = threadIdx.x; args.sorted.values && i < count * pieces; i += THREADS) {
        int r = i / pieces, column = i % pieces * 8;
        uint4 halves = at<uint4>(args.normed.values + activation_index(args.normed.capacity, first + r, column));
        for (int rank = 0; rank < args.used; rank++)
            store_activations(args.sorted, s.places[r][rank], column, halves);
    }
}

static void start_choosing(const struct launch *launch, const route_args *args)
{
    const int blocks = DIVIDE_UP(launch->shape.rows, WARPS);
    if (args->expert_scales)
        start_kernel<choose_kernel<true>>(launch, {"experts: choose"}, blocks, THREADS, 0, *args);
    else
        start_kernel<choose_kernel<false>>(launch, {"experts: choose"}, blocks, THREADS, 0, *args);
}

void launch_route(const struct launch *launch, const route_args *args)
{
    int rows = launch->shape.rows, block_rows = MIN(DIVIDE_UP(rows, 2 * launch->multiprocessors), MAX_SORTED_ROWS);
    const routings routes = routings_of(args);
    if (rows <= FEW_ROUTED_ROWS && args->expert_scales)
        return start_kernel<route_few_kernel<true>>(launch, {"experts: route"}, routes.count, 32 * rows, 0, routes);
    if (rows <= FEW_ROUTED_ROWS)
        return start_kernel<route_few_kernel<false>>(launch, {"experts: route"}, routes.count, 32 * rows, 0, routes);
    start_choosing(launch, args);
    start_kernel<sort_kernel>(launch, {"experts: sort"}, DIVIDE_UP(rows, block_rows), THREADS, 0, *args, block_rows);
}
