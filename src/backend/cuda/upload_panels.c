#include "backend/cpu/panel_packing.h"
#include "backend/cuda/panel_memory.h"
#include "backend/cuda/upload.h"

static void send_stretches(struct gpu *gpu, struct panel_packing *job, uint8_t *memory)
{
    size_t bytes = job->sizes.panel_bytes;
    while (job->packed < job->total) {
        int first = job->packed, count = MIN((int)(STAGING_BYTES / bytes), job->total - first);
        panel_packing_next(job, count, upload_staging(gpu), gpu->uploader->pool);
        upload_send(gpu, memory + (size_t)first * bytes, (size_t)count * bytes);
    }
}

static const float *send_lanes(struct gpu *gpu, uint8_t *to, const float *lanes, size_t bytes)
{
    if (bytes)
        gpu_note(gpu, cudaMemcpyAsync(to, lanes, bytes, cudaMemcpyHostToDevice, gpu->launch.stream));
    return bytes ? (const float *)to : NULL;
}

bool upload_panels(struct gpu *gpu, const struct weights *weights, int index, struct gpu_weights *loaded,
                   struct error *err)
{
    const struct matrix_source *source = &weights->matrices[index];
    struct panel_packing job = panel_packing_start(source, stack_of(weights));
    struct panel_stack stack = job.sizes;
    size_t panels = (size_t)job.total, bytes = panels * stack.panel_bytes;
    size_t scale_bytes = source->row_scales ? panels * PANEL * sizeof(float) : 0;
    size_t bias_bytes = source->bias ? panels * PANEL * sizeof(float) : 0;
    uint8_t *memory = gpu_allocate_weights(gpu, bytes + scale_bytes + bias_bytes, err);
    if (memory) {
        send_stretches(gpu, &job, memory);
        stack.panels = memory;
        stack.row_scales = send_lanes(gpu, memory + bytes, job.row_scales, scale_bytes);
        stack.biases = send_lanes(gpu, memory + bytes + scale_bytes, job.biases, bias_bytes);
    }
    panel_packing_free(&job);
    return memory && add_panel_part(gpu, loaded, index, stack, err);
}
