/* Command buffers, and the copies that go between steps. Those are gathered, and run when their result is needed.
 * After a fault every call does nothing, and driver_check reports it. */
#pragma once

#include "backend/vulkan/memory.h"

struct commands {
    struct driver *driver;
    VkCommandPool pool;
    VkCommandBuffer copies;
    VkFence copied;
    bool has_copies;
    struct allocation staging;
    size_t staged;
};

bool commands_open(struct commands *commands, struct memory *memory, struct error *err);
void commands_close(struct commands *commands, struct memory *memory);

/* The second starts a buffer afresh, behind a barrier. Both may be NULL or do nothing after a fault. */
VkCommandBuffer commands_new(struct commands *commands);
bool commands_begin(struct commands *commands, VkCommandBuffer buffer);
/* All that comes after it sees all that came before, and so does the host. */
void commands_barrier(const struct commands *commands, VkCommandBuffer buffer);
void commands_submit(struct commands *commands, const VkCommandBuffer *buffers, int count, VkFence fence);
/* Leaves the fence ready for its next use. */
void commands_wait(struct commands *commands, VkFence fence);

/* The buffer for the next copy, which will run after all earlier ones; or NULL. */
VkCommandBuffer commands_next_copy(struct commands *commands);
void commands_flush(struct commands *commands);

/* Returns room for bytes that will go to `to`, to be filled before the next call. It must fit the staging buffer. */
uint8_t *commands_stage(struct commands *commands, struct place to, size_t bytes);
void commands_upload(struct commands *commands, struct place to, const void *from, size_t bytes);
void commands_download(struct commands *commands, void *to, struct place from, size_t bytes);
void commands_copy(struct commands *commands, struct place to, struct place from, size_t bytes);
void commands_zero(struct commands *commands, struct place to, size_t bytes);
