/* The prefix cache: pages of keys and values, and recurrent states, found by the tokens that produced them.
 * It owns the back end's page and state slots, and lends them to running sequences through leases.
 * Engine thread only, and only between steps. */
#pragma once

#include "backend/backend.h"
#include "base/hash.h"
#include "cache/usage.h"

/* Counts are indexed by slot_kind. */
struct cache_plan {
    int device_slots[2]; /* the back end's pools */
    int device_kept[2];  /* the most of them that the cache may keep; all other states are for leases */
    int host_slots[2];
    size_t disk_bytes;       /* 0 is no disk tier; SIZE_MAX is the default */
    const char *disk_folder; /* NULL is the default */
};

/* What is known of a checkpoint's future. With none of these it is a guess, and the first to go. */
enum checkpoint_flags {
    CHECKPOINT_EXPECTED = 1, /* a request is likely to resume here */
    CHECKPOINT_DURABLE = 2,  /* goes to disk too */
    CHECKPOINT_SHARED = 4,   /* lies in a head that many conversations begin with */
};

struct cache;

/* `weights` tells models apart on disk. `wake` is called from another thread when disk work has advanced.
 * A disk folder that cannot be used is a warning, and no error. */
struct cache *cache_new(struct backend *backend, const struct cache_plan *plan, struct hash weights,
                        void (*wake)(void *context), void *context, struct error *err);
/* Finishes writing to disk. Every lease must have ended. */
void cache_free(struct cache *cache);

/* The host memory that a disk tier needs for its transfers. */
size_t cache_transfer_bytes(const struct backend *backend);

struct cache_usage cache_usage(const struct cache *cache);

/* How much of `tokens` a lease would resume at from memory, and how many pages of that others hold already. */
struct cache_forecast {
    int position, pages_in_use;
};
struct cache_forecast cache_forecast(struct cache *cache, const int32_t *tokens, int count);

/* Hands pages and states to the disk's thread until the deadline. Returns true if it could go on at once. */
bool cache_write_behind(struct cache *cache, double deadline);

/* After a device fault, what the device holds is not to be trusted beyond this process. */
void cache_stop_writing(struct cache *cache);

/* A running sequence's hold on the cache. Its rows join the tree as they are committed, for all to use. */
struct lease;

enum lease_status {
    LEASE_READY,
    LEASE_LOADING, /* out of time: call again */
    LEASE_WAITING, /* for the disk: call again after `wake` */
    LEASE_NO_ROOM, /* other leases hold all pages */
};

struct lease_view {
    int position;         /* the tokens committed */
    int matched;          /* the tokens that the tree had when it loaded: beyond `position`, a state was missing */
    const int32_t *pages; /* the page table */
    int page_count;
    int state_in, state_out;
};

/* Will resume at the longest usable prefix of `tokens`, which must stay in place until it is ready.
 * It never grows past `max_tokens`. There may be as many leases as the plan leaves states for. */
struct lease *lease_begin(struct cache *cache, const int32_t *tokens, int count, int max_tokens);
/* Brings that prefix to the device. The functions below it, but for lease_end, need a lease that is ready. */
enum lease_status lease_load(struct lease *lease, double deadline);

/* Valid until the lease ends, and kept up to date. */
const struct lease_view *lease_view(const struct lease *lease);

/* Extends the page table over `length` positions. False when leases hold all pages. */
bool lease_reserve(struct lease *lease, int length);

/* The slot in which the next step should write the state after `position` tokens, or NO_STATE to do without. */
int lease_plan_checkpoint(struct lease *lease, int position, unsigned flags);

/* A step has run these tokens, and written the planned checkpoints. The state stops short of the last `unreplayed`. */
void lease_commit(struct lease *lease, const int32_t *tokens, int count, int unreplayed);

/* Makes a checkpoint of the state as it is now, or adds the flags to the one that exists. */
void lease_keep_state(struct lease *lease, unsigned flags);

/* What was committed stays in the cache. */
void lease_end(struct lease *lease);
