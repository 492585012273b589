#include "support/random_model.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "backend/compact.h"
#include "base/alloc.h"
#include "base/half.h"
#include "model/lower.h"
#include "runtime/moves.h"

enum { DELTA_HEAD_SIZE = 128, MAMBA_STATE_SIZE = 128, CONV_TAPS = 4, CONV_GROUP = 16, MAX_LAYERS = 32 };

static uint64_t next(uint64_t *state)
{
    return sample_mix(*state += 0x9e3779b97f4a7c15u);
}

static float uniform(uint64_t *state, float low, float high)
{
    return low + (high - low) * (float)(next(state) >> 40) * 0x1p-24f;
}

static float as_f16(float value)
{
    return f16_to_float(float_to_f16(value));
}

static void fill_floats(const struct matrix_source *source, uint64_t *state, struct matrix_row *out)
{
    float bound = sqrtf(3.0f / (float)source->columns);
    for (int i = 0; i < source->columns; i++) {
        float value = uniform(state, -bound, bound);
        if (source->layout == LAYOUT_F32)
            ((float *)out->codes)[i] = value;
        else
            ((uint16_t *)out->codes)[i] = source->layout == LAYOUT_F16 ? float_to_f16(value) : float_to_bf16(value);
    }
}

static void fill_codes(const struct matrix_source *source, uint64_t *state, struct matrix_row *out)
{
    const struct layout *layout = &layouts[source->layout];
    int levels = 1 << layout->bits;
    int sub_range = layout->group == layout->block ? 1 : layout->bits == 2 ? 16 : layout->group == 16 ? 256 : 64;
    int lowest_sub = sub_range == 1 ? 1 : layout->has_min ? 0 : -sub_range / 2;
    float sub_size = sub_range == 1 ? 1 : (float)sub_range * (layout->has_min ? 0.6f : 0.3f);
    float step = 3.5f / ((float)(layout->table ? (layout->table == TABLE_FP4 ? 24 : 240) : levels) * sub_size *
                         sqrtf((float)source->columns));

    for (int i = 0; i < source->columns; i++)
        out->codes[i] = (uint8_t)(next(state) & (unsigned)(levels - 1));
    for (int group = 0; group < source->columns / layout->group; group++) {
        int sub = lowest_sub + (int)(next(state) % (unsigned)sub_range);
        out->sub_scales[group] = (int8_t)sub;
        out->sub_mins[group] = (uint8_t)(sub_range == 1 ? 1 : sub ^ (int)(next(state) % (unsigned)(sub_range / 8)));
    }
    for (int block = 0; block < source->columns / layout->block; block++) {
        float sign = layout->has_min || next(state) % 2 ? 1 : -1;
        out->scales[block] = as_f16(sign * step * uniform(state, 0.5f, 1.5f));
        if (layout->scale_bits == 8)
            out->scales[block] = f16_to_float(float_to_f16(out->scales[block]) & 0x7f80);
        out->mins[block] = as_f16(out->scales[block] * (float)levels * uniform(state, 0.42f, 0.52f));
    }
}

static void read_random_row(const struct matrix_source *source, int row, struct matrix_row *out)
{
    uint64_t state = sample_mix((uint64_t)(uintptr_t)source->context << 32 | (uint32_t)row);
    out->row_scale = source->row_scales ? uniform(&state, 0.5f, 1.5f) : 1;
    if (layouts[source->layout].block)
        fill_codes(source, &state, out);
    else
        fill_floats(source, &state, out);
}

struct matrix_source random_matrix(int rows, int columns, enum layout_id layout, uint32_t seed)
{
    return (struct matrix_source){rows, columns, layout, read_random_row, .context = (const void *)(uintptr_t)seed};
}

