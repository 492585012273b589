// Attention tiles with cp.async and mma.sync: narrow ones on every card, and wide ones on all but Hopper with 16-bit
// keys. The warps that share 16 pairs divide a page's keys for the scores, and then the value columns for the sums.
#include "backend/cuda/attention.cuh"
#include "backend/cuda/code_tables.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;

// A thread block's walk over key and value tiles, which alternate in a ring of shared-memory buffers.
// Two whole tiles of a large head would not fit, so those come in parts of SIZE columns. A latent's page has only
// keys: their two parts, then the slice that RoPE turns, and then those parts again as the values.
template <int HEAD_SIZE>
struct page_stream {
    static constexpr bool LATENT = HEAD_SIZE == LATENT_KEY_SIZE;
    static constexpr int VALUE_SIZE = MIN(HEAD_SIZE, LARGE_HEAD_SIZE), PARTS = VALUE_SIZE == LARGE_HEAD_SIZE ? 2 : 1;
    static constexpr int SIZE = VALUE_SIZE / PARTS, PAGE_FETCHES = 2 * PARTS + LATENT;
    static constexpr int TILE_BYTES = PAGE_TOKENS * SIZE * 2, BYTE_PIECES = PAGE_TOKENS * SIZE / 16 / THREADS;
    const attention_args &args;
    const tile_task &task;
    uint8_t *memory;
    int buffers; // 2 or 4
    int next;    // counts tiles, or their parts

    DEVICE uint8_t *buffer(int tile) const
    {
        return memory + (tile & (buffers - 1)) * TILE_BYTES;
    }

    DEVICE void fetch_halves(const uint8_t *from, int part, int keys) const
    {
#pragma unroll
        for (int i = 0; i < TILE_BYTES / 16 / THREADS; i++) {
            if (LATENT && part == PARTS && i >= PAGE_SLICE_BYTES / 16 / THREADS)
                break;
            int piece = i * THREADS + threadIdx.x;
            copy_async(buffer(next) + 16 * piece, from + part * TILE_BYTES + 16 * piece,
                       piece / 8 % PAGE_TOKENS < keys);
        }
    }

    // A thread puts 16 bytes, and the 8 scales that include theirs, where their halves will be. So it can widen them
    // without waiting for any other. Of nibbles, two threads fetch the same 16 bytes.
    DEVICE void fetch_bytes(const uint8_t *from, int part, int keys) const
    {
#pragma unroll
        for (int i = 0; i < BYTE_PIECES; i++) {
            int piece = i * THREADS + threadIdx.x;
            if (LATENT && part == PARTS && i)
                break;
            bool visible = piece / 4 % PAGE_TOKENS < keys;
            const int halving = args.kv_bits == 4;
            copy_async(buffer(next) + 32 * piece, from + 16 * ((part * PAGE_TOKENS * SIZE / 16 + piece) >> halving),
                       visible);
            copy_async(buffer(next) + 32 * piece + 16,
                       from + (PAGE_TOKENS * HEAD_SIZE >> halving) + part * PAGE_TOKENS * SIZE / 32 + piece / 32 * 16,
                       visible);
        }
    }

    DEVICE void widen_bytes(uint8_t *tile) const
    {
#pragma unroll
        for (int i = 0; i < BYTE_PIECES; i++) {
            uint8_t *own = tile + 32 * (i * THREADS + threadIdx.x);
            uint4 bytes = at<uint4>(own);
            if (args.kv_bits == 4) {
                const uint2 codes = threadIdx.x % 2 ? uint2{bytes.z, bytes.w} : uint2{bytes.x, bytes.y};
                bytes = {look_up<TABLE_NONLINEAR>(codes.x), look_up<TABLE_NONLINEAR>(codes.x >> 16),
                         look_up<TABLE_NONLINEAR>(codes.y), look_up<TABLE_NONLINEAR>(codes.y >> 16)};
            }
            const __half2 scale = as_half2(both_halves(at<uint16_t>(own + 16 + lane_index() / 4 * 2)));
            auto widen = [&](uint32_t word, uint32_t picks) { // under the byte 0x64, a byte reads as 1024 + itself
                return as_bits(__hmul2_rn(
                    scale, __hsub2_rn(as_half2(__byte_perm(word, 0x64, picks)), as_half2(both_halves(0x6480)))));
            };
            at<uint4>(own) = {widen(bytes.x, 0x4140), widen(bytes.x, 0x4342), widen(bytes.y, 0x4140),
                              widen(bytes.y, 0x4342)};
            at<uint4>(own + 16) = {widen(bytes.z, 0x4140), widen(bytes.z, 0x4342), widen(bytes.w, 0x4140),
                                   widen(bytes.w, 0x4342)};
        }
    }

