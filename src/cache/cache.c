#include "cache/cache.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/log.h"
#include "cache/internal.h"

static bool open_disk_tier(struct cache *cache, const struct cache_plan *plan, struct hash weights,
                           void (*wake)(void *context), void *context, struct error *err)
{
    struct disk *disk = &cache->disk;
    if (!disk_open(disk, cache->store.backend, plan, weights, err))
        return false;
    struct io_queue *reader = io_queue_start(disk, cache->store.backend, wake, context, err);
    struct io_queue *writer = reader ? io_queue_start(disk, cache->store.backend, wake, context, err) : NULL;
    if (!writer) {
        if (reader)
            io_queue_stop(reader);
        disk_close(disk);
        return false;
    }
    cache->restore = (struct restore){.disk = disk, .queue = reader};
    cache->persist =
        (struct persist){.store = &cache->store, .disk = disk, .queue = writer, .last_progress = clock_seconds()};
    cache->reads_disk = cache->writes_disk = true;
    io_queue_prepare(writer, (struct io_request){.op = IO_RECOUNT});
    io_queue_submit(writer);
    return true;
}

struct cache *cache_new(struct backend *backend, const struct cache_plan *plan, struct hash weights,
                        void (*wake)(void *context), void *context, struct error *err)
{
    struct cache *cache = xcalloc(1, sizeof *cache);
    if (!store_open(&cache->store, backend, plan, err)) {
        free(cache);
        return NULL;
    }
    struct error why_not;
    if (plan->disk_bytes && !open_disk_tier(cache, plan, weights, wake, context, &why_not))
        log_warning("the disk cache is off: %s", why_not.message);
    return cache;
}

void cache_free(struct cache *cache)
{
    if (cache->reads_disk) {
        persist_flush(&cache->persist);
        io_queue_stop(cache->persist.queue);
        io_queue_stop(cache->restore.queue);
        prefix_free(&cache->persist.prefix);
        prefix_free(&cache->restore.prefix);
        disk_close(&cache->disk);
    }
    store_close(&cache->store);
    free(cache);
}

size_t cache_io_bytes(const struct backend *backend)
{
    return 2 * io_queue_bytes(backend->slot_bytes);
}

struct cache_usage cache_usage(const struct cache *cache)
{
    const struct store *store = &cache->store;
    const struct tier *device = &store->tiers[TIER_DEVICE];
    const struct slot_pool *pages = &device->pools[SLOT_PAGE];
    struct cache_usage usage = {
        .pages = pages->capacity,
        .pages_in_use = pages->capacity - pages->free_count - device->cached[SLOT_PAGE],
        .checkpoints = device->cached[SLOT_STATE] + store->tiers[TIER_HOST].cached[SLOT_STATE],
    };
    for (int tier = TIER_DEVICE; tier <= TIER_HOST; tier++) {
        for (int kind = SLOT_PAGE; kind <= SLOT_STATE; kind++) {
            usage.bytes[tier] += store->tiers[tier].cached[kind] * store->backend->slot_bytes[kind];
            usage.budget[tier] += store->tiers[tier].limit[kind] * store->backend->slot_bytes[kind];
        }
    }
    if (cache->reads_disk) {
        usage.bytes[TIER_DISK] = cache->disk.folder.bytes;
        usage.budget[TIER_DISK] = cache->disk.folder.budget;
        usage.disk_bytes_read = cache->disk.bytes_read;
        usage.disk_bytes_written = cache->disk.bytes_written;
        usage.writing = cache->persist.count || !io_queue_is_empty(cache->persist.queue);
    }
    return usage;
}

struct cache_peek cache_peek(struct cache *cache, const int32_t *tokens, int count)
{
    struct match match = tree_match(&cache->store.root, tokens, count, store_has_states(&cache->store));
    const struct node *shared = node_ancestor(match.source, match.position / PAGE_TOKENS * PAGE_TOKENS);
    while (shared->parent && (!shared->pins || shared->place.tier != TIER_DEVICE))
        shared = shared->parent;
    return (struct cache_peek){match.position, node_end(shared) / PAGE_TOKENS};
}

bool cache_write_behind(struct cache *cache, double deadline)
{
    return cache->reads_disk && persist_advance(&cache->persist, deadline);
}

void cache_stop_writing(struct cache *cache)
{
    cache->writes_disk = false;
    persist_abandon_all(&cache->persist);
}
