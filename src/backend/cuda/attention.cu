// Paged attention on tensor cores.
//
// A row's keys are cut into splits of whole pages, whose size depends on the row's position alone. A split is an
// online softmax over its pages, and splits are merged in ascending order. So it makes no difference whether one
// thread block takes all of a tile's splits (long prompts) or each gets its own (decoding at depth).
#include "backend/cuda/common.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int ROW_BYTES = 2 * SLICE_COLUMNS, PAGE_SLICE_BYTES = PAGE_TOKENS * ROW_BYTES;

// Keys, or with `values` set the values, of one head in one page.
static DEVICE uint8_t *page_tile(const attention_args &args, int page, int kv_head, int values)
{
    return args.pages + page * args.page_bytes + (2 * kv_head + values) * PAGE_TOKENS * args.head_size * 2;
}

static DEVICE float *partial_of(const attention_args &args, int partial, int head, int split)
{
    return args.partials +
           ((size_t(partial) * args.heads + head) * args.max_splits + split) * (args.head_size + PARTIAL_EXTRA);
}

// A warp norms and turns one query or key head of a row, or takes one value head, and stores it as float16.
template <int SIZE>
__global__ void __launch_bounds__(THREADS) place_kernel(context ctx, const __grid_constant__ attention_args args)
{
    alignas(8) __shared__ float heads[WARPS][SIZE];
    release_next_kernel();
    const int row = blockIdx.y, index = blockIdx.x * WARPS + threadIdx.x / 32, lane = lane_index();
    if (row >= ctx.batch->row_count || index >= args.heads + 2 * args.kv_heads)
        return leave_idle(ctx);
    const batch_row place = ctx.batch->rows[row];
    const bool is_query = index < args.heads, is_value = index >= args.heads + args.kv_heads;
    const int head = is_query ? index : (index - args.heads) % args.kv_heads;
    const int offset =
        is_query ? head * SIZE * (1 + args.gated) : (is_value ? args.value_offset : args.key_offset) + head * SIZE;
    const float *norm = is_query ? args.query_norm : is_value ? nullptr : args.key_norm;
    const int pairs = is_value ? 0 : args.rotary_pairs;

    float weights[SIZE / 32], sines[SIZE / 64], cosines[SIZE / 64];
#pragma unroll
    for (int i = 0; i < SIZE / 32; i++)
        weights[i] = norm ? norm[32 * i + lane] : 1;
#pragma unroll
    for (int i = 0; i < SIZE / 64; i++)
        if (32 * i + lane < pairs)
            sincosf(float(place.position) * args.frequencies[32 * i + lane], &sines[i], &cosines[i]);

    await_inputs(ctx);
    float *x = heads[threadIdx.x / 32], values[SIZE / 32], squares = 0;
#pragma unroll
    for (int i = 0; i < SIZE / 32; i++) {
        values[i] = args.projected[size_t(row) * args.stride + offset + 32 * i + lane];
        squares = fmaf(values[i], values[i], squares);
    }
    float factor = norm ? rms_factor(warp_sum(squares), SIZE, args.epsilon) : 1;
#pragma unroll
    for (int i = 0; i < SIZE / 32; i++)
        x[32 * i + lane] = values[i] * factor * weights[i];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < SIZE / 64; i++) {
        if (int j = 32 * i + lane; j < pairs) {
            float a = x[j], b = x[j + pairs];
            x[j] = a * cosines[i] - b * sines[i];
            x[j + pairs] = b * cosines[i] + a * sines[i];
        }
    }
    __syncwarp();
    const activations tile = {reinterpret_cast<uint16_t *>(page_tile(args, place.page, head, is_value)), PAGE_TOKENS};
#pragma unroll
    for (int column = 2 * lane; column < SIZE; column += 64) {
        uint32_t halves = to_halves(x[column], x[column + 1]);
        if (is_query)
            at<uint32_t>(args.queries + (size_t(row) * args.heads + head) * SIZE + column) = halves;
        else
            store_activations(tile, place.position % PAGE_TOKENS, column, halves);
    }
}

