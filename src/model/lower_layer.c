/* The ops of each kind of layer. */
#include <math.h>

#include "base/alloc.h"
#include "model/lowering.h"

int new_value(struct lowering *l, int like, int width)
{
    return graph_add_value(&l->graph,
                           (struct graph_value){width, .outputs_only = like && l->graph.values[like].outputs_only});
}

int add_op(struct lowering *l, struct op op)
{
    enum layer_kind kind = lowered_spec(l)->kind;
    op.layer = l->layer;
    op.movable = !l->drafter && kind != LAYER_EMBEDDING && kind != LAYER_HEAD && kind != LAYER_FEATURE;
    graph_add_op(&l->graph, op);
    return op.out;
}

struct weights *layer_weights(struct lowering *l, struct weights **kept, struct weights weights)
{
    if (kept && *kept)
        return *kept;
    weights.layer = l->layer;
    struct reused_range *reused = &l->reused_weights;
    struct weights *added =
        reused->next < reused->end ? l->graph.weights[reused->next++] : graph_add_weights(&l->graph, weights);
    return kept ? *kept = added : added;
}

struct state_pool *layer_pool(struct lowering *l, struct state_pool **kept, struct state_pool pool)
{
    if (kept && *kept)
        return *kept;
    pool.layer = l->layer;
    struct reused_range *reused = &l->reused_pools;
    struct state_pool *added =
        reused->next < reused->end ? l->graph.pools[reused->next++] : graph_add_pool(&l->graph, pool);
    return kept ? *kept = added : added;
}

static struct vector vector_of(const float *values, int count)
{
    return (struct vector){values, count};
}

int add_norm(struct lowering *l, int in, const float *weight)
{
    int width = l->graph.values[in].width;
    return add_op(l, (struct op){OP_NORM, "norm", .in = in, .out = new_value(l, in, width),
                                 .norm = {vector_of(weight, width), .epsilon = lowered_spec(l)->epsilon}});
}

int add_sum(struct lowering *l, int residual, int in)
{
    int out = residual ? residual : new_value(l, in, l->graph.values[in].width);
    return add_op(l, (struct op){OP_ADD, "add", .in = in, .residual = residual, .out = out});
}

int add_scale(struct lowering *l, int x, float factor)
{
    return add_op(l, (struct op){OP_SCALE, "scale", .in = x, .out = x, .scale.factor = factor});
}

struct op product_of(struct lowering *l, const char *name, int in, int routing, struct weights *weights)
{
    struct op op = {OP_PRODUCT, name, .in = in, .routing = routing, .weights = weights};
    struct graph_value result = l->graph.values[routing ? routing : in];
    int stack = MAX(weights->experts, 1), activated = activated_matrices(weights->activation);
    result.width = weights->matrices[0].rows / stack;
    op.activated = activated ? graph_add_value(&l->graph, result) : NO_VALUE;
    result.width = weights->dot != NULL;
    for (int i = activated; i < weights->count; i++)
        result.width += weights->matrices[i].rows / stack;
    op.out = result.width ? graph_add_value(&l->graph, result) : NO_VALUE;
    return op;
}

int add_product(struct lowering *l, const char *name, int in, struct weights *weights)
{
    return add_op(l, product_of(l, name, in, NO_VALUE, weights));
}

/* The product that ends a layer has few outputs for its inputs. */
int add_output_product(struct lowering *l, const char *name, int in, struct matrix_source matrix)
{
    return add_product(l, name, in, layer_weights(l, NULL, (struct weights){{matrix}, 1, .split_sums = true}));
}

