/* How fast a pool's threads can read memory that no cache holds. */
#pragma once

#include <stdint.h>

#include "base/pool.h"

enum { BANDWIDTH_BYTES = 1536 << 20 };

struct bandwidth_probe {
    struct pool *pool;
    uint8_t *memory;       /* of BANDWIDTH_BYTES */
    int prefetch_distance; /* or 0 to read four places at once, and leave prefetching to the hardware */
};

/* Fills the memory, and finds the way of reading that suits this machine best. */
struct bandwidth_probe bandwidth_probe_for(struct pool *pool, uint8_t *memory);

/* Bytes a second, over one pass. */
double bandwidth_measure(struct bandwidth_probe *probe);
