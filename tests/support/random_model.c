#include "support/random_model.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/half.h"

enum { DELTA_HEAD_SIZE = 128, MAMBA_STATE_SIZE = 128, CONV_TAPS = 4, CONV_GROUP = 16 };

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
    float step = 3.5f / ((float)(layout->table ? (layout->table[0] ? 240 : 24) : levels) * sub_size *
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
        if (layout->short_scales)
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
    return (struct matrix_source){rows, columns, layout, read_random_row, NULL, (const void *)(uintptr_t)seed, false};
}

/* Hands out seeds, and keeps a layer's vectors until it is loaded. */
struct builder {
    const struct random_shape *shape;
    uint64_t state;
    float *vectors[8];
    int vector_count;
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
    struct matrix_source source = random_matrix(rows, columns, layout, (uint32_t)next(&b->state));
    source.row_scales = b->shape->row_scales;
    return source;
}

static void describe_attention(struct builder *b, struct attention_spec *spec)
{
    const struct random_shape *s = b->shape;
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
    spec->rotary_pairs = s->no_rope ? 0 : s->head_size / (s->plain_attention ? 2 : 8);
    spec->frequencies = vector(b, spec->rotary_pairs, 0, 1);
}

static void describe_delta_net(struct builder *b, struct delta_net_spec *spec)
{
    const struct random_shape *s = b->shape;
    int values = s->value_heads * DELTA_HEAD_SIZE, channels = 2 * s->key_heads * DELTA_HEAD_SIZE + values;
    *spec = (struct delta_net_spec){.key_heads = s->key_heads, .value_heads = s->value_heads, .conv_taps = CONV_TAPS};
    spec->key_size = spec->value_size = DELTA_HEAD_SIZE;
    spec->heads_tiled = s->heads_tiled;
    spec->qkv = matrix(b, channels, s->hidden, s->layout);
    spec->gate = matrix(b, values, s->hidden, s->other_layout);
    spec->beta = matrix(b, s->value_heads, s->hidden, s->layout);
    spec->alpha = matrix(b, s->value_heads, s->hidden, s->layout);
    spec->output = matrix(b, s->hidden, values, s->layout);
    spec->conv = vector(b, channels * CONV_TAPS, -0.8f, 0.8f);
    spec->decay_rate = vector(b, s->value_heads, -0.3f, -0.01f);
    spec->alpha_bias = vector(b, s->value_heads, -2, 1);
    spec->output_norm = vector(b, DELTA_HEAD_SIZE, 0.5f, 1.5f);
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

static struct gated_ffn_spec describe_ffns(struct builder *b, int count, int width, bool gated)
{
    const struct random_shape *s = b->shape;
    struct gated_ffn_spec spec = {0};
    if (gated)
        spec.gate = matrix(b, count * width, s->hidden, s->layout);
    spec.up = matrix(b, count * width, s->hidden, s->other_layout);
    spec.down = matrix(b, count * s->hidden, width, s->layout);
    return spec;
}

static void describe_experts(struct builder *b, bool as_qwen, struct experts_spec *spec)
{
    const struct random_shape *s = b->shape;
    *spec = (struct experts_spec){s->experts, s->experts_used, .normalize = true, .scale = as_qwen ? 1 : 2.5f};
    spec->router = matrix(b, s->experts, s->hidden, as_qwen ? LAYOUT_BF16 : LAYOUT_F32);
    spec->choice_bias = as_qwen ? NULL : vector(b, s->experts, -0.1f, 0.1f);
    spec->experts = describe_ffns(b, s->experts, s->ffn, as_qwen);
    spec->in_host_memory = s->host_experts;
    spec->paging_bytes = s->paged_experts;
    if (s->shared_ffn)
        spec->shared = describe_ffns(b, 1, s->shared_ffn, as_qwen);
    if (s->shared_ffn && as_qwen)
        spec->shared_gate = vector(b, s->hidden, -0.1f, 0.1f);
}

static int count_features(const char *letters, int end)
{
    int count = 0;
    for (int i = 0; i < end && letters[i]; i++)
        count += letters[i] == 'F';
    return count;
}

static void describe_drafter(struct builder *b, int index, struct layer_spec *spec)
{
    const struct random_shape *s = b->shape;
    int letter = (unsigned char)s->layers[index], features = count_features(s->layers, RANDOM_MODEL_MAX_LAYERS);
    if (letter == 'F') {
        *spec = (struct layer_spec){LAYER_FEATURE, s->hidden, .feature = {count_features(s->layers, index), features}};
    } else if (letter == 'M') {
        *spec = (struct layer_spec){LAYER_FEATURE_MIX, s->hidden,
                                    .feature_mix.mix = matrix(b, s->hidden, features * s->hidden, s->layout)};
    } else if (letter == 'b') {
        spec->kind = LAYER_ATTENTION;
        describe_attention(b, &spec->attention);
        spec->attention.context_norm = spec->norm;
        spec->attention.window = s->window;
        spec->attention.sees_ahead = s->sees_ahead;
    } else {
        spec->kind = LAYER_GATED_FFN;
        spec->gated_ffn = describe_ffns(b, 1, s->ffn, true);
    }
    if (spec->norm && s->conv_taps)
        spec->block_conv =
            (struct block_conv_spec){s->conv_taps, CONV_GROUP, vector(b, 2 * s->conv_taps * s->hidden, 0, 1),
                                     matrix(b, 2 * s->conv_taps * s->hidden / CONV_GROUP, s->hidden, s->layout)};
}

/* `index` is that of its letter. */
static struct layer_spec describe(struct builder *b, int letter, int index, const struct layer *embedding)
{
    const struct random_shape *s = b->shape;
    struct layer_spec spec = {.hidden = s->hidden, .epsilon = 1e-6f};
    spec.norm = letter == 'e' ? NULL : vector(b, s->hidden, 0.5f, 1.5f);
    if (letter == 'e') {
        spec.kind = LAYER_EMBEDDING;
        spec.embedding.table = matrix(b, s->vocabulary, s->hidden, s->layout);
    } else if (letter == 'a') {
        spec.kind = LAYER_ATTENTION;
        describe_attention(b, &spec.attention);
    } else if (letter == 'd') {
        spec.kind = LAYER_DELTA_NET;
        describe_delta_net(b, &spec.delta_net);
    } else if (letter == 'm') {
        spec.kind = LAYER_MAMBA;
        describe_mamba(b, &spec.mamba);
    } else if (letter == 'f' || letter == 'u') {
        spec.kind = LAYER_GATED_FFN;
        spec.gated_ffn = describe_ffns(b, 1, s->ffn, letter == 'f');
    } else if (letter == 'x' || letter == 'n') {
        spec.kind = LAYER_EXPERTS;
        describe_experts(b, letter == 'x', &spec.experts);
    } else if (strchr("bcFM", letter)) {
        describe_drafter(b, index, &spec);
    } else {
        spec.kind = LAYER_HEAD;
        if (s->summary)
            spec.head.summary = matrix(b, s->summary, s->hidden, s->layout);
        spec.head.output = matrix(b, s->vocabulary, s->hidden, s->layout);
        spec.head.tied_to = s->tied ? embedding : NULL;
    }
    return spec;
}

int random_model_load(struct backend *backend, const struct random_shape *shape, struct layer **layers,
                      struct error *err)
{
    int count = (int)strlen(shape->layers) + 2;
    assert(count <= RANDOM_MODEL_MAX_LAYERS);
    struct builder b = {.shape = shape, .state = 1};
    for (int i = 0; i < count; i++) {
        int letter = i == 0 ? 'e' : i == count - 1 ? 'h' : shape->layers[i - 1];
        struct layer_spec spec = describe(&b, letter, i - 1, i ? layers[0] : NULL);
        spec.on_cpu = i && shape->cpu_layers >> (i - 1) & 1;
        layers[i] = backend->ops->load_layer(backend, &spec, err);
        while (b.vector_count)
            free(b.vectors[--b.vector_count]);
        if (!layers[i])
            return 0;
    }
    return count;
}
