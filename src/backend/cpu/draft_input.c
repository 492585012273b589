/* The input of a model's own drafter: a row's token, mixed with the hidden row before it. */
#include <string.h>

#include "backend/cpu/project.h"

struct draft_input {
    struct cpu_layer layer;
    const struct packed_matrix *table;
    const float *token_norm, *hidden_norm;
    struct packed_matrix mix;
    size_t state_offset, log_offset;
};

struct job {
    const struct cpu *cpu;
    const struct draft_input *layer;
};

/* NULL is zeros. */
static const float *hidden_before(const struct job *job, int row)
{
    const struct cpu *cpu = job->cpu;
    int index = cpu->scratch.spans[row];
    const struct step_span *span = &cpu->step->spans[index];
    if (row > cpu->scratch.first_rows[index])
        return row_at(cpu->scratch.normed, row - 1);
    if (span->hidden)
        return span->hidden;
    if (span->replay_count)
        return log_at(cpu, span->replay + span->replay_count - 1, job->layer->log_offset);
    if (span->state_in == NO_STATE)
        return NULL;
    return (const float *)(slot_at(cpu, SLOT_STATE, span->state_in) + job->layer->state_offset);
}

static void norm_task(void *context, int row, int thread)
{
    (void)thread;
    const struct job *job = context;
    const struct cpu_layer *layer = &job->layer->layer;
    rms_norm(job->cpu->floats, row_at(job->cpu->scratch.normed, row), row_at(job->cpu->scratch.residual, row),
             layer->norm, layer->hidden, layer->epsilon);
}

static void join_task(void *context, int row, int thread)
{
    (void)thread;
    const struct job *job = context;
    const struct cpu *cpu = job->cpu;
    const struct draft_input *d = job->layer;
    int size = d->layer.hidden;
    float *joined = row_at(cpu->scratch.mixed, row);
    packed_matrix_row(d->table, cpu->step->rows[row].token, joined);
    rms_norm(cpu->floats, joined, joined, d->token_norm, size, d->layer.epsilon);
    const float *hidden = hidden_before(job, row);
    if (hidden)
        rms_norm(cpu->floats, joined + size, hidden, d->hidden_norm, size, d->layer.epsilon);
    else
        memset(joined + size, 0, (size_t)size * sizeof(float));
    memset(row_at(cpu->scratch.residual, row), 0, cpu->scratch.residual.stride * sizeof(float));
}

static void keep_hidden_rows(const struct cpu *cpu, const struct draft_input *d)
{
    size_t bytes = (size_t)d->layer.hidden * sizeof(float);
    for (int row = 0; row < cpu->row_count; row++) {
        const float *hidden = row_at(cpu->scratch.normed, row);
        int slots[] = {cpu->step->rows[row].checkpoint, slot_committed_at(cpu, row)};
        for (size_t i = 0; i < COUNT_OF(slots); i++)
            if (slots[i] != NO_STATE)
                memcpy(slot_at(cpu, SLOT_STATE, slots[i]) + d->state_offset, hidden, bytes);
        if (cpu->scratch.log_rows[row] != NO_LOG_ROW)
            memcpy(log_at(cpu, cpu->scratch.log_rows[row], d->log_offset), hidden, bytes);
    }
}

static void run(struct cpu *cpu, const struct cpu_layer *layer)
{
    struct job job = {cpu, (const struct draft_input *)layer};
    bool drafting = cpu->layers[0] == &layer->layer;
    if (!drafting)
        pool_for(cpu->pool, cpu->row_count, norm_task, &job);
    pool_for(cpu->pool, cpu->row_count, join_task, &job);
    if (!drafting)
        keep_hidden_rows(cpu, job.layer);
    project_to_residual(cpu, &job.layer->mix, cpu->scratch.mixed);
}

struct cpu_layer *draft_input_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err)
{
    const struct draft_input_spec *source = &spec->draft_input;
    struct draft_input *d = arena_take(&cpu->weights, sizeof *d, err);
    if (!d)
        return NULL;
    *d = (struct draft_input){
        .layer.run = run,
        .table = vocabulary_table(source->embedding),
        .state_offset = cpu->backend.slot_bytes[SLOT_STATE],
        .log_offset = cpu->backend.log_row_bytes,
    };
    if (!load_matrix(cpu, &d->mix, &source->mix, err) ||
        !load_vector(cpu, &d->token_norm, source->token_norm, spec->hidden, err) ||
        !load_vector(cpu, &d->hidden_norm, source->hidden_norm, spec->hidden, err))
        return NULL;
    AT_LEAST(cpu->needs.mixed, 2 * spec->hidden);
    cpu->backend.slot_bytes[SLOT_STATE] += (size_t)spec->hidden * sizeof(float);
    cpu->backend.log_row_bytes += (size_t)spec->hidden * sizeof(float);
    return &d->layer;
}
