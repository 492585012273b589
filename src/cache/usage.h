/* How full the cache is. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* On the CPU the back end's pools are the device tier, and the host tier is empty. */
enum cache_tier { TIER_DEVICE, TIER_HOST, TIER_DISK, TIER_COUNT };

struct cache_usage {
    size_t bytes[TIER_COUNT], budget[TIER_COUNT]; /* pages that a generation is using do not count */
    int pages, pages_in_use;                      /* the back end's pool, and what generations and writes hold of it */
    int checkpoints;                              /* in memory */
    uint64_t disk_bytes_read, disk_bytes_written; /* since the start */
    bool writing;                                 /* the disk has yet to get all that is meant for it */
};