static void fit_to_grid(const struct matrix_source *source, const struct compact *form, uint64_t *state, int first,
                        struct matrix_row *out)
{
    uint64_t subs = next(state), signs = next(state);
    for (int i = 0, group = layouts[source->layout].group; i < 32 / group; i++)
        out->sub_scales[first / group + i] =
            (int8_t)(subs >> (form->run_subs == 2 ? 8 * i : 0) & (form->signs == SIGNS_BY_RUN ? 15 : 31)) | 1;
    for (int i = 0; i < 32; i++) {
        int point = (first + i) / form->point_columns, place = i % form->point_columns;
        if (!place)
            out->points[point] = (uint16_t)(next(state) % (1u << form->index_bits));
        int size = form->grid[out->points[point]] >> place * form->size_bits & ((1 << form->size_bits) - 1);
        bool negated = signs >> (form->signs == SIGNS_BY_RUN ? 0 : form->signs == SIGNS_BY_POINT ? i / 8 : i) & 1;
        if (form->signs == SIGNS_EVEN && i % 8 == 7)
            negated = __builtin_parityll(signs >> (i - 7) & 127);
        out->codes[first + i] = (uint8_t)((form->offset + size) ^ negated * 15);
    }
}

/* Some of MXFP8's scales leave weights that a float16 under the row's scale must round. */
static void fill_fp8(const struct matrix_source *source, enum fp8_form form, uint64_t *state, struct matrix_row *out)
{
    for (int i = 0, size = form == FP8_MX ? MX_BLOCK : FP8_BLOCK; i < source->columns; i++) {
        float *scale = &out->scales[i / size];
        if (i % size == 0)
            *scale =
                form == FP8_MX ? ldexpf(1, -10 - (int)(i ? next(state) % 32 : 0)) : uniform(state, -0.001f, 0.001f);
        out->fp8[i] = (uint8_t)next(state);
        float value = f16_to_float(e4m3_over_256(out->fp8[i])) * (form == FP8_PLAIN ? 1 : 256 * *scale);
        ((uint16_t *)out->codes)[i] = form == FP8_MX ? float_to_bf16(value) : float_to_f16(value);
    }
}

/* The context holds the form's index above the seed. */
static void read_compact_row(const struct matrix_source *source, int row, struct matrix_row *out)
{
    uintptr_t index = (uintptr_t)source->context >> 32;
    uint64_t state = sample_mix((uintptr_t)source->context) + (uint64_t)row;
    state = next(&state);
    read_random_row(source, row, out);
    if (!layouts[source->layout].block) {
        fill_fp8(source, (enum fp8_form)index, &state, out);
        return;
    }
    const struct compact *form = &compacts[index];
    for (int i = 0; !form->grid && i < source->columns; i++)
        out->codes[i] = (uint8_t)(form->offset + out->codes[i] % (1 << form->size_bits));
    for (int first = 0; form->grid && first < source->columns; first += 32)
        fit_to_grid(source, form, &state, first, out);
}

struct matrix_source random_compact_matrix(int rows, int columns, enum layout_id layout, const struct compact *form,
                                           uint32_t seed)
{
    uintptr_t index = (uintptr_t)(form - (layouts[layout].block ? compacts : fp8_compacts));
    return (struct matrix_source){
        rows, columns, layout, read_compact_row, .context = (const void *)(index << 32 | seed), .compact = form};
}

/* The context holds a coded matrix's layout above its seed. */
static void read_dequantised_row(const struct matrix_source *source, int row, struct matrix_row *out)
{
    uintptr_t context = (uintptr_t)source->context;
    struct matrix_source coded =
        random_matrix(source->rows, source->columns, (enum layout_id)(context >> 32), (uint32_t)context);
    coded.row_scales = source->row_scales;
    struct matrix_row codes = matrix_row_new(source->columns);
    coded.read_row(&coded, row, &codes);
    out->row_scale = codes.row_scale;
    codes.row_scale = 1;
    matrix_row_values(&codes, coded.layout, coded.columns, (float *)out->codes);
    matrix_row_free(&codes);
}

struct random_model {
    struct test_model base;
    struct ngram_table table;
    struct matrix_source router; /* that `stop_at_router` names */
    float *choice_bias;
    int experts_used;
};

/* Hands out seeds, and keeps the vectors until the model is loaded. */
struct builder {
    const struct random_shape *shape;
    struct ngram_table *table;
    uint64_t state;
    float *vectors[16 * MAX_LAYERS];
    int vector_count;
    bool keeps_codes;
    const float *final_norm, *context_norm;
    struct layer_spec layers[MAX_LAYERS];
    int layer_count;
};

