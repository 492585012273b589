/* The main memory of one kind of slot in the host tier, and the copies between it and the device.
 *
 * It is pinned a chunk at a time, as slots are first used, so that a budget costs nothing until it is filled. Copies
 * run in the background, in order with the steps. */
#pragma once

#include "backend/backend.h"

struct host_slots {
    struct backend *backend;
    enum slot_kind kind;
    uint8_t *memory;
    int count, per_chunk;
    int pinned_chunks;
    bool pinning_failed;
    size_t started_bytes; /* of the copies that may still be running */
};

bool host_slots_open(struct host_slots *slots, struct backend *backend, enum slot_kind kind, int count,
                     struct error *err);
/* Also takes a zero-initialised one. */
void host_slots_close(struct host_slots *slots);

/* From a slot of the device, and to one. */
void host_slots_save(struct host_slots *slots, int to, int from);
void host_slots_load(struct host_slots *slots, int to, int from);

/* What a slot holds, once all copies have finished. */
const void *host_slots_bytes(struct host_slots *slots, int slot);