    DEVICE void fetch()
    {
        if (const int page = next / PAGE_FETCHES, own = next % PAGE_FETCHES; page < task.end_page) {
            const uint8_t *from = page_tile(args, task.tile.pages[page], task.kv_head, LATENT ? 0 : own / PARTS);
            const int part = own % (PARTS + LATENT);
            if (args.kv_bits < 16)
                fetch_bytes(from, part, task.visible_keys(page));
            else
                fetch_halves(from, part, task.visible_keys(page));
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
        if (args.kv_bits < 16)
            widen_bytes(buffer(next + 1 - buffers));
        __syncthreads();
        fetch();
        return buffer(next - buffers);
    }
};

template <int KEY_COLUMNS, int PAIRS, bool SPARSE>
struct tile_worker {
    using stream_type = page_stream<KEY_COLUMNS>;
    static constexpr int SIZE = stream_type::VALUE_SIZE;
    static constexpr int STRIPS = PAIRS / 16, SHARES = WARPS / STRIPS;
    static constexpr int KEYS = PAGE_TOKENS / SHARES, COLUMNS = SIZE / SHARES;
    static constexpr int PARTS = stream_type::PARTS, PART_SHARES = SHARES / PARTS;

    struct exchange {
        alignas(16) uint16_t weights[PAIRS * PAGE_TOKENS];
        float highest[PAIRS][SHARES];
    };

    exchange &shared;
    const int strip = threadIdx.x / 32 % STRIPS, share = threadIdx.x / 32 / STRIPS, lane = lane_index();
    fragment queries[KEY_COLUMNS / 16];
    const uint32_t *seen[2];
    int first_keys[2], last_keys[2];
    running_softmax<COLUMNS> softmax;

    DEVICE int pair(int i) const
    {
        return 16 * strip + lane / 4 + 8 * i;
    }

    DEVICE void load_queries(const attention_args &args, const tile_task &task)
    {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint16_t *query = task.query(args, pair(i));
            first_keys[i] = task.first_key(args, pair(i));
            last_keys[i] = task.last_key(pair(i));
            if constexpr (SPARSE)
                seen[i] = args.seen.bits + size_t(task.tile.first_row + task.row_offset(pair(i))) * args.seen.words;
#pragma unroll
            for (int n = 0; n < KEY_COLUMNS / 8; n++)
                queries[n / 2].halves[n % 2 * 2 + i] = at<uint32_t>(query + 8 * n + lane % 4 * 2);
        }
    }

    DEVICE void add_scores(float (&scores)[KEYS / 2], const uint8_t *keys, int part)
    {
#pragma unroll
        for (int k = 0; k < (part == PARTS ? SLICE_COLUMNS : SIZE / PARTS) / 32; k++)
#pragma unroll
            for (int n = 0; n < KEYS / 8; n++)
                mma_pair(&scores[4 * n], &queries[part * SIZE / PARTS / 16 + 2 * k],
                         load_matrices(keys + k / 2 * PAGE_SLICE_BYTES + (share * KEYS + 8 * n + lane % 8) * ROW_BYTES +
                                       (k % 2 * 4 + lane / 8 ^ lane % 8) * 16));
    }

    DEVICE void finish_scores(const attention_args &args, float (&scores)[KEYS / 2], int page)
    {
        const int own_first = page * PAGE_TOKENS + share * KEYS;
        if (args.window)
            mask_window(scores, {first_keys[0] - own_first, first_keys[1] - own_first});
        if constexpr (SPARSE) {
            const int word = (own_first >> args.seen.group_shift) / 32;
            mask_groups(scores, {seen[0][word], seen[1][word]}, own_first, args.seen.group_shift);
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float highest = scale_scores<true>(scores, args.scale, i, last_keys[i] - own_first);
            if (lane % 4 == 0)
                shared.highest[pair(i)][share] = highest;
        }
    }

    DEVICE void share_weights(const float (&scores)[KEYS / 2])
    {
        float highest[2] = {-INFINITY, -INFINITY};
#pragma unroll
        for (int j = 0; j < 2 * SHARES; j++)
            highest[j / SHARES] = fmaxf(highest[j / SHARES], shared.highest[pair(j / SHARES)][j % SHARES]);
        softmax.raise(highest);
#pragma unroll
        for (int j = 0; j < KEYS / 4; j++)
            store_activations({shared.weights, PAIRS}, pair(j % 2), share * KEYS + j / 2 * 8 + lane % 4 * 2,
                              softmax.weigh(j % 2, &scores[2 * j]));
    }