static float *vector(struct builder *b, int count, float low, float high)
{
    float *values = b->vectors[b->vector_count++] = xcalloc((size_t)count, sizeof(float));
    for (int i = 0; i < count; i++)
        values[i] = uniform(&b->state, low, high);
    return values;
}

static struct matrix_source matrix(struct builder *b, int rows, int columns, enum layout_id layout)
{
    uint32_t seed = (uint32_t)next(&b->state);
    struct matrix_source source = b->shape->form && layout == b->shape->layout
                                      ? random_compact_matrix(rows, columns, layout, b->shape->form, seed)
                                      : random_matrix(rows, columns, layout, seed);
    source.compact = b->shape->expanded ? NULL : source.compact;
    source.row_scales = b->shape->row_scales;
    source.bias = b->shape->biases ? vector(b, rows, -0.5f, 0.5f) : NULL;
    if (b->shape->dequantised && !b->keeps_codes && layouts[layout].block) {
        source.context = (const void *)((uintptr_t)layout << 32 | (uintptr_t)source.context);
        source.layout = LAYOUT_F32;
        source.read_row = read_dequantised_row;
    }
    return source;
}

static void describe_attention(struct builder *b, const struct random_shape *s, struct attention_spec *spec)
{
    *spec = (struct attention_spec){.heads = s->heads, .kv_heads = s->kv_heads, .head_size = s->head_size};
    spec->gated = !s->plain_attention;
    spec->query = matrix(b, (1 + spec->gated) * s->heads * s->head_size, s->hidden, s->layout);
    spec->key = matrix(b, s->kv_heads * s->head_size, s->hidden, s->layout);
    spec->value = matrix(b, s->kv_heads * s->head_size, s->hidden, s->other_layout);
    spec->output = matrix(b, s->hidden, s->heads * s->head_size, s->layout);
    if (!s->plain_attention) {
        spec->query_norm = vector(b, s->head_size, 1, 2);
        spec->key_norm = vector(b, s->head_size, 1, 2);
    }
    int pairs = s->no_rope ? 0 : s->head_size / (s->plain_attention ? 2 : 8), streams = s->images ? ROPE_STREAMS : 1;
    float *frequencies = vector(b, streams * pairs, 0, 1);
    for (int i = 0; i < streams * pairs; i++) /* each pair follows one stream */
        frequencies[i] *= i % pairs % streams == i / pairs;
    spec->rope =
        (struct rope){pairs, streams, {pairs ? frequencies : NULL, streams * pairs}, .scale = s->images ? 1.25f : 1};
    spec->growth = (struct scale_growth){s->growth_period, 0.5f};
    spec->norms_values = s->as_gemma;
    spec->sinks = s->as_gpt_oss ? vector(b, s->heads, -2, 6) : NULL;
}

/* A head's query has `head_size` plain values and 8 that turn, and its value has 32. */
static void describe_latent(struct builder *b, struct attention_spec *spec)
{
    enum { RANK = 64, VALUE_SIZE = 32 };
    const struct random_shape *s = b->shape;
    int turned = s->latent == 512 ? 64 : 8; /* as published, or small */
    *spec = (struct attention_spec){s->heads, 1, s->latent + turned, .scale = turned == 8 ? 0.4f : 0.06f,
                                    .latent = {s->latent, 1e-5f}};
    spec->latent.query_down = matrix(b, RANK, s->hidden, s->layout);
    spec->latent.query_norm = vector(b, RANK, 0.5f, 1.5f);
    spec->query = matrix(b, s->heads * (s->head_size + turned), RANK, s->layout);
    spec->latent.to_latent = matrix(b, s->heads * s->latent, s->head_size, s->other_layout);
    spec->key = matrix(b, spec->head_size, s->hidden, s->layout);
    spec->key_norm = vector(b, s->latent, 1, 2);
    spec->latent.from_latent = matrix(b, s->heads * VALUE_SIZE, s->latent, s->layout);
    spec->output = matrix(b, s->hidden, s->heads * VALUE_SIZE, s->layout);
    spec->rope =
        (struct rope){turned / 2, 1, {vector(b, turned / 2, 0, 1), turned / 2}, 1, s->latent, .adjacent = true};
}

