/* A mixture of experts: the router, the shared expert, and the sum of all that are chosen. */
#include "backend/cpu/maths.h"
#include "backend/cpu/routed.h"

struct experts {
    struct cpu_layer layer;
    int count, used;
    struct packed_matrix router;
    struct routed routed;
    struct network shared;
    const float *shared_gate, *choice_bias;
    bool normalize;
    float scale;
};

struct job {
    const struct cpu *cpu;
    const struct experts *layer;
    struct rows scores, shared_inner, shared_out;
    float *weights; /* [row][rank] */
    struct routed_job routed;
};

static void carve_job(struct job *job, int rows, struct carver *carver)
{
    const struct experts *e = job->layer;
    job->scores = carve_rows(carver, rows, e->count);
    job->shared_inner = carve_rows(carver, rows, e->shared.up.rows);
    job->shared_out = carve_rows(carver, rows, e->router.columns);
    job->weights = carve(carver, (size_t)rows * (size_t)e->used, sizeof(float));
    job->routed = routed_carve(&e->routed, rows, carver);
}

static float choice_score(const struct experts *e, const float *scores, int expert)
{
    return e->choice_bias ? scores[expert] + e->choice_bias[expert] : scores[expert];
}

/* The best first, and ties to the lower index. */
static void choose(const struct experts *e, const float *scores, int *choices)
{
    for (int expert = 0; expert < e->count; expert++) {
        float score = choice_score(e, scores, expert);
        int rank = MIN(expert, e->used);
        for (; rank > 0 && score > choice_score(e, scores, choices[rank - 1]); rank--)
            if (rank < e->used)
                choices[rank] = choices[rank - 1];
        if (rank < e->used)
            choices[rank] = expert;
    }
}

static void route_task(void *context, int row, int thread)
{
    (void)thread;
    const struct job *job = context;
    const struct experts *e = job->layer;
    const struct float_kernels *floats = job->cpu->floats;
    float *scores = row_at(job->scores, row), *weights = job->weights + row * e->used, total = 1;
    int *choices = job->routed.choices + row * e->used;
    for (int i = 0; e->choice_bias && i < e->count; i++)
        scores[i] = (float)exact_sigmoid(scores[i]);
    choose(e, scores, choices);
    if (!e->choice_bias)
        total = floats->exponentiate(scores, scores, scores[choices[0]], 1, e->count);
    float chosen_total = 1e-20f;
    for (int rank = 0; rank < e->used; rank++) {
        weights[rank] = scores[choices[rank]];
        chosen_total += weights[rank];
    }
    floats->scale(weights, weights, e->scale / (e->normalize ? chosen_total : total), NULL, e->used);
}

static void combine_task(void *context, int row, int thread)
{
    (void)thread;
    const struct job *job = context;
    const struct experts *e = job->layer;
    const struct float_kernels *floats = job->cpu->floats;
    float *residual = row_at(job->cpu->scratch.residual, row), gate = 1;
    int hidden = e->layer.hidden;
    for (int pair = row * e->used; pair < (row + 1) * e->used; pair++)
        floats->blend(residual, 1, row_at(job->routed.out, job->routed.routing.places[pair]), job->weights[pair],
                      hidden);
    if (e->shared_gate)
        gate = (float)exact_sigmoid(floats->dot(row_at(job->cpu->scratch.normed, row), e->shared_gate, hidden));
    if (e->shared.up.rows)
        floats->blend(residual, 1, row_at(job->shared_out, row), gate, hidden);
}

static void run(struct cpu *cpu, const struct cpu_layer *layer)
{
    const struct experts *e = (const struct experts *)layer;
    struct job job = {.cpu = cpu, .layer = e};
    carve_job(&job, cpu->row_count, &(struct carver){.base = cpu->scratch.experts});
    const struct projection for_all[] = {{.matrix = &e->router, .out = job.scores},
                                         network_up(&e->shared, job.shared_inner)};
    project_normed(cpu, layer, 0, cpu->row_count, for_all, e->shared.up.rows ? 2 : 1);
    if (e->shared.up.rows)
        project_rows(cpu, NULL, job.shared_inner,
                     &(struct projection){.matrix = &e->shared.down, .out = job.shared_out});
    pool_for(cpu->pool, cpu->row_count, route_task, &job);
    routed_run(cpu, &e->routed, &job.routed);
    pool_for(cpu->pool, cpu->row_count, combine_task, &job);
}

struct cpu_layer *experts_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err)
{
    const struct experts_spec *source = &spec->experts;
    struct experts *e = arena_take(&cpu->weights, sizeof *e, err);
    if (!e)
        return NULL;
    *e = (struct experts){
        .layer.run = run,
        .count = source->count,
        .used = source->used,
        .normalize = source->normalize,
        .scale = source->scale,
    };
    if (!load_matrix(cpu, &e->router, &source->router, err) || !routed_load(cpu, &e->routed, source, err) ||
        (source->shared.up.rows && !network_load(cpu, &e->shared, &source->shared, err)) ||
        !load_vector(cpu, &e->shared_gate, source->shared_gate, spec->hidden, err) ||
        !load_vector(cpu, &e->choice_bias, source->choice_bias, e->count, err))
        return NULL;
    struct carver measure = {0};
    carve_job(&(struct job){.layer = e}, 1, &measure);
    AT_LEAST(cpu->needs.expert_bytes, measure.used);
    return &e->layer;
}
