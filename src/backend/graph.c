#include "backend/graph.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"

void graph_free(struct graph *graph)
{
    for (int i = 0; i < graph->weights_count; i++)
        free(graph->weights[i]);
    for (int i = 0; i < graph->pool_count; i++)
        free(graph->pools[i]);
    free(graph->ops);
    free(graph->values);
    free(graph->weights);
    free(graph->pools);
    *graph = (struct graph){0};
}

int graph_add_value(struct graph *graph, struct graph_value value)
{
    graph->values = xgrow(graph->values, &graph->value_capacity, (size_t)graph->value_count + 2, sizeof value);
    if (graph->value_count == NO_VALUE)
        graph->values[graph->value_count++] = (struct graph_value){0};
    graph->values[graph->value_count] = value;
    return graph->value_count++;
}

void graph_add_op(struct graph *graph, struct op op)
{
    graph->ops = xgrow(graph->ops, &graph->op_capacity, (size_t)graph->op_count + 1, sizeof op);
    graph->ops[graph->op_count++] = op;
}

struct weights *graph_add_weights(struct graph *graph, struct weights weights)
{
    graph->weights = xrealloc(graph->weights, (size_t)graph->weights_count + 1, sizeof(struct weights *));
    return graph->weights[graph->weights_count++] = xmemdup(&weights, 1, sizeof weights);
}

struct state_pool *graph_add_pool(struct graph *graph, struct state_pool pool)
{
    graph->pools = xrealloc(graph->pools, (size_t)graph->pool_count + 1, sizeof(struct state_pool *));
    return graph->pools[graph->pool_count++] = xmemdup(&pool, 1, sizeof pool);
}

int op_vectors(struct op *op, struct vector *list[MAX_OP_VECTORS])
{
    struct vector *const all[OP_KINDS][MAX_OP_VECTORS] = {
        [OP_NORM] = {&op->norm.weight},
        [OP_ATTEND] = {&op->attend.query_norm, &op->attend.key_norm, &op->attend.rope.frequencies, &op->attend.sinks},
        [OP_SCAN] = {&op->scan.conv, &op->scan.conv_bias, &op->scan.decay_rate, &op->scan.alpha_bias, &op->scan.skip,
                     &op->scan.output_norm},
        [OP_TOKEN_SHIFT] = {&op->token_shift.norm, &op->token_shift.previous_norm},
        [OP_SHORT_CONV] = {&op->short_conv.weights},
        [OP_SELECT_KEYS] = {&op->select_keys.query_norm, &op->select_keys.key_norm, &op->select_keys.rope.frequencies},
        [OP_SPARSE_ATTEND] = {&op->attend.query_norm, &op->attend.key_norm, &op->attend.rope.frequencies},
        [OP_NGRAM_GATE] = {&op->ngram_gate.key_norm, &op->ngram_gate.query_norm},
        [OP_SPAN_CONV] = {&op->span_conv.base},
        [OP_LAYER_NORM] = {&op->layer_norm.weight, &op->layer_norm.bias},
        [OP_POSITIONS] = {&op->positions.types, &op->positions.table},
        [OP_SPAN_ATTEND] = {&op->span_attend.rope.frequencies},
        [OP_JOIN] = {&op->join.scale, &op->join.bias},
        [OP_ROUTE] = {&op->route.choice_bias, &op->route.expert_scales},
    };
    int count = 0;
    for (int i = 0; i < MAX_OP_VECTORS; i++)
        if (all[op->kind][i] && all[op->kind][i]->values)
            list[count++] = all[op->kind][i];
    return count;
}

const struct op *graph_next_reader(const struct graph *graph, const struct op *op, int value)
{
    while (++op < graph->ops + graph->op_count)
        for (size_t i = 0; i < COUNT_OF(op->inputs); i++)
            if (op->inputs[i] == value)
                return op;
    return NULL;
}

const struct op *graph_next_product(const struct graph *graph, struct program program, const struct op *op)
{
    while (++op < graph->ops + program.end)
        if ((op->kind == OP_PRODUCT && !op->routing) || op->kind == OP_SAMPLE)
            return op;
    return NULL;
}

static bool reaches_other_rows(const struct op *op)
{
    bool only_reads_keys = op->kind == OP_ATTEND && op->attend.reads_only;
    return (op->pool && !only_reads_keys) || op->kind == OP_SPAN_CONV || op->kind == OP_SPAN_ATTEND;
}

bool graph_serves_only_outputs(const struct graph *graph, struct program program, const struct op *op)
{
    const struct op *end = graph->ops + program.end;
    bool *follows = xcalloc((size_t)graph->value_count, sizeof *follows), only_outputs = end[-1].kind == OP_SAMPLE;
    follows[op->out] = true;
    while (only_outputs && ++op < end) {
        bool reads = false;
        for (size_t i = 0; i < COUNT_OF(op->inputs); i++)
            reads |= op->inputs[i] && follows[op->inputs[i]];
        for (size_t i = 0; i < COUNT_OF(op->outputs); i++)
            follows[op->outputs[i]] |= reads;
        only_outputs = !reads || !reaches_other_rows(op);
    }
    free(follows);
    return only_outputs;
}

static void read_dot(const struct matrix_source *source, int row, struct matrix_row *out)
{
    (void)row;
    memcpy(out->codes, source->context, (size_t)source->columns * sizeof(float));
}

struct matrix_source dot_matrix(const struct weights *weights)
{
    return (struct matrix_source){1, weights->matrices->columns, LAYOUT_F32, read_dot, .context = weights->dot};
}
