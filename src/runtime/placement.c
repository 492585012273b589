#include "runtime/placement.h"

#include <stdlib.h>

#include "base/log.h"
#include "runtime/moves.h"

#define GIB(bytes) ((double)(bytes) / (1 << 30))

/* A model moves off the GPU only if it could not run with the least, and then until there is room for the usual. */
enum { LEAST_STATES = 2, USUAL_STATES = 8 };

/* A GPU caches up to this share of a layer's experts, and keeps whole layers before more. Each layer that is not whole
 * costs a step a wait for the host, and a prompt its time on the bus. */
#define CACHED_SHARE 0.35
#define SHARE_STEP (1.0 / 256)

/* What a layer needs, in bytes, and what has been decided for it. */
struct layer_needs {
    struct weight_bytes {
        size_t all, offloadable[OFFLOAD_KINDS];
    } gpu, host; /* as each would hold them */
    size_t token, state;
    int experts_used;
    bool float_experts;
    bool movable;
    bool stays_on_main; /* it or a later layer reads what only one card has */

    int card;
    bool moved, offloaded[OFFLOAD_KINDS];
};

struct planner {
    struct layer_needs *layers;
    int count, hidden;
    size_t shared_table; /* an embedding that the first card needs as well as the main one */
    struct placement_limits limits;
    enum kept_forms gpu_keeps, host_keeps;
    int card; /* that is being planned */
    double cached[MAX_CARDS];
};

static void count_pool(struct layer_needs *layer, const struct state_pool *pool, int kv_bits)
{
    int bits = kv_bits ? MAX(kv_bits, pool->key_group ? 8 : 0) : 16; /* sparse attention may take no fewer */
    size_t token = (size_t)pool->kv_heads * (size_t)pool->head_size * (size_t)bits / (pool->latent_size ? 8 : 4);
    if (pool->kind == POOL_KV)
        layer->token += token;
    else if (pool->kind == POOL_WINDOW_KV)
        layer->state += token * (size_t)(pool->window + 2 * PAGE_TOKENS);
    else
        layer->state += (size_t)pool->state_floats * sizeof(float) / 8 * 9; /* with the convolution's window */
}

static void count_op(struct planner *p, const struct graph *graph, const struct op *op)
{
    struct layer_needs *layer = &p->layers[op->layer];
    enum offload_kind kind = offload_kind_of(graph, op);
    layer->movable |= op->movable;
    if (kind != OFFLOAD_NEVER) {
        layer->gpu.offloadable[kind] += weights_bytes(op->weights, p->gpu_keeps);
        layer->host.offloadable[kind] += weights_bytes(op->weights, p->host_keeps);
    }
    layer->float_experts |= kind == OFFLOAD_EXPERTS && !weights_are_coded(op->weights);
    if (op->pool && op->pool->layer != op->layer)
        p->layers[op->pool->layer].stays_on_main = true;
    if (op->kind == OP_ROUTE)
        layer->experts_used = graph->values[op->out].fan_out;
    if (op->kind == OP_EMBED && !op->embed.by_token)
        p->hidden = graph->values[op->out].width;
    if (op > graph->ops && op->weights && op->weights == graph->ops->weights)
        p->shared_table = weights_bytes(op->weights, p->gpu_keeps);
}

static size_t graph_bytes(const struct graph *graph, enum kept_forms kept)
{
    size_t bytes = 0;
    for (int i = 0; i < graph->weights_count; i++)
        bytes += weights_bytes(graph->weights[i], kept);
    return bytes;
}

/* Looking grids up in memory makes a CPU's decoding several times slower, which is worth it only when memory is short.
 */
static enum kept_forms forms_for_host(const struct graph *graph, struct placement_limits limits)
{
    bool is_short = graph_bytes(graph, KEEPS_FP8) > limits.gpu_bytes[MAIN_DEVICE] + limits.host_bytes / 2;
    return limits.quick_grids || is_short ? KEEPS_ALL : KEEPS_GRIDLESS;
}

