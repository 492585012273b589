#include "backend/cuda/cuda.h"

#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/cards.h"
#include "backend/cuda/offload.h"
#include "backend/cuda/program.h"
#include "backend/cuda/steps.h"
#include "backend/cuda/upload.h"
#include "base/system.h"

enum {
    /* The driver's own context counts against --gpu-memory too, but cannot be told from other programs' memory. */
    CONTEXT_BYTES = 512 << 20,
    DESKTOP_BYTES = 1 << 30, /* for the windows that are yet to open on a card that drives a screen */
};

static size_t free_bytes(struct device *device)
{
    const struct gpu *gpu = gpu_of(device);
    return gpu_free_bytes(gpu) + gpu->memory_bytes;
}

static void release_memory(struct gpu *gpu)
{
    upload_finish(gpu);
    steps_forget_graphs(gpu);
    cudaFree(gpu->memory);
    cudaFreeHost(gpu->results);
    cudaFreeHost(gpu->queue.submitted.tokens);
    gpu->queue.submitted.tokens = NULL;
    gpu->memory_used -= gpu->memory_bytes;
    gpu->memory = gpu->results = NULL;
    gpu->memory_bytes = 0;
}

static uint8_t *allocate(struct device *device, size_t bytes, size_t scratch_bytes, struct error *err)
{
    struct gpu *gpu = gpu_of(device);
    release_memory(gpu);
    if (!(gpu->memory = gpu_allocate(gpu, bytes, "the context", err)))
        return NULL;
    gpu->memory_bytes = bytes;
    gpu_note(gpu, cudaMemsetAsync(gpu->memory, 0, scratch_bytes, gpu->launch.stream));
    size_t outputs = (size_t)MAX(output_capacity(&device->plan), 1);
    struct queued_steps *queued = &gpu->queue.submitted;
    gpu_note(gpu, cudaHostAlloc((void **)&gpu->results, outputs * sizeof *gpu->results, cudaHostAllocMapped));
    gpu_note(gpu, cudaHostAlloc((void **)&queued->tokens, outputs * sizeof *queued->tokens, cudaHostAllocMapped));
    queued->results = gpu->results;
    offload_reserve(gpu);
    for (int i = 0; i < gpu->sizes.tiling_count; i++)
        gpu->sizes.partial_rows[i] = partial_rows(&gpu->sizes.tilings[i], &device->plan);
    return gpu_check(gpu, "reserving memory", err) ? gpu->memory : NULL;
}

static void copy(struct device *device, struct transfer t)
{
    struct gpu *gpu = gpu_of(device);
    cudaStream_t stream = gpu->launch.stream;
    gpu_note(gpu, t.count == 1 ? cudaMemcpyAsync(t.to, t.from, t.bytes, cudaMemcpyDefault, stream)
                               : cudaMemcpy2DAsync(t.to, t.to_stride, t.from, t.from_stride, t.bytes, t.count,
                                                   cudaMemcpyDefault, stream));
    if (t.padding)
        gpu_note(gpu, cudaMemset2DAsync((uint8_t *)t.to + t.bytes, t.to_stride, 0, t.padding, t.count, stream));
    if (t.with_host && !t.in_background)
        gpu_note(gpu, cudaStreamSynchronize(stream));
}

static bool pin(struct device *device, void *bytes, size_t size)
{
    struct gpu *gpu = gpu_of(device);
    gpu_note(gpu, cudaGetLastError());
    cudaHostRegister(bytes, size, cudaHostRegisterPortable);
    return cudaGetLastError() == cudaSuccess; /* a refusal is no fault of the next step's */
}

static void unpin(struct device *device, void *bytes)
{
    gpu_note(gpu_of(device), cudaHostUnregister(bytes));
}

static void finish_copies(struct device *device)
{
    struct gpu *gpu = gpu_of(device);
    gpu_note(gpu, cudaStreamSynchronize(gpu->launch.stream));
}

static struct rows rows_of(struct device *device, int value)
{
    const struct gpu_value *own = &gpu_of(device)->values[value];
    return (struct rows){own->floats, (size_t)own->stride};
}

