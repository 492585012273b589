#include <stdlib.h>

#include "backend/cuda/host_experts.h"
#include "backend/cuda/layers.h"
#include "backend/cuda/upload.h"

static void need(int *width, int floats)
{
    *width = MAX(*width, floats);
}

static const struct input_buffer *input_buffer(struct device *device, enum input_use use, int width, struct error *err)
{
    for (int i = 0; i < device->input_count; i++)
        if (device->inputs[i].use == use && device->inputs[i].width == width)
            return &device->inputs[i];
    if (device->input_count == MAX_INPUT_BUFFERS) {
        error_set(err, ERROR_FAILED, "the CUDA back end takes layers of at most %d sizes", MAX_INPUT_BUFFERS);
        return NULL;
    }
    device->inputs[device->input_count] = (struct input_buffer){.use = use, .width = width};
    return &device->inputs[device->input_count++];
}

static bool load_single(struct device *device, const struct matrix_source *source, int stack,
                        struct packed_matrix *matrix, struct error *err)
{
    int first_rows[MAX_PARTS];
    return upload_matrix(device, &(struct matrix_recipe){{source}, 1, .stack = stack}, matrix, first_rows, err);
}

/* An output projection has too few rows to keep the device busy in a step of few rows, so its sums are cut. */
static bool load_output(struct device *device, struct product_pair *pair, const struct matrix_source *source,
                        struct error *err)
{
    struct packed_matrix *output = &pair->output;
    if (!load_single(device, source, 1, output, err))
        return false;
    output->segments = MAX(1, MIN(output->blocks / 2, MAX_SEGMENTS));
    pair->inner = input_buffer(device, INPUT_INNER, source->columns, err);
    return pair->inner;
}

static size_t claim_slot_bytes(struct device *device, enum slot_kind kind, size_t bytes)
{
    device->base.slot_bytes[kind] += bytes;
    return device->base.slot_bytes[kind] - bytes;
}

static bool load_attention(struct device *device, struct device_layer *layer, const struct attention_spec *spec,
                           struct error *err)
{
    int size = spec->head_size;
    /* Enough splits that one deep row fills a large card. */
    int max_splits = MAX(16, MIN(128 / spec->kv_heads, 64));
    if (size != 64 && size != 128 && size != 256)
        return failure(err, "the CUDA back end takes attention heads of 64, 128 or 256, not %d; use --backend cpu",
                       size);
    /* A step is laid out for the first attention layer that it runs. */
    for (size_t i = 0; i < device->layer_count; i++) {
        const struct device_layer *other = device->layers[i];
        if (other->base.kind == LAYER_ATTENTION && !other->context_norm == !spec->context_norm &&
            (other->attention.heads != spec->heads || other->attention.kv_heads != spec->kv_heads))
            return failure(err,
                           "the CUDA back end needs the same head counts in every attention layer; use --backend cpu");
    }

    struct attention_args *args = &layer->attention;
    struct matrix_recipe recipe = {{&spec->query, &spec->key, &spec->value}, .source_count = 3};
    int first_rows[MAX_PARTS];
    if (!upload_matrix(device, &recipe, &layer->products.input, first_rows, err))
        return false;
    *args = (struct attention_args){
        .heads = spec->heads,
        .kv_heads = spec->kv_heads,
        .head_size = size,
        .rotary_pairs = spec->rotary_pairs,
        .max_splits = max_splits,
        .gated = spec->gated,
        .kv_bytes = device->kv_bytes,
        .sees_ahead = spec->sees_ahead,
        .window = spec->window,
        .epsilon = layer->epsilon,
        .stride = layer->products.input.rows,
        .key_offset = first_rows[1],
        .value_offset = first_rows[2],
    };
    layer->slot_offset = claim_slot_bytes(device, SLOT_PAGE,
                                          (size_t)spec->kv_heads * 2 * (size_t)page_tile_bytes(size, device->kv_bytes));
    need(&device->widths.projected, args->stride);
    need(&device->widths.queries, spec->heads * size / 2);
    need(&device->widths.partial, spec->heads * max_splits * (size + PARTIAL_EXTRA));
    return upload_vector(device, spec->query_norm, size, &args->query_norm, err) &&
           upload_vector(device, spec->key_norm, size, &args->key_norm, err) &&
           upload_vector(device, spec->context_norm, device->sizes.hidden, &layer->context_norm, err) &&
           upload_vector(device, spec->frequencies, spec->rotary_pairs, &args->frequencies, err) &&
           load_output(device, &layer->products, &spec->output, err);
}

