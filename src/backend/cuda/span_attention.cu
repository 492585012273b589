// An encoder's attention: over whole spans, on tensor cores, with no KV cache.
//
// A thread block takes one head for a tile of a span's rows, and walks the span's keys a tile at a time. Tiles count
// from the span's first row, so no sum depends on where the span lies in its step.
#include "backend/cuda/attention.cuh"

extern "C" {
#include "backend/cuda/encoder_kernels.h"
}

constexpr int TILE = 64, THREADS = TILE / 16 * 32, PLACING_THREADS = 256;

static DEVICE uint16_t *placed_row(const span_attention_args &args, int part, int head, int row)
{
    return args.placed + (size_t(part * args.heads + head) * args.capacity + row) * padded_head_size(args.head_size);
}

static DEVICE float rotated(const span_attention_args &args, const batch_row &place, const float *head, int column)
{
    const int pairs = args.rotary_pairs, run = args.turned_pairs;
    if (column >= 2 * pairs)
        return head[column];
    const int pair = column / (2 * run) * run + column % run;
    float angle = 0, sine, cosine;
    for (int stream = 0; stream < args.rope_streams; stream++)
        angle += float(place.rope[stream]) * args.frequencies[stream * pairs + pair];
    sincosf(angle, &sine, &cosine);
    const float partner = column % (2 * run) < run ? -head[column + run] : head[column - run];
    return (head[column] * cosine + partner * sine) * args.rope_scale;
}

// A thread turns and rounds two columns of a head, or pads it with zeros.
__global__ void place_heads_kernel(context ctx, const __grid_constant__ span_attention_args args)
{
    release_next_kernel();
    await_inputs(ctx);
    const int row = blockIdx.x, part = blockIdx.y % SPAN_PARTS;
    const int index = 2 * (blockIdx.y / SPAN_PARTS * PLACING_THREADS + threadIdx.x);
    const int head = index / padded_head_size(args.head_size), column = index % padded_head_size(args.head_size);
    if (row >= ctx.batch->row_count || head >= args.heads)
        return;
    const float *x = args.projected + size_t(row) * args.stride + args.offsets[part] + head * args.head_size;
    auto value = [&](int i) { return part == SPAN_VALUES ? x[i] : rotated(args, ctx.batch->rows[row], x, i); };
    at<uint32_t>(placed_row(args, part, head, row) + column) =
        column < args.head_size ? to_halves(value(column), value(column + 1)) : 0;
}

// Span s has the thread blocks from first_row / TILE + s on, which are always enough. So no list of tiles is needed.
static DEVICE int first_block_of(const batch *batch, int span)
{
    return batch->spans[span].first_row / TILE + span;
}

static DEVICE int own_span(const batch *batch)
{
    int low = 0, high = batch->span_count;
    while (high - low > 1) {
        const int middle = (low + high) / 2;
        (first_block_of(batch, middle) <= int(blockIdx.x) ? low : high) = middle;
    }
    return low;
}

// Keys or values in shared memory. Rows are 16 bytes longer than they need be, so that eight meet no bank twice.
template <int SIZE>
struct shared_tile {
    alignas(16) uint16_t rows[TILE][SIZE + 8];

    // Rows from `count` on become zeros.
    DEVICE void fetch(const uint16_t *from, int count)
    {
#pragma unroll
        for (int i = 0; i < TILE * SIZE / 8 / THREADS; i++) {
            const int piece = i * THREADS + threadIdx.x, row = piece / (SIZE / 8);
            copy_async(&rows[row][piece % (SIZE / 8) * 8], row < count ? from + 8 * piece : from, row < count);
        }
        commit_copies();
    }
};

// After it, every warp sees the tile fetched last, and has finished with the other.
static DEVICE void await_tile()
{
    await_copies<0>();
    __syncthreads();
}

// A warp's 16 rows.
template <int SIZE>
struct span_worker {
    const int lane = lane_index();
    fragment queries[SIZE / 16];
    running_softmax<SIZE> softmax;

    DEVICE void load_query(int i, const uint16_t *query)
    {
#pragma unroll
        for (int n = 0; n < SIZE / 8; n++)
            queries[n / 2].halves[n % 2 * 2 + i] = at<uint32_t>(query + 8 * n + lane % 4 * 2);
    }

