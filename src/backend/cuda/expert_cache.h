/* The GPU's copies of a layer's most used experts. All of them are also in main memory, and give the same bits there,
 * so what the cache holds changes only the time. */
#pragma once

#include "backend/cuda/gpu.h"

struct expert_cache;

/* For two routed products, `up` and the one after it. It joins the list, which owns it. */
struct expert_cache *expert_cache_new(struct gpu *gpu, const struct op *up, struct expert_cache **list,
                                      struct error *err);
void expert_caches_free(struct expert_cache *list);

/* Of the first or the second product. Its stacks are indexed by slot. */
const struct gpu_weights *expert_cache_weights(const struct expert_cache *cache, int product);

/* Each expert's slot, or NO_SLOT, in mapped host memory. */
const int32_t *expert_cache_slots(const struct expert_cache *cache);

/* Notes a step's choices, as struct handoff_args gives them. Returns how many it held. */
int expert_cache_note(struct expert_cache *cache, const int32_t *choices, int rows, int used);

/* Enters the experts that have arrived in the cache of the next layer, or after the last in that of the first. */
void expert_cache_receive_next(const struct expert_cache *cache, struct expert_cache *list);

/* Starts to replace experts that have fallen out of use. The kernels of the step that it last noted may still be
 * running, but none of its layer in a later step may have been launched. */
void expert_cache_refresh(struct gpu *gpu, struct expert_cache *cache, cudaStream_t copies);
