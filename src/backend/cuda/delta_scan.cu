// DeltaNet's long spans. Only the recurrence is serial, so the convolution before it and the norm after it are kernels
// of their own, and the recurrence is spread over value columns as well as heads.
#include "backend/cuda/recurrent.cuh"

constexpr int HEAD_CHANNELS = 3 * KEY_SIZE;
constexpr int SCAN_WARPS = 4, SCAN_COLUMNS = SCAN_WARPS * WARP_COLUMNS, HEAD_PARTS = KEY_SIZE / SCAN_COLUMNS;
constexpr int SCAN_ROWS = 16, FETCHING_WARPS = 4;
constexpr int BLOCK_ROWS = 8; // of the kernels that give a warp a row

static DEVICE int channel_count(const recurrent_args &args)
{
    return (2 * args.key_heads + args.heads) * KEY_SIZE;
}

static DEVICE float *prepared_row(const recurrent_args &args, int index)
{
    return args.prepared + size_t(index) * (channel_count(args) + 4 * args.heads);
}

// The recurrent row that this warp takes, or -1 when that is no row of a long span.
static DEVICE int long_span_row(const batch *batch)
{
    int index = blockIdx.y * BLOCK_ROWS + threadIdx.x / 32;
    return index < batch->recurrent_count && batch->spans[batch->recurrent_rows[index].span].row_count > SHORT_SPAN_ROWS
               ? index
               : -1;
}

// A warp convolves 128 channels of a row. The last thread blocks of each row make its gates instead.
__global__ void __launch_bounds__(32 * BLOCK_ROWS)
    prepare_kernel(context ctx, const __grid_constant__ recurrent_args args)
{
    release_next_kernel();
    const int index = long_span_row(ctx.batch), group = blockIdx.x, lane = lane_index();
    await_inputs(ctx);
    if (index < 0)
        return;
    const recurrent_row *row = &ctx.batch->recurrent_rows[index];
    if (group == gridDim.x - 1) {
        for (int head = lane; head < args.heads; head += 32)
            at<row_gates>(prepared_row(args, index) + channel_count(args) + 4 * head) =
                gate_maker(args, head)(args, *row);
        return;
    }

    const batch_span span = ctx.batch->spans[row->span];
    const int column = group * KEY_SIZE + 4 * lane, part = min(group / args.key_heads, 2);
    int head = group - part * args.key_heads; // one whose window holds these channels
    if (part < 2 && !args.heads_tiled)
        head *= args.heads / args.key_heads;
    float4 in[CONV_TAPS];
#pragma unroll
    for (int i = 0; i < CONV_TAPS; i++) {
        int kept = index - span.first_row + i;
        if (kept >= WINDOW_ROWS)
            in[i] = at<float4>(input_row(args, row[i - WINDOW_ROWS].source) + column);
        else if (span.state_in != NO_STATE)
            in[i] = at<float4>(window_row(args, span.state_in, head, kept) + part * KEY_SIZE + 4 * lane);
        else
            in[i] = {};
    }
    auto *taps = reinterpret_cast<const float4 *>(args.conv) + column;
    float4 x = {convolve(taps[0], 0, {in[0].x, in[1].x, in[2].x, in[3].x}),
                convolve(taps[1], 0, {in[0].y, in[1].y, in[2].y, in[3].y}),
                convolve(taps[2], 0, {in[0].z, in[1].z, in[2].z, in[3].z}),
                convolve(taps[3], 0, {in[0].w, in[1].w, in[2].w, in[3].w})};
    at<float4>(prepared_row(args, index) + column) = part < 2 ? normalise(x, part == 0) : x;
    if (row->record >= 0)
        at<float4>(log_row(args, row->record) + column) = in[WINDOW_ROWS];
}

struct scan_row {
    float query[KEY_SIZE], key[KEY_SIZE], values[SCAN_COLUMNS];
    row_gates gates;
};

struct scan_stage {
    scan_row rows[SCAN_ROWS];
    float2 shares[SCAN_ROWS][32 * SCAN_WARPS]; // each lane's share of its two outputs
};

