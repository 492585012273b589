// Mixture of experts: chooses each row's experts, and sorts copies of the rows by expert for the grouped products.
//
// Every thread block counts all the choices for itself, so none waits for another and there are no global atomics.
// Where a row lands has no effect on its bits.
#include "backend/cuda/common.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS, LANE_EXPERTS = MAX_EXPERTS / 32;
constexpr int MAX_SORTED_ROWS = 32;

// By one warp. Lane r ends with the choice of rank r, and lane `used` with the shared expert's weight.
// A lane weighs SHARE experts.
template <int SHARE>
static DEVICE expert_choice choose_among(const route_args &args, int row)
{
    const float *logits = args.logits + size_t(row) * args.stride;
    auto logit = [&](int expert) { return fmaxf(logits[expert], -3e38f); };
    const float shared_logit = args.shared_gated ? logits[args.shared_gate_offset] : 0;
    uint32_t keys[SHARE];
#pragma unroll
    for (int i = 0; i < SHARE; i++) {
        const int expert = min(32 * i + lane_index(), args.count - 1);
        const float key = args.choice_bias ? sigmoid(logit(expert)) + args.choice_bias[expert] : logit(expert);
        keys[i] = 32 * i + lane_index() < args.count ? ordered_bits(key) : 0;
    }

    expert_choice own = {0, 0};
#pragma unroll 1
    for (int rank = 0; rank < args.used; rank++) {
        uint32_t top = 0, first = ~0u;
#pragma unroll
        for (uint32_t key : keys)
            top = max(top, key);
        top = __reduce_max_sync(ALL_LANES, top);
#pragma unroll
        for (int i = SHARE - 1; i >= 0; i--)
            first = keys[i] == top ? 32 * i + lane_index() : first;
        first = __reduce_min_sync(ALL_LANES, first);
        own.index = lane_index() == rank ? first : own.index;
#pragma unroll
        for (int i = 0; i < SHARE; i++)
            keys[i] = 32 * i + lane_index() == first ? 0 : keys[i];
    }

    const float own_logit = logit(own.index), highest = __shfl_sync(ALL_LANES, own_logit, 0);
    auto score = [&](float x) { return args.sigmoid ? sigmoid(x) : power_of_two((x - highest) * LOG2_E); };
    own.weight = lane_index() < args.used ? score(own_logit) : 0;
    float total = args.normalise ? own.weight : 0;
    for (int expert = lane_index(); !args.normalise && expert < args.count; expert += 32)
        total += score(logit(expert));
    own.weight = own.weight / (args.normalise || !args.sigmoid ? warp_sum(total) + 1e-20f : 1) * args.scale;
    if (lane_index() == args.used)
        own.weight = args.shared_gated ? sigmoid(shared_logit) : 1;
    return own;
}

template <bool SCALED>
static DEVICE expert_choice choose(const route_args &args, int row)
{
    expert_choice choice = args.count <= 256 ? choose_among<8>(args, row) : choose_among<LANE_EXPERTS>(args, row);
    if (SCALED && lane_index() < args.used)
        choice.weight *= args.expert_scales[choice.index];
    return choice;
}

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

// A product takes eight rows for the price of one. So with no more, every chosen expert takes them all, unsorted.
template <bool SCALED>
__global__ void __launch_bounds__(32 * FEW_ROUTED_ROWS)
    route_few_kernel(context ctx, const __grid_constant__ route_args args)
{
    __shared__ unsigned chosen[LANE_EXPERTS];
    release_next_kernel();
    const int row = threadIdx.x / 32, lane = lane_index(), rows = ctx.batch->row_count;
    if (threadIdx.x < LANE_EXPERTS)
        chosen[threadIdx.x] = 0;
    __syncthreads();

    await_inputs(ctx);
    expert_choice choice = row < rows ? choose<SCALED>(args, row) : expert_choice{};
    const int expert = choice.index;
    const bool routed = row < rows && lane < args.used;
    if (routed)
        atomicOr(&chosen[expert / 32], 1u << expert % 32);
    __syncthreads();
    int tile = __popc(chosen[expert / 32] & ((1u << expert % 32) - 1)), count = 0;
#pragma unroll
    for (int word = 0; word < LANE_EXPERTS; word++) {
        count += __popc(chosen[word]);
        tile += word < expert / 32 ? __popc(chosen[word]) : 0;
    }
    if (routed)
        args.chosen[row * CHOICE_STRIDE + lane] = choice;
    choice.index = FEW_ROUTED_ROWS * tile + row;
    if (routed) // rows that share an expert write the same
        args.tiles->tiles[tile] = {expert, FEW_ROUTED_ROWS * tile, FEW_ROUTED_ROWS * tile + rows};
    if (row < rows && lane <= args.used)
        args.placed[row * CHOICE_STRIDE + lane] = choice;
    if (threadIdx.x == 0)
        args.tiles->count = count;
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
    if (rows <= FEW_ROUTED_ROWS && args->expert_scales)
        return start_kernel<route_few_kernel<true>>(launch, {"experts: route"}, 1, 32 * rows, 0, *args);
    if (rows <= FEW_ROUTED_ROWS)
        return start_kernel<route_few_kernel<false>>(launch, {"experts: route"}, 1, 32 * rows, 0, *args);
    start_choosing(launch, args);
    start_kernel<sort_kernel>(launch, {"experts: sort"}, DIVIDE_UP(rows, block_rows), THREADS, 0, *args, block_rows);
}
