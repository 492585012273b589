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

// A routing, and perhaps a guess at the next layer's. Each takes a thread block.
struct routings {
    route_args list[2];
    int count;
};

inline routings routings_of(const route_args *args)
{
    return !args ? routings{} : args->next ? routings{{*args, *args->next}, 2} : routings{{*args}, 1};
}

// Experts as bits, in shared memory.
struct expert_set {
    unsigned words[LANE_EXPERTS];

    DEVICE void add(int expert)
    {
        atomicOr(&words[expert / 32], 1u << expert % 32);
    }

    DEVICE int count_below(int expert) const
    {
        int count = 0;
#pragma unroll
        for (int word = 0; word < LANE_EXPERTS; word++)
            count += __popc(words[word] & __funnelshift_lc(~0u, 0, max(expert - 32 * word, 0)));
        return count;
    }
};

// Gives each guessed expert its tile's number plus one, and the others 0. Returns their count.
DEVICE int number_guesses(uint8_t *numbers, const expert_tiles *guessed)
{
    const int count = guessed ? load_settled(&guessed->count) : 0;
    for (int i = 4 * threadIdx.x; i <= MAX_EXPERTS; i += 4 * blockDim.x)
        at<uint32_t>(numbers + i) = 0;
    __syncthreads();
    for (int tile = threadIdx.x; tile < count; tile += blockDim.x)
        numbers[load_settled(&guessed->tiles[tile].expert)] = tile + 1;
    return count;
}

// A product takes eight rows for the price of one. So with no more, every chosen expert takes them all, unsorted.
// Guessed experts keep the sorted rows that they have, and the missed ones follow. By one thread block, with at least a
// warp a row.
template <bool SCALED>
DEVICE void route_few_rows(const context &ctx, const route_args &args)
{
    __shared__ expert_set chosen, missed;
    alignas(4) __shared__ uint8_t guess_numbers[MAX_EXPERTS + 4];
    const int row = threadIdx.x / 32, lane = lane_index(), rows = ctx.batch->row_count;
    const int guesses = number_guesses(guess_numbers, args.guess.tiles);
    // A rehearsal stores nothing. It brings the code into the caches while the previous kernel still runs.
#pragma unroll 1
    for (int pass = !args.rehearses; pass < 2; pass++) {
        __syncthreads();
        if (threadIdx.x < LANE_EXPERTS)
            chosen.words[threadIdx.x] = missed.words[threadIdx.x] = 0;
        __syncthreads();
        if (pass)
            await_inputs(ctx);
        expert_choice choice = row < rows ? choose<SCALED>(args, row) : expert_choice{};
        const bool routed = row < rows && lane < args.used;
        const int expert = routed ? choice.index : MAX_EXPERTS; // so the other lanes count all the tiles
        const int guess_number = guess_numbers[expert];
        if (routed)
            chosen.add(expert);
        if (routed && !guess_number)
            missed.add(expert);
        __syncthreads();
        const int tile = chosen.count_below(expert), miss = missed.count_below(expert);
        const int first_row = FEW_ROUTED_ROWS * (guess_number ? guess_number - 1 : guesses + miss);
        if (pass && routed) { // rows that share an expert write the same
            args.tiles->tiles[tile] = {expert, first_row, first_row + rows};
            if (args.guess.tiles && !guess_number)
                args.missed->tiles[miss] = {expert, first_row, first_row + rows};
        }
        if (pass && threadIdx.x == 31) {
            args.tiles->count = tile;
            if (args.guess.tiles)
                args.missed->count = miss;
            if (args.input_ready)
                *args.input_ready = 0;
        }
        if (!pass || args.input_ready)
            continue;
        if (routed)
            args.chosen[row * CHOICE_STRIDE + lane] = choice;
        choice.index = first_row + row;
        if (row < rows && lane <= args.used)
            args.placed[row * CHOICE_STRIDE + lane] = choice;
    }
}
