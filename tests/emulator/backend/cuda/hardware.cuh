// Takes the place of src/backend/cuda/hardware.cuh, and of CUDA's built-in functions, so that a host compiler builds
// the kernels. It checks their logic: indices, layouts, barriers, the order of sums. It says nothing of their speed,
// of races between kernels, or of how real tensor cores round.
#pragma once

#include <algorithm>
#include <array>
#include <cassert>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <cuda_runtime_api.h>
#include <immintrin.h>
#include <tuple>

extern "C" {
#include "emulator/threads.h"
}

#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __shared__ static
#define __launch_bounds__(...)
#define __grid_constant__
#define DEVICE inline
#define HAS_HOPPER 1

using std::max;
using std::min;

template <auto kernel, typename... Args>
void launch_kernel(cudaStream_t, bool overlap, dim3 grid, int threads, int shared, Args... args)
{
    if (!overlap && shared > 99 << 10) // what GeForce cards have, whose path this is
        abort();
    using arguments = std::tuple<Args...>;
    auto run = [](const void *stored) { std::apply(kernel, *static_cast<const arguments *>(stored)); };
    emulated_kernel launch = {grid, threads, shared, run, {}};
    static_assert(sizeof(arguments) <= sizeof launch.arguments);
    new (launch.arguments) arguments(args...);
    emulated_launch(&launch);
}

