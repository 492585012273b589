#include "model/model.h"

#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/alloc.h"
#include "base/system.h"
#include "cache/disk_folder.h"
#include "model/block_drafting.h"
#include "model/description.h"
#include "model/draft_model.h"
#include "runtime/devices.h"
#include "runtime/placement.h"

/* Raise it when the same files and options come to give other weights, so that stored states are not reused. */
enum { LOADER_VERSION = 1 };

static struct quantize_cache *open_quantize_cache(const char *path, const struct model_options *options)
{
    struct error ignored; /* without a folder, the weights are quantised at each start */
    char *folder = folder_choose(options->cache_dir, &ignored), *whole = realpath(path, NULL);
    char *name = xformat("%d %s", (int)options->quantize, whole ? whole : path);
    struct quantize_cache *cache = folder ? quantize_cache_open(folder, name, LOADER_VERSION) : NULL;
    free(name);
    free(whole);
    free(folder);
    return cache;
}

static void keep_quantized(struct description *description, const struct model_options *options)
{
    struct quantize_cache **cache = &description->quantize_cache;
    for (int i = 0; i < description->layer_count; i++) {
        const struct described_layer *layer = description->layers[i];
        for (const struct layer_matrix *m = layer->matrices; m < layer->matrices + layer->matrix_count; m++) {
            if (m->source->context != &m->original)
                continue;
            if (!*cache && !(*cache = open_quantize_cache(description->checkpoint->path, options)))
                return;
            quantize_cache_wrap(*cache, m->source, m->stored);
        }
    }
}

static bool open_backend(struct model *model, struct description *description, const struct model_options *options,
                         struct error *err)
{
    struct device *device = device_open(&options->backend, err);
    if (!device)
        return false;
    struct graph graph = description_lower(description, device->can);
    struct placement_limits limits = {
        .host_bytes = options->host_memory ? options->host_memory : system_available_memory(),
        .context = options->context,
        .max_context = description->max_context,
        .kv_bits = options->backend.kv_bits,
        .spills = options->spills,
    };
    if (!(device = device_fit(device, &graph, &options->backend, &limits, err))) {
        graph_free(&graph);
        return false;
    }
    model->description = placement_plan(&graph, limits).pages_experts || description->reads_files ? description : NULL;
    if (device_yields_to_cpu(device, &graph, &options->backend)) {
        struct model_options on_cpu = *options;
        on_cpu.backend.name = "cpu", on_cpu.backend.kernels = NULL;
        device_close(device);
        graph_free(&graph);
        return open_backend(model, description, &on_cpu, err);
    }
    model->has_drafter = graph.programs[PROGRAM_DRAFT].first < graph.programs[PROGRAM_DRAFT].end;
    model->backend = runtime_open(device, &graph, &options->backend, err);
    return model->backend;
}

static bool load_described(struct model *model, struct description *description, const struct model_options *options,
                           struct error *err)
{
    *model = (struct model){
        .family = description->family,
        .vocabulary = description->vocabulary,
        .hidden = description->hidden * MAX(description->layers[0]->spec.streams.count, 1),
        .embedding_width = description->hidden,
        .grid_positions = description->grid_positions,
        .max_context = description->max_context,
        .parameters = description->parameters,
        .blocks = description->blocks,
        .task = task_of(description->pooling),
        .pooling = description->pooling,
    };
    description->blocks = NULL;
    if (description->draft_model)
        model->draft_model =
            draft_model_has_state(description->draft_model) ? DRAFT_MODEL_WITH_STATE : DRAFT_MODEL_WITHOUT_STATE;
    struct buffer record = {0};
    buffer_printf(&record, "%d %d %s", LOADER_VERSION, (int)options->quantize,
                  json_object_to_json_string(description->checkpoint->settings));
    if (description->drafter_checkpoint)
        buffer_printf(&record, "%s", json_object_to_json_string(description->drafter_checkpoint->settings));
    bool loaded = open_backend(model, description, options, err);
    description->pooling = NULL;
    if (loaded)
        description_record(description, &record);
    XXH128_hash_t hash = XXH3_128bits(record.data, record.length);
    model->fingerprint[0] = hash.low64;
    model->fingerprint[1] = hash.high64;
    buffer_free(&record);
    return loaded;
}

struct model *model_load(const char *path, const struct model_options *options, struct error *err)
{
    struct description *description = description_read(path, options, err);
    if (description && !options->may_pool && !task_check(task_of(description->pooling), TASK_GENERATE, err)) {
        description_free(description);
        return NULL;
    }
    if (!description)
        return NULL;
    if (options->keep_quantized)
        keep_quantized(description, options);
    if (options->keep_quantized && description->draft_model)
        keep_quantized(description->draft_model,
                       &(struct model_options){.quantize = options->drafter_quantize, .cache_dir = options->cache_dir});
    struct model *model = xcalloc(1, sizeof *model);
    bool loaded = load_described(model, description, options, err);
    if (!model->description)
        description_free(description);
    if (loaded)
        return model;
    model_free(model);
    return NULL;
}

void model_free(struct model *model)
{
    if (!model)
        return;
    if (model->backend)
        model->backend->ops->close(model->backend);
    description_free(model->description);
    block_drafting_free(model->blocks);
    pooling_free(model->pooling);
    free(model);
}

void model_encode(struct model *model, struct step *step)
{
    model->backend->ops->encode(model->backend, step, PROGRAM_STEP);
}

bool model_submit(struct model *model, struct error *err)
{
    return model->backend->ops->submit(model->backend, err);
}

bool model_await(struct model *model, struct error *err)
{
    return model->backend->ops->await(model->backend, err);
}

bool model_run(struct model *model, struct step *step, struct error *err)
{
    model_encode(model, step);
    return model_submit(model, err) && model_await(model, err);
}

bool model_queue_drafter(struct model *model, struct step *step, struct error *err)
{
    model->backend->ops->encode(model->backend, step, PROGRAM_DRAFT);
    return model_submit(model, err);
}

bool model_run_drafter(struct model *model, struct step *step, struct error *err)
{
    return model_queue_drafter(model, step, err) && model_await(model, err);
}
