/* Uploads weights as the CPU's panels. */
#include <stdlib.h>

#include "backend/cpu/panel_packing.h"
#include "backend/vulkan/internal.h"

static bool take_room(struct vulkan *v, size_t bytes, bool on_host, struct place *place, struct error *err)
{
    v->device.weight_bytes += on_host ? 0 : bytes;
    return memory_for_weights(&v->memory, bytes, on_host, place, err);
}

static bool upload_words(struct vulkan *v, const void *words, size_t count, uint64_t *address, struct error *err)
{
    struct place place;
    if (!take_room(v, count * sizeof(uint32_t), false, &place, err))
        return false;
    commands_upload(&v->commands, place, words, count * sizeof(uint32_t));
    *address = place.address;
    return true;
}

/* In the order that shaders/compact.glsl reads. A form with a grid has only one layout. */
static bool upload_grid(struct vulkan *v, struct loaded_matrix *matrix, struct error *err)
{
    const struct compact *form = matrix->form;
    uint64_t *address = &v->grids[form - compacts];
    if ((matrix->grid = *address))
        return true;
    const int8_t *table = code_tables[layouts[matrix->layout].table];
    int columns = form->point_columns << form->index_bits;
    int8_t *bytes = xcalloc((size_t)columns, 2);
    for (int i = 0; i < columns; i++) {
        int size = form->grid[i / form->point_columns] >> i % form->point_columns * form->size_bits;
        int code = form->offset + (size & ((1 << form->size_bits) - 1));
        bytes[i / 4 * 8 + i % 4] = table[code], bytes[i / 4 * 8 + 4 + i % 4] = table[code ^ 15];
    }
    bool uploaded = upload_words(v, bytes, (size_t)columns / 2, address, err);
    matrix->grid = *address;
    free(bytes);
    return uploaded;
}

static bool upload_packed(struct vulkan *v, struct panel_packing *job, bool on_host, struct loaded_matrix *matrix,
                          struct error *err)
{
    const struct matrix_source *source = job->source;
    size_t bytes = job->sizes.panel_bytes, panels = (size_t)job->total;
    struct place place;
    if (bytes > v->commands.staging.bytes)
        return failure(err, "a matrix of %d columns is too wide for the Vulkan back end", source->columns);
    if (!take_room(v, panels * bytes, on_host, &place, err))
        return false;
    *matrix = (struct loaded_matrix){place.address, .layout = source->layout, source->compact, job->sizes.panel_count,
                                     (int)bytes};
    while (job->packed < job->total) {
        size_t first = (size_t)job->packed, count = MIN(v->commands.staging.bytes / bytes, panels - first);
        uint8_t *staging = commands_stage(&v->commands, place_after(place, first * bytes), count * bytes);
        panel_packing_next(job, (int)count, staging, v->packers);
    }
    return (!source->compact || !source->compact->grid || upload_grid(v, matrix, err)) &&
           (!source->row_scales || upload_words(v, job->row_scales, panels * PANEL, &matrix->row_scales, err)) &&
           (!source->bias || upload_words(v, job->biases, panels * PANEL, &matrix->biases, err));
}

static bool upload_matrix(struct vulkan *v, const struct weights *weights, struct matrix_source source,
                          struct loaded_matrix *matrix, struct error *err)
{
    struct panel_packing job = panel_packing_start(&source, stack_of(weights));
    bool uploaded = upload_packed(v, &job, weights->offloaded, matrix, err);
    panel_packing_free(&job);
    return uploaded;
}

void *vulkan_load_weights(struct device *device, const struct weights *weights, struct error *err)
{
    struct vulkan *v = vulkan_of(device);
    if (!v->packers && !(v->packers = pool_new(v->threads, err)))
        return NULL;
    struct loaded_weights loaded = {.count = weights->count + (weights->dot != NULL)};
    for (int i = 0; i < loaded.count; i++)
        if (!upload_matrix(v, weights, i < weights->count ? weights->matrices[i] : dot_matrix(weights),
                           &loaded.matrices[i], err))
            return NULL;
    return driver_check(&v->driver, "loading the weights", err) ? xmemdup(&loaded, 1, sizeof loaded) : NULL;
}

/* The pointer is a device address. */
const float *vulkan_load_vector(struct device *device, struct vector vector, struct error *err)
{
    uint64_t address;
    return upload_words(vulkan_of(device), vector.values, (size_t)vector.count, &address, err)
               ? (const float *)(uintptr_t)address
               : NULL;
}
