/* The memory behind the prefix tree: the device and host tiers, their budgets, and eviction.
 *
 * A page on the device has its ancestors there too, and a page is never less recently used than its descendants. So a
 * tier's least recently used page has no child in that tier, and can be evicted. */
#pragma once

#include "cache/cache.h"
#include "cache/host_slots.h"
#include "cache/tree.h"

enum { NO_SLOT = -1 };

/* The slot freed last is taken first, so that memory which is never needed is never touched. */
struct slot_pool {
    int *free;
    int free_count, capacity;
};

struct tier {
    struct slot_pool pools[2]; /* like the arrays below, by slot_kind */
    int cached[2], limit[2];   /* pages with no pin, and checkpoints */
    TAILQ_HEAD(, node) pages;  /* those with no pin, the oldest first */
    LIST_HEAD(, checkpoint) checkpoints;
};

struct store {
    struct backend *backend;
    struct node root;
    struct tier tiers[2];      /* device and host */
    struct host_slots host[2]; /* the second's memory, by slot_kind */
    uint64_t now;              /* a logical clock: the number of page tables created */
};

bool store_open(struct store *store, struct backend *backend, const struct cache_plan *plan, struct error *err);
/* Asserts that every slot has come back. */
void store_close(struct store *store);

static inline bool store_has_states(const struct store *store)
{
    return store->backend->slot_bytes[SLOT_STATE] != 0;
}

/* A device slot for a page table. For a page it evicts, and returns NO_SLOT when all are pinned. */
int store_take(struct store *store, enum slot_kind kind);
void store_give(struct store *store, enum slot_kind kind, int slot);

/* Copies a page or state to a device slot. */
void store_copy(struct store *store, enum slot_kind kind, int slot, struct place from);

void store_pin(struct store *store, struct node *node);
/* May free the node, and any other that has no pin. */
void store_unpin(struct store *store, struct node *node);

/* A new open child on a slot from store_take. The caller's pin on the parent moves down to it. */
struct node *store_open_page(struct store *store, struct node *parent, int slot);
/* Ends appending, and merges the node with siblings that hold the same. Its pins move to the node returned. */
struct node *store_close_page(struct store *store, struct node *node);

/* Moves a pinned page from the host to a slot from store_take. */
void store_promote(struct store *store, struct node *node, int slot);

/* A device slot that counts as a checkpoint from now on, or NO_SLOT. Attach it or cancel it. */
int store_take_checkpoint(struct store *store);
void store_cancel_checkpoint(struct store *store, int slot);
struct checkpoint *store_attach(struct store *store, struct node *node, int position, unsigned flags, int slot);

/* Writes a page or state to the host's memory. */
void store_read(struct store *store, enum slot_kind kind, struct place from, void *bytes);
