#include "runtime/moves.h"

#include "backend/compact.h"

bool weights_are_coded(const struct weights *weights)
{
    for (int i = 0; i < weights->count; i++)
        if (!layouts[weights->matrices[i].layout].block)
            return false;
    return !weights->dot;
}

static bool is_kept(const struct matrix_source *m, enum kept_forms kept)
{
    return m->compact && kept >= (fp8_form_of(m) ? KEEPS_FP8 : m->compact->grid ? KEEPS_ALL : KEEPS_GRIDLESS);
}

void expand_forms(struct weights *weights, enum kept_forms kept)
{
    for (struct matrix_source *m = weights->matrices; m < weights->matrices + weights->count; m++)
        m->compact = is_kept(m, kept) ? m->compact : NULL;
}

size_t weights_bytes(const struct weights *weights, enum kept_forms kept)
{
    size_t bytes = 0;
    for (const struct matrix_source *m = weights->matrices; m < weights->matrices + weights->count; m++)
        bytes += is_kept(m, kept) ? compact_bytes(m) : layout_bytes(m->layout, (size_t)m->rows * (size_t)m->columns);
    return bytes / 64 * 65; /* with padding */
}

static bool is_plain_coded_product(const struct graph *graph, const struct op *op)
{
    return op->kind == OP_PRODUCT && op->movable && !op->routing && !op->weights->heads &&
           !graph->values[op->in].outputs_only && weights_are_coded(op->weights);
}

static bool starts_network(const struct graph *graph, const struct op *op)
{
    return is_plain_coded_product(graph, op) && op->activated && !op->out &&
           (is_gated(op->weights->activation) || op->weights->activation == ACTIVATION_SQUARED_RELU) &&
           is_plain_coded_product(graph, op + 1) && op[1].in == op->activated && !op[1].activated;
}

enum offload_kind offload_kind_of(const struct graph *graph, const struct op *op)
{
    if (op->kind == OP_PRODUCT && op->routing)
        return OFFLOAD_EXPERTS;
    if (!is_plain_coded_product(graph, op))
        return OFFLOAD_NEVER;
    if (starts_network(graph, op) || starts_network(graph, op - 1))
        return OFFLOAD_NETWORK;
    return op->activated ? OFFLOAD_NEVER : OFFLOAD_OTHER;
}

void move_layer(struct graph *graph, int layer, int device)
{
    struct weights *shared = NULL, *copy = NULL;
    for (struct op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        /* A drafter's own embedding is of the same layer as the model's, but stays with the drafter. */
        if (op->layer == layer && (layer || op == graph->ops || op[-1].device == device)) {
            op->device = device;
        } else if (op->weights && op->weights->layer == layer) {
            copy = op->weights == shared ? copy : graph_add_weights(graph, *(shared = op->weights));
            copy->layer = graph->layer_count - 1;
            op->weights = copy;
        }
    }
    for (int i = 0; i < graph->weights_count; i++)
        if (graph->weights[i]->layer == layer)
            graph->weights[i]->device = device;
    for (int i = 0; i < graph->pool_count; i++)
        if (graph->pools[i]->layer == layer)
            graph->pools[i]->device = device;
}

void move_look_ups(struct graph *graph)
{
    for (struct op *op = graph->ops; op < graph->ops + graph->op_count; op++)
        if (op->kind == OP_NGRAMS)
            op->device = op->pool->device = host_device(graph);
}

/* Experts are chosen as soon as their logits exist, so the CPU can work while the GPU runs the ops between. */
static void route_early(struct graph *graph, int layer)
{
    for (int i = 1; i < graph->op_count; i++) {
        struct op route = graph->ops[i];
        for (int at = i; route.kind == OP_ROUTE && route.layer == layer && graph->ops[at - 1].out != route.in; at--) {
            graph->ops[at] = graph->ops[at - 1];
            graph->ops[at - 1] = route;
        }
    }
}

void offload_layer(struct graph *graph, int layer, enum offload_kind kind)
{
    for (const struct op *op = graph->ops; op < graph->ops + graph->op_count; op++)
        if (op->layer == layer && offload_kind_of(graph, op) == kind)
            op->weights->device = host_device(graph), op->weights->offloaded = true;
    if (kind == OFFLOAD_EXPERTS)
        route_early(graph, layer);
}

void cache_experts(struct graph *graph, int layer, double share)
{
    for (int i = 0; i < graph->weights_count; i++)
        if (graph->weights[i]->layer == layer)
            graph->weights[i]->cached_experts = (int)(graph->weights[i]->experts * share);
}

void page_experts(struct graph *graph, int layer, double share)
{
    for (int i = 0; i < graph->weights_count; i++)
        if (graph->weights[i]->layer == layer && graph->weights[i]->experts)
            graph->weights[i]->paging_bytes = (size_t)((double)weights_bytes(graph->weights[i], KEEPS_ALL) * share) + 1;
}
