// Paged attention on tensor cores: what its kernels share.
//
// A row's keys are cut into splits of whole pages, whose size depends on the row's position alone. A split is an
// online softmax over its pages, and splits are merged in ascending order. So it makes no difference whether one
// thread block takes all of a tile's splits (long prompts) or each gets its own (decoding at depth).
//
// A lane works for two (row, head) pairs, g and g + 8 of its warp's 16, and arrays lie as the tensor cores' sums do.
#pragma once

#include <type_traits>

#include "backend/cuda/common.cuh"

constexpr int ROW_BYTES = 2 * SLICE_COLUMNS, PAGE_SLICE_BYTES = PAGE_TOKENS * ROW_BYTES;
constexpr uint32_t HALF_ONES = both_halves(0x3c00);

// Keys, or with `values` set the values, of one head in one page.
DEVICE uint8_t *page_tile(const attention_args &args, int page, int kv_head, int values)
{
    return args.pages + page * args.page_bytes + (2 * kv_head + values) * page_tile_bytes(args.head_size, args.kv_bits);
}

DEVICE key_range keys_of(const attention_args &args, int position, span_ends span)
{
    return key_range_of(args.window, args.max_splits, args.whole_span, position, span);
}

DEVICE float *partial_of(const attention_args &args, int partial, int head, int split)
{
    return args.partials +
           ((size_t(partial) * args.heads + head) * args.max_splits + split) * (args.head_size + PARTIAL_EXTRA);
}

// The highest score (in powers of two) and total weight behind some weighted sums of values.
struct softmax_state {
    float highest = -INFINITY, weight = 0;

    // Takes a page's highest score into account. Returns the factor for what has been summed so far.
    DEVICE float raise(float page_highest)
    {
        const float raised = fmaxf(highest, page_highest), kept = power_of_two(highest - raised);
        highest = raised, weight *= kept;
        return kept;
    }
};

struct merge_factors {
    float kept, added;

    DEVICE merge_factors(softmax_state &total, softmax_state split)
    {
        float highest = fmaxf(total.highest, split.highest);
        kept = power_of_two(total.highest - highest);
        added = power_of_two(split.highest - highest);
        total = {highest, apply(total.weight, split.weight)};
    }

    DEVICE float apply(float total, float split) const
    {
        return fmaf(split, added, total * kept);
    }
};

// Hides the keys before pair i's window, which starts at key `first_keys[i]` of these scores. Their score is finite, so
// that a page which lies wholly before a window still has a softmax, which then counts for nothing.
template <int COUNT>
DEVICE void mask_window(float (&scores)[COUNT], const int (&first_keys)[2])
{
#pragma unroll
    for (int j = 0; j < COUNT; j++)
        if (j / 4 * 8 + lane_index() % 4 * 2 + j % 2 < first_keys[j / 2 % 2])
            scores[j] = -1e30f;
}

// Likewise for the keys whose group has no bit in pair i's `seen[i]`. These scores start at `first_key`.
template <int COUNT>
DEVICE void mask_groups(float (&scores)[COUNT], const uint32_t (&seen)[2], int first_key, int group_shift)
{
#pragma unroll
    for (int j = 0; j < COUNT; j++)
        if (!(seen[j / 2 % 2] >> ((first_key + j / 4 * 8 + lane_index() % 4 * 2 + j % 2) >> group_shift) % 32 & 1))
            scores[j] = -1e30f;
}

// Scales pair i's scores, and returns the highest. With MASK, keys past `last_key` count for nothing.
template <bool MASK, int COUNT>
DEVICE float scale_scores(float (&scores)[COUNT], float scale, int i, int last_key)
{
    float highest = -INFINITY;
#pragma unroll
    for (int j = 0; j < COUNT / 2; j++) {
        float &score = scores[j / 2 * 4 + 2 * i + j % 2];
        score = !MASK || j / 2 * 8 + j % 2 <= last_key - lane_index() % 4 * 2 ? score * scale : -INFINITY;
        highest = fmaxf(highest, score);
    }
    highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 1));
    return fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 2));
}

