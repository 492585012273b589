#include "model/description.h"

#include <limits.h>
#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/alloc.h"
#include "base/log.h"
#include "model/dflash.h"
#include "model/draft_model.h"
#include "model/drafter.h"
#include "model/ngrams.h"

/* Settings that would change any family's arithmetic, and the values at which they do not. */
static const struct {
    struct name name;
    const char *allowed;
} neutral_settings[] = {
    {{"hidden_act", "hidden_activation"}, "silu|swish"},
    {{"attention_bias|mlp_bias", NULL}, "false"},
    {{"is_causal", "attention.causal"}, "true|1"},
    {{NULL, "pooling_type|adapters.count|attention.sliding_window|attention.max_alibi_bias"}, "0"},
    {{NULL, "attention.clamp_kqv|attention.scale|attn_logit_softcapping|final_logit_softcapping"}, "0"},
    {{NULL, "rope.scaling.yarn_log_multiplier"}, "0"},
    {{NULL, "logit_scale|embedding_scale|residual_scale"}, "0|1"},
    {{NULL, "prism.hadamard.version"}, ""},
};

static const struct family *choose_family(struct reader *reader)
{
    const char *type = setting_text(reader, NAME(NULL, "general.type"), "model");
    if (strcmp(type, "model") != 0)
        reader_fail(reader, "this file is of the type '%.40s', not a model", type);
    const char *architecture = setting_text(reader, NAME("model_type", "general.architecture"), NULL);
    struct error why;
    const struct family *family = family_find(str_from(architecture), reading_gguf(reader), &why);
    if (!family)
        reader_fail(reader, "%s", why.message);
    return family;
}

/* Roton quantises activations and keys in its own way, so a checkpoint's scales for those go unused. */
static void check_quantization(struct reader *reader)
{
    const char *method = setting_text(reader, NAME("quantization_config.quant_method", NULL), "fp8");
    if (!is_spelled(str_from(method), STR(QUANT_METHODS)))
        reader_fail(reader,
                    "its quantization_config names the method '%.40s', which Roton cannot run; use the model's "
                    "BF16 folder with --quantize, or its Q4_K_M GGUF file",
                    method);
    const char *transform = setting_under(reader, "quantization_config.transform_config.");
    if (transform)
        reader_fail(reader, "the setting %.200s rotates activations, which Roton does not do", transform);
    setting_require(reader, NAME("quantization_config.weight_block_size", NULL), "[ 128, 128 ]");
    if (!strcmp(method, "gptq"))
        setting_require(reader, NAME("quantization_config.checkpoint_format|quantization_config.format", NULL), "gptq");
    if (!strcmp(method, "awq"))
        setting_require(reader, NAME("quantization_config.version|quantization_config.format", NULL), "gemm|GEMM");
    skip_tensors(reader, NAME("/*.g_idx|/*.weight_g_idx|/*.weight_shape", NULL)); /* checked with their weights */
    skip_tensors(reader, NAME(NULL, "/*.input_scale|/*.k_scale|/*.v_scale"));
    skip_tensors(reader, NAME("/*.input_scale|/*.input_global_scale|/*.activation_scale|/*.k_scale|/*.v_scale", NULL));
}

static void check_common_settings(struct reader *reader, const struct family *family)
{
    check_quantization(reader);
    for (size_t i = 0; i < COUNT_OF(neutral_settings); i++) {
        struct str spellings = spellings_of(reader, neutral_settings[i].name);
        for (struct str spelling; next_spelling(&spellings, &spelling);) {
            char *key = xformat("%.*s", STR_ARGS(spelling));
            if (!is_spelled(spelling, spellings_of(reader, family->own_settings)))
                setting_require(reader, NAME(key, key), neutral_settings[i].allowed);
            free(key);
        }
    }
}

static void find_root(struct reader *reader)
{
    static const char *const roots[] = {"model.language_model.", "language_model.model.", "model.text_model.",
                                        "backbone.", "model."};
    for (size_t i = 0; i < COUNT_OF(roots) && !reading_gguf(reader); i++) {
        reader->root = roots[i];
        leave_blocks(reader);
        if (find_tensor(reader, embedding_name))
            return;
    }
}

