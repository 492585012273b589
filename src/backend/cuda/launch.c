/* Each op's kernels. An op that is fused into the next launches nothing, and leaves its work in the pass. */
#include "backend/cuda/offload.h"

static struct residual_update segments_of(const struct pass *p, int value)
{
    const struct gpu_value *v = &p->values[value];
    return (struct residual_update){p->values[value].floats, (size_t)p->launch->shape.rows * (size_t)v->stride,
                                    .count = v->needed & AS_SEGMENTS ? v->segments : value != NO_VALUE};
}

static void run_embed(struct pass *p, const struct op *op)
{
    const struct gpu_value *out = &p->values[op->out];
    const struct gpu_weights *table = weights_of(p->gpu, op);
    float scale = op->embed.scale ? op->embed.scale : 1;
    if (table->panel_parts)
        launch_panel_embed(p->launch, table->panels, op->weights->matrices->columns, out->floats, out->stride, scale,
                           op->embed.by_token);
    else if (op->embed.scale || op->embed.by_token)
        launch_scaled_embed(p->launch, &table->runs->matrix, out->floats, out->stride, scale, op->embed.by_token);
    else
        launch_embed(p->launch, &table->runs->matrix, out->floats, out->stride);
}

static void run_add(struct pass *p, const struct op *op)
{
    p->norm = pass_norm_of(p, op->out, p->values[op->residual].floats);
    p->norm.sum = p->values[op->out].floats;
    p->norm.update = segments_of(p, op->kind == OP_ADD ? op->in : op->second);
    if (op->kind == OP_COMBINE) {
        const struct gpu_value *routing = &p->values[op->routing];
        p->norm.update.expert_rows = p->values[op->in].floats;
        p->norm.update.choices = routing->route.placed;
        p->norm.update.experts_used = routing->route.used;
    }
    if (p->norm.hidden > MAX_HIDDEN)
        launch_add(p->launch, p->norm.sum, &p->norm.update, p->norm.width);
    else if (!op->fused)
        launch_norm(p->launch, &p->norm);
}

static void run_scale(struct pass *p, const struct op *op)
{
    const struct gpu_value *value = &p->values[op->in], *second = &p->values[op->second];
    struct residual_update runs = segments_of(p, op->in);
    struct scale_args args = {
        .segments = p->values[op->in].floats,
        .segment_stride = runs.segment_stride,
        .count = value->needed & ~AS_HALVES ? runs.count : 0,
        .width = value_of(p->gpu, op->in)->width,
        .stride = value->stride,
        .halves = value->offered & AS_HALVES ? value->halves : (struct activations){0},
        .factor = op->scale.factor,
        .factors = op->second ? second->floats + op->scale.first : NULL,
        .factors_stride = second->stride,
    };
    launch_scale(p->launch, &args);
}

/* Also copies: those are norms with no weight. */
static void run_norm(struct pass *p, const struct op *op)
{
    if (is_group_norm(op)) {
        launch_group_norm(p->launch,
                          &(struct group_norm_args){segments_of(p, op->in), op->norm.weight.values, op->norm.epsilon,
                                                    op->norm.group, op->norm.weight.count, p->values[op->out].stride,
                                                    p->values[op->out].floats, p->values[op->out].halves});
        return;
    }
    if (picks_streams(p->gpu->device.graph, op)) {
        launch_pick_rows(p->launch, p->values[op->in].floats, p->values[op->out].floats, p->values[op->out].stride);
        return;
    }
    if (joins_columns(p->gpu->device.graph, op) && p->values[op->out].floats) {
        const struct gpu_value *out = &p->values[op->out];
        struct residual_update from = segments_of(p, op->in);
        int width = value_of(p->gpu, op->in)->width, end = op->column + width;
        launch_copy_columns(p->launch, out->floats + op->column, out->stride, &from, p->values[op->in].stride, width,
                            end == value_of(p->gpu, op->out)->width ? out->stride - end : 0);
        return;
    }
    if (!op[-1].fused) {
        bool in_segments = p->values[op->in].needed & AS_SEGMENTS;
        p->norm = pass_norm_of(p, op->in, in_segments ? NULL : p->values[op->in].floats);
        p->norm.update = segments_of(p, in_segments ? op->in : NO_VALUE);
        p->norm.picked = value_of(p->gpu, op->in)->outputs_only;
    }
    if ((p->norm.outputs_only = value_of(p->gpu, op->out)->outputs_only))
        p->norm.sum = NULL;
    if (op->fused)
        return;
    p->norm.weight = op->kind == OP_NORM ? op->norm.weight.values : NULL;
    p->norm.epsilon = op->kind == OP_NORM ? op->norm.epsilon : 0;
    p->norm.first_column = op->kind == OP_COPY ? op->column : 0;
    p->norm.normed = p->values[op->out].halves;
    p->norm.unrounded = p->values[op->out].floats;
    p->norm.only_if_asked = !p->values[op->out].products_read_floats;
    p->norm.coded = written_codes(&p->values[op->out]);
    launch_norm(p->launch, &p->norm);
}

