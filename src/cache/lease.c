#include <assert.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "cache/parts.h"

enum { MAX_PLANNED = 32, MAX_DAMAGED_READS = 3 };

struct lease {
    struct cache *cache;
    struct store *store;
    struct lease_view view;
    int32_t *pages;    /* those past `last` are in no node yet */
    struct node *last; /* pinned: the node that holds the last token, or while loading the last that matched whole */
    struct planned_checkpoint {
        int position, slot;
        unsigned flags;
    } planned[MAX_PLANNED];
    int planned_count;
    int unreplayed;
    bool ready;
    /* Until then. */
    const int32_t *tokens;
    int token_count;
    enum { DISK_UNASKED, DISK_READING, DISK_DONE } disk;
    int damaged_reads;
};

struct lease *lease_begin(struct cache *cache, const int32_t *tokens, int count, int max_tokens)
{
    struct lease *lease = xcalloc(1, sizeof *lease);
    struct store *store = &cache->store;
    *lease = (struct lease){.cache = cache, .store = store, .tokens = tokens, .token_count = count};
    lease->last = &store->root;
    lease->view.pages = lease->pages = xcalloc(DIVIDE_UP(max_tokens, PAGE_TOKENS), sizeof *lease->pages);
    lease->view.state_in = NO_STATE;
    lease->view.state_out = store_has_states(store) ? store_take(store, SLOT_STATE) : NO_STATE;
    lease->disk = cache->reads_disk && count >= DISK_MIN_TOKENS ? DISK_UNASKED : DISK_DONE;
    store->now++;
    return lease;
}

const struct lease_view *lease_view(const struct lease *lease)
{
    return &lease->view;
}

/* A running sequence matters more than a write to disk. */
static int take_page(struct lease *lease)
{
    int slot;
    while ((slot = store_take(lease->store, SLOT_PAGE)) == NO_SLOT && persist_abandon(&lease->cache->persist))
        continue;
    return slot;
}

static int take_checkpoint(struct lease *lease, unsigned flags)
{
    int slot;
    while ((slot = store_take_checkpoint(lease->store)) == NO_SLOT && flags & CHECKPOINT_EXPECTED &&
           persist_abandon(&lease->cache->persist))
        continue;
    return slot;
}

static void move_pin(struct store *store, struct node **pin, struct node *to)
{
    struct node *from = *pin;
    *pin = to;
    if (from != to) {
        store_pin(store, to);
        store_unpin(store, from);
    }
}

/* The caller unpins `source` before the next step, in which the page could merge with another. */
static struct match match_and_pin(struct lease *lease)
{
    struct store *store = lease->store;
    struct match match = tree_match(&store->root, lease->tokens, lease->token_count, store_has_states(store));
    store_pin(store, match.source);
    move_pin(store, &lease->last, match.last_full);
    return match;
}

static enum lease_status promote_path(struct lease *lease, double deadline)
{
    while (lease->last->place.tier == TIER_HOST) {
        struct node *first = lease->last;
        while (first->parent->place.tier == TIER_HOST)
            first = first->parent;
        int slot = take_page(lease);
        if (slot == NO_SLOT)
            return LEASE_NO_ROOM;
        store_promote(lease->store, first, slot);
        if (clock_seconds() >= deadline)
            return LEASE_LOADING;
    }
    return LEASE_READY;
}

/* Puts an entry from the disk into the tree. */
static bool graft(struct lease *lease, const struct transfer *entry)
{
    struct backend *backend = lease->store->backend;
    int start = node_end(lease->last);
    if (entry->position > start) {
        int slot = take_page(lease);
        if (slot == NO_SLOT)
            return false;
        backend->ops->write_slot(backend, SLOT_PAGE, slot, entry->bytes);
        struct node *node = store_open_page(lease->store, lease->last, slot);
        node_append(node, lease->tokens + start, entry->position - start);
        lease->last = store_close_page(lease->store, node);
    }
    int slot = entry->kind == SLOT_STATE ? take_checkpoint(lease, CHECKPOINT_EXPECTED) : NO_SLOT;
    if (slot != NO_SLOT) {
        backend->ops->write_slot(backend, SLOT_STATE, slot, entry->bytes + backend->slot_bytes[SLOT_PAGE]);
        store_attach(lease->store, node_ancestor(lease->last, entry->position), entry->position, CHECKPOINT_EXPECTED,
                     slot);
    }
    return true;
}