// state_part's step and answer for a stage's rows. A warp often has its scheduler to itself, so it fills the time that
// one row's recall spends passing between lanes with the row before's output, and the row after's loads.
static DEVICE void scan_whole_stage(state_part<true> &state, scan_stage &stage, int column)
{
    struct {
        float4 key[4];
        float2 gates, value;
    } own, next;
    auto load = [&](int r) {
        state.load_keys(next.key, stage.rows[r].key);
        next.gates = at<float2>(&stage.rows[r].gates), next.value = at<float2>(&stage.rows[r].values[column]);
    };
    float4 last_query[4] = {};
    load(0);
#pragma unroll 4 // with all 16, the instruction cache could not keep up
    for (int r = 0; r < SCAN_ROWS; r++) {
        own = next;
        load(min(r + 1, SCAN_ROWS - 1));
        const float2 recalled = state.sum_lanes(state.lane_dots(own.key));
        stage.shares[max(r - 1, 0)][threadIdx.x] = state.lane_dots(last_query); // row 1 replaces what row 0 writes
        state.load_keys(last_query, stage.rows[r].query);
        state.decay(own.gates.x);
        state.learn(own.key, state.surprise(own.value, recalled, own.gates.x), own.gates.y);
    }
    stage.shares[SCAN_ROWS - 1][threadIdx.x] = state.lane_dots(last_query);
}

// Fetches each stage's rows a stage ahead, and adds up its outputs a stage behind, in the order of sum_lanes.
static DEVICE void serve_scan(const recurrent_args &args, const batch_span &span, scan_stage *stages, int head,
                              int part)
{
    constexpr int PIECES = sizeof(scan_row) / 16;
    static_assert(4 * 32 * FETCHING_WARPS == SCAN_ROWS * SCAN_COLUMNS);
    const int thread = threadIdx.x - 32 * SCAN_WARPS, piece = 4 * thread; // it copies that part of each row
    const int source = thread == PIECES - 1
                           ? channel_count(args) + 4 * head
                           : input_column(args, head, piece < 2 * KEY_SIZE ? piece : piece + part * SCAN_COLUMNS);
    const float *from = prepared_row(args, span.first_row) + source;
    const int from_stride = channel_count(args) + 4 * args.heads, stride = args.heads * KEY_SIZE;
    float *output = args.scanned + size_t(span.first_row) * stride + head * KEY_SIZE + part * SCAN_COLUMNS;
    for (int first = 0; first < span.row_count + 2 * SCAN_ROWS; first += SCAN_ROWS) {
        scan_stage &stage = stages[first / SCAN_ROWS % 2];
        for (int r = 0; thread < PIECES && r < min(SCAN_ROWS, span.row_count - first); r++, from += from_stride)
            copy_async(stage.rows[r].query + piece, from);
        commit_copies();
        const int done = first - 2 * SCAN_ROWS;
        if (const int row = done + thread / 8; done >= 0 && row < span.row_count) {
            // Threads start at different lanes, which spreads them over the banks. Sums commute, so no bit changes.
            auto share = [&](int lane) {
                return at<float4>(&stage.shares[0][thread / 2 * 32 + 4 * (lane ^ thread / 2 % 4) + thread % 2 * 2]);
            };
            at<float4>(output + size_t(row) * stride + thread % 8 * 4) =
                ((share(0) + share(4)) + (share(2) + share(6))) + ((share(1) + share(5)) + (share(3) + share(7)));
        }
        await_copies<0>();
        if (done + SCAN_ROWS < span.row_count)
            meet_other_warps();
    }
}

// The window as it is after `rows[last]`.
static DEVICE window window_after(window start, const recurrent_args &args, const recurrent_row *rows, int last,
                                  int column)
{
    for (int r = max(0, last - WINDOW_ROWS + 1); r <= last; r++)
        start.push(input_row(args, rows[r].source)[column]);
    return start;
}

