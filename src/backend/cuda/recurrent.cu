// Recurrent layers with a thread block a head: DeltaNet's short spans in one kernel, and all of Mamba-2's spans.
#include "backend/cuda/recurrent.cuh"

constexpr int WARPS = MAX_VALUE_SIZE / WARP_COLUMNS, ROWS = SHORT_SPAN_ROWS;
static_assert(MAX_TREE_ROWS <= ROWS, "delta_scan.cu takes no leaves");

using head_state = state_part<false>;

struct staged_rows {
    alignas(16) float mixed[ROWS][2 * KEY_SIZE + MAX_VALUE_SIZE];
    alignas(16) float scanned[ROWS][KEY_SIZE];
    row_gates gates[ROWS];
    recurrent_row rows[ROWS];
    const float *inputs[ROWS];

    DEVICE void list_rows(const recurrent_args &args, const recurrent_row *from, int count)
    {
        if (threadIdx.x >= count)
            return;
        const recurrent_row row = rows[threadIdx.x] = from[threadIdx.x];
        inputs[threadIdx.x] = input_row(args, row.source);
    }

    DEVICE void normalise_keys(int count)
    {
#pragma unroll 1
        for (int i = threadIdx.x / 32; i < 2 * count; i += blockDim.x / 32) {
            float4 &x = at<float4>(&mixed[i / 2][i % 2 * KEY_SIZE + 4 * lane_index()]);
            x = normalise(x, i % 2 == 0);
        }
    }

    // `skip` is Mamba-2's.
    template <bool MAMBA>
    DEVICE void take_row(head_state &state, int r, const row_gates &own, int part, float skip)
    {
        const float2 value = at<float2>(mixed[r] + 2 * KEY_SIZE + state.column(part));
        const bool replayed = rows[r].source < 0;
        state.step<!MAMBA>(mixed[r] + KEY_SIZE, value, own);
        if (replayed)
            return;
        float2 sums = state.sum_lanes(state.answer(mixed[r]));
        if (MAMBA)
            sums = {fmaf(skip, value.x, sums.x), fmaf(skip, value.y, sums.y)};
        if (state.key_index() == 0)
            at<float2>(&scanned[r][state.column(part)]) = sums;
    }

    // Takes one warp's part of a state through the rows.
    template <bool MAMBA, bool LEAVES = false>
    DEVICE void scan(const recurrent_args &args, head_state &state, int count, int head, int part, float skip)
    {
#pragma unroll 1
        for (int r = 0; r < count; r++) {
            const row_gates own = gates[r];
            if (LEAVES && rows[r].leaf) {
                head_state copy = state;
                take_row<MAMBA>(copy, r, own, part, skip);
                continue;
            }
            take_row<MAMBA>(state, r, own, part, skip);
            if (own.saves_state())
                save_to_slots(state, args, gates[r].saves, head, part);
        }
    }
};

// A thread's channel of the convolution.
struct channel_mixer {
    int head, channel, column;
    float4 taps;
    float bias;
    window inputs;

    DEVICE channel_mixer(const recurrent_args &args, int slot, int head)
        : head(head), channel(min(int(threadIdx.x), head_channels(args) - 1)),
          column(input_column(args, head, channel)), taps(at<float4>(args.conv + column * CONV_TAPS)),
          bias(args.conv_bias ? args.conv_bias[column] : 0)
    {
        inputs.load(args, slot, head, channel);
    }

    template <bool LEAVES = false>
    DEVICE void mix(const recurrent_args &args, staged_rows &staged, int count)
    {
#pragma unroll 1
        for (int first = 0; first < count; first += 4) {
            float loaded[4]; // all in flight at once
#pragma unroll
            for (int i = 0; i < 4; i++)
                loaded[i] = staged.inputs[min(first + i, count - 1)][column];
#pragma unroll
            for (int i = 0; i < 4; i++)
                staged.mixed[first + i][channel] = loaded[i];
        }
#pragma unroll 1
        for (int r = 0; r < count; r++) {
            const float input = staged.mixed[r][channel];
            const recurrent_row row = staged.rows[r];
            staged.mixed[r][channel] =
                convolve(taps, bias, LEAVES && row.leaf ? window(inputs).push(input) : inputs.push(input));
            if (saves_any(row.saves))
                save_to_slots(inputs, args, staged.rows[r].saves, head, channel);
            if (row.record >= 0) // heads that share a key write the same value
                log_row(args, row.record)[column] = input;
        }
    }
};

