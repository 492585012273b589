#include "backend/cuda/gpu.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"

/* Goes up whenever a kernel's bits or a slot's layout change, since cached states outlive a release. */
enum { ARITHMETIC_VERSION = 1 };

/* Left for the driver: graphs, and kernels that it loads on first use. */
static const size_t driver_room = 256 << 20;

bool gpu_check(struct gpu *gpu, const char *doing, struct error *err)
{
    gpu_note(gpu, cudaGetLastError());
    cudaError_t fault = gpu->fault;
    gpu->fault = cudaSuccess;
    return fault == cudaSuccess || failure(err, "the GPU failed while %s: %s", doing, cudaGetErrorString(fault));
}

/* Tensor cores round floats differently from one generation to the next. */
void gpu_name_arithmetic(struct gpu *gpu)
{
    snprintf(gpu->device.arithmetic, sizeof gpu->device.arithmetic, "cuda-%d-sm%d-toolkit%d%s%s", ARITHMETIC_VERSION,
             gpu->capability, CUDART_VERSION, kv_suffix(gpu->kv_bits), gpu->has_integer_products ? "-integer" : "");
}

/* In unified memory, the driver counts the page cache as used, and that holds the model's own file. */
size_t gpu_unused_bytes(const struct gpu *gpu)
{
    size_t unused = 0, total = 0;
    if (gpu->device.can.unified)
        unused = system_available_memory();
    else
        cudaMemGetInfo(&unused, &total);
    return unused - MIN(unused, gpu->spared_bytes);
}

size_t gpu_free_bytes(const struct gpu *gpu)
{
    size_t room = MIN(gpu_unused_bytes(gpu), gpu->memory_limit - MIN(gpu->memory_used, gpu->memory_limit));
    return room - MIN(room, driver_room);
}

void *gpu_allocate(struct gpu *gpu, size_t bytes, const char *purpose, struct error *err)
{
    void *memory = NULL;
    if (gpu->memory_used + bytes <= gpu->memory_limit && cudaMalloc(&memory, MAX(bytes, 1)) == cudaSuccess) {
        gpu->memory_used += bytes;
        return memory;
    }
    cudaGetLastError();
    error_set(err, ERROR_FAILED,
              "not enough GPU memory for %s: %zu MiB more are needed beside the %zu MiB in use. Pick a smaller model "
              "or quantisation, raise --gpu-memory, or use --backend cpu",
              purpose, DIVIDE_UP(bytes, 1 << 20), gpu->memory_used >> 20);
    return NULL;
}

void *gpu_allocate_weights(struct gpu *gpu, size_t bytes, struct error *err)
{
    enum { DRIVER_PAGE = 2 << 20 }; /* large allocations take whole pages */
    void *memory =
        gpu_allocate(gpu, bytes > DRIVER_PAGE / 2 ? ROUND_UP(bytes, DRIVER_PAGE) : bytes, "the weights", err);
    if (!memory)
        return NULL;
    gpu->owned = xgrow(gpu->owned, &gpu->owned_capacity, gpu->owned_count + 1, sizeof *gpu->owned);
    gpu->device.weight_bytes += bytes;
    return gpu->owned[gpu->owned_count++] = memory;
}
