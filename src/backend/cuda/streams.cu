// Reading and writing a residual of several streams. A thread has four columns of a row, in every stream.
#include "backend/cuda/common.cuh"

extern "C" {
#include "backend/cuda/sparse_kernels.h"
}

constexpr int THREADS = 256;

static dim3 grid_for(int rows, int columns)
{
    return dim3(rows, DIVIDE_UP(columns, 4 * THREADS));
}

static DEVICE int own_column()
{
    return 4 * (blockIdx.y * THREADS + threadIdx.x);
}

__global__ void mix_streams_kernel(context ctx, const __grid_constant__ mix_streams_args args)
{
    release_next_kernel();
    await_inputs(ctx);
    const int row = blockIdx.x, column = own_column();
    if (row >= ctx.batch->row_count || column >= args.stride)
        return;
    float4 sum = {};
    for (int first = column; column < args.hidden && first < args.count * args.hidden; first += args.hidden)
        sum = sum + sigmoid(at<float4>(args.gates + size_t(row) * args.gates_stride + first)) *
                        at<float4>(args.streams + size_t(row) * args.streams_stride + first);
    if (args.floats)
        at<float4>(args.floats + size_t(row) * args.stride + column) = sum;
    if (args.halves.values && column < args.hidden)
        store_activations(args.halves, row, column, to_halves(sum));
}

void launch_mix_streams(const struct launch *launch, const mix_streams_args *args)
{
    start_kernel<mix_streams_kernel>(launch, {"streams: mix"}, grid_for(launch->shape.rows, args->stride), THREADS, 0,
                                     *args);
}

__global__ void add_to_streams_kernel(context ctx, const __grid_constant__ add_to_streams_args args)
{
    release_next_kernel();
    await_inputs(ctx);
    const int row = blockIdx.x, column = own_column();
    if (row >= ctx.batch->row_count || column >= args.hidden)
        return;
    const float4 update = sum_segments(args.update, size_t(row) * args.update_stride + column);
    for (int i = 0; i < args.count; i++) {
        float4 &x = at<float4>(args.streams + size_t(row) * args.streams_stride + i * args.hidden + column);
        const float gate =
            args.gates.count ? 2 * sigmoid(sum_column(args.gates, size_t(row) * args.gates_stride + i)) : 1;
        x = (args.starts ? float4{} : x) + update * gate;
    }
}

void launch_add_to_streams(const struct launch *launch, const add_to_streams_args *args)
{
    start_kernel<add_to_streams_kernel>(launch, {"streams: add"}, grid_for(launch->shape.rows, args->hidden), THREADS,
                                        0, *args);
}

__global__ void pick_rows_kernel(context ctx, const float *rows, float *picked, int stride)
{
    release_next_kernel();
    await_inputs(ctx);
    const int output = blockIdx.x, column = own_column();
    if (output < ctx.batch->output_count && column < stride && ctx.batch->outputs[output].wants_hidden)
        at<float4>(picked + size_t(output) * stride + column) =
            at<float4>(rows + size_t(ctx.batch->outputs[output].row) * stride + column);
}

void launch_pick_rows(const struct launch *launch, const float *rows, float *picked, int stride)
{
    start_kernel<pick_rows_kernel>(launch, {"streams: pick"}, grid_for(launch->shape.outputs, stride), THREADS, 0, rows,
                                   picked, stride);
}

// A thread block takes one stream of a row. The last also clears the row's padding.
__global__ void ngram_gate_kernel(context ctx, const __grid_constant__ ngram_gate_args args)
{
    release_next_kernel();
    await_inputs(ctx);
    const int row = blockIdx.x, first = blockIdx.y * args.size;
    if (row >= ctx.batch->row_count)
        return;
    const float *keys = args.keys + size_t(row) * args.stride,
                *queries = args.queries + size_t(row) * args.queries_stride;
    float sums[3] = {};
    for (int i = first + threadIdx.x; i < first + args.size; i += blockDim.x) {
        sums[0] = fmaf(keys[i], keys[i], sums[0]), sums[1] = fmaf(queries[i], queries[i], sums[1]);
        sums[2] = fmaf(keys[i] * args.key_norm[i], queries[i] * args.query_norm[i], sums[2]);
    }
    for (float &sum : sums) {
        __syncthreads();
        sum = block_sum(sum);
    }
    const float score = sums[2] * rms_factor(sums[0], args.size, args.epsilon) *
                        rms_factor(sums[1], args.size, args.epsilon) * rsqrtf(float(args.size));
    const float share = sigmoid(score == 0 ? 0 : copysignf(sqrtf(fmaxf(fabsf(score), 1e-6f)), score));
    const int count = first + args.size == args.width ? args.queries_stride - first : args.size;
    for (int i = threadIdx.x; i < count; i += blockDim.x)
        args.output[size_t(row) * args.queries_stride + first + i] =
            i < args.size ? args.value[size_t(row) * args.stride + i] * share : 0;
}

void launch_ngram_gate(const struct launch *launch, const ngram_gate_args *args)
{
    start_kernel<ngram_gate_kernel>(launch, {"n-grams: gate"}, dim3(launch->shape.rows, args->width / args->size),
                                    THREADS, 0, *args);
}