/* Claims a part of every state and log row. Both stay multiples of 16 bytes. */
static void claim_recurrence(struct device *device, struct device_layer *layer, int state_floats, int log_floats)
{
    layer->slot_offset = claim_slot_bytes(device, SLOT_STATE, ROUND_UP((size_t)state_floats, 4) * sizeof(float));
    layer->log_offset = device->base.log_row_bytes;
    device->base.log_row_bytes += ROUND_UP((size_t)log_floats, 4) * sizeof(float);
}

/* What DeltaNet and Mamba-2 share, once their input projection is loaded and their sizes are filled in. */
static bool load_recurrence(struct device *device, struct device_layer *layer, const float *conv,
                            const float *decay_rate, const float *alpha_bias, struct error *err)
{
    struct recurrent_args *args = &layer->recurrent.args;
    int values = args->heads * args->value_size, channels = 2 * args->key_heads * KEY_SIZE + values;
    args->epsilon = layer->epsilon;
    args->stride = layer->products.input.rows;
    claim_recurrence(device, layer, args->heads * head_state_floats(args->value_size),
                     args->alpha_offset + args->heads);
    need(&device->widths.projected, args->stride);
    need(&device->widths.prepared, args->mamba ? 0 : channels + 4 * args->heads);
    need(&device->widths.scanned, values);
    return upload_vector(device, conv, channels * CONV_TAPS, &args->conv, err) &&
           upload_vector(device, decay_rate, args->heads, &args->decay_rate, err) &&
           upload_vector(device, alpha_bias, args->heads, &args->alpha_bias, err);
}

static bool load_delta_net(struct device *device, struct device_layer *layer, const struct delta_net_spec *spec,
                           struct error *err)
{
    if (spec->key_size != KEY_SIZE || spec->value_size != KEY_SIZE || spec->conv_taps != CONV_TAPS)
        return failure(err,
                       "the CUDA back end takes DeltaNet heads of %d with %d convolution taps, not %d by %d with "
                       "%d; use --backend cpu",
                       KEY_SIZE, CONV_TAPS, spec->key_size, spec->value_size, spec->conv_taps);
    /* The gate goes first, so that what a log row keeps lies together. */
    struct matrix_recipe recipe = {{&spec->gate, &spec->qkv, &spec->beta, &spec->alpha}, .source_count = 4};
    int first_rows[MAX_PARTS];
    if (!upload_matrix(device, &recipe, &layer->products.input, first_rows, err))
        return false;
    layer->recurrent.input_offset = first_rows[1];
    layer->recurrent.args = (struct recurrent_args){
        .key_heads = spec->key_heads,
        .heads = spec->value_heads,
        .value_size = KEY_SIZE,
        .heads_tiled = spec->heads_tiled,
        .key_offset = spec->key_heads * KEY_SIZE,
        .value_offset = 2 * spec->key_heads * KEY_SIZE,
        .beta_offset = first_rows[2] - first_rows[1],
        .alpha_offset = first_rows[3] - first_rows[1],
    };
    return load_recurrence(device, layer, spec->conv, spec->decay_rate, spec->alpha_bias, err) &&
           upload_vector(device, spec->output_norm, KEY_SIZE, &layer->recurrent.args.output_norm, err) &&
           load_output(device, &layer->products, &spec->output, err);
}

