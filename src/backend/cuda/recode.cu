// What comes between products of panels: the CPU's activations, and quantising.
#include "backend/cuda/coded_rows.cuh"

extern "C" {
#include "backend/cuda/panel_kernels.h"
}

constexpr int THREADS = 256;

static DEVICE float cpu_exp(float x)
{
    constexpr float series[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    const float bounded = fmaxf(-64, fminf(64, x)), biased = fmaf(bounded, 1.44269504f, ROUNDING_BIAS);
    const float exponent = biased - ROUNDING_BIAS;
    const float rest = fmaf(exponent, 2.12194440e-4f, fmaf(exponent, -0.693359375f, bounded));
    float sum = 1.0f / 5040;
#pragma unroll
    for (float term : series)
        sum = fmaf(sum, rest, term);
    return x < -64 ? 0 : sum * __uint_as_float((__float_as_uint(biased) + 127) << 23);
}

// The exact GELU is not the CPU's, so a product that has it is never offloaded.
static DEVICE float activate(enum activation activation, float gate, float up)
{
    if (activation == ACTIVATION_SQUARED_RELU)
        return gate < 0 ? 0 : gate * gate;
    if (activation == ACTIVATION_EXACT_GELU)
        return gate * (1 + erff(gate * 0.70710678f)) / 2;
    float logit = gate;
    if (activation == ACTIVATION_CLAMPED_SWIGLU) {
        gate = fminf(gate, SWIGLU_LIMIT), logit = gate * SWIGLU_SLOPE;
        up = fmaxf(fminf(up, SWIGLU_LIMIT), -SWIGLU_LIMIT) + 1;
    } else if (activation == ACTIVATION_GEGLU || activation == ACTIVATION_TANH_GELU) {
        logit = gate * fmaf(gate * gate, GELU_CUBIC, GELU_LINEAR);
    }
    return gate / (1 + cpu_exp(-logit)) * up;
}

static DEVICE float4 read_quad(const recode_args &args, int row, int column)
{
    if (args.head_rows)
        column += row / args.head_rows * args.head_columns, row %= args.head_rows;
    if (!args.floats) {
        const uint2 halves = at<uint2>(args.halves.values + activation_index(args.halves.capacity, row, column));
        const float2 low = __half22float2(as_half2(halves.x)), high = __half22float2(as_half2(halves.y));
        return float4{low.x, low.y, high.x, high.y} * args.gain;
    }
    const float *from = args.floats + size_t(row) * args.stride + column;
    const float4 x = at<float4>(from), up = args.up_offset ? at<float4>(from + args.up_offset) : float4{1, 1, 1, 1};
    if (!args.activation)
        return x;
    return {activate(args.activation, x.x, up.x), activate(args.activation, x.y, up.y),
            activate(args.activation, x.z, up.z), activate(args.activation, x.w, up.w)};
}

__global__ void __launch_bounds__(THREADS) recode_kernel(context ctx, const __grid_constant__ recode_args args)
{
    release_next_kernel();
    const int row = blockIdx.x, column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    const int end = ROUND_UP(args.width, PART_ROWS);
    await_inputs(ctx);
    const float4 x[1] = {column < args.width ? read_quad(args, row, column) : float4{}};
    if (args.to_floats && column < end)
        at<float4>(args.to_floats + size_t(row) * args.to_stride + column) = x[0];
    if (args.to_halves.values && column < args.width)
        store_activations(args.to_halves, row, column, to_halves(x[0] * FFN_SHRINK));
    if (args.to_codes.chunks)
        store_coded(args.to_codes, row, &column, x, end);
}

void launch_recode(const struct launch *launch, const recode_args *args)
{
    const int threads = MIN(THREADS, ROUND_UP(args->width, BLOCK_COLUMNS) / 4);
    start_kernel<recode_kernel>(launch, {args->activation ? "activate, quantise" : "quantise"},
                                dim3(args->rows, DIVIDE_UP(args->width, 4 * threads)), threads, 0, *args);
}
