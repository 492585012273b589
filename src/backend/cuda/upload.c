#include "backend/cuda/upload.h"

#include <stdlib.h>

#include "base/pool.h"

static bool start_uploader(struct gpu *gpu, struct error *err)
{
    if (gpu->uploader)
        return true;
    struct uploader *u = gpu->uploader = xcalloc(1, sizeof *u);
    for (int i = 0; i < 2; i++) {
        gpu_note(gpu, cudaMallocHost((void **)&u->staging[i], STAGING_BYTES));
        gpu_note(gpu, cudaEventCreateWithFlags(&u->sent[i], cudaEventDisableTiming));
    }
    if (gpu_check(gpu, "preparing to load weights", err) && (u->pool = pool_new(gpu->threads, err)))
        return true;
    upload_finish(gpu);
    return false;
}

void upload_finish(struct gpu *gpu)
{
    struct uploader *u = gpu->uploader;
    if (!u)
        return;
    gpu_note(gpu, cudaStreamSynchronize(gpu->launch.stream));
    for (int i = 0; i < 2; i++) {
        cudaFreeHost(u->staging[i]);
        if (u->sent[i])
            cudaEventDestroy(u->sent[i]);
    }
    if (u->pool)
        pool_free(u->pool);
    free(u);
    gpu->uploader = NULL;
}

uint8_t *upload_staging(struct gpu *gpu)
{
    struct uploader *u = gpu->uploader;
    gpu_note(gpu, cudaEventSynchronize(u->sent[u->next]));
    return u->staging[u->next];
}

void upload_send(struct gpu *gpu, void *to, size_t bytes)
{
    struct uploader *u = gpu->uploader;
    gpu_note(gpu, cudaMemcpyAsync(to, u->staging[u->next], bytes, cudaMemcpyHostToDevice, gpu->launch.stream));
    gpu_note(gpu, cudaEventRecord(u->sent[u->next], gpu->launch.stream));
    u->next ^= 1;
}

static bool upload_matrices(struct gpu *gpu, const struct weights *weights, struct gpu_weights *loaded,
                            struct error *err)
{
    for (int first = 0, end; first < weights->count; first = end) {
        for (end = first; end < weights->count && !(gpu->integer && layouts[weights->matrices[end].layout].block);)
            end++;
        if (!(end == first ? upload_panels(gpu, weights, end++, loaded, err)
                           : upload_fragments(gpu, weights, first, end - first, loaded, err)))
            return false;
    }
    return gpu_check(gpu, "loading weights", err);
}

void *upload_weights(struct device *device, const struct weights *weights, struct error *err)
{
    struct weights all = *weights;
    if (all.dot)
        all.matrices[all.count++] = dot_matrix(weights);
    struct gpu_weights *loaded = xcalloc(1, sizeof *loaded);
    if (start_uploader(gpu_of(device), err) && upload_matrices(gpu_of(device), &all, loaded, err))
        return loaded;
    free(loaded);
    return NULL;
}

const float *upload_vector(struct device *device, struct vector vector, struct error *err)
{
    struct gpu *gpu = gpu_of(device);
    size_t bytes = (size_t)vector.count * sizeof(float), padded = ROUND_UP(bytes, PART_ROWS * sizeof(float));
    float *memory = gpu_allocate_weights(gpu, padded, err);
    if (!memory)
        return NULL;
    gpu_note(gpu, cudaMemsetAsync(memory, 0, padded, gpu->launch.stream));
    gpu_note(gpu, cudaMemcpyAsync(memory, vector.values, bytes, cudaMemcpyHostToDevice, gpu->launch.stream));
    return gpu_check(gpu, "loading weights", err) ? memory : NULL;
}