static bool load_mamba(struct device *device, struct device_layer *layer, const struct mamba_spec *spec,
                       struct error *err)
{
    int inner = spec->heads * spec->head_size, keys = spec->groups * KEY_SIZE;
    if (spec->state_size != KEY_SIZE || spec->conv_taps != CONV_TAPS || spec->head_size % 8 ||
        spec->head_size > MAX_VALUE_SIZE || inner / spec->groups > MAX_GROUP_COLUMNS)
        return failure(err,
                       "the CUDA back end takes Mamba-2 with a state of %d, %d convolution taps, heads of a "
                       "multiple of 8 up to %d and groups of up to %d values; use --backend cpu",
                       KEY_SIZE, CONV_TAPS, MAX_VALUE_SIZE, MAX_GROUP_COLUMNS);
    struct recurrent_args *args = &layer->recurrent.args;
    layer->recurrent.input_offset = inner;
    *args = (struct recurrent_args){
        .mamba = true,
        .key_heads = spec->groups,
        .heads = spec->heads,
        .value_size = spec->head_size,
        .step_min = spec->dt_min,
        .step_max = spec->dt_max,
        .key_offset = inner,
        .query_offset = inner + keys,
        .beta_offset = inner + 2 * keys,
        .alpha_offset = inner + 2 * keys,
    };
    return load_single(device, &spec->input, 1, &layer->products.input, err) &&
           load_recurrence(device, layer, spec->conv, spec->decay_rate, spec->dt_bias, err) &&
           upload_vector(device, spec->conv_bias, inner + 2 * keys, &args->conv_bias, err) &&
           upload_vector(device, spec->skip, spec->heads, &args->skip, err) &&
           upload_vector(device, spec->output_norm, inner, &args->output_norm, err) &&
           load_output(device, &layer->products, &spec->output, err);
}

static struct matrix_recipe ffn_recipe(const struct gated_ffn_spec *spec, int stack)
{
    if (!spec->gate.rows)
        return (struct matrix_recipe){{&spec->up}, spec->up.rows > 0, spec->up.rows > 0, stack};
    return (struct matrix_recipe){{&spec->gate, &spec->up}, 2, spec->gate.layout == spec->up.layout ? 2 : 0, stack};
}

/* `recipe` is the part's ffn_recipe, perhaps with more sources after it. */
static bool load_ffn_input(struct device *device, struct product_pair *pair, const struct matrix_recipe *recipe,
                           int first_rows[MAX_PARTS], struct error *err)
{
    const struct packed_matrix *input = &pair->input;
    if (!upload_matrix(device, recipe, &pair->input, first_rows, err))
        return false;
    pair->activation = recipe->activated == 1 ? ACTIVATION_SQUARED_RELU : ACTIVATION_SWIGLU;
    if (recipe->activated)
        pair->activated_rows = input->part_count > 1 ? input->parts[1].first_row : input->rows;
    else if (recipe->source_count > 1)
        pair->up_offset = first_rows[1];
    if (pair->activated_rows < input->rows)
        need(recipe->stack ? &device->widths.expert_output : &device->widths.projected, input->rows);
    return true;
}

static bool load_ffn(struct device *device, struct device_layer *layer, const struct gated_ffn_spec *spec,
                     struct error *err)
{
    struct matrix_recipe recipe = ffn_recipe(spec, 0);
    int first_rows[MAX_PARTS];
    return load_ffn_input(device, &layer->products, &recipe, first_rows, err) &&
           load_output(device, &layer->products, &spec->down, err);
}

static void read_vector(const struct matrix_source *source, int row, struct matrix_row *out)
{
    (void)row;
    memcpy(out->codes, source->context, (size_t)source->columns * sizeof(float));
}