/* LEASE_READY when the disk has no more to give. */
static enum lease_status read_disk(struct lease *lease, int in_memory, double deadline)
{
    struct restore *restore = &lease->cache->restore;
    if (lease->disk == DISK_UNASKED) {
        if (!restore_begin(restore, lease->tokens, lease->token_count, in_memory, node_end(lease->last) / PAGE_TOKENS))
            return LEASE_WAITING;
        lease->disk = DISK_READING;
    }
    for (const struct transfer *entry; (entry = restore_next(restore, deadline));) {
        if (!graft(lease, entry))
            return LEASE_NO_ROOM;
        restore_pop(restore);
        if (restore->busy && clock_seconds() >= deadline)
            return LEASE_LOADING;
    }
    if (restore->busy)
        return LEASE_WAITING;
    /* An earlier state may be whole. The tries are few, since a bad file might be impossible to remove. */
    lease->disk = restore->damaged && ++lease->damaged_reads < MAX_DAMAGED_READS ? DISK_UNASKED : DISK_DONE;
    return LEASE_READY;
}

static void resume_state(struct lease *lease, struct checkpoint *checkpoint)
{
    store_copy(lease->store, SLOT_STATE, lease->view.state_out, checkpoint->place);
    lease->view.state_in = lease->view.state_out;
    checkpoint->used = true;
    checkpoint->last_use = lease->store->now;
    if (checkpoint->flags & CHECKPOINT_SHARED && lease->cache->writes_disk) /* so that it does not age there */
        persist_checkpoint(&lease->cache->persist, checkpoint);
}

/* Appends to the last page in place if that ends just there, and otherwise to a copy. */
static bool resume_pages(struct lease *lease, struct node *source, int position)
{
    int used = position % PAGE_TOKENS;
    if (!used || (used == source->count && !source->open && source->place.tier == TIER_DEVICE)) {
        move_pin(lease->store, &lease->last, source);
        source->open = used != 0;
    } else {
        move_pin(lease->store, &lease->last, source->parent);
        int slot = take_page(lease);
        if (slot == NO_SLOT)
            return false;
        store_copy(lease->store, SLOT_PAGE, slot, source->place);
        lease->last = store_open_page(lease->store, lease->last, slot);
        node_append(lease->last, source->tokens, used);
    }
    for (const struct node *node = lease->last; node->parent; node = node->parent)
        lease->pages[node->start / PAGE_TOKENS] = node->place.slot;
    lease->view.page_count = DIVIDE_UP(position, PAGE_TOKENS);
    return true;
}

static enum lease_status resume(struct lease *lease, struct match match)
{
    if (!resume_pages(lease, match.source, match.position))
        return LEASE_NO_ROOM;
    if (match.checkpoint)
        resume_state(lease, match.checkpoint);
    lease->view.position = match.position;
    lease->view.matched = match.length;
    lease->ready = true;
    return LEASE_READY;
}

/* Each round matches afresh, since the disk and other leases change the tree in between. */
enum lease_status lease_load(struct lease *lease, double deadline)
{
    enum lease_status status = LEASE_READY;
    while (status == LEASE_READY && !lease->ready) {
        struct match match = match_and_pin(lease);
        if (lease->disk == DISK_UNASKED && lease->token_count < match.position + RESTORE_MIN_GAIN)
            lease->disk = DISK_DONE;
        status = promote_path(lease, deadline);
        if (status == LEASE_READY)
            status = lease->disk == DISK_DONE ? resume(lease, match) : read_disk(lease, match.position, deadline);
        store_unpin(lease->store, match.source);
    }
    return status;
}

bool lease_reserve(struct lease *lease, int length)
{
    while (lease->view.page_count * PAGE_TOKENS < length) {
        int slot = take_page(lease);
        if (slot == NO_SLOT)
            return false;
        lease->pages[lease->view.page_count++] = slot;
    }
    return true;
}

