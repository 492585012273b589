// Gated DeltaNet, token by token with the state in registers, for decoding and for prompts alike.
//
// A short span is one kernel, with a thread block a head. A long one is three, so that the recurrence, which alone is
// serial, runs on four times as many multiprocessors. Both are made of the same functions, and give the same bits.
#include "backend/cuda/common.cuh"

constexpr int WINDOW_ROWS = CONV_TAPS - 1, HEAD_CHANNELS = 3 * DELTA_SIZE;
constexpr int WARP_COLUMNS = 8, HEAD_WARPS = DELTA_SIZE / WARP_COLUMNS;
constexpr int SCAN_WARPS = 4, SCAN_COLUMNS = SCAN_WARPS * WARP_COLUMNS, SCAN_ROWS = 16;
constexpr int WARP_ROWS_PER_BLOCK = 8; // of the kernels that give a warp a row

// What a row does to a head's state, beside its key and value.
struct alignas(16) row_gates {
    float decay, beta;
    int saves[2];

    DEVICE bool saves_state() const
    {
        return (saves[0] & saves[1]) != NO_STATE;
    }
};

static DEVICE int channel_count(const delta_net_args &args)
{
    return (2 * args.key_heads + args.value_heads) * DELTA_SIZE;
}

static DEVICE int prepared_stride(const delta_net_args &args)
{
    return channel_count(args) + 4 * args.value_heads;
}

// The column in qkv of a head's query, key and value channels, which count to HEAD_CHANNELS.
static DEVICE int qkv_column(const delta_net_args &args, int head, int channel)
{
    int key_head = args.heads_tiled ? head % args.key_heads : head / (args.value_heads / args.key_heads);
    int part = channel / DELTA_SIZE;
    return (part * args.key_heads + (part < 2 ? key_head : head)) * DELTA_SIZE + channel % DELTA_SIZE;
}

static DEVICE float *head_slot(const delta_net_args &args, int slot, int head)
{
    return args.states + slot * args.state_floats + head * DELTA_STATE_FLOATS;
}

static DEVICE float *window_row(const delta_net_args &args, int slot, int head, int row)
{
    return head_slot(args, slot, head) + DELTA_SIZE * DELTA_SIZE + row * HEAD_CHANNELS;
}

static DEVICE float convolve(float4 taps, float4 inputs)
{
    return silu(add_dot(0, taps, inputs));
}

// A warp's 128 queries or keys, to unit length.
static DEVICE float4 normalise(float4 x, bool is_query)
{
    float factor = rsqrtf(warp_sum(add_dot(0, x, x)) + 1e-6f);
    return x * (is_query ? factor * 0.08838834764f : factor);
}

static DEVICE row_gates make_gates(float beta, float alpha, float alpha_bias, float decay_rate, const batch_row &row)
{
    float x = alpha + alpha_bias, softplus = x > 20 ? x : log1pf(expf(x));
    return {expf(decay_rate * softplus), sigmoid(beta), {row.saves[0], row.saves[1]}};
}

// A warp norms and gates one head of one row.
static DEVICE void finish_head(const delta_net_args &args, int row, int head, float4 x, float4 gate, float4 weight)
{
    float factor = rms_factor(warp_sum(add_dot(0, x, x)), DELTA_SIZE, args.epsilon);
    store_activations(args.output, row, head * DELTA_SIZE + 4 * lane_index(),
                      to_halves(x * factor * weight * silu(gate)));
}

// A lane's part of a state: 16 keys of 2 value columns. Eight lanes make up the columns, and a warp has eight.
struct state_part {
    float4 values[2][4];

    static DEVICE int column(int warp)
    {
        return warp * WARP_COLUMNS + lane_index() / 8 * 2;
    }

    DEVICE void load(const delta_net_args &args, int slot, int head, int warp)
    {
        auto *from = reinterpret_cast<const float4 *>(head_slot(args, slot, head)) + warp * 256 + lane_index();
#pragma unroll
        for (int i = 0; i < 8; i++)
            values[i / 4][i % 4] = slot == NO_STATE ? float4{} : from[32 * i];
    }

