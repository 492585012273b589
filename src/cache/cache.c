#include "cache/cache.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/log.h"
#include "cache/parts.h"

static bool open_disk_tier(struct cache *cache, const struct cache_plan *plan, struct hash weights,
                           void (*wake)(void *context), void *context, struct error *err)
{
    struct disk *disk = &cache->disk;
    if (!disk_open(disk, cache->store.backend, plan, weights, err))
        return false;
    struct lane *reader = lane_start(disk, wake, context, err);
    struct lane *writer = reader ? lane_start(disk, wake, context, err) : NULL;
    if (!writer) {
        if (reader)
            lane_stop(reader);
        disk_close(disk);
        return false;
    }
    cache->restore = (struct restore){.disk = disk, .lane = reader};
    cache->persist = (struct persist){.store = &cache->store, .disk = disk, .lane = writer};
    cache->reads_disk = cache->writes_disk = true;
    lane_prepare(writer, (struct transfer){.op = TRANSFER_RECOUNT});
    lane_submit(writer);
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
        lane_stop(cache->persist.lane);
        lane_stop(cache->restore.lane);
        prefix_free(&cache->persist.prefix);
        prefix_free(&cache->restore.prefix);
        disk_close(&cache->disk);
    }
    store_close(&cache->store);
    free(cache);
}

size_t cache_transfer_bytes(const struct backend *backend)
{
    return 2 * lane_bytes(backend->slot_bytes);
}

struct cache_usage cache_usage(const struct cache *cache)
{
    const struct store *store = &cache->store;
    const struct tier *device = &store->tiers[TIER_DEVICE];
    const struct slot_pool *pages = &device->pools[SLOT_PAGE];
    struct cache_usage usage = {
        .pages = pages->capacity,
        .pages_in_use = pages->capacity - pages->free_count - device->kept[SLOT_PAGE],
        .checkpoints = device->kept[SLOT_STATE] + store->tiers[TIER_HOST].kept[SLOT_STATE],
    };
    for (int tier = TIER_DEVICE; tier <= TIER_HOST; tier++) {
        for (int kind = SLOT_PAGE; kind <= SLOT_STATE; kind++) {
            usage.bytes[tier] += store->tiers[tier].kept[kind] * store->backend->slot_bytes[kind];
            usage.budget[tier] += store->tiers[tier].limit[kind] * store->backend->slot_bytes[kind];
        }
    }
    if (cache->reads_disk) {
        usage.bytes[TIER_DISK] = cache->disk.folder.bytes;
        usage.budget[TIER_DISK] = cache->disk.folder.budget;
        usage.disk_bytes_read = cache->disk.bytes_read;
        usage.disk_bytes_written = cache->disk.bytes_written;
        usage.writing = cache->persist.count || !lane_is_empty(cache->persist.lane);
    }
    return usage;
}

struct cache_forecast cache_forecast(struct cache *cache, const int32_t *tokens, int count)
{
    struct match match = tree_match(&cache->store.root, tokens, count, store_has_states(&cache->store));
    const struct node *shared = node_ancestor(match.source, match.position / PAGE_TOKENS * PAGE_TOKENS);
    while (shared->parent && (!shared->pins || shared->place.tier != TIER_DEVICE))
        shared = shared->parent;
    return (struct cache_forecast){match.position, node_end(shared) / PAGE_TOKENS};
}

bool cache_write_behind(struct cache *cache, double deadline)
{
    return cache->reads_disk && persist_advance(&cache->persist, deadline);
}

void cache_stop_writing(struct cache *cache)
{
    cache->writes_disk = false;
    while (persist_abandon(&cache->persist))
        continue;
}
