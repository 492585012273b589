/* A mixture of experts. Pairs of a row and an expert are sorted by expert, so that each expert's weights are read
 * once, and all experts run in one parallel loop. */
#include <string.h>

#include "backend/cpu/feed_forward.h"
#include "backend/cpu/maths.h"

struct experts {
    struct cpu_layer layer;
    int count, used;
    struct packed_matrix router;
    struct network routed, shared;
    const float *shared_gate, *choice_bias;
    bool normalize;
    float scale;
};

struct job {
    const struct cpu *cpu;
    const struct experts *layer;
    struct routing routing;
    struct rows scores, shared_inner, shared_out; /* for each row */
    struct rows inner, out;                       /* for each pair */
    int *choices;                                 /* [row][rank] */
    float *weights;                               /* likewise */
    int *starts;                                  /* of each expert's pairs */
};

/* No array grows faster than the rows, so the room for one row bounds them all. */
static void carve_job(struct job *job, int rows, struct carver *carver)
{
    const struct experts *e = job->layer;
    int pairs = rows * e->used, hidden = e->router.columns;
    job->scores = carve_rows(carver, rows, e->count);
    job->shared_inner = carve_rows(carver, rows, e->shared.up.rows);
    job->shared_out = carve_rows(carver, rows, hidden);
    job->inner = carve_rows(carver, pairs, e->routed.up.rows);
    job->out = carve_rows(carver, pairs, hidden);
    job->choices = carve(carver, (size_t)pairs, sizeof(int));
    job->weights = carve(carver, (size_t)pairs, sizeof(float));
    job->starts = carve(carver, (size_t)e->count + 1, sizeof(int));
    job->routing = (struct routing){.fan_out = e->used, .spread = job->out}; /* the inputs are used up by then */
    job->routing.places = carve(carver, (size_t)pairs, sizeof(int));
    job->routing.chunks = carve(carver, (size_t)pairs, sizeof(struct chunk));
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
    int *choices = job->choices + row * e->used;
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

static void sort_pairs(struct job *job)
{
    struct routing *routing = &job->routing;
    int pairs = job->cpu->row_count * job->layer->used, *starts = job->starts;
    memset(starts, 0, ((size_t)job->layer->count + 1) * sizeof *starts);
    for (int pair = 0; pair < pairs; pair++)
        starts[job->choices[pair] + 1]++;
    for (int expert = 0; expert < job->layer->count; expert++) {
        int end = starts[expert + 1] += starts[expert];
        for (int first = starts[expert]; first < end; first += MAX_CHUNK_ROWS)
            routing->chunks[routing->chunk_count++] = (struct chunk){first, MIN(MAX_CHUNK_ROWS, end - first), expert};
    }
    for (int pair = 0; pair < pairs; pair++)
        routing->places[pair] = starts[job->choices[pair]]++;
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
        floats->blend(residual, 1, row_at(job->out, job->routing.places[pair]), job->weights[pair], hidden);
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
    sort_pairs(&job);
    struct projection up = network_up(&e->routed, job.inner);
    project_to_experts(cpu, &job.routing, &up);
    project_rows(cpu, &job.routing, job.inner, &(struct projection){.matrix = &e->routed.down, .out = job.out});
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
    if (!load_matrix(cpu, &e->router, &source->router, err) ||
        !network_load(cpu, &e->routed, &source->experts, e->count, err) ||
        (source->shared.up.rows && !network_load(cpu, &e->shared, &source->shared, 1, err)) ||
        !load_vector(cpu, &e->shared_gate, source->shared_gate, spec->hidden, err) ||
        !load_vector(cpu, &e->choice_bias, source->choice_bias, e->count, err))
        return NULL;
    struct carver measure = {0};
    carve_job(&(struct job){.layer = e}, 1, &measure);
    AT_LEAST(cpu->needs.expert_bytes, measure.used);
    int up_layouts = e->routed.gate.rows && e->routed.gate.layout != e->routed.up.layout ? 2 : 1;
    AT_LEAST(cpu->needs.slabs, e->used * up_layouts * DIVIDE_UP(spec->hidden, SLAB));
    AT_LEAST(cpu->needs.slabs, e->used * DIVIDE_UP(e->routed.down.columns, SLAB));
    return &e->layer;
}