static void run_attend(struct pass *p, const struct op *op)
{
    const struct attend_op *attend = &op->attend;
    struct carver workspace = workspace_of(op);
    struct attention_args args = attention_args_of(p->gpu, op, &p->gpu->device.plan, &workspace);
    args.heads = attend->heads, args.kv_heads = op->pool->kv_heads, args.head_size = value_size_of(op->pool);
    args.key_size = op->pool->head_size, args.seen = p->values[op->second].seen;
    args.latent_queries = p->values[op->second].floats, args.latent_stride = p->values[op->second].stride;
    args.adjacent = attend->rope.adjacent;
    args.gated = attend->gated, args.whole_span = attend->whole_span, args.kv_bits = p->gpu->kv_bits;
    args.window = op->pool->window, args.window_pages = op->pool->kind == POOL_WINDOW_KV;
    args.query_norm = attend->query_norm.values, args.key_norm = attend->key_norm.values;
    args.epsilon = attend->epsilon, args.scale = 1.44269504f * attend->scale;
    args.rotary_pairs = attend->rope.pairs, args.rope_streams = attend->rope.streams;
    args.frequencies = attend->rope.frequencies.values, args.rope_scale = attend->rope.scale;
    args.projected = p->values[op->in].floats, args.stride = p->values[op->in].stride;
    args.query_offset = column_of(p->gpu, op->in, attend->query);
    args.key_offset = column_of(p->gpu, op->in, attend->key);
    args.value_offset = column_of(p->gpu, op->in, attend->value);
    args.pages = op->pool->base, args.page_bytes = op->pool->stride;
    args.output = p->values[op->out].halves;
    args.norms_values = attend->norms_values, args.reads_only = attend->reads_only, args.sinks = attend->sinks.values;
    args.growth_period = attend->growth.period, args.growth_rate = attend->growth.rate;
    launch_attention(p->launch, &args, !op->out);
}

static struct recurrent_memory memory_of(const struct state_pool *pool)
{
    return (struct recurrent_memory){(float *)pool->base, (float *)pool->log, pool->stride / sizeof(float),
                                     pool->log_stride / sizeof(float)};
}

static void run_scan(struct pass *p, const struct op *op)
{
    const struct scan_op *scan = &op->scan;
    const float *in = p->values[op->in].floats;
    int channels = column_of(p->gpu, op->in, scan->channels);
    struct carver workspace = workspace_of(op);
    struct recurrent_args args = recurrent_args_of(op, &p->gpu->device.plan, &workspace);
    args.heads = scan->heads, args.key_heads = scan->key_heads, args.heads_tiled = scan->heads_tiled;
    args.value_size = scan->value_size, args.sigmoid_gate = scan->sigmoid_gate;
    args.epsilon = scan->epsilon, args.step_min = scan->step_min, args.step_max = scan->step_max;
    args.conv = scan->conv.values, args.conv_bias = scan->conv_bias.values;
    args.decay_rate = scan->decay_rate.values, args.alpha_bias = scan->alpha_bias.values;
    args.skip = scan->skip.values, args.output_norm = scan->output_norm.values;
    args.gates = in + column_of(p->gpu, op->in, scan->gates);
    args.inputs = in + channels, args.stride = p->values[op->in].stride;
    args.query_offset = scan->query_channel, args.key_offset = scan->key_channel;
    args.value_offset = scan->value_channel;
    args.beta_offset = column_of(p->gpu, op->in, scan->betas) - channels;
    args.alpha_offset = column_of(p->gpu, op->in, scan->alphas) - channels;
    args.memory = memory_of(op->pool);
    args.output = p->values[op->out].halves;
    launch_recurrent(p->launch, &args);
}