/* GGUF counts the blocks of the multi-token predictor, which come last, with the model's own. */
static void count_blocks(struct reader *reader)
{
    struct json_object *types = setting(reader, NAME("layers_block_type", NULL));
    int listed = json_object_is_type(types, json_type_array) ? (int)json_object_array_length(types) : 0;
    int stored = setting_size(reader, NAME("num_hidden_layers", "block_count"), listed, MAX_BLOCKS);
    int predicting = json_object_get_int(setting(reader, NAME(NULL, "nextn_predict_layers")));
    if (predicting < 0 || predicting >= stored) {
        reader_fail(reader, "nextn_predict_layers leaves no block for the model itself");
        return;
    }
    reader->block_count = stored - predicting;
    for (int block = reader->block_count; block < stored; block++) {
        enter_block(reader, block);
        if (find_tensor(reader, NAME(NULL, "nextn.eh_proj.weight")))
            skip_tensors(reader, NAME(NULL, "*"));
    }
    leave_blocks(reader);
}

static void add_layers(struct reader *reader, const struct family *family)
{
    add_embedding(reader);
    for (int block = 0; block < reader->block_count && !reader->failed; block++) {
        enter_block(reader, block);
        family->add_block(reader);
    }
    leave_blocks(reader);
    add_head(reader);
    if (family->finish)
        family->finish(reader);
}

static void refuse_leftovers(struct reader *reader, const char *whole)
{
    const struct tensor_list *tensors = &reader->checkpoint->tensors;
    for (size_t i = 0; i < tensors->count; i++)
        if (!reader->taken[i])
            reader_fail(reader, "tensor %s is no part of %s as Roton runs it, and ignoring it could change the replies",
                        tensors->items[i].name, whole);
}

static void free_layer(struct described_layer *layer)
{
    for (int i = 0; i < layer->matrix_count; i++)
        stored_matrix_free(layer->matrices[i].stored);
    for (int i = 0; i < layer->vector_count; i++)
        free(layer->vectors[i].values);
    free(layer->derived);
    if (layer->spec.kind == LAYER_NGRAM)
        ngram_table_free(layer->spec.ngram.table);
    free(layer);
}

static void free_layers_from(struct description *description, int first)
{
    while (description->layer_count > first)
        free_layer(description->layers[--description->layer_count]);
}

/* The model runs without it, so one that cannot be read is only left out. */
static void try_drafter(struct reader *reader, const struct family *family)
{
    struct description *description = reader->description;
    int own_layers = description->layer_count;
    add_drafter(reader, family);
    if (!reader->failed)
        return;
    log_warning("the model's multi-token predictor is not used: %s", reader->err->message);
    reader->failed = false;
    free_layers_from(description, own_layers);
}

static struct description *read_description(const char *path, const struct model_options *options, struct error *err);

static bool read_draft_model(struct description *description, const struct model_options *options, struct error *err)
{
    struct model_options own = {.quantize = options->drafter_quantize};
    if (!(description->draft_model = read_description(options->drafter, &own, err)))
        error_prefix(err, "the drafter");
    else if (!draft_model_fit(description->draft_model, description->vocabulary, err))
        error_prefix(err, "the drafter %s", options->drafter);
    else
        return true;
    return false;
}

/* Reads it into the model's description. */
static bool read_block_drafter(struct reader *reader, const struct reader *model)
{
    if (model->streams)
        return failure(model->err, "a DFlash drafter cannot read a model with several residual streams");
    reader->taken = xcalloc(reader->checkpoint->tensors.count, sizeof(bool));
    check_quantization(reader);
    add_dflash(reader, model->block_count);
    refuse_leftovers(reader, "a DFlash drafter");
    free(reader->taken);
    if (reader->failed)
        error_prefix(model->err, "the drafter %s", reader->checkpoint->path);
    return !reader->failed;
}

static bool read_drafter(const struct reader *model, const struct model_options *options)
{
    struct checkpoint *checkpoint = checkpoint_open(options->drafter, model->err);
    if (!checkpoint)
        return false;
    struct reader reader = {
        .description = model->description,
        .checkpoint = checkpoint,
        .quantize = options->drafter_quantize,
        .root = "",
        .err = model->err,
    };
    if (is_dflash(&reader)) {
        model->description->drafter_checkpoint = checkpoint;
        return read_block_drafter(&reader, model);
    }
    checkpoint_close(checkpoint);
    return read_draft_model(model->description, options, model->err);
}