static void describe_window(struct builder *b, struct attention_spec *spec)
{
    struct random_shape own = *b->shape;
    own.heads = own.window_heads, own.kv_heads = own.window_kv_heads, own.head_size = own.window_head_size;
    describe_attention(b, &own, spec);
    spec->window = own.window;
}

static void describe_sparse(struct builder *b, struct attention_spec *spec)
{
    const struct random_shape *s = b->shape;
    describe_attention(b, s, spec);
    struct indexer_spec *indexer = &spec->indexer;
    *indexer = (struct indexer_spec){.heads = 3, .head_size = s->head_size / 2, s->key_group, s->budget};
    indexer->query = matrix(b, indexer->heads * indexer->head_size, s->hidden, s->layout);
    indexer->key = matrix(b, indexer->head_size, s->hidden, s->other_layout);
    indexer->query_norm = vector(b, indexer->head_size, 1, 2);
    indexer->key_norm = vector(b, indexer->head_size, 1, 2);
}

static void describe_short_conv(struct builder *b, struct short_conv_spec *spec)
{
    const struct random_shape *s = b->shape;
    spec->input = matrix(b, 3 * s->hidden, s->hidden, s->layout);
    spec->output = matrix(b, s->hidden, s->hidden, s->other_layout);
    spec->conv = (struct short_conv_op){CONV_GATED, 3, 1, {vector(b, 3 * s->hidden, -0.8f, 0.8f), 3 * s->hidden}};
}

static void ignore_row(struct ngram_table *table, int row)
{
    (void)table, (void)row;
}

static void read_ngram_rows(const struct ngram_table *table, const int *rows, int count, float *values)
{
    for (int head = 0; head < count; head++) {
        uint64_t state = (uint64_t)rows[head] << 32;
        for (int i = 0; i < table->columns; i++)
            *values++ = uniform(&state, -1, 1);
    }
}

static void describe_ngrams(struct builder *b, struct ngram_spec *spec)
{
    const struct random_shape *s = b->shape;
    struct ngram_hash hash = {3, 2, .end_token = 5, {4001, 50021, 600011}, {0, 101, 204, 311}, {101, 103, 107, 109}};
    *(spec->table = b->table) = (struct ngram_table){hash, .columns = 8, ignore_row, read_ngram_rows};
    int width = s->streams * s->hidden, columns = ngram_heads(&hash) * spec->table->columns;
    spec->key = matrix(b, width, columns, s->layout);
    spec->value = matrix(b, s->hidden, columns, s->other_layout);
    spec->key_norm = vector(b, width, 0.5f, 1.5f);
    spec->conv_norm = vector(b, width, 0.5f, 1.5f);
    spec->conv = (struct short_conv_op){CONV_SILU, 4, 3, {vector(b, 4 * width, -0.8f, 0.8f), 4 * width}};
}

static void describe_streams(struct builder *b, bool injects, struct streams_spec *spec)
{
    const struct random_shape *s = b->shape;
    spec->down = matrix(b, 32, s->streams * s->hidden, s->layout);
    spec->up = matrix(b, s->streams * s->hidden, 32, s->layout);
    if (injects)
        spec->inject = matrix(b, s->streams, s->streams * s->hidden, s->other_layout);
}

static void describe_delta_net(struct builder *b, struct delta_net_spec *spec)
{
    const struct random_shape *s = b->shape;
    *spec = (struct delta_net_spec){.key_heads = s->key_heads, .value_heads = s->value_heads};
    spec->key_size = s->key_size ? s->key_size : DELTA_HEAD_SIZE;
    spec->value_size = s->value_size ? s->value_size : DELTA_HEAD_SIZE;
    spec->conv_taps = s->delta_taps ? s->delta_taps : CONV_TAPS;
    int values = s->value_heads * spec->value_size, channels = 2 * s->key_heads * spec->key_size + values;
    spec->heads_tiled = s->heads_tiled;
    spec->sigmoid_gate = s->streams;
    spec->qkv = matrix(b, channels, s->hidden, s->layout);
    spec->gate = matrix(b, values, s->hidden, s->other_layout);
    spec->beta = matrix(b, s->value_heads, s->hidden, s->layout);
    spec->alpha = matrix(b, s->value_heads, s->hidden, s->layout);
    spec->output = matrix(b, s->hidden, values, s->layout);
    spec->conv = vector(b, channels * spec->conv_taps, -0.8f, 0.8f);
    float *rates = vector(b, s->value_heads, -0.3f, -0.01f);
    if (s->value_heads > 4)
        rates[4] = -200; /* its decay underflows */
    spec->decay_rate = rates;
    spec->alpha_bias = vector(b, s->value_heads, -2, 1);
    spec->output_norm = vector(b, spec->value_size, 0.5f, 1.5f);
}

