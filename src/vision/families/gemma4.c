/* The tower of Gemma 4. Every image is scaled, up or down, to about the same number of tokens. Its blocks are like the
 * text model's: RMS norms on both sides of each layer and on every head. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "model/rope.h"
#include "vision/tower_parts.h"

#define IMAGE_TOKEN "<|image|>"

enum { USUAL_TOKENS = 280, MOST_TOKENS = 1120, MAX_TABLE_SIDE = 1 << 14 };

static const struct name shift_name = {"std_bias", "std_bias"};

/* The small models' files give each matrix bounds. A folder then keeps the weights one module further down. */
static void take_bounded(struct reader *reader, struct name module, int index, struct matrix_source *out, int rows,
                         int columns)
{
    static const char *const ends[BOUNDS_OF_MATRIX] = {"input_min", "input_max", "output_min", "output_max"};
    size_t outer_scope = enter_module(reader, module);
    take_matrix(reader, (struct matrix_request){NAME("linear.weight", "weight"), rows, BITS_AS_STORED, out, 0},
                columns);
    struct layer_spec *layer = &current_layer(reader)->spec;
    if (!index && find_tensor(reader, NAME(ends[0], ends[0])))
        layer->bounds = new_vector(reader, (size_t)MAX_PARTS_OF_PRODUCT * BOUNDS_OF_MATRIX);
    for (int i = 0; layer->bounds && i < BOUNDS_OF_MATRIX; i++)
        layer->bounds[index * BOUNDS_OF_MATRIX + i] = *take_flattened(reader, NAME(ends[i], ends[i]), 1, 1);
    leave_module(reader, outer_scope);
}

static struct layer_spec *begin_normed(struct reader *reader, enum layer_kind kind, struct name before,
                                       struct name after)
{
    struct layer_spec *layer = &begin_layer(reader, kind)->spec;
    layer->norm = take_vector(reader, before, layer->hidden);
    layer->post_norm = take_vector(reader, after, layer->hidden);
    layer->epsilon = reader->epsilon;
    return layer;
}

static const float *take_head_norms(struct reader *reader, int width, int head_size)
{
    const float *query = take_vector(reader, NAME("self_attn.q_norm.weight", "attn_q_norm.weight"), head_size);
    const float *key = take_vector(reader, NAME("self_attn.k_norm.weight", "attn_k_norm.weight"), head_size);
    float *norms = new_vector(reader, 3 * (size_t)width);
    for (int i = 0; i < width; i++)
        norms[i] = query[i % head_size], norms[width + i] = key[i % head_size], norms[2 * width + i] = 1;
    return norms;
}

static void add_tower_attention(struct reader *reader)
{
    struct layer_spec *layer = begin_normed(reader, LAYER_ATTENTION, NAME("input_layernorm.weight", "ln1.weight"),
                                            NAME("post_attention_layernorm.weight", "attn_post_norm.weight"));
    struct attention_spec *spec = &layer->attention;
    *spec = (struct attention_spec){.scale = 1, .turns_halves = true};
    read_tower_heads(reader, 100, spec);
    int hidden = layer->hidden, width = spec->heads * spec->head_size;
    spec->head_norms = take_head_norms(reader, width, spec->head_size);
    take_bounded(reader, NAME("self_attn.q_proj.", "attn_q."), 0, &spec->query, width, hidden);
    take_bounded(reader, NAME("self_attn.k_proj.", "attn_k."), 1, &spec->key, width, hidden);
    take_bounded(reader, NAME("self_attn.v_proj.", "attn_v."), 2, &spec->value, width, hidden);
    take_bounded(reader, NAME("self_attn.o_proj.", "attn_out."), 3, &spec->output, hidden, width);
}

static void add_block(struct reader *reader, const struct encoder_style *style)
{
    (void)style;
    add_tower_attention(reader);
    struct layer_spec *layer = begin_normed(reader, LAYER_FFN, NAME("pre_feedforward_layernorm.weight", "ln2.weight"),
                                            NAME("post_feedforward_layernorm.weight", "ffn_post_norm.weight"));
    struct ffn_spec *spec = &layer->ffn;
    spec->activation = ACTIVATION_GEGLU;
    int width =
        setting_size(reader, NAME("vision_config.intermediate_size", "vision.feed_forward_length"), 0, MAX_WIDTH);
    take_bounded(reader, NAME("mlp.gate_proj.", "ffn_gate."), 0, &spec->gate, width, layer->hidden);
    take_bounded(reader, NAME("mlp.up_proj.", "ffn_up."), 1, &spec->up, width, layer->hidden);
    take_bounded(reader, NAME("mlp.down_proj.", "ffn_down."), 2, &spec->down, layer->hidden, width);
}