static struct state_pool *kv_pool(struct lowering *l)
{
    const struct attention_spec *spec = &lowered_spec(l)->attention;
    for (int i = l->layer - 1; spec->shares_keys && i > 0; i--)
        if (l->layers[i]->kind == LAYER_ATTENTION && l->layers[i]->attention.window == spec->window)
            return l->shared[l->layer].pool = l->shared[i].pool;
    /* A drafter's own steps have no state to write, so its keys are in pages even where it sees only a window. */
    bool in_ring = spec->window && !l->drafter && !spec->window_in_pages;
    return layer_pool(l, &l->shared[l->layer].pool,
                      (struct state_pool){in_ring ? POOL_WINDOW_KV : POOL_KV, spec->kv_heads, spec->head_size,
                                          .window = spec->window, .latent_size = spec->latent.size,
                                          .key_group = spec->indexer.group});
}

struct op attend_of(struct lowering *l)
{
    const struct attention_spec *spec = &lowered_spec(l)->attention;
    struct attend_op attend = {
        .heads = spec->heads,
        .gated = spec->gated,
        .query_norm = vector_of(spec->query_norm, spec->head_size),
        .key_norm = vector_of(spec->key_norm, spec->head_size),
        .epsilon = lowered_spec(l)->epsilon,
        .scale = spec->scale ? spec->scale : 1 / sqrtf((float)spec->head_size),
        .rope = spec->rope,
        .whole_span = spec->whole_span,
        .norms_values = spec->norms_values,
        .reads_only = spec->shares_keys,
        .sinks = vector_of(spec->sinks, spec->heads),
        .growth = spec->growth,
    };
    return (struct op){OP_ATTEND, "attention", .pool = kv_pool(l), .attend = attend};
}

static int add_key_selection(struct lowering *l, int normed, bool attends)
{
    const struct attention_spec *attention = &lowered_spec(l)->attention;
    const struct indexer_spec *spec = &attention->indexer;
    struct shared_parts *shared = &l->shared[l->layer];
    struct weights *inputs = layer_weights(l, &shared->indexer, (struct weights){{spec->query, spec->key}, .count = 2});
    struct op product = product_of(l, "indexer: in", normed, NO_VALUE, inputs);
    product.product.first_wanted = !attends;
    struct select_keys_op select = {
        .heads = spec->heads,
        .key.part = 1,
        .query_norm = vector_of(spec->query_norm, spec->head_size),
        .key_norm = vector_of(spec->key_norm, spec->head_size),
        .epsilon = lowered_spec(l)->epsilon,
        .rope = attention->rope,
    };
    struct state_pool pool = {POOL_KV, 1, spec->head_size, .key_group = spec->group};
    int in = add_op(l, product), out = attends ? new_value(l, in, spec->budget / spec->group) : NO_VALUE;
    return add_op(l, (struct op){OP_SELECT_KEYS, "indexer: select", .in = in, .out = out,
                                 .pool = layer_pool(l, &shared->indexer_pool, pool), .select_keys = select});
}

static int add_attend(struct lowering *l, int normed, bool attends)
{
    const struct attention_spec *spec = &lowered_spec(l)->attention;
    if (spec->latent.size)
        return add_latent_attend(l, normed, attends);
    struct weights inputs = {{spec->query, spec->key, spec->value},
                             .count = spec->shares_keys        ? 1
                                      : spec->values_from_keys ? 2
                                                               : 3};
    struct op product =
        product_of(l, "attention: in", normed, NO_VALUE, layer_weights(l, &l->shared[l->layer].input, inputs));
    product.product.first_wanted = !attends;
    struct op op = attend_of(l);
    op.attend.key.part = !spec->shares_keys;
    op.attend.value.part = inputs.count - 1;
    op.in = add_op(l, product);
    if (spec->indexer.heads) {
        op.kind = OP_SPARSE_ATTEND;
        op.second = add_key_selection(l, normed, attends);
    }
    op.out = attends ? new_value(l, op.in, spec->heads * spec->head_size) : NO_VALUE;
    return add_op(l, op);
}

void lower_keys(struct lowering *l, int normed)
{
    add_attend(l, normed, false);
}