static void describe_mamba(struct builder *b, struct mamba_spec *spec)
{
    const struct random_shape *s = b->shape;
    int inner = s->mamba_heads * s->mamba_head_size, channels = inner + 2 * s->mamba_groups * MAMBA_STATE_SIZE;
    *spec = (struct mamba_spec){s->mamba_heads, s->mamba_head_size, MAMBA_STATE_SIZE, s->mamba_groups,
                                CONV_TAPS,      .dt_min = 0.1f,     .dt_max = 2};
    spec->input = matrix(b, inner + channels + s->mamba_heads, s->hidden, s->layout);
    spec->output = matrix(b, s->hidden, inner, s->other_layout);
    spec->conv = vector(b, channels * CONV_TAPS, -0.8f, 0.8f);
    spec->conv_bias = vector(b, channels, -0.5f, 0.5f);
    spec->decay_rate = vector(b, s->mamba_heads, -0.3f, -0.01f);
    spec->dt_bias = vector(b, s->mamba_heads, -2, 1);
    spec->skip = vector(b, s->mamba_heads, 0.5f, 1.5f);
    spec->output_norm = vector(b, inner, 0.5f, 1.5f);
}

static struct ffn_spec describe_ffns(struct builder *b, int count, int width, bool gated)
{
    const struct random_shape *s = b->shape;
    struct ffn_spec spec = {.activation = gated ? ACTIVATION_SWIGLU : ACTIVATION_SQUARED_RELU};
    if (gated && (s->as_gemma || s->as_gpt_oss))
        spec.activation = s->as_gemma ? ACTIVATION_GEGLU : ACTIVATION_CLAMPED_SWIGLU;
    if (gated)
        spec.gate = matrix(b, count * width, s->hidden, s->layout);
    spec.up = matrix(b, count * width, s->hidden, s->other_layout);
    if (s->as_gpt_oss) { /* so that some reach the limits */
        spec.gate.bias = vector(b, count * width, -2, 8);
        spec.up.bias = vector(b, count * width, -8, 8);
    }
    spec.down = matrix(b, count * s->hidden, width, s->layout);
    return spec;
}

static void describe_experts(struct builder *b, bool as_qwen, struct experts_spec *spec)
{
    const struct random_shape *s = b->shape;
    *spec = (struct experts_spec){s->experts, s->experts_used, .normalize = true, .scale = as_qwen ? 1 : 2.5f};
    spec->router = matrix(b, s->experts, s->hidden, as_qwen ? LAYOUT_BF16 : LAYOUT_F32);
    spec->choice_bias = as_qwen ? NULL : vector(b, s->experts, -0.1f, 0.1f);
    b->keeps_codes = s->host_experts;
    struct random_shape own = *s;
    own.hidden = s->expert_latent && !as_qwen ? s->expert_latent : s->hidden;
    b->shape = &own;
    spec->experts = describe_ffns(b, s->experts, s->ffn, as_qwen);
    b->shape = s;
    b->keeps_codes = false;
    if (own.hidden != s->hidden) {
        spec->to_latent = matrix(b, s->expert_latent, s->hidden, s->layout);
        spec->from_latent = matrix(b, s->hidden, s->expert_latent, s->other_layout);
    }
    spec->scoring = as_qwen ? SCORING_SOFTMAX : SCORING_SIGMOID;
    if (s->shared_ffn)
        spec->shared = describe_ffns(b, 1, s->shared_ffn, as_qwen);
    if (s->as_gemma) {
        spec->expert_scales = vector(b, s->experts, 0.5f, 1.5f);
        spec->branch_norms.router = vector(b, s->hidden, 0.5f, 1.5f);
        spec->branch_norms.routed_input = vector(b, s->hidden, 0.5f, 1.5f);
        spec->branch_norms.routed_output = vector(b, s->hidden, 0.5f, 1.5f);
        spec->branch_norms.shared_output = vector(b, s->hidden, 0.5f, 1.5f);
    } else if (s->shared_ffn && as_qwen) {
        spec->shared_gate = vector(b, s->hidden, -0.1f, 0.1f);
    }
}

