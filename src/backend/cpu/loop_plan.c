#include "backend/cpu/loop_plan.h"

#include <assert.h>

enum { READ_AHEAD_BYTES = 1 << 20 }; /* half of a Xeon's L2 cache; few waits are long enough to fetch it all */

size_t loop_plan_bytes(int threads)
{
    return ROUND_UP(sizeof(struct loop_plan) + (size_t)threads * sizeof(struct read_ahead) +
                        (size_t)(threads + 1) * sizeof(int),
                    CACHE_LINE);
}

/* The tasks of one loop. */
struct tasks {
    const struct projection *projections;
    int panels, chunks;
    const struct routing *routing; /* or NULL */
};

/* A range ends with its thread's share, or earlier with its matrix or with the room that is left. */
static void plan_ranges(struct read_ahead *ahead, int loop, struct tasks tasks, int thread, int threads)
{
    int first = share_start(tasks.projections, tasks.panels, tasks.chunks, thread, threads);
    int end = share_start(tasks.projections, tasks.panels, tasks.chunks, thread + 1, threads);
    if (first == end)
        return;
    size_t room = READ_AHEAD_BYTES;
    for (int earlier = 0; earlier < loop; earlier++)
        room -= ahead->ranges[earlier][0].size + ahead->ranges[earlier][1].size;
    int chunk = first / tasks.panels, panel = first % tasks.panels;
    const struct projection *projection = panel_owner(tasks.projections, &panel);
    const struct packed_matrix *matrices[] = {projection->matrix, projection->second};
    size_t count = (size_t)MIN(end - first, projection->panels - panel);
    size_t expert = (size_t)(tasks.routing ? tasks.routing->chunks[chunk].expert : chunk);
    size_t index = expert * (size_t)projection->matrix->panel_count + (size_t)panel;
    for (int i = 0, sides = projection->second ? 2 : 1; i < sides; i++)
        ahead->ranges[loop][i] =
            (struct read_range){matrices[i]->panels + index * matrices[i]->panel_bytes,
                                .size = MIN(count * matrices[i]->panel_bytes, room / (size_t)sides)};
}

static struct tasks dense_tasks(const struct op *op, struct projection *projections)
{
    int panels = list_projections(&(struct product){.op = op}, projections);
    assert(panels);
    return (struct tasks){projections, panels, .chunks = MAX(op->weights->heads, 1)};
}

/* Experts are passed over. After a program's last product comes the next step's first. */
static const struct op *next_dense_product(const struct cpu *cpu, const struct op *op)
{
    const struct graph *graph = cpu->device.graph;
    const struct op *next = graph_next_product(graph, cpu->program, op);
    next = next ? next : graph_next_product(graph, cpu->program, &graph->ops[cpu->program.first]);
    return next == op ? NULL : next;
}

static void make_plan(const struct cpu *cpu, const struct op *op, struct loop_plan *plan)
{
    struct projection projections[MAX_PARTS_OF_PRODUCT];
    int threads = plan->threads = pool_threads(cpu->pool), loop = 0;
    if (!op->routing) {
        struct tasks own = dense_tasks(op, projections);
        int *starts = (int *)(plan->ahead + threads);
        cut_shares(projections, own.panels, own.chunks, threads, starts);
        plan->starts = starts;
    } else if (op->activated) {
        plan->down = *dense_tasks(++op, projections).projections;
        loop++;
    }
    for (; loop < READ_AHEAD_LOOPS && (op = next_dense_product(cpu, op)); loop++) {
        struct tasks next = dense_tasks(op, projections);
        for (int thread = 0; thread < threads; thread++)
            plan_ranges(&plan->ahead[thread], loop, next, thread, threads);
    }
}

const struct loop_plan *loop_plan_of(const struct cpu *cpu, const struct op *op)
{
    size_t index = (size_t)(op - cpu->device.graph->ops);
    struct loop_plan *plan = (void *)(cpu->loop_plans + index * loop_plan_bytes(pool_threads(cpu->pool)));
    if (!plan->threads)
        make_plan(cpu, op, plan);
    return plan;
}

const struct read_ahead *loop_plan_take_up(const struct loop_plan *plan, const struct routing *routing,
                                           struct pool *pool, int thread)
{
    struct read_ahead *ahead = pool_read_ahead(pool, thread);
    if (ahead->origin == plan)
        return ahead;
    struct read_ahead own = plan->ahead[thread];
    own.origin = plan;
    if (plan->down.matrix)
        plan_ranges(&own, 0, (struct tasks){&plan->down, plan->down.panels, routing->chunk_count, routing}, thread,
                    plan->threads);
    read_ahead_renew(ahead, &own);
    return ahead;
}