static int add_scan(struct lowering *l, int in, struct scan_op scan)
{
    int width = scan.heads * scan.value_size;
    scan.conv.count = scan_channels(&scan) * scan.taps;
    scan.conv_bias.count = scan_channels(&scan);
    scan.decay_rate.count = scan.alpha_bias.count = scan.skip.count = scan.heads;
    scan.epsilon = scan.epsilon ? scan.epsilon : lowered_spec(l)->epsilon;
    struct state_pool *pool =
        layer_pool(l, NULL, (struct state_pool){POOL_RECURRENT, .state_floats = width * scan.key_size});
    return add_op(l,
                  (struct op){OP_SCAN, "scan", .in = in, .out = new_value(l, in, width), .pool = pool, .scan = scan});
}

static int add_delta_net(struct lowering *l, int normed)
{
    const struct delta_net_spec *spec = &lowered_spec(l)->delta_net;
    struct weights inputs = {{spec->gate, spec->qkv, spec->beta, spec->alpha}, .count = 4};
    struct scan_op scan = {
        .rule = SCAN_GATED_DELTA,
        .heads = spec->value_heads,
        .key_heads = spec->key_heads,
        .key_size = spec->key_size,
        .value_size = spec->value_size,
        .taps = spec->conv_taps,
        .sigmoid_gate = spec->sigmoid_gate,
        .heads_tiled = spec->heads_tiled,
        .gates.part = 0,
        .channels.part = 1,
        .betas.part = 2,
        .alphas.part = 3,
        .key_channel = spec->key_heads * spec->key_size,
        .value_channel = 2 * spec->key_heads * spec->key_size,
        .conv.values = spec->conv,
        .decay_rate.values = spec->decay_rate,
        .alpha_bias.values = spec->alpha_bias,
        .output_norm = vector_of(spec->output_norm, spec->value_size),
    };
    int in = add_product(l, "delta net: in", normed, layer_weights(l, NULL, inputs));
    return add_output_product(l, "delta net: out", add_scan(l, in, scan), spec->output);
}

static int add_mamba(struct lowering *l, int normed)
{
    const struct mamba_spec *spec = &lowered_spec(l)->mamba;
    int inner = spec->heads * spec->head_size, keys = spec->groups * spec->state_size;
    struct scan_op scan = {
        .rule = SCAN_MAMBA2,
        .heads = spec->heads,
        .key_heads = spec->groups,
        .key_size = spec->state_size,
        .value_size = spec->head_size,
        .taps = spec->conv_taps,
        .channels.first = inner,
        .betas.first = 2 * (inner + keys),
        .alphas.first = 2 * (inner + keys),
        .key_channel = inner,
        .query_channel = inner + keys,
        .conv.values = spec->conv,
        .conv_bias.values = spec->conv_bias,
        .decay_rate.values = spec->decay_rate,
        .alpha_bias.values = spec->dt_bias,
        .skip.values = spec->skip,
        .output_norm = vector_of(spec->output_norm, inner),
        .step_min = spec->dt_min,
        .step_max = spec->dt_max,
        .epsilon = spec->output_epsilon,
    };
    int in = add_product(l, "mamba: in", normed, layer_weights(l, NULL, (struct weights){{spec->input}, .count = 1}));
    return add_output_product(l, "mamba: out", add_scan(l, in, scan), spec->output);
}

int add_convolution(struct lowering *l, int in, struct short_conv_op conv)
{
    int width = conv.weights.count / conv.taps;
    struct state_pool pool = {POOL_RECURRENT, .state_floats = (conv.taps - 1) * conv.dilation * width};
    return add_op(l, (struct op){OP_SHORT_CONV, "short convolution", .in = in, .out = new_value(l, in, width),
                                 .pool = layer_pool(l, NULL, pool), .short_conv = conv});
}

static int add_short_conv(struct lowering *l, int normed)
{
    const struct short_conv_spec *spec = &lowered_spec(l)->short_conv;
    int in =
        add_product(l, "convolution: in", normed, layer_weights(l, NULL, (struct weights){{spec->input}, .count = 1}));
    return add_output_product(l, "convolution: out", add_convolution(l, in, spec->conv), spec->output);
}

