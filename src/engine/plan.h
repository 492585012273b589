/* Divides the memory that is free after loading between scratch, the KV cache of running sequences, and the prefix
 * cache. */
#pragma once

#include "cache/cache.h"
#include "engine/engine.h"

struct draft_plan {
    bool lookup, mtp, blocks;
    struct drafter *other;
    int depth;
    int max_rows; /* draft rows in one step, leaves included */
    int log_rows; /* for those that are not leaves */
};

struct engine_plan {
    struct draft_plan drafts;
    const struct vision *vision; /* or NULL */
    size_t embedding_bytes;      /* the share of the cache's budget that keeps images' embeddings */
    struct memory_plan memory;
    struct cache_plan cache;
    int parallel, queue;
    int checkpoint_interval; /* tokens between periodic checkpoints; 0 for a model without recurrent layers */
};

bool plan_engine(const struct model *model, const struct engine_options *options, struct engine_plan *plan,
                 struct error *err);

/* Whether the cache could hold a prefix this long in memory. */
bool plan_can_cache(const struct engine_plan *plan, int tokens);
