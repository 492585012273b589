// Everything that speaks to the GPU directly: launching, and the instructions that CUDA C++ has no words for.
// The tests' emulator replaces this one file, and so runs the kernels where there is no GPU.
#pragma once

#include <cstdint>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#define DEVICE __device__ __forceinline__

// Whether this compilation pass may use sm_90a's instructions.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HAS_HOPPER 1
#else
#define HAS_HOPPER 0
#endif

// Every kernel that is launched anywhere lists itself here as the program starts.
struct listed_kernel {
    static inline const listed_kernel *first;
    const void *kernel;
    const listed_kernel *next = first;

    explicit listed_kernel(const void *kernel) : kernel(kernel)
    {
        first = this;
    }
};

template <auto kernel>
inline const listed_kernel listing(reinterpret_cast<const void *>(kernel));

inline cudaError_t prepare_kernels()
{
    int device = 0, limit = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
    for (const listed_kernel *listed = listed_kernel::first; listed; listed = listed->next) {
        // Kernels run side by side only if they agree on how a multiprocessor's memory is divided.
        cudaFuncSetAttribute(listed->kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared);
        cudaFuncAttributes attributes = {};
        cudaFuncGetAttributes(&attributes, listed->kernel);
        cudaFuncSetAttribute(listed->kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             limit - int(attributes.sharedSizeBytes));
    }
    return cudaGetLastError();
}

// With `overlap`, the kernel may start before the previous one ends, and must call await_previous_kernel.
template <auto kernel, typename... Args>
void launch_kernel(cudaStream_t stream, bool overlap, dim3 grid, int threads, int shared, Args... args)
{
    static_cast<void>(&listing<kernel>);
    cudaLaunchAttribute attribute = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    attribute.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {grid, dim3(threads), size_t(shared), stream, &attribute, overlap};
    cudaLaunchKernelEx(&config, kernel, args...);
}

// Lets the next kernel's thread blocks start, and fetch what does not depend on this one.
DEVICE void release_next_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_previous_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE uint64_t nanoseconds()
{
    uint64_t now;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
    return now;
}

// By all of four warps. Giving comes first; taking waits until enough have been given.
template <int REGISTERS, bool TAKE>
DEVICE void set_register_count()
{
#if HAS_HOPPER
    if constexpr (TAKE)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
    else
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
#endif
}

// Arithmetic.

DEVICE float power_of_two(float exponent)
{
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

DEVICE float reciprocal(float x)
{
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Too large a value becomes float16's largest, not infinity.
DEVICE uint32_t to_halves(float low, float high)
{
    uint32_t halves;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(halves) : "f"(high), "f"(low));
    return halves;
}

// (bits & mask) | rest, in one instruction.
DEVICE uint32_t mask_or(uint32_t bits, uint32_t mask, uint32_t rest)
{
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(rest));
    return bits;
}

// One of the word's bytes, with its sign, in one instruction.
DEVICE int signed_byte(uint32_t word, int index)
{
    int value;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(value) : "r"(word), "r"(0x8880 + 0x1111 * index));
    return value;
}

// For what a kernel before the previous one wrote, which may be read without waiting.
DEVICE int32_t load_settled(const void *word)
{
    int32_t value;
    asm volatile("ld.global.cg.b32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

// Between kernels that run side by side. Whoever sees the flag also sees all that its raiser saw.
DEVICE void raise_flag(int32_t *flag)
{
    asm volatile("st.release.gpu.global.b32 [%0], 1;" ::"l"(flag) : "memory");
}

DEVICE void await_flag(const int32_t *flag)
{
    for (int32_t raised;; __nanosleep(100)) {
        asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(raised) : "l"(flag) : "memory");
        if (__all_sync(~0u, raised))
            break;
    }
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

// Shared memory, and copies into it.

DEVICE uint8_t *dynamic_shared_memory()
{
    extern __shared__ uint8_t dynamic_shared[];
    return dynamic_shared;
}

DEVICE uint32_t shared_address(const void *pointer)
{
    return uint32_t(__cvta_generic_to_shared(pointer));
}

DEVICE uint8_t *shared_pointer(uint32_t address)
{
    return static_cast<uint8_t *>(__cvta_shared_to_generic(address));
}

// Copies 16 bytes in the background, or writes zeros.
DEVICE void copy_async(void *shared, const void *global, bool wanted = true)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
                 "r"(wanted ? 16 : 0)
                 : "memory");
}

