/* The kernels of each op that only encoders and embedding models have. */
#include <math.h>

#include "backend/cuda/pass.h"

void pass_patches(struct pass *p, const struct op *op)
{
    launch_patches(p->launch, p->values[op->out].halves, value_of(p->gpu, op->out)->width);
}

void pass_layer_norm(struct pass *p, const struct op *op)
{
    struct layer_norm_args args = {
        .input = p->values[op->in].floats,
        .update = op[-1].fused ? p->norm.update : (struct residual_update){0},
        .weight = op->layer_norm.weight.values,
        .bias = op->layer_norm.bias.values,
        .epsilon = op->layer_norm.epsilon,
        .width = op->layer_norm.weight.count,
        .stride = p->values[op->out].stride,
        .floats = p->values[op->out].floats,
        .halves = p->values[op->out].halves,
    };
    launch_layer_norm(p->launch, &args);
}

void pass_positions(struct pass *p, const struct op *op)
{
    struct positions_args args = {
        .types = op->positions.types.values,
        .table = op->positions.table.values,
        .rows = p->values[op->out].floats,
        .width = value_of(p->gpu, op->out)->width,
        .stride = p->values[op->out].stride,
        .side = op->positions.side,
        .by_axis = op->positions.by_axis,
    };
    launch_positions(p->launch, &args);
}

void pass_span_attend(struct pass *p, const struct op *op)
{
    const struct span_attend_op *attend = &op->span_attend;
    struct carver workspace = workspace_of(op);
    struct span_attention_args args = span_attention_args_of(op, &p->gpu->device.plan, &workspace);
    args.scale = 1.44269504f * attend->scale;
    args.rotary_pairs = attend->rope.pairs, args.rope_streams = attend->rope.streams;
    args.turned_pairs = attend->rope.pairs / (attend->turns_halves ? 2 : 1);
    args.frequencies = attend->rope.frequencies.values, args.rope_scale = attend->rope.scale;
    args.projected = p->values[op->in].floats, args.stride = p->values[op->in].stride;
    args.offsets[SPAN_QUERIES] = column_of(p->gpu, op->in, attend->query);
    args.offsets[SPAN_KEYS] = column_of(p->gpu, op->in, attend->key);
    args.offsets[SPAN_VALUES] = column_of(p->gpu, op->in, attend->value);
    args.output = p->values[op->out].halves;
    launch_span_attention(p->launch, &args);
}

void pass_join(struct pass *p, const struct op *op)
{
    int width = value_of(p->gpu, op->in)->width;
    launch_join(p->launch, &(struct join_args){p->values[op->in].floats, width, p->values[op->in].stride, op->join.rows,
                                               p->values[op->out].halves, op->join.scale.values, op->join.bias.values,
                                               p->values[op->out].floats});
}

void pass_clamp(struct pass *p, const struct op *op)
{
    const struct gpu_value *in = &p->values[op->in], *up = &p->values[op->second], *out = &p->values[op->out];
    struct clamp_op bounds = op->kind == OP_CLAMP ? op->clamp : (struct clamp_op){-INFINITY, INFINITY};
    struct clamp_args args = {
        .width = value_of(p->gpu, op->out)->width,
        .input = in->floats,
        .up = up->floats,
        .input_stride = in->stride,
        .up_stride = up->stride,
        .stride = out->stride,
        .input_halves = in->halves,
        .least = bounds.least,
        .most = bounds.most,
        .floats = out->floats,
        .halves = out->halves,
        .shrink = out->shrunk ? FFN_SHRINK : 1,
    };
    launch_clamp(p->launch, &args);
}

void pass_pool(struct pass *p, const struct op *op)
{
    struct pool_args args = {
        .rows = p->values[op->in].floats,
        .width = value_of(p->gpu, op->in)->width,
        .stride = p->values[op->in].stride,
        .picked = value_of(p->gpu, op->in)->outputs_only,
        .averages = op->averages,
        .pooled = op->workspace,
    };
    launch_pool(p->launch, &args);
}
