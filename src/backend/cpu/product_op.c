/* OP_PRODUCT, with the ops that are fused with it. */
#include "backend/cpu/shares.h"

static bool compile(struct cpu *cpu, const struct op *op, struct error *err)
{
    (void)err;
    struct cpu_value *out = &cpu->values[op->out];
    for (int part = 0; op->out && !op->weights->heads && part <= op->weights->count; part++)
        out->width = (out->parts[part] = part_start(op->weights, part)) + (op->weights->dot != NULL);
    return true;
}

/* How many of the product's rows each of the step's makes. */
static int fan_out_of(const struct cpu *cpu, const struct op *op)
{
    return MAX(MAX(value_of(cpu, op->in)->fan_out, op->weights->heads), 1);
}

static size_t workspace_bytes(const struct cpu *cpu, const struct op *op, const struct memory_plan *plan)
{
    return product_slab_bytes(op->weights, most_rows_of(cpu, op->in, plan) * fan_out_of(cpu, op));
}

static struct product product_of(const struct cpu *cpu, const struct op *op)
{
    bool adds = op->fused && op[1].kind == OP_ADD;
    return (struct product){
        .op = op,
        .norm = op[-1].fused && op[-1].kind == OP_NORM ? &op[-1] : NULL,
        .input = rows_of(cpu, op->in),
        .rows = row_count_of(cpu, op->in) * fan_out_of(cpu, op),
        .routing = op->routing ? routing_of(cpu, op->routing) : NULL,
        .out = rows_of(cpu, adds ? op[1].out : op->out),
        .activated = rows_of(cpu, op->activated),
        .adds = adds && op[1].residual,
        .slabs = op->workspace,
    };
}

static void run(struct cpu *cpu, const struct op *op)
{
    if (op->fused && op[1].kind == OP_ROUTE) {
        cpu_route.run(cpu, op + 1);
        product_run_pair(cpu, product_of(cpu, op), product_of(cpu, op + 2));
    } else {
        product_run(cpu, product_of(cpu, op));
    }
}

const struct cpu_op cpu_product = {compile, workspace_bytes, run};
