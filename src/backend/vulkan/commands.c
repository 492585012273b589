#include "backend/vulkan/commands.h"

#include <assert.h>
#include <string.h>

#include "base/clock.h"

enum { STAGING_BYTES = 32 << 20 };

/* Waking from a driver's wait takes a good share of a short step, so that long the host polls. */
static const double polling_seconds = 0.03;

bool commands_open(struct commands *commands, struct memory *memory, struct error *err)
{
    struct driver *vk = commands->driver = memory->driver;
    VkCommandPoolCreateInfo pool = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                    .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                    .queueFamilyIndex = vk->adapter.queue_family};
    VkFenceCreateInfo fence = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    driver_note(vk, vk->CreateCommandPool(vk->device, &pool, NULL, &commands->pool));
    driver_note(vk, vk->CreateFence(vk->device, &fence, NULL, &commands->copied));
    commands->copies = commands_new(commands);
    return driver_check(vk, "starting", err) &&
           memory_allocate(memory, &commands->staging, MIN(STAGING_BYTES, memory->allocation_bytes), true, "copies",
                           err);
}

void commands_close(struct commands *commands, struct memory *memory)
{
    const struct driver *vk = memory->driver;
    memory_release(memory, &commands->staging);
    vk->DestroyFence(vk->device, commands->copied, NULL);
    vk->DestroyCommandPool(vk->device, commands->pool, NULL);
}

VkCommandBuffer commands_new(struct commands *commands)
{
    struct driver *vk = commands->driver;
    VkCommandBufferAllocateInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, .commandPool = commands->pool,
                                        .commandBufferCount = 1};
    VkCommandBuffer buffer = NULL;
    if (!vk->fault)
        driver_note(vk, vk->AllocateCommandBuffers(vk->device, &info, &buffer));
    return buffer;
}

bool commands_begin(struct commands *commands, VkCommandBuffer buffer)
{
    struct driver *vk = commands->driver;
    VkCommandBufferBeginInfo info = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    if (vk->fault || !driver_note(vk, vk->BeginCommandBuffer(buffer, &info)))
        return false;
    commands_barrier(commands, buffer);
    return true;
}

void commands_barrier(const struct commands *commands, VkCommandBuffer buffer)
{
    VkPipelineStageFlags stages = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
    VkAccessFlags writes = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
    VkMemoryBarrier barrier = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, writes,
                               writes | VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT |
                                   VK_ACCESS_HOST_READ_BIT};
    commands->driver->CmdPipelineBarrier(buffer, stages, stages | VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &barrier, 0, NULL,
                                         0, NULL);
}

void commands_submit(struct commands *commands, const VkCommandBuffer *buffers, int count, VkFence fence)
{
    struct driver *vk = commands->driver;
    VkSubmitInfo info = {VK_STRUCTURE_TYPE_SUBMIT_INFO, .commandBufferCount = (uint32_t)count,
                         .pCommandBuffers = buffers};
    if (!vk->fault)
        driver_note(vk, vk->QueueSubmit(vk->queue, 1, &info, fence));
}

void commands_wait(struct commands *commands, VkFence fence)
{
    struct driver *vk = commands->driver;
    double end = clock_seconds() + (is_software(&vk->adapter) ? 0 : polling_seconds);
    while (!vk->fault && clock_seconds() < end && vk->GetFenceStatus(vk->device, fence) == VK_NOT_READY)
        continue;
    if (!vk->fault && driver_note(vk, vk->WaitForFences(vk->device, 1, &fence, VK_TRUE, UINT64_MAX)))
        driver_note(vk, vk->ResetFences(vk->device, 1, &fence));
}

VkCommandBuffer commands_next_copy(struct commands *commands)
{
    if (commands->has_copies)
        commands_barrier(commands, commands->copies);
    else
        commands->has_copies = commands_begin(commands, commands->copies);
    return commands->has_copies ? commands->copies : NULL;
}

void commands_flush(struct commands *commands)
{
    if (commands->has_copies) {
        commands_barrier(commands, commands->copies);
        driver_note(commands->driver, commands->driver->EndCommandBuffer(commands->copies));
        commands_submit(commands, &commands->copies, 1, commands->copied);
        commands_wait(commands, commands->copied);
    }
    commands->has_copies = false, commands->staged = 0;
}

void commands_copy(struct commands *commands, struct place to, struct place from, size_t bytes)
{
    VkCommandBuffer buffer = commands_next_copy(commands);
    if (buffer)
        commands->driver->CmdCopyBuffer(buffer, from.buffer, to.buffer, 1,
                                        &(VkBufferCopy){from.offset, to.offset, bytes});
}

void commands_zero(struct commands *commands, struct place to, size_t bytes)
{
    VkCommandBuffer buffer = commands_next_copy(commands);
    if (buffer)
        commands->driver->CmdFillBuffer(buffer, to.buffer, to.offset, bytes, 0);
}

static size_t take_staging(struct commands *commands, size_t bytes)
{
    assert(bytes <= commands->staging.bytes);
    if (commands->staged + bytes > commands->staging.bytes)
        commands_flush(commands);
    size_t offset = commands->staged;
    commands->staged += ROUND_UP(bytes, 64);
    return offset;
}

uint8_t *commands_stage(struct commands *commands, struct place to, size_t bytes)
{
    size_t offset = take_staging(commands, bytes);
    commands_copy(commands, to, place_in(&commands->staging, offset), bytes);
    return commands->staging.mapped + offset;
}

void commands_upload(struct commands *commands, struct place to, const void *from, size_t bytes)
{
    for (size_t done = 0, size; done < bytes; done += size) {
        size = MIN(bytes - done, commands->staging.bytes);
        memcpy(commands_stage(commands, place_after(to, done), size), (const uint8_t *)from + done, size);
    }
}

void commands_download(struct commands *commands, void *to, struct place from, size_t bytes)
{
    for (size_t done = 0, size; done < bytes; done += size) {
        size = MIN(bytes - done, commands->staging.bytes);
        size_t offset = take_staging(commands, size);
        commands_copy(commands, place_in(&commands->staging, offset), place_after(from, done), size);
        commands_flush(commands);
        memcpy((uint8_t *)to + done, commands->staging.mapped + offset, size);
    }
}
