#include <stdlib.h>

#include "backend/cuda/panel_memory.h"
#include "backend/cuda/upload.h"
#include "base/pool.h"

struct panel_job {
    const struct matrix_source *source;
    int stack;
    struct panel_stack panels;
    float *row_scales, *biases;
    uint8_t *staging;
    int first; /* of the stretch being packed */
};

static void pack_panel(void *context, int task, int thread)
{
    (void)thread;
    const struct panel_job *job = context;
    size_t lane = (size_t)(job->first + task) * PANEL;
    panel_stack_pack(job->source, job->stack, job->first + task, job->staging + (size_t)task * job->panels.panel_bytes,
                     job->row_scales + lane, job->biases + lane);
}

static int rows_before(const struct panel_job *job, int panel)
{
    return panel / job->panels.panel_count * (job->source->rows / job->stack) + panel % job->panels.panel_count * PANEL;
}

static void send_stretches(struct gpu *gpu, struct panel_job *job, uint8_t *memory)
{
    size_t bytes = job->panels.panel_bytes;
    for (int panels = job->stack * job->panels.panel_count, count; job->first < panels; job->first += count) {
        count = MIN((int)(STAGING_BYTES / bytes), panels - job->first);
        job->staging = upload_staging(gpu);
        pool_for(gpu->uploader->pool, count, pack_panel, job);
        upload_send(gpu, memory + (size_t)job->first * bytes, (size_t)count * bytes);
        int first_row = rows_before(job, job->first);
        if (job->source->release_rows)
            job->source->release_rows(job->source, first_row, rows_before(job, job->first + count) - first_row);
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
    struct panel_job job = {source, stack_of(weights), .panels = panel_stack_plan(source, stack_of(weights))};
    size_t panels = (size_t)job.stack * (size_t)job.panels.panel_count, bytes = panels * job.panels.panel_bytes;
    size_t scale_bytes = source->row_scales ? panels * PANEL * sizeof(float) : 0;
    size_t bias_bytes = source->bias ? panels * PANEL * sizeof(float) : 0;
    uint8_t *memory = gpu_allocate_weights(gpu, bytes + scale_bytes + bias_bytes, err);
    if (!memory)
        return false;
    job.row_scales = xcalloc(panels * PANEL, sizeof(float));
    job.biases = xcalloc(panels * PANEL, sizeof(float));
    send_stretches(gpu, &job, memory);
    job.panels.panels = memory;
    job.panels.row_scales = send_lanes(gpu, memory + bytes, job.row_scales, scale_bytes);
    job.panels.biases = send_lanes(gpu, memory + bytes + scale_bytes, job.biases, bias_bytes);
    free(job.row_scales);
    free(job.biases);
    return add_panel_part(gpu, loaded, index, job.panels, err);
}
