// Wide attention tiles with bulk copies and wgmma. Two groups of four warps each take 64 pairs through whole pages,
// and take turns, so one's softmax runs beside the other's products. One more warp streams the pages.
#include "backend/cuda/attention.cuh"
#include "backend/cuda/ring.cuh"

constexpr int GROUP_PAIRS = 64, GROUPS = wide_tile_pairs(true, 256) / GROUP_PAIRS, THREADS = 128 * (GROUPS + 1);

template <int SIZE>
constexpr int TILE_BYTES = PAGE_TOKENS *SIZE * 2; // of keys, of values, or of a group's queries
constexpr int ONES_BYTES = 8 * ROW_BYTES;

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

// Left to themselves the groups would fall into step, and leave the tensor cores idle during both softmaxes.
class tensor_turns
{
    uint32_t own, other;
    int parity;

  public:
    DEVICE tensor_turns(const uint64_t (&barriers)[GROUPS], int group)
        : own(shared_address(&barriers[group])), other(shared_address(&barriers[!group])), parity(!group)
    {
    }

    DEVICE void take()
    {
        barrier_await(own, parity);
        parity ^= 1;
    }

    DEVICE void give() const
    {
        __syncwarp();
        if (lane_index() == 0)
            barrier_arrive(other);
    }
};

// A group's way through its pages. While one page's values are added, the next one's scores become weights.
template <int SIZE, bool WINDOW>
struct page_walker {
    const attention_args &args;
    const tile_task &task;
    const uint8_t *queries, *ones;
    ring<true> tiles;
    tensor_turns turns;
    const int pair = threadIdx.x / 32 * 16 + lane_index() / 4, last_page = uniform(task.last_key(0) / PAGE_TOKENS);
    const int last_keys[2] = {task.last_key(pair) % PAGE_TOKENS, task.last_key(pair + 8) % PAGE_TOKENS};
    running_softmax<SIZE> softmax;
    float scores[PAGE_TOKENS / 2], totals[4], kept[2];
    fragment weights[4];

    struct staged_tile {
        const uint8_t *data;
        int stage;
    };

    DEVICE staged_tile take_tile()
    {
        tiles.await_full();
        const uint8_t *data = tiles.data();
        return {data, tiles.advance()};
    }

    DEVICE void start_scores(staged_tile keys)
    {
        // The shuffle stops ptxas from keeping every step's description in a register of its own.
        const uint64_t query_rows = describe_rows(shared_pointer(uniform(shared_address(queries))));
        const uint64_t key_rows = describe_rows(keys.data);
        wgmma_begin();
        wgmma_64<false>(scores, query_rows, key_rows);
#pragma unroll
        for (int step = 1; step < SIZE / 16; step++) {
            const int offset = step / 4 * PAGE_SLICE_BYTES / 16 + step % 4 * 2;
            wgmma_64<true>(scores, query_rows + offset, key_rows + offset);
        }
        wgmma_commit();
    }