static struct planner planner_for(const struct graph *graph, struct placement_limits limits)
{
    struct planner p = {xcalloc((size_t)graph->layer_count, sizeof *p.layers), graph->layer_count, .limits = limits};
    p.gpu_keeps = limits.compact_forms ? KEEPS_ALL : KEEPS_FP8, p.host_keeps = forms_for_host(graph, limits);
    for (int i = 0; i < graph->weights_count; i++) {
        p.layers[graph->weights[i]->layer].gpu.all += weights_bytes(graph->weights[i], p.gpu_keeps);
        p.layers[graph->weights[i]->layer].host.all += weights_bytes(graph->weights[i], p.host_keeps);
    }
    for (int i = 0; i < graph->pool_count; i++)
        count_pool(&p.layers[graph->pools[i]->layer], graph->pools[i], limits.kv_bits);
    for (const struct op *op = graph->ops; op < graph->ops + graph->op_count; op++)
        count_op(&p, graph, op);
    return p;
}

static size_t offloaded_bytes(const struct layer_needs *layer, const struct weight_bytes *held)
{
    size_t bytes = 0;
    for (int kind = 0; kind < OFFLOAD_KINDS; kind++)
        bytes += layer->offloaded[kind] ? held->offloadable[kind] : 0;
    return bytes;
}

static double cached_share(const struct planner *p, const struct layer_needs *layer)
{
    return layer->offloaded[OFFLOAD_EXPERTS] && !layer->float_experts ? p->cached[layer->card] : 0;
}

/* What the layers that are left to the card need there. */
static struct demand gpu_demand(const struct planner *p)
{
    struct demand demand = {.weights = p->card == MAIN_DEVICE && p->layers->card ? p->shared_table : 0};
    size_t streamed = 0, experts_used = 0;
    bool streams_experts = false;
    for (const struct layer_needs *layer = p->layers; layer < p->layers + p->count; layer++) {
        if (layer->moved || layer->card != p->card)
            continue;
        double cached = (double)layer->host.offloadable[OFFLOAD_EXPERTS] * cached_share(p, layer);
        demand.weights += layer->gpu.all - offloaded_bytes(layer, &layer->gpu) + (size_t)cached;
        demand.token += layer->token;
        demand.state += layer->state;
        streamed = MAX(streamed, offloaded_bytes(layer, &layer->host));
        streams_experts |= layer->offloaded[OFFLOAD_EXPERTS];
        experts_used = MAX(experts_used, (size_t)layer->experts_used);
    }
    size_t rows = streams_experts ? STREAMED_STEP_ROWS : GPU_STEP_ROWS;
    size_t per_column = 48 + experts_used * (streams_experts ? 10 : 7);
    if (p->limits.cpu_products) /* rows are not copied for each of their experts, whose buffers can be the mixers' */
        per_column = MAX(48, 16 + experts_used * 7);
    demand.scratch = (512 << 20) + streamed + rows * (size_t)p->hidden * per_column;
    return demand;
}

struct demand placement_demand(const struct graph *graph, int kv_bits)
{
    struct planner p =
        planner_for(graph, (struct placement_limits){.gpu_bytes = {SIZE_MAX}, .kv_bits = kv_bits, .quick_grids = true});
    struct demand demand = gpu_demand(&p);
    for (int i = 0; i < p.count; i++)
        demand.compact += p.layers[i].host.all, demand.routed += p.layers[i].host.offloadable[OFFLOAD_EXPERTS];
    free(p.layers);
    return demand;
}

static bool fits(const struct planner *p, bool usual)
{
    struct demand d = gpu_demand(p);
    size_t room = p->limits.gpu_bytes[p->card], states = d.state * LEAST_STATES;
    size_t keys = d.token * (size_t)MIN(p->limits.context ? p->limits.context : LEAST_CONTEXT, p->limits.max_context);
    if (usual && !p->limits.context)
        keys = MAX(keys, MIN(d.token * (size_t)MIN(USUAL_CONTEXT, p->limits.max_context), room / 5));
    if (usual)
        states = MAX(states, MIN(d.state * USUAL_STATES, room / (p->limits.cpu_products ? 16 : 8)));
    return d.weights + d.scratch + keys + states <= room;
}

/* Gives the other cards the first layers, each as many as make its share of the memory beyond their scratch. */
static void split_over_cards(struct planner *p, int cards)
{
    double scratch = (double)gpu_demand(p).scratch, total = 0, room = 0, rooms[MAX_CARDS];
    double context = MIN(p->limits.context ? p->limits.context : USUAL_CONTEXT, p->limits.max_context);
    for (int card = 0; card < cards; card++)
        room += rooms[card] = MAX((double)p->limits.gpu_bytes[card] - scratch, 1);
    double *sizes = xcalloc((size_t)p->count, sizeof *sizes);
    for (int i = 0; i < p->count; i++)
        total += sizes[i] =
            (double)(p->layers[i].gpu.all + p->layers[i].state * USUAL_STATES) + (double)p->layers[i].token * context;
    total += (double)p->shared_table;
    int last_movable = p->count - 1, layer = 0;
    while (last_movable && !p->layers[last_movable].movable)
        last_movable--;
    double left = 0;
    for (int card = 1; card < cards; card++) {
        left += total * rooms[card] / room;
        for (; layer < last_movable && !p->layers[layer].stays_on_main && left > sizes[layer] / 2; layer++) {
            left -= sizes[layer];
            p->layers[layer].card = !layer || p->layers[layer].movable ? card : MAIN_DEVICE;
        }
    }
    free(sizes);
}

