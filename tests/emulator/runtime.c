/* The CUDA runtime calls that the back end makes, on host memory. Each is done by the time it returns. */
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "emulator/threads.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define MEMORY_BYTES ((size_t)4 << 30)

struct CUgraph_st {
    struct emulated_kernel *kernels;
    size_t count, capacity;
};

struct CUgraphExec_st {
    struct CUgraph_st graph;
};

struct CUevent_st {
    double seconds;
};

static struct CUgraph_st *capturing;

void emulated_launch(const struct emulated_kernel *kernel)
{
    if (!capturing) {
        emulate_kernel(kernel);
        return;
    }
    capturing->kernels = xgrow(capturing->kernels, &capturing->capacity, capturing->count + 1, sizeof *kernel);
    capturing->kernels[capturing->count++] = *kernel;
}

/* A runtime function that succeeds after running these statements. */
#define CALL(signature, ...)                                                                                           \
    cudaError_t signature                                                                                              \
    {                                                                                                                  \
        __VA_ARGS__;                                                                                                   \
        return cudaSuccess;                                                                                            \
    }

/* Fresh memory is not a number, so that reading it shows. */
static void *fresh_memory(size_t size)
{
    return memset(xrealloc(NULL, size, 1), 0xff, size);
}

static const struct cudaDeviceProp hopper = {
    .name = "emulated GPU",
    .major = 9,
    .multiProcessorCount = 2,
    .totalGlobalMem = MEMORY_BYTES,
    .sharedMemPerBlockOptin = EMULATED_SHARED_BYTES,
};

/* EMULATED_CARD makes it a "geforce", which drives a screen, or a "spark", whose memory is the host's. */
static bool card_is(const char *kind)
{
    const char *wanted = getenv("EMULATED_CARD");
    return wanted && !strcmp(wanted, kind);
}

static struct cudaDeviceProp properties_of_card(void)
{
    struct cudaDeviceProp card = hopper;
    if (card_is("geforce"))
        card.major = 8, card.minor = 6, card.sharedMemPerBlockOptin = 99 << 10;
    if (card_is("spark"))
        card.major = 12, card.minor = 1, card.integrated = true, card.totalGlobalMem = SIZE_MAX / 2;
    return card;
}

const char *cudaGetErrorString(cudaError_t error)
{
    return "no error";
}

/* clang-format off */
CALL(cudaGetLastError(void))
CALL(cudaDriverGetVersion(int *version), *version = CUDART_VERSION)
CALL(cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device),
     *value = attribute == cudaDevAttrKernelExecTimeout && card_is("geforce"))
CALL(cudaSetDevice(int device))
CALL(cudaGetDeviceCount(int *count), *count = 1)
CALL(cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device), *properties = properties_of_card())
CALL(cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel), attributes->ptxVersion = 90)

CALL(cudaMemGetInfo(size_t *available, size_t *total), *available = *total = MEMORY_BYTES)
CALL(cudaMalloc(void **memory, size_t size), *memory = fresh_memory(size))
CALL(cudaMallocHost(void **memory, size_t size), *memory = fresh_memory(size))
CALL(cudaHostAlloc(void **memory, size_t size, unsigned flags), *memory = fresh_memory(size))
CALL(cudaFree(void *memory), free(memory))
CALL(cudaFreeHost(void *memory), free(memory))
CALL(cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream), memset(to, value, size))
CALL(cudaMemset2DAsync(void *to, size_t stride, int value, size_t size, size_t rows, cudaStream_t stream),
     for (size_t i = 0; i < rows; i++) memset((char *)to + i * stride, value, size))
CALL(cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind way), memcpy(to, from, size))
CALL(cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind way, cudaStream_t stream),
     memcpy(to, from, size))
CALL(cudaMemcpy2DAsync(void *to, size_t to_stride, const void *from, size_t from_stride, size_t size, size_t rows,
                       enum cudaMemcpyKind way, cudaStream_t stream),
     for (size_t i = 0; i < rows; i++) memcpy((char *)to + i * to_stride, (const char *)from + i * from_stride, size))
CALL(cudaHostRegister(void *memory, size_t size, unsigned flags))
CALL(cudaHostUnregister(void *memory))

CALL(cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags))
CALL(cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags), *stream = NULL)
CALL(cudaStreamDestroy(cudaStream_t stream))
CALL(cudaStreamQuery(cudaStream_t stream))
CALL(cudaStreamSynchronize(cudaStream_t stream))
CALL(cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags), *event = xcalloc(1, sizeof **event))
CALL(cudaEventDestroy(cudaEvent_t event), free(event))
CALL(cudaEventRecord(cudaEvent_t event, cudaStream_t stream), event->seconds = clock_seconds())
CALL(cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end),
     *milliseconds = (float)(1e3 * (end->seconds - start->seconds)))
CALL(cudaEventQuery(cudaEvent_t event))
CALL(cudaEventSynchronize(cudaEvent_t event))

CALL(cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode),
     capturing = xcalloc(1, sizeof *capturing))
CALL(cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph), *graph = capturing; capturing = NULL)
CALL(cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags),
     *executable = xmemdup(graph, 1, sizeof *graph))
CALL(cudaGraphDestroy(cudaGraph_t graph), free(graph))
CALL(cudaGraphExecDestroy(cudaGraphExec_t executable), free(executable->graph.kernels); free(executable))
CALL(cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream),
     for (size_t i = 0; i < executable->graph.count; i++) emulate_kernel(&executable->graph.kernels[i]))
/* clang-format on */
