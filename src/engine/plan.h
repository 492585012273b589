/* Divides the memory that is free after loading between steps, running sequences and the cache. */
#pragma once

#include "cache/cache.h"
#include "engine/engine.h"

struct draft_plan {
    bool lookup, mtp, blocks;
    struct drafter *other;
    int depth;
    int max_rows; /* of a step */
};

struct engine_plan {
    struct draft_plan drafts;
    struct memory_plan memory;
    struct cache_plan cache;
    int parallel, queue;
    int fallback_spacing; /* tokens between the checkpoints that are kept just in case; 0 for none */
};

bool plan_engine(const struct model *model, const struct engine_options *options, struct engine_plan *plan,
                 struct error *err);

/* Whether the cache could hold a prefix this long in memory. */
bool plan_can_keep(const struct engine_plan *plan, int tokens);
