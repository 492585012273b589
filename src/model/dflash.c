#include "model/dflash.h"

#include <limits.h>
#include <math.h>

#include "base/alloc.h"
#include "model/blocks.h"

/* Folders keep the drafter's own settings in either place. */
#define OWN(key) "dflash_config." key "|" key

enum { MAX_FEATURES = 16, MAX_CONV_TAPS = 8, USUAL_BLOCK = 16, USUAL_CANDIDATES = 16 };

static const struct attention_style attention = {
    .head_norms = true,
    .head_size = 128,
    .rope = {.theta = 1e4, .turned_share = 1},
};

static const struct name mix_name = {"/fc.weight", "/fc.weight"};
static const struct name summary_name = {"candidate_selector.hidden_projection.weight", "selector_hidden.weight"};

bool is_dflash(struct reader *reader)
{
    return find_tensor(reader, mix_name);
}

static void check_settings(struct reader *reader)
{
    if (!setting(reader, NAME("dflash_config.mask_token_id", "target_layers")))
        reader_fail(reader, "this is not a DFlash drafter, nor a model that runs by itself");
    int hidden = setting_size(reader, NAME("hidden_size", "embedding_length"), 0, MAX_WIDTH);
    if (hidden != reader->description->hidden)
        reader_fail(reader, "it was made for a model with a hidden size of %d, and this one has %d", hidden,
                    reader->description->hidden);
    setting_require(reader, NAME("hidden_act", "hidden_activation"), "silu|swish");
    setting_require(reader, NAME("rope_is_neox_style", NULL), "true");
    setting_require(reader, NAME("dflash_config.use_swa", NULL), "false");
    setting_require(reader, NAME(OWN("final_logit_softcapping"), "final_logit_softcapping"), "0");
    setting_require(
        reader, NAME(OWN("input_embedding_scale") "|" OWN("output_multiplier"), "embedding_scale|logit_scale"), "1");
    setting_require(reader, NAME("dflash_config.attention_value_scale", "attention.value_scale"), "1");
}

/* The model's blocks whose outputs it reads, in ascending order. Returns how many. */
static int read_feature_blocks(struct reader *reader, int model_blocks, int blocks[MAX_FEATURES])
{
    int made_for = setting_size(reader, NAME("num_target_layers", NULL), model_blocks, MAX_BLOCKS);
    if (made_for != model_blocks)
        reader_fail(reader, "it was made for a model of %d layers, and this one has %d", made_for, model_blocks);
    struct json_object *list = setting(reader, NAME(OWN("target_layer_ids"), "target_layers"));
    int count = json_object_is_type(list, json_type_array) ? (int)json_object_array_length(list) : reader->block_count;
    if (count < 1 || count > MAX_FEATURES)
        reader_fail(reader, "it must read from 1 to %d of the model's layers, not %d", MAX_FEATURES, count);
    for (int i = 0; i < count && !reader->failed; i++) {
        if (json_object_is_type(list, json_type_array)) /* GGUF counts the embedding too */
            blocks[i] = MAX(json_object_get_int(json_object_array_get_idx(list, (size_t)i)), -1) - reading_gguf(reader);
        else
            blocks[i] = count == 1 ? model_blocks / 2 : (int)rint(1 + i * (model_blocks - 4.0) / (count - 1));
        if (blocks[i] < (i ? blocks[i - 1] : 0) || blocks[i] >= model_blocks)
            reader_fail(reader, "the layers that it reads must ascend, and lie among the model's %d", model_blocks);
    }
    return reader->failed ? 0 : count;
}

static void insert_feature(struct reader *reader, int block)
{
    struct described_layer *feature = begin_layer(reader, LAYER_FEATURE), **layers = reader->description->layers;
    feature->block = block;
    int at = 1, last = reader->description->layer_count - 1;
    while (layers[at]->spec.kind != LAYER_HEAD && layers[at]->block <= block)
        at++;
    memmove(layers + at + 1, layers + at, (size_t)(last - at) * sizeof *layers);
    layers[at] = feature;
}

static void add_features(struct reader *reader, int model_blocks)
{
    int blocks[MAX_FEATURES], count = read_feature_blocks(reader, model_blocks, blocks);
    for (int i = 0; i < count; i++)
        insert_feature(reader, blocks[i]);
    struct described_layer *layer = begin_layer(reader, LAYER_FEATURE_MIX);
    /* Features are not normed, and their outliers would drown a large block. */
    int hidden = reader->description->hidden;
    take_matrix(reader, (struct matrix_request){mix_name, hidden, BITS_8, &layer->spec.feature_mix.mix, 0},
                count * hidden);
}

