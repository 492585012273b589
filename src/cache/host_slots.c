#include "cache/host_slots.h"

#include "base/alloc.h"
#include "base/system.h"

enum {
    CHUNK_BYTES = 16 << 20,
    /* About a millisecond's worth. More would hide their time from the deadlines that keep replies flowing. */
    MOST_STARTED_BYTES = 32 << 20,
};

static size_t slot_bytes(const struct host_slots *slots)
{
    return slots->backend->slot_bytes[slots->kind];
}

/* Only whole pages can be pinned. */
static size_t chunk_bytes(const struct host_slots *slots, int count)
{
    return system_whole_pages((size_t)count * slot_bytes(slots));
}

static size_t offset_of(const struct host_slots *slots, int slot)
{
    return (size_t)(slot / slots->per_chunk) * chunk_bytes(slots, slots->per_chunk) +
           (size_t)(slot % slots->per_chunk) * slot_bytes(slots);
}

bool host_slots_open(struct host_slots *slots, struct backend *backend, enum slot_kind kind, int count,
                     struct error *err)
{
    *slots = (struct host_slots){backend, kind, .count = count};
    if (!count)
        return true;
    slots->per_chunk = (int)MAX(CHUNK_BYTES / slot_bytes(slots), 1);
    slots->memory = system_allocate(offset_of(slots, count), "the cache", err);
    return slots->memory;
}

static void finish_copies(struct host_slots *slots)
{
    if (slots->started_bytes)
        slots->backend->ops->finish_copies(slots->backend);
    slots->started_bytes = 0;
}

void host_slots_close(struct host_slots *slots)
{
    if (!slots->memory)
        return;
    finish_copies(slots);
    for (int chunk = 0; chunk < slots->pinned_chunks; chunk++)
        slots->backend->ops->unpin(slots->backend, slots->memory + offset_of(slots, chunk * slots->per_chunk));
    system_free(slots->memory, offset_of(slots, slots->count));
}

/* Where the system will pin no more, copies are only slower. */
static void pin_up_to(struct host_slots *slots, int slot)
{
    for (int first; !slots->pinning_failed && (first = slots->pinned_chunks * slots->per_chunk) <= slot;) {
        size_t bytes = chunk_bytes(slots, MIN(slots->per_chunk, slots->count - first));
        slots->pinning_failed =
            !slots->backend->ops->pin(slots->backend, slots->memory + offset_of(slots, first), bytes);
        slots->pinned_chunks += !slots->pinning_failed;
    }
}

static void count_copy(struct host_slots *slots)
{
    slots->started_bytes += slot_bytes(slots);
    if (slots->started_bytes >= MOST_STARTED_BYTES)
        finish_copies(slots);
}

void host_slots_save(struct host_slots *slots, int to, int from)
{
    pin_up_to(slots, to);
    slots->backend->ops->start_read(slots->backend, slots->kind, from, slots->memory + offset_of(slots, to));
    count_copy(slots);
}

void host_slots_load(struct host_slots *slots, int to, int from)
{
    slots->backend->ops->start_write(slots->backend, slots->kind, to, slots->memory + offset_of(slots, from));
    count_copy(slots);
}

const void *host_slots_bytes(struct host_slots *slots, int slot)
{
    finish_copies(slots);
    return slots->memory + offset_of(slots, slot);
}
