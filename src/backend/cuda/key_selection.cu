// An indexer's choice of groups of keys. It leaves a bit for each group, by which attention masks its scores.
#include "backend/cuda/common.cuh"

extern "C" {
#include "backend/cuda/sparse_kernels.h"
}

constexpr int WARPS = 8, THREADS = 32 * WARPS, CHOOSING_THREADS = 1024;

static DEVICE uint16_t *token_row(const select_args &args, int page, int position)
{
    return reinterpret_cast<uint16_t *>(args.pages + page * args.page_bytes) + position % PAGE_TOKENS * args.head_size;
}

static DEVICE int32_t *group_positions(const select_args &args, int page, int position)
{
    return reinterpret_cast<int32_t *>(token_row(args, page, 0) + PAGE_TOKENS * args.head_size) +
           position % PAGE_TOKENS / args.group * ROPE_STREAMS;
}

// By a warp, from a head in shared memory.
static DEVICE void norm_turn_store(const select_args &args, float *x, const float *norm, const int32_t *positions,
                                   uint16_t *to)
{
    float squares = 0;
    for (int i = lane_index(); i < args.head_size; i += 32)
        squares = fmaf(x[i], x[i], squares);
    const float factor = rms_factor(warp_sum(squares), args.head_size, args.epsilon);
    for (int i = lane_index(); norm && i < args.head_size; i += 32)
        x[i] = x[i] * factor * norm[i];
    __syncwarp();
    for (int j = lane_index(); j < args.rotary_pairs; j += 32) {
        float angle = 0, sine, cosine;
        for (int stream = 0; stream < args.rope_streams; stream++)
            angle += float(positions[stream]) * args.frequencies[stream * args.rotary_pairs + j];
        sincosf(angle, &sine, &cosine);
        const float a = x[j] * args.rope_scale, b = x[j + args.rotary_pairs] * args.rope_scale;
        x[j] = a * cosine - b * sine, x[j + args.rotary_pairs] = b * cosine + a * sine;
    }
    __syncwarp();
    for (int i = lane_index(); i < args.head_size; i += 32)
        to[i] = uint16_t(to_halves(x[i], 0));
}

// A warp takes a row's key, or one of its queries.
__global__ void __launch_bounds__(THREADS) place_indexer_kernel(context ctx, const __grid_constant__ select_args args)
{
    __shared__ float heads[WARPS][MAX_INDEXER_SIZE];
    release_next_kernel();
    const int row = blockIdx.x, head = int(blockIdx.y * WARPS + threadIdx.x / 32) - 1;
    await_inputs(ctx);
    if (row >= ctx.batch->row_count || head >= (args.seen.bits ? args.heads : 0))
        return;
    const batch_row &place = ctx.batch->rows[row];
    const float *projected = args.projected + size_t(row) * args.stride;
    if (head >= 0) {
        float *x = heads[threadIdx.x / 32];
        for (int i = lane_index(); i < args.head_size; i += 32)
            x[i] = projected[args.query_offset + head * args.head_size + i];
        return norm_turn_store(args, x, args.query_norm, place.rope,
                               args.queries + (size_t(row) * args.heads + head) * args.head_size);
    }
    if (place.position % args.group == 0 && lane_index() < ROPE_STREAMS)
        group_positions(args, place.pages[0], place.position)[lane_index()] = place.rope[lane_index()];
    for (int i = lane_index(); (place.position + 1) % args.group && i < args.head_size; i += 32)
        token_row(args, place.pages[0], place.position)[i] = uint16_t(to_halves(projected[args.key_offset + i], 0));
}

