#include "backend/cpu/shares.h"

#include <assert.h>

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
int share_start(const struct projection *projections, int panels, int chunks, int thread, int threads)
{
    size_t chunk_bytes = 0;
    for (int panel = 0, i = 0; panel < panels; panel += projections[i++].panels)
        chunk_bytes += (size_t)projections[i].panels * task_bytes(&projections[i]);
    assert(chunk_bytes);
    size_t at = chunk_bytes * (size_t)chunks * (size_t)thread / (size_t)threads;
    int task = (int)(at / chunk_bytes) * panels;
    const struct projection *p = projections;
    for (at %= chunk_bytes; at >= (size_t)p->panels * task_bytes(p); p++)
        at -= (size_t)p->panels * task_bytes(p), task += p->panels;
    return task + (int)((at + task_bytes(p) / 2) / task_bytes(p));
}

void cut_shares(const struct projection *projections, int panels, int chunks, int threads, int *starts)
{
    for (int thread = 0; thread <= threads; thread++)
        starts[thread] = share_start(projections, panels, chunks, thread, threads);
}