    DEVICE void add_values(const uint8_t *values, int first_column)
    {
        fragment weights[4];
#pragma unroll
        for (int step = 0; step < 4; step++)
            weights[step] = load_matrices(shared.weights +
                                          activation_index(PAIRS, 16 * strip + lane % 16, 16 * step + lane / 16 * 8));
        softmax.add_weights(weights);
#pragma unroll
        for (int k = 0; k < 2; k++)
#pragma unroll
            for (int n = 0; n < COLUMNS / 8; n++)
                mma_pair(&softmax.sums[4 * n], &weights[2 * k],
                         load_matrices<true>(values +
                                             2 * activation_index(PAGE_TOKENS, 32 * k + lane, first_column + 8 * n)));
    }

    DEVICE void add_page(stream_type &stream, int page)
    {
        float scores[KEYS / 2] = {};
#pragma unroll
        for (int part = 0; part < PARTS + stream_type::LATENT; part++)
            add_scores(scores, stream.take(), part);
        finish_scores(stream.args, scores, page);
        const uint8_t *values = stream.take();
        share_weights(scores);
        __syncthreads();
        if (PARTS == 1 || share < PART_SHARES)
            add_values(values, share * COLUMNS);
        if constexpr (PARTS == 2) {
            values = stream.take();
            if (share >= PART_SHARES)
                add_values(values, (share - PART_SHARES) * COLUMNS);
        }
    }
};

template <int SIZE, bool WIDE, bool SINKS, bool SPARSE>
__global__ void __launch_bounds__(THREADS, 1)
    attend_kernel(context ctx, const __grid_constant__ attention_args args, int buffers)
{
    using worker_type =
        tile_worker<SIZE, WIDE ? wide_tile_pairs(false, page_stream<SIZE>::VALUE_SIZE) : NARROW_TILE_PAIRS, SPARSE>;
    __shared__ typename worker_type::exchange exchange;
    release_next_kernel();
    tile_task task;
    if (!task.find(ctx.batch, args, WIDE))
        return leave_idle(ctx);
    page_stream<SIZE> stream = {args, task, aligned_shared_memory(), buffers,
                                page_stream<SIZE>::PAGE_FETCHES * task.first_page};
    worker_type worker = {exchange};

    // Only into the L2 cache, since the previous kernel may yet write to these pages.
    if (const int page = task.first_page + threadIdx.x; !WIDE && page < min(task.end_page, task.first_page + 2))
        prefetch_bulk(page_tile(args, task.tile.pages[page], task.kv_head, 0),
                      (stream.LATENT ? 1 : 2) * page_tile_bytes(SIZE, args.kv_bits));
    await_inputs(ctx);
    stream.start();
    worker.load_queries(args, task);
    running_softmax<worker_type::COLUMNS> earlier;
    for (int page = task.first_page; page < task.end_page; earlier = worker.softmax) {
        const bool first = page == task.first_page;
        worker.softmax.reset();
#pragma unroll 1
        for (int end = min(task.end_page, page + task.split_size); page < end; page++)
            worker.add_page(stream, page);
        if (WIDE && !first) // a narrow tile is always spread
            worker.softmax.follow(earlier);
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if constexpr (SINKS)
            task.add_sink(args, worker.softmax.state[i], worker.pair(i));
        task.store(args, worker.softmax, i, worker.pair(i), worker.share * worker_type::COLUMNS);
    }
}

template <int SIZE, bool SINKS, bool SPARSE = false>
static void start_tiles(const struct launch *launch, const attention_args &args, bool wide)
{
    constexpr int tile_bytes = page_stream<SIZE>::TILE_BYTES;
    const int buffers = 5 * tile_bytes <= launch->shared_limit ? 4 : 2,
              shared = buffers * tile_bytes + SHARED_ALIGNMENT;
    const dim3 grid = tile_grid(launch, args, wide);
    if (wide)
        start_kernel<attend_kernel<SIZE, true, SINKS, SPARSE>>(launch, {"attention: wide"}, grid, THREADS, shared, args,
                                                               buffers);
    else
        start_kernel<attend_kernel<SIZE, false, SINKS, SPARSE>>(launch, {"attention: narrow"}, grid, THREADS, shared,
                                                                args, buffers);
}

void start_attention_portable(const struct launch *launch, const attention_args &args, bool wide)
{
    if (args.sinks)
        start_tiles<SINK_HEAD_SIZE, true>(launch, args, wide);
    else if (args.key_size == LATENT_KEY_SIZE)
        start_tiles<LATENT_KEY_SIZE, false>(launch, args, wide);
    else if (args.seen.bits)
        with_head_size(args, [&](auto size) { start_tiles<decltype(size)::value, false, true>(launch, args, wide); });
    else if (args.head_size == LARGE_HEAD_SIZE)
        start_tiles<LARGE_HEAD_SIZE, false>(launch, args, wide);
    else
        with_head_size(args, [&](auto size) { start_tiles<decltype(size)::value, false>(launch, args, wide); });
}