// The highest score (in powers of two) and total weight behind some weighted sums of values.
struct softmax_state {
    float highest = -INFINITY, weight = 0;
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

// The output gates of two columns.
static DEVICE float2 load_gates(const attention_args &args, int row, int head, int column)
{
    if (!args.gated)
        return {1, 1};
    float2 gates = at<float2>(args.projected + size_t(row) * args.stride + (2 * head + 1) * args.head_size + column);
    return {sigmoid(gates.x), sigmoid(gates.y)};
}

static DEVICE void finish_pair(const attention_args &args, int row, int head, int column, float2 sums, float weight,
                               float2 gates)
{
    float inverse = __frcp_rn(weight);
    store_activations(args.output, row, head * args.head_size + column,
                      to_halves(sums.x * inverse * gates.x, sums.y * inverse * gates.y));
}

// A thread block's walk over key and value tiles, which alternate in a ring of shared-memory buffers.
template <int SIZE>
struct page_stream {
    static constexpr int TILE_BYTES = PAGE_TOKENS * SIZE * 2;
    const attention_args &args;
    const int32_t *pages;
    uint8_t *memory;
    int buffers; // 2 or 4
    int kv_head, last_position;
    int next, end; // count tiles: two a page

    DEVICE uint8_t *buffer(int tile) const
    {
        return memory + (tile & (buffers - 1)) * TILE_BYTES;
    }

    // What a page holds past the last position may not be a number, so it is replaced by zeros.
    DEVICE void fetch()
    {
        if (next < end) {
            const uint8_t *from = page_tile(args, pages[next / 2], kv_head, next % 2);
            int keys = last_position + 1 - next / 2 * PAGE_TOKENS;
#pragma unroll
            for (int i = 0; i < TILE_BYTES / 16 / THREADS; i++) {
                int piece = i * THREADS + threadIdx.x;
                copy_async(buffer(next) + 16 * piece, from + 16 * piece, piece / 8 % PAGE_TOKENS < keys);
            }
        }
        commit_copies();
        next++;
    }

    DEVICE void start()
    {
        for (int i = 1; i < buffers; i++)
            fetch();
    }

    // Also a barrier of the thread block.
    DEVICE const uint8_t *take()
    {
        if (buffers == 4)
            await_copies<2>();
        else
            await_copies<0>();
        fence_for_async_units();
        __syncthreads();
        fetch();
        return buffer(next - buffers);
    }
};

// A tile is STRIPS strips of 16 (row, head) pairs. The warps of a strip divide the keys for the scores, and then the
// value columns for the weighted sums.
template <int SIZE, int STRIPS, bool WGMMA>
struct tile_worker {
    static constexpr int SHARES = WARPS / STRIPS, KEYS = PAGE_TOKENS / SHARES, COLUMNS = SIZE / SHARES;

    struct exchange {
        alignas(16) uint16_t weights[16 * STRIPS * PAGE_TOKENS];
        float highest[16 * STRIPS][SHARES];
    };

    exchange &shared;
    const int strip = threadIdx.x / 32 % STRIPS, share = threadIdx.x / 32 / STRIPS, lane = lane_index();
    fragment queries[SIZE / 16];
    int positions[2];
    softmax_state state[2];
    float sums[COLUMNS / 2];

    // This lane's two pairs, within the tile.
    DEVICE int pair(int i) const
    {
        return 16 * strip + lane / 4 + 8 * i;
    }

    DEVICE void load_query(int i, const uint16_t *query, int position)
    {
        positions[i] = position;
#pragma unroll
        for (int n = 0; n < SIZE / 8; n++)
            queries[n / 2].halves[n % 2 * 2 + i] = at<uint32_t>(query + 8 * n + lane % 4 * 2);
    }

    DEVICE void reset()
    {
        state[0] = state[1] = {};
#pragma unroll
        for (float &sum : sums)
            sum = 0;
    }

