// What every kernel shares: launching, ordering between kernels, and arithmetic whose roundings are spelled out.
#pragma once

#include "backend/cuda/hardware.cuh"

extern "C" {
#include "backend/cuda/kernels.h"
}

constexpr unsigned ALL_LANES = 0xffffffff;

// Every kernel's first parameter.
struct context {
    const struct batch *batch; // uploaded before the step's first kernel, so readable before await_inputs
    kernel_stamp *stamp;
};

template <auto kernel, typename... Args>
void start_kernel(const struct launch *launch, traced_kernel traced, dim3 grid, int threads, int shared, Args... args)
{
    context ctx = {launch->batch, nullptr};
    if (kernel_trace *trace = launch->trace; trace && trace->count < TRACE_CAPACITY) {
        ctx.stamp = &trace->stamps[trace->count];
        trace->kernels[trace->count++] = traced;
    }
    launch_kernel<kernel>(launch->stream, launch->overlaps, grid, threads, shared, ctx, args...);
}

DEVICE bool is_first_block()
{
    return (blockIdx.x | blockIdx.y | blockIdx.z) == 0;
}

// Waits until the previous kernel is done. Before this, touch only the batch, weights and what earlier steps wrote.
DEVICE void await_inputs(const context &ctx)
{
    await_previous_kernel();
    if (ctx.stamp && is_first_block() && threadIdx.x == blockDim.x - 1)
        ctx.stamp->nanoseconds = nanoseconds();
}

// For a thread block with no work. One must still wait, or the kernel after this could overtake the one before.
DEVICE void leave_idle(const context &ctx)
{
    if (is_first_block())
        await_inputs(ctx);
}

DEVICE int lane_index()
{
    return threadIdx.x % 32;
}

// For a value that all lanes have. Shown that, the compiler keeps it and what follows from it in uniform registers.
template <typename T>
DEVICE T uniform(T value)
{
    return __shfl_sync(ALL_LANES, value, 0);
}

// Dynamic shared memory, aligned as the tensor cores' swizzle needs. Launch with SHARED_ALIGNMENT bytes to spare.
constexpr int SHARED_ALIGNMENT = 1024;

// A kernel that starts while the last one drains fills the first free multiprocessors to the brim, and leaves the
// others idle. Asking for more shared memory than it needs spreads it evenly.
inline int spreading_shared_bytes(const struct launch *launch, int blocks, int needed)
{
    int resident = DIVIDE_UP(blocks, launch->multiprocessors);
    return MAX(needed + SHARED_ALIGNMENT, launch->shared_limit / (resident + 1) + SHARED_ALIGNMENT);
}

DEVICE uint8_t *aligned_shared_memory()
{
    return dynamic_shared_memory() + (-shared_address(dynamic_shared_memory()) & (SHARED_ALIGNMENT - 1));
}

template <typename T>
DEVICE T &at(void *pointer)
{
    return *static_cast<T *>(pointer);
}

template <typename T>
DEVICE const T &at(const void *pointer)
{
    return *static_cast<const T *>(pointer);
}

