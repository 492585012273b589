#include "backend/cuda/cuda.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "backend/cuda/host_experts.h"
#include "backend/cuda/layers.h"
#include "backend/cuda/memory.h"
#include "backend/cuda/steps.h"
#include "backend/cuda/upload.h"

/* Goes up whenever a kernel's bits or a slot's layout change, since cached states outlive a release. */
enum { ARITHMETIC_VERSION = 1 };

/* What a thread block may have on the smallest of the cards that take the portable path. */
enum { PORTABLE_SHARED_LIMIT = 99 << 10 };

static const char *const path_names[] = {"portable", "hopper"};

static bool find_device(struct cudaDeviceProp *card, struct error *err)
{
    int count = 0, driver = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    cudaDriverGetVersion(&driver);
    if (status == cudaErrorInsufficientDriver && driver)
        return failure(err,
                       "the NVIDIA driver supports CUDA %d.%d, and this build needs %d. Update the driver, or "
                       "build with an older CUDA toolkit",
                       driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (status == cudaErrorInsufficientDriver)
        return failure(err, "no NVIDIA driver was found. Install it, or start the container with --gpus all");
    if (status != cudaSuccess || cudaGetDeviceProperties(card, 0) != cudaSuccess)
        return failure(err, "CUDA cannot use a GPU: %s. Check nvidia-smi and CUDA_VISIBLE_DEVICES",
                       cudaGetErrorString(status));
    if (card->major < 8)
        return failure(err, "the %s has compute capability %d.%d, and Roton needs 8.0 (Ampere) or later", card->name,
                       card->major, card->minor);
    status = kernels_probe();
    if (status != cudaSuccess)
        return failure(err,
                       "this build's kernels do not load on the %s: %s. Update the driver, or build with "
                       "-DROTON_CUDA_ARCHITECTURES=%d%d",
                       card->name, cudaGetErrorString(status), card->major, card->minor);
    return true;
}

static int path_count(const struct cudaDeviceProp *card)
{
    return card->major == 9 && ROTON_HOPPER_KERNELS ? 2 : 1;
}

bool cuda_usable(struct error *err)
{
    struct cudaDeviceProp card;
    return find_device(&card, err);
}

int cuda_kernel_names(const char **names, int capacity)
{
    struct cudaDeviceProp card;
    struct error ignored;
    int count = find_device(&card, &ignored) ? MIN(path_count(&card), capacity) : 0;
    memcpy(names, path_names, (size_t)count * sizeof *names);
    return count;
}

static void close_device(struct backend *backend)
{
    struct device *device = (struct device *)backend;
    cuda_stop_trace(backend);
    upload_finish(device);
    memory_release(device);
    host_experts_free(device->host_experts);
    for (size_t i = 0; i < device->owned_count; i++)
        cudaFree(device->owned[i]);
    for (size_t i = 0; i < device->layer_count; i++)
        free(device->layers[i]);
    cudaFree(device->batch_memory);
    if (device->launch.stream)
        cudaStreamDestroy(device->launch.stream);
    buffer_free(&device->batch.bytes);
    free(device->layers);
    free(device->owned);
    free(device);
}

static struct layer *load_layer(struct backend *backend, const struct layer_spec *spec, struct error *err)
{
    struct device *device = (struct device *)backend;
    struct device_layer *layer = layer_load(device, spec, err);
    if (!layer)
        return NULL;
    device->layers = xgrow(device->layers, &device->layer_capacity, device->layer_count + 1, sizeof *device->layers);
    device->layers[device->layer_count++] = layer;
    return &layer->base;
}

static const struct backend_ops operations = {
    .close = close_device,
    .load_layer = load_layer,
    .free_bytes = memory_free_bytes,
    .scratch_bytes = memory_scratch_bytes,
    .reserve = memory_reserve,
    .encode = steps_encode,
    .submit = steps_submit,
    .await = steps_await,
    .copy_slot = memory_copy_slot,
    .read_slot = memory_read_slot,
    .write_slot = memory_write_slot,
};

static int choose_path(const struct cudaDeviceProp *card, const char *wanted, struct error *err)
{
    int path = path_count(card) - 1;
    while (wanted && path >= 0 && strcasecmp(wanted, path_names[path]) != 0)
        path--;
    if (path < 0)
        error_set(err, ERROR_INVALID, "the %s has no kernels named '%s'; choose %s", card->name, wanted,
                  path_count(card) == 2 ? "portable or hopper" : "portable");
    return path;
}

struct backend *cuda_open(const struct backend_options *options, struct error *err)
{
    /* The driver's own context counts against --gpu-memory too, but cannot be told from other programs' memory. */
    enum { CONTEXT_BYTES = 512 << 20 };
    struct cudaDeviceProp card;
    int path = find_device(&card, err) ? choose_path(&card, options->kernels, err) : -1;
    if (path < 0)
        return NULL;

    struct device *device = xcalloc(1, sizeof *device);
    device->base = (struct backend){.ops = &operations, .name = "cuda"};
    snprintf(device->base.description, sizeof device->base.description, "%.100s, %s kernels", card.name,
             path_names[path]);
    /* Tensor cores round differently from one generation to the next. */
    snprintf(device->base.arithmetic, sizeof device->base.arithmetic, "cuda-%d-sm%d%d-toolkit%d%s", ARITHMETIC_VERSION,
             card.major, card.minor, CUDART_VERSION, options->kv_bytes ? "-kv8" : "");
    device->kv_bytes = options->kv_bytes;
    device->threads = options->threads;
    device->memory_limit = options->gpu_memory ? options->gpu_memory : card.totalGlobalMem;
    device->memory_used = CONTEXT_BYTES;
    device->launch.hopper = path == 1;
    device->sizes.wide_pairs = wide_tile_pairs(device->launch.hopper && !device->kv_bytes);
    device->launch.multiprocessors = card.multiProcessorCount;
    /* Forcing the portable path on a Hopper card tests it within the room that the other cards have. */
    device->launch.shared_limit =
        card.major == 9 && path == 0 ? PORTABLE_SHARED_LIMIT : (int)card.sharedMemPerBlockOptin;
    device_note(device, cudaStreamCreateWithFlags(&device->launch.stream, cudaStreamNonBlocking));
    if (device_check(device, "starting", err))
        return &device->base;
    close_device(&device->base);
    return NULL;
}