    DEVICE void save(const delta_net_args &args, int slot, int head, int warp) const
    {
        auto *to = reinterpret_cast<float4 *>(head_slot(args, slot, head)) + warp * 256 + lane_index();
#pragma unroll
        for (int i = 0; i < 8; i++)
            to[32 * i] = values[i / 4][i % 4];
    }

    static DEVICE void load_keys(float4 (&to)[4], const float *from)
    {
#pragma unroll
        for (int i = 0; i < 4; i++)
            to[i] = at<float4>(from + 32 * i + lane_index() % 8 * 4);
    }

    DEVICE float lane_dot(int c, const float4 (&keys)[4]) const
    {
        return add_dot(add_dot(0, values[c][0], keys[0]), values[c][1], keys[1]) +
               add_dot(add_dot(0, values[c][2], keys[2]), values[c][3], keys[3]);
    }

    static DEVICE float2 sum_lanes(float2 x)
    {
#pragma unroll
        for (int distance = 4; distance; distance /= 2)
            x = {x.x + __shfl_xor_sync(ALL_LANES, x.x, distance), x.y + __shfl_xor_sync(ALL_LANES, x.y, distance)};
        return x;
    }

    // Takes one row. Returns this lane's share of the two outputs, for sum_lanes.
    DEVICE float2 step(const float *query, const float *key, float2 value, const row_gates &gates)
    {
        float4 k[4], q[4];
        load_keys(k, key);
        load_keys(q, query);
        float2 recalled = sum_lanes({lane_dot(0, k), lane_dot(1, k)});
        const float change[2] = {gates.beta * fmaf(-gates.decay, recalled.x, value.x),
                                 gates.beta * fmaf(-gates.decay, recalled.y, value.y)};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float4 &s = values[i / 4][i % 4], kept = s * gates.decay, by = k[i % 4];
            float d = change[i / 4];
            s = {fmaf(by.x, d, kept.x), fmaf(by.y, d, kept.y), fmaf(by.z, d, kept.z), fmaf(by.w, d, kept.w)};
        }
        return {lane_dot(0, q), lane_dot(1, q)};
    }
};

// The last inputs of one channel's convolution, oldest first.
struct window {
    float rows[WINDOW_ROWS];

    DEVICE void load(const delta_net_args &args, int slot, int head, int channel)
    {
#pragma unroll
        for (int i = 0; i < WINDOW_ROWS; i++)
            rows[i] = slot == NO_STATE ? 0 : window_row(args, slot, head, i)[channel];
    }

    DEVICE void save(const delta_net_args &args, int slot, int head, int channel) const
    {
#pragma unroll
        for (int i = 0; i < WINDOW_ROWS; i++)
            window_row(args, slot, head, i)[channel] = rows[i];
    }

    DEVICE float4 push(float input)
    {
        float4 inputs = {rows[0], rows[1], rows[2], input};
        *this = {rows[1], rows[2], input};
        return inputs;
    }
};

template <typename Part>
static DEVICE void save_to_slots(const Part &part, const delta_net_args &args, const int *saves, int head, int index)
{
#pragma unroll 1
    for (int i = 0; i < 2; i++)
        if (int slot = i ? saves[1] : saves[0]; slot != NO_STATE)
            part.save(args, slot, head, index);
}