template <typename To, typename From>
To same_bits(From from)
{
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// What all lanes of a warp passed.
template <typename T>
struct lane_values {
    const uint8_t *messages;

    explicit lane_values(const T &own) : messages(thread_exchange(&own, sizeof own))
    {
        static_assert(sizeof(T) <= LANE_MESSAGE_BYTES);
    }

    const T &operator[](unsigned lane) const
    {
        return *reinterpret_cast<const T *>(messages + lane % 32 * LANE_MESSAGE_BYTES);
    }
};

// clang-format off
struct __half2 { uint16_t x, y; };
struct fragment { uint32_t halves[4]; };
struct emulated_barrier { uint32_t arrivals : 15, left : 15, parity : 1; int32_t bytes; };

inline unsigned own_lane() { return threadIdx.x % 32; }
inline void __syncthreads() { thread_block_barrier(); }
inline void meet_other_warps() { thread_block_barrier(); }
inline void __syncwarp() { lane_values<int>(0); }
template <typename T> T __shfl_sync(unsigned, T x, int lane) { return lane_values(x)[lane]; }
template <typename T> T __shfl_xor_sync(unsigned, T x, int mask) { return lane_values(x)[own_lane() ^ mask]; }
template <typename T> T __shfl_up_sync(unsigned, T x, unsigned by) { return lane_values(x)[own_lane() - (by <= own_lane()) * by]; }
template <typename T> T atomicAdd(T *to, T amount) { return (*to += amount) - amount; }
inline void atomicOr(unsigned *to, unsigned bits) { *to |= bits; }
inline int32_t load_settled(const void *word) { return same_bits<int32_t>(*static_cast<const std::array<char, 4> *>(word)); }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, unsigned by) { return uint32_t((uint64_t(high) << 32 | low) >> by % 32); }
template <typename T> T __ldg(const T *from) { return *from; }
inline uint32_t __funnelshift_lc(uint32_t low, uint32_t high, unsigned by) { return uint32_t((uint64_t(high) << 32 | low) << min(by, 32u) >> 32); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline uint32_t __float_as_uint(float x) { return same_bits<uint32_t>(x); }
inline float __uint_as_float(uint32_t x) { return same_bits<float>(x); }
inline unsigned long long __float2ull_rz(float x) { return (unsigned long long)x; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float power_of_two(float exponent) { return exp2f(exponent); }
inline float reciprocal(float x) { return 1 / x; }
inline int signed_byte(uint32_t word, int index) { return int8_t(word >> 8 * index); }
inline uint32_t mask_or(uint32_t bits, uint32_t mask, uint32_t rest) { return (bits & mask) | rest; }

inline __half2 narrow(float low, float high) { return {_cvtss_sh(low, 0), _cvtss_sh(high, 0)}; }
inline float2 __half22float2(__half2 a) { return {_cvtsh_ss(a.x), _cvtsh_ss(a.y)}; }
inline __half2 __low2half2(__half2 a) { return {a.x, a.x}; }
inline __half2 __high2half2(__half2 a) { return {a.y, a.y}; }
inline __half2 __hneg2(__half2 a) { return {uint16_t(a.x ^ 0x8000), uint16_t(a.y ^ 0x8000)}; }

inline uint8_t *dynamic_shared_memory() { return emulated_shared; }
inline uint32_t shared_address(const void *pointer) { return uint32_t(static_cast<const uint8_t *>(pointer) - emulated_shared); }
inline uint8_t *shared_pointer(uint32_t address) { return emulated_shared + address; }
inline void commit_copies() { thread_commit_copies(); }
template <int PENDING> void await_copies() { thread_finish_copies(PENDING); }

inline cudaError_t prepare_kernels() { return cudaSuccess; }
inline uint64_t nanoseconds() { return 0; }
inline void __nanosleep(unsigned) {}
inline void prefetch_line(const void *) {}
inline void prefetch_bulk(const void *, int) {}
inline void release_next_kernel() {}
inline void await_previous_kernel() {}
inline void raise_flag(int32_t *flag) { *flag = 1; }
inline void await_flag(const int32_t *flag) { if (!*flag) abort(); } // kernels run in turn here, so it would hang
template <int, bool> void set_register_count() {}
template <typename T> void pin_registers(T &) {}
inline void fence_for_async_units() {}
inline void __threadfence_system() {}
inline void keep_in_memory(const void *) {}
inline void wgmma_begin() {}
inline void wgmma_commit() {}
template <int> void wgmma_await() {}
// clang-format on

inline unsigned __ballot_sync(unsigned, bool vote)
{
    lane_values votes(vote);
    unsigned bits = 0;
    for (unsigned lane = 0; lane < 32; lane++)
        bits |= unsigned(votes[lane]) << lane;
    return bits;
}

inline unsigned __reduce_max_sync(unsigned, unsigned own)
{
    lane_values all(own);
    for (unsigned lane = 0; lane < 32; lane++)
        own = max(own, all[lane]);
    return own;
}

inline unsigned __reduce_min_sync(unsigned mask, unsigned own)
{
    return ~__reduce_max_sync(mask, ~own);
}

inline bool __any_sync(unsigned mask, bool vote)
{
    return __ballot_sync(mask, vote);
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors)
{
    uint32_t result = 0;
    for (int i = 0; i < 4; i++)
        result |= uint32_t((uint64_t(high) << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

__attribute__((noinline)) inline __half2 __hfma2(__half2 a, __half2 b, __half2 c)
{
    float2 x = __half22float2(a), y = __half22float2(b), z = __half22float2(c);
    return narrow(x.x * y.x + z.x, x.y * y.y + z.y);
}

inline __half2 __hmul2_rn(__half2 a, __half2 b)
{
    return __hfma2(a, b, {});
}

inline __half2 __hsub2_rn(__half2 a, __half2 b)
{
    return __hfma2(b, narrow(-1, -1), a);
}

inline uint32_t to_halves(float low, float high)
{
    return same_bits<uint32_t>(narrow(std::clamp(low, -65504.0f, 65504.0f), std::clamp(high, -65504.0f, 65504.0f)));
}

inline void copy_async(void *shared, const void *global, bool wanted = true)
{
    static const uint4 zeros = {};
    assert((uintptr_t(shared) | uintptr_t(global)) % 16 == 0);
    thread_copy_later(shared, wanted ? global : &zeros);
}

inline emulated_barrier &barrier_at(uint32_t address)
{
    return *reinterpret_cast<emulated_barrier *>(uintptr_t(emulated_shared) + int32_t(address));
}

inline void barrier_count(uint32_t address, int arrivals, int bytes)
{
    emulated_barrier &barrier = barrier_at(address);
    barrier.left -= arrivals, barrier.bytes += bytes;
    if (!barrier.left && !barrier.bytes)
        barrier.left = barrier.arrivals, barrier.parity ^= 1;
}

inline void barrier_init(uint32_t barrier, int arrivals)
{
    barrier_at(barrier) = {uint32_t(arrivals), uint32_t(arrivals), 0, 0};
}

inline void barrier_arrive(uint32_t barrier)
{
    barrier_count(barrier, 1, 0);
}

inline void barrier_arrive_after_copies(uint32_t barrier)
{
    commit_copies();
    await_copies<0>();
    barrier_arrive(barrier);
}

inline void barrier_arrive_expecting(uint32_t barrier, int bytes)
{
    barrier_count(barrier, 1, bytes);
}

template <bool PATIENT = false>
void barrier_await(uint32_t barrier, int parity)
{
    while (barrier_at(barrier).parity == unsigned(parity))
        thread_wait();
}

inline int pair_arrivals[16];

inline void pair_arrive(int barrier)
{
    pair_arrivals[barrier]++;
}

inline void pair_await(int barrier)
{
    while (pair_arrivals[barrier] < 32)
        thread_wait();
    __syncwarp();
    pair_arrivals[barrier] = 0;
}

inline void copy_bulk(void *shared, const void *global, int bytes, uint32_t barrier, bool)
{
    assert((uintptr_t(shared) | uintptr_t(global) | bytes) % 16 == 0);
    memcpy(shared, global, bytes);
    barrier_count(barrier, 0, -bytes);
}

template <bool TRANSPOSE = false>
fragment load_matrices(const void *row)
{
    assert(uintptr_t(row) % 16 == 0);
    lane_values rows(*static_cast<const std::array<uint16_t, 8> *>(row));
    unsigned g = own_lane() / 4, t = own_lane() % 4 * 2;
    fragment f;
    for (unsigned i = 0; i < 4; i++)
        f.halves[i] = TRANSPOSE ? rows[8 * i + t][g] | rows[8 * i + t + 1][g] << 16
                                : rows[8 * i + g][t] | rows[8 * i + g][t + 1] << 16;
    return f;
}

inline uint32_t transpose_matrix(uint32_t halves)
{
    lane_values all(halves);
    unsigned g = own_lane() / 4, first = own_lane() % 4 * 8 + g / 2, shift = g % 2 * 16;
    return (all[first] >> shift & 0xffff) | all[first + 4] >> shift << 16;
}

// The 16 columns of one row of an operand.
struct operand_row {
    __m256 halves[2];

    operand_row(__m128i low, __m128i high) : halves{_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)}
    {
    }

    // From the four lanes that hold it.
    template <typename Lanes>
    operand_row(const Lanes &all, unsigned g, int low, int high)
        : operand_row(gather(all, g, low), gather(all, g, high))
    {
    }

    template <typename Lanes>
    static __m128i gather(const Lanes &all, unsigned g, int word)
    {
        return _mm_setr_epi32(all[4 * g][word], all[4 * g + 1][word], all[4 * g + 2][word], all[4 * g + 3][word]);
    }

    float dot(const operand_row &other) const
    {
        __m256 products = halves[0] * other.halves[0] + halves[1] * other.halves[1];
        __m128 four = _mm256_castps256_ps128(products) + _mm256_extractf128_ps(products, 1);
        return (four[0] + four[1]) + (four[2] + four[3]);
    }
};

__attribute__((noinline)) inline void mma(float *sums, const fragment &a, uint32_t b_low, uint32_t b_high)
{
    lane_values all(std::array{a.halves[0], a.halves[1], a.halves[2], a.halves[3], b_low, b_high});
    for (int i = 0; i < 4; i++)
        sums[i] += operand_row(all, own_lane() / 4, i / 2, i / 2 + 2).dot({all, own_lane() % 4 * 2 + i % 2, 4, 5});
}

template <bool UNSIGNED>
int dot_of_bytes(__m128i a, __m128i b)
{
    auto widen = [](__m128i bytes) { return UNSIGNED ? _mm_cvtepu8_epi16(bytes) : _mm_cvtepi8_epi16(bytes); };
    const __m128i pairs =
        _mm_add_epi32(_mm_madd_epi16(widen(a), _mm_cvtepi8_epi16(b)),
                      _mm_madd_epi16(widen(_mm_srli_si128(a, 8)), _mm_cvtepi8_epi16(_mm_srli_si128(b, 8))));
    const auto four = same_bits<std::array<int, 4>>(pairs);
    return four[0] + four[1] + four[2] + four[3];
}

template <bool UNSIGNED>
__attribute__((noinline)) void mma_bytes(int *sums, const uint4 &a, uint32_t b_low, uint32_t b_high)
{
    lane_values all(std::array{a.x, a.y, a.z, a.w, b_low, b_high});
    for (int i = 0; i < 8; i++)
        sums[i % 4] += dot_of_bytes<UNSIGNED>(operand_row::gather(all, own_lane() / 4, i / 2),
                                              operand_row::gather(all, own_lane() % 4 * 2 + i % 2, 4 + i / 4));
}

template <bool UNSIGNED>
void mma_bytes(int *sums, uint32_t a_low, uint32_t a_high, uint32_t b)
{
    mma_bytes<UNSIGNED>(sums, {a_low, a_high, 0, 0}, b, 0);
}

// Row n of the B operand that a wgmma descriptor with the 128-byte swizzle names.
template <bool TRANSPOSE>
operand_row described_row(uint64_t descriptor, unsigned n)
{
    unsigned start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16;
    unsigned stride = (descriptor >> 32 & 0x3fff) * 16;
    auto swizzled = [](unsigned address) { return emulated_shared + (address ^ (address >> 7 & 7) << 4); };
    alignas(16) uint16_t values[16];
    for (unsigned k = 0; k < 16; k += TRANSPOSE ? 1 : 8) {
        if (TRANSPOSE)
            memcpy(&values[k], swizzled(start + n / 64 * leading + k / 8 * stride + k % 8 * 128 + n % 64 * 2), 2);
        else
            memcpy(&values[k], swizzled(start + n / 8 * stride + n % 8 * 128 + 2 * k), 16);
    }
    return {_mm_load_si128(reinterpret_cast<__m128i *>(values)),
            _mm_load_si128(reinterpret_cast<__m128i *>(values + 8))};
}

template <bool TRANSPOSE>
__attribute__((noinline)) void multiply_described(float *sums, int n, const operand_row (&rows)[2], uint64_t b)
{
    for (int j = 0; j < n / 4; j++) {
        operand_row column = described_row<TRANSPOSE>(b, j / 2 * 8 + own_lane() % 4 * 2 + j % 2);
        sums[j / 2 * 4 + j % 2] += rows[0].dot(column);
        sums[j / 2 * 4 + j % 2 + 2] += rows[1].dot(column);
    }
}

template <int N, bool TRANSPOSE = false>
__attribute__((noinline)) void wgmma(float *sums, const fragment &a, uint64_t b)
{
    lane_values all(std::array{a.halves[0], a.halves[1], a.halves[2], a.halves[3]});
    multiply_described<TRANSPOSE>(sums, N, {{all, own_lane() / 4, 0, 2}, {all, own_lane() / 4, 1, 3}}, b);
}

template <bool ADD>
void wgmma_64(float *sums, uint64_t a, uint64_t b)
{
    std::fill_n(sums, ADD ? 0 : 32, 0.0f);
    unsigned row = threadIdx.x % 128 / 32 * 16 + own_lane() / 4;
    multiply_described<false>(sums, 64, {described_row<false>(a, row), described_row<false>(a, row + 8)}, b);
}