static void add_decoder(struct reader *reader, const struct family *family)
{
    struct description *description = reader->description;
    description->hidden = setting_size(reader, NAME("hidden_size", "embedding_length"), 0, MAX_WIDTH);
    description->max_context = setting_size(reader, NAME("max_position_embeddings", "context_length"), 0, INT_MAX / 2);
    reader->epsilon = (float)setting_positive(reader, NAME("rms_norm_eps", "attention.layer_norm_rms_epsilon"), 1e-6);
    find_root(reader);
    count_blocks(reader);
    family->prepare(reader);
    check_common_settings(reader, family);
    add_layers(reader, family);
}

static void describe(struct reader *reader, const struct model_options *options)
{
    const struct family *family = choose_family(reader);
    if (!family)
        return;
    struct description *description = reader->description;
    description->family = family->name;
    if (family->add_encoder) {
        check_quantization(reader);
        family->add_encoder(reader);
    } else {
        add_decoder(reader, family);
    }
    refuse_leftovers(reader, family->name);
    if (options->drafter && description->pooling)
        reader_fail(reader, "it generates no text, so it takes no drafter");
    if (reader->failed)
        return;
    if (options->drafter)
        reader->failed = !read_drafter(reader, options);
    else if (options->mtp && !description->pooling)
        try_drafter(reader, family);
    description->quantized_any = reader->quantized_any;
}

static struct description *read_description(const char *path, const struct model_options *options, struct error *err)
{
    struct checkpoint *checkpoint = checkpoint_open(path, err);
    if (!checkpoint)
        return NULL;
    struct description *description = xcalloc(1, sizeof *description);
    description->checkpoint = checkpoint;
    struct reader reader = {
        .description = description,
        .checkpoint = checkpoint,
        .quantize = options->quantize,
        .root = "",
        .taken = xcalloc(checkpoint->tensors.count, sizeof(bool)),
        .err = err,
    };
    describe(&reader, options);
    free(reader.taken);
    if (!reader.failed)
        return description;
    error_prefix(err, "%s", path);
    description_free(description);
    return NULL;
}

struct description *description_read(const char *path, const struct model_options *options, struct error *err)
{
    struct description *description = read_description(path, options, err);
    if (description && !options->drafter && options->quantize != QUANTIZE_NONE && !description->quantized_any)
        log_warning("--quantize has no effect: it takes float weights in rows of a multiple of 32, and there are none");
    return description;
}

struct graph description_lower(const struct description *description, struct capabilities can)
{
    const struct description *draft = description->draft_model;
    int own = description->layer_count, count = own + (draft ? draft->layer_count : 0);
    const struct layer_spec **specs = xcalloc((size_t)count, sizeof(struct layer_spec *));
    for (int i = 0; i < count; i++)
        specs[i] = &(i < own ? description->layers[i] : draft->layers[i - own])->spec;
    bool encoder = description->pooling && !description->pooling->causal;
    bool tower = count && specs[0]->kind == LAYER_PATCHES;
    struct graph graph = tower ? lower_tower(specs, count) : (encoder ? lower_encoder : lower_model)(specs, count, can);
    free(specs);
    return graph;
}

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

void description_record(const struct description *description, struct buffer *record)
{
    for (int i = 0; i < description->layer_count; i++)
        record_layer(record, description->layers[i]);
    if (description->draft_model) {
        buffer_printf(record, "%s", json_object_to_json_string(description->draft_model->checkpoint->settings));
        description_record(description->draft_model, record);
    }
}

void description_free(struct description *description)
{
    if (!description)
        return;
    free_layers_from(description, 0);
    free(description->layers);
    description_free(description->draft_model);
    quantize_cache_close(description->quantize_cache);
    block_drafting_free(description->blocks);
    pooling_free(description->pooling);
    checkpoint_close(description->checkpoint);
    checkpoint_close(description->drafter_checkpoint);
    free(description);
}
