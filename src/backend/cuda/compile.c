#include <stdlib.h>

#include "backend/cuda/offload.h"
#include "backend/cuda/program.h"

#define REFUSE(format, ...) failure(why, "the CUDA back end takes " format "; use --backend cpu", __VA_ARGS__)

static bool supports_scan(const struct scan_op *scan, struct error *why)
{
    if (scan->rule == SCAN_GATED_DELTA &&
        (scan->key_size != KEY_SIZE || scan->value_size != KEY_SIZE || scan->taps != CONV_TAPS))
        return REFUSE("DeltaNet heads of %d with %d convolution taps, not %d by %d with %d", KEY_SIZE, CONV_TAPS,
                      scan->key_size, scan->value_size, scan->taps);
    if (scan->rule == SCAN_MAMBA2 &&
        (scan->key_size != KEY_SIZE || scan->taps != CONV_TAPS || scan->value_size % 8 ||
         scan->value_size > MAX_VALUE_SIZE || scan->heads / scan->key_heads * scan->value_size > MAX_GROUP_COLUMNS))
        return REFUSE("Mamba-2 with a state of %d, %d convolution taps, heads of a multiple of 8 up to %d and groups "
                      "of up to %d values",
                      KEY_SIZE, CONV_TAPS, MAX_VALUE_SIZE, MAX_GROUP_COLUMNS);
    return true;
}

static bool supports_weights(const struct op *op, struct error *why)
{
    const struct matrix_source *first = op->weights->matrices;
    if (first->columns > MAX_COLUMNS)
        return REFUSE("matrices of up to %d columns, not %d", MAX_COLUMNS, first->columns);
    if (op->kind != OP_PRODUCT && first->rows > MAX_VOCABULARY)
        return REFUSE("up to %d tokens, not %d", MAX_VOCABULARY, first->rows);
    return true;
}

static bool has_activation(const struct weights *weights)
{
    enum activation activation = weights->activation;
    return !weights->offloaded || !activation || is_fused_activation(activation) || is_gated(activation);
}

/* What the op has that no kernel does, or NULL. */
static const char *missing_kernel(const struct op *op)
{
    const struct attend_op *attend = &op->attend;
    if (op->weights && op->weights->heads && (op->weights->matrices->columns | op->product.carried) % 4)
        return "heads that are no multiple of 4";
    if (op->weights && !has_activation(op->weights))
        return "its activation";
    switch (op->kind) {
    case OP_NORM:
        return op->norm.group % 4 ? "groups that are no multiple of 4" : NULL;
    case OP_SCALE:
        return op->in != op->out ? "a result of its own" : NULL;
    case OP_ATTEND:
    case OP_SPARSE_ATTEND:
        if (op->pool->latent_size &&
            (op->pool->latent_size != LARGE_HEAD_SIZE || op->pool->head_size != LATENT_KEY_SIZE))
            return "a latent that is not 512 wide, with 64 values that turn";
        if (op->kind == OP_SPARSE_ATTEND && op->pool->head_size == LARGE_HEAD_SIZE)
            return "heads of 512";
        if (op->pool->device != op->device)
            return "the keys of a layer that runs on the CPU";
        return attend->sinks.values && op->pool->head_size != SINK_HEAD_SIZE ? "sinks in heads that are not 64 wide"
                                                                             : NULL;
    case OP_SELECT_KEYS:
        return op->pool->head_size % 8 || op->pool->head_size > MAX_INDEXER_SIZE
                   ? "heads that are over 256 wide or no multiple of 8"
                   : NULL;
    case OP_NGRAMS:
        return "an n-gram table";
    case OP_LAYER_NORM:
        return op->layer_norm.weight.count % 4 ? "a width that is no multiple of 4" : NULL;
    case OP_SPAN_ATTEND:
        return op->span_attend.head_size % 2 || op->span_attend.head_size > MAX_SPAN_HEAD_SIZE
                   ? "heads that are odd or over 128 wide"
                   : NULL;
    default:
        return NULL;
    }
}

