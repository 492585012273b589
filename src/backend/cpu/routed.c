#include "backend/cpu/routed.h"

#include <string.h>

#include "backend/cpu/pager.h"

struct routed_job routed_carve(const struct routed *routed, int rows, struct carver *carver)
{
    int pairs = rows * routed->used;
    struct routed_job job;
    job.choices = carve(carver, (size_t)pairs, sizeof(int));
    job.starts = carve(carver, (size_t)routed->count + 1, sizeof(int));
    job.inner = carve_rows(carver, pairs, routed->stacks.up.rows);
    job.out = carve_rows(carver, pairs, routed->stacks.down.rows);
    job.routing = (struct routing){.fan_out = routed->used};
    job.routing.places = carve(carver, (size_t)pairs, sizeof(int));
    job.routing.sources = carve(carver, (size_t)pairs, sizeof(int));
    job.routing.chunks = carve(carver, (size_t)pairs, sizeof(struct chunk));
    return job;
}

static void sort_pairs(const struct routed *routed, int pairs, struct routed_job *job)
{
    struct routing *routing = &job->routing;
    int *starts = memset(job->starts, 0, ((size_t)routed->count + 1) * sizeof *starts);
    for (int pair = 0; pair < pairs; pair++)
        starts[job->choices[pair] + 1]++;
    for (int expert = 0; expert < routed->count; expert++) {
        int end = starts[expert + 1] += starts[expert];
        for (int first = starts[expert]; first < end; first += MAX_CHUNK_ROWS)
            routing->chunks[routing->chunk_count++] = (struct chunk){first, MIN(MAX_CHUNK_ROWS, end - first), expert};
    }
    for (int pair = 0; pair < pairs; pair++) {
        routing->places[pair] = starts[job->choices[pair]]++;
        routing->sources[routing->places[pair]] = pair / routed->used;
    }
}

static void fetch_chosen(struct cpu *cpu, const struct routing *routing, const struct projection *projection)
{
    for (int i = 0; i < routing->chunk_count; i++) {
        pager_want(cpu->pager, projection->matrix, routing->chunks[i].expert);
        if (projection->second)
            pager_want(cpu->pager, projection->second, routing->chunks[i].expert);
    }
    pager_fetch(cpu->pager, cpu->pool);
}

void routed_run(struct cpu *cpu, const struct routed *routed, struct routed_job *job)
{
    sort_pairs(routed, cpu->row_count * routed->used, job);
    struct projection up = network_up(&routed->stacks, job->inner),
                      down = {.matrix = &routed->stacks.down, .out = job->out};
    fetch_chosen(cpu, &job->routing, &up);
    project_to_experts(cpu, &job->routing, &up);
    fetch_chosen(cpu, &job->routing, &down);
    project_rows(cpu, &job->routing, job->inner, &down);
}

static bool load_stack(struct cpu *cpu, struct packed_matrix *matrix, const struct matrix_source *source,
                       const struct experts_spec *spec, struct error *err)
{
    if (spec->paging_bytes)
        return pager_add(&cpu->pager, matrix, source, spec->count,
                         spec->paging_bytes / (spec->experts.gate.rows ? 3 : 2), err);
    if (spec->in_host_memory)
        arena_end_region(&cpu->weights);
    return packed_matrix_load(matrix, source, spec->count, &cpu->weights, cpu->pool, err);
}

bool routed_load(struct cpu *cpu, struct routed *routed, const struct experts_spec *spec, struct error *err)
{
    const struct gated_ffn_spec *source = &spec->experts;
    *routed = (struct routed){.count = spec->count, .used = spec->used};
    int up_layouts = source->gate.rows && source->gate.layout != source->up.layout ? 2 : 1;
    AT_LEAST(cpu->needs.slabs, up_layouts * DIVIDE_UP(source->up.columns, SLAB));
    AT_LEAST(cpu->needs.slabs, spec->used * DIVIDE_UP(source->down.columns, SLAB));
    if ((source->gate.rows && !load_stack(cpu, &routed->stacks.gate, &source->gate, spec, err)) ||
        !load_stack(cpu, &routed->stacks.up, &source->up, spec, err) ||
        !load_stack(cpu, &routed->stacks.down, &source->down, spec, err))
        return false;
    struct projection up = network_up(&routed->stacks, (struct rows){0});
    AT_LEAST(cpu->needs.thread_bytes, projection_thread_bytes(&up));
    return true;
}
