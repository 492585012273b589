#include <stdlib.h>

#include "backend/cuda/layers.h"
#include "backend/cuda/upload.h"

static void need(int *width, int floats)
{
    *width = MAX(*width, floats);
}

static const struct input_buffer *input_buffer(struct device *device, enum layer_kind writer, int width,
                                               struct error *err)
{
    for (int i = 0; i < device->input_count; i++)
        if (device->inputs[i].writer == writer && device->inputs[i].width == width)
            return &device->inputs[i];
    if (device->input_count == MAX_INPUT_BUFFERS) {
        error_set(err, ERROR_FAILED, "the CUDA back end takes layers of at most %d sizes", MAX_INPUT_BUFFERS);
        return NULL;
    }
    device->inputs[device->input_count] = (struct input_buffer){.writer = writer, .width = width};
    return &device->inputs[device->input_count++];
}

static bool load_single(struct device *device, const struct matrix_source *source, struct packed_matrix *matrix,
                        struct error *err)
{
    int first_rows[MAX_PARTS];
    return upload_matrix(device, &(struct matrix_recipe){{source}, 1, false}, matrix, first_rows, err);
}

/* An output projection has too few rows to keep the device busy in a step of few rows, so its sums are cut. */
static bool load_output(struct device *device, struct device_layer *layer, const struct matrix_source *source,
                        struct error *err)
{
    enum { BUSY_ROWS = 16384 };
    struct packed_matrix *output = &layer->output;
    if (!load_single(device, source, output, err))
        return false;
    output->segments =
        MAX(1, MIN(MIN(DIVIDE_UP(BUSY_ROWS, output->rows), output->blocks / 2), knob("SEG", MAX_SEGMENTS)));
    layer->inner = input_buffer(device, layer->base.kind, source->columns, err);
    return layer->inner;
}

static size_t claim_slot_bytes(struct device *device, enum slot_kind kind, size_t bytes)
{
    device->base.slot_bytes[kind] += bytes;
    return device->base.slot_bytes[kind] - bytes;
}

static bool load_attention(struct device *device, struct device_layer *layer, const struct attention_spec *spec,
                           struct error *err)
{
    int size = spec->head_size, group = spec->heads / spec->kv_heads;
    /* Enough splits that one deep row fills a large card. */
    int max_splits = MAX(16, MIN(128 / spec->kv_heads, 64));
    if (size != 64 && size != 128 && size != 256)
        return failure(err, "the CUDA back end takes attention heads of 64, 128 or 256, not %d; use --backend cpu",
                       size);
    if (device->attention.group && (device->attention.group != group || device->attention.max_splits != max_splits))
        return failure(err, "the CUDA back end needs the same head counts in every attention layer; use --backend cpu");
    device->attention.group = group;
    device->attention.max_splits = max_splits;

    struct attention_args *args = &layer->attention;
    struct matrix_recipe recipe = {{&spec->query, &spec->key, &spec->value}, 3, false};
    int first_rows[MAX_PARTS];
    if (!upload_matrix(device, &recipe, &layer->input, first_rows, err))
        return false;
    *args = (struct attention_args){
        .heads = spec->heads,
        .kv_heads = spec->kv_heads,
        .head_size = size,
        .rotary_pairs = spec->rotary_pairs,
        .max_splits = max_splits,
        .gated = spec->gated,
        .epsilon = layer->epsilon,
        .stride = layer->input.rows,
        .key_offset = first_rows[1],
        .value_offset = first_rows[2],
    };
    layer->slot_offset =
        claim_slot_bytes(device, SLOT_PAGE, (size_t)spec->kv_heads * 2 * PAGE_TOKENS * size * sizeof(uint16_t));
    need(&device->widths.projected, args->stride);
    need(&device->widths.queries, spec->heads * size / 2);
    need(&device->widths.partial, spec->heads * max_splits * (size + PARTIAL_EXTRA));
    return upload_vector(device, spec->query_norm, size, &args->query_norm, err) &&
           upload_vector(device, spec->key_norm, size, &args->key_norm, err) &&
           upload_vector(device, spec->frequencies, spec->rotary_pairs, &args->frequencies, err) &&
           load_output(device, layer, &spec->output, err);
}