bool program_supports(const struct device *device, const struct op *op, struct error *why)
{
    if (missing_kernel(op))
        return REFUSE("no '%s' with %s", op->name, missing_kernel(op));
    const struct graph_value *in = &device->graph->values[op->in], *out = &device->graph->values[op->out];
    int head_size = is_attention(op) ? value_size_of(op->pool) : 64;
    if (head_size != 64 && head_size != 128 && head_size != 256 && head_size != LARGE_HEAD_SIZE)
        return REFUSE("attention heads of 64, 128, 256 or 512, not %d", head_size);
    bool any_width = is_group_norm(op) || picks_streams(device->graph, op) || (op->kind == OP_ADD && op->residual);
    bool is_norm = op->kind == OP_NORM || op->kind == OP_LAYER_NORM || op->kind == OP_COPY || op->kind == OP_ADD;
    if (is_norm && !any_width && in->width > MAX_HIDDEN)
        return REFUSE("a hidden size of up to %d, not %d", MAX_HIDDEN, in->width);
    if (op->kind == OP_COPY && in->width != out->width && (in->width | op->column) % 4)
        return REFUSE("a hidden size that is a multiple of 4 for '%s', not %d", op->name, in->width);
    if (op->kind == OP_SPAN_CONV && op->span_conv.group % 4)
        return REFUSE("a conv_group_size that is a multiple of 4, not %d", op->span_conv.group);
    if (op->kind == OP_ROUTE && (out->experts > MAX_EXPERTS || out->fan_out >= CHOICE_STRIDE))
        return REFUSE("up to %d of %d experts, not %d of %d", CHOICE_STRIDE - 1, MAX_EXPERTS, out->fan_out,
                      out->experts);
    return (op->kind != OP_SCAN || supports_scan(&op->scan, why)) && (!op->weights || supports_weights(op, why));
}

/* One norm kernel adds an update to the residual stream, picks the outputs' rows and norms them. And the CPU takes both
 * products of an offloaded network at once. */
static bool fuses(const struct graph *graph, const struct op *op, const struct op *next)
{
    bool picks = graph->values[next->out].outputs_only, is_last_use = !graph_next_reader(graph, next, op->out);
    if (is_group_norm(next))
        return false;
    if (next->kind == OP_LAYER_NORM)
        return op->kind == OP_ADD && next->in == op->out && op->residual;
    if (op->kind == OP_ADD || op->kind == OP_COMBINE)
        return (next->kind == OP_NORM || next->kind == OP_COPY) && next->in == op->out && (!picks || is_last_use);
    if (op->kind == OP_COPY)
        return next->kind == OP_NORM && next->in == op->out && picks && is_last_use;
    return op->activated && op->weights->offloaded;
}

/* The forms in which an op's kernels read `in` and `second`, and those in which they can write `out`. Reading segments
 * includes reading plain floats. */