// A warp takes a row that ends its group.
__global__ void __launch_bounds__(THREADS) finish_groups_kernel(context ctx, const __grid_constant__ select_args args)
{
    __shared__ float heads[WARPS][MAX_INDEXER_SIZE];
    release_next_kernel();
    const int row = blockIdx.x * WARPS + threadIdx.x / 32;
    await_inputs(ctx);
    if (row >= ctx.batch->row_count || (ctx.batch->rows[row].position + 1) % args.group)
        return;
    const int position = ctx.batch->rows[row].position, page = ctx.batch->rows[row].pages[0];
    float *x = heads[threadIdx.x / 32];
    for (int i = lane_index(); i < args.head_size; i += 32) {
        float sum = args.projected[size_t(row) * args.stride + args.key_offset + i];
        for (int earlier = position + 1 - args.group; earlier < position; earlier++)
            sum += __half22float2(as_half2(token_row(args, page, earlier)[i])).x;
        x[i] = sum / float(args.group);
    }
    norm_turn_store(args, x, args.key_norm, group_positions(args, page, position), token_row(args, page, position));
}

// Eight columns of 32. Keys and queries are read alike, so the tensor cores may take columns in this order.
static DEVICE uint4 lane_columns(const select_args &args, const uint16_t *head, int first)
{
    const int column = first + lane_index() % 4 * 8;
    return column < args.head_size ? at<uint4>(head + column) : uint4{};
}

// A warp scores 16 groups at a time for eight rows of a tile.
__global__ void __launch_bounds__(THREADS)
    score_groups_kernel(context ctx, const __grid_constant__ select_args args, bool wide, int first_held)
{
    release_next_kernel();
    await_inputs(ctx);
    const batch_tiling &tiling = ctx.batch->tilings[args.tiling];
    if (blockIdx.x >= tiling.tile_counts[wide])
        return;
    const attention_tile tile = tiling.tiles[wide][blockIdx.x];
    const int first = tile.first_pair + 8 * blockIdx.z, end = min(first + 8, tile.first_pair + tile.pair_count);
    const int groups = (tile.position + end) / args.group, g = lane_index() / 4, held = tile.first_row - first_held;
    if (first >= end || groups <= args.wanted || held + end <= 0 || held + first >= SELECTED_ROWS)
        return;
    const uint16_t *query =
        args.queries + size_t(tile.first_row + min(first + g, end - 1)) * args.heads * args.head_size;
    auto key = [&](int group) {
        const int position = (min(group, groups - 1) + 1) * args.group - 1;
        return token_row(args, tile.pages[position / PAGE_TOKENS], position);
    };
    for (int group = 16 * (blockIdx.y * WARPS + threadIdx.x / 32); group < groups; group += 16 * WARPS * gridDim.y) {
        const uint16_t *keys[2] = {key(group + g), key(group + g + 8)};
        float scores[4] = {};
        for (int head = 0; head < args.heads; head++) {
            float products[4] = {};
#pragma unroll 4
            for (int column = 0; column < args.head_size; column += 32) {
                const uint4 low = lane_columns(args, keys[0], column), high = lane_columns(args, keys[1], column);
                const uint4 own = lane_columns(args, query + head * args.head_size, column);
                mma(products, {low.x, high.x, low.y, high.y}, own.x, own.y);
                mma(products, {low.z, high.z, low.w, high.w}, own.z, own.w);
            }
#pragma unroll
            for (int i = 0; i < 4; i++)
                scores[i] += products[i] > 0 ? products[i] : 0;
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int row = first + lane_index() % 4 * 2 + i % 2, own = group + g + i / 2 * 8;
            if (row < end && own < groups && held + row >= 0 && held + row < SELECTED_ROWS)
                args.scores[size_t(held + row) * 32 * args.seen.words + own] = scores[i];
        }
    }
}

struct threshold {
    uint32_t lowest; // of the scores that are kept
    int ties;        // how many of those that equal it are
};

// By the thread block, a byte at a time. Scores are never negative, so their bits are in their order.
static DEVICE threshold find_threshold(const uint32_t *scores, int count, int wanted)
{
    __shared__ int counts[256];
    __shared__ threshold shared;
    threshold found = {0, wanted};
    for (int shift = 24; shift >= 0; shift -= 8) {
        if (threadIdx.x < 256)
            counts[threadIdx.x] = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < count; i += CHOOSING_THREADS)
            if ((scores[i] ^ found.lowest) >> shift < 256)
                atomicAdd(&counts[scores[i] >> shift & 255], 1);
        __syncthreads();
        if (threadIdx.x < 32) { // a lane has eight digits, from the highest down
            const int top = 255 - 8 * lane_index();
            int own = 0;
            for (int digit = top; digit > top - 8; digit--)
                own += counts[digit];
            for (int digit = top, left = found.ties - warp_sum_before(own); digit > top - 8; left -= counts[digit--])
                if (left > 0 && left <= counts[digit])
                    shared = {found.lowest | uint32_t(digit) << shift, left};
        }
        __syncthreads();
        found = shared;
    }
    return found;
}