static int count_letter(const char *letters, char wanted)
{
    int count = 0;
    for (const char *letter = letters; *letter; letter++)
        count += *letter == wanted;
    return count;
}

static void describe_token_inputs(struct builder *b, struct token_inputs_spec *spec)
{
    const struct random_shape *s = b->shape;
    int width = count_letter(s->layers, 't') * s->token_input;
    *spec = (struct token_inputs_spec){s->token_input, .scale = 5, .epsilon = 1e-4f};
    spec->table = matrix(b, s->vocabulary, width, s->layout);
    spec->projection = matrix(b, width, s->hidden, s->other_layout);
    spec->norm = vector(b, width, 0.5f, 1.5f);
}

static void describe_block_layer(struct builder *b, bool attention, struct layer_spec *spec)
{
    const struct random_shape *s = b->shape;
    spec->kind = attention ? LAYER_ATTENTION : LAYER_FFN;
    if (attention) {
        describe_attention(b, s, &spec->attention);
        spec->attention.context_norm = b->context_norm;
        spec->attention.window = s->window;
        spec->attention.whole_span = s->whole_span;
    } else {
        spec->ffn = describe_ffns(b, 1, s->ffn, true);
    }
    if (!s->conv_taps)
        return;
    spec->block_conv = (struct block_conv_spec){.taps = s->conv_taps, .group = CONV_GROUP};
    spec->block_conv.base = vector(b, 2 * s->conv_taps * s->hidden, 0, 1);
    spec->block_conv.projection = matrix(b, 2 * s->conv_taps * s->hidden / CONV_GROUP, s->hidden, s->layout);
}

static void describe_mtp_input(struct builder *b, struct mtp_input_spec *spec)
{
    const struct random_shape *s = b->shape;
    spec->token_norm = vector(b, s->hidden, 0.5f, 1.5f);
    spec->hidden_norm = vector(b, MAX(s->streams, 1) * s->hidden, 0.5f, 1.5f);
    spec->mix = matrix(b, s->hidden, 2 * s->hidden, s->layout);
}

