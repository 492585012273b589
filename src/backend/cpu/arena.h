/* Memory for weights, cut from large regions so that small matrices share huge pages too. It is freed all at once. */
#pragma once

#include <stddef.h>

#include "base/error.h"

/* Zero-initialised is empty. */
struct arena {
    struct region *regions; /* the newest first */
    size_t taken_bytes;
};

/* Zeroed, and aligned to a pair of cache lines. Fails rather than take more than the machine has available. */
void *arena_take(struct arena *arena, size_t size, struct error *err);

/* What is taken next starts a region. */
void arena_end_region(struct arena *arena);

void arena_free(struct arena *arena);
