#include "cache/store.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"

enum { PROVEN_WEIGHT = 32 }; /* how much more a checkpoint counts once it is expected or has been used */

static struct slot_pool pool_new(int capacity)
{
    struct slot_pool pool = {xcalloc(capacity, sizeof(int)), capacity, capacity};
    for (int i = 0; i < capacity; i++)
        pool.free[i] = capacity - 1 - i;
    return pool;
}

static int pool_take(struct slot_pool *pool)
{
    return pool->free_count ? pool->free[--pool->free_count] : NO_SLOT;
}

static void release(struct store *store, enum slot_kind kind, struct place place)
{
    struct slot_pool *pool = &store->tiers[place.tier].pools[kind];
    assert(pool->free_count < pool->capacity);
    pool->free[pool->free_count++] = place.slot;
}

void store_copy(struct store *store, enum slot_kind kind, int slot, struct place from)
{
    struct backend *backend = store->backend;
    if (from.tier == TIER_DEVICE)
        backend->ops->copy_slot(backend, kind, slot, from.slot);
    else
        host_slots_load(&store->host[kind], slot, from.slot);
}

void store_read(struct store *store, enum slot_kind kind, struct place from, void *bytes)
{
    struct backend *backend = store->backend;
    if (from.tier == TIER_DEVICE)
        backend->ops->read_slot(backend, kind, from.slot, bytes);
    else
        memcpy(bytes, host_slots_bytes(&store->host[kind], from.slot), backend->slot_bytes[kind]);
}

/* The host tier has a free slot. */
static void move_to_host(struct store *store, enum slot_kind kind, struct place *place)
{
    int slot = pool_take(&store->tiers[TIER_HOST].pools[kind]);
    host_slots_save(&store->host[kind], slot, place->slot);
    release(store, kind, *place);
    *place = (struct place){TIER_HOST, slot};
}

static void unlist_checkpoint(struct store *store, struct checkpoint *checkpoint)
{
    LIST_REMOVE(checkpoint, of_tier);
    store->tiers[checkpoint->place.tier].cached[SLOT_STATE]--;
}

static void discard_checkpoint(struct store *store, struct checkpoint *checkpoint)
{
    assert(!checkpoint->pins);
    unlist_checkpoint(store, checkpoint);
    checkpoint_unlink(checkpoint);
    release(store, SLOT_STATE, checkpoint->place);
    free(checkpoint);
}

static bool is_proven(const struct checkpoint *checkpoint)
{
    return checkpoint->used || checkpoint->flags & CHECKPOINT_EXPECTED;
}

/* The tokens that a hit would save, divided by the time since its last use. Evicting a checkpoint raises the score of
 * the next one, so a long conversation's checkpoints thin out evenly, the oldest first. */
static double retention_score(const struct store *store, const struct checkpoint *checkpoint)
{
    double saved = is_proven(checkpoint) ? PROVEN_WEIGHT * checkpoint_distance(checkpoint, CHECKPOINT_EXPECTED)
                                         : checkpoint_distance(checkpoint, 0);
    return saved / (double)(store->now - checkpoint->last_use + 1);
}

static struct checkpoint *lowest_scored(const struct store *store, enum cache_tier tier)
{
    struct checkpoint *least = NULL, *checkpoint;
    double lowest = 0;
    LIST_FOREACH (checkpoint, &store->tiers[tier].checkpoints, of_tier) {
        double value = retention_score(store, checkpoint);
        if (!checkpoint->pins && (!least || value <= lowest)) {
            least = checkpoint;
            lowest = value;
        }
    }
    return least;
}

static bool make_host_room_for(struct store *store, const struct checkpoint *checkpoint)
{
    if (store->tiers[TIER_HOST].pools[SLOT_STATE].free_count)
        return true;
    struct checkpoint *least = lowest_scored(store, TIER_HOST);
    if (!least || retention_score(store, least) > retention_score(store, checkpoint))
        return false;
    discard_checkpoint(store, least);
    return true;
}