static void run_token_shift(struct pass *p, const struct op *op)
{
    struct token_shift_args args = {
        .hidden = op->token_shift.norm.count,
        .width = p->values[op->in].stride,
        .epsilon = op->token_shift.epsilon,
        .norm = op->token_shift.norm.values,
        .previous_norm = op->token_shift.previous_norm.values,
        .input = p->values[op->in].floats,
        .shifted = p->values[op->second].floats,
        .shifted_stride = p->values[op->second].stride,
        .first = op->token_shift.first,
        .memory = memory_of(op->pool),
        .output = p->values[op->out].halves,
    };
    args.memory.states += args.first, args.memory.log += args.first;
    launch_token_shift(p->launch, &args);
}

static void run_short_conv(struct pass *p, const struct op *op)
{
    struct short_conv_args args = {
        .width = value_of(p->gpu, op->out)->width,
        .taps = op->short_conv.taps,
        .dilation = op->short_conv.dilation,
        .ungated = p->values[op->out].floats,
        .weights = op->short_conv.weights.values,
        .projected = p->values[op->in].floats,
        .stride = p->values[op->in].stride,
        .memory = memory_of(op->pool),
        .output = p->values[op->out].halves,
    };
    launch_short_conv(p->launch, &args);
}

static void run_mix_streams(struct pass *p, const struct op *op)
{
    int hidden = value_of(p->gpu, op->out)->width;
    struct mix_streams_args args = {
        .count = value_of(p->gpu, op->in)->width / hidden,
        .hidden = hidden,
        .gates = p->values[op->in].floats,
        .streams = p->values[op->second].floats,
        .gates_stride = p->values[op->in].stride,
        .streams_stride = p->values[op->second].stride,
        .stride = p->values[op->out].stride,
        .floats = p->values[op->out].floats,
        .halves = p->values[op->out].halves,
    };
    launch_mix_streams(p->launch, &args);
}

/* The gates are the part of their product that follows the activated one. */
static void run_add_to_streams(struct pass *p, const struct op *op)
{
    int hidden = value_of(p->gpu, op->in)->width;
    const struct gpu_value *gates = &p->values[op->second];
    struct add_to_streams_args args = {
        .count = value_of(p->gpu, op->out)->width / hidden,
        .hidden = hidden,
        .update = segments_of(p, op->in),
        .gates = segments_of(p, op->second),
        .streams = p->values[op->out].floats,
        .update_stride = p->values[op->in].stride,
        .gates_stride = gates->stride,
        .streams_stride = p->values[op->out].stride,
        .starts = !op->residual,
    };
    if (op->second)
        args.gates.segments += column_of(p->gpu, op->second, (struct column){.part = 1});
    launch_add_to_streams(p->launch, &args);
}

static void run_span_conv(struct pass *p, const struct op *op)
{
    struct span_conv_args args = {
        .hidden = value_of(p->gpu, op->in)->width,
        .width = p->values[op->in].stride,
        .taps = op->span_conv.taps,
        .group = op->span_conv.group,
        .base = op->span_conv.base.values,
        .coefficients = p->values[op->second].floats + op->span_conv.first_coefficient,
        .stride = p->values[op->second].stride,
        .from = segments_of(p, op->in),
        .residual = p->values[op->residual].floats,
        .output = p->values[op->out].halves,
    };
    launch_span_conv(p->launch, &args);
}

/* About an average expert's rows. A busier one takes a second tile, which costs less than padding all the others. */
static int expert_tile_width(const struct pass *p, const struct op *up, const struct route_args *route)
{
    int rows = p->launch->shape.rows, busy_expert = MIN(rows, 9 * rows * route->used / route->count / 10 + 4),
        width = 8;
    if (weights_of(p->gpu, up)->panel_parts || weights_of(p->gpu, up + 1)->panel_parts)
        return busy_expert <= 2 * FEW_PANEL_ROWS && !offload_streams(p->gpu, up) ? FEW_PANEL_ROWS : PANEL_TILE_ROWS;
    while (width < MIN(busy_expert, 128))
        width *= 2;
    return width;
}