// One split's online softmax, for COLUMNS of the values.
template <int COLUMNS>
struct running_softmax {
    softmax_state state[2];
    float sums[COLUMNS / 2];

    DEVICE void reset()
    {
        state[0] = state[1] = {};
#pragma unroll
        for (float &sum : sums)
            sum = 0;
    }

    DEVICE void scale_sums(const float (&kept)[2])
    {
        if (__any_sync(ALL_LANES, kept[0] != 1 || kept[1] != 1))
#pragma unroll
            for (int j = 0; j < COLUMNS / 2; j++)
                sums[j] *= kept[j / 2 % 2];
    }

    DEVICE void raise(const float (&highest)[2])
    {
        scale_sums({state[0].raise(highest[0]), state[1].raise(highest[1])});
    }

    // Of two adjacent scores of pair i.
    DEVICE uint32_t weigh(int i, const float *scores) const
    {
        return to_halves(power_of_two(scores[0] - state[i].highest), power_of_two(scores[1] - state[i].highest));
    }

    // A column of ones totals a page's weights, in an order that no division of its keys among warps can change.
    DEVICE void add_weights(const fragment (&weights)[4])
    {
        float totals[4] = {state[0].weight, 0, state[1].weight, 0};
#pragma unroll
        for (const fragment &step : weights)
            mma(totals, step, HALF_ONES, HALF_ONES);
        state[0].weight = totals[0], state[1].weight = totals[2];
    }

    // Becomes the merge of the earlier splits and this one.
    DEVICE void follow(const running_softmax &earlier)
    {
        softmax_state total[2] = {earlier.state[0], earlier.state[1]};
        const merge_factors factors[2] = {{total[0], state[0]}, {total[1], state[1]}};
        state[0] = total[0], state[1] = total[1];
#pragma unroll
        for (int j = 0; j < COLUMNS / 2; j++)
            sums[j] = factors[j / 2 % 2].apply(earlier.sums[j], sums[j]);
    }
};

// What a head's sink adds to the total weight of a whole row.
DEVICE float sink_weight(const attention_args &args, int head, softmax_state total)
{
    return power_of_two(fminf(args.sinks[head] * LOG2_E - total.highest, 100));
}

// The output gates of two columns.
DEVICE float2 load_gates(const attention_args &args, int row, int head, int column)
{
    if (!args.gated)
        return {1, 1};
    float2 gates = at<float2>(args.projected + size_t(row) * args.stride + args.query_offset +
                              (2 * head + 1) * args.head_size + column);
    return {sigmoid(gates.x), sigmoid(gates.y)};
}

DEVICE void finish_pair(const attention_args &args, int row, int head, int column, float2 sums, float weight,
                        float2 gates)
{
    float inverse = __frcp_rn(weight);
    store_activations(args.output, row, head * args.head_size + column,
                      to_halves(sums.x * inverse * gates.x, sums.y * inverse * gates.y));
}

// A thread block's work: one key head of one tile, over one split or all of them.
struct tile_task {
    attention_tile tile;
    int kv_head, group;
    int split_size, first_page, end_page;
    bool whole_span;

    // False when there is none for this thread block.
    DEVICE bool find(const batch *batch, const attention_args &args, bool wide)
    {
        // The last tiles have the most keys, so they start first.
        const batch_tiling &tiling = batch->tilings[args.tiling];
        const int index = tiling.tile_counts[wide] - 1 - int(blockIdx.x / args.kv_heads);
        if (index < 0)
            return false;
        tile = tiling.tiles[wide][index];
        kv_head = blockIdx.x % args.kv_heads, group = args.heads / args.kv_heads;
        const key_range keys = keys_of(args, tile.position, tile.span);
        split_size = keys.split_size, whole_span = args.whole_span;
        first_page = keys.first_page + blockIdx.y * split_size, end_page = keys.end_page;
        if (spread())
            end_page = min(end_page, first_page + split_size);
        return spread() ? first_page < end_page : blockIdx.y == 0;
    }

