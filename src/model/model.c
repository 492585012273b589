#include "model/model.h"

#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "backend/split.h"
#include "base/alloc.h"
#include "base/system.h"
#include "model/block_drafting.h"
#include "model/placement.h"

/* Raise it when the same files and options come to give other weights, so that stored states are not reused. */
enum { LOADER_VERSION = 1 };

/* The fingerprint is a hash of this text: the settings, and a hash of each vector and matrix in turn. */
static void record_layer(struct buffer *record, const struct described_layer *layer)
{
    for (int i = 0; i < layer->vector_count; i++) {
        uint64_t hash = XXH3_64bits(layer->vectors[i].values, layer->vectors[i].count * sizeof(float));
        buffer_append(record, &hash, sizeof hash);
    }
    for (int i = 0; i < layer->matrix_count; i++) {
        uint64_t hash = stored_matrix_finish(layer->matrices[i].stored);
        buffer_append(record, &hash, sizeof hash);
    }
}

static bool load_layers(struct model *model, struct description *description, struct buffer *record, struct error *err)
{
    const struct layer *head_table = NULL;
    for (int i = 0; i < description->layer_count; i++) {
        struct described_layer *described = description->layers[i];
        struct layer_spec *spec = &described->spec;
        if (spec->kind == LAYER_HEAD)
            spec->head.tied_to = head_table;
        if (spec->kind == LAYER_DRAFT_INPUT)
            spec->draft_input.embedding = model->layers[0];
        struct layer *layer = model->backend->ops->load_layer(model->backend, spec, err);
        if (!layer)
            return false;
        if (spec->kind == LAYER_HEAD || (spec->kind == LAYER_EMBEDDING && description->tied))
            head_table = layer;
        if (described->uses & IN_STEPS)
            model->layers[model->layer_count++] = layer;
        if (described->uses & IN_DRAFTING)
            model->draft_layers[model->draft_layer_count++] = layer;
        record_layer(record, described);
        if (spec->kind != LAYER_EXPERTS || !spec->experts.paging_bytes)
            described_layer_clear(described);
    }
    return true;
}

static bool open_backend(struct model *model, struct description *description, const struct model_options *options,
                         struct error *err)
{
    struct backend *backend = model->backend = backend_open(&options->backend, err);
    if (!backend)
        return false;
    struct memories free_bytes = {
        .gpu = backend->host_memory ? 0 : MAX(backend->ops->free_bytes(backend), 1),
        .host = options->host_memory ? options->host_memory : system_available_memory(),
    };
    struct placement placement = placement_plan(description, free_bytes, options);
    model->description = placement.pages_experts ? description : NULL;
    if (placement.cpu_layers)
        model->backend = split_open(backend, &options->backend, err);
    return model->backend;
}

static bool load_described(struct model *model, struct description *description, const struct model_options *options,
                           struct error *err)
{
    *model = (struct model){
        .family = description->family,
        .vocabulary = description->vocabulary,
        .hidden = description->hidden,
        .max_context = description->max_context,
        .parameters = description->parameters,
        .layers = xcalloc((size_t)description->layer_count, sizeof *model->layers),
        .draft_layers = xcalloc((size_t)description->layer_count, sizeof *model->layers),
        .blocks = description->blocks,
    };
    description->blocks = NULL;
    struct buffer record = {0};
    buffer_printf(&record, "%d %d %s", LOADER_VERSION, (int)options->quantize,
                  json_object_to_json_string(description->checkpoint->settings));
    if (description->drafter_checkpoint)
        buffer_printf(&record, "%s", json_object_to_json_string(description->drafter_checkpoint->settings));
    bool loaded = open_backend(model, description, options, err) && load_layers(model, description, &record, err);
    XXH128_hash_t hash = XXH3_128bits(record.data, record.length);
    model->fingerprint[0] = hash.low64;
    model->fingerprint[1] = hash.high64;
    buffer_free(&record);
    return loaded;
}

struct model *model_load(const char *path, const struct model_options *options, struct error *err)
{
    struct description *description = description_read(path, options, err);
    if (!description)
        return NULL;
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
    free(model->layers);
    free(model->draft_layers);
    free(model);
}

void model_encode(struct model *model, struct step *step)
{
    model->backend->ops->encode(model->backend, step, model->layers, model->layer_count);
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

bool model_run_drafter(struct model *model, struct step *step, struct error *err)
{
    model->backend->ops->encode(model->backend, step, model->draft_layers, model->draft_layer_count);
    return model_submit(model, err) && model_await(model, err);
}
