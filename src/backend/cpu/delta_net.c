/* Gated DeltaNet. */
#include <math.h>

#include "backend/cpu/maths.h"
#include "backend/cpu/project.h"
#include "backend/cpu/recurrent.h"

struct delta_net {
    struct recurrent recurrent; /* its heads are the value heads */
    int key_heads;
    bool heads_tiled;
    struct packed_matrix qkv, gate, beta, alpha, output;
    const float *decay_rate, *alpha_bias, *output_norm;
};

struct projected {
    struct rows qkv, gates, betas, alphas;
};

static struct projected projected_parts(const struct cpu *cpu, const struct delta_net *d)
{
    struct projected p = {.qkv = cpu->scratch.projected};
    p.gates = columns_after(p.qkv, d->qkv.rows);
    p.betas = columns_after(p.gates, d->gate.rows);
    p.alphas = columns_after(p.betas, d->beta.rows);
    return p;
}

static void normalize(const struct float_kernels *floats, float *x, int count, float length)
{
    floats->scale(x, x, length / sqrtf(floats->dot(x, x, count) + 1e-6f), NULL, count);
}

static void run_block(const struct head_block *block)
{
    const struct recurrent *r = block->layer;
    const struct delta_net *d = (const struct delta_net *)r;
    const struct float_kernels *floats = block->cpu->floats;
    struct projected p = projected_parts(block->cpu, d);
    int head = block->head, column = head * r->value_size, keys = d->key_heads * r->key_size;
    int key_column = (d->heads_tiled ? head % d->key_heads : head / (r->heads / d->key_heads)) * r->key_size;
    for (int i = 0, row = block->first_row; i < block->rows; i++, row++) {
        prefetch_floats(row_at(p.gates, row) + column, r->value_size);
        recurrent_convolve(block, i, key_column, keys + key_column, 2 * keys + column);
        normalize(floats, block->queries + i * r->key_size, r->key_size, 1 / sqrtf((float)r->key_size));
        normalize(floats, block->keys + i * r->key_size, r->key_size, 1);
        block->decays[i] =
            recurrent_decay(d->decay_rate[head], exact_softplus(row_at(p.alphas, row)[head] + d->alpha_bias[head]));
        block->betas[i] = (float)exact_sigmoid(row_at(p.betas, row)[head]);
    }
    const struct columns inputs[MAX_HEAD_INPUTS] = {
        {key_column, r->key_size},
        {keys + key_column, r->key_size},
        {2 * keys + column, r->value_size},
        {(int)(p.gates.values - p.qkv.values) + column, r->value_size},
        {(int)(p.betas.values - p.qkv.values) + head, 1},
        {(int)(p.alphas.values - p.qkv.values) + head, 1},
    };
    recurrent_scan(block, true, inputs);
    for (int i = 0, row = block->first_row; i < block->rows; i++, row++) {
        float *output = recurrent_value(block, i);
        rms_norm(floats, output, output, d->output_norm, r->value_size, r->layer.epsilon);
        floats->times_silu(row_at(block->cpu->scratch.mixed, row) + column, output, row_at(p.gates, row) + column,
                           r->value_size);
    }
}

static void run(struct cpu *cpu, const struct cpu_layer *layer)
{
    const struct delta_net *d = (const struct delta_net *)layer;
    struct projected p = projected_parts(cpu, d);
    const struct projection projections[] = {
        {.matrix = &d->qkv, .out = p.qkv},
        {.matrix = &d->gate, .out = p.gates},
        {.matrix = &d->beta, .out = p.betas},
        {.matrix = &d->alpha, .out = p.alphas},
    };
    project_normed(cpu, layer, 0, cpu->row_count, projections, COUNT_OF(projections));
    recurrent_run(cpu, &d->recurrent);
    project_to_residual(cpu, &d->output, cpu->scratch.mixed);
}

struct cpu_layer *delta_net_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err)
{
    const struct delta_net_spec *source = &spec->delta_net;
    struct delta_net *d = arena_take(&cpu->weights, sizeof *d, err);
    if (!d)
        return NULL;
    d->recurrent = (struct recurrent){
        .layer.run = run,
        .heads = source->value_heads,
        .key_size = source->key_size,
        .value_size = source->value_size,
        .channels = source->qkv.rows,
        .taps = source->conv_taps,
        .width =
            whole_panels(source->qkv.rows) + whole_panels(source->gate.rows) + 2 * whole_panels(source->value_heads),
        .run_block = run_block,
    };
    d->key_heads = source->key_heads;
    d->heads_tiled = source->heads_tiled;
    if (!load_matrix(cpu, &d->qkv, &source->qkv, err) || !load_matrix(cpu, &d->gate, &source->gate, err) ||
        !load_matrix(cpu, &d->beta, &source->beta, err) || !load_matrix(cpu, &d->alpha, &source->alpha, err) ||
        !load_matrix(cpu, &d->output, &source->output, err) ||
        !load_vector(cpu, &d->decay_rate, source->decay_rate, source->value_heads, err) ||
        !load_vector(cpu, &d->alpha_bias, source->alpha_bias, source->value_heads, err) ||
        !load_vector(cpu, &d->output_norm, source->output_norm, source->value_size, err) ||
        !recurrent_load(cpu, &d->recurrent, source->conv, NULL, err))
        return NULL;
    return &d->recurrent.layer;
}
