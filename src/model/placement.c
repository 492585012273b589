#include "model/placement.h"

#include "base/alloc.h"
#include "base/log.h"

#define GIB(bytes) ((double)(bytes) / (1 << 30))

/* A model moves off the GPU only if it could not run with the least, and then until there is room for the usual. */
enum { LEAST_CONTEXT = 8192, USUAL_CONTEXT = 65536, LEAST_STATES = 2, USUAL_STATES = 8 };

static size_t matrix_bytes(const struct matrix_source *source)
{
    return layout_bytes(source->layout, (size_t)source->rows * (size_t)source->columns) / 64 * 65; /* with padding */
}

static size_t routed_bytes(const struct layer_spec *spec)
{
    const struct gated_ffn_spec *stacks = &spec->experts.experts;
    if (spec->kind != LAYER_EXPERTS)
        return 0;
    return matrix_bytes(&stacks->gate) + matrix_bytes(&stacks->up) + matrix_bytes(&stacks->down);
}

static size_t weight_bytes(const struct described_layer *layer)
{
    size_t bytes = 0;
    for (int i = 0; i < layer->matrix_count; i++)
        bytes += matrix_bytes(layer->matrices[i].source);
    return bytes;
}

static size_t state_bytes(const struct layer_spec *spec)
{
    const struct delta_net_spec *d = &spec->delta_net;
    const struct mamba_spec *m = &spec->mamba;
    size_t floats = spec->kind == LAYER_DELTA_NET ? (size_t)d->value_heads * d->key_size * d->value_size
                    : spec->kind == LAYER_MAMBA   ? (size_t)m->heads * m->head_size * m->state_size
                                                  : 0;
    return floats * sizeof(float) / 8 * 9; /* with the convolution's window */
}

/* What the layers that are left to the GPU need there. */
struct demand {
    size_t weights, token, state;
    size_t scratch; /* an estimate: the back end knows its own only after loading */
};

static struct demand gpu_demand(const struct description *description, const struct model_options *options)
{
    struct demand demand = {0};
    size_t streamed = 0, experts_used = 0;
    for (int i = 0; i < description->layer_count; i++) {
        const struct layer_spec *spec = &description->layers[i]->spec;
        if (spec->on_cpu)
            continue;
        size_t elsewhere = spec->kind == LAYER_EXPERTS && spec->experts.in_host_memory ? routed_bytes(spec) : 0;
        demand.weights += weight_bytes(description->layers[i]) - elsewhere;
        demand.state += state_bytes(spec);
        streamed = MAX(streamed, elsewhere);
        if (spec->kind == LAYER_ATTENTION)
            demand.token +=
                (size_t)spec->attention.kv_heads * spec->attention.head_size * (options->backend.kv_bytes ? 2 : 4);
        if (spec->kind == LAYER_EXPERTS)
            experts_used = (size_t)spec->experts.used;
    }
    size_t rows = streamed ? STREAMED_STEP_ROWS : GPU_STEP_ROWS;
    demand.scratch =
        (512 << 20) + streamed + rows * (size_t)description->hidden * (48 + experts_used * (streamed ? 10 : 7));
    return demand;
}

static bool fits(const struct description *description, size_t room, const struct model_options *options, bool usual)
{
    struct demand d = gpu_demand(description, options);
    size_t keys = d.token * (size_t)MIN(options->context ? options->context : LEAST_CONTEXT, description->max_context);
    size_t states = d.state * LEAST_STATES;
    if (usual && !options->context)
        keys = MAX(keys, MIN(d.token * (size_t)MIN(USUAL_CONTEXT, description->max_context), room / 5));
    if (usual)
        states = MAX(states, MIN(d.state * USUAL_STATES, room / 8));
    return d.weights + d.scratch + keys + states <= room;
}

static void move_off_gpu(struct description *description, size_t room, const struct model_options *options)
{
    struct described_layer **layers = description->layers;
    bool has_experts = false;
    for (int i = 0; i < description->layer_count && !fits(description, room, options, true); i++)
        if (layers[i]->spec.kind == LAYER_EXPERTS)
            has_experts = layers[i]->spec.experts.in_host_memory = true;
    /* Whole layers slow prompts far more than experts do, so a mixture gives up context first. */
    for (int i = 1; layers[i]->spec.kind != LAYER_HEAD && !fits(description, room, options, !has_experts); i++)
        layers[i]->spec.on_cpu = layers[i]->spec.kind != LAYER_FEATURE;
}

static size_t host_routed_bytes(const struct layer_spec *spec, bool has_gpu)
{
    return spec->kind == LAYER_EXPERTS && (!has_gpu || spec->on_cpu || spec->experts.in_host_memory)
               ? routed_bytes(spec)
               : 0;
}

/* Contexts, the prefix cache and other programs keep the rest of what is free. */
static void page_experts(struct description *description, bool has_gpu, size_t routed, size_t free_bytes)
{
    double share = MIN((double)free_bytes * 0.625 / (double)routed, 1);
    for (int i = 0; i < description->layer_count; i++) {
        struct layer_spec *spec = &description->layers[i]->spec;
        if (host_routed_bytes(spec, has_gpu))
            spec->experts.paging_bytes = (size_t)((double)routed_bytes(spec) * share) + 1;
    }
    log_warning("the model is larger than main memory: of its %.1f GiB of experts, %.1f are kept and the rest are read "
                "from disk when needed, which is slow",
                GIB(routed), GIB(routed) * share);
}

struct placement placement_plan(struct description *description, struct memories free_bytes,
                                const struct model_options *options)
{
    bool has_gpu = free_bytes.gpu > 0;
    if (has_gpu && !fits(description, free_bytes.gpu, options, false))
        move_off_gpu(description, free_bytes.gpu, options);

    struct placement placement = {0};
    size_t routed = 0, on_host = 0;
    int cpu_blocks = 0;
    for (int i = 0; i < description->layer_count; i++) {
        const struct layer_spec *spec = &description->layers[i]->spec;
        routed += host_routed_bytes(spec, has_gpu);
        on_host += !has_gpu || spec->on_cpu ? weight_bytes(description->layers[i]) : host_routed_bytes(spec, has_gpu);
        placement.cpu_layers += spec->on_cpu;
        cpu_blocks = spec->on_cpu ? description->layers[i]->block + 1 : cpu_blocks;
        placement.host_expert_layers += has_gpu && !spec->on_cpu && host_routed_bytes(spec, has_gpu);
    }
    if (has_gpu && on_host)
        log_info("The GPU cannot hold the whole model, so %.1f GiB of it stay in main memory", GIB(on_host));
    if (placement.host_expert_layers)
        log_info("The experts of %d layers run on the CPU, or are streamed to the GPU for long prompts",
                 placement.host_expert_layers);
    if (placement.cpu_layers)
        log_info("The first %d blocks run on the CPU", cpu_blocks);
    placement.pages_experts = routed && on_host + MIN((size_t)1 << 30, free_bytes.host / 4) > free_bytes.host;
    if (placement.pages_experts)
        page_experts(description, has_gpu, routed, free_bytes.host - MIN(free_bytes.host, on_host - routed));
    return placement;
}