static bool load_delta_net(struct device *device, struct device_layer *layer, const struct delta_net_spec *spec,
                           struct error *err)
{
    if (spec->key_size != DELTA_SIZE || spec->value_size != DELTA_SIZE || spec->conv_taps != CONV_TAPS)
        return failure(err,
                       "the CUDA back end takes DeltaNet heads of %d with %d convolution taps, not %d by %d with "
                       "%d; use --backend cpu",
                       DELTA_SIZE, CONV_TAPS, spec->key_size, spec->value_size, spec->conv_taps);
    struct delta_net_args *args = &layer->delta_net;
    struct matrix_recipe recipe = {{&spec->qkv, &spec->gate, &spec->beta, &spec->alpha}, 4, false};
    int first_rows[MAX_PARTS], heads = spec->value_heads;
    if (!upload_matrix(device, &recipe, &layer->input, first_rows, err))
        return false;
    *args = (struct delta_net_args){
        .key_heads = spec->key_heads,
        .value_heads = heads,
        .heads_tiled = spec->heads_tiled,
        .epsilon = layer->epsilon,
        .stride = layer->input.rows,
        .gate_offset = first_rows[1],
        .beta_offset = first_rows[2],
        .alpha_offset = first_rows[3],
    };
    layer->slot_offset = claim_slot_bytes(device, SLOT_STATE, (size_t)heads * DELTA_STATE_FLOATS * sizeof(float));
    need(&device->widths.projected, args->stride);
    need(&device->widths.prepared, spec->qkv.rows + 4 * heads);
    need(&device->widths.scanned, heads * DELTA_SIZE);
    return upload_vector(device, spec->conv, spec->qkv.rows * CONV_TAPS, &args->conv, err) &&
           upload_vector(device, spec->decay_rate, heads, &args->decay_rate, err) &&
           upload_vector(device, spec->alpha_bias, heads, &args->alpha_bias, err) &&
           upload_vector(device, spec->output_norm, DELTA_SIZE, &args->output_norm, err) &&
           load_output(device, layer, &spec->output, err);
}

static bool load_gated_ffn(struct device *device, struct device_layer *layer, const struct gated_ffn_spec *spec,
                           struct error *err)
{
    struct matrix_recipe recipe = {{&spec->gate, &spec->up}, 2, spec->gate.layout == spec->up.layout};
    int first_rows[MAX_PARTS];
    if (!upload_matrix(device, &recipe, &layer->input, first_rows, err))
        return false;
    if (!recipe.paired) {
        layer->up_offset = first_rows[1];
        need(&device->widths.projected, layer->input.rows);
    }
    return load_output(device, layer, &spec->down, err);
}

static bool load_embedding(struct device *device, struct device_layer *layer, const struct embedding_spec *spec,
                           struct error *err)
{
    if (spec->table.rows > MAX_VOCABULARY)
        return failure(err, "the CUDA back end takes up to %d tokens, not %d", MAX_VOCABULARY, spec->table.rows);
    device->vocabulary = spec->table.rows;
    return load_single(device, &spec->table, &layer->input, err);
}

static bool load_head(struct device *device, struct device_layer *layer, const struct head_spec *spec,
                      struct error *err)
{
    if (spec->tied_to)
        layer->input = ((const struct device_layer *)spec->tied_to)->input;
    else if (!load_embedding(device, layer, &(struct embedding_spec){spec->output}, err))
        return false;
    need(&device->widths.logits, layer->input.rows);
    return true;
}

static bool load_parts(struct device *device, struct device_layer *layer, const struct layer_spec *spec,
                       struct error *err)
{
    if (spec->hidden > MAX_HIDDEN)
        return failure(err, "the CUDA back end takes a hidden size of up to %d, not %d; use --backend cpu", MAX_HIDDEN,
                       spec->hidden);
    device->hidden = spec->hidden;
    device->widths.residual = ROUND_UP(spec->hidden, PART_ROWS);
    layer->normed = input_buffer(device, LAYER_EMBEDDING, spec->hidden, err);
    if (!layer->normed || !upload_vector(device, spec->norm, spec->hidden, &layer->norm, err))
        return false;
    switch (spec->kind) {
    case LAYER_EMBEDDING:
        return load_embedding(device, layer, &spec->embedding, err);
    case LAYER_ATTENTION:
        return load_attention(device, layer, &spec->attention, err);
    case LAYER_DELTA_NET:
        return load_delta_net(device, layer, &spec->delta_net, err);
    case LAYER_GATED_FFN:
        return load_gated_ffn(device, layer, &spec->gated_ffn, err);
    case LAYER_HEAD:
        return load_head(device, layer, &spec->head, err);
    case LAYER_DRAFT_INPUT:
    case LAYER_EXPERTS:
    case LAYER_MAMBA:
        break;
    }
    return failure(err, "the CUDA back end has no layer of kind %d", (int)spec->kind);
}

struct device_layer *layer_load(struct device *device, const struct layer_spec *spec, struct error *err)
{
    struct device_layer *layer = xcalloc(1, sizeof *layer);
    layer->base = (struct layer){spec->kind, &device->base};
    layer->epsilon = spec->epsilon;
    if (load_parts(device, layer, spec, err))
        return layer;
    free(layer);
    return NULL;
}
