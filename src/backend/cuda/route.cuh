// Choosing a row's experts, for route.cu and for the product that routes a few rows beside its own work.
#pragma once

#include "backend/cuda/common.cuh"

constexpr int LANE_EXPERTS = MAX_EXPERTS / 32;

// By one warp. Lane r ends with the choice of rank r, and lane `used` with the shared expert's weight.
// A lane weighs SHARE experts.
template <int SHARE>
DEVICE expert_choice choose_among(const route_args &args, int row)
{
    const float *logits = args.logits + size_t(row) * args.stride;
    auto load = [&](int column) { return __uint_as_float(load_settled(logits + column)); }; // not a rehearsal's copy
    auto logit = [&](int expert) { return fmaxf(load(expert), -3e38f); };
    const float shared_logit = args.shared_gated ? load(args.shared_gate_offset) : 0;
    uint32_t keys[SHARE];
    auto expert_of = [&](int i) { return min(32 * i + lane_index(), args.count - 1); };
    float scores[SHARE];
#pragma unroll
    for (int i = 0; i < SHARE; i++)
        scores[i] = logit(expert_of(i));
    if (args.choice_bias)
#pragma unroll
        for (int i = 0; i < SHARE; i++)
            scores[i] = sigmoid(scores[i]) + args.choice_bias[expert_of(i)];
#pragma unroll
    for (int i = 0; i < SHARE; i++)
        keys[i] = 32 * i + lane_index() < args.count ? ordered_bits(scores[i]) : 0;

    expert_choice own = {0, 0};
    uint32_t own_key = 0;
#pragma unroll 1
    for (int rank = 0; rank < args.used; rank++) {
        uint32_t head = 0, first = ~0u;
#pragma unroll
        for (uint32_t key : keys)
            head = max(head, key);
        const uint32_t top = __reduce_max_sync(ALL_LANES, head);
#pragma unroll
        for (int i = 0; i < SHARE; i++) // while the lanes compare their heads
            first = min(first, keys[i] == head ? 32 * i + lane_index() : ~0u);
        first = __reduce_min_sync(ALL_LANES, head == top ? first : ~0u);
        own_key = lane_index() == rank ? top : own_key;
        own.index = lane_index() == rank ? first : own.index;
#pragma unroll
        for (int i = 0; i < SHARE; i++)
            keys[i] = 32 * i + lane_index() == first ? 0 : keys[i];
    }

    const float own_logit = args.choice_bias ? logit(own.index) : from_ordered_bits(own_key);
    const float highest = __shfl_sync(ALL_LANES, own_logit, 0);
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
DEVICE expert_choice choose(const route_args &args, int row)
{
    expert_choice choice = args.count <= 256 ? choose_among<8>(args, row) : choose_among<LANE_EXPERTS>(args, row);
    if (SCALED && lane_index() < args.used)
        choice.weight *= args.expert_scales[choice.index];
    return choice;
}

// A product takes eight rows for the price of one. So with no more, every chosen expert takes them all, unsorted.
// By one thread block, with at least a warp a row.
template <bool SCALED>
DEVICE void route_few_rows(const context &ctx, const route_args &args)
{
    __shared__ unsigned chosen[LANE_EXPERTS];
    const int row = threadIdx.x / 32, lane = lane_index(), rows = ctx.batch->row_count;
    // A rehearsal stores nothing. It brings the code into the caches while the previous kernel still runs.
#pragma unroll 1
    for (int pass = !args.rehearses; pass < 2; pass++) {
        __syncthreads();
        if (threadIdx.x < LANE_EXPERTS)
            chosen[threadIdx.x] = 0;
        __syncthreads();
        if (pass)
            await_inputs(ctx);
        expert_choice choice = row < rows ? choose<SCALED>(args, row) : expert_choice{};
        const bool routed = row < rows && lane < args.used;
        const int expert = routed ? choice.index : MAX_EXPERTS; // so the other lanes count all the tiles
        if (routed)
            atomicOr(&chosen[expert / 32], 1u << expert % 32);
        __syncthreads();
        int tile = 0;
#pragma unroll
        for (int word = 0; word < LANE_EXPERTS; word++)
            tile += __popc(chosen[word] & __funnelshift_lc(~0u, 0, max(expert - 32 * word, 0)));
        if (pass && routed) {
            args.chosen[row * CHOICE_STRIDE + lane] = choice;
            // Rows that share an expert write the same.
            args.tiles->tiles[tile] = {expert, FEW_ROUTED_ROWS * tile, FEW_ROUTED_ROWS * tile + rows};
        }
        choice.index = FEW_ROUTED_ROWS * tile + row;
        if (pass && row < rows && lane <= args.used)
            args.placed[row * CHOICE_STRIDE + lane] = choice;
        if (pass && threadIdx.x == 31)
            args.tiles->count = tile;
    }
}
