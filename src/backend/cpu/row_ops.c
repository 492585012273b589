/* The small ops, which are one loop over rows. */
#include <math.h>
#include <string.h>

#include "backend/cpu/internal.h"

struct row_job {
    const struct cpu *cpu;
    const struct op *op;
    row_function *function;
    int first;
};

static void row_task(void *context, int row, int thread)
{
    (void)thread;
    const struct row_job *job = context;
    job->function(job->cpu, job->op, job->first + row);
}

void for_rows(const struct cpu *cpu, const struct op *op, int count, row_function *function)
{
    pool_for(cpu->pool, count, row_task, &(struct row_job){cpu, op, function, 0});
}

void for_leaves(const struct cpu *cpu, const struct op *op, row_function *function)
{
    if (cpu->step->leaf_count)
        pool_for(cpu->pool, cpu->step->leaf_count, row_task,
                 &(struct row_job){cpu, op, function, first_leaf_row(cpu->step)});
}

void rms_norm(const struct float_kernels *floats, float *out, const float *x, const float *weights, int count,
              float epsilon)
{
    floats->scale(out, x, 1 / sqrtf(floats->dot(x, x, count) / (float)count + epsilon), weights, count);
}

static void norm_row(const struct cpu *cpu, const struct op *op, int row)
{
    const struct norm_op *norm = &op->norm;
    float *out = row_at(rows_of(cpu, op->out), row), *in = row_at(rows_of(cpu, op->in), row);
    for (int i = 0, group = norm->group ? norm->group : norm->weight.count; i < norm->weight.count; i += group)
        rms_norm(cpu->floats, out + i, in + i, norm->weight.values + i, group, norm->epsilon);
}

static void scale_row(const struct cpu *cpu, const struct op *op, int row)
{
    const float *factors = op->second ? row_at(rows_of(cpu, op->second), row) + op->scale.first : NULL;
    cpu->floats->scale(row_at(rows_of(cpu, op->out), row), row_at(rows_of(cpu, op->in), row), op->scale.factor, factors,
                       value_of(cpu, op->in)->width);
}

static void copy_row(const struct cpu *cpu, const struct op *op, int row)
{
    bool picks = value_of(cpu, op->out)->outputs_only && !value_of(cpu, op->in)->outputs_only;
    memcpy(row_at(rows_of(cpu, op->out), row) + op->column,
           row_at(rows_of(cpu, op->in), picks ? cpu->step->outputs[row].row : row),
           (size_t)value_of(cpu, op->in)->width * sizeof(float));
}

float *residual_row(const struct cpu *cpu, const struct op *op, int row)
{
    float *out = row_at(rows_of(cpu, op->out), row);
    return op->residual ? out : memset(out, 0, (size_t)value_of(cpu, op->out)->width * sizeof(float));
}

static void add_row(const struct cpu *cpu, const struct op *op, int row)
{
    cpu->floats->blend(residual_row(cpu, op, row), 1, row_at(rows_of(cpu, op->in), row), 1,
                       value_of(cpu, op->in)->width);
}

static void convolve_row(const struct cpu *cpu, const struct op *op, int row)
{
    const struct span_conv_op *conv = &op->span_conv;
    int width = value_of(cpu, op->in)->width, groups = width / conv->group;
    float *to = residual_row(cpu, op, row);
    for (int tap = 0; tap < conv->taps && row - tap >= cpu->index.first_rows[cpu->index.spans[row]]; tap++) {
        const float *base = conv->base.values + tap * width, *from = row_at(rows_of(cpu, op->in), row - tap);
        const float *coefficients = row_at(rows_of(cpu, op->second), row) + conv->first_coefficient + tap * groups;
        for (int group = 0, i = 0; group < groups; group++)
            for (; i < (group + 1) * conv->group; i++)
                to[i] += (base[i] + coefficients[group]) * from[i];
    }
}

#define ROW_OP(name, function)                                                                                         \
    static void run_##name(struct cpu *cpu, const struct op *op)                                                       \
    {                                                                                                                  \
        for_rows(cpu, op, row_count_of(cpu, op->out), function);                                                       \
    }                                                                                                                  \
    const struct cpu_op cpu_##name = {.run = run_##name};

ROW_OP(norm, norm_row)
ROW_OP(copy, copy_row)
ROW_OP(add, add_row)
ROW_OP(scale, scale_row)
ROW_OP(span_conv, convolve_row)

/* NULL is zeros. */
static const float *previous_row(const struct cpu *cpu, const struct op *op, int row)
{
    int index = cpu->index.spans[row];
    const struct step_span *span = &cpu->step->spans[index];
    if (row > cpu->index.first_rows[index])
        return row_at(rows_of(cpu, op->second), row - 1);
    if (span->hidden)
        return span->hidden;
    if (span->replay_count)
        return log_in(op->pool, span->replay + span->replay_count - 1);
    return span->state_in == NO_STATE ? NULL : state_in(op->pool, span->state_in);
}

static void shift_row(const struct cpu *cpu, const struct op *op, int row)
{
    const struct token_shift_op *shift = &op->token_shift;
    int width = shift->norm.count;
    float *out = row_at(rows_of(cpu, op->out), row);
    rms_norm(cpu->floats, out, row_at(rows_of(cpu, op->in), row), shift->norm.values, width, shift->epsilon);
    const float *previous = previous_row(cpu, op, row);
    if (previous)
        rms_norm(cpu->floats, out + width, previous + shift->first, shift->previous_norm.values, width, shift->epsilon);
    else
        memset(out + width, 0, (size_t)width * sizeof(float));
}

static void run_token_shift(struct cpu *cpu, const struct op *op)
{
    for_rows(cpu, op, first_leaf_row(cpu->step), shift_row);
    int first = op->token_shift.first;
    size_t bytes = (size_t)op->token_shift.norm.count * sizeof(float);
    for (int row = 0; op->second && row < cpu->step->row_count; row++) {
        const float *kept = row_at(rows_of(cpu, op->second), row) + first;
        int slots[] = {cpu->step->rows[row].checkpoint, slot_committed_at(cpu, row)};
        for (size_t i = 0; i < COUNT_OF(slots); i++)
            if (slots[i] != NO_STATE)
                memcpy(state_in(op->pool, slots[i]) + first, kept, bytes);
        if (cpu->index.log_rows[row] != NO_LOG_ROW)
            memcpy(log_in(op->pool, cpu->index.log_rows[row]) + first, kept, bytes);
    }
    for_leaves(cpu, op, shift_row);
}

static bool compile_token_shift(struct cpu *cpu, const struct op *op, struct error *err)
{
    (void)cpu, (void)err;
    op->pool->bytes = op->pool->log_bytes = (size_t)op->token_shift.width * sizeof(float);
    return true;
}

const struct cpu_op cpu_token_shift = {.compile = compile_token_shift, .run = run_token_shift};
