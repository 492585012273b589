/* Mamba-2. Its scan is Gated DeltaNet's without the correction: B is the key, C the query and x the value. */
#include <string.h>

#include "backend/cpu/maths.h"
#include "backend/cpu/project.h"
#include "backend/cpu/recurrent.h"

struct mamba {
    struct recurrent recurrent;
    int groups;
    struct packed_matrix input, output; /* a projected row is z, then the channels x, B and C, then dt */
    const float *decay_rate, *dt_bias, *skip, *output_norm;
    float dt_min, dt_max;
};

static void run_block(const struct head_block *block)
{
    const struct recurrent *r = block->layer;
    const struct mamba *m = (const struct mamba *)r;
    const struct scratch *scratch = &block->cpu->scratch;
    const struct float_kernels *floats = block->cpu->floats;
    int head = block->head, column = head * r->value_size, inner = r->heads * r->value_size;
    int key_channel = inner + head / (r->heads / m->groups) * r->key_size;
    for (int i = 0, row = block->first_row; i < block->rows; i++, row++) {
        const float *projected = row_at(scratch->projected, row);
        prefetch_floats(projected + column, r->value_size);
        recurrent_convolve(block, i, key_channel + m->groups * r->key_size, key_channel, column);
        float dt = (float)exact_softplus(projected[inner + r->channels + head] + m->dt_bias[head]);
        block->betas[i] = MIN(MAX(dt, m->dt_min), m->dt_max);
        block->decays[i] = recurrent_decay(m->decay_rate[head], block->betas[i]);
        memcpy(row_at(scratch->mixed, row) + column, recurrent_value(block, i), (size_t)r->value_size * sizeof(float));
    }
    const struct columns inputs[MAX_HEAD_INPUTS] = {
        {r->first_channel + key_channel + m->groups * r->key_size, r->key_size},
        {r->first_channel + key_channel, r->key_size},
        {r->first_channel + column, r->value_size},
        {column, r->value_size},
        {inner + r->channels + head, 1},
    };
    recurrent_scan(block, false, inputs);
    for (int i = 0, row = block->first_row; i < block->rows; i++, row++) {
        float *out = row_at(scratch->mixed, row) + column;
        floats->blend(out, m->skip[head], recurrent_value(block, i), 1, r->value_size);
        floats->times_silu(out, out, row_at(scratch->projected, row) + column, r->value_size);
    }
}

struct job {
    const struct cpu *cpu;
    const struct mamba *layer;
};

static void norm_task(void *context, int row, int thread)
{
    (void)thread;
    const struct job *job = context;
    const struct mamba *m = job->layer;
    float *mixed = row_at(job->cpu->scratch.mixed, row);
    for (int first = 0, size = m->output.columns / m->groups; first < m->output.columns; first += size)
        rms_norm(job->cpu->floats, mixed + first, mixed + first, m->output_norm + first, size,
                 m->recurrent.layer.epsilon);
}

static void run(struct cpu *cpu, const struct cpu_layer *layer)
{
    const struct mamba *m = (const struct mamba *)layer;
    project_normed(cpu, layer, 0, cpu->row_count,
                   &(struct projection){.matrix = &m->input, .out = cpu->scratch.projected}, 1);
    recurrent_run(cpu, &m->recurrent);
    pool_for(cpu->pool, cpu->row_count, norm_task, &(struct job){cpu, m});
    project_to_residual(cpu, &m->output, cpu->scratch.mixed);
}

struct cpu_layer *mamba_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err)
{
    const struct mamba_spec *source = &spec->mamba;
    struct mamba *m = arena_take(&cpu->weights, sizeof *m, err);
    if (!m)
        return NULL;
    int inner = source->heads * source->head_size;
    *m = (struct mamba){.groups = source->groups, .dt_min = source->dt_min, .dt_max = source->dt_max};
    m->recurrent = (struct recurrent){
        .layer.run = run,
        .heads = source->heads,
        .key_size = source->state_size,
        .value_size = source->head_size,
        .first_channel = inner,
        .channels = inner + 2 * source->groups * source->state_size,
        .taps = source->conv_taps,
        .width = source->input.rows,
        .run_block = run_block,
    };
    if (!load_matrix(cpu, &m->input, &source->input, err) || !load_matrix(cpu, &m->output, &source->output, err) ||
        !load_vector(cpu, &m->decay_rate, source->decay_rate, source->heads, err) ||
        !load_vector(cpu, &m->dt_bias, source->dt_bias, source->heads, err) ||
        !load_vector(cpu, &m->skip, source->skip, source->heads, err) ||
        !load_vector(cpu, &m->output_norm, source->output_norm, inner, err) ||
        !recurrent_load(cpu, &m->recurrent, source->conv, source->conv_bias, err))
        return NULL;
    return &m->recurrent.layer;
}
