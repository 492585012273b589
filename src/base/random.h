/* A small seeded generator (SplitMix64), for made-up prompts and tests. */
#pragma once

#include <stdint.h>

struct random {
    uint64_t state; /* any seed will do */
};

static inline uint64_t random_next(struct random *random)
{
    uint64_t x = random->state += 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

static inline int random_below(struct random *random, int limit)
{
    return (int)(random_next(random) % (uint64_t)limit);
}

static inline void random_fill(struct random *random, int32_t *values, int count, int limit)
{
    for (int i = 0; i < count; i++)
        values[i] = random_below(random, limit);
}