/* The matrices before a network's activation. */
static struct weights activated_weights(const struct ffn_spec *spec, int experts)
{
    struct weights weights = {.activation = spec->activation, .experts = experts};
    if (is_gated(spec->activation))
        weights.matrices[weights.count++] = spec->gate;
    if (spec->activation != ACTIVATION_NONE)
        weights.matrices[weights.count++] = spec->up;
    return weights;
}

int add_ffn(struct lowering *l, const struct ffn_spec *spec, int normed)
{
    struct op up =
        product_of(l, "ffn: gate and up", normed, NO_VALUE, layer_weights(l, NULL, activated_weights(spec, 0)));
    add_op(l, up);
    return add_output_product(l, "ffn: down", up.activated, spec->down);
}

/* Chooses experts by that part of `logits`, and runs them. Returns the op that adds up their results, less its own. */
static struct op add_routed(struct lowering *l, int logits, int part, int normed)
{
    const struct experts_spec *spec = &lowered_spec(l)->experts;
    struct route_op route = {
        .scoring = spec->scoring,
        .logits.part = part,
        .shared_gate.part = part + 1,
        .shared_gated = spec->shared_gate != NULL,
        .normalize = spec->normalize,
        .choice_bias = vector_of(spec->choice_bias, spec->count),
        .scale = spec->scale,
        .expert_scales = vector_of(spec->expert_scales, spec->count),
    };
    int routing = graph_add_value(
        &l->graph, (struct graph_value){0, l->graph.values[normed].outputs_only, spec->count, spec->used});
    add_op(l, (struct op){OP_ROUTE, "experts: route", .in = logits, .out = routing, .route = route});
    struct weights *up_weights = layer_weights(l, NULL, activated_weights(&spec->experts, spec->count));
    struct weights *down_weights =
        layer_weights(l, NULL, (struct weights){{spec->experts.down}, 1, .experts = spec->count});
    struct op up = product_of(l, "experts: gate and up", normed, routing, up_weights);
    add_op(l, up);
    int results = add_op(l, product_of(l, "experts: down", up.activated, routing, down_weights));
    return (struct op){OP_COMBINE, "experts: add", .in = results, .routing = routing};
}

/* For a product with few outputs whose reader is no norm. In the copy, a GPU adds up the runs of its sums. */
static int add_settled_product(struct lowering *l, const char *name, int in, struct matrix_source matrix)
{
    int sums = add_output_product(l, name, in, matrix);
    return add_op(l, (struct op){OP_COPY, "copy", .in = sums, .out = new_value(l, sums, matrix.rows)});
}

/* Returns x plus their results, where x may be NO_VALUE. The router reads the same input as the shared expert and its
 * gate, so they are one product. */
static int add_experts(struct lowering *l, int x, int normed)
{
    const struct experts_spec *spec = &lowered_spec(l)->experts;
    int latent =
        spec->to_latent.rows ? add_settled_product(l, "experts: to latent", normed, spec->to_latent) : NO_VALUE;
    struct weights inputs = activated_weights(&spec->shared, 0);
    inputs.matrices[inputs.count++] = spec->router;
    inputs.dot = spec->shared_gate;
    struct op router = product_of(l, "experts: router", normed, NO_VALUE, layer_weights(l, NULL, inputs));
    add_op(l, router);
    int shared = router.activated ? add_output_product(l, "experts: shared down", router.activated, spec->shared.down)
                                  : NO_VALUE;
    struct op combine = add_routed(l, router.out, inputs.count - 1, latent ? latent : normed);
    if (latent) {
        combine.out = new_value(l, normed, spec->to_latent.rows);
        x = add_sum(l, x, add_output_product(l, "experts: from latent", add_op(l, combine), spec->from_latent));
        return shared ? add_sum(l, x, shared) : x;
    }
    combine.second = shared;
    combine.residual = x;
    combine.out = x ? x : new_value(l, normed, lowered_spec(l)->hidden);
    return add_op(l, combine);
}