template <bool MAMBA, bool SIGMOID, bool LEAVES>
__global__ void __launch_bounds__(32 * WARPS, 1) head_kernel(context ctx, const __grid_constant__ recurrent_args args)
{
    __shared__ staged_rows staged;
    release_next_kernel();
    if (blockIdx.y >= ctx.batch->span_count || (!MAMBA && ctx.batch->spans[blockIdx.y].row_count > ROWS))
        return leave_idle(ctx);
    const batch_span span = ctx.batch->spans[blockIdx.y];
    const int head = blockIdx.x, warp = threadIdx.x / 32, lane = lane_index();
    const bool scans = warp * WARP_COLUMNS < args.value_size;

    // The state is an earlier step's, so it is fetched while the projection still runs.
    head_state state;
    state.load(args, scans ? span.state_in : NO_STATE, head, warp);
    channel_mixer mixer(args, span.state_in, head);
    const gate_maker make_gates(args, head);
    const float4 weight = MAMBA ? float4{args.skip[head]} : at<float4>(args.output_norm + 4 * lane);

    for (int first = 0; first < (MAMBA ? span.row_count : 1); first += ROWS) {
        const int count = min(ROWS, span.row_count - first);
        staged.list_rows(args, ctx.batch->recurrent_rows + span.first_row + first, count);
        __syncthreads();
        if (first == 0)
            await_inputs(ctx);
        const int own_row = warp < count ? staged.rows[warp].source : -1;
        const float4 gate =
            !MAMBA && own_row >= 0 ? load_output_gate(args, own_row, head * KEY_SIZE + 4 * lane) : float4{};
        if (threadIdx.x < head_channels(args))
            mixer.mix<LEAVES>(args, staged, count);
        else if (warp == WARPS - 1 && lane < count)
            staged.gates[lane] = make_gates(args, staged.rows[lane]);
        __syncthreads();

        if constexpr (!MAMBA) {
            staged.normalise_keys(count);
            __syncthreads();
        }
        if (scans)
            staged.scan<MAMBA, LEAVES>(args, state, count, head, warp, weight.x);
        __syncthreads();

        if (own_row < 0 || 4 * lane >= args.value_size)
            continue;
        float4 x = at<float4>(&staged.scanned[warp][4 * lane]);
        if (MAMBA)
            at<float4>(args.scanned + (size_t(own_row) * args.heads + head) * args.value_size + 4 * lane) = x;
        else
            finish_head<SIGMOID>(args, own_row, head, x, gate, weight);
    }
}

template <bool MAMBA, bool SIGMOID = false>
static void start_heads(const struct launch *launch, const recurrent_args &args)
{
    const char *name = MAMBA ? "mamba" : "delta net";
    const dim3 grid(args.heads, launch->shape.spans);
    if (launch->shape.leaves)
        start_kernel<head_kernel<MAMBA, SIGMOID, true>>(launch, {name}, grid, 32 * WARPS, 0, args);
    else
        start_kernel<head_kernel<MAMBA, SIGMOID, false>>(launch, {name}, grid, 32 * WARPS, 0, args);
}

constexpr int CROWDED_WARPS = 3 * KEY_SIZE / 32, STATE_BYTES = KEY_SIZE * KEY_SIZE * sizeof(float);