    // All that a walk over the pages branches on.
    DEVICE void make_uniform()
    {
        split_size = uniform(split_size), first_page = uniform(first_page), end_page = uniform(end_page);
    }

    DEVICE bool spread() const
    {
        return tile.first_partial >= 0;
    }

    // Pairs past the tile's last repeat it.
    DEVICE int row_offset(int pair) const
    {
        return (tile.first_pair + min(pair, tile.pair_count - 1)) / group;
    }

    DEVICE int head(int pair) const
    {
        return kv_head * group + (tile.first_pair + min(pair, tile.pair_count - 1)) % group;
    }

    DEVICE int position(int pair) const
    {
        return tile.position + row_offset(pair);
    }

    // It may be negative.
    DEVICE int first_key(const attention_args &args, int pair) const
    {
        return position(pair) + 1 - args.window;
    }

    DEVICE int last_key(int pair) const
    {
        return whole_span ? tile.span.last : max(position(pair), tile.span.reach);
    }

    DEVICE const uint16_t *query(const attention_args &args, int pair) const
    {
        return args.queries + (size_t(tile.first_row + row_offset(pair)) * args.heads + head(pair)) * args.key_size;
    }

    // How many of a page's keys some pair sees. What lies past them may not be a number.
    DEVICE int visible_keys(int page) const
    {
        return min(int(PAGE_TOKENS), last_key(tile.pair_count) + 1 - page * PAGE_TOKENS);
    }

    // A spread row gets its sink when its splits are merged.
    DEVICE void add_sink(const attention_args &args, softmax_state &state, int pair) const
    {
        if (!spread())
            state.weight += sink_weight(args, head(pair), state);
    }

    template <int COLUMNS>
    DEVICE void store(const attention_args &args, const running_softmax<COLUMNS> &result, int i, int pair,
                      int first_column) const
    {
        if (pair >= tile.pair_count)
            return;
        const int column = first_column + lane_index() % 4 * 2, row = tile.first_row + row_offset(pair),
                  own_head = head(pair);
        auto sums = [&](int n) { return float2{result.sums[4 * n + 2 * i], result.sums[4 * n + 2 * i + 1]}; };
        if (spread()) {
            float *partial = partial_of(args, tile.first_partial + row_offset(pair), own_head, blockIdx.y);
#pragma unroll
            for (int n = 0; n < COLUMNS / 8; n++)
                at<float2>(partial + column + 8 * n) = sums(n);
            if (column == 0)
                at<softmax_state>(partial + args.head_size) = result.state[i];
            return;
        }
        constexpr int AT_ONCE = MIN(COLUMNS / 8, 8); // loads in flight
#pragma unroll
        for (int first = 0; first < COLUMNS / 8; first += AT_ONCE) {
            float2 gates[AT_ONCE];
#pragma unroll
            for (int n = 0; n < AT_ONCE; n++)
                gates[n] = load_gates(args, row, own_head, column + 8 * (first + n));
#pragma unroll
            for (int n = 0; n < AT_ONCE; n++)
                finish_pair(args, row, own_head, column + 8 * (first + n), sums(first + n), result.state[i].weight,
                            gates[n]);
        }
    }
};

inline dim3 tile_grid(const struct launch *launch, const attention_args &args, bool wide)
{
    const auto &shape = launch->shape.tilings[args.tiling];
    return dim3(shape.tiles[wide] * args.kv_heads, shape.splits[wide]);
}

// Calls `use` with the head size as a compile-time constant. It is not LARGE_HEAD_SIZE.
template <typename Use>
void with_head_size(const attention_args &args, Use use)
{
    if (args.head_size == 64)
        use(std::integral_constant<int, 64>());
    else if (args.head_size == 128)
        use(std::integral_constant<int, 128>());
    else
        use(std::integral_constant<int, 256>());
}

void start_attention_portable(const struct launch *launch, const attention_args &args, bool wide);
void start_attention_hopper(const struct launch *launch, const attention_args &args);
void start_leaf_pages(const struct launch *launch, const attention_args &args);