/* Moves it to the host tier, unless it is too unlikely to be used to pay for the copy. */
static void evict_checkpoint(struct store *store, struct checkpoint *checkpoint)
{
    if (!is_proven(checkpoint) || !make_host_room_for(store, checkpoint)) {
        discard_checkpoint(store, checkpoint);
        return;
    }
    unlist_checkpoint(store, checkpoint);
    move_to_host(store, SLOT_STATE, &checkpoint->place);
    LIST_INSERT_HEAD(&store->tiers[TIER_HOST].checkpoints, checkpoint, of_tier);
    store->tiers[TIER_HOST].cached[SLOT_STATE]++;
}

int store_take_checkpoint(struct store *store)
{
    struct tier *device = &store->tiers[TIER_DEVICE];
    if (device->cached[SLOT_STATE] == device->limit[SLOT_STATE]) {
        struct checkpoint *least = lowest_scored(store, TIER_DEVICE);
        if (!least)
            return NO_SLOT;
        evict_checkpoint(store, least);
    }
    device->cached[SLOT_STATE]++;
    return store_take(store, SLOT_STATE);
}

void store_cancel_checkpoint(struct store *store, int slot)
{
    store->tiers[TIER_DEVICE].cached[SLOT_STATE]--;
    store_give(store, SLOT_STATE, slot);
}

struct checkpoint *store_attach(struct store *store, struct node *node, int position, unsigned flags, int slot)
{
    assert(position > node->start && position <= node_end(node));
    struct checkpoint *checkpoint = xcalloc(1, sizeof *checkpoint);
    *checkpoint =
        (struct checkpoint){.position = position, .flags = flags, .place = {TIER_DEVICE, slot}, .last_use = store->now};
    checkpoint_link(checkpoint, node);
    LIST_INSERT_HEAD(&store->tiers[TIER_DEVICE].checkpoints, checkpoint, of_tier);
    return checkpoint;
}

static void list_page(struct store *store, struct node *node)
{
    struct tier *tier = &store->tiers[node->place.tier];
    TAILQ_INSERT_TAIL(&tier->pages, node, by_age);
    tier->cached[SLOT_PAGE]++;
}

static void unlist_page(struct store *store, struct node *node)
{
    struct tier *tier = &store->tiers[node->place.tier];
    TAILQ_REMOVE(&tier->pages, node, by_age);
    tier->cached[SLOT_PAGE]--;
}

/* The node is a leaf, and in no tier's list. */
static void free_node(struct store *store, struct node *node)
{
    for (struct checkpoint *checkpoint = LIST_FIRST(&node->checkpoints), *next; checkpoint; checkpoint = next) {
        next = LIST_NEXT(checkpoint, of_node);
        discard_checkpoint(store, checkpoint);
    }
    release(store, SLOT_PAGE, node->place);
    node_free(node);
}

static bool discard_oldest_page(struct store *store, enum cache_tier tier)
{
    struct node *oldest = TAILQ_FIRST(&store->tiers[tier].pages);
    if (!oldest)
        return false;
    unlist_page(store, oldest);
    free_node(store, oldest);
    return true;
}

static bool evict_device_page(struct store *store)
{
    struct node *oldest = TAILQ_FIRST(&store->tiers[TIER_DEVICE].pages);
    if (!oldest)
        return false;
    if (!store->tiers[TIER_HOST].pools[SLOT_PAGE].free_count && !discard_oldest_page(store, TIER_HOST))
        return discard_oldest_page(store, TIER_DEVICE);
    unlist_page(store, oldest);
    move_to_host(store, SLOT_PAGE, &oldest->place);
    list_page(store, oldest);
    return true;
}

int store_take(struct store *store, enum slot_kind kind)
{
    struct slot_pool *pool = &store->tiers[TIER_DEVICE].pools[kind];
    if (kind == SLOT_PAGE && !pool->free_count)
        evict_device_page(store);
    assert(kind == SLOT_PAGE || pool->free_count);
    return pool_take(pool);
}

void store_give(struct store *store, enum slot_kind kind, int slot)
{
    release(store, kind, (struct place){TIER_DEVICE, slot});
}

static void add_pins(struct store *store, struct node *node, int pins)
{
    if (pins && !node->pins)
        unlist_page(store, node);
    node->pins += pins;
}