int lease_plan_checkpoint(struct lease *lease, int position, unsigned flags)
{
    /* Planned ones cannot be evicted, so a step full of guesses must not take all the slots. */
    int most_guesses = MIN(MAX(lease->store->tiers[TIER_DEVICE].limit[SLOT_STATE] / 4, 1), MAX_PLANNED / 2);
    if (lease->planned_count >= (flags & CHECKPOINT_EXPECTED ? MAX_PLANNED : most_guesses))
        return NO_STATE;
    int slot = take_checkpoint(lease, flags);
    if (slot == NO_SLOT)
        return NO_STATE;
    lease->planned[lease->planned_count++] = (struct planned_checkpoint){position, slot, flags};
    return slot;
}

static void persist_if_durable(struct lease *lease, struct checkpoint *checkpoint, unsigned flags)
{
    if (flags & CHECKPOINT_DURABLE && lease->cache->writes_disk)
        persist_checkpoint(&lease->cache->persist, checkpoint);
}

static void attach(struct lease *lease, struct planned_checkpoint written)
{
    struct node *node = node_ancestor(lease->last, written.position);
    persist_if_durable(lease, store_attach(lease->store, node, written.position, written.flags, written.slot),
                       written.flags);
}

void lease_commit(struct lease *lease, const int32_t *tokens, int count, int unreplayed)
{
    struct lease_view *view = &lease->view;
    assert(view->position + count <= view->page_count * PAGE_TOKENS);
    for (int done = 0, taken; done < count; done += taken, view->position += taken) {
        int page = view->position / PAGE_TOKENS;
        if (view->position % PAGE_TOKENS == 0)
            lease->last = store_open_page(lease->store, lease->last, lease->pages[page]);
        taken = MIN(count - done, PAGE_TOKENS - lease->last->count);
        node_append(lease->last, tokens + done, taken);
        if (lease->last->count == PAGE_TOKENS) {
            lease->last = store_close_page(lease->store, lease->last);
            lease->pages[page] = lease->last->place.slot;
        }
    }
    view->state_in = view->state_out;
    lease->unreplayed = unreplayed;
    for (int i = 0; i < lease->planned_count; i++)
        attach(lease, lease->planned[i]);
    lease->planned_count = 0;
}

void lease_keep_state(struct lease *lease, unsigned flags)
{
    struct store *store = lease->store;
    int position = lease->view.position - lease->unreplayed;
    if (lease->view.state_in == NO_STATE)
        return;
    struct checkpoint *existing = node_find_checkpoint(node_ancestor(lease->last, position), position);
    if (existing) {
        existing->flags |= flags;
        existing->last_use = store->now;
        persist_if_durable(lease, existing, flags);
        return;
    }
    int slot = take_checkpoint(lease, flags);
    if (slot == NO_SLOT)
        return;
    store_copy(store, SLOT_STATE, slot, (struct place){TIER_DEVICE, lease->view.state_in});
    attach(lease, (struct planned_checkpoint){position, slot, flags});
}

static void end_ready(struct lease *lease)
{
    struct store *store = lease->store;
    int position = lease->view.position;
    for (int i = 0; i < lease->planned_count; i++)
        store_cancel_checkpoint(store, lease->planned[i].slot);
    for (int i = DIVIDE_UP(position, PAGE_TOKENS); i < lease->view.page_count; i++)
        store_give(store, SLOT_PAGE, lease->pages[i]);
    if (position % PAGE_TOKENS)
        lease->last = store_close_page(store, lease->last);
    if (!store_has_states(store) && lease->cache->writes_disk)
        persist_pages(&lease->cache->persist, node_ancestor(lease->last, position / PAGE_TOKENS * PAGE_TOKENS));
}

void lease_end(struct lease *lease)
{
    if (lease->disk == DISK_READING)
        restore_cancel(&lease->cache->restore);
    if (lease->ready)
        end_ready(lease);
    store_unpin(lease->store, lease->last);
    if (lease->view.state_out != NO_STATE)
        store_give(lease->store, SLOT_STATE, lease->view.state_out);
    free(lease->pages);
    free(lease);
}