static void take_conv(struct reader *reader, struct name base, struct name projection)
{
    struct name taps = NAME(OWN("conv_kernel_size"), "conv_kernel_size");
    if (!setting(reader, taps))
        return;
    struct block_conv_spec *spec = &current_layer(reader)->spec.block_conv;
    int hidden = reader->description->hidden;
    spec->taps = setting_size(reader, taps, 0, MAX_CONV_TAPS);
    spec->group = setting_size(reader, NAME(OWN("conv_group_size"), "conv_group_size"), 0, hidden);
    if (hidden % spec->group)
        reader_fail(reader, "conv_group_size does not divide the hidden size");
    spec->base = take_stacked_values(reader, base, (struct extent){2, spec->taps, hidden});
    int rows = 2 * spec->taps * (hidden / spec->group);
    take_matrix(reader, (struct matrix_request){projection, rows, BITS_8, &spec->projection, 0}, hidden);
}

static void read_reach(struct reader *reader, struct attention_spec *spec)
{
    const char *type = block_type(reader, "full_attention|sliding_attention");
    bool slides = type ? !strcmp(type, "sliding_attention")
                       : json_object_get_boolean(block_setting(reader, NAME(NULL, "attention.sliding_window_pattern")));
    if (slides)
        spec->window = setting_size(reader, NAME("sliding_window", "attention.sliding_window"), 0, INT_MAX / 2);
    struct json_object *causal = setting(reader, NAME("is_causal|dflash_config.causal", "attention.causal"));
    spec->whole_span = causal ? !json_object_get_boolean(causal) : !slides;
    if (slides && spec->window < MAX_BLOCK_ROWS)
        reader_fail(reader, "its sliding window is shorter than a block");
}

static void add_block(struct reader *reader)
{
    add_attention(reader, &attention);
    struct described_layer *layer = current_layer(reader);
    layer->spec.attention.context_norm =
        take_norm(reader, NAME("/hidden_norm.weight", "/enc.output_norm.weight"), layer->spec.hidden);
    read_reach(reader, &layer->spec.attention);
    take_conv(reader, NAME("attention_conv.base_kernel", "attn_conv_base"),
              NAME("attention_conv.kernel_projection.weight", "attn_conv_proj.weight"));
    add_feed_forward(reader, &(struct ffn_style){.activation = ACTIVATION_SWIGLU});
    take_conv(reader, NAME("mlp_conv.base_kernel", "ffn_conv_base"),
              NAME("mlp_conv.kernel_projection.weight", "ffn_conv_proj.weight"));
}

static void add_selector(struct reader *reader, struct block_drafting *blocks, struct head_spec *head)
{
    int hidden = reader->description->hidden, vocabulary = reader->description->vocabulary;
    blocks->rank = setting_size(reader, NAME(OWN("selector_rank"), "selector_rank"), 0, hidden);
    blocks->candidates = setting_size(reader, NAME(OWN("selector_top_k"), "selector_top_k"), 0, MAX_TOP_LOGPROBS);
    take_matrix(reader, (struct matrix_request){summary_name, blocks->rank, BITS_8, &head->summary, 0}, hidden);
#define CODEBOOK(name)                                                                                                 \
    NAME("candidate_selector." name "_codebook|candidate_selector." name "_codebook.weight", "selector_" name ".weigh" \
                                                                                             "t")
    blocks->predecessors = take_bf16(reader, CODEBOOK("predecessor"), vocabulary, blocks->rank);
    blocks->successors = take_bf16(reader, CODEBOOK("successor"), vocabulary, blocks->rank);
}

static int32_t read_mask_token(struct reader *reader)
{
    int64_t token = -1;
    struct json_object *value = setting(reader, NAME("dflash_config.mask_token_id", NULL));
    if (reading_gguf(reader))
        gguf_get_int(reader->checkpoint->parts[0], "tokenizer.ggml.mask_token_id", &token);
    else if (json_object_is_type(value, json_type_int))
        token = json_object_get_int64(value);
    if (token < 0 || token >= reader->description->vocabulary)
        reader_fail(reader, "its mask_token_id is not one of the model's tokens");
    return (int32_t)token;
}

void add_dflash(struct reader *reader, int model_blocks)
{
    struct description *description = reader->description;
    check_settings(reader);
    reader->block_count = setting_size(reader, NAME("num_hidden_layers", "block_count"), 0, MAX_BLOCKS);
    reader->epsilon = (float)setting_positive(reader, NAME("rms_norm_eps", "attention.layer_norm_rms_epsilon"), 1e-6);
    struct block_drafting *blocks = description->blocks = xcalloc(1, sizeof *blocks);
    int rows = setting_size(reader, NAME(OWN("block_size"), "block_size"), USUAL_BLOCK, MAX_WIDTH);
    *blocks =
        (struct block_drafting){MIN(rows, MAX_BLOCK_ROWS), read_mask_token(reader), .candidates = USUAL_CANDIDATES};

    add_features(reader, model_blocks);
    for (int block = 0; block < reader->block_count && !reader->failed; block++) {
        enter_block(reader, block);
        add_block(reader);
    }
    leave_blocks(reader);
    struct head_spec *head = &begin_normed_layer(reader, LAYER_HEAD, final_norm_name)->spec.head;
    head->tied = true;
    if (find_tensor(reader, summary_name))
        add_selector(reader, blocks, head);
}