/* The router reads the same input as the shared expert, so they are one product. */
static bool load_router(struct device *device, struct device_layer *layer, const struct experts_spec *spec,
                        struct error *err)
{
    struct matrix_recipe recipe = ffn_recipe(&spec->shared, 0);
    int first_rows[MAX_PARTS], router = recipe.source_count;
    recipe.sources[recipe.source_count++] = &spec->router;
    struct matrix_source shared_gate = {1, device->sizes.hidden, LAYOUT_F32, read_vector, .context = spec->shared_gate};
    if (spec->shared_gate)
        recipe.sources[recipe.source_count++] = &shared_gate;
    if (!load_ffn_input(device, &layer->products, &recipe, first_rows, err))
        return false;
    layer->experts.router_offset = first_rows[router];
    layer->experts.route = (struct route_args){
        .count = spec->count,
        .used = spec->used,
        .hidden = device->sizes.hidden,
        .stride = layer->products.input.rows,
        .shared_gate_offset = first_rows[recipe.source_count - 1] - first_rows[router],
        .shared_gated = spec->shared_gate != NULL,
        .normalise = spec->normalize,
        .scale = spec->scale,
    };
    return upload_vector(device, spec->choice_bias, spec->count, &layer->experts.route.choice_bias, err) &&
           (!spec->shared.up.rows || load_output(device, &layer->products, &spec->shared.down, err));
}

static bool load_experts(struct device *device, struct device_layer *layer, const struct experts_spec *spec,
                         struct error *err)
{
    if (spec->count > MAX_EXPERTS || spec->used >= CHOICE_STRIDE)
        return failure(err, "the CUDA back end takes up to %d of %d experts, not %d of %d; use --backend cpu",
                       CHOICE_STRIDE - 1, MAX_EXPERTS, spec->used, spec->count);
    need(&device->widths.experts, spec->count);
    need(&device->widths.experts_used, spec->used);
    need(&device->widths.expert_output, device->widths.residual);
    if (spec->in_host_memory) {
        need(&device->widths.scanned, device->widths.residual);
        return load_router(device, layer, spec, err) && (layer->experts.lent = host_experts_add(device, spec, err));
    }
    struct product_pair *pair = &layer->experts.products;
    struct matrix_recipe recipe = ffn_recipe(&spec->experts, spec->count);
    int first_rows[MAX_PARTS];
    return load_router(device, layer, spec, err) && load_ffn_input(device, pair, &recipe, first_rows, err) &&
           load_single(device, &spec->experts.down, spec->count, &pair->output, err) &&
           (pair->inner = input_buffer(device, INPUT_SORTED_INNER, spec->experts.down.columns, err)) &&
           (layer->experts.sorted = input_buffer(device, INPUT_SORTED, device->sizes.hidden, err));
}

static bool load_table(struct device *device, struct device_layer *layer, const struct matrix_source *table,
                       struct error *err)
{
    if (table->rows > MAX_VOCABULARY)
        return failure(err, "the CUDA back end takes up to %d tokens, not %d", MAX_VOCABULARY, table->rows);
    device->sizes.vocabulary = table->rows;
    return load_single(device, table, 1, &layer->products.input, err);
}

static bool load_head(struct device *device, struct device_layer *layer, const struct head_spec *spec,
                      struct error *err)
{
    struct packed_matrix *matrix = &layer->products.input;
    if (spec->tied_to)
        *matrix = ((const struct device_layer *)spec->tied_to)->products.input;
    else if (!load_table(device, layer, &spec->output, err))
        return false;
    layer->head.vocabulary = device->sizes.vocabulary;
    if (spec->first_tokens && spec->first_tokens < layer->head.vocabulary) {
        matrix->parts[0].bytes = matrix->bytes = matrix->bytes / (size_t)matrix->rows * (size_t)spec->first_tokens;
        matrix->rows = layer->head.vocabulary = spec->first_tokens;
    }
    need(&device->widths.logits, matrix->rows);
    layer->head.hidden_size = spec->summary.rows ? spec->summary.rows : device->sizes.hidden;
    return !spec->summary.rows || load_single(device, &spec->summary, 1, &layer->head.summary, err);
}