/* Returns whether the card has any of that kind. */
static bool offload_until_it_fits(struct planner *p, enum offload_kind kind, bool usual)
{
    bool any = false;
    for (struct layer_needs *layer = p->layers; layer < p->layers + p->count && !fits(p, usual); layer++)
        if (layer->card == p->card && layer->gpu.offloadable[kind])
            any = layer->offloaded[kind] = true;
    return any;
}

static void move_off_gpu(struct planner *p, bool caches)
{
    double *cached = &p->cached[p->card];
    *cached = caches ? CACHED_SHARE : 0;
    bool has_experts = offload_until_it_fits(p, OFFLOAD_EXPERTS, true);
    *cached = caches && has_experts ? 1 - SHARE_STEP : 0;
    while (*cached > 0 && !fits(p, true))
        *cached -= SHARE_STEP;
    /* Other weights are read for every token, so a mixture gives up context before those. */
    for (enum offload_kind kind = OFFLOAD_NETWORK; p->limits.cpu_products && kind < OFFLOAD_KINDS; kind++)
        offload_until_it_fits(p, kind, !has_experts);
    /* Whole layers change the bits. So where nothing else has, context goes before those too. */
    bool usual = !has_experts && !(p->limits.cpu_products && fits(p, false));
    for (int i = 0; i < p->count && !fits(p, usual); i++)
        p->layers[i].moved |= p->layers[i].movable && p->layers[i].card == p->card;
}

static size_t host_bytes(const struct planner *p, const struct layer_needs *layer)
{
    return !p->limits.gpu_bytes[MAIN_DEVICE] || layer->moved ? layer->host.all : offloaded_bytes(layer, &layer->host);
}

static bool host_holds(const struct planner *p)
{
    size_t bytes = MIN((size_t)1 << 30, p->limits.host_bytes / 4);
    for (int i = 0; i < p->count; i++)
        bytes += host_bytes(p, &p->layers[i]);
    return bytes <= p->limits.host_bytes;
}

static int card_count(struct placement_limits limits)
{
    int count = 0;
    while (count < MAX_CARDS && limits.gpu_bytes[count])
        count++;
    return count;
}

static struct planner spread_over_cards(const struct graph *graph, struct placement_limits limits)
{
    struct planner p = planner_for(graph, limits);
    if (card_count(limits) > 1)
        split_over_cards(&p, card_count(limits));
    return p;
}

bool placement_fits(const struct graph *graph, struct placement_limits limits)
{
    struct planner p = spread_over_cards(graph, limits);
    while (p.card < card_count(limits) && fits(&p, false))
        p.card++;
    free(p.layers);
    return p.card == card_count(limits);
}

/* Whatever changes no bit goes to main memory, as far as that has room. */
static void spill(struct planner *p)
{
    p->cached[MAIN_DEVICE] = MIN(p->cached[MAIN_DEVICE] > 0 ? p->cached[MAIN_DEVICE] : 1, CACHED_SHARE / 2);
    for (struct layer_needs *layer = p->layers; layer < p->layers + p->count; layer++) {
        struct layer_needs before = *layer;
        for (int kind = 0; kind < OFFLOAD_KINDS; kind++)
            layer->offloaded[kind] |=
                layer->gpu.offloadable[kind] && !(kind == OFFLOAD_EXPERTS && layer->float_experts);
        if (!host_holds(p))
            *layer = before;
    }
}

static struct planner decide(const struct graph *graph, struct placement_limits limits, bool caches)
{
    struct planner p = spread_over_cards(graph, limits);
    for (; p.card < card_count(limits) && !limits.unified; p.card++)
        if (!fits(&p, false))
            move_off_gpu(&p, caches);
    if (limits.spills && limits.cpu_products)
        spill(&p);
    if (!caches || host_holds(&p))
        return p;
    free(p.layers); /* cached experts are in main memory as well, and it has no room for that */
    return decide(graph, limits, false);
}

