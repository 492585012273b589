/* Recurrent layers: Gated DeltaNet and Mamba-2. */
#include "base/alloc.h"
#include "model/blocks.h"
#include "model/portable_math.h"

/* GGUF gives the size of all heads together. */
static int read_head_size(struct reader *reader, const char *folder_key, int heads)
{
    int parts = reading_gguf(reader) ? heads : 1;
    int size = setting_size(reader, NAME(folder_key, "ssm.inner_size"), 0, parts * MAX_HEAD_SIZE) / parts;
    return MAX(size, 1);
}

static void read_delta_net_sizes(struct reader *reader, struct delta_net_spec *spec)
{
    spec->key_heads = setting_size(reader, NAME("linear_num_key_heads", "ssm.group_count"), 0, MAX_HEADS);
    spec->value_heads = setting_size(reader, NAME("linear_num_value_heads", "ssm.time_step_rank"), 0, MAX_HEADS);
    spec->key_size = setting_size(reader, NAME("linear_key_head_dim", "ssm.state_size"), 0, MAX_HEAD_SIZE);
    spec->conv_taps = setting_size(reader, NAME("linear_conv_kernel_dim", "ssm.conv_kernel"), 0, MAX_HEAD_SIZE);
    spec->value_size = read_head_size(reader, "linear_value_head_dim", spec->value_heads);
    if (spec->value_heads % spec->key_heads)
        reader_fail(reader, "%d DeltaNet value heads cannot share %d key heads", spec->value_heads, spec->key_heads);

    /* Converters to GGUF tile the value heads. Only Ollama's says whether it did. */
    struct json_object *reordered = setting(reader, NAME(NULL, "ssm.v_head_reordered"));
    spec->heads_tiled = reordered ? json_object_get_boolean(reordered) : reading_gguf(reader);
}

/* A folder stores the logarithm of the rate's magnitude, and GGUF the rate. */
static const float *take_decay_rates(struct reader *reader, int heads)
{
    float *rates = take_vector(reader, NAME("linear_attn.A_log|mixer.A_log", "ssm_a"), heads);
    for (int i = 0; i < heads; i++) {
        if (!reading_gguf(reader))
            rates[i] = -(float)portable_exp(fmin(rates[i], 88));
        if (rates[i] > 0)
            reader_fail(reader, "tensor %sssm_a holds a positive decay rate", reader->scope);
    }
    return rates;
}

void add_delta_net(struct reader *reader)
{
    struct delta_net_spec *spec = &begin_normed_layer(reader, LAYER_DELTA_NET, block_norm_name)->spec.delta_net;
    read_delta_net_sizes(reader, spec);
    int hidden = reader->description->hidden, heads = spec->value_heads;
    int width = heads * spec->value_size, channels = 2 * spec->key_heads * spec->key_size + width;

    spec->conv = take_values(reader, NAME("linear_attn.conv1d.weight", "ssm_conv1d.weight"), channels, spec->conv_taps);
    spec->decay_rate = take_decay_rates(reader, heads);
    spec->alpha_bias = take_vector(reader, NAME("linear_attn.dt_bias", "ssm_dt.bias|ssm_dt"), heads);
    spec->output_norm = take_vector(reader, NAME("linear_attn.norm.weight", "ssm_norm.weight"), spec->value_size);

    const struct matrix_request wide[] = {
        {NAME("linear_attn.in_proj_qkv.weight", "attn_qkv.weight"), channels, BITS_5, &spec->qkv, 0},
        {NAME("linear_attn.in_proj_z.weight", "attn_gate.weight"), width, BITS_4, &spec->gate, 0},
    };
    const struct matrix_request narrow[] = {
        {NAME("linear_attn.in_proj_b.weight", "ssm_beta.weight"), heads, BITS_8, &spec->beta, 0},
        {NAME("linear_attn.in_proj_a.weight", "ssm_alpha.weight"), heads, BITS_8, &spec->alpha, 0},
    };
    take_matrices(reader, NAME(NULL, "attn_qkv_gate.weight"), wide, COUNT_OF(wide), hidden);
    take_matrices(reader, NAME(NULL, "ssm_beta_alpha.weight"), narrow, COUNT_OF(narrow), hidden);
    struct name output = NAME("linear_attn.out_proj.weight", "ssm_out.weight");
    take_matrix(reader, (struct matrix_request){output, hidden, BITS_5, &spec->output, 0}, width);
}