static bool load_features(struct device *device, struct device_layer *layer, int width, struct error *err)
{
    if (device->sizes.hidden % 4)
        return failure(err, "on the CUDA back end, a block drafter needs a hidden size that is a multiple of 4");
    return (layer->products.inner = input_buffer(device, INPUT_FEATURES, width, err));
}

static bool load_block_conv(struct device *device, struct device_layer *layer, const struct block_conv_spec *spec,
                            struct error *err)
{
    if (spec->group % 4)
        return failure(err, "the CUDA back end takes a conv_group_size that is a multiple of 4, not %d", spec->group);
    layer->block_conv.taps = spec->taps;
    layer->block_conv.group = spec->group;
    need(&device->widths.coefficients, ROUND_UP(spec->projection.rows, PART_ROWS));
    need(&device->widths.scanned, device->widths.residual);
    return upload_vector(device, spec->base, 2 * spec->taps * device->sizes.hidden, &layer->block_conv.base, err) &&
           load_single(device, &spec->projection, 1, &layer->block_conv.projection, err);
}

static bool load_draft_input(struct device *device, struct device_layer *layer, const struct draft_input_spec *spec,
                             struct error *err)
{
    int hidden = device->sizes.hidden;
    layer->draft_input.embedding = (const struct device_layer *)spec->embedding;
    claim_recurrence(device, layer, hidden, hidden);
    need(&device->widths.projected, device->widths.residual);
    return upload_vector(device, spec->token_norm, hidden, &layer->draft_input.token_norm, err) &&
           upload_vector(device, spec->hidden_norm, hidden, &layer->draft_input.hidden_norm, err) &&
           load_output(device, &layer->products, &spec->mix, err);
}

static bool load_parts(struct device *device, struct device_layer *layer, const struct layer_spec *spec,
                       struct error *err)
{
    if (spec->hidden > MAX_HIDDEN)
        return failure(err, "the CUDA back end takes a hidden size of up to %d, not %d; use --backend cpu", MAX_HIDDEN,
                       spec->hidden);
    device->sizes.hidden = spec->hidden;
    device->widths.residual = ROUND_UP(spec->hidden, PART_ROWS);
    layer->normed = input_buffer(device, INPUT_NORMED, spec->hidden, err);
    if (!layer->normed || !upload_vector(device, spec->norm, spec->hidden, &layer->norm, err))
        return false;
    if (spec->block_conv.taps && !load_block_conv(device, layer, &spec->block_conv, err))
        return false;
    switch (spec->kind) {
    case LAYER_EMBEDDING:
        return load_table(device, layer, &spec->embedding.table, err);
    case LAYER_ATTENTION:
        return load_attention(device, layer, &spec->attention, err);
    case LAYER_DELTA_NET:
        return load_delta_net(device, layer, &spec->delta_net, err);
    case LAYER_MAMBA:
        return load_mamba(device, layer, &spec->mamba, err);
    case LAYER_GATED_FFN:
        return load_ffn(device, layer, &spec->gated_ffn, err);
    case LAYER_EXPERTS:
        return load_experts(device, layer, &spec->experts, err);
    case LAYER_HEAD:
        return load_head(device, layer, &spec->head, err);
    case LAYER_DRAFT_INPUT:
        return load_draft_input(device, layer, &spec->draft_input, err);
    case LAYER_FEATURE:
        layer->feature_index = spec->feature.index;
        return load_features(device, layer, spec->feature.count * spec->hidden, err);
    case LAYER_FEATURE_MIX:
        return load_features(device, layer, spec->feature_mix.mix.columns, err) &&
               load_single(device, &spec->feature_mix.mix, 1, &layer->products.input, err);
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