void store_pin(struct store *store, struct node *node)
{
    for (; node->parent; node = node->parent)
        add_pins(store, node, 1);
}

static bool has_used_checkpoint(const struct node *node)
{
    const struct checkpoint *checkpoint;
    LIST_FOREACH (checkpoint, &node->checkpoints, of_node)
        if (checkpoint->used)
            return true;
    return false;
}

void store_unpin(struct store *store, struct node *node)
{
    struct tier *device = &store->tiers[TIER_DEVICE];
    /* A conversation larger than the budget is freed at once: caching it would evict all others, and it would still not
     * fit. */
    bool oversized = DIVIDE_UP(node_end(node), PAGE_TOKENS) > device->limit[SLOT_PAGE];
    for (struct node *parent; (parent = node->parent); node = parent) {
        assert(node->pins > 0);
        if (--node->pins)
            continue;
        if (oversized && node_is_leaf(node) && !has_used_checkpoint(node))
            free_node(store, node);
        else
            list_page(store, node);
    }
    while (device->cached[SLOT_PAGE] > device->limit[SLOT_PAGE])
        evict_device_page(store);
}

struct node *store_open_page(struct store *store, struct node *parent, int slot)
{
    assert(parent == &store->root || (parent->pins && parent->place.tier == TIER_DEVICE));
    struct node *node = node_new(parent, (struct place){TIER_DEVICE, slot});
    node->pins = 1;
    return node;
}

/* `into` covers `node`, which is a leaf. */
static void merge(struct store *store, struct node *node, struct node *into)
{
    add_pins(store, into, node->pins);
    if (!node->pins)
        unlist_page(store, node);
    if (into->place.tier == TIER_HOST) {
        struct place on_host = into->place;
        into->place = node->place;
        node->place = on_host;
    }
    for (struct checkpoint *checkpoint; (checkpoint = LIST_FIRST(&node->checkpoints));) {
        checkpoint_unlink(checkpoint);
        checkpoint_link(checkpoint, into);
    }
    free_node(store, node);
}

struct node *store_close_page(struct store *store, struct node *node)
{
    struct node *other = node_covering_sibling(node);
    if (other) {
        merge(store, node, other);
        return other;
    }
    while ((other = node_covered_sibling(node)) && !other->pins)
        merge(store, other, node);
    node_close(node);
    return node;
}

void store_promote(struct store *store, struct node *node, int slot)
{
    assert(node->pins && node->place.tier == TIER_HOST);
    store_copy(store, SLOT_PAGE, slot, node->place);
    release(store, SLOT_PAGE, node->place);
    node->place = (struct place){TIER_DEVICE, slot};
}

bool store_open(struct store *store, struct backend *backend, const struct cache_plan *plan, struct error *err)
{
    *store = (struct store){.backend = backend};
    struct tier *device = &store->tiers[TIER_DEVICE], *host = &store->tiers[TIER_HOST];
    TAILQ_INIT(&device->pages);
    TAILQ_INIT(&host->pages);
    for (int kind = SLOT_PAGE; kind <= SLOT_STATE; kind++) {
        device->pools[kind] = pool_new(plan->device_slots[kind]);
        device->limit[kind] = plan->device_cached[kind];
        host->pools[kind] = pool_new(plan->host_slots[kind]);
        host->limit[kind] = plan->host_slots[kind];
        if (!host_slots_open(&store->host[kind], backend, kind, plan->host_slots[kind], err)) {
            store_close(store);
            return false;
        }
    }
    return true;
}

void store_close(struct store *store)
{
    for (int tier = TIER_HOST; tier >= TIER_DEVICE; tier--)
        while (discard_oldest_page(store, tier))
            continue;
    for (int tier = TIER_DEVICE; tier <= TIER_HOST; tier++) {
        for (int kind = SLOT_PAGE; kind <= SLOT_STATE; kind++) {
            struct slot_pool *pool = &store->tiers[tier].pools[kind];
            assert(pool->free_count == pool->capacity);
            free(pool->free);
        }
    }
    host_slots_close(&store->host[SLOT_PAGE]);
    host_slots_close(&store->host[SLOT_STATE]);
}
