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

struct cached_rows {
    struct expert_choice *choices; /* [rows][CHOICE_STRIDE]; those that are cached become NO_EXPERT */
    int rows, used;
    struct expert_tiles *tiles; /* by slot */
    int32_t *sources;           /* the step's row for each sorted row */
    int32_t *places;            /* [rows][used]: the sorted row of each cached choice */
};

/* Notes a step's choices, and sorts those that it holds. Returns how many. */
int expert_cache_take(struct expert_cache *cache, struct cached_rows rows);

/* Starts to replace experts that have fallen out of use. The last step's kernels may still be running. */
void expert_cache_refresh(struct gpu *gpu, struct expert_cache *cache, cudaStream_t copies);