DEVICE void commit_copies()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING>
DEVICE void await_copies()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A barrier is 8 bytes of shared memory. It changes phase each time that `arrivals` have come.
DEVICE void barrier_init(uint32_t barrier, int arrivals)
{
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void barrier_arrive(uint32_t barrier)
{
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier) : "memory");
}

// Arrives once this thread's copies so far are done.
DEVICE void barrier_arrive_after_copies(uint32_t barrier)
{
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(barrier) : "memory");
    barrier_arrive(barrier);
}

// Arrives, and holds the phase open until bulk copies have brought `bytes`.
DEVICE void barrier_arrive_expecting(uint32_t barrier, int bytes)
{
#if HAS_HOPPER
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
#endif
}

// Waits until a phase of this parity is over. Before Hopper a warp polls, and so takes turns from those that compute.
// One that mostly waits should be PATIENT.
template <bool PATIENT = false>
DEVICE void barrier_await(uint32_t barrier, int parity)
{
#if HAS_HOPPER
#define WAIT "try_wait"
#else
#define WAIT "test_wait"
    if constexpr (PATIENT) {
        asm volatile("{ .reg .pred done; again: mbarrier.test_wait.parity.shared.b64 done, [%0], %1;"
                     "@!done nanosleep.u32 64; @!done bra again; }"
                     :
                     : "r"(barrier), "r"(parity)
                     : "memory");
        return;
    }
#endif
    asm volatile("{ .reg .pred done; again: mbarrier." WAIT ".parity.shared.b64 done, [%0], %1; @!done bra again; }"
                 :
                 : "r"(barrier), "r"(parity)
                 : "memory");
#undef WAIT
}

// As __syncthreads, for warps that come to it by different code.
DEVICE void meet_other_warps()
{
    asm volatile("barrier.sync 0;" ::: "memory");
}

// One warp lets another go on, through one of the thread block's barriers 1 to 15.
DEVICE void pair_arrive(int barrier)
{
    asm volatile("bar.arrive %0, 64;" ::"r"(barrier) : "memory");
}

DEVICE void pair_await(int barrier)
{
    asm volatile("bar.sync %0, 64;" ::"r"(barrier) : "memory");
}

// Data that is read only once should not push other things out of the L2 cache.
DEVICE void copy_bulk(void *shared, const void *global, int bytes, uint32_t barrier, bool read_once)
{
#if HAS_HOPPER
    constexpr uint64_t evict_first = 0x12f0000000000000, evict_normal = 0x1000000000000000;
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;"
                 :
                 : "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(barrier),
                   "l"(read_once ? evict_first : evict_normal)
                 : "memory");
#endif
}

DEVICE void prefetch_line(const void *global)
{
    asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

DEVICE void prefetch_bulk(const void *global, int bytes)
{
#if HAS_HOPPER
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

// Tensor cores: float16 inputs, float32 sums, 16 columns a step.
// A warp's A operand and its sums lie the same way for mma.sync and for Hopper's wgmma.

// 16 rows by 16 columns: (row g, columns 2t and 2t + 1), (row g + 8), then both again eight columns on.
struct fragment {
    uint32_t halves[4];
};

// sums: (row g, columns 2t and 2t + 1), (row g + 8).
DEVICE void mma(float *sums, const fragment &a, uint32_t b_low, uint32_t b_high)
{
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.halves[0]), "r"(a.halves[1]), "r"(a.halves[2]), "r"(a.halves[3]), "r"(b_low), "r"(b_high));
}

// The same for bytes: lane 4g + t has columns 4t to 4t + 3, of rows g and g + 8 of A, and of row g of B. B is signed.
#define MMA_BYTES(shape, operands, ...)                                                                                \
    asm("mma.sync.aligned." shape ".s8.s32 {%0,%1,%2,%3}, " operands ", {%0,%1,%2,%3};"                                \
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                                                   \
        : __VA_ARGS__)

template <bool UNSIGNED>
DEVICE void mma_bytes(int *sums, uint32_t a_low, uint32_t a_high, uint32_t b)
{
    if constexpr (UNSIGNED)
        MMA_BYTES("m16n8k16.row.col.s32.u8", "{%4,%5}, {%6}", "r"(a_low), "r"(a_high), "r"(b));
    else
        MMA_BYTES("m16n8k16.row.col.s32.s8", "{%4,%5}, {%6}", "r"(a_low), "r"(a_high), "r"(b));
}