// A thread block takes a row, and each warp a run of its words, so that ties can go to the earlier groups.
__global__ void __launch_bounds__(CHOOSING_THREADS)
    choose_groups_kernel(context ctx, const __grid_constant__ select_args args, int first_held)
{
    __shared__ int warp_ties[CHOOSING_THREADS / 32];
    release_next_kernel();
    await_inputs(ctx);
    const int row = first_held + blockIdx.x, warp = threadIdx.x / 32;
    if (row >= ctx.batch->row_count)
        return;
    const int position = ctx.batch->rows[row].position, groups = (position + 1) / args.group;
    const int words = position / args.group / 32 + 1, run = DIVIDE_UP(words, CHOOSING_THREADS / 32);
    uint32_t *bits = args.seen.bits + size_t(row) * args.seen.words;
    if (groups <= args.wanted) {
        for (int word = threadIdx.x; word < words; word += CHOOSING_THREADS)
            bits[word] = ~0u;
        return;
    }
    const auto *scores = reinterpret_cast<const uint32_t *>(args.scores) + size_t(blockIdx.x) * 32 * args.seen.words;
    const threshold kept = find_threshold(scores, groups, args.wanted);
    auto ties_of = [&](int group) { return __ballot_sync(ALL_LANES, group < groups && scores[group] == kept.lowest); };
    const int end = min(words, (warp + 1) * run);
    int ties = 0;
    for (int word = warp * run; word < end; word++)
        ties += __popc(ties_of(32 * word + lane_index()));
    if (lane_index() == 0)
        warp_ties[warp] = ties;
    __syncthreads();
    int left = kept.ties - __shfl_sync(ALL_LANES, warp_sum_before(warp_ties[lane_index()]), warp);
    for (int word = warp * run; word < end; word++) {
        const int group = 32 * word + lane_index();
        const uint32_t tied = ties_of(group);
        const bool wins_tie = tied >> lane_index() & 1 && __popc(tied & ((1u << lane_index()) - 1)) < left;
        const uint32_t seen = __ballot_sync(ALL_LANES, group >= groups || scores[group] > kept.lowest || wins_tie);
        if (lane_index() == 0)
            bits[word] = seen;
        left -= __popc(tied);
    }
}

void launch_select(const struct launch *launch, const select_args *args)
{
    const int rows = launch->shape.rows, warps = args->seen.bits ? args->heads + 1 : 1;
    start_kernel<place_indexer_kernel>(launch, {"indexer: place"}, dim3(rows, DIVIDE_UP(warps, WARPS)), THREADS, 0,
                                       *args);
    start_kernel<finish_groups_kernel>(launch, {"indexer: groups"}, DIVIDE_UP(rows, WARPS), THREADS, 0, *args);
    for (int first = 0; args->seen.bits && first < rows; first += SELECTED_ROWS) {
        const int held = MIN(rows - first, SELECTED_ROWS);
        const int shares = DIVIDE_UP(2 * launch->multiprocessors, DIVIDE_UP(held, 8));
        for (bool wide : {false, true})
            if (const int tiles = launch->shape.tilings[args->tiling].tiles[wide])
                start_kernel<score_groups_kernel>(launch, {"indexer: score"},
                                                  dim3(tiles, shares, MIN(DIVIDE_UP(rows, 8), NARROW_TILE_PAIRS / 8)),
                                                  THREADS, 0, *args, wide, first);
        start_kernel<choose_groups_kernel>(launch, {"indexer: choose"}, held, CHOOSING_THREADS, 0, *args, first);
    }
}
