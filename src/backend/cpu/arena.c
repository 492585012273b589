#include "backend/cpu/arena.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/system.h"

enum { ALIGNMENT = 128, MEBIBYTE = 1 << 20, SMALLEST_REGION = 8 * MEBIBYTE, LARGEST_REGION = 128 * MEBIBYTE };

struct region {
    struct region *next;
    char *bytes;
    size_t size, used;
};

static bool add_region(struct arena *arena, size_t needed, struct error *err)
{
    size_t available = system_available_memory();
    if (needed > available)
        return failure(err,
                       "not enough memory for the weights: %zu MiB are loaded, and only %zu MiB more are available",
                       arena->taken_bytes / MEBIBYTE, available / MEBIBYTE);
    size_t usual = MIN(MAX(arena->taken_bytes, SMALLEST_REGION), LARGEST_REGION);
    size_t size = MAX(needed, MIN(usual, available));
    char *bytes = system_allocate(size, "the weights", err);
    if (!bytes)
        return false;
    arena->regions = xmemdup(&(struct region){arena->regions, bytes, size, 0}, 1, sizeof(struct region));
    return true;
}

void *arena_take(struct arena *arena, size_t size, struct error *err)
{
    size = ROUND_UP(size, ALIGNMENT);
    if ((!arena->regions || size > arena->regions->size - arena->regions->used) && !add_region(arena, size, err))
        return NULL;
    struct region *region = arena->regions;
    region->used += size;
    arena->taken_bytes += size;
    return region->bytes + region->used - size;
}

void arena_end_region(struct arena *arena)
{
    if (arena->regions)
        arena->regions->used = arena->regions->size;
}

void arena_free(struct arena *arena)
{
    for (struct region *region = arena->regions, *next; region; region = next) {
        next = region->next;
        system_free(region->bytes, region->size);
        free(region);
    }
    *arena = (struct arena){0};
}