// Two such steps at once.
template <bool UNSIGNED>
DEVICE void mma_bytes(int *sums, const uint4 &a, uint32_t b_low, uint32_t b_high)
{
    if constexpr (UNSIGNED)
        MMA_BYTES("m16n8k32.row.col.s32.u8", "{%4,%5,%6,%7}, {%8,%9}", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w),
                  "r"(b_low), "r"(b_high));
    else
        MMA_BYTES("m16n8k32.row.col.s32.s8", "{%4,%5,%6,%7}, {%8,%9}", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w),
                  "r"(b_low), "r"(b_high));
}

// Four 8x8 matrices from shared memory; lanes 8i to 8i + 7 give the rows of the i-th.
template <bool TRANSPOSE = false>
DEVICE fragment load_matrices(const void *row)
{
    fragment f;
    if constexpr (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(f.halves[0]), "=r"(f.halves[1]), "=r"(f.halves[2]), "=r"(f.halves[3])
                     : "r"(shared_address(row))
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(f.halves[0]), "=r"(f.halves[1]), "=r"(f.halves[2]), "=r"(f.halves[3])
                     : "r"(shared_address(row))
                     : "memory");
    return f;
}

DEVICE uint32_t transpose_matrix(uint32_t halves)
{
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(halves));
    return halves;
}

// The compiler must not move a use of these registers across a point where wgmma takes them or gives them back.
template <int COUNT>
DEVICE void pin_registers(float (&sums)[COUNT])
{
#pragma unroll
    for (float &sum : sums)
        asm volatile("" : "+f"(sum)::"memory");
}

template <int COUNT>
DEVICE void pin_registers(fragment (&fragments)[COUNT])
{
#pragma unroll
    for (int i = 0; i < 4 * COUNT; i++)
        asm volatile("" : "+r"(fragments[i / 4].halves[i % 4])::"memory");
}

// Keeps a variable out of the registers. ptxas sees through an empty statement, but not through a prefetch.
DEVICE void keep_in_memory(const void *variable)
{
    asm volatile("prefetch.L1 [%0];" ::"l"(variable) : "memory");
}

DEVICE void wgmma_begin()
{
#if HAS_HOPPER
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#endif
}

DEVICE void wgmma_commit()
{
#if HAS_HOPPER
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#endif
}

template <int PENDING>
DEVICE void wgmma_await()
{
#if HAS_HOPPER
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
#endif
}

// Orders this thread's ordinary reads and writes of shared memory before wgmma and bulk copies.
DEVICE void fence_for_async_units()
{
#if HAS_HOPPER
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// clang-format off
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 64)
#define NAMES_4 "%0,%1,%2,%3"
#define NAMES_8 NAMES_4 ",%4,%5,%6,%7"
#define NAMES_16 NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_32 NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_64 NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                          ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_128 NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
                           ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95" \
                           ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
                           ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define WGMMA(n, count, inputs)                                                                           \
    if constexpr (N == n)                                                                                 \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" NAMES_##count "}, " inputs \
                     : SUMS_##count(0)                                                                    \
                     : "r"(a.halves[0]), "r"(a.halves[1]), "r"(a.halves[2]), "r"(a.halves[3]), "l"(b),    \
                       "n"(int(TRANSPOSE)))
// clang-format on

// Four warps multiply their fragments by N rows in shared memory, in the background.
template <int N, bool TRANSPOSE = false>
DEVICE void wgmma(float *sums, const fragment &a, uint64_t b)
{
#if HAS_HOPPER
    WGMMA(8, 4, "{%4,%5,%6,%7}, %8, 1, 1, 1, %9;");
    WGMMA(16, 8, "{%8,%9,%10,%11}, %12, 1, 1, 1, %13;");
    WGMMA(32, 16, "{%16,%17,%18,%19}, %20, 1, 1, 1, %21;");
    WGMMA(64, 32, "{%32,%33,%34,%35}, %36, 1, 1, 1, %37;");
    WGMMA(128, 64, "{%64,%65,%66,%67}, %68, 1, 1, 1, %69;");
    WGMMA(256, 128, "{%128,%129,%130,%131}, %132, 1, 1, 1, %133;");
#endif
}

// The same for 64 rows, with both operands in shared memory. Without ADD, the sums start from zero.
template <bool ADD>
DEVICE void wgmma_64(float *sums, uint64_t a, uint64_t b)
{
#if HAS_HOPPER
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" NAMES_32 "}, %32, %33, %34, 1, 1, 0, 0;"
                 : SUMS_32(0)
                 : "l"(a), "l"(b), "n"(int(ADD)));
#endif
}
