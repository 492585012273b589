/* OP_SHORT_CONV. */
#include <string.h>

#include "backend/cpu/history.h"

enum { COLUMN_RUN = 512 }; /* columns whose sums stay in the nearest cache */

static int rows_kept(const struct short_conv_op *conv)
{
    return (conv->taps - 1) * conv->dilation;
}

static struct history inputs_of(const struct cpu *cpu, const struct op *op)
{
    return (struct history){cpu, op->pool, rows_of(cpu, op->in), value_of(cpu, op->out)->width,
                            rows_kept(&op->short_conv)};
}

/* The convolution's input takes the place of its first factor. */
static void gate_row(const struct cpu *cpu, const struct op *op, int row)
{
    int width = value_of(cpu, op->out)->width;
    float *in = row_at(rows_of(cpu, op->in), row);
    cpu->floats->scale(in, in, 1, in + 2 * width, width);
}

static void convolve_row(const struct cpu *cpu, const struct op *op, int row)
{
    const struct short_conv_op *conv = &op->short_conv;
    struct history inputs = inputs_of(cpu, op);
    for (int first = 0; first < inputs.width; first += COLUMN_RUN) {
        int count = MIN(COLUMN_RUN, inputs.width - first);
        float terms[COLUMN_RUN],
            *out = memset(row_at(rows_of(cpu, op->out), row) + first, 0, (size_t)count * sizeof(float));
        for (int tap = 0; tap < conv->taps; tap++) {
            const float *in = history_row(&inputs, row, (conv->taps - 1 - tap) * conv->dilation);
            if (!in)
                continue;
            cpu->floats->scale(terms, in + first, 1, conv->weights.values + tap * inputs.width + first, count);
            cpu->floats->blend(out, 1, terms, 1, count);
        }
        if (conv->rule == CONV_GATED)
            cpu->floats->scale(out, out, 1, row_at(inputs.rows, row) + inputs.width + first, count);
        else
            cpu->floats->times_sigmoid(out, out, out, count);
    }
}

static void run(struct cpu *cpu, const struct op *op)
{
    if (op->short_conv.rule == CONV_GATED)
        for_rows(cpu, op, cpu->step->row_count, gate_row);
    for_rows(cpu, op, first_leaf_row(cpu->step), convolve_row);
    struct history inputs = inputs_of(cpu, op);
    history_save(&inputs);
    for_leaves(cpu, op, convolve_row);
}

static bool compile(struct cpu *cpu, const struct op *op, struct error *err)
{
    (void)err;
    history_size_pool(op->pool, value_of(cpu, op->out)->width, rows_kept(&op->short_conv));
    return true;
}

const struct cpu_op cpu_short_conv = {.compile = compile, .run = run};