static void read_mamba_sizes(struct reader *reader, struct mamba_spec *spec)
{
    spec->heads = setting_size(reader, NAME("mamba_num_heads", "ssm.time_step_rank"), 0, MAX_HEADS);
    spec->groups = setting_size(reader, NAME("mamba_n_groups|n_groups", "ssm.group_count"), 0, MAX_HEADS);
    spec->state_size = setting_size(reader, NAME("ssm_state_size", "ssm.state_size"), 0, MAX_HEAD_SIZE);
    spec->conv_taps = setting_size(reader, NAME("mamba_d_conv|conv_kernel", "ssm.conv_kernel"), 0, MAX_HEAD_SIZE);
    spec->head_size = read_head_size(reader, "mamba_head_dim", spec->heads);
    if (spec->heads % spec->groups)
        reader_fail(reader, "%d Mamba heads cannot form %d groups", spec->heads, spec->groups);
}

/* JSON has no infinity, so transformers may write {"__float__": "Infinity"}. */
static float read_limit(struct json_object *value)
{
    struct str special = json_str(json_get(value, "__float__"));
    if (special.data)
        return str_equal(special, STR("Infinity")) ? INFINITY : NAN;
    bool number = json_object_is_type(value, json_type_double) || json_object_is_type(value, json_type_int);
    return number ? (float)json_object_get_double(value) : NAN;
}

static void read_step_limits(struct reader *reader, struct mamba_spec *spec)
{
    struct json_object *limits = setting(reader, NAME("mamba_dt_limit|time_step_limit", NULL));
    bool pair = json_object_is_type(limits, json_type_array) && json_object_array_length(limits) == 2;
    spec->dt_min = pair ? read_limit(json_object_array_get_idx(limits, 0)) : 0;
    spec->dt_max = pair ? read_limit(json_object_array_get_idx(limits, 1)) : INFINITY;
    if ((limits && !pair) || !(spec->dt_min <= spec->dt_max))
        reader_fail(reader, "the setting time_step_limit must be a lowest and a highest number");
}

void add_mamba(struct reader *reader)
{
    struct mamba_spec *spec = &begin_normed_layer(reader, LAYER_MAMBA, block_norm_name)->spec.mamba;
    read_mamba_sizes(reader, spec);
    read_step_limits(reader, spec);
    int hidden = reader->description->hidden, heads = spec->heads;
    int inner = heads * spec->head_size, channels = inner + 2 * spec->groups * spec->state_size;
    int norm_rows = reading_gguf(reader) ? spec->groups : 1;

    spec->conv = take_values(reader, NAME("mixer.conv1d.weight", "ssm_conv1d.weight"), channels, spec->conv_taps);
    spec->conv_bias = take_vector(reader, NAME("mixer.conv1d.bias", "ssm_conv1d.bias"), channels);
    spec->decay_rate = take_decay_rates(reader, heads);
    spec->dt_bias = take_vector(reader, NAME("mixer.dt_bias", "ssm_dt.bias"), heads);
    spec->skip = take_vector(reader, NAME("mixer.D", "ssm_d"), heads);
    spec->output_norm = take_values(reader, NAME("mixer.norm.weight", "ssm_norm.weight"), norm_rows, inner / norm_rows);

    struct name input = NAME("mixer.in_proj.weight", "ssm_in.weight");
    struct name output = NAME("mixer.out_proj.weight", "ssm_out.weight");
    take_matrix(reader, (struct matrix_request){input, inner + channels + heads, BITS_4, &spec->input, 0}, hidden);
    take_matrix(reader, (struct matrix_request){output, hidden, BITS_5, &spec->output, 0}, inner);
}
