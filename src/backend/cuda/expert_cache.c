#include "backend/cuda/expert_cache.h"

#include <stdlib.h>

#include "backend/cuda/panel_memory.h"
#include "backend/cuda/program.h"

/* An expert's use is the steps that chose it, each of which fades by this much a step. */
#define FADING 0.9375f
/* An upload reads as much of main memory as computing the expert does. So a first use earns one only while at least
 * this share of choices repeat the last step's, and otherwise an expert must lead the one it replaces by a second use.
 */
#define GOOD_LOCALITY 0.25f
#define LEAD_WITHOUT_LOCALITY 1.25f
enum { MAX_ARRIVALS = 4 };

struct expert_cache {
    struct expert_cache *next;
    const struct gpu_weights *hosted[2];
    struct gpu_weights weights[2];
    int expert_count;
    int32_t *slots;
    float uses[MAX_EXPERTS], locality;
    bool chosen[MAX_EXPERTS]; /* in the last step */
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
    *cache = (struct expert_cache){
        NULL, {weights_of(gpu, up), weights_of(gpu, up + 1)}, .expert_count = up->weights->experts};
    while (*list)
        list = &(*list)->next;
    *list = cache;
    gpu_note(gpu, cudaHostAlloc((void **)&cache->slots, MAX_EXPERTS * sizeof *cache->slots, cudaHostAllocMapped));
    gpu_note(gpu, cudaEventCreateWithFlags(&cache->arrived, cudaEventDisableTiming));
    struct carver carver = {0};
    carve_slots(cache, slots, &carver);
    carver = (struct carver){.base = gpu_allocate_weights(gpu, carver.used, err)};
    if (!carver.base || !gpu_check(gpu, "loading weights", err))
        return NULL;
    carve_slots(cache, slots, &carver);
    for (int expert = 0; expert < cache->expert_count; expert++)
        cache->slots[expert] = expert < slots ? expert : NO_SLOT;
    send_experts(gpu, cache, (struct panel_copy){.count = slots, .stream = gpu->launch.stream});
    return gpu_check(gpu, "loading weights", err) ? cache : NULL;
}

void expert_caches_free(struct expert_cache *list)
{
    for (struct expert_cache *next; list; list = next) {
        next = list->next;
        cudaEventDestroy(list->arrived);
        cudaFreeHost(list->slots);
        free(list);
    }
}

const struct gpu_weights *expert_cache_weights(const struct expert_cache *cache, int product)
{
    return &cache->weights[product];
}

const int32_t *expert_cache_slots(const struct expert_cache *cache)
{
    return cache->slots;
}

void expert_cache_receive_next(const struct expert_cache *cache, struct expert_cache *list)
{
    struct expert_cache *next = cache->next ? cache->next : list;
    if (!next->arrival_count || cudaEventQuery(next->arrived) != cudaSuccess)
        return;
    for (int i = 0; i < next->arrival_count; i++)
        next->slots[next->arrivals[i].expert] = next->arrivals[i].slot;
    next->arrival_count = 0;
}

int expert_cache_note(struct expert_cache *cache, const int32_t *choices, int rows, int used)
{
    bool chosen[MAX_EXPERTS] = {0};
    int hits = 0, repeats = 0;
    for (int pair = 0; pair < rows * used; pair++) {
        int choice = choices[pair / used * CHOICE_STRIDE + pair % used], expert = choice < 0 ? ~choice : choice;
        chosen[expert] = true;
        hits += choice < 0, repeats += cache->chosen[expert];
    }
    memcpy(cache->chosen, chosen, sizeof chosen);
    cache->locality += (1 - FADING) * ((float)repeats / (float)(rows * used) - cache->locality);
    for (int expert = 0; expert < cache->expert_count; expert++) /* the floor keeps slow subnormal numbers away */
        cache->uses[expert] = MAX(cache->uses[expert] * FADING, 0x1p-60f) + (float)chosen[expert];
    return hits;
}

static bool is_arriving(const struct expert_cache *cache, int expert)
{
    for (int i = 0; i < cache->arrival_count; i++)
        if (cache->arrivals[i].expert == expert)
            return true;
    return false;
}

/* The most used of the last step's misses takes the slot of the least used expert that the step left alone. */
static bool replace_one(struct expert_cache *cache)
{
    const float *uses = cache->uses;
    int best = -1, worst = -1;
    for (int expert = 0; expert < cache->expert_count; expert++) {
        bool held = cache->slots[expert] != NO_SLOT;
        if (!held && cache->chosen[expert] && !is_arriving(cache, expert) && (best < 0 || uses[expert] > uses[best]))
            best = expert;
        if (held && !cache->chosen[expert] && (worst < 0 || uses[expert] < uses[worst]))
            worst = expert;
    }
    float lead = cache->locality < GOOD_LOCALITY ? LEAD_WITHOUT_LOCALITY : 0;
    if (best < 0 || worst < 0 || uses[best] < uses[worst] + lead)
        return false;
    cache->arrivals[cache->arrival_count++] = (struct arrival){best, cache->slots[worst]};
    cache->slots[worst] = NO_SLOT;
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
