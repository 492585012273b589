/* The ops that are one kernel over rows. */
#include "backend/vulkan/record.h"

static void record_embed(struct recorder *r, const struct op *op)
{
    const struct loaded_matrix *table = ((const struct loaded_weights *)op->weights->loaded)->matrices;
    struct kernel kernel = {.shader = &shader_embed};
    kernel_set_layout(&kernel, table->layout);
    struct embed_args args = {
        .rows = r->tables.rows,
        .panels = table->panels,
        .row_scales = table->row_scales,
        .panel_bytes = table->panel_bytes,
        .by_token = op->embed.by_token,
        .scale = op->embed.scale ? op->embed.scale : 1,
    };
    record_emitter(r, kernel, args, emission_of(r, op->out));
}

const struct vulkan_op vulkan_embed = {.record = record_embed, .emits = true};

static void record_norm(struct recorder *r, const struct op *op)
{
    const struct norm_op *norm = &op->norm;
    struct kernel kernel = {&shader_norm, {[MODE] = norm->group ? NORM_GROUPS : NORM_ROW}};
    struct norm_args args = {.from.rows = view_of(r->v, op->in),
                             .weight = vector_address(norm->weight),
                             .epsilon = norm->epsilon,
                             .group = norm->group ? norm->group : norm->weight.count};
    record_emitter(r, kernel, args, emission_of(r, op->out));
}

const struct vulkan_op vulkan_norm = {.record = record_norm, .emits = true};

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
                                 .rows = r->tables.rows};
    record_emitter(r, ((struct kernel){&shader_elements, {[MODE] = ELEMENTS_POSITIONS}}), args,
                   emission_of(r, op->out));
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

static void record_copy(struct recorder *r, const struct op *op)
{
    bool picks = value_of(r->v, op->out)->outputs_only && !value_of(r->v, op->in)->outputs_only;
    struct kernel kernel = {&shader_elements, {[MODE] = picks ? ELEMENTS_PICK : ELEMENTS_COPY}};
    struct elements_args args = {.first = view_of(r->v, op->in), .outputs = r->tables.outputs};
    struct emission out = emission_of(r, op->out);
    out.to.floats = view_from(out.to.floats, op->column, args.first.width);
    record_emitter(r, kernel, args, out);
}

const struct vulkan_op vulkan_copy = {.record = record_copy};

static void record_elements(struct recorder *r, const struct op *op)
{
    static const int modes[OP_KINDS] = {
        [OP_ADD] = ELEMENTS_ADD,
        [OP_SCALE] = ELEMENTS_SCALE,
        [OP_COMBINE] = ELEMENTS_COMBINE,
        [OP_MIX_STREAMS] = ELEMENTS_MIX_STREAMS,
        [OP_ADD_TO_STREAMS] = ELEMENTS_ADD_TO_STREAMS,
        [OP_SPAN_CONV] = ELEMENTS_SPAN_CONV,
    };
    struct elements_args args = {
        .first = view_of(r->v, op->in), .second = view_of(r->v, op->second), .residual = view_of(r->v, op->residual)};
    if (op->kind == OP_SCALE) {
        args.factor = op->scale.factor;
        args.second = view_from(args.second, op->scale.first, args.first.width);
    } else if (op->kind == OP_COMBINE) {
        args.vector = routing_lists_of(r->v, op->routing).weights;
        args.count = value_of(r->v, op->routing)->fan_out;
    } else if (op->kind == OP_SPAN_CONV) {
        args.second = view_from(args.second, op->span_conv.first_coefficient, 0);
        args.rows = r->tables.rows, args.vector = vector_address(op->span_conv.base);
        args.count = op->span_conv.taps, args.group = op->span_conv.group;
    }
    struct kernel kernel = {&shader_elements, {[MODE] = modes[op->kind]}};
    record_emitter(r, kernel, args, emission_of(r, op->out));
}

const struct vulkan_op vulkan_elements = {.record = record_elements, .emits = true};