/* Beside the letters of a shape, e is the embedding, h the head and H the drafter's head. */
static struct layer_spec describe(struct builder *b, const char *letter)
{
    const struct random_shape *s = b->shape;
    struct layer_spec spec = {.hidden = s->hidden, .epsilon = 1e-6f};
    spec.norm = strchr("eFMt", *letter) ? NULL
                : *letter == 'i'        ? b->final_norm
                                        : vector(b, MAX(s->streams, 1) * s->hidden, 0.5f, 1.5f);
    if ((spec.streams.count = s->streams) && !strchr("eig", *letter))
        describe_streams(b, !strchr("hH", *letter), &spec.streams);
    if (s->as_gemma && strchr("aAwWfxt", *letter)) {
        spec.post_norm = vector(b, s->hidden, 0.2f, 0.6f);
        spec.stream_scale = strchr("fxt", *letter) ? 0.8f : 0;
    }
    switch (*letter) {
    case 'e':
        spec.kind = LAYER_EMBEDDING;
        spec.embedding.table = matrix(b, s->vocabulary, s->hidden, s->float_embedding ? LAYOUT_F16 : s->layout);
        spec.embedding.table.bias = NULL;
        spec.embedding.scale = s->as_gemma ? 7 : 0;
        if (s->token_input)
            describe_token_inputs(b, &spec.embedding.token_inputs);
        break;
    case 'a':
    case 'A':
        spec.kind = LAYER_ATTENTION;
        describe_attention(b, s, &spec.attention);
        spec.attention.values_from_keys = s->as_gemma;
        spec.attention.shares_keys = *letter == 'A';
        break;
    case 'w':
    case 'W':
        spec.kind = LAYER_ATTENTION;
        describe_window(b, &spec.attention);
        spec.attention.shares_keys = *letter == 'W';
        break;
    case 'l':
        spec.kind = LAYER_ATTENTION;
        describe_latent(b, &spec.attention);
        break;
    case 't':
        spec.kind = LAYER_TOKEN_INPUT;
        spec.token_input.gate = matrix(b, s->token_input, s->hidden, s->layout);
        spec.token_input.output = matrix(b, s->hidden, s->token_input, s->layout);
        spec.token_input.first = count_letter(letter + 1, 't') * s->token_input;
        break;
    case 's':
        spec.kind = LAYER_ATTENTION;
        describe_sparse(b, &spec.attention);
        break;
    case 'v':
        spec.kind = LAYER_SHORT_CONV;
        describe_short_conv(b, &spec.short_conv);
        break;
    case 'g':
        spec.kind = LAYER_NGRAM;
        describe_ngrams(b, &spec.ngram);
        break;
    case 'd':
        spec.kind = LAYER_DELTA_NET;
        describe_delta_net(b, &spec.delta_net);
        break;
    case 'm':
        spec.kind = LAYER_MAMBA;
        describe_mamba(b, &spec.mamba);
        break;
    case 'f':
    case 'u':
        spec.kind = LAYER_FFN;
        spec.ffn = describe_ffns(b, 1, s->ffn, *letter == 'f');
        break;
    case 'x':
    case 'n':
        spec.kind = LAYER_EXPERTS;
        describe_experts(b, *letter == 'x', &spec.experts);
        break;
    case 'F':
        spec.kind = LAYER_FEATURE;
        break;
    case 'h':
        spec.kind = LAYER_HEAD;
        spec.head = (struct head_spec){.output = matrix(b, s->vocabulary, s->hidden, s->layout), .tied = s->tied};
        spec.head.softcap = s->as_gemma ? 3 : 0;
        b->final_norm = spec.norm;
        break;
    case 'i':
        spec.kind = LAYER_MTP_INPUT;
        describe_mtp_input(b, &spec.mtp_input);
        break;
    case 'M':
        spec.kind = LAYER_FEATURE_MIX;
        spec.feature_mix.mix = matrix(b, s->hidden, count_letter(s->layers, 'F') * s->hidden, s->layout);
        b->context_norm = vector(b, s->hidden, 0.5f, 1.5f);
        break;
    case 'b':
    case 'c':
        describe_block_layer(b, *letter == 'b', &spec);
        break;
    default:
        assert(*letter == 'H');
        spec.kind = LAYER_HEAD;
        spec.head = (struct head_spec){.tied = true, .first_tokens = s->draft_vocabulary};
        if (s->summary)
            spec.head.summary = matrix(b, s->summary, s->hidden, s->layout);
    }
    return spec;
}

static void add_layer(struct builder *b, struct layer_spec spec)
{
    assert(b->layer_count < MAX_LAYERS);
    b->layers[b->layer_count++] = spec;
}

/* A head with the expert layer's norm takes its place, so an output's `hidden` is what the router reads. */
static void stop_at_router(struct random_model *model, struct builder *b, struct layer_spec spec)
{
    model->router = spec.experts.router;
    model->experts_used = spec.experts.used;
    if (spec.experts.choice_bias)
        model->choice_bias = xmemdup(spec.experts.choice_bias, (size_t)spec.experts.count, sizeof(float));
    spec.kind = LAYER_HEAD;
    spec.head = (struct head_spec){.tied = true};
    add_layer(b, spec);
}

static void add_layers(struct random_model *model, struct builder *b)
{
    const struct random_shape *s = b->shape;
    add_layer(b, describe(b, "e"));
    for (int i = 0; s->layers[i]; i++) {
        if (i + 1 == s->stop_at_router) {
            stop_at_router(model, b, describe(b, &s->layers[i]));
            return;
        }
        add_layer(b, describe(b, &s->layers[i]));
    }
    add_layer(b, describe(b, "h"));
    if (!s->drafter)
        return;
    for (const char *letter = s->drafter; *letter; letter++)
        add_layer(b, describe(b, letter));
    model->base.draft_vocabulary = s->draft_vocabulary ? s->draft_vocabulary : s->vocabulary;
    model->base.block_rows = s->block_rows;
    add_layer(b, describe(b, "H"));
}

