// Small kernels that no other has fused: scaling, adding, norms of groups, the rarer activations, and capping logits.
#include "backend/cuda/common.cuh"

constexpr int THREADS = 256, MAX_GROUP_THREADS = 640;

// Each grid is rows by runs of columns.
static dim3 grid_for(int rows, int columns)
{
    return dim3(rows, DIVIDE_UP(columns, THREADS));
}

static DEVICE int own_column()
{
    return blockIdx.y * THREADS + threadIdx.x;
}

__global__ void scale_kernel(context ctx, const __grid_constant__ scale_args args)
{
    release_next_kernel();
    await_inputs(ctx);
    const int row = blockIdx.x, column = own_column();
    if (row >= ctx.batch->row_count || column >= args.width)
        return;
    const float other = args.factors ? args.factors[size_t(row) * args.factors_stride + column] : 1;
    for (int i = 0; i < args.count; i++)
        args.segments[i * args.segment_stride + size_t(row) * args.stride + column] *= args.factor * other;
    if (args.halves.values) {
        uint16_t &half = args.halves.values[activation_index(args.halves.capacity, row, column)];
        half = uint16_t(to_halves(__half22float2(as_half2(half)).x * args.factor * other, 0));
    }
}

void launch_scale(const struct launch *launch, const scale_args *args)
{
    start_kernel<scale_kernel>(launch, {"scale"}, grid_for(launch->shape.rows, args->width), THREADS, 0, *args);
}

__global__ void add_kernel(context ctx, float *sums, const __grid_constant__ residual_update update, int stride)
{
    release_next_kernel();
    await_inputs(ctx);
    const int row = blockIdx.x, column = 4 * own_column();
    if (const size_t place = size_t(row) * stride + column; row < ctx.batch->row_count && column < stride)
        at<float4>(sums + place) = at<float4>(sums + place) + sum_segments(update, place);
}

void launch_add(const struct launch *launch, float *sums, const residual_update *update, int stride)
{
    start_kernel<add_kernel>(launch, {"add"}, grid_for(launch->shape.rows, stride / 4), THREADS, 0, sums, *update,
                             stride);
}

__global__ void copy_columns_kernel(context ctx, float *to, int to_stride, const __grid_constant__ residual_update from,
                                    int from_stride, int width, int zeros)
{
    release_next_kernel();
    await_inputs(ctx);
    const int row = blockIdx.x, column = 4 * own_column();
    if (row < ctx.batch->row_count && column < width + zeros)
        at<float4>(to + size_t(row) * to_stride + column) =
            column < width ? sum_segments(from, size_t(row) * from_stride + column) : float4{};
}

void launch_copy_columns(const struct launch *launch, float *to, int to_stride, const residual_update *from,
                         int from_stride, int width, int zeros)
{
    start_kernel<copy_columns_kernel>(launch, {"copy"}, grid_for(launch->shape.rows, (width + zeros) / 4), THREADS, 0,
                                      to, to_stride, *from, from_stride, width, zeros);
}

// A thread block takes one group. The last also clears the row's padding, which a later norm would read.
__global__ void __launch_bounds__(MAX_GROUP_THREADS)
    group_norm_kernel(context ctx, const __grid_constant__ group_norm_args args)
{
    release_next_kernel();
    const int row = blockIdx.x, first = blockIdx.y * args.group + 4 * threadIdx.x, end = (blockIdx.y + 1) * args.group;
    const float4 first_weight = first < end ? at<float4>(args.weight + first) : float4{};
    await_inputs(ctx);
    if (row >= ctx.batch->row_count)
        return;
    const size_t start = size_t(row) * args.stride;
    auto input = [&](int column) { return column < end ? sum_segments(args.from, start + column) : float4{}; };
    const float4 first_input = input(first);
    float squares = add_dot(0, first_input, first_input);
    for (int column = first + 4 * blockDim.x; column < end; column += 4 * blockDim.x)
        squares = add_dot(squares, input(column), input(column));
    const float factor = rms_factor(block_sum(squares), args.group, args.epsilon);
    for (int column = first; column < (end == args.width ? args.stride : end); column += 4 * blockDim.x) {
        const float4 normed = column >= end     ? float4{}
                              : column == first ? first_input * factor * first_weight
                                                : input(column) * factor * at<float4>(args.weight + column);
        at<float4>(args.output + start + column) = normed;
        if (args.halves.values && column < end)
            store_activations(args.halves, row, column, to_halves(normed));
    }
}

void launch_group_norm(const struct launch *launch, const group_norm_args *args)
{
    start_kernel<group_norm_kernel>(launch, {"norm in groups"}, dim3(launch->shape.rows, args->width / args->group),
                                    MIN(ROUND_UP(args->group / 4, 32), MAX_GROUP_THREADS), 0, *args);
}

static DEVICE float activate(enum activation activation, float gate, float up)
{
    if (activation == ACTIVATION_SILU)
        return silu(gate);
    if (activation == ACTIVATION_EXACT_GELU)
        return gate * (1 + erff(gate * 0.70710678f)) / 2;
    if (activation == ACTIVATION_CLAMPED_SWIGLU) {
        gate = fminf(gate, SWIGLU_LIMIT);
        return gate * sigmoid(SWIGLU_SLOPE * gate) * (fmaxf(fminf(up, SWIGLU_LIMIT), -SWIGLU_LIMIT) + 1);
    }
    return activation == ACTIVATION_GEGLU ? tanh_gelu(gate) * up : tanh_gelu(gate);
}

__global__ void activation_kernel(context ctx, enum activation activation,
                                  const __grid_constant__ residual_update projected, int stride, int up_offset,
                                  int width, activations result)
{
    release_next_kernel();
    await_inputs(ctx);
    const int row = blockIdx.x, column = own_column();
    if (column >= width)
        return;
    const size_t place = size_t(row) * stride + column;
    const float gate = sum_column(projected, place), up = sum_column(projected, place + up_offset);
    store_activations(result, row, column, uint16_t(to_halves(activate(activation, gate, up) * FFN_SHRINK, 0)));
}

void launch_activation(const struct launch *launch, const matmul_args *product, int segments, int up_offset, int width)
{
    start_kernel<activation_kernel>(launch, {"activation"}, grid_for(product->rows, width), THREADS, 0,
                                    product->activation,
                                    residual_update{product->output, product->segment_stride, segments},
                                    product->stride, up_offset, width, product->activated);
}

__global__ void soft_cap_kernel(context ctx, float *logits, int stride, float cap)
{
    release_next_kernel();
    await_inputs(ctx);
    const int output = blockIdx.x, column = own_column();
    if (output >= ctx.batch->output_count || column >= stride)
        return;
    float &logit = logits[size_t(output) * stride + column];
    logit = fmaf(2 * cap, sigmoid(logit * (2 / cap)), -cap);
}

void launch_soft_cap(const struct launch *launch, float *logits, int stride, float cap)
{
    start_kernel<soft_cap_kernel>(launch, {"soft cap"}, grid_for(launch->shape.outputs, stride), THREADS, 0, logits,
                                  stride, cap);
}
