// Mixture of experts: chooses each row's experts, and sorts copies of the rows by expert for the grouped products.
//
// Every thread block counts all the choices for itself, so none waits for another and there are no global atomics.
// Where a row lands has no effect on its bits.
#include "backend/cuda/common.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS, LANE_EXPERTS = MAX_EXPERTS / 32;
constexpr int MAX_BLOCK_ROWS = 32;

// By one warp. Lane r ends with the choice of rank r, and lane `used` with the shared expert's weight.
static DEVICE expert_choice choose(const route_args &args, int row)
{
    const float *logits = args.logits + size_t(row) * args.stride;
    float scores[LANE_EXPERTS], keys[LANE_EXPERTS], highest = -INFINITY, total = 0;
    const float shared_logit = args.shared_gated ? logits[args.shared_gate_offset] : 0;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++) {
        int expert = 32 * i + lane_index();
        scores[i] = expert < args.count ? fmaxf(logits[expert], -3e38f) : -INFINITY;
        highest = fmaxf(highest, scores[i]);
    }
    highest = warp_max(highest);
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++) {
        keys[i] = scores[i];
        scores[i] = args.choice_bias ? sigmoid(scores[i]) : power_of_two((scores[i] - highest) * LOG2_E);
        if (args.choice_bias && 32 * i + lane_index() < args.count)
            keys[i] = scores[i] + args.choice_bias[32 * i + lane_index()];
        total += scores[i];
    }

    expert_choice own = {0, 0};
#pragma unroll 1
    for (int rank = 0; rank < args.used; rank++) {
        float key = keys[0], score = scores[0];
        int best = 0;
#pragma unroll
        for (int i = 1; i < LANE_EXPERTS; i++)
            if (keys[i] > key)
                key = keys[i], score = scores[i], best = i;
        bool leads = ordered_bits(key) == __reduce_max_sync(ALL_LANES, ordered_bits(key));
        int expert = __reduce_min_sync(ALL_LANES, leads ? 32u * best + lane_index() : ~0u);
        score = __shfl_sync(ALL_LANES, score, expert % 32);
        if (lane_index() == rank)
            own = {expert, score};
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; i++)
            if (32 * i + lane_index() == expert)
                keys[i] = -INFINITY;
    }
    float divisor = args.normalise ? warp_sum(own.weight) + 1e-20f : args.choice_bias ? 1 : warp_sum(total);
    own.weight = own.weight / divisor * args.scale;
    if (lane_index() == args.used)
        own.weight = args.shared_gated ? sigmoid(shared_logit) : 1;
    return own;
}

__global__ void __launch_bounds__(THREADS) choose_kernel(context ctx, const __grid_constant__ route_args args)
{
    release_next_kernel();
    const int row = blockIdx.x * WARPS + threadIdx.x / 32, rows = ctx.batch->row_count;
    await_inputs(ctx);
    if (row >= rows)
        return;
    expert_choice choice = choose(args, row);
    if (lane_index() < CHOICE_STRIDE)
        args.chosen[row * CHOICE_STRIDE + lane_index()] = choice;
}

struct sorting {
    int counts[MAX_EXPERTS];
    int next[MAX_EXPERTS]; // where this thread block's next row for the expert goes
    int places[MAX_BLOCK_ROWS][CHOICE_STRIDE];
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

// With CHOOSE, for steps of at most WARPS rows, this does choose_kernel's work too.
template <bool CHOOSE>
__global__ void __launch_bounds__(THREADS)
    sort_kernel(context ctx, const __grid_constant__ route_args args, int block_rows)
{
    __shared__ sorting s;
    __shared__ expert_choice own_choices[WARPS * CHOICE_STRIDE];
    release_next_kernel();
    const int rows = ctx.batch->row_count, first = blockIdx.x * block_rows, count = min(block_rows, rows - first);
    const int warp = threadIdx.x / 32, lane = lane_index(), pieces = DIVIDE_UP(args.hidden, 8);
    if (count <= 0)
        return leave_idle(ctx);
    for (int expert = threadIdx.x; expert < MAX_EXPERTS; expert += THREADS)
        s.counts[expert] = s.next[expert] = 0;

    await_inputs(ctx);
    const expert_choice *chosen = CHOOSE ? own_choices : args.chosen;
    if (CHOOSE && warp < rows)
        if (expert_choice choice = choose(args, warp); lane < CHOICE_STRIDE)
            own_choices[warp * CHOICE_STRIDE + lane] = choice;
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
            if (lane < args.used)
                s.places[r][lane] = choice.index = s.next[choice.index]++;
            args.placed[(first + r) * CHOICE_STRIDE + lane] = choice;
        }
    }
    __syncthreads();

    for (int i = threadIdx.x; i < count * pieces; i += THREADS) {
        int r = i / pieces, column = i % pieces * 8;
        uint4 halves = at<uint4>(args.normed.values + activation_index(args.normed.capacity, first + r, column));
        for (int rank = 0; rank < args.used; rank++)
            store_activations(args.sorted, s.places[r][rank], column, halves);
    }
}

void launch_route(const struct launch *launch, const route_args *args)
{
    int rows = launch->shape.rows, block_rows = MIN(DIVIDE_UP(rows, 2 * launch->multiprocessors), MAX_BLOCK_ROWS);
    if (rows <= WARPS)
        return start_kernel<sort_kernel<true>>(launch, {"experts: route"}, rows, THREADS, 0, *args, 1);
    start_kernel<choose_kernel>(launch, {"experts: choose"}, DIVIDE_UP(rows, WARPS), THREADS, 0, *args);
    start_kernel<sort_kernel<false>>(launch, {"experts: sort"}, DIVIDE_UP(rows, block_rows), THREADS, 0, *args,
                                     block_rows);
}
