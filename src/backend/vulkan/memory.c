#include "backend/vulkan/memory.h"

#include <assert.h>
#include <stdlib.h>

#include "base/system.h"

enum {
    /* Drivers may allow only 4,096 allocations, so small weights share them. */
    SLAB_BYTES = 32 << 20,
    LARGEST_IN_SLAB = SLAB_BYTES / 8,
    WEIGHTS_ALIGNMENT = 256,
    PIECE_BYTES = 1 << 30,
};

/* No process has memory here, so a pointer shows which side of a copy is the device's. */
static const uintptr_t block_base = (uintptr_t)1 << 62;

struct heaps {
    VkPhysicalDeviceMemoryProperties properties;
    uint32_t own; /* the largest on the device */
    size_t unused;
};

static struct heaps heaps_of(const struct memory *memory)
{
    const struct adapter *adapter = &memory->driver->adapter;
    VkPhysicalDeviceMemoryBudgetPropertiesEXT budget = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
    VkPhysicalDeviceMemoryProperties2 properties = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2,
                                                    .pNext = adapter->has_budget ? &budget : NULL};
    memory->driver->GetPhysicalDeviceMemoryProperties2(adapter->handle, &properties);
    struct heaps heaps = {.properties = properties.memoryProperties};
    size_t size = 0;
    for (uint32_t i = 0; i < heaps.properties.memoryHeapCount; i++) {
        VkMemoryHeap heap = heaps.properties.memoryHeaps[i];
        if (heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT && heap.size > size)
            heaps.own = i, size = heap.size;
    }
    size_t allowed = adapter->has_budget ? budget.heapBudget[heaps.own] : size;
    heaps.unused = allowed - MIN(allowed, adapter->has_budget ? budget.heapUsage[heaps.own] : memory->used);
    return heaps;
}

size_t memory_free_bytes(const struct memory *memory)
{
    size_t unused = heaps_of(memory).unused;
    if (!is_discrete(&memory->driver->adapter))
        unused = MIN(unused, system_available_memory() / 8 * 7);
    unused += memory->block_bytes;
    return MIN(unused - MIN(unused, memory->spared),
               memory->limit - MIN(memory->limit, memory->used - memory->block_bytes));
}

/* The host packs panels word by word and reads results, so its memory should be cached. Returns -1 if no type fits. */
static int memory_type(const struct memory *memory, uint32_t allowed, bool on_host)
{
    struct heaps heaps = heaps_of(memory);
    VkMemoryPropertyFlags mappable = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    int found = -1;
    for (int i = 0; i < (int)heaps.properties.memoryTypeCount; i++) {
        VkMemoryType type = heaps.properties.memoryTypes[i];
        if (!(allowed >> i & 1) ||
            (on_host ? (type.propertyFlags & mappable) != mappable : type.heapIndex != heaps.own))
            continue;
        if (!on_host || type.propertyFlags & VK_MEMORY_PROPERTY_HOST_CACHED_BIT)
            return i;
        found = found < 0 ? i : found;
    }
    return found;
}

static VkResult create(const struct memory *memory, struct allocation *made, size_t bytes, bool on_host)
{
    const struct driver *vk = memory->driver;
    VkBufferCreateInfo buffer = {VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = bytes,
                                 .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                                          VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                                          VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
    VkResult result = vk->CreateBuffer(vk->device, &buffer, NULL, &made->buffer);
    if (result != VK_SUCCESS)
        return result;
    VkMemoryRequirements needs;
    vk->GetBufferMemoryRequirements(vk->device, made->buffer, &needs);
    int type = memory_type(memory, needs.memoryTypeBits, on_host);
    VkMemoryAllocateFlagsInfo flags = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                       .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size, (uint32_t)type};
    result = type < 0 ? VK_ERROR_OUT_OF_DEVICE_MEMORY : vk->AllocateMemory(vk->device, &info, NULL, &made->memory);
    if (result == VK_SUCCESS)
        result = vk->BindBufferMemory(vk->device, made->buffer, made->memory, 0);
    if (result == VK_SUCCESS && on_host)
        result = vk->MapMemory(vk->device, made->memory, 0, VK_WHOLE_SIZE, 0, (void **)&made->mapped);
    VkBufferDeviceAddressInfo address = {VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, .buffer = made->buffer};
    made->address = result == VK_SUCCESS ? vk->GetBufferDeviceAddress(vk->device, &address) : 0;
    return result;
}

bool memory_allocate(struct memory *memory, struct allocation *allocation, size_t bytes, bool on_host,
                     const char *purpose, struct error *err)
{
    *allocation = (struct allocation){0};
    bytes = ROUND_UP(MAX(bytes, 1), 16);
    if (bytes > memory->allocation_bytes)
        return failure(err, "%s would take one allocation of %zu KiB, and this GPU makes none over %zu KiB", purpose,
                       DIVIDE_UP(bytes, 1 << 10), memory->allocation_bytes >> 10);
    if ((on_host || memory->used + bytes <= memory->limit) &&
        create(memory, allocation, bytes, on_host) == VK_SUCCESS) {
        allocation->bytes = bytes;
        memory->used += on_host ? 0 : bytes;
        return true;
    }
    memory_release(memory, allocation);
    return failure(err,
                   "not enough %s memory for %s: %zu MiB more are needed beside the %zu MiB in use. Pick a smaller "
                   "model or quantisation, raise --gpu-memory, or use --backend cpu",
                   on_host ? "main" : "GPU", purpose, DIVIDE_UP(bytes, 1 << 20), memory->used >> 20);
}

