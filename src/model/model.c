#include "model/model.h"

#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/alloc.h"
#include "model/description.h"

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
    int own = description->layer_count - (description->has_drafter ? DRAFT_LAYERS : 0);
    bool drafts = description->has_drafter && model->backend->drafts;
    model->layer_count = drafts ? own + 2 : own;
    model->draft_layers = drafts ? model->layers + own : NULL;
    for (int i = 0; i < (drafts ? description->layer_count : own); i++) {
        struct described_layer *layer = description->layers[i];
        if (layer->spec.kind == LAYER_HEAD && (i > own || description->tied))
            layer->spec.head.tied_to = model->layers[i > own ? own - 1 : 0];
        if (layer->spec.kind == LAYER_DRAFT_INPUT)
            layer->spec.draft_input.embedding = model->layers[0];
        model->layers[i] = model->backend->ops->load_layer(model->backend, &layer->spec, err);
        if (!model->layers[i])
            return false;
        record_layer(record, layer);
        described_layer_clear(layer);
    }
    return true;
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
        .backend = backend_open(&options->backend, err),
        .layers = xcalloc((size_t)description->layer_count, sizeof *model->layers),
    };
    struct buffer record = {0};
    buffer_printf(&record, "%d %d %s", LOADER_VERSION, (int)options->quantize,
                  json_object_to_json_string(description->checkpoint->settings));
    bool loaded = model->backend && load_layers(model, description, &record, err);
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
    free(model->layers);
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
    model->backend->ops->encode(model->backend, step, model->draft_layers, DRAFT_LAYERS);
    return model_submit(model, err) && model_await(model, err);
}
