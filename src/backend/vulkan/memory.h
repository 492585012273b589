/* A device's memory: allocations, the weights, and the block that the runtime lays out.
 *
 * The runtime wants one range of addresses, and a driver may make no allocation over 1 GiB. So the block has made-up
 * addresses, and is backed by pieces that are cut between slots. The host translates, and kernels get true addresses.
 */
#pragma once

#include "backend/vulkan/driver.h"

struct allocation {
    VkBuffer buffer;
    VkDeviceMemory memory;
    uint64_t address;
    uint8_t *mapped; /* if it is in the host's memory */
    size_t bytes;
};

/* Some bytes of an allocation. */
struct place {
    VkBuffer buffer;
    size_t offset;
    uint64_t address;
};

/* Scratch, or the slots of one kind. */
struct region {
    size_t start, piece_bytes;
    struct allocation *pieces;
    int piece_count;
};

struct memory {
    struct driver *driver;
    size_t allocation_bytes;    /* the largest */
    size_t limit, spared, used; /* what it may take in all, and what it leaves free for others */
    struct allocation *slabs;   /* of weights. Small ones go into the first */
    size_t slab_count, slab_used;
    struct region regions[1 + SLOT_REGIONS];
    size_t block_bytes;
};

size_t memory_free_bytes(const struct memory *memory);
void memory_close(struct memory *memory);

/* `purpose` completes "not enough GPU memory for ...". */
bool memory_allocate(struct memory *memory, struct allocation *allocation, size_t bytes, bool on_host,
                     const char *purpose, struct error *err);
void memory_release(struct memory *memory, struct allocation *allocation);

/* Room that lasts until the device closes. */
bool memory_for_weights(struct memory *memory, size_t bytes, bool on_host, struct place *place, struct error *err);

/* Returns the made-up address of a new block, whose scratch comes before these regions; or NULL. */
uint8_t *memory_new_block(struct memory *memory, size_t bytes, const struct slot_region *slots, struct error *err);
void memory_release_block(struct memory *memory);

bool memory_is_in_block(const struct memory *memory, const void *pointer);
/* What follows a pointer is contiguous to the end of its slot, or of the scratch. */
struct place memory_locate(const struct memory *memory, const void *pointer);
uint8_t *memory_region_start(const struct memory *memory, enum slot_region_kind kind);

static inline struct place place_in(const struct allocation *allocation, size_t offset)
{
    return (struct place){allocation->buffer, offset, allocation->address + offset};
}

static inline struct place place_after(struct place place, size_t bytes)
{
    return (struct place){place.buffer, place.offset + bytes, place.address + bytes};
}