void memory_release(struct memory *memory, struct allocation *allocation)
{
    const struct driver *vk = memory->driver;
    if (allocation->buffer)
        vk->DestroyBuffer(vk->device, allocation->buffer, NULL);
    if (allocation->memory)
        vk->FreeMemory(vk->device, allocation->memory, NULL);
    memory->used -= allocation->mapped ? 0 : allocation->bytes;
    *allocation = (struct allocation){0};
}

bool memory_for_weights(struct memory *memory, size_t bytes, bool on_host, struct place *place, struct error *err)
{
    bytes = ROUND_UP(bytes, WEIGHTS_ALIGNMENT);
    size_t slab_bytes = MIN(SLAB_BYTES, memory->allocation_bytes);
    bool shares = !on_host && bytes <= MIN(LARGEST_IN_SLAB, slab_bytes);
    if (!shares || !memory->slab_used || memory->slab_used + bytes > slab_bytes) {
        memory->slabs = xrealloc(memory->slabs, memory->slab_count + 1, sizeof *memory->slabs);
        struct allocation made;
        if (!memory_allocate(memory, &made, shares ? slab_bytes : bytes, on_host, "the weights", err))
            return false;
        memory->slabs[memory->slab_count++] = made;
        *place = place_in(&made, 0);
        if (!shares)
            return true;
        memory->slabs[memory->slab_count - 1] = memory->slabs[0];
        memory->slabs[0] = made, memory->slab_used = 0;
    }
    *place = place_in(memory->slabs, memory->slab_used);
    memory->slab_used += bytes;
    return true;
}

static bool back_region(struct memory *memory, struct region *region, size_t start, size_t end, size_t slot_bytes,
                        const char *purpose, struct error *err)
{
    *region = (struct region){.start = start};
    if (!slot_bytes || end - start < slot_bytes)
        return true;
    region->piece_bytes = MAX(MIN(PIECE_BYTES, memory->allocation_bytes) / slot_bytes, 1) * slot_bytes;
    region->pieces = xcalloc(DIVIDE_UP(end - start, region->piece_bytes), sizeof *region->pieces);
    for (; start < end; start += region->piece_bytes) {
        struct allocation *piece = &region->pieces[region->piece_count++];
        if (!memory_allocate(memory, piece, MIN(region->piece_bytes, end - start), false, purpose, err))
            return false;
        memory->block_bytes += piece->bytes;
    }
    return true;
}

uint8_t *memory_new_block(struct memory *memory, size_t bytes, const struct slot_region *slots, struct error *err)
{
    bool backed = back_region(memory, memory->regions, 0, slots->start, slots->start, "a step's scratch", err);
    for (int i = 0; backed && i < SLOT_REGIONS; i++)
        backed =
            back_region(memory, &memory->regions[1 + i], slots[i].start,
                        i + 1 < SLOT_REGIONS ? slots[i + 1].start : bytes, slots[i].slot_bytes, "the context", err);
    if (!backed)
        memory_release_block(memory);
    return backed ? (uint8_t *)block_base : NULL;
}

void memory_release_block(struct memory *memory)
{
    for (struct region *region = memory->regions; region < memory->regions + COUNT_OF(memory->regions); region++) {
        for (int i = 0; i < region->piece_count; i++)
            memory_release(memory, &region->pieces[i]);
        free(region->pieces);
        *region = (struct region){0};
    }
    memory->block_bytes = 0;
}

bool memory_is_in_block(const struct memory *memory, const void *pointer)
{
    return memory->block_bytes && (uintptr_t)pointer >> 62 == block_base >> 62;
}

struct place memory_locate(const struct memory *memory, const void *pointer)
{
    size_t offset = (uintptr_t)pointer - block_base;
    const struct region *region = memory->regions + SLOT_REGIONS;
    while (region > memory->regions && offset < region->start)
        region--;
    offset -= region->start;
    assert(region->piece_bytes && offset / region->piece_bytes < (size_t)region->piece_count);
    return place_in(&region->pieces[offset / region->piece_bytes], offset % region->piece_bytes);
}

uint8_t *memory_region_start(const struct memory *memory, enum slot_region_kind kind)
{
    return (uint8_t *)(block_base + memory->regions[1 + kind].start);
}

void memory_close(struct memory *memory)
{
    memory_release_block(memory);
    for (size_t i = 0; i < memory->slab_count; i++)
        memory_release(memory, &memory->slabs[i]);
    free(memory->slabs);
}