static int add_expert_branches(struct lowering *l, int x, int normed)
{
    const struct experts_spec *spec = &lowered_spec(l)->experts;
    const struct branch_norms *norms = &spec->branch_norms;
    int routed_input = add_norm(l, x, norms->routed_input);
    int logits = add_settled_product(l, "experts: router", add_norm(l, x, norms->router), spec->router);
    /* After the router, so that a GPU can run it while the CPU runs experts. */
    int shared = add_norm(l, add_ffn(l, &spec->shared, normed), norms->shared_output);
    struct op combine = add_routed(l, logits, 0, routed_input);
    combine.out = new_value(l, x, lowered_spec(l)->hidden);
    return add_sum(l, shared, add_norm(l, add_op(l, combine), norms->routed_output));
}

static int add_span_conv(struct lowering *l, int side, int residual, int in, int coefficients)
{
    const struct layer_spec *spec = lowered_spec(l);
    int taps = spec->block_conv.taps, group = spec->block_conv.group, size = taps * spec->hidden;
    struct span_conv_op conv = {taps, group, side * size / group, vector_of(spec->block_conv.base + side * size, size)};
    int out = residual ? residual : new_value(l, in, spec->hidden);
    return add_op(l, (struct op){OP_SPAN_CONV, "span convolution", .in = in, .second = coefficients,
                                 .residual = residual, .out = out, .span_conv = conv});
}

/* What a layer makes of its normed input. */
static int add_update(struct lowering *l, int normed)
{
    const struct layer_spec *spec = lowered_spec(l);
    switch (spec->kind) {
    case LAYER_ATTENTION:
        return add_output_product(l, "attention: out", add_attend(l, normed, true), spec->attention.output);
    case LAYER_DELTA_NET:
        return add_delta_net(l, normed);
    case LAYER_MAMBA:
        return add_mamba(l, normed);
    case LAYER_SHORT_CONV:
        return add_short_conv(l, normed);
    case LAYER_EXPERTS:
        return add_experts(l, NO_VALUE, normed);
    case LAYER_TOKEN_INPUT:
        return add_token_input(l, normed);
    default:
        return add_ffn(l, &spec->ffn, normed);
    }
}

int add_layer_input(struct lowering *l, int x, const float *norm)
{
    int gates;
    return lowered_spec(l)->streams.count ? add_stream_mix(l, x, &gates) : add_norm(l, x, norm);
}

static void lower_on_streams(struct lowering *l, int x)
{
    int gates, update = add_update(l, add_stream_mix(l, x, &gates));
    add_to_streams(l, x, update, gates);
}

void lower_layer(struct lowering *l, int x)
{
    const struct layer_spec *spec = lowered_spec(l);
    if (spec->streams.count) {
        (spec->kind == LAYER_NGRAM ? lower_ngram_layer : lower_on_streams)(l, x);
        return;
    }
    int normed = spec->norm ? add_norm(l, x, spec->norm) : x, update = NO_VALUE;
    if (spec->kind == LAYER_EXPERTS && spec->experts.branch_norms.router) {
        update = add_expert_branches(l, x, normed);
    } else if (spec->kind == LAYER_EXPERTS) {
        add_experts(l, x, normed);
    } else if (spec->block_conv.taps) {
        struct weights *projection =
            layer_weights(l, NULL, (struct weights){{spec->block_conv.projection}, .count = 1});
        int coefficients = add_product(l, "span convolution: coefficients", normed, projection);
        add_span_conv(l, 1, x, add_update(l, add_span_conv(l, 0, NO_VALUE, normed, coefficients)), coefficients);
    } else {
        update = add_update(l, normed);
    }
    if (update)
        add_sum(l, x, spec->post_norm ? add_norm(l, update, spec->post_norm) : update);
    if (spec->stream_scale)
        add_scale(l, x, spec->stream_scale);
}
