// The short convolutions. A state is its last inputs, the oldest first, and a log row is one input.
#include "backend/cuda/common.cuh"

constexpr int THREADS = 256;

static DEVICE int rows_kept(const short_conv_args &args)
{
    return (args.taps - 1) * args.dilation;
}

// The input at one of the recurrent rows. `slot` holds those before `first`.
static DEVICE float input_at(const short_conv_args &args, const recurrent_row *rows, int slot, int first, int index,
                             int column)
{
    if (index < first) {
        const int place = (index - first + rows_kept(args)) * args.width + column;
        return slot == NO_STATE ? 0 : args.memory.states[slot * args.memory.state_floats + place];
    }
    const int source = rows[index].source;
    if (source < 0)
        return args.memory.log[~source * args.memory.log_floats + column];
    const float *projected = args.projected + size_t(source) * args.stride + column;
    return args.ungated ? projected[0] : projected[0] * projected[2 * args.width];
}

// A thread has one column of a recurrent row.
__global__ void short_conv_kernel(context ctx, const __grid_constant__ short_conv_args args)
{
    release_next_kernel();
    await_inputs(ctx);
    const int index = blockIdx.x, column = blockIdx.y * THREADS + threadIdx.x;
    const recurrent_row *rows = ctx.batch->recurrent_rows;
    if (index >= ctx.batch->recurrent_count || rows[index].source < 0)
        return;
    if (column >= args.width) {
        if (args.ungated && column < args.stride)
            args.ungated[size_t(rows[index].source) * args.stride + column] = 0;
        return;
    }
    const recurrent_row row = rows[index];
    const batch_span span = ctx.batch->spans[row.span];
    float sum = 0, input = 0;
    for (int tap = 0; tap < args.taps; tap++) {
        const int back = rows_kept(args) - tap * args.dilation;
        int seen = ctx.batch->leaf_count ? index : index - back;
        for (int i = 0; ctx.batch->leaf_count && i < back; i++)
            seen = row_before(rows, span, seen);
        input = input_at(args, rows, span.state_in, span.first_row, seen, column);
        sum = fmaf(args.weights[tap * args.width + column], input, sum);
    }
    if (row.record >= 0)
        args.memory.log[row.record * args.memory.log_floats + column] = input;
    if (args.ungated) {
        args.ungated[size_t(row.source) * args.stride + column] = silu(sum);
        return;
    }
    const float gate = args.projected[size_t(row.source) * args.stride + args.width + column];
    store_activations(args.output, row.source, column, uint16_t(to_halves(gate * sum * FFN_SHRINK, 0)));
}

// A thread has one column of a span. Any slot that it writes may be `state_in`, so each is made from the one before.
__global__ void save_inputs_kernel(context ctx, const __grid_constant__ short_conv_args args)
{
    release_next_kernel();
    await_inputs(ctx);
    const int column = blockIdx.y * THREADS + threadIdx.x;
    if (blockIdx.x >= ctx.batch->span_count)
        return;
    const batch_span span = ctx.batch->spans[blockIdx.x];
    const recurrent_row *rows = ctx.batch->recurrent_rows;
    const int span_end = span.first_row + span.row_count;
    for (int from = span.state_in, first = span.first_row, start = first; start < span_end; start += 32) {
        const int own = start + lane_index(); // few rows save anything, so a warp looks at 32 at once
        const bool saves = own < span_end && (rows[own].saves[0] != NO_STATE || rows[own].saves[1] != NO_STATE);
        for (unsigned savers = __ballot_sync(ALL_LANES, saves); savers && column < args.width; savers &= savers - 1) {
            const int end = start + __ffs(savers);
            for (int slot : rows[end - 1].saves) {
                if (slot == NO_STATE)
                    continue;
                for (int i = 0; i < rows_kept(args); i++)
                    args.memory.states[slot * args.memory.state_floats + i * args.width + column] =
                        input_at(args, rows, from, first, end - rows_kept(args) + i, column);
                from = slot, first = end;
            }
        }
    }
}

void launch_short_conv(const struct launch *launch, const short_conv_args *args)
{
    const int runs = DIVIDE_UP(args->width, THREADS);
    start_kernel<short_conv_kernel>(launch, {"short convolution"}, dim3(launch->shape.recurrent_rows, runs), THREADS, 0,
                                    *args);
    start_kernel<save_inputs_kernel>(launch, {"short convolution: save"}, dim3(launch->shape.spans, runs), THREADS, 0,
                                     *args);
}