static const struct {
    unsigned in, second, out;
} forms[OP_KINDS] = {
    [OP_EMBED] = {0, 0, AS_FLOATS},
    [OP_NORM] = {AS_SEGMENTS, 0, AS_FLOATS | AS_HALVES | AS_CODES},
    [OP_COPY] = {AS_SEGMENTS, 0, AS_FLOATS | AS_HALVES},
    [OP_ADD] = {AS_SEGMENTS, 0, AS_FLOATS},
    [OP_SCALE] = {0, AS_FLOATS, 0},   /* it scales whichever forms its value has */
    [OP_PRODUCT] = {0, 0, AS_FLOATS}, /* what it reads depends on its weights */
    [OP_ATTEND] = {AS_FLOATS, AS_FLOATS, AS_HALVES},
    [OP_SPARSE_ATTEND] = {AS_FLOATS, 0, AS_HALVES},
    [OP_SELECT_KEYS] = {AS_FLOATS, 0, 0},
    [OP_NGRAM_GATE] = {AS_FLOATS, AS_FLOATS, AS_FLOATS},
    [OP_SCAN] = {AS_FLOATS, 0, AS_HALVES},
    [OP_TOKEN_SHIFT] = {AS_FLOATS, AS_FLOATS, AS_HALVES},
    [OP_SPAN_CONV] = {AS_SEGMENTS, AS_FLOATS, AS_HALVES},
    [OP_SHORT_CONV] = {AS_FLOATS, 0, AS_HALVES},
    [OP_MIX_STREAMS] = {AS_FLOATS, AS_FLOATS, AS_FLOATS | AS_HALVES},
    [OP_ADD_TO_STREAMS] = {AS_SEGMENTS, AS_SEGMENTS, AS_FLOATS},
    [OP_ROUTE] = {AS_FLOATS, 0, 0},
    [OP_COMBINE] = {AS_FLOATS, AS_SEGMENTS, AS_FLOATS},
    [OP_SAMPLE] = {0, AS_FLOATS, 0},
    [OP_LAYER_NORM] = {AS_FLOATS, 0, AS_FLOATS | AS_HALVES},
    [OP_SPAN_ATTEND] = {AS_FLOATS, 0, AS_HALVES},
    [OP_POOL] = {AS_FLOATS, 0, 0},
    [OP_PATCHES] = {0, 0, AS_HALVES},
    [OP_JOIN] = {AS_FLOATS, 0, AS_HALVES},
    [OP_CLAMP] = {0, 0, AS_FLOATS | AS_HALVES}, /* it reads the most exact form */
    [OP_GEGLU] = {AS_FLOATS, AS_FLOATS, AS_FLOATS | AS_HALVES},
};

static bool need(struct gpu *gpu, const struct op *op, int id, unsigned form, struct error *why)
{
    struct gpu_value *value = &gpu->values[id];
    if (!id)
        return true;
    if (!value->offered && op->kind != OP_SPARSE_ATTEND) /* it comes from another device */
        *value = (struct gpu_value){AS_FLOATS, AS_FLOATS, .stride = ROUND_UP(value_of(gpu, id)->width, PART_ROWS)};
    if (form == AS_SEGMENTS && !(value->offered & AS_SEGMENTS))
        form = AS_FLOATS;
    /* A product can round floats for itself. */
    bool rounds = form == AS_HALVES && op->kind == OP_PRODUCT && !op->routing && value->offered == AS_FLOATS &&
                  value->stride <= MAX_HIDDEN;
    value->needed |= form | (rounds ? AS_FLOATS : 0);
    return !form || rounds || value->offered & form || REFUSE("no input to '%s' from the op before it", op->name);
}

/* The form that a product quantises for itself or hands to the CPU, and that a clamp reads. */
static bool need_exact(struct gpu *gpu, const struct op *op, struct error *why)
{
    struct gpu_value *in = &gpu->values[op->in];
    in->products_read_floats = true;
    return need(gpu, op, op->in, in->offered == AS_HALVES ? AS_HALVES : AS_FLOATS, why);
}

static bool need_operands(struct gpu *gpu, const struct op *op, struct error *why)
{
    const struct gpu_weights *weights = weights_of(gpu, op);
    struct gpu_value *in = &gpu->values[op->in];
    bool exact = op->weights->offloaded && !op[-1].fused;
    for (int i = 0; i < weights->panel_parts; i++)
        gpu->has_integer_products |= gpu->integer && layouts[weights->panels[i].stack.layout].block;
    if (op->weights->heads)
        return need_exact(gpu, op, why);
    if (!need(gpu, op, op->in, weights->run_count ? AS_HALVES : 0, why))
        return false;
    for (int i = 0; i < weights->panel_parts; i++) {
        int block = layouts[weights->panels[i].stack.layout].block;
        if (in->offered & AS_CODES && !in->written_block)
            in->written_block = block;
        if (block)
            in->coded[coded_form(block)].block = block;
        exact |= !block || block != in->written_block;
    }
    return !exact || need_exact(gpu, op, why);
}

/* Codes cannot be scaled in place, so every product then quantises for itself. */
static void withdraw_codes(struct gpu_value *value)
{
    value->needed |= value->written_block ? AS_FLOATS : 0;
    value->offered &= ~(unsigned)AS_CODES;
    value->written_block = 0;
}

