/* The kernels of an indexer, an n-gram layer's gate, and a product with a matrix for each head. */
#include "backend/cuda/pass.h"

void pass_select_keys(struct pass *p, const struct op *op)
{
    const struct select_keys_op *select = &op->select_keys;
    struct carver workspace = workspace_of(op);
    struct select_args args = select_args_of(op, &p->gpu->device.plan, &workspace);
    args.heads = select->heads, args.head_size = op->pool->head_size, args.group = op->pool->key_group;
    args.wanted = value_of(p->gpu, op->out)->width, args.tiling = own_op(p->gpu, op)->tiling;
    args.rotary_pairs = select->rope.pairs, args.rope_streams = select->rope.streams;
    args.frequencies = select->rope.frequencies.values, args.rope_scale = select->rope.scale;
    args.query_norm = select->query_norm.values, args.key_norm = select->key_norm.values;
    args.epsilon = select->epsilon;
    args.projected = p->values[op->in].floats, args.stride = p->values[op->in].stride;
    args.query_offset = column_of(p->gpu, op->in, select->query);
    args.key_offset = column_of(p->gpu, op->in, select->key);
    args.pages = op->pool->base, args.page_bytes = op->pool->stride;
    args.seen = p->values[op->out].seen;
    launch_select(p->launch, &args);
}

void pass_ngram_gate(struct pass *p, const struct op *op)
{
    const struct ngram_gate_op *gate = &op->ngram_gate;
    const float *in = p->values[op->in].floats;
    struct ngram_gate_args args = {
        .size = gate->size,
        .width = gate->key_norm.count,
        .keys = in + column_of(p->gpu, op->in, gate->keys),
        .value = in + column_of(p->gpu, op->in, gate->value),
        .queries = p->values[op->second].floats,
        .stride = p->values[op->in].stride,
        .queries_stride = p->values[op->second].stride,
        .key_norm = gate->key_norm.values,
        .query_norm = gate->query_norm.values,
        .epsilon = gate->epsilon,
        .output = p->values[op->out].floats,
    };
    launch_ngram_gate(p->launch, &args);
}

static void multiply_heads(struct pass *p, const struct op *op, const struct head_rows_args *heads,
                           const struct recode_args *sorted)
{
    const struct gpu_weights *weights = weights_of(p->gpu, op);
    int tiles = heads->heads * DIVIDE_UP(heads->head_rows, heads->tile_rows);
    if (weights->run_count) {
        launch_matmul(p->launch,
                      &(struct matmul_args){weights->runs->matrix, sorted->to_halves, sorted->rows, heads->tiles,
                                            heads->tile_rows, tiles, .output = (float *)heads->results,
                                            .stride = weights->width, .gain = 1 / FFN_SHRINK, .name = op->name});
        return;
    }
    struct panel_product_args args = {{weights->panels[0]},
                                      1,
                                      heads->columns,
                                      sorted->rows,
                                      heads->tiles,
                                      heads->tile_rows,
                                      tiles,
                                      .output = (float *)heads->results,
                                      .stride = weights->width,
                                      .name = op->name};
    args.parts->input = sorted->to_codes;
    launch_coded_panels(p->launch, &args);
}

void pass_head_product(struct pass *p, const struct op *op)
{
    const struct gpu_weights *weights = weights_of(p->gpu, op);
    int rows = p->launch->shape.rows;
    struct carver workspace = workspace_of(op);
    struct coded_rows codes;
    struct head_rows_args args = head_rows_args_of(p->gpu, op, &p->gpu->device.plan, &workspace, &codes);
    args.heads = op->weights->heads, args.head_rows = ROUND_UP(rows, 8);
    args.tile_rows = weights->run_count ? MIN(MAX(batch_bucket(rows), 8), 128) : panel_tile_rows(rows);
    args.results_stride = weights->width;
    args.input = p->values[op->in].floats, args.input_stride = p->values[op->in].stride;
    args.output = p->values[op->out].floats, args.stride = p->values[op->out].stride;
    args.columns = op->weights->matrices->columns, args.outputs = op->weights->matrices->rows / args.heads;
    args.carried = op->product.carried;

    struct recode_args sorted = pass_recoding(p, op->in, args.heads * args.head_rows);
    sorted.width = args.columns, sorted.head_rows = args.head_rows, sorted.head_columns = args.columns + args.carried;
    sorted.to_halves = own_op(p->gpu, op)->head_halves, sorted.to_codes = codes;
    launch_head_tiles(p->launch, &args);
    launch_recode(p->launch, &sorted);
    multiply_heads(p, op, &args, &sorted);
    launch_join_heads(p->launch, &args);
}
