#include "cpu_bandwidth.h"

#include <string.h>

#include "backend/cpu/kernels.h"
#include "base/alloc.h"
#include "base/clock.h"

enum { TASK_BYTES = 256 << 10, TASKS = BANDWIDTH_BYTES / TASK_BYTES, STREAMS = 4, TRIES = 3 };

static void fill_task(void *context, int task, int thread)
{
    (void)thread;
    memset(((const struct bandwidth_probe *)context)->memory + (size_t)task * TASK_BYTES, task | 1, TASK_BYTES);
}

static void read_task(void *context, int task, int thread)
{
    (void)thread;
    const struct bandwidth_probe *probe = context;
    const uint8_t *bytes = probe->memory + (size_t)task * TASK_BYTES;
    unsigned total = 0;
    for (int i = 0; i < TASK_BYTES && probe->prefetch_distance; i += CACHE_LINE) {
        __builtin_prefetch(bytes + i + probe->prefetch_distance, 0, 2);
        total += bytes[i];
    }
    for (int i = 0; i < TASK_BYTES / STREAMS && !probe->prefetch_distance; i += CACHE_LINE)
        UNROLLED (stream, STREAMS)
            total += bytes[stream * (TASK_BYTES / STREAMS) + i];
    __asm__ volatile("" : : "r"(total));
}

double bandwidth_measure(struct bandwidth_probe *probe)
{
    /* The threads may be asleep, and are slow for a while after they wake. */
    pool_for(probe->pool, TASKS, read_task, probe);
    double start = clock_seconds();
    pool_for(probe->pool, TASKS, read_task, probe);
    return BANDWIDTH_BYTES / (clock_seconds() - start);
}

struct bandwidth_probe bandwidth_probe_for(struct pool *pool, uint8_t *memory)
{
    static const int distances[] = {0, 512, 2048, 8192};
    struct bandwidth_probe probe = {pool, memory, 0}, best = probe;
    double highest = 0;
    pool_for(pool, TASKS, fill_task, &probe);
    for (int i = 0; i < TRIES; i++) {
        for (size_t j = 0; j < COUNT_OF(distances); j++) {
            probe.prefetch_distance = distances[j];
            double bandwidth = bandwidth_measure(&probe);
            if (bandwidth > highest) {
                highest = bandwidth;
                best = probe;
            }
        }
    }
    return best;
}