static void offer_results(struct gpu *gpu, const struct op *op)
{
    struct gpu_value *out = &gpu->values[op->out];
    if (op->activated)
        gpu->values[op->activated] =
            (struct gpu_value){weights_of(gpu, op)->panel_parts ? AS_FLOATS | AS_HALVES | AS_CODES : AS_HALVES,
                               .stride = ROUND_UP(value_of(gpu, op->activated)->width, PART_ROWS), .shrunk = true};
    if (op->kind == OP_SCALE)
        withdraw_codes(out);
    if (!op->out || op->residual || op->out == op->in)
        return;
    out->offered = forms[op->kind].out;
    out->shrunk =
        op->kind == OP_SHORT_CONV || op->kind == OP_GEGLU || (op->kind == OP_CLAMP && gpu->values[op->in].shrunk);
    if ((op->kind == OP_SHORT_CONV && op->short_conv.rule == CONV_SILU) ||
        (op->kind == OP_JOIN && op->join.scale.values))
        out->offered = AS_FLOATS;
    out->stride = ROUND_UP(value_of(gpu, op->out)->width, PART_ROWS);
    if (joins_columns(gpu->device.graph, op)) /* for a product, or as a residual's streams */
        out->offered = graph_next_reader(gpu->device.graph, op, op->out)->kind == OP_PRODUCT ? AS_HALVES : AS_FLOATS;
    if (op->kind == OP_PRODUCT && !op->weights->heads) {
        out->from = weights_of(gpu, op);
        out->stride = out->from->width;
        out->offered = out->from->runs->matrix.segments > 1 ? AS_SEGMENTS : AS_FLOATS;
    }
    if (is_group_norm(op))
        out->offered = AS_FLOATS | AS_HALVES, out->needed = AS_FLOATS;
    else if (forms[op->kind].out == AS_FLOATS || forms[op->kind].out == AS_HALVES)
        out->needed = out->offered; /* the other kernels always write what they can */
}

static bool use_tiling(struct gpu *gpu, const struct op *op, const struct tiling *tiling, struct gpu_op *program,
                       struct error *why)
{
    int index = 0;
    while (index < gpu->sizes.tiling_count && memcmp(&gpu->sizes.tilings[index], tiling, sizeof *tiling) != 0)
        index++;
    if (index == MAX_TILINGS)
        return REFUSE("attention layers of at most %d shapes", MAX_TILINGS);
    gpu->sizes.tilings[own_op(gpu, op)->tiling = index] = *tiling;
    gpu->sizes.tiling_count = MAX(gpu->sizes.tiling_count, index + 1);
    program->used_tilings |= op->out ? 1u << index : 0;
    return true;
}

static bool compile_attend(struct gpu *gpu, const struct op *op, struct program stretch, struct error *why)
{
    struct gpu_op *program = &gpu->ops[stretch.first];
    struct state_pool *pool = op->pool;
    int tiles = pool->latent_size ? 1 : 2 * pool->kv_heads, value_size = value_size_of(pool);
    pool->bytes = (size_t)tiles * (size_t)page_tile_bytes(pool->head_size, gpu->kv_bits);
    program->uses_windows |= pool->kind == POOL_WINDOW_KV;
    bool masked = op->attend.whole_span || op->kind == OP_SPARSE_ATTEND;
    struct tiling tiling = {
        .heads = op->attend.heads,
        .kv_heads = pool->kv_heads,
        .head_size = value_size,
        .window = pool->window,
        .window_pages = pool->kind == POOL_WINDOW_KV,
        .whole_span = op->attend.whole_span,
        .max_splits = MAX(16, MIN(128 / pool->kv_heads, 64)), /* enough that one deep row fills a large card */
        .wide_pairs =
            wide_tile_pairs(has_hopper_tiles(gpu->launch.hopper, gpu->kv_bits, masked, value_size), value_size),
        .serves_outputs = op->out && !masked && graph_serves_only_outputs(gpu->device.graph, stretch, op),
    };
    return use_tiling(gpu, op, &tiling, program, why);
}