static void close_gpu(struct device *device)
{
    struct gpu *gpu = gpu_of(device);
    cuda_stop_trace(device);
    release_memory(gpu);
    offload_free(gpu->offload);
    for (size_t i = 0; i < gpu->owned_count; i++)
        cudaFree(gpu->owned[i]);
    for (int i = 0; device->graph && i < device->graph->weights_count; i++)
        if (device->graph->weights[i]->device == device->index)
            free(device->graph->weights[i]->loaded);
    for (int i = 0; device->graph && gpu->ops && i < device->graph->op_count; i++)
        free(gpu->ops[i].hosted);
    steps_close(gpu);
    if (gpu->launch.stream)
        cudaStreamDestroy(gpu->launch.stream);
    free(gpu->values);
    free(gpu->ops);
    free(gpu->owned);
    free(gpu);
}

static const struct device_ops operations = {
    .close = close_gpu,
    .supports = program_supports,
    .load_weights = upload_weights,
    .load_vector = upload_vector,
    .compile = program_compile,
    .plan_scratch = program_plan_scratch,
    .free_bytes = free_bytes,
    .allocate = allocate,
    .copy = copy,
    .pin = pin,
    .unpin = unpin,
    .finish_copies = finish_copies,
    .rows_of = rows_of,
    .encode = steps_encode,
    .submit = steps_submit,
    .await = steps_await,
};

/* What this device may take of its card, with the driver's own context. */
static size_t memory_limit(const struct gpu *gpu, const struct card *card, const struct backend_options *options)
{
    size_t limit = gpu_unused_bytes(gpu) + CONTEXT_BYTES, sharers = (size_t)times_named(&options->cards, card->ordinal);
    if (options->gpu_memory)
        return MIN(options->gpu_memory, sharers > 1 ? limit / sharers : SIZE_MAX);
    return sharers > 1 ? limit / sharers : card->properties.totalGlobalMem;
}

static void choose_kernels(struct gpu *gpu, const struct card *card, const struct kernel_path *path)
{
    gpu->integer = gpu->device.can.cpu_products = gpu->device.can.compact_forms = path->integer;
    gpu->launch.hopper = path->own_features && card_has_hopper_kernels(card);
    gpu->launch.overlaps = path->own_features && card->architecture >= 90;
    gpu->launch.multiprocessors = card->properties.multiProcessorCount;
    /* So a Hopper card tests the portable kernels within the room that the other cards have. */
    bool narrowed = card->properties.major == 9 && !gpu->launch.hopper;
    gpu->launch.shared_limit = narrowed ? PANEL_SHARED_LIMIT : (int)card->properties.sharedMemPerBlockOptin;
    snprintf(gpu->device.description, sizeof gpu->device.description, "%.100s, %s kernels", card->properties.name,
             path->name);
}

struct device *cuda_open(const struct backend_options *options, int index, struct error *err)
{
    struct card_list cards = options->cards;
    if (!cards.count)
        cuda_cards(cards.ordinals);
    struct card card;
    const struct kernel_path *path =
        card_find(cards.ordinals[index], &card, err) ? card_path(&card, options->kernels, err) : NULL;
    if (!path)
        return NULL;

    struct gpu *gpu = xcalloc(1, sizeof *gpu);
    gpu->device = (struct device){
        .ops = &operations, .name = "cuda", .can = {.overlaps = true, .leaves = true, .step_rows = GPU_STEP_ROWS}};
    gpu->device.can.unified = card.properties.integrated;
    gpu->card = card.ordinal, gpu->capability = 10 * card.properties.major + card.properties.minor;
    gpu->kv_bits = kv_bits_of(options);
    gpu->threads = options->threads;
    gpu->spared_bytes = options->gpu_memory       ? 0
                        : gpu->device.can.unified ? system_available_memory() / 8
                        : card.has_desktop        ? DESKTOP_BYTES
                                                  : 0;
    choose_kernels(gpu, &card, path);
    gpu_name_arithmetic(gpu);
    gpu_note(gpu, kernels_prepare());
    gpu->memory_limit = memory_limit(gpu, &card, options);
    gpu->memory_used = CONTEXT_BYTES;
    gpu_note(gpu, cudaStreamCreateWithFlags(&gpu->launch.stream, cudaStreamNonBlocking));
    steps_open(gpu);
    if (gpu_check(gpu, "starting", err))
        return &gpu->device;
    close_gpu(&gpu->device);
    return NULL;
}