// DeltaNet with more heads than multiprocessors, where memory sets the pace. A thread block takes head after head.
// The next one's state arrives in shared memory while the warps take this one's parts through their registers.
__global__ void __launch_bounds__(32 * CROWDED_WARPS, 2)
    crowded_heads_kernel(context ctx, const __grid_constant__ recurrent_args args)
{
    __shared__ staged_rows staged;
    auto *waiting = reinterpret_cast<float4 *>(dynamic_shared_memory());
    release_next_kernel();
    const int warp = threadIdx.x / 32, lane = lane_index(), tasks = ctx.batch->span_count * args.heads;
    const batch_span *spans = ctx.batch->spans;
    const recurrent_row *rows = ctx.batch->recurrent_rows;
    // A long span counts as one with no rows and no state.
    auto span_of = [&](int task) {
        const batch_span span = spans[min(task, tasks - 1) / args.heads];
        return task < tasks && span.row_count <= ROWS ? span : batch_span{0, 0, 0, NO_STATE};
    };
    auto fetch = [&](int task, int slot, int part) {
        head_state::fetch(waiting + part * head_state::QUADS, args, slot, task % args.heads, part);
        commit_copies();
    };
    batch_span next = span_of(blockIdx.x);
    for (int part = warp; part < WARPS; part += CROWDED_WARPS)
        fetch(blockIdx.x, next.state_in, part);
    if (blockIdx.x >= tasks)
        await_inputs(ctx);

#pragma unroll 1
    for (int task = blockIdx.x; task < tasks; task += gridDim.x) {
        const int head = task % args.heads, count = next.row_count;
        staged.list_rows(args, rows + next.first_row, count);
        channel_mixer mixer(args, next.state_in, head);
        const gate_maker make_gates(args, head);
        next = span_of(task + gridDim.x);
        __syncthreads();
        if (task == blockIdx.x)
            await_inputs(ctx);
        const int own_row = warp < count ? staged.rows[warp].source : -1;
        if (own_row >= 0) // in time for finish_head
            prefetch_line(args.gates + size_t(own_row) * args.stride + head * KEY_SIZE + 4 * lane);
        const bool makes_gates = warp == CROWDED_WARPS - 1 && lane < count;
        if (makes_gates) {
            prefetch_line(staged.inputs[lane] + args.alpha_offset + head);
            prefetch_line(staged.inputs[lane] + args.beta_offset + head);
        }
        mixer.mix(args, staged, count);
        __syncthreads();
        if (makes_gates)
            staged.gates[lane] = make_gates(args, staged.rows[lane]);
        staged.normalise_keys(count);
        await_copies<0>();
        __syncthreads();
#pragma unroll 1
        for (int part = warp; part < WARPS; part += CROWDED_WARPS) {
            head_state state;
            state.take(waiting + part * head_state::QUADS);
            fetch(task + gridDim.x, next.state_in, part);
            staged.scan<false>(args, state, count, head, part, 0);
        }
        __syncthreads();
        for (int r = warp; r < count; r += CROWDED_WARPS)
            if (const int row = staged.rows[r].source; row >= 0)
                finish_head<false>(args, row, head, at<float4>(&staged.scanned[r][4 * lane]),
                                   load_output_gate(args, row, head * KEY_SIZE + 4 * lane),
                                   at<float4>(args.output_norm + 4 * lane));
        __syncthreads();
    }
    await_copies<0>();
}

static void start_crowded_heads(const struct launch *launch, const recurrent_args &args)
{
    const int resident = launch->shared_limit > 2 * (STATE_BYTES + int(sizeof(staged_rows))) ? 2 : 1;
    const int tasks = args.heads * launch->shape.spans, rounds = DIVIDE_UP(tasks, resident * launch->multiprocessors);
    start_kernel<crowded_heads_kernel>(launch, {"delta net"}, DIVIDE_UP(tasks, rounds), 32 * CROWDED_WARPS, STATE_BYTES,
                                       args);
}

// Mamba-2 gates first, and then norms all the heads of a group together. A thread has four columns.
__global__ void __launch_bounds__(MAX_GROUP_COLUMNS / 4)
    mamba_norm_kernel(context ctx, const __grid_constant__ recurrent_args args)
{
    release_next_kernel();
    const int row = blockIdx.y, width = args.heads * args.value_size, group_width = width / args.key_heads;
    if (row >= ctx.batch->row_count)
        return leave_idle(ctx);
    const bool used = 4 * threadIdx.x < group_width;
    const int column = blockIdx.x * group_width + 4 * threadIdx.x;
    const float4 weight = used ? at<float4>(args.output_norm + column) : float4{};
    await_inputs(ctx);
    float4 x = {};
    if (used)
        x = at<float4>(args.scanned + size_t(row) * width + column) * silu(load_output_gate(args, row, column));
    float factor = rms_factor(block_sum(add_dot(0, x, x)), group_width, args.epsilon);
    if (used)
        store_activations(args.output, row, column, to_halves(x * factor * weight));
}

void launch_recurrent(const struct launch *launch, const recurrent_args *args)
{
    const batch_shape &shape = launch->shape;
    if (args->mamba) {
        start_heads<true>(launch, *args);
        start_kernel<mamba_norm_kernel>(launch, {"mamba: norm"}, dim3(args->key_heads, shape.rows),
                                        ROUND_UP(args->heads / args->key_heads * args->value_size / 4, 32), 0, *args);
        return;
    }
    if (shape.short_spans && args->sigmoid_gate)
        start_heads<false, true>(launch, *args);
    else if (shape.short_spans && !shape.leaves && args->heads * shape.spans > launch->multiprocessors)
        start_crowded_heads(launch, *args);
    else if (shape.short_spans)
        start_heads<false>(launch, *args);
    if (shape.long_spans)
        start_delta_scan(launch, *args);
}
