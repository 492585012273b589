// Wide attention tiles with bulk copies and wgmma. Two groups of four warps each take 64 pairs through whole pages,
// and never wait for each other, so one's softmax runs beside the other's products. One more warp streams the pages.
#include "backend/cuda/attention.cuh"
#include "backend/cuda/ring.cuh"

constexpr int GROUP_PAIRS = 64, GROUPS = wide_tile_pairs(true, 256) / GROUP_PAIRS, THREADS = 128 * (GROUPS + 1);

template <int SIZE>
constexpr int TILE_BYTES = PAGE_TOKENS *SIZE * 2; // of keys, of values, or of a group's queries

template <int SIZE>
static DEVICE void stream_pages(const attention_args &args, const tile_task &task, ring<true> tiles)
{
#pragma unroll 1
    for (int tile = 2 * task.first_page; tile < 2 * task.end_page; tile++) {
        const uint8_t *from = page_tile(args, task.tile.pages[tile / 2], task.kv_head, tile % 2);
        const int keys = task.visible_keys(tile / 2);
        if (keys == PAGE_TOKENS)
            tiles.fill(from, 0, TILE_BYTES<SIZE>, 1, false);
        else
            tiles.fill(from, PAGE_SLICE_BYTES, PAGE_SLICE_BYTES, SIZE / SLICE_COLUMNS, false,
                       (PAGE_TOKENS - keys) * ROW_BYTES);
    }
}

template <int SIZE>
static DEVICE void score_page(float (&scores)[PAGE_TOKENS / 2], const uint8_t *queries, ring<true> &tiles)
{
    tiles.await_full();
    const uint64_t query_rows = describe_rows(queries), key_rows = describe_rows(tiles.data());
    pin_registers(scores);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < SIZE / 16; step++) {
        const int offset = step / 4 * PAGE_SLICE_BYTES / 16 + step % 4 * 2;
        wgmma_64(scores, query_rows + offset, key_rows + offset);
    }
    wgmma_commit();
    wgmma_await<0>();
    pin_registers(scores);
    tiles.release(tiles.advance());
}

template <int SIZE>
static DEVICE void add_values(running_softmax<SIZE> &softmax, const float (&scores)[PAGE_TOKENS / 2], ring<true> &tiles)
{
    fragment weights[4];
#pragma unroll
    for (int j = 0; j < 16; j++)
        weights[j / 4].halves[j % 4] = softmax.weigh(j % 2, &scores[2 * j]);
    softmax.add_weights(weights);
    tiles.await_full();
    const uint64_t rows = describe_rows(tiles.data(), PAGE_SLICE_BYTES);
    pin_registers(weights);
    pin_registers(softmax.sums);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < 4; step++)
        wgmma<SIZE, true>(softmax.sums, weights[step], rows + step * ROW_BYTES);
    wgmma_commit();
    wgmma_await<0>();
    pin_registers(softmax.sums);
    tiles.release(tiles.advance());
}

template <int SIZE, bool WINDOW, bool SINKS>
static DEVICE void attend(const attention_args &args, const tile_task &task, const uint8_t *queries, ring<true> tiles)
{
    const int pair = threadIdx.x / 32 * 16 + lane_index() / 4, last_page = task.last_key(0) / PAGE_TOKENS;
    const int last_keys[2] = {task.last_key(pair) % PAGE_TOKENS, task.last_key(pair + 8) % PAGE_TOKENS};
    running_softmax<SIZE> softmax;
    alignas(16) running_softmax<SIZE> earlier; // the registers have no room for it
    keep_in_memory(&earlier);
    for (int page = task.first_page;; earlier = softmax, keep_in_memory(&earlier)) {
        const bool first = page == task.first_page;
        softmax.reset();
#pragma unroll 1
        for (int end = min(task.end_page, page + task.split_size); page < end; page++) {
            float scores[PAGE_TOKENS / 2] = {};
            score_page<SIZE>(scores, queries, tiles);
            if (WINDOW && page * PAGE_TOKENS < task.first_key(args, task.tile.pair_count))
                mask_window(scores, {task.first_key(args, pair) - page * PAGE_TOKENS,
                                     task.first_key(args, pair + 8) - page * PAGE_TOKENS});
            float highest[2];
#pragma unroll
            for (int i = 0; i < 2; i++)
                highest[i] = page == last_page ? scale_scores<true>(scores, args.scale, i, last_keys[i])
                                               : scale_scores<false>(scores, args.scale, i, 0);
            softmax.raise(highest);
            add_values(softmax, scores, tiles);
        }
        if (!first)
            softmax.follow(earlier);
        if (page == task.end_page)
            break;
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
        if constexpr (SINKS)
            task.add_sink(args, softmax.state[i], pair + 8 * i);
        task.store(args, softmax, i, pair + 8 * i, 0);
    }
}

template <int SIZE, bool WINDOW, bool SINKS>
__global__ void __launch_bounds__(THREADS, 1)
    attend_hopper_kernel(context ctx, const __grid_constant__ attention_args args, int stages)
{
    if constexpr (HAS_HOPPER) {
        __shared__ ring_barriers barriers;
        tile_task task;
        if (!task.find(ctx.batch, args, true))
            return leave_idle(ctx);
        uint8_t *queries = aligned_shared_memory();
        ring<true> tiles(queries + GROUPS * TILE_BYTES<SIZE>, &barriers, TILE_BYTES<SIZE>, stages);
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
        if (warp == 0)
            tiles.prepare(4 * GROUPS);

        await_inputs(ctx);
        for (int piece = threadIdx.x; piece < GROUPS * GROUP_PAIRS * SIZE / 8; piece += THREADS) {
            const int pair = piece / (SIZE / 8), column = piece % (SIZE / 8) * 8;
            copy_async(queries + pair / GROUP_PAIRS * TILE_BYTES<SIZE> +
                           2 * activation_index(GROUP_PAIRS, pair % GROUP_PAIRS, column),
                       task.query(args, pair) + column);
        }
        commit_copies();
        await_copies<0>();
        fence_for_async_units();
        __syncthreads();

        if (warp >= 4 * GROUPS) {
            set_register_count<40, false>();
            if (warp == 4 * GROUPS)
                stream_pages<SIZE>(args, task, tiles);
        } else {
            set_register_count<232, true>();
            attend<SIZE, WINDOW, SINKS>(args, task, queries + warp / 4 * TILE_BYTES<SIZE>, tiles);
        }
    }
}

template <int SIZE, bool SINKS>
static void start_tiles(const struct launch *launch, const attention_args &args)
{
    int stages = MIN((launch->shared_limit - 2 * SHARED_ALIGNMENT) / TILE_BYTES<SIZE> - GROUPS, MAX_STAGES);
    const int shared = (GROUPS + stages) * TILE_BYTES<SIZE> + SHARED_ALIGNMENT;
    const dim3 grid = tile_grid(launch, args, true);
    if (args.window)
        start_kernel<attend_hopper_kernel<SIZE, true, SINKS>>(launch, {"attention: wide"}, grid, THREADS, shared, args,
                                                              stages);
    else
        start_kernel<attend_hopper_kernel<SIZE, false, SINKS>>(launch, {"attention: wide"}, grid, THREADS, shared, args,
                                                               stages);
}

void start_attention_hopper(const struct launch *launch, const attention_args &args)
{
    if (args.sinks)
        start_tiles<SINK_HEAD_SIZE, true>(launch, args);
    else
        with_head_size(args, [&](auto size) { start_tiles<decltype(size)::value, false>(launch, args); });
}
