/* The connection to one Vulkan device. The loader is opened at run time, so the program also starts without one. */
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include "backend/vulkan/vulkan.h"

/* clang-format off */
#define VULKAN_FUNCTIONS(X)                                                                                            \
    X(AllocateCommandBuffers) X(AllocateMemory) X(BeginCommandBuffer) X(BindBufferMemory) X(CmdBindPipeline)           \
    X(CmdCopyBuffer) X(CmdDispatch) X(CmdFillBuffer) X(CmdPipelineBarrier) X(CmdPushConstants) X(CmdResetQueryPool)    \
    X(CmdWriteTimestamp) X(CreateBuffer) X(CreateCommandPool) X(CreateComputePipelines) X(CreateDevice) X(CreateFence) \
    X(CreatePipelineCache) X(CreatePipelineLayout) X(CreateQueryPool) X(CreateShaderModule) X(DestroyBuffer)           \
    X(DestroyCommandPool) X(DestroyDevice) X(DestroyFence) X(DestroyInstance) X(DestroyPipeline)                       \
    X(DestroyPipelineCache) X(DestroyPipelineLayout) X(DestroyQueryPool) X(DestroyShaderModule) X(DeviceWaitIdle)      \
    X(EndCommandBuffer) X(EnumerateDeviceExtensionProperties) X(EnumeratePhysicalDevices) X(FreeCommandBuffers)        \
    X(FreeMemory) X(GetBufferDeviceAddress) X(GetBufferMemoryRequirements) X(GetDeviceQueue) X(GetFenceStatus)         \
    X(GetPhysicalDeviceFeatures2) X(GetPhysicalDeviceMemoryProperties2) X(GetPhysicalDeviceProperties2)                \
    X(GetPhysicalDeviceQueueFamilyProperties) X(GetPipelineCacheData) X(GetQueryPoolResults) X(MapMemory)              \
    X(QueueSubmit) X(ResetFences) X(WaitForFences)
/* clang-format on */

/* How coded weights are multiplied. All give the same bits. */
enum product_path { PATH_PLAIN, PATH_DOT, PATH_MATRIX, PATH_COUNT };

/* What a physical device offers. */
struct adapter {
    VkPhysicalDevice handle;
    VkPhysicalDeviceProperties properties;
    uint8_t driver_id[VK_UUID_SIZE];
    uint32_t queue_family;
    int least_subgroup; /* that any kernel may get */
    struct byte_matrices {
        int m, k, least_n, most_n;
        uint32_t subgroup_size;
    } matrices; /* its cooperative product of bytes that takes the most weights: m outputs, k columns and n rows */
    size_t allocation_bytes;
    bool has_path[PATH_COUNT], has_budget, is_portability_subset;
    const char *lack; /* the first thing that it must have and does not, or NULL */
};

struct driver {
#define DECLARE(name) PFN_vk##name name;
    VULKAN_FUNCTIONS(DECLARE)
#undef DECLARE
    PFN_vkGetInstanceProcAddr GetInstanceProcAddr;
    VkInstance instance;
    VkDebugUtilsMessengerEXT messenger;
    struct adapter adapter;
    VkDevice device;
    VkQueue queue;
    /* The first failure stays, since a lost device does not come back. The validation layers count from any thread. */
    VkResult fault;
    atomic_int violations;
};

/* Zero-initialise it first, and close it even after a failure. `card` is Vulkan's number, or -1 for the best. */
bool driver_choose(struct driver *driver, int card, const struct vulkan_options *options, struct error *err);
/* Lists the chosen GPU, and then the discrete ones that may share a model with it. Returns how many. */
int driver_list_alike(const struct driver *driver, int ordinals[MAX_CARDS]);
bool driver_start(struct driver *driver, enum product_path path, struct error *err);
void driver_close(struct driver *driver);

/* Returns whether all has gone well so far. */
bool driver_note(struct driver *driver, VkResult result);
/* `doing` completes "the GPU failed while ...". */
bool driver_check(struct driver *driver, const char *doing, struct error *err);

static inline bool is_software(const struct adapter *adapter)
{
    return adapter->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
}

static inline bool is_discrete(const struct adapter *adapter)
{
    return adapter->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
}
