#include "backend/cuda/device.h"

#include <stdlib.h>

/* Left for the driver: graphs, and kernels that it loads on first use. */
static const size_t driver_room = 256 << 20;

bool device_check(struct device *device, const char *doing, struct error *err)
{
    device_note(device, cudaGetLastError());
    cudaError_t fault = device->fault;
    device->fault = cudaSuccess;
    return fault == cudaSuccess || failure(err, "the GPU failed while %s: %s", doing, cudaGetErrorString(fault));
}

size_t device_free_bytes(const struct device *device)
{
    size_t free_now = 0, total = 0;
    cudaMemGetInfo(&free_now, &total);
    size_t room = MIN(free_now, device->memory_limit - MIN(device->memory_used, device->memory_limit));
    return room - MIN(room, driver_room);
}

void *device_allocate(struct device *device, size_t bytes, const char *purpose, struct error *err)
{
    void *memory = NULL;
    if (device->memory_used + bytes <= device->memory_limit && cudaMalloc(&memory, MAX(bytes, 1)) == cudaSuccess) {
        device->memory_used += bytes;
        return memory;
    }
    cudaGetLastError();
    error_set(err, ERROR_FAILED,
              "not enough GPU memory for %s: %zu MiB more are needed beside the %zu MiB in use. Pick a smaller model "
              "or quantisation, raise --gpu-memory, or use --backend cpu",
              purpose, DIVIDE_UP(bytes, 1 << 20), device->memory_used >> 20);
    return NULL;
}

void *device_allocate_weights(struct device *device, size_t bytes, struct error *err)
{
    enum { DRIVER_PAGE = 2 << 20 }; /* large allocations take whole pages */
    void *memory =
        device_allocate(device, bytes > DRIVER_PAGE / 2 ? ROUND_UP(bytes, DRIVER_PAGE) : bytes, "the weights", err);
    if (!memory)
        return NULL;
    device->owned = xgrow(device->owned, &device->owned_capacity, device->owned_count + 1, sizeof *device->owned);
    device->base.weight_bytes += bytes;
    return device->owned[device->owned_count++] = memory;
}