__global__ void __launch_bounds__(32 * HEAD_WARPS)
    short_span_kernel(context ctx, const __grid_constant__ delta_net_args args)
{
    alignas(16) __shared__ float mixed[SHORT_SPAN_ROWS][HEAD_CHANNELS], scanned[SHORT_SPAN_ROWS][DELTA_SIZE];
    __shared__ row_gates gates[SHORT_SPAN_ROWS];
    release_next_kernel();
    if (blockIdx.y >= ctx.batch->span_count || ctx.batch->spans[blockIdx.y].row_count > SHORT_SPAN_ROWS)
        return leave_idle(ctx);
    const batch_span span = ctx.batch->spans[blockIdx.y];
    const int head = blockIdx.x, warp = threadIdx.x / 32, lane = lane_index();

    // The state is an earlier step's, so it is fetched while the projection still runs.
    state_part state;
    state.load(args, span.state_in, head, warp);
    const int channel = min(int(threadIdx.x), HEAD_CHANNELS - 1), column = qkv_column(args, head, channel);
    window inputs;
    inputs.load(args, span.state_in, head, channel);
    const float4 taps = at<float4>(args.conv + column * CONV_TAPS), weight = at<float4>(args.output_norm + 4 * lane);
    const float alpha_bias = args.alpha_bias[head], decay_rate = args.decay_rate[head];
    const batch_row lane_row = ctx.batch->rows[span.first_row + min(lane, span.row_count - 1)];

    await_inputs(ctx);
    const float *projected = args.projected + size_t(span.first_row) * args.stride;
    float4 gate = {};
    if (warp < span.row_count)
        gate = at<float4>(projected + warp * args.stride + args.gate_offset + head * DELTA_SIZE + 4 * lane);
    float fresh[SHORT_SPAN_ROWS];
    if (threadIdx.x < HEAD_CHANNELS) {
#pragma unroll
        for (int r = 0; r < SHORT_SPAN_ROWS; r++)
            fresh[r] = r < span.row_count ? projected[r * args.stride + column] : 0;
#pragma unroll
        for (int r = 0; r < SHORT_SPAN_ROWS && r < span.row_count; r++) {
            mixed[r][channel] = convolve(taps, inputs.push(fresh[r]));
            const int saves[2] = {__shfl_sync(ALL_LANES, lane_row.saves[0], r),
                                  __shfl_sync(ALL_LANES, lane_row.saves[1], r)};
            save_to_slots(inputs, args, saves, head, channel);
        }
    } else if (warp == HEAD_WARPS - 1 && lane < span.row_count) {
        const float *row = projected + lane * args.stride + head;
        gates[lane] = make_gates(row[args.beta_offset], row[args.alpha_offset], alpha_bias, decay_rate, lane_row);
    }
    __syncthreads();

    if (warp / 2 < span.row_count) {
        float4 &x = at<float4>(&mixed[warp / 2][warp % 2 * DELTA_SIZE + 4 * lane]);
        x = normalise(x, warp % 2 == 0);
    }
    __syncthreads();

#pragma unroll 1
    for (int r = 0; r < span.row_count; r++) {
        float2 value = at<float2>(&mixed[r][2 * DELTA_SIZE + state.column(warp)]);
        float2 output = state.sum_lanes(state.step(mixed[r], mixed[r] + DELTA_SIZE, value, gates[r]));
        if (lane % 8 == 0)
            at<float2>(&scanned[r][state.column(warp)]) = output;
        save_to_slots(state, args, gates[r].saves, head, warp);
    }
    __syncthreads();

    if (warp < span.row_count)
        finish_head(args, span.first_row + warp, head, at<float4>(&scanned[warp][4 * lane]), gate, weight);
}

// The row that this warp takes, or -1 when that is no row of a long span.
static DEVICE int long_span_row(const batch *batch)
{
    int row = blockIdx.y * WARP_ROWS_PER_BLOCK + threadIdx.x / 32;
    return row < batch->row_count && batch->spans[batch->rows[row].span].row_count > SHORT_SPAN_ROWS ? row : -1;
}