// A thread block takes SCAN_COLUMNS value columns of a head through the whole span.
__global__ void __launch_bounds__(32 * (SCAN_WARPS + FETCHING_WARPS), 2)
    scan_kernel(context ctx, const __grid_constant__ recurrent_args args)
{
    constexpr int PART_CHANNELS = HEAD_CHANNELS / HEAD_PARTS;
    auto *stages = reinterpret_cast<scan_stage *>(aligned_shared_memory());
    release_next_kernel();
    if (blockIdx.y >= ctx.batch->span_count || ctx.batch->spans[blockIdx.y].row_count <= SHORT_SPAN_ROWS)
        return leave_idle(ctx);
    const batch_span span = ctx.batch->spans[blockIdx.y];
    const int head = blockIdx.x / HEAD_PARTS, part = blockIdx.x % HEAD_PARTS;
    const int own_warp = threadIdx.x / 32, warp = part * SCAN_WARPS + own_warp;
    if (own_warp >= SCAN_WARPS) {
        await_inputs(ctx);
        return serve_scan(args, span, stages, head, part);
    }
    state_part<true> state;
    state.load(args, span.state_in, head, warp);
    const bool keeps_window = threadIdx.x < PART_CHANNELS;
    const int channel = part * PART_CHANNELS + threadIdx.x, column = state.column(own_warp);
    window first_window = {};
    if (keeps_window)
        first_window.load(args, span.state_in, head, channel);

    await_inputs(ctx);
    meet_other_warps();
    for (int first = 0; first < span.row_count; first += SCAN_ROWS, meet_other_warps()) {
        scan_stage &stage = stages[first / SCAN_ROWS % 2];
        const int count = min(SCAN_ROWS, span.row_count - first);
        if (count == SCAN_ROWS && !__any_sync(ALL_LANES, stage.rows[lane_index() % SCAN_ROWS].gates.saves_state())) {
            scan_whole_stage(state, stage, column);
            continue;
        }
        for (int r = 0; r < count; r++) {
            const scan_row &row = stage.rows[r];
            state.step<true>(row.key, at<float2>(&row.values[column]), row.gates);
            stage.shares[r][threadIdx.x] = state.answer(row.query);
            save_to_slots(state, args, row.gates.saves, head, warp);
            if (keeps_window && row.gates.saves_state())
                save_to_slots(window_after(first_window, args, ctx.batch->recurrent_rows + span.first_row, first + r,
                                           input_column(args, head, channel)),
                              args, row.gates.saves, head, channel);
        }
    }
}

template <bool SIGMOID>
__global__ void __launch_bounds__(32 * BLOCK_ROWS)
    finish_kernel(context ctx, const __grid_constant__ recurrent_args args)
{
    release_next_kernel();
    const int index = long_span_row(ctx.batch), row = index < 0 ? -1 : ctx.batch->recurrent_rows[index].source;
    const int head = blockIdx.x, column = head * KEY_SIZE + 4 * lane_index();
    await_inputs(ctx);
    if (row >= 0)
        finish_head<SIGMOID>(args, row, head, at<float4>(args.scanned + size_t(index) * args.heads * KEY_SIZE + column),
                             load_output_gate(args, row, column), at<float4>(args.output_norm + 4 * lane_index()));
}

void start_delta_scan(const struct launch *launch, const recurrent_args &args)
{
    int row_blocks = DIVIDE_UP(launch->shape.recurrent_rows, BLOCK_ROWS), scans = args.heads * HEAD_PARTS;
    start_kernel<prepare_kernel>(launch, {"delta net: convolve"}, dim3(2 * args.key_heads + args.heads + 1, row_blocks),
                                 32 * BLOCK_ROWS, 0, args);
    int shared = spreading_shared_bytes(launch, scans * launch->shape.long_spans, 2 * sizeof(scan_stage));
    start_kernel<scan_kernel>(launch, {"delta net: scan"}, dim3(scans, launch->shape.spans),
                              32 * (SCAN_WARPS + FETCHING_WARPS), shared, args);
    const dim3 grid(args.heads, row_blocks);
    if (args.sigmoid_gate)
        start_kernel<finish_kernel<true>>(launch, {"delta net: norm"}, grid, 32 * BLOCK_ROWS, 0, args);
    else
        start_kernel<finish_kernel<false>>(launch, {"delta net: norm"}, grid, 32 * BLOCK_ROWS, 0, args);
}