static size_t host_experts(const struct planner *p, const struct layer_needs *layer)
{
    bool on_host = !p->limits.gpu_bytes[MAIN_DEVICE] || layer->moved || layer->offloaded[OFFLOAD_EXPERTS];
    return on_host ? layer->host.offloadable[OFFLOAD_EXPERTS] : 0;
}

/* Contexts, the prefix cache and other programs keep the rest of what is free. Returns whether there are any. */
static bool page_host_experts(struct graph *graph, const struct planner *p)
{
    size_t routed = 0, others = 0;
    for (const struct layer_needs *layer = p->layers; layer < p->layers + p->count; layer++)
        routed += host_experts(p, layer), others += host_bytes(p, layer) - host_experts(p, layer);
    if (!routed)
        return false;
    double kept = MIN((double)(p->limits.host_bytes - MIN(p->limits.host_bytes, others)) * 0.625 / (double)routed, 1);
    for (int i = 0; i < p->count; i++)
        if (host_experts(p, &p->layers[i]))
            page_experts(graph, i, kept);
    log_warning("the model is larger than main memory: of its %.1f GiB of experts, %.1f are kept and the rest are read "
                "from disk when needed, which is slow",
                GIB(routed), GIB(routed) * kept);
    return true;
}

static void mark_layer(struct graph *graph, const struct planner *p, int index, struct placement *placement)
{
    const struct layer_needs *layer = &p->layers[index];
    if (layer->moved || layer->card)
        move_layer(graph, index, layer->moved ? host_device(graph) : layer->card);
    placement->cpu_layers += layer->moved;
    placement->card_layers[layer->card] += layer->movable && !layer->moved;
    for (enum offload_kind kind = 0; kind < OFFLOAD_KINDS && !layer->moved; kind++)
        if (layer->offloaded[kind])
            offload_layer(graph, index, kind), placement->offloaded_layers[kind]++;
    if (!layer->moved)
        cache_experts(graph, index, cached_share(p, layer));
    placement->cached_share = MAX(placement->cached_share, cached_share(p, layer));
}

static void explain(const struct planner *p, const struct placement *placement)
{
    size_t on_host = 0;
    int movable = 0;
    for (const struct layer_needs *layer = p->layers; layer < p->layers + p->count; layer++) {
        on_host += host_bytes(p, layer);
        movable += layer->movable;
    }
    for (int card = 0; card_count(p->limits) > 1 && card < card_count(p->limits); card++)
        log_info("Card %d of %d runs %d of the %d mixer and feed-forward layers", card + 1, card_count(p->limits),
                 placement->card_layers[card], movable);
    if (on_host)
        log_info("The GPU cannot hold the whole model, so %.1f GiB of it stay in main memory", GIB(on_host));
    static const char *const names[] = {"experts", "feed-forward networks", "projections"};
    for (int kind = 0; kind < OFFLOAD_KINDS; kind++)
        if (placement->offloaded_layers[kind])
            log_info("The %s of %d layers %s", names[kind], placement->offloaded_layers[kind],
                     p->limits.reads_main_memory ? "are read by the GPU from there"
                                                 : "run on the CPU, or are streamed to the GPU for long prompts");
    if (placement->cached_share > 0)
        log_info("The GPU keeps the %.0f%% of those experts that are most used", 100 * placement->cached_share);
    if (placement->cpu_layers)
        log_info("The first %d of %d mixer and feed-forward layers run on the CPU", placement->cpu_layers, movable);
}

struct placement placement_plan(struct graph *graph, struct placement_limits limits)
{
    graph->other_cards = MAX(card_count(limits) - 1, 0);
    struct planner p = decide(graph, limits, limits.cpu_products);
    struct placement placement = {0};
    for (int i = 0; i < p.count; i++)
        mark_layer(graph, &p, i, &placement);
    if (limits.gpu_bytes[MAIN_DEVICE]) {
        move_look_ups(graph);
        explain(&p, &placement);
    }
    for (int i = 0; i < graph->weights_count; i++)
        if (!limits.gpu_bytes[MAIN_DEVICE] || graph->weights[i]->device == host_device(graph))
            expand_forms(graph->weights[i], p.host_keeps);
    placement.pages_experts = !host_holds(&p) && page_host_experts(graph, &p);
    free(p.layers);
    return placement;
}