// A warp convolves 128 channels of a row. The last thread blocks of each row make its gates instead.
__global__ void __launch_bounds__(32 * WARP_ROWS_PER_BLOCK)
    prepare_kernel(context ctx, const __grid_constant__ delta_net_args args)
{
    release_next_kernel();
    const int row = long_span_row(ctx.batch), group = blockIdx.x, lane = lane_index();
    await_inputs(ctx);
    if (row < 0)
        return;
    const float *projected = args.projected + size_t(row) * args.stride;
    float *prepared = args.prepared + size_t(row) * prepared_stride(args);
    if (group == gridDim.x - 1) {
        for (int head = lane; head < args.value_heads; head += 32)
            at<row_gates>(prepared + channel_count(args) + 4 * head) =
                make_gates(projected[args.beta_offset + head], projected[args.alpha_offset + head],
                           args.alpha_bias[head], args.decay_rate[head], ctx.batch->rows[row]);
        return;
    }

    const batch_span span = ctx.batch->spans[ctx.batch->rows[row].span];
    const int column = group * DELTA_SIZE + 4 * lane, part = min(group / args.key_heads, 2);
    int head = group - part * args.key_heads; // a value head whose window holds these channels
    if (part < 2 && !args.heads_tiled)
        head *= args.value_heads / args.key_heads;
    float4 in[CONV_TAPS];
#pragma unroll
    for (int i = 0; i < CONV_TAPS; i++) {
        int kept = row - span.first_row + i;
        if (kept >= WINDOW_ROWS)
            in[i] = at<float4>(projected + (i - WINDOW_ROWS) * args.stride + column);
        else if (span.state_in != NO_STATE)
            in[i] = at<float4>(window_row(args, span.state_in, head, kept) + part * DELTA_SIZE + 4 * lane);
        else
            in[i] = {};
    }
    auto *taps = reinterpret_cast<const float4 *>(args.conv) + column;
    float4 x = {convolve(taps[0], {in[0].x, in[1].x, in[2].x, in[3].x}),
                convolve(taps[1], {in[0].y, in[1].y, in[2].y, in[3].y}),
                convolve(taps[2], {in[0].z, in[1].z, in[2].z, in[3].z}),
                convolve(taps[3], {in[0].w, in[1].w, in[2].w, in[3].w})};
    at<float4>(prepared + column) = part < 2 ? normalise(x, part == 0) : x;
}

struct scan_row {
    float query[DELTA_SIZE], key[DELTA_SIZE], values[SCAN_COLUMNS];
    row_gates gates;
};

// sum_lanes for four rows at once, in 7 exchanges rather than 24. Lane i of eight ends with the i-th value.
static DEVICE float sum_lanes_apart(float (&x)[8])
{
#pragma unroll
    for (int distance = 4; distance; distance /= 2) {
        bool upper = lane_index() & distance;
#pragma unroll
        for (int i = 0; i < distance; i++)
            x[i] =
                (upper ? x[i + distance] : x[i]) + __shfl_xor_sync(ALL_LANES, upper ? x[i] : x[i + distance], distance);
    }
    return x[0];
}

// The window as it is after row `last` of the span.
static DEVICE window window_after(window start, const delta_net_args &args, const batch_span &span, int column,
                                  int last)
{
    for (int r = max(0, last - WINDOW_ROWS + 1); r <= last; r++)
        start.push(args.projected[size_t(span.first_row + r) * args.stride + column]);
    return start;
}

