/* Uploads weights as the CPU's panels. */
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/panel_stack.h"
#include "backend/vulkan/internal.h"
#include "base/pool.h"

struct packing {
    struct matrix_source source;
    int stack;
    struct panel_stack sizes;
    float *row_scales, *biases;
    uint8_t *staging;
    int first; /* the panel that starts it */
};

static void pack_task(void *context, int task, int thread)
{
    (void)thread;
    const struct packing *job = context;
    size_t lane = (size_t)(job->first + task) * PANEL;
    panel_stack_pack(&job->source, job->stack, job->first + task, job->staging + (size_t)task * job->sizes.panel_bytes,
                     job->row_scales + lane, job->biases + lane);
}

static int rows_before(const struct packing *job, int panel)
{
    return panel / job->sizes.panel_count * (job->source.rows / job->stack) + panel % job->sizes.panel_count * PANEL;
}

static bool take_room(struct vulkan *v, size_t bytes, bool on_host, struct place *place, struct error *err)
{
    v->device.weight_bytes += on_host ? 0 : bytes;
    return memory_for_weights(&v->memory, bytes, on_host, place, err);
}

static bool upload_floats(struct vulkan *v, const float *values, size_t count, uint64_t *address, struct error *err)
{
    struct place place;
    if (!take_room(v, count * sizeof *values, false, &place, err))
        return false;
    commands_upload(&v->commands, place, values, count * sizeof *values);
    *address = place.address;
    return true;
}

static bool upload_matrix(struct vulkan *v, const struct weights *weights, const struct matrix_source *source,
                          struct loaded_matrix *matrix, struct error *err)
{
    struct packing job = {*source, .stack = stack_of(weights)};
    job.source.compact = NULL; /* kernels read only the ordinary panels */
    job.sizes = panel_stack_plan(&job.source, job.stack);
    size_t bytes = job.sizes.panel_bytes, panels = (size_t)job.stack * (size_t)job.sizes.panel_count;
    struct place place;
    if (bytes > v->commands.staging.bytes)
        return failure(err, "a matrix of %d columns is too wide for the Vulkan back end", source->columns);
    if (!take_room(v, panels * bytes, weights->offloaded, &place, err))
        return false;
    *matrix = (struct loaded_matrix){place.address, .layout = source->layout, job.sizes.panel_count, (int)bytes};
    job.row_scales = xcalloc(panels * PANEL, sizeof(float));
    job.biases = xcalloc(panels * PANEL, sizeof(float));
    for (int count; job.first < (int)panels; job.first += count) {
        count = (int)MIN(v->commands.staging.bytes / bytes, panels - (size_t)job.first);
        job.staging =
            commands_stage(&v->commands, place_after(place, (size_t)job.first * bytes), (size_t)count * bytes);
        pool_for(v->packers, count, pack_task, &job);
        int first_row = rows_before(&job, job.first);
        if (source->release_rows)
            source->release_rows(source, first_row, rows_before(&job, job.first + count) - first_row);
    }
    bool uploaded =
        (!source->row_scales || upload_floats(v, job.row_scales, panels * PANEL, &matrix->row_scales, err)) &&
        (!source->bias || upload_floats(v, job.biases, panels * PANEL, &matrix->biases, err));
    free(job.row_scales);
    free(job.biases);
    return uploaded;
}

static void read_dot(const struct matrix_source *source, int row, struct matrix_row *out)
{
    (void)row;
    memcpy(out->codes, source->context, (size_t)source->columns * sizeof(float));
}

void *vulkan_load_weights(struct device *device, const struct weights *weights, struct error *err)
{
    struct vulkan *v = vulkan_of(device);
    if (!v->packers && !(v->packers = pool_new(v->threads, err)))
        return NULL;
    struct loaded_weights loaded = {.count = weights->count + (weights->dot != NULL)};
    struct matrix_source dot = {1, weights->matrices[0].columns, LAYOUT_F32, read_dot, .context = weights->dot};
    for (int i = 0; i < loaded.count; i++)
        if (!upload_matrix(v, weights, i < weights->count ? &weights->matrices[i] : &dot, &loaded.matrices[i], err))
            return NULL;
    return driver_check(&v->driver, "loading the weights", err) ? xmemdup(&loaded, 1, sizeof loaded) : NULL;
}

/* The pointer is a device address. */
const float *vulkan_load_vector(struct device *device, struct vector vector, struct error *err)
{
    uint64_t address;
    return upload_floats(vulkan_of(device), vector.values, (size_t)vector.count, &address, err)
               ? (const float *)(uintptr_t)address
               : NULL;
}