    DEVICE void score(float (&scores)[KEYS / 2], const uint8_t *keys)
    {
        keys += share * KEYS * ROW_BYTES;
        if constexpr (WGMMA) {
            uint64_t rows = describe_rows(keys);
            pin_registers(scores);
            wgmma_begin();
#pragma unroll
            for (int step = 0; step < SIZE / 16; step++)
                wgmma<KEYS>(scores, queries[step], rows + step / 4 * PAGE_SLICE_BYTES / 16 + step % 4 * 2);
            wgmma_commit();
            wgmma_await<0>();
            pin_registers(scores);
        } else {
#pragma unroll
            for (int k = 0; k < SIZE / 32; k++)
#pragma unroll
                for (int n = 0; n < KEYS / 8; n++)
                    mma_pair(&scores[4 * n], &queries[2 * k],
                             load_matrices(keys + k / 2 * PAGE_SLICE_BYTES + (8 * n + lane % 8) * ROW_BYTES +
                                           (k % 2 * 4 + lane / 8 ^ lane % 8) * 16));
        }
    }

    // Scales and masks the scores, and tells the strip's other warps the highest.
    DEVICE void share_highest(float (&scores)[KEYS / 2], int first_key)
    {
        const float scale = LOG2_E * (SIZE == 64 ? 0.125f : SIZE == 128 ? 0.08838834764f : 0.0625f);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int visible = positions[i] - first_key - share * KEYS - lane % 4 * 2;
            float highest = -INFINITY;
#pragma unroll
            for (int j = 0; j < KEYS / 4; j++) {
                float &score = scores[j / 2 * 4 + 2 * i + j % 2];
                score = j / 2 * 8 + j % 2 <= visible ? score * scale : -INFINITY;
                highest = fmaxf(highest, score);
            }
            highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 1));
            highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 2));
            if (lane % 4 == 0)
                shared.highest[pair(i)][share] = highest;
        }
    }

    // Turns scores into weights for the strip's other warps, and rescales the sums so far.
    DEVICE void share_weights(const float (&scores)[KEYS / 2])
    {
        float kept[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float highest = state[i].highest;
#pragma unroll
            for (int s = 0; s < SHARES; s++)
                highest = fmaxf(highest, shared.highest[pair(i)][s]);
#pragma unroll
            for (int n = 0; n < KEYS / 8; n++)
                store_activations({shared.weights, 16 * STRIPS}, pair(i), share * KEYS + 8 * n + lane % 4 * 2,
                                  to_halves(power_of_two(scores[4 * n + 2 * i] - highest),
                                            power_of_two(scores[4 * n + 2 * i + 1] - highest)));
            kept[i] = power_of_two(state[i].highest - highest);
            state[i] = {highest, state[i].weight * kept[i]};
        }
        if (__any_sync(ALL_LANES, kept[0] != 1 || kept[1] != 1))
#pragma unroll
            for (int j = 0; j < COLUMNS / 2; j++)
                sums[j] *= kept[j / 2 % 2];
    }

    DEVICE void add_values(const uint8_t *values)
    {
        fragment weights[4];
        float totals[4] = {state[0].weight, 0, state[1].weight, 0};
#pragma unroll
        for (int step = 0; step < 4; step++) {
            weights[step] = load_matrices(
                shared.weights + activation_index(16 * STRIPS, 16 * strip + lane % 16, 16 * step + lane / 16 * 8));
            // A column of ones totals the weights in an order that no division of the keys can change.
            mma(totals, weights[step], 0x3c003c00, 0x3c003c00);
        }
        state[0].weight = totals[0], state[1].weight = totals[2];
        if constexpr (WGMMA) {
            uint64_t rows =
                describe_rows(values + share * COLUMNS / SLICE_COLUMNS * PAGE_SLICE_BYTES, PAGE_SLICE_BYTES);
            pin_registers(sums);
            wgmma_begin();
#pragma unroll
            for (int step = 0; step < 4; step++)
                wgmma<COLUMNS, true>(sums, weights[step], rows + step * ROW_BYTES);
            wgmma_commit();
            wgmma_await<0>();
            pin_registers(sums);
        } else {
#pragma unroll
            for (int k = 0; k < 2; k++)
#pragma unroll
                for (int n = 0; n < COLUMNS / 8; n++)
                    mma_pair(&sums[4 * n], &weights[2 * k],
                             load_matrices<true>(
                                 values + 2 * activation_index(PAGE_TOKENS, 32 * k + lane, share * COLUMNS + 8 * n)));
        }
    }

    DEVICE void add_page(page_stream<SIZE> &stream, int page)
    {
        float scores[KEYS / 2] = {};
        score(scores, stream.take());
        share_highest(scores, page * PAGE_TOKENS);
        const uint8_t *values = stream.take();
        share_weights(scores);
        __syncthreads();
        add_values(values);
    }
};

