/* Decides how each value is held, and plans the memory for that. */
#include "backend/vulkan/record.h"

enum { FLOATS }; /* the one kind of buffer: no kernel relies on what a buffer held before */

/* A product adds its sums to the residual stream as it makes them. */
static bool fuses(const struct graph *graph, const struct op *op, const struct op *next)
{
    return op->kind == OP_PRODUCT && next->kind == OP_ADD && next->in == op->out && next->out != op->in &&
           op->weights->count == 1 && !op->weights->dot && !op->weights->heads &&
           !graph_next_reader(graph, next, op->out);
}

static void hold(struct vulkan *v, int value)
{
    if (value && !v->values[value].stride)
        v->values[value].stride = ROUND_UP(value_of(v, value)->width, PANEL);
}

/* Each part of a product's result is whole panels. */
static void lay_out_parts(struct vulkan *v, const struct op *op)
{
    const struct loaded_weights *loaded = op->weights->loaded;
    struct held_value *out = &v->values[op->out];
    out->stride = 0;
    for (int i = activated_matrices(op->weights->activation); i < loaded->count; i++) {
        out->parts[i] = out->stride;
        out->stride += loaded->matrices[i].panel_count * PANEL;
    }
}

/* Whether one op makes all of the value here, in a kernel that can quantise it on the way. */
static bool is_emitted(const struct vulkan *v, int value)
{
    const struct graph *graph = v->device.graph;
    int writers = 0;
    bool emitted = false;
    for (const struct op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op->out != value && op->activated != value)
            continue;
        writers++;
        emitted = op->device == v->device.index && !(op > graph->ops && op[-1].fused) &&
                  (op->activated == value || vulkan_ops[op->kind]->emits);
    }
    return writers == 1 && emitted;
}

/* The first coded matrix that reads a value chooses its blocks. A product quantises for itself where they differ. */
static void choose_codes(struct vulkan *v, const struct op *op)
{
    struct held_value *in = &v->values[op->in];
    for (int i = 0; i < op->weights->count && !in->block; i++)
        if (layouts[op->weights->matrices[i].layout].block && is_emitted(v, op->in))
            in->block = layouts[op->weights->matrices[i].layout].block;
}

bool vulkan_compile(struct device *device, struct program program, struct error *err)
{
    (void)err;
    struct vulkan *v = vulkan_of(device);
    if (!v->values)
        v->values = xcalloc((size_t)device->graph->value_count, sizeof *v->values);
    v->programs = xrealloc(v->programs, (size_t)v->program_count + 1, sizeof *v->programs);
    v->programs[v->program_count++] = program;
    struct op *first = device->graph->ops + program.first, *end = device->graph->ops + program.end;
    for (struct op *op = first; op < end; op++) {
        op->fused = op + 1 < end && fuses(device->graph, op, op + 1);
        for (size_t i = 0; i < COUNT_OF(op->inputs); i++)
            hold(v, op->inputs[i]);
        for (size_t i = 0; i < COUNT_OF(op->outputs); i++)
            hold(v, op->outputs[i]);
        if (op->kind == OP_PRODUCT && op->out && !op->weights->heads)
            lay_out_parts(v, op);
        if (op->kind == OP_PRODUCT || op->kind == OP_SAMPLE)
            choose_codes(v, op);
        if (op->kind == OP_SPAN_ATTEND)
            v->span_page_bytes = MAX(v->span_page_bytes, span_page_bytes(op));
        if (op > first && op[-1].fused)
            v->values[op->in].stride = 0;
        if (vulkan_ops[op->kind]->size_pool)
            vulkan_ops[op->kind]->size_pool(v, op);
    }
    return true;
}

static void plan_value(struct vulkan *v, int value, const struct memory_plan *plan, struct scratch_plan *scratch)
{
    struct held_value *held = &v->values[value];
    size_t rows = (size_t)rows_at_most(v, value, plan);
    size_t code_bytes = held->block ? rows * run_record_bytes(value_of(v, value)->width) : 0;
    scratch_for_value(scratch, value,
                      (struct scratch_buffer){&held->floats, rows * (size_t)held->stride * sizeof(float), FLOATS});
    scratch_for_value(scratch, value, (struct scratch_buffer){&held->codes, code_bytes, FLOATS});
}

void vulkan_plan_scratch(struct device *device, const struct memory_plan *plan, struct scratch_plan *scratch)
{
    struct vulkan *v = vulkan_of(device);
    for (int value = NO_VALUE + 1; v->values && value < device->graph->value_count; value++)
        plan_value(v, value, plan, scratch);
    size_t span_pages = (size_t)plan->max_rows / PAGE_TOKENS + (size_t)plan->max_spans;
    scratch_for_all(scratch, (struct scratch_buffer){&v->span_pages, span_pages * v->span_page_bytes, FLOATS});
    for (struct op *op = device->graph->ops; op < device->graph->ops + device->graph->op_count; op++) {
        struct carver measure = {0};
        if (op->device != device->index)
            continue;
        if (op->kind == OP_ROUTE) {
            carve_routing(v, op->out, plan, &measure);
            scratch_for_value(scratch, op->out,
                              (struct scratch_buffer){&v->values[op->out].floats, measure.used, FLOATS});
        } else if (vulkan_ops[op->kind]->carve) {
            vulkan_ops[op->kind]->carve(v, op, plan, &measure);
            scratch_for_op(scratch, op, (struct scratch_buffer){&op->workspace, measure.used, FLOATS});
        }
    }
}
