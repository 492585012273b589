#include "backend/cuda/expert_cache.h"

#include <stdlib.h>

#include "backend/cuda/panel_memory.h"
#include "backend/cuda/program.h"

/* An expert's use is the steps that chose it, each of which fades by this much a step. */
#define FADING 0.9375f
/* An upload reads as much of main memory as computing the expert does, so one use alone does not earn it. */
#define LEAD_TO_ENTER 1.25f
enum { MAX_ARRIVALS = 2, NO_SLOT = -1 };

struct expert_cache {
    struct expert_cache *next;
    const struct gpu_weights *hosted[2];
    struct gpu_weights weights[2];
    int expert_count;
    struct cached_expert {
        int slot;
        float use;
        int rows, next_row; /* in the last step */
    } experts[MAX_EXPERTS];
    struct arrival {
        int expert, slot;
    } arrivals[MAX_ARRIVALS];
    int arrival_count;
    cudaEvent_t arrived;
};

static void send_experts(struct gpu *gpu, const struct expert_cache *cache, struct panel_copy copy)
{
    for (int product = 0; product < 2; product++) {
        for (int i = 0; i < cache->weights[product].panel_parts; i++) {
            copy.to = &cache->weights[product].panels[i].stack, copy.from = &cache->hosted[product]->panels[i].stack;
            send_panels(gpu, copy);
        }
    }
}

static void carve_slots(struct expert_cache *cache, int slots, struct carver *carver)
{
    for (int product = 0; product < 2; product++)
        cache->weights[product] = carve_panels(cache->hosted[product], slots, carver);
}

struct expert_cache *expert_cache_new(struct gpu *gpu, const struct op *up, struct expert_cache **list,
                                      struct error *err)
{
    int slots = up->weights->cached_experts;
    struct expert_cache *cache = xcalloc(1, sizeof *cache);
    *cache = (struct expert_cache){*list, {weights_of(gpu, up), weights_of(gpu, up + 1)},
                                   .expert_count = up->weights->experts};
    *list = cache;
    gpu_note(gpu, cudaEventCreateWithFlags(&cache->arrived, cudaEventDisableTiming));
    struct carver carver = {0};
    carve_slots(cache, slots, &carver);
    carver = (struct carver){.base = gpu_allocate_weights(gpu, carver.used, err)};
    if (!carver.base)
        return NULL;
    carve_slots(cache, slots, &carver);
    for (int expert = 0; expert < cache->expert_count; expert++)
        cache->experts[expert].slot = expert < slots ? expert : NO_SLOT;
    send_experts(gpu, cache, (struct panel_copy){.count = slots, .stream = gpu->launch.stream});
    return gpu_check(gpu, "loading weights", err) ? cache : NULL;
}

void expert_caches_free(struct expert_cache *list)
{
    for (struct expert_cache *next; list; list = next) {
        next = list->next;
        cudaEventDestroy(list->arrived);
        free(list);
    }
}

const struct gpu_weights *expert_cache_weights(const struct expert_cache *cache, int product)
{
    return &cache->weights[product];
}

static void receive_arrivals(struct expert_cache *cache)
{
    if (!cache->arrival_count || cudaEventQuery(cache->arrived) != cudaSuccess)
        return;
    for (int i = 0; i < cache->arrival_count; i++)
        cache->experts[cache->arrivals[i].expert].slot = cache->arrivals[i].slot;
    cache->arrival_count = 0;
}

static int32_t *choice_at(struct cached_rows rows, int pair)
{
    return &rows.choices[pair / rows.used * CHOICE_STRIDE + pair % rows.used].index;
}

int expert_cache_take(struct expert_cache *cache, struct cached_rows rows)
{
    struct cached_expert *end = cache->experts + cache->expert_count;
    receive_arrivals(cache);
    for (struct cached_expert *expert = cache->experts; expert < end; expert++)
        expert->rows = 0;
    for (int pair = 0; pair < rows.rows * rows.used; pair++)
        cache->experts[*choice_at(rows, pair)].rows++;

    int hits = rows.tiles->count = 0;
    for (struct cached_expert *expert = cache->experts; expert < end; expert++) {
        /* The floor keeps slow subnormal numbers away. */
        expert->use = MAX(expert->use * FADING, 0x1p-60f) + (float)(expert->rows > 0);
        if (expert->slot == NO_SLOT)
            continue;
        expert->next_row = hits;
        hits += expert->rows;
        for (int first = expert->next_row; first < hits; first += FEW_PANEL_ROWS)
            rows.tiles->tiles[rows.tiles->count++] = (struct expert_tile){expert->slot, first, hits};
    }
    for (int pair = 0; pair < rows.rows * rows.used; pair++) {
        struct cached_expert *expert = &cache->experts[*choice_at(rows, pair)];
        if (expert->slot == NO_SLOT)
            continue;
        *choice_at(rows, pair) = NO_EXPERT;
        rows.places[pair] = expert->next_row;
        rows.sources[expert->next_row++] = pair / rows.used;
    }
    return hits;
}

/* The most used of the last step's misses takes the slot of the least used expert that the step left alone. */
static bool replace_one(struct expert_cache *cache)
{
    struct cached_expert *best = NULL, *worst = NULL;
    for (struct cached_expert *expert = cache->experts; expert < cache->experts + cache->expert_count; expert++) {
        if (expert->slot == NO_SLOT && expert->rows && (!best || expert->use > best->use))
            best = expert;
        if (expert->slot != NO_SLOT && !expert->rows && (!worst || expert->use < worst->use))
            worst = expert;
    }
    if (!best || !worst || best->use < worst->use + LEAD_TO_ENTER)
        return false;
    cache->arrivals[cache->arrival_count++] = (struct arrival){(int)(best - cache->experts), worst->slot};
    worst->slot = NO_SLOT;
    best->rows = 0;
    return true;
}

void expert_cache_refresh(struct gpu *gpu, struct expert_cache *cache, cudaStream_t copies)
{
    if (cache->arrival_count) /* the bus is behind */
        return;
    while (cache->arrival_count < MAX_ARRIVALS && replace_one(cache)) {
        struct arrival arrival = cache->arrivals[cache->arrival_count - 1];
        send_experts(gpu, cache, (struct panel_copy){NULL, NULL, arrival.slot, arrival.expert, 1, copies});
    }
    if (cache->arrival_count)
        gpu_note(gpu, cudaEventRecord(cache->arrived, copies));
}