    // A column of ones totals the weights, as in running_softmax::add_weights.
    DEVICE void start_values(staged_tile values)
    {
        const uint64_t rows = describe_rows(values.data, PAGE_SLICE_BYTES);
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < 4; step++)
            wgmma<SIZE, true>(softmax.sums, weights[step], rows + step * ROW_BYTES);
#pragma unroll
        for (const fragment &step : weights)
            wgmma<8>(totals, step, describe_rows(ones));
        wgmma_commit();
    }

    DEVICE void pin_values()
    {
        pin_registers(weights), pin_registers(softmax.sums), pin_registers(totals);
    }

    // Touches nothing that the product with the values uses.
    DEVICE void exponentiate(staged_tile keys, int page)
    {
        pin_registers(scores);
        tiles.release(keys.stage);
        if (WINDOW && page * PAGE_TOKENS < task.first_key(args, task.tile.pair_count))
            mask_window(scores, {task.first_key(args, pair) - page * PAGE_TOKENS,
                                 task.first_key(args, pair + 8) - page * PAGE_TOKENS});
        float highest[2];
        if (page == last_page) {
            highest[0] = scale_scores<true>(scores, args.scale, 0, last_keys[0]);
            highest[1] = scale_scores<true>(scores, args.scale, 1, last_keys[1]);
        } else {
            highest[0] = scale_scores<false>(scores, args.scale, 0, 0);
            highest[1] = scale_scores<false>(scores, args.scale, 1, 0);
        }
#pragma unroll
        for (int i = 0; i < 2; i++)
            kept[i] = softmax.state[i].raise(highest[i]);
#pragma unroll
        for (int j = 0; j < PAGE_TOKENS / 2; j++)
            scores[j] = power_of_two(scores[j] - softmax.state[j / 2 % 2].highest);
        pin_registers(scores);
    }

    DEVICE void round_weights()
    {
#pragma unroll
        for (int j = 0; j < 16; j++)
            weights[j / 4].halves[j % 4] = to_halves(scores[2 * j], scores[2 * j + 1]);
        pin_values();
    }

    DEVICE void finish_values(staged_tile values)
    {
        wgmma_await<0>();
        pin_values();
        tiles.release(values.stage);
    }

    DEVICE void walk_split(int page, int end)
    {
        softmax.reset();
        totals[0] = totals[1] = totals[2] = totals[3] = 0;
        const staged_tile first_keys = take_tile();
        start_scores(first_keys);
        wgmma_await<0>();
        exponentiate(first_keys, page);
        round_weights();
#pragma unroll 1
        while (++page < end) {
            const staged_tile values = take_tile(), keys = take_tile();
            turns.take();
            start_scores(keys);
            start_values(values);
            turns.give();
            wgmma_await<1>();
            exponentiate(keys, page);
            finish_values(values);
            softmax.scale_sums(kept);
            totals[0] *= kept[0], totals[2] *= kept[1];
            round_weights();
        }
        const staged_tile last_values = take_tile();
        start_values(last_values);
        finish_values(last_values);
        softmax.state[0].weight = totals[0], softmax.state[1].weight = totals[2];
    }
};

template <int SIZE, bool WINDOW, bool SINKS>
static DEVICE void attend(const attention_args &args, const tile_task &task, page_walker<SIZE, WINDOW> walker)
{
    running_softmax<SIZE> &softmax = walker.softmax;
    const int pair = walker.pair;
    alignas(16) running_softmax<SIZE> earlier; // the registers have no room for it
    keep_in_memory(&earlier);
    for (int page = task.first_page;; earlier = softmax, keep_in_memory(&earlier)) {
        walker.walk_split(page, min(task.end_page, page + task.split_size));
        if (page != task.first_page)
            softmax.follow(earlier);
        if ((page += task.split_size) >= task.end_page)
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
        __shared__ uint64_t turns[GROUPS];
        tile_task task;
        if (!task.find(ctx.batch, args, true))
            return leave_idle(ctx);
        task.make_uniform();
        uint8_t *ones = aligned_shared_memory(), *queries = ones + ONES_BYTES;
        ring<true> tiles(queries + GROUPS * TILE_BYTES<SIZE>, &barriers, TILE_BYTES<SIZE>, stages);
        const int warp = uniform(threadIdx.x / 32);
        if (warp == 0)
            tiles.prepare(4 * GROUPS);
        if (threadIdx.x < GROUPS)
            barrier_init(shared_address(&turns[threadIdx.x]), 4);
        if (threadIdx.x < ONES_BYTES / 4)
            at<uint32_t>(ones + 4 * threadIdx.x) = HALF_ONES;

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
            attend<SIZE, WINDOW, SINKS>(
                args, task, {args, task, queries + warp / 4 * TILE_BYTES<SIZE>, ones, tiles, {turns, warp / 4}});
        }
    }
}

template <int SIZE, bool SINKS>
static void start_tiles(const struct launch *launch, const attention_args &args)
{
    int stages =
        MIN((launch->shared_limit - 2 * SHARED_ALIGNMENT - ONES_BYTES) / TILE_BYTES<SIZE> - GROUPS, MAX_STAGES);
    const int shared = ONES_BYTES + (GROUPS + stages) * TILE_BYTES<SIZE> + SHARED_ALIGNMENT;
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
