/* The gated feed-forward layer. */
#include "backend/cpu/project.h"

struct feed_forward {
    struct cpu_layer layer;
    struct packed_matrix gate, up, down;
};

static void run(struct cpu *cpu, const struct cpu_layer *layer)
{
    const struct feed_forward *ffn = (const struct feed_forward *)layer;
    struct projection gated = {&ffn->gate, cpu->scratch.projected, DELIVER_GATED, &ffn->up};
    project_normed(cpu, layer, 0, cpu->row_count, &gated, 1);
    project_to_residual(cpu, &ffn->down, gated.out);
}

struct cpu_layer *feed_forward_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err)
{
    const struct gated_ffn_spec *source = &spec->gated_ffn;
    struct feed_forward *ffn = arena_take(&cpu->weights, sizeof *ffn, err);
    if (!ffn || !load_matrix(cpu, &ffn->gate, &source->gate, err) || !load_matrix(cpu, &ffn->up, &source->up, err) ||
        !load_matrix(cpu, &ffn->down, &source->down, err))
        return NULL;
    AT_LEAST(cpu->needs.projected, ffn->gate.rows);
    ffn->layer.run = run;
    return &ffn->layer;
}
