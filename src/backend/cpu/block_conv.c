/* The convolutions that DFlash2 puts before and after a layer, over the rows of a block. */
#include <string.h>

#include "backend/cpu/project.h"

struct block_conv {
    int taps, group;
    const float *base;
    struct packed_matrix projection;
};

struct job {
    const struct cpu *cpu;
    const struct cpu_layer *layer;
    int side;
    struct rows from, to;
};

static void add_convolved_task(void *context, int row, int thread)
{
    (void)thread;
    const struct job *job = context;
    const struct scratch *scratch = &job->cpu->scratch;
    const struct block_conv *conv = job->layer->block_conv;
    int hidden = job->layer->hidden, groups = hidden / conv->group;
    float *to = row_at(job->to, row);
    for (int tap = 0; tap < conv->taps && row - tap >= scratch->first_rows[scratch->spans[row]]; tap++) {
        int kernel = job->side * conv->taps + tap;
        const float *base = conv->base + kernel * hidden, *from = row_at(job->from, row - tap);
        const float *coefficients = row_at(scratch->coefficients, row) + kernel * groups;
        for (int group = 0, i = 0; group < groups; group++)
            for (; i < (group + 1) * conv->group; i++)
                to[i] += (base[i] + coefficients[group]) * from[i];
    }
}

static void clear_rows(struct rows rows, int count)
{
    memset(rows.values, 0, (size_t)count * rows.stride * sizeof(float));
}

void block_conv_run(struct cpu *cpu, const struct cpu_layer *layer)
{
    struct scratch *scratch = &cpu->scratch;
    struct projection coefficients = {.matrix = &layer->block_conv->projection, .out = scratch->coefficients};
    project_normed_by(cpu, layer->norm, layer->epsilon, 0, cpu->row_count, &coefficients, 1);
    clear_rows(scratch->convolved, cpu->row_count);
    pool_for(cpu->pool, cpu->row_count, add_convolved_task,
             &(struct job){cpu, layer, 0, scratch->normed, scratch->convolved});

    struct rows residual = scratch->residual;
    clear_rows(scratch->residual = scratch->added, cpu->row_count);
    layer->run(cpu, layer);
    scratch->residual = residual;
    pool_for(cpu->pool, cpu->row_count, add_convolved_task, &(struct job){cpu, layer, 1, scratch->added, residual});
}

bool block_conv_load(struct cpu *cpu, struct cpu_layer *layer, const struct layer_spec *spec, struct error *err)
{
    const struct block_conv_spec *source = &spec->block_conv;
    if (!source->taps)
        return true;
    struct block_conv *conv = arena_take(&cpu->weights, sizeof *conv, err);
    if (!conv)
        return false;
    *conv = (struct block_conv){.taps = source->taps, .group = source->group};
    layer->block_conv = conv;
    AT_LEAST(cpu->needs.coefficients, source->projection.rows);
    return load_vector(cpu, &conv->base, source->base, 2 * source->taps * spec->hidden, err) &&
           load_matrix(cpu, &conv->projection, &source->projection, err);
}
