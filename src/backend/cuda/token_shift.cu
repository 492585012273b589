// Norms a row, and the previous row of another value, side by side.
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

    DEVICE void store_normed(const token_shift_args &args, const hidden_row &weight, int row, int first_column) const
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

static DEVICE const float *hidden_after(const token_shift_args &args, int source)
{
    return source < 0 ? args.memory.log + ~source * args.memory.log_floats
                      : args.shifted + size_t(source) * args.shifted_stride + args.first;
}

static DEVICE const float *hidden_before(const token_shift_args &args, const batch_span &span,
                                         const recurrent_row *rows, int index)
{
    const int before = row_before(rows, span, index);
    if (span.hidden && (before < span.first_row || rows[before].source < 0))
        return span.hidden + args.first;
    if (before >= span.first_row)
        return hidden_after(args, rows[before].source);
    return span.state_in == NO_STATE ? nullptr : args.memory.states + span.state_in * args.memory.state_floats;
}

// A thread block a recurrent row.
__global__ void __launch_bounds__(THREADS)
    token_shift_kernel(context ctx, const __grid_constant__ token_shift_args args)
{
    release_next_kernel();
    const int index = blockIdx.x;
    if (index >= ctx.batch->recurrent_count)
        return leave_idle(ctx);
    const recurrent_row *rows = ctx.batch->recurrent_rows, row = rows[index];
    const batch_span span = ctx.batch->spans[row.span];
    const hidden_row norm(args.norm, args.hidden), previous_norm(args.previous_norm, args.hidden);

    await_inputs(ctx);
    if (row.source >= 0) {
        const hidden_row own(args.input + size_t(row.source) * args.width, args.hidden);
        const hidden_row before(hidden_before(args, span, rows, index), args.hidden);
        own.store_normed(args, norm, row.source, 0);
        before.store_normed(args, previous_norm, row.source, args.hidden);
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

void launch_token_shift(const struct launch *launch, const token_shift_args *args)
{
    start_kernel<token_shift_kernel>(launch, {"token shift"}, launch->shape.recurrent_rows, THREADS, 0, *args);
}
