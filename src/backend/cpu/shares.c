#include "backend/cpu/shares.h"

#include <assert.h>

enum { READ_AHEAD_BYTES = 1 << 20 }; /* half of a Xeon's L2 cache; few waits are long enough to fetch it all */

static const enum delivery deliveries[] = {
    [ACTIVATION_SWIGLU] = DELIVER_GATED,          [ACTIVATION_SQUARED_RELU] = DELIVER_RELU_SQUARED,
    [ACTIVATION_TANH_GELU] = DELIVER_TANH_GELU,   [ACTIVATION_SILU] = DELIVER_SILU,
    [ACTIVATION_GEGLU] = DELIVER_GEGLU,           [ACTIVATION_CLAMPED_SWIGLU] = DELIVER_CLAMPED_SWIGLU,
    [ACTIVATION_EXACT_GELU] = DELIVER_EXACT_GELU,
};

int part_start(const struct weights *weights, int part)
{
    int column = 0;
    for (int i = activated_matrices(weights->activation); i < part; i++)
        column += whole_panels(weights->matrices[i].rows / MAX(weights->experts, 1));
    return column;
}

int list_projections(const struct product *product, struct projection *list)
{
    const struct op *op = product->op;
    const struct packed_matrix *matrices = ((const struct cpu_weights *)op->weights->loaded)->matrices;
    int activated = activated_matrices(op->weights->activation), panels = 0;
    if (activated) {
        *list++ = (struct projection){matrices, activated == 2 ? &matrices[1] : NULL, panels = matrices->panel_count,
                                      product->activated, deliveries[op->weights->activation]};
    }
    for (int i = MAX(activated, op->kind == OP_PRODUCT ? op->product.first_wanted : 0); i < op->weights->count; i++) {
        int own = op->kind == OP_SAMPLE ? DIVIDE_UP(op->sample.vocabulary, PANEL) : matrices[i].panel_count;
        struct rows out = product->out.values ? columns_from(product->out, part_start(op->weights, i)) : product->out;
        *list++ = (struct projection){&matrices[i], NULL, own, out, product->adds ? DELIVER_ADD : DELIVER_STORE};
        panels += own;
    }
    return panels;
}

static size_t task_bytes(const struct projection *projection)
{
    return projection->matrix->panel_bytes + (projection->second ? projection->second->panel_bytes : 0);
}

/* A task goes to the share that holds its middle. */
void cut_shares(const struct projection *projections, int panels, int chunks, int threads, int *starts)
{
    size_t chunk_bytes = 0;
    for (int panel = 0, i = 0; panel < panels; panel += projections[i++].panels)
        chunk_bytes += (size_t)projections[i].panels * task_bytes(&projections[i]);
    assert(chunk_bytes);
    for (int thread = 0; thread <= threads; thread++) {
        size_t at = chunk_bytes * (size_t)chunks * (size_t)thread / (size_t)threads;
        int task = (int)(at / chunk_bytes) * panels;
        const struct projection *p = projections;
        for (at %= chunk_bytes; at >= (size_t)p->panels * task_bytes(p); p++)
            at -= (size_t)p->panels * task_bytes(p), task += p->panels;
        starts[thread] = task + (int)((at + task_bytes(p) / 2) / task_bytes(p));
    }
}

/* Experts are passed over until they are chosen. After a program's last product comes the next step's first. */
static struct product next_product(const struct cpu *cpu, const struct product *product)
{
    const struct graph *graph = cpu->device.graph;
    if (product->routing && product->op->activated)
        return (struct product){product->op + 1, .routing = product->routing};
    const struct op *next = graph_next_product(graph, cpu->program, product->op);
    next = next ? next : graph_next_product(graph, cpu->program, &graph->ops[cpu->program.first]);
    return (struct product){.op = next == product->op ? NULL : next};
}

/* A range ends with its thread's share, or earlier with its matrix or with the room that is left. */
static void plan_loop(const struct cpu *cpu, const struct product *product, int loop)
{
    struct projection projections[MAX_PARTS_OF_PRODUCT];
    int panels = list_projections(product, projections), threads = pool_threads(cpu->pool);
    assert(panels);
    int starts[POOL_MAX_THREADS + 1];
    int chunks = product->routing ? product->routing->chunk_count : MAX(product->op->weights->heads, 1);
    cut_shares(projections, panels, chunks, threads, starts);
    for (int thread = 0; thread < threads && starts[thread] < starts[threads]; thread++) {
        struct read_ahead *plan = &cpu->plans[thread];
        size_t room = READ_AHEAD_BYTES;
        for (int earlier = 0; earlier < loop; earlier++)
            room -= plan->ranges[earlier][0].size + plan->ranges[earlier][1].size;
        int chunk = starts[thread] / panels, panel = starts[thread] % panels;
        const struct projection *projection = panel_owner(projections, &panel);
        const struct packed_matrix *matrices[] = {projection->matrix, projection->second};
        size_t count = (size_t)MIN(starts[thread + 1] - starts[thread], projection->panels - panel);
        size_t expert = (size_t)(product->routing ? product->routing->chunks[chunk].expert : chunk);
        size_t index = expert * (size_t)projection->matrix->panel_count + (size_t)panel;
        for (int i = 0, sides = projection->second ? 2 : 1; i < sides; i++)
            plan->ranges[loop][i] =
                (struct read_range){matrices[i]->panels + index * matrices[i]->panel_bytes,
                                    .size = MIN(count * matrices[i]->panel_bytes, room / (size_t)sides)};
    }
}

void plan_read_ahead(const struct cpu *cpu, const struct product *product)
{
    for (int thread = 0; thread < pool_threads(cpu->pool); thread++)
        cpu->plans[thread] = (struct read_ahead){0};
    struct product next = *product;
    for (int loop = 0; loop < READ_AHEAD_LOOPS && (next = next_product(cpu, &next)).op; loop++)
        plan_loop(cpu, &next, loop);
}
