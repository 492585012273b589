/* What a block drafter reads of the model: the residual stream at a few depths, mixed into one row. */
#include <string.h>

#include "backend/cpu/project.h"

struct feature {
    struct cpu_layer layer;
    int index;
};

struct feature_mix {
    struct cpu_layer layer;
    struct packed_matrix mix;
};

static void run_feature(struct cpu *cpu, const struct cpu_layer *layer)
{
    int first_column = ((const struct feature *)layer)->index * layer->hidden;
    for (int row = 0; row < cpu->row_count; row++)
        memcpy(row_at(cpu->scratch.features, row) + first_column, row_at(cpu->scratch.residual, row),
               (size_t)layer->hidden * sizeof(float));
}

static void run_mix(struct cpu *cpu, const struct cpu_layer *layer)
{
    struct projection mix = {.matrix = &((const struct feature_mix *)layer)->mix, .out = cpu->scratch.residual};
    project_rows(cpu, NULL, cpu->scratch.features, &mix);
}

struct cpu_layer *feature_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err)
{
    struct feature *feature = arena_take(&cpu->weights, sizeof *feature, err);
    if (!feature)
        return NULL;
    *feature = (struct feature){.layer.run = run_feature, .index = spec->feature.index};
    AT_LEAST(cpu->needs.features, spec->feature.count * spec->hidden);
    return &feature->layer;
}

struct cpu_layer *feature_mix_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err)
{
    struct feature_mix *mix = arena_take(&cpu->weights, sizeof *mix, err);
    if (!mix || !load_matrix(cpu, &mix->mix, &spec->feature_mix.mix, err))
        return NULL;
    mix->layer.run = run_mix;
    return &mix->layer;
}