static void place_on_host(struct graph *graph, const struct random_shape *shape, int layer)
{
    if (shape->cpu_layers >> (layer - 1) & 1) {
        move_layer(graph, layer, host_device(graph));
    } else if (shape->host_products) {
        for (enum offload_kind kind = 0; kind < OFFLOAD_KINDS; kind++)
            offload_layer(graph, layer, kind);
        cache_experts(graph, layer, 0.5);
    } else if (shape->host_experts) {
        offload_layer(graph, layer, OFFLOAD_EXPERTS);
    }
}

static struct backend *load_layers(const struct builder *b, struct device *device, struct error *err)
{
    const struct layer_spec *specs[MAX_LAYERS];
    for (int i = 0; i < b->layer_count; i++)
        specs[i] = &b->layers[i];
    struct graph graph = lower_model(specs, b->layer_count, device->can);
    for (const struct device *card = device->next_card; card; card = card->next_card)
        graph.other_cards++;
    for (int i = 0; i < b->layer_count; i++) {
        if (i <= graph.other_cards * b->shape->card_layers && graph.other_cards)
            move_layer(&graph, i, 1 + MAX(i - 1, 0) / b->shape->card_layers);
        if (i && !device->can.host_memory)
            place_on_host(&graph, b->shape, i);
        if (b->shape->paged_experts)
            page_experts(&graph, i, 0);
    }
    if (!device->can.host_memory)
        move_look_ups(&graph);
    return runtime_open(device, &graph, &(struct backend_options){.threads = 2, .kv_bits = b->shape->kv_bits}, err);
}

static bool run(struct test_model *base, struct step *step, bool drafting, struct error *err)
{
    struct backend *backend = base->backend;
    backend->ops->encode(backend, step, drafting ? PROGRAM_DRAFT : PROGRAM_STEP);
    return backend->ops->submit(backend, err) && backend->ops->await(backend, err);
}

static void close_model(struct test_model *base)
{
    if (base->backend)
        base->backend->ops->close(base->backend);
    free(((struct random_model *)base)->choice_bias);
    free(base);
}

struct test_model *random_model_load(struct device *device, const struct random_shape *shape, struct error *err)
{
    if (!device)
        return NULL;
    struct random_model *model = xcalloc(1, sizeof *model);
    model->base = (struct test_model){
        NULL, run, close_model, shape->vocabulary, shape->hidden * MAX(shape->streams, 1), .images = shape->images};
    struct builder *b = xcalloc(1, sizeof *b);
    b->shape = shape, b->table = &model->table, b->state = 1;
    add_layers(model, b);
    model->base.backend = load_layers(b, device, err);
    while (b->vector_count)
        free(b->vectors[--b->vector_count]);
    free(b);
    if (model->base.backend)
        return &model->base;
    close_model(&model->base);
    return NULL;
}

static int by_falling_value(const void *a, const void *b)
{
    return (*(const double *)a < *(const double *)b) - (*(const double *)a > *(const double *)b);
}

double random_model_routing_margin(const struct test_model *base, const float *hidden)
{
    const struct random_model *model = (const struct random_model *)base;
    const struct matrix_source *router = &model->router;
    if (model->experts_used == router->rows)
        return INFINITY;
    struct matrix_row row = matrix_row_new(router->columns);
    float *weights = xcalloc((size_t)router->columns, sizeof *weights);
    double *scores = xcalloc((size_t)router->rows, sizeof *scores);
    for (int expert = 0; expert < router->rows; expert++) {
        router->read_row(router, expert, &row);
        matrix_row_values(&row, router->layout, router->columns, weights);
        for (int i = 0; i < router->columns; i++)
            scores[expert] += (double)weights[i] * hidden[i];
        if (model->choice_bias) /* a sigmoid's slope is at most a quarter */
            scores[expert] = 4 * (1 / (1 + exp(-scores[expert])) + model->choice_bias[expert]);
    }
    qsort(scores, (size_t)router->rows, sizeof *scores, by_falling_value);
    double margin = scores[model->experts_used - 1] - scores[model->experts_used];
    free(scores);
    free(weights);
    matrix_row_free(&row);
    return margin;
}