/* Of the table for columns and that for rows, only as much is kept as the widest image reaches. */
static void take_positions(struct reader *reader, int side, struct positions_op *out)
{
    struct name name = NAME("patch_embedder.position_embedding_table", "position_embd.weight");
    const struct tensor *tensor = require_tensor(reader, name);
    int stored = tensor && tensor->dimensions == 3 ? (int)MIN(tensor->shape[1], MAX_TABLE_SIDE) : 0;
    if (stored < side) {
        reader_fail(reader, "the tower has positions for %d patches a side, and an image may have %d", stored, side);
        return;
    }
    int hidden = reader->description->hidden;
    float *table = take_stacked_values(reader, name, (struct extent){2, stored, hidden});
    if (reader->failed)
        return;
    memmove(table + side * hidden, table + stored * hidden, (size_t)side * (size_t)hidden * sizeof *table);
    *out = (struct positions_op){.table = {table, 2 * side * hidden}, .side = side, .by_axis = true};
}

static void add_patches(struct reader *reader, const struct tower *tower)
{
    static const struct tower_style style = {.patches = {NULL, "patch_embd"}, .frames = 1};
    struct patches_spec *spec = &begin_layer(reader, LAYER_PATCHES)->spec.patches;
    int hidden = reader->description->hidden, columns = 3 * tower->patch * tower->patch;
    struct name name = NAME("patch_embedder.input_proj.weight", NULL);
    if (reading_gguf(reader))
        take_patch_kernels(reader, &style, tower->patch, &spec->matrix);
    else
        spec->matrix = held_matrix(take_values(reader, name, hidden, columns), hidden, columns);
    take_positions(reader, tower->max_tokens * tower->merge, &spec->positions);
}

/* The mean of a token's patches is multiplied by sqrt(hidden), standardised in the large tower, and normed. */
static void add_merger(struct reader *reader, struct tower *tower)
{
    struct layer_spec *layer = &begin_layer(reader, LAYER_MERGER)->spec;
    int hidden = layer->hidden, rows = tower->merge * tower->merge;
    float *ones = new_vector(reader, (size_t)hidden);
    float *scale = new_vector(reader, (size_t)hidden), *bias = new_vector(reader, (size_t)hidden);
    bool standardises = find_tensor(reader, shift_name);
    const float *shift = standardises ? take_vector(reader, shift_name, hidden) : bias;
    const float *factor = standardises ? take_vector(reader, NAME("std_scale", "std_scale"), hidden) : ones;
    for (int i = 0; i < hidden; i++) {
        ones[i] = 1;
        scale[i] = sqrtf((float)hidden) / (float)rows * factor[i];
        bias[i] = -shift[i] * factor[i];
    }
    layer->norm = ones;
    layer->epsilon = reader->epsilon;
    layer->merger.join = (struct join_op){rows, {scale, hidden}, {bias, hidden}};
    take_merger_output(
        reader, tower, &(struct encoder_style){0},
        NAME("/model.embed_vision.embedding_projection|/embed_vision.embedding_projection", "/mm.input_projection"),
        &layer->merger);
}

/* An mmproj does not say. But the published models that do are those whose tower standardises. */
static bool attends_both_ways(struct reader *reader)
{
    if (reading_gguf(reader))
        return find_tensor(reader, shift_name);
    return str_equal(json_str(setting(reader, NAME("use_bidirectional_attention", NULL))), STR("vision"));
}

static void read_tower(struct reader *reader, struct tower *tower)
{
    setting_require(reader, NAME(PROCESSOR("do_normalize"), NULL), "false");
    read_tower_sizes(reader, tower);
    tower->merge =
        setting_size(reader, NAME("vision_config.pooling_kernel_size", "vision.projector.scale_factor"), 3, 8);
    if (!tower->tokens_given)
        tower->max_tokens = setting_size(reader, NAME(PROCESSOR("max_soft_tokens"), NULL), USUAL_TOKENS, MOST_TOKENS);
    tower->max_view_tokens = tower->max_tokens = MIN(tower->max_tokens, MOST_TOKENS);
    tower->bidirectional = attends_both_ways(reader);
    add_patches(reader, tower);
    add_tower_blocks(reader, &(struct encoder_style){.blocks = "encoder.layers"}, add_block);
    add_merger(reader, tower);
}

/* The most tokens that keep the image's proportions. A sliver keeps one across. */
static struct image_layout lay_out(const struct tower *tower, int width, int height)
{
    double side = tower->patch * tower->merge;
    double growth = sqrt(tower->max_tokens * side * side / ((double)width * height));
    int columns = (int)(growth * width / side), rows = (int)(growth * height / side);
    if (!rows)
        rows = 1, columns = MIN(width / height, tower->max_tokens);
    else if (!columns)
        columns = 1, rows = MIN(height / width, tower->max_tokens);
    return (struct image_layout){columns * (int)side, rows * (int)side, 1, columns, rows};
}

static void spell(const struct tower *tower, struct image_layout layout, struct buffer *out)
{
    buffer_append_str(out, STR("<|image>"));
    repeat_image_token(tower, layout, out);
    buffer_append_str(out, STR("<image|>"));
}

const struct tower_family gemma4_tower = {
    .folder_types = "gemma4",
    .gguf_types = "gemma4v",
    .roots = "model.vision_tower.|vision_tower.",
    .image_token = IMAGE_TOKEN,
    .placeholder = IMAGE_TOKEN,
    .pads_tokens = true,
    .read = read_tower,
    .lay_out = lay_out,
    .cut = scale_whole,
    .spell = spell,
};
