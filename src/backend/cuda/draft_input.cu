// The start of a model's own drafter: norms a token's embedding and the hidden row before it, side by side.
#include "backend/cuda/common.cuh"

constexpr int THREADS = 512, THREAD_COLUMNS = MAX_HIDDEN / THREADS;

struct hidden_row {
    float values[THREAD_COLUMNS];

    // From NULL, zeros.
    DEVICE hidden_row(const float *from, int hidden)
    {
#pragma unroll
        for (int i = 0; i < THREAD_COLUMNS; i++)
            values[i] = from && i * THREADS + threadIdx.x < hidden ? from[i * THREADS + threadIdx.x] : 0;
    }

    DEVICE void store(float *to, int hidden) const
    {
#pragma unroll
        for (int i = 0; i < THREAD_COLUMNS; i++)
            if (i * THREADS + threadIdx.x < hidden)
                to[i * THREADS + threadIdx.x] = values[i];
    }

    DEVICE void store_normed(const draft_input_args &args, const hidden_row &weight, int row, int first_column) const
    {
        float squares = 0;
#pragma unroll
        for (float value : values)
            squares = fmaf(value, value, squares);
        __syncthreads();
        float factor = rms_factor(block_sum(squares), args.hidden, args.epsilon);
#pragma unroll
        for (int i = 0; i < THREAD_COLUMNS; i++)
            if (int column = i * THREADS + threadIdx.x; column < args.hidden)
                store_activations(args.output, row, first_column + column,
                                  uint16_t(to_halves(values[i] * factor * weight.values[i], 0)));
    }
};

static DEVICE const float *hidden_after(const draft_input_args &args, int source)
{
    return source < 0 ? args.memory.log + ~source * args.memory.log_floats : args.normed + size_t(source) * args.width;
}

static DEVICE const float *hidden_before(const draft_input_args &args, const batch_span &span,
                                         const recurrent_row *rows, int index)
{
    bool starts_span = index == span.first_row || rows[index - 1].source < 0;
    if (starts_span && span.hidden)
        return span.hidden;
    if (index > span.first_row)
        return hidden_after(args, rows[index - 1].source);
    return span.state_in == NO_STATE ? nullptr : args.memory.states + span.state_in * args.memory.state_floats;
}

// A thread block a recurrent row.
__global__ void __launch_bounds__(THREADS)
    draft_input_kernel(context ctx, const __grid_constant__ draft_input_args args)
{
    release_next_kernel();
    const int index = blockIdx.x;
    if (index >= ctx.batch->recurrent_count)
        return leave_idle(ctx);
    const recurrent_row *rows = ctx.batch->recurrent_rows, row = rows[index];
    const batch_span span = ctx.batch->spans[row.span];
    const hidden_row token_norm(args.token_norm, args.hidden), hidden_norm(args.hidden_norm, args.hidden);

    await_inputs(ctx);
    if (row.source >= 0) {
        float *embedded = args.embedded + size_t(row.source) * args.width;
        const hidden_row token(embedded, args.hidden), before(hidden_before(args, span, rows, index), args.hidden);
        token.store_normed(args, token_norm, row.source, 0);
        before.store_normed(args, hidden_norm, row.source, args.hidden);
        hidden_row(nullptr, 0).store(embedded, args.hidden);
    }
    auto keep = [&](int source, float *to) {
        hidden_row(hidden_after(args, source), args.hidden).store(to, args.hidden);
    };
    if (row.record >= 0)
        keep(row.source, args.memory.log + row.record * args.memory.log_floats);
    if (row.saves[0] != NO_STATE)
        keep(row.source, args.memory.states + row.saves[0] * args.memory.state_floats);
    // `state_out` may be `state_in`, so it is written by the only thread block that reads that.
    if (const recurrent_row last = rows[span.last_committed]; index == span.first_row && last.saves[1] != NO_STATE)
        keep(last.source, args.memory.states + last.saves[1] * args.memory.state_floats);
}

void launch_draft_input(const struct launch *launch, const draft_input_args *args)
{
    start_kernel<draft_input_kernel>(launch, {"draft input"}, launch->shape.recurrent_rows, THREADS, 0, *args);
}
