/* The two layers over the vocabulary: the embedding, and the head, which may share its table. */
#include <assert.h>
#include <string.h>

#include "backend/cpu/project.h"
#include "backend/cpu/sampler.h"

struct table_layer {
    struct cpu_layer layer;
    struct packed_matrix table, summary;
};

struct job {
    const struct cpu *cpu;
    const struct table_layer *layer;
    struct step_output *outputs;
    int output_count;
};

static void embed_task(void *context, int row, int thread)
{
    (void)thread;
    const struct job *job = context;
    int32_t token = job->cpu->step->rows[row].token;
    assert(token >= 0 && token < job->layer->table.rows);
    packed_matrix_row(&job->layer->table, token, row_at(job->cpu->scratch.residual, row));
}

static void run_embedding(struct cpu *cpu, const struct cpu_layer *layer)
{
    pool_for(cpu->pool, cpu->row_count, embed_task, &(struct job){.cpu = cpu, .layer = (const void *)layer});
}

static void output_task(void *context, int task, int thread)
{
    const struct job *job = context;
    const struct scratch *scratch = &job->cpu->scratch;
    struct step_output *output = &job->outputs[task];
    const float *logits = row_at(scratch->logits, task);
    int vocabulary = job->layer->table.rows;
    if (output->logits)
        memcpy(output->logits, logits, (size_t)vocabulary * sizeof(float));
    int summary = job->layer->summary.rows;
    if (output->hidden)
        memcpy(output->hidden, row_at(summary ? scratch->projected : scratch->normed, task),
               (size_t)(summary ? summary : job->layer->layer.hidden) * sizeof(float));
    /* There are as many samplers as can be at work at once. */
    size_t sampler = (size_t)(job->output_count < pool_threads(job->cpu->pool) ? task : thread);
    output->result = sample(job->cpu->floats, logits, vocabulary, &output->sample, scratch->positions[output->row],
                            scratch->samplers + sampler * sampler_bytes(vocabulary));
}

/* By now residual row i is that of output i. */
static void run_head(struct cpu *cpu, const struct cpu_layer *layer)
{
    const struct table_layer *head = (const struct table_layer *)layer;
    const struct projection projections[] = {
        {.matrix = &head->table, .out = cpu->scratch.logits},
        {.matrix = &head->summary, .out = cpu->scratch.projected},
    };
    for (int first = 0; first < cpu->row_count; first += HEAD_BATCH) {
        struct job job = {cpu, head, cpu->step->outputs + first, MIN(HEAD_BATCH, cpu->row_count - first)};
        project_normed(cpu, layer, first, job.output_count, projections, head->summary.rows ? 2 : 1);
        pool_for(cpu->pool, job.output_count, output_task, &job);
    }
}

const struct packed_matrix *vocabulary_table(const struct layer *layer)
{
    return &((const struct table_layer *)layer)->table;
}

struct cpu_layer *embedding_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err)
{
    struct table_layer *embedding = arena_take(&cpu->weights, sizeof *embedding, err);
    if (!embedding || !load_matrix(cpu, &embedding->table, &spec->embedding.table, err))
        return NULL;
    embedding->layer.run = run_embedding;
    return &embedding->layer;
}

struct cpu_layer *head_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err)
{
    struct table_layer *head = arena_take(&cpu->weights, sizeof *head, err);
    if (!head)
        return NULL;
    if (spec->head.tied_to)
        head->table = *vocabulary_table(spec->head.tied_to);
    else if (!load_matrix(cpu, &head->table, &spec->head.output, err))
        return NULL;
    if (spec->head.summary.rows && !load_matrix(cpu, &head->summary, &spec->head.summary, err))
        return NULL;
    AT_LEAST(cpu->needs.projected, head->summary.rows);
    if (spec->head.first_tokens) {
        head->table.rows = spec->head.first_tokens;
        head->table.panel_count = spec->head.first_tokens / PANEL;
    }
    AT_LEAST(cpu->needs.vocabulary, head->table.rows);
    head->layer.run = run_head;
    return &head->layer;
}