template <int SIZE, int STRIPS, bool WGMMA>
__global__ void __launch_bounds__(THREADS, 1)
    attend_kernel(context ctx, const __grid_constant__ attention_args args, int buffers)
{
    using worker_type = tile_worker<SIZE, STRIPS, WGMMA>;
    constexpr int COLUMNS = worker_type::COLUMNS;
    constexpr bool WIDE = STRIPS > 1;
    __shared__ typename worker_type::exchange exchange;
    release_next_kernel();
    // The last tiles have the most keys, so they start first.
    const int index = ctx.batch->tile_counts[WIDE] - 1 - int(blockIdx.x / args.kv_heads), split = blockIdx.y;
    if (index < 0)
        return leave_idle(ctx);
    const attention_tile tile = ctx.batch->tiles[WIDE][index];
    const bool spread = !WIDE || tile.first_partial >= 0;
    if (split >= (spread ? split_count(args.max_splits, tile.position) : 1))
        return leave_idle(ctx);

    const int kv_head = blockIdx.x % args.kv_heads, group = args.heads / args.kv_heads;
    const int last_position = tile.position + (tile.first_pair + tile.pair_count - 1) / group;
    const int pages_a_split = split_pages(args.max_splits, tile.position), pages = tile.position / PAGE_TOKENS + 1;
    const int first_page = split * pages_a_split, end_page = spread ? min(pages, first_page + pages_a_split) : pages;
    page_stream<SIZE> stream = {args,    tile.pages,    aligned_shared_memory(), buffers,
                                kv_head, last_position, 2 * first_page,          2 * end_page};
    worker_type worker = {exchange};
    int rows[2], heads[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int pair = tile.first_pair + min(worker.pair(i), tile.pair_count - 1);
        rows[i] = pair / group, heads[i] = kv_head * group + pair % group;
    }

    await_inputs(ctx);
    stream.start();
#pragma unroll
    for (int i = 0; i < 2; i++)
        worker.load_query(i, args.queries + (size_t(tile.first_row + rows[i]) * args.heads + heads[i]) * SIZE,
                          tile.position + rows[i]);

    softmax_state total[2];
    float total_sums[COLUMNS / 2] = {};
    for (int page = first_page; page < end_page;) {
        worker.reset();
#pragma unroll 1
        for (int end = min(end_page, page + pages_a_split); page < end; page++)
            worker.add_page(stream, page);
        if (spread)
            break;
        const merge_factors factors[2] = {{total[0], worker.state[0]}, {total[1], worker.state[1]}};
#pragma unroll
        for (int j = 0; j < COLUMNS / 2; j++)
            total_sums[j] = factors[j / 2 % 2].apply(total_sums[j], worker.sums[j]);
    }

    const int first_column = worker.share * COLUMNS + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if (worker.pair(i) >= tile.pair_count)
            continue;
        if (spread) {
            float *partial = partial_of(args, tile.first_partial + rows[i], heads[i], split);
#pragma unroll
            for (int n = 0; n < COLUMNS / 8; n++)
                at<float2>(partial + first_column + 8 * n) = {worker.sums[4 * n + 2 * i],
                                                              worker.sums[4 * n + 2 * i + 1]};
            if (first_column == 0)
                at<softmax_state>(partial + SIZE) = worker.state[i];
        } else {
            int row = tile.first_row + rows[i];
            float2 gates[COLUMNS / 8];
#pragma unroll
            for (int n = 0; n < COLUMNS / 8; n++)
                gates[n] = load_gates(args, row, heads[i], first_column + 8 * n);
#pragma unroll
            for (int n = 0; n < COLUMNS / 8; n++)
                finish_pair(args, row, heads[i], first_column + 8 * n,
                            {total_sums[4 * n + 2 * i], total_sums[4 * n + 2 * i + 1]}, total[i].weight, gates[n]);
        }
    }
}

