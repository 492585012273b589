/* The ops that are one kernel over rows. */
#include "backend/vulkan/record.h"

static void record_embed(struct recorder *r, const struct op *op)
{
    const struct loaded_matrix *table = ((const struct loaded_weights *)op->weights->loaded)->matrices;
    struct kernel kernel = {.shader = &shader_embed};
    kernel_set_layout(&kernel, table->layout, table->form);
    struct embed_args args = {
        .rows = r->tables.rows,
        .panels = table->panels,
        .grid = table->grid,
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
    struct kernel kernel = {&shader_norm,
                            {[MODE] = norm->group % RUN ? NORM_ODD_GROUPS
                                      : norm->group     ? NORM_GROUPS
                                                        : NORM_ROW}};
    struct norm_args args = {.from.rows = view_of(r->v, op->in),
                             .weight = vector_address(norm->weight),
                             .epsilon = norm->epsilon,
                             .group = norm->group ? norm->group : norm->weight.count};
    record_emitter(r, kernel, args, emission_of(r, op->out));
}

const struct vulkan_op vulkan_norm = {.record = record_norm, .emits = true};

static void record_ngram_gate(struct recorder *r, const struct op *op)
{
    const struct ngram_gate_op *gate = &op->ngram_gate;
    struct ngram_gate_args args = {
        .to = view_of(r->v, op->out),
        .keys = view_of_column(r->v, op->in, gate->keys, gate->size),
        .queries = view_of(r->v, op->second),
        .values = view_of_column(r->v, op->in, gate->value, gate->size).at,
        .key_norm = vector_address(gate->key_norm),
        .query_norm = vector_address(gate->query_norm),
        .epsilon = gate->epsilon,
    };
    struct kernel kernel = {&shader_ngram_gate, {[THREADS] = ROW_THREADS}};
    record_launch(r, &kernel, args, args.to.width / gate->size, rows_now(r, op->out));
}

const struct vulkan_op vulkan_ngram_gate = {.record = record_ngram_gate};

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
        [OP_PATCHES] = ELEMENTS_PATCHES,
        [OP_CLAMP] = ELEMENTS_CLAMP,
        [OP_GEGLU] = ELEMENTS_ACTIVATE,
    };
    struct elements_args args = {.first = view_of(r->v, op->in),
                                 .second = view_of(r->v, op->second),
                                 .residual = view_of(r->v, op->residual),
                                 .rows = r->tables.rows};
    if (op->kind == OP_SCALE) {
        args.factor = op->scale.factor;
        args.second = view_from(args.second, op->scale.first, args.first.width);
    } else if (op->kind == OP_COMBINE) {
        args.vector = routing_lists_of(r->v, op->routing).weights;
        args.count = value_of(r->v, op->routing)->fan_out;
    } else if (op->kind == OP_SPAN_CONV) {
        args.second = view_from(args.second, op->span_conv.first_coefficient, 0);
        args.vector = vector_address(op->span_conv.base);
        args.count = op->span_conv.taps, args.group = op->span_conv.group;
    } else if (op->kind == OP_CLAMP) {
        args.least = op->clamp.least, args.most = op->clamp.most;
    }
    struct kernel kernel = {&shader_elements,
                            {[MODE] = modes[op->kind], [ACTIVATION] = op->kind == OP_GEGLU ? ACTIVATION_GEGLU : 0}};
    record_emitter(r, kernel, args, emission_of(r, op->out));
}

const struct vulkan_op vulkan_elements = {.record = record_elements, .emits = true};