const struct route_args *pass_route_args(struct pass *p, const struct op *op)
{
    struct gpu_value *routing = &p->values[op->out];
    struct carver workspace = workspace_of(op);
    struct route_args *args = &routing->route;
    const struct op *up = experts_of(p->gpu, op);
    int logits = column_of(p->gpu, op->in, op->route.logits);
    *args = route_args_of(p->gpu, op, &p->gpu->device.plan, &workspace);
    args->count = value_of(p->gpu, op->out)->experts, args->used = value_of(p->gpu, op->out)->fan_out;
    args->logits = p->values[op->in].floats + logits, args->stride = p->values[op->in].stride;
    args->shared_gated = op->route.shared_gated;
    args->shared_gate_offset = column_of(p->gpu, op->in, op->route.shared_gate) - logits;
    args->sigmoid = op->route.scoring == SCORING_SIGMOID, args->choice_bias = op->route.choice_bias.values;
    args->normalise = op->route.normalize, args->scale = op->route.scale;
    args->expert_scales = op->route.expert_scales.values;
    args->hidden = value_of(p->gpu, up->in)->width;
    args->normed = p->values[up->in].halves, args->sorted = routing->halves;
    args->width = expert_tile_width(p, up, args);
    args->rehearses = p->launch->overlaps;
    pass_guess_in_routing(p, op, args);
    return args;
}

static void run_route(struct pass *p, const struct op *op)
{
    const struct op *up = experts_of(p->gpu, op);
    if (p->routed != op)
        launch_route(p->launch, pass_route_args(p, op));
    if (up->weights->offloaded && !offload_streams(p->gpu, up))
        offload_hand_over(p, up);
}

static void run_sample(struct pass *p, const struct op *op)
{
    struct carver workspace = workspace_of(op);
    struct sample_args args = sample_args_of(p->gpu, op, &p->gpu->device.plan, &workspace);
    pass_logits(p, op);
    if (op->sample.softcap)
        launch_soft_cap(p->launch, op->workspace, args.stride, op->sample.softcap);
    if (!p->gpu->running.step->samples_late)
        launch_sample(p->launch, &args);
}

void program_launch(struct gpu *gpu, struct program program)
{
    static void (*const run[OP_KINDS])(struct pass *, const struct op *) = {
        [OP_EMBED] = run_embed,
        [OP_NORM] = run_norm,
        [OP_COPY] = run_norm,
        [OP_ADD] = run_add,
        [OP_COMBINE] = run_add,
        [OP_PRODUCT] = pass_product,
        [OP_ATTEND] = run_attend,
        [OP_SPARSE_ATTEND] = run_attend,
        [OP_SELECT_KEYS] = pass_select_keys,
        [OP_NGRAM_GATE] = pass_ngram_gate,
        [OP_TOKEN_SHIFT] = run_token_shift,
        [OP_SCAN] = run_scan,
        [OP_SPAN_CONV] = run_span_conv,
        [OP_ROUTE] = run_route,
        [OP_SAMPLE] = run_sample,
        [OP_SCALE] = run_scale,
        [OP_SHORT_CONV] = run_short_conv,
        [OP_MIX_STREAMS] = run_mix_streams,
        [OP_ADD_TO_STREAMS] = run_add_to_streams,
        [OP_LAYER_NORM] = pass_layer_norm,
        [OP_POSITIONS] = pass_positions,
        [OP_SPAN_ATTEND] = pass_span_attend,
        [OP_POOL] = pass_pool,
        [OP_PATCHES] = pass_patches,
        [OP_JOIN] = pass_join,
        [OP_CLAMP] = pass_clamp,
        [OP_GEGLU] = pass_clamp,
    };
    struct pass p = {gpu, &gpu->launch, gpu->values, .program = program};
    offload_start(&p);
    for (int i = program.first; i < program.end; i++) {
        const struct op *op = &gpu->device.graph->ops[i];
        if (gpu->launch.shape.outputs || !value_of(gpu, op->out ? op->out : op->in)->outputs_only)
            run[op->kind](&p, op);
    }
    if (gpu->launch.trace)
        launch_end_of_trace(&gpu->launch);
}
