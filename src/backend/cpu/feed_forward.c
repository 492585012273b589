#include "backend/cpu/feed_forward.h"

struct feed_forward {
    struct cpu_layer layer;
    struct network network;
};

bool network_load(struct cpu *cpu, struct network *network, const struct gated_ffn_spec *spec, struct error *err)
{
    return (!spec->gate.rows || load_matrix(cpu, &network->gate, &spec->gate, err)) &&
           load_matrix(cpu, &network->up, &spec->up, err) && load_matrix(cpu, &network->down, &spec->down, err);
}

struct projection network_up(const struct network *network, struct rows out)
{
    if (network->gate.rows)
        return (struct projection){&network->gate, out, DELIVER_GATED, &network->up};
    return (struct projection){&network->up, out, DELIVER_RELU_SQUARED, NULL};
}

static void run(struct cpu *cpu, const struct cpu_layer *layer)
{
    const struct network *network = &((const struct feed_forward *)layer)->network;
    struct projection up = network_up(network, cpu->scratch.projected);
    project_normed(cpu, layer, 0, cpu->row_count, &up, 1);
    project_to_residual(cpu, &network->down, up.out);
}

struct cpu_layer *feed_forward_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err)
{
    struct feed_forward *ffn = arena_take(&cpu->weights, sizeof *ffn, err);
    if (!ffn || !network_load(cpu, &ffn->network, &spec->gated_ffn, err))
        return NULL;
    AT_LEAST(cpu->needs.projected, ffn->network.up.rows);
    ffn->layer.run = run;
    return &ffn->layer;
}