static bool compile_selection(struct gpu *gpu, const struct op *op, struct gpu_op *program, struct error *why)
{
    op->pool->bytes = (size_t)indexer_page_bytes(op->pool->head_size, op->pool->key_group);
    struct tiling rows = {
        .heads = 1, .kv_heads = 1, .head_size = op->pool->head_size, .max_splits = 1, .wide_pairs = NARROW_TILE_PAIRS};
    return use_tiling(gpu, op, &rows, program, why);
}

/* Both stay multiples of 16 bytes. */
static void size_recurrent_pool(struct state_pool *pool, int state_floats, int log_floats)
{
    pool->bytes = ROUND_UP((size_t)state_floats, 4) * sizeof(float);
    pool->log_bytes = ROUND_UP((size_t)log_floats, 4) * sizeof(float);
}

static bool compile_op(struct gpu *gpu, const struct op *op, struct program stretch, struct error *err)
{
    struct gpu_op *program = &gpu->ops[stretch.first];
    bool in_norm = op->kind == OP_NORM && op[-1].kind == OP_COPY && op[-1].fused;
    if (value_of(gpu, op->in)->outputs_only && !op->weights && !in_norm && op->kind != OP_POOL &&
        op[-1].kind != OP_JOIN)
        return failure(err, "the CUDA back end cannot run '%s' on the outputs' rows alone", op->name);
    if (op->weights && op->weights->offloaded && !offload_add(gpu, op, err))
        return false;
    if (op->weights && op->in && !need_operands(gpu, op, err))
        return false;
    if (op->kind == OP_CLAMP && !need_exact(gpu, op, err))
        return false;
    if (!(in_norm || need(gpu, op, op->in, forms[op->kind].in, err)) ||
        !need(gpu, op, op->second, forms[op->kind].second, err) || !need(gpu, op, op->residual, AS_FLOATS, err))
        return false;
    offer_results(gpu, op);
    if ((op->kind == OP_EMBED && !op->embed.by_token) || op->kind == OP_PATCHES) {
        gpu->sizes.hidden = value_of(gpu, op->out)->width;
        program->uses_embeddings = true;
    }
    if (op->kind == OP_SAMPLE && !gpu->sizes.vocabulary) /* the model's, since a drafter takes no masks */
        gpu->sizes.vocabulary = op->weights->matrices->rows;
    if (op->kind == OP_TOKEN_SHIFT)
        size_recurrent_pool(op->pool, gpu->sizes.shifted = op->token_shift.width, op->token_shift.width);
    if (op->kind == OP_SHORT_CONV)
        size_recurrent_pool(op->pool, op->pool->state_floats, value_of(gpu, op->out)->width);
    if (op->kind == OP_SCAN) /* a log row runs from the channels through the alphas */
        size_recurrent_pool(op->pool, op->scan.heads * head_state_floats(op->scan.value_size),
                            column_of(gpu, op->in, op->scan.alphas) + op->scan.heads -
                                column_of(gpu, op->in, op->scan.channels));
    if (op->kind == OP_SELECT_KEYS)
        return compile_selection(gpu, op, program, err);
    return !is_attention(op) || compile_attend(gpu, op, stretch, err);
}

bool program_compile(struct device *device, struct program program, struct error *err)
{
    struct gpu *gpu = gpu_of(device);
    if (!gpu->values) {
        gpu->values = xcalloc((size_t)device->graph->value_count, sizeof *gpu->values);
        gpu->ops = xcalloc((size_t)device->graph->op_count, sizeof *gpu->ops);
    }
    for (int i = program.first; i < program.end; i++) {
        struct op *op = &device->graph->ops[i];
        op->fused = i + 1 < program.end && fuses(device->graph, op, op + 1);
        if (!compile_op(gpu, op, program, err))
            return false;
    }
    gpu_name_arithmetic(gpu);
    return true;
}