    DEVICE void weigh_keys(fragment (&weights)[TILE / 16], const shared_tile<SIZE> &keys, int count, float scale)
    {
        float scores[TILE / 2] = {};
#pragma unroll
        for (int k = 0; k < SIZE / 32; k++)
#pragma unroll
            for (int n = 0; n < TILE / 8; n++)
                mma_pair(&scores[4 * n], &queries[2 * k],
                         load_matrices(&keys.rows[8 * n + lane % 8][32 * k + lane / 8 * 8]));
        softmax.raise(
            {scale_scores<true>(scores, scale, 0, count - 1), scale_scores<true>(scores, scale, 1, count - 1)});
#pragma unroll
        for (int j = 0; j < TILE / 4; j++)
            weights[j / 4].halves[j % 4] = softmax.weigh(j % 2, &scores[2 * j]);
        softmax.add_weights(weights);
    }

    DEVICE void add_values(const fragment (&weights)[TILE / 16], const shared_tile<SIZE> &values)
    {
#pragma unroll
        for (int k = 0; k < TILE / 32; k++)
#pragma unroll
            for (int n = 0; n < SIZE / 8; n++)
                mma_pair(&softmax.sums[4 * n], &weights[2 * k],
                         load_matrices<true>(&values.rows[32 * k + lane][8 * n]));
    }

    DEVICE void store(const span_attention_args &args, int i, int row, int head) const
    {
        const float inverse = __frcp_rn(softmax.state[i].weight);
#pragma unroll
        for (int n = 0; n < SIZE / 8; n++)
            if (const int column = 8 * n + lane % 4 * 2; column < args.head_size)
                store_activations(
                    args.output, row, head * args.head_size + column,
                    to_halves(softmax.sums[4 * n + 2 * i] * inverse, softmax.sums[4 * n + 2 * i + 1] * inverse));
    }
};

template <int SIZE>
__global__ void __launch_bounds__(THREADS)
    span_attend_kernel(context ctx, const __grid_constant__ span_attention_args args)
{
    __shared__ shared_tile<SIZE> keys, values;
    release_next_kernel();
    const int span = own_span(ctx.batch), head = blockIdx.y;
    const int first_row = ctx.batch->spans[span].first_row, length = ctx.batch->spans[span].row_count;
    const int first_query = (blockIdx.x - first_block_of(ctx.batch, span)) * TILE;
    if (first_query >= length)
        return leave_idle(ctx);
    const int query = first_query + threadIdx.x / 32 * 16 + lane_index() / 4;
    span_worker<SIZE> worker;
    worker.softmax.reset();

    await_inputs(ctx);
    keys.fetch(placed_row(args, SPAN_KEYS, head, first_row), length);
#pragma unroll
    for (int i = 0; i < 2; i++)
        worker.load_query(i, placed_row(args, SPAN_QUERIES, head, first_row + min(query + 8 * i, length - 1)));
    for (int key = 0; key < length; key += TILE) {
        fragment weights[TILE / 16];
        await_tile();
        values.fetch(placed_row(args, SPAN_VALUES, head, first_row + key), length - key);
        worker.weigh_keys(weights, keys, length - key, args.scale);
        await_tile();
        if (const int next = key + TILE; next < length)
            keys.fetch(placed_row(args, SPAN_KEYS, head, first_row + next), length - next);
        worker.add_values(weights, values);
    }
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (query + 8 * i < length)
            worker.store(args, i, first_row + query + 8 * i, head);
}

// With the smallest of the sizes from SIZE on that holds a head.
template <int SIZE>
static void start_tiles(const struct launch *launch, const span_attention_args &args)
{
    if constexpr (SIZE < MAX_SPAN_HEAD_SIZE)
        if (args.head_size > SIZE)
            return start_tiles<SIZE + 32>(launch, args);
    const dim3 grid(launch->shape.rows / TILE + launch->shape.spans, args.heads);
    start_kernel<span_attend_kernel<SIZE>>(launch, {"span attention"}, grid, THREADS, 0, args);
}

void launch_span_attention(const struct launch *launch, const span_attention_args *args)
{
    const int blocks = DIVIDE_UP(args->heads * padded_head_size(args->head_size) / 2, PLACING_THREADS);
    start_kernel<place_heads_kernel>(launch, {"span attention: place"}, dim3(launch->shape.rows, blocks * SPAN_PARTS),
                                     PLACING_THREADS, 0, *args);
    start_tiles<32>(launch, *args);
}