// A thread merges the splits of two columns of a spread row.
__global__ void merge_kernel(context ctx, const __grid_constant__ attention_args args)
{
    constexpr int AT_ONCE = 16; // loads in flight
    release_next_kernel();
    const int head = blockIdx.x, partial = blockIdx.y, column = 2 * threadIdx.x;
    if (partial >= ctx.batch->partial_count)
        return leave_idle(ctx);
    const int row = ctx.batch->partial_rows[partial],
              splits = split_count(args.max_splits, ctx.batch->rows[row].position);

    await_inputs(ctx);
    const float2 gates = load_gates(args, row, head, column);
    softmax_state total;
    float2 sums = {};
    for (int first = 0; first < splits; first += AT_ONCE) {
        float2 states[AT_ONCE], parts[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const float *from = partial_of(args, partial, head, min(first + i, splits - 1));
            states[i] = at<float2>(from + args.head_size), parts[i] = at<float2>(from + column);
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE && first + i < splits; i++) {
            merge_factors factors(total, {states[i].x, states[i].y});
            sums = {factors.apply(sums.x, parts[i].x), factors.apply(sums.y, parts[i].y)};
        }
    }
    finish_pair(args, row, head, column, sums, total.weight, gates);
}

template <int SIZE, int STRIPS, bool WGMMA>
static void start_tiles(const struct launch *launch, const attention_args &args)
{
    constexpr int wide = STRIPS > 1, tile_bytes = page_stream<SIZE>::TILE_BYTES;
    if (!launch->shape.tiles[wide])
        return;
    int buffers = 5 * tile_bytes <= launch->shared_limit ? knob(wide ? "WBUF" : "NBUF", 4) : 2;
    dim3 grid(launch->shape.tiles[wide] * args.kv_heads, launch->shape.splits[wide]);
    start_kernel<attend_kernel<SIZE, STRIPS, WGMMA>>(launch, {wide ? "attention: wide" : "attention: narrow"}, grid,
                                                     THREADS, buffers * tile_bytes + SHARED_ALIGNMENT, args, buffers);
}

template <int SIZE>
static void start_attention(const struct launch *launch, const attention_args &args)
{
    dim3 grid(DIVIDE_UP(args.heads + 2 * args.kv_heads, WARPS), launch->shape.rows);
    start_kernel<place_kernel<SIZE>>(launch, {"attention: place"}, grid, THREADS, 0, args);
    start_tiles<SIZE, NARROW_TILE_PAIRS / 16, false>(launch, args);
    // A group of warps must have whole slices of the values for wgmma.
    if (launch->hopper && knob("AWG", 1))
        start_tiles<SIZE, WIDE_TILE_PAIRS / 16, SIZE >= 128>(launch, args);
    else
        start_tiles<SIZE, WIDE_TILE_PAIRS / 16, false>(launch, args);
    if (launch->shape.partials)
        start_kernel<merge_kernel>(launch, {"attention: merge"}, dim3(args.heads, launch->shape.partials), SIZE / 2, 0,
                                   args);
}

void launch_attention(const struct launch *launch, const attention_args *args)
{
    if (args->head_size == 64)
        start_attention<64>(launch, *args);
    else if (args->head_size == 128)
        start_attention<128>(launch, *args);
    else
        start_attention<256>(launch, *args);
}