// A thread block takes SCAN_COLUMNS value columns of a head through the whole span.
__global__ void __launch_bounds__(32 * SCAN_WARPS) scan_kernel(context ctx, const __grid_constant__ delta_net_args args)
{
    constexpr int PARTS = HEAD_WARPS / SCAN_WARPS, PIECES = sizeof(scan_row) / 16,
                  PART_CHANNELS = HEAD_CHANNELS / PARTS;
    __shared__ scan_row staged[2][SCAN_ROWS];
    release_next_kernel();
    if (blockIdx.y >= ctx.batch->span_count || ctx.batch->spans[blockIdx.y].row_count <= SHORT_SPAN_ROWS)
        return leave_idle(ctx);
    const batch_span span = ctx.batch->spans[blockIdx.y];
    const int head = blockIdx.x / PARTS, part = blockIdx.x % PARTS, lane = lane_index();
    const int own_warp = threadIdx.x / 32, warp = part * SCAN_WARPS + own_warp;
    state_part state;
    state.load(args, span.state_in, head, warp);
    const bool keeps_window = threadIdx.x < PART_CHANNELS;
    const int channel = part * PART_CHANNELS + threadIdx.x;
    window first_window = {};
    if (keeps_window)
        first_window.load(args, span.state_in, head, channel);

    // Thread i copies the i-th 16 bytes of each row.
    const int piece = 4 * threadIdx.x;
    const int source = threadIdx.x == PIECES - 1
                           ? channel_count(args) + 4 * head
                           : qkv_column(args, head, piece < 2 * DELTA_SIZE ? piece : piece + part * SCAN_COLUMNS);
    auto fetch = [&](int first) {
        const float *from = args.prepared + size_t(span.first_row + first) * prepared_stride(args) + source;
        if (threadIdx.x < PIECES)
            for (int r = 0; r < min(SCAN_ROWS, span.row_count - first); r++)
                copy_async(staged[first / SCAN_ROWS % 2][r].query + piece, from + r * prepared_stride(args));
        commit_copies();
    };
    auto step = [&](const scan_row &row) {
        return state.step(row.query, row.key, at<float2>(&row.values[state.column(own_warp)]), row.gates);
    };

    await_inputs(ctx);
    fetch(0);
    const int stride = args.value_heads * DELTA_SIZE;
    for (int first = 0; first < span.row_count; first += SCAN_ROWS) {
        await_copies<0>();
        __syncthreads();
        fetch(first + SCAN_ROWS);
        const scan_row *rows = staged[first / SCAN_ROWS % 2];
        const int count = min(SCAN_ROWS, span.row_count - first);
        float *output = args.scanned + size_t(span.first_row + first) * stride + head * DELTA_SIZE + state.column(warp);
        if (count == SCAN_ROWS && !__any_sync(ALL_LANES, rows[lane % SCAN_ROWS].gates.saves_state())) {
#pragma unroll 2
            for (int r = 0; r < SCAN_ROWS; r += 4) {
                float shares[8];
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    float2 share = step(rows[r + i]);
                    shares[2 * i] = share.x, shares[2 * i + 1] = share.y;
                }
                output[(r + lane % 8 / 2) * stride + lane % 2] = sum_lanes_apart(shares);
            }
            continue;
        }
        for (int r = 0; r < count; r++) {
            float2 sums = state.sum_lanes(step(rows[r]));
            if (lane % 8 == 0)
                at<float2>(output + r * stride) = sums;
            save_to_slots(state, args, rows[r].gates.saves, head, warp);
            if (keeps_window && rows[r].gates.saves_state())
                save_to_slots(window_after(first_window, args, span, qkv_column(args, head, channel), first + r), args,
                              rows[r].gates.saves, head, channel);
        }
    }
}

__global__ void __launch_bounds__(32 * WARP_ROWS_PER_BLOCK)
    finish_kernel(context ctx, const __grid_constant__ delta_net_args args)
{
    release_next_kernel();
    const int row = long_span_row(ctx.batch), head = blockIdx.x, column = head * DELTA_SIZE + 4 * lane_index();
    await_inputs(ctx);
    if (row >= 0)
        finish_head(args, row, head, at<float4>(args.scanned + size_t(row) * args.value_heads * DELTA_SIZE + column),
                    at<float4>(args.projected + size_t(row) * args.stride + args.gate_offset + column),
                    at<float4>(args.output_norm + 4 * lane_index()));
}

void launch_delta_net(const struct launch *launch, const delta_net_args *args)
{
    const batch_shape &shape = launch->shape;
    if (shape.short_spans)
        start_kernel<short_span_kernel>(launch, {"delta net"}, dim3(args->value_heads, shape.spans), 32 * HEAD_WARPS, 0,
                                        *args);
    if (!shape.long_spans)
        return;
    int row_blocks = DIVIDE_UP(shape.rows, WARP_ROWS_PER_BLOCK), threads = 32 * WARP_ROWS_PER_BLOCK;
    start_kernel<prepare_kernel>(launch, {"delta net: convolve"},
                                 dim3(2 * args->key_heads + args->value_heads + 1, row_blocks), threads, 0, *args);
    start_kernel<scan_kernel>(launch, {"delta net: scan"},
                              dim3(args->value_heads * HEAD_WARPS / SCAN_WARPS, shape.spans), 32 * SCAN_WARPS, 0,
                              *args);
    start_kernel<finish_kernel>(launch, {"delta net: norm"}, dim3(args->value_heads, row_blocks), threads, 0, *args);
}
