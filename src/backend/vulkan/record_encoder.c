/* The small ops of encoders and vision towers. */
#include "backend/vulkan/record.h"

static void record_layer_norm(struct recorder *r, const struct op *op)
{
    const struct layer_norm_op *norm = &op->layer_norm;
    struct norm_args args = {.from.rows = view_of(r->v, op->in),
                             .weight = vector_address(norm->weight),
                             .bias = vector_address(norm->bias),
                             .epsilon = norm->epsilon,
                             .group = norm->weight.count};
    record_emitter(r, ((struct kernel){&shader_norm, {[MODE] = NORM_LAYER}}), args, emission_of(r, op->out));
}

const struct vulkan_op vulkan_layer_norm = {.record = record_layer_norm, .emits = true};

static void record_positions(struct recorder *r, const struct op *op)
{
    int width = value_of(r->v, op->out)->width;
    struct elements_args args = {.first = {vector_address(op->positions.types), width, width},
                                 .second = {vector_address(op->positions.table), width, width},
                                 .residual = view_of(r->v, op->residual),
                                 .rows = r->tables.rows,
                                 .count = op->positions.side};
    int mode = op->positions.by_axis ? ELEMENTS_AXIS_POSITIONS
               : args.count          ? ELEMENTS_GRID_POSITIONS
                                     : ELEMENTS_POSITIONS;
    record_emitter(r, ((struct kernel){&shader_elements, {[MODE] = mode}}), args, emission_of(r, op->out));
}

const struct vulkan_op vulkan_positions = {.record = record_positions, .emits = true};

static void record_pool(struct recorder *r, const struct op *op)
{
    struct elements_args args = {
        .first = view_of(r->v, op->in), .rows = r->tables.rows, .outputs = r->tables.outputs, .count = op->averages};
    struct view results = {r->v->results.address + hidden_results_offset(r->v), args.first.width, args.first.width};
    struct kernel kernel = {&shader_elements,
                            {[MODE] = value_of(r->v, op->in)->outputs_only ? ELEMENTS_COPY : ELEMENTS_POOL}};
    if (r->shape.outputs)
        record_emitter(r, kernel, args, ((struct emission){{results, 0}, 0, r->shape.outputs}));
}

const struct vulkan_op vulkan_pool = {.record = record_pool};

static void record_join(struct recorder *r, const struct op *op)
{
    struct elements_args args = {.first = view_of(r->v, op->in),
                                 .second.at = vector_address(op->join.bias),
                                 .outputs = r->tables.outputs,
                                 .vector = vector_address(op->join.scale),
                                 .count = op->join.rows};
    struct kernel kernel = {&shader_elements, {[MODE] = op->join.scale.values ? ELEMENTS_JOIN_SUM : ELEMENTS_JOIN}};
    record_emitter(r, kernel, args, emission_of(r, op->out));
}

const struct vulkan_op vulkan_join = {.record = record_join, .emits = true};