DEVICE float warp_sum(float value)
{
    for (int distance = 16; distance; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

DEVICE float warp_max(float value)
{
    for (int distance = 16; distance; distance /= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// The sum over the lanes below this one.
template <typename T>
DEVICE T warp_sum_before(T value)
{
    T reached = value;
    for (int distance = 1; distance < 32; distance *= 2)
        if (T before = __shfl_up_sync(ALL_LANES, reached, distance); lane_index() >= distance)
            reached += before;
    return reached - value;
}

// For a trace, by one warp of each thread block, once the tiles are settled. An expert's tiles follow one another.
DEVICE void count_experts(const context &ctx, const expert_tiles *list)
{
    if (!ctx.stamp || !list || !is_first_block())
        return;
    float count = 0;
#pragma unroll 1
    for (int i = lane_index(); i < load_settled(&list->count); i += 32) {
        const int expert = load_settled(&list->tiles[i].expert);
        count += expert >= 0 && (i == 0 || expert != load_settled(&list->tiles[i - 1].expert));
    }
    ctx.stamp->experts = int(warp_sum(count));
}

// A second call needs a barrier before it.
DEVICE float block_sum(float value)
{
    __shared__ float sums[32];
    value = warp_sum(value);
    if (lane_index() == 0)
        sums[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_sum(lane_index() < blockDim.x / 32 ? sums[lane_index()] : 0);
}

// Unsigned keys in the order of their floats.
DEVICE uint32_t ordered_bits(float value)
{
    uint32_t bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float from_ordered_bits(uint32_t key)
{
    return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

DEVICE float4 operator+(float4 a, float4 b)
{
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

DEVICE float4 operator*(float4 a, float4 b)
{
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

DEVICE float4 operator*(float4 a, float b)
{
    return {a.x * b, a.y * b, a.z * b, a.w * b};
}

DEVICE float add_dot(float sum, float4 a, float4 b)
{
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

DEVICE float4 sum_segments(const residual_update &update, size_t index)
{
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < MAX_SEGMENTS; i++)
        sum = sum + (i < update.count ? at<float4>(update.segments + i * update.segment_stride + index) : float4{});
    return sum;
}

DEVICE float sum_column(const residual_update &update, size_t index)
{
    float sum = update.segments[index];
#pragma unroll
    for (int i = 1; i < MAX_SEGMENTS; i++)
        if (i < update.count)
            sum += update.segments[i * update.segment_stride + index];
    return sum;
}

constexpr float LOG2_E = 1.44269504f;

DEVICE float sigmoid(float x)
{
    return reciprocal(1 + power_of_two(-LOG2_E * x));
}

DEVICE float4 sigmoid(float4 x)
{
    return {sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)};
}

DEVICE float silu(float x)
{
    return x * sigmoid(x);
}

DEVICE float4 silu(float4 x)
{
    return {silu(x.x), silu(x.y), silu(x.z), silu(x.w)};
}

DEVICE float tanh_gelu(float x)
{
    return x * sigmoid(x * fmaf(x * x, GELU_CUBIC, GELU_LINEAR));
}

DEVICE float swiglu(float gate, float up)
{
    return silu(gate) * up * FFN_SHRINK;
}

DEVICE float squared_relu(float x)
{
    return fmaxf(x, 0) * fmaxf(x, 0) * FFN_SHRINK;
}

DEVICE float rms_factor(float sum_of_squares, int count, float epsilon)
{
    return rsqrtf(sum_of_squares / float(count) + epsilon);
}

DEVICE uint2 to_halves(float4 values)
{
    return {to_halves(values.x, values.y), to_halves(values.z, values.w)};
}

DEVICE __half2 as_half2(uint32_t bits)
{
    return at<__half2>(&bits);
}

DEVICE uint32_t as_bits(__half2 halves)
{
    return at<uint32_t>(&halves);
}

constexpr __host__ __device__ uint32_t both_halves(uint32_t bits)
{
    return bits << 16 | bits;
}

// T is 1, 2, 4 or 8 halves, and `column` a multiple of that.
template <typename T>
DEVICE void store_activations(const activations &to, int row, int column, T halves)
{
    at<T>(to.values + activation_index(to.capacity, row, column)) = halves;
}

// Two steps: `b` is 32 columns of 8 rows.
DEVICE void mma_pair(float *sums, const fragment *a, const fragment &b)
{
    mma(sums, a[0], b.halves[0], b.halves[1]);
    mma(sums, a[1], b.halves[2], b.halves[3]);
}

// Describes rows of 64 swizzled halves (see `activations`) to wgmma. Adding n moves it on by 16 n bytes.
// `slice_bytes` is the distance to the next 64 columns, which only a transposed operand needs.
DEVICE uint64_t describe_rows(const void *rows, int slice_bytes = 16)
{
    constexpr uint64_t swizzle_128 = uint64_t(1) << 62, eight_rows = uint64_t(1024 / 16) << 32;
    return swizzle_128 | eight_rows | uint32_t(slice_bytes / 16) << 16 | (shared_address(rows) & 0x3ffff) / 16;
}
