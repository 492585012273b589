#include "backend/vulkan/driver.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/vulkan/shaders/interface.h"
#include "base/buffer.h"

#ifdef __APPLE__
#define LOADER "libvulkan.1.dylib"
#else
#define LOADER "libvulkan.so.1"
#endif
#define PORTABILITY_SUBSET "VK_KHR_portability_subset"

enum { MAX_ADAPTERS = 16, MAX_QUEUE_FAMILIES = 16, SHARED_BYTES = 32 << 10 };

#ifdef __SANITIZE_ADDRESS__
/* Keeps drivers loaded. Mesa holds a block for good on AMD's processors, which would look leaked without its owner. */
__attribute__((visibility("default"))) int dlclose(void *library)
{
    (void)library;
    return 0;
}
#endif

static const char *describe(VkResult result)
{
    switch (result) {
    case VK_ERROR_DEVICE_LOST:
        return "the device was lost, as after a reset or a sleep. Start Roton again";
    case VK_ERROR_OUT_OF_HOST_MEMORY:
        return "the driver ran out of main memory";
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
        return "the driver ran out of GPU memory";
    case VK_ERROR_LAYER_NOT_PRESENT:
        return "the validation layers are not installed";
    case VK_ERROR_INCOMPATIBLE_DRIVER:
        return "no driver for Vulkan 1.2 is installed. Those for AMD and Intel are in mesa-vulkan-drivers";
    default:
        return "the driver gave an error";
    }
}

bool driver_note(struct driver *driver, VkResult result)
{
    if (result < 0 && driver->fault == VK_SUCCESS)
        driver->fault = result;
    return driver->fault == VK_SUCCESS;
}

bool driver_check(struct driver *driver, const char *doing, struct error *err)
{
    if (!driver_note(driver, driver->violations ? VK_ERROR_VALIDATION_FAILED_EXT : VK_SUCCESS))
        return failure(err, "the GPU failed while %s: %s (VkResult %d)", doing, describe(driver->fault), driver->fault);
    return true;
}

static VKAPI_ATTR VkBool32 VKAPI_CALL count_violation(VkDebugUtilsMessageSeverityFlagBitsEXT severity,
                                                      VkDebugUtilsMessageTypeFlagsEXT types,
                                                      const VkDebugUtilsMessengerCallbackDataEXT *data, void *driver)
{
    (void)severity, (void)types;
    fprintf(stderr, "%s\n", data->pMessage);
    ((struct driver *)driver)->violations++;
    return VK_FALSE;
}

#define FIND(driver, name) ((PFN_vk##name)(driver)->GetInstanceProcAddr((driver)->instance, "vk" #name))

static bool lists(const VkExtensionProperties *extensions, uint32_t count, const char *name)
{
    for (uint32_t i = 0; i < count; i++)
        if (!strcmp(extensions[i].extensionName, name))
            return true;
    return false;
}

/* The loader stays for good: drivers leave threads and exit handlers behind. */
static bool open_instance(struct driver *driver, bool validates, struct error *err)
{
    void *loader = dlopen(LOADER, RTLD_NOW | RTLD_LOCAL);
    if (!loader)
        return failure(err, "Vulkan's loader cannot be opened: %s. It is in the package libvulkan1", dlerror());
    *(void **)&driver->GetInstanceProcAddr = dlsym(loader, "vkGetInstanceProcAddr");

    VkExtensionProperties offered[128];
    uint32_t offered_count = COUNT_OF(offered), count = 0;
    if (FIND(driver, EnumerateInstanceExtensionProperties)(NULL, &offered_count, offered) < 0)
        offered_count = 0;
    const char *extensions[2];
    bool portable = lists(offered, offered_count, VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME); /* for MoltenVK */
    if (portable)
        extensions[count++] = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;
    if (validates)
        extensions[count++] = VK_EXT_DEBUG_UTILS_EXTENSION_NAME;
    VkInstanceCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
        .flags = portable ? VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR : 0,
        .pApplicationInfo = &(VkApplicationInfo){VK_STRUCTURE_TYPE_APPLICATION_INFO, .pApplicationName = "Roton",
                                                 .apiVersion = VK_API_VERSION_1_3},
        .enabledLayerCount = validates,
        .ppEnabledLayerNames = (const char *[]){"VK_LAYER_KHRONOS_validation"},
        .enabledExtensionCount = count,
        .ppEnabledExtensionNames = extensions,
    };
    VkInstance instance;
    VkResult result = FIND(driver, CreateInstance)(&info, NULL, &instance);
    if (result != VK_SUCCESS)
        return failure(err, "Vulkan cannot start: %s (VkResult %d)", describe(result), result);
    driver->instance = instance;
#define LOAD(name) driver->name = FIND(driver, name);
    VULKAN_FUNCTIONS(LOAD)
    if (!driver->GetBufferDeviceAddress)
        return failure(err, "Vulkan's loader is older than version 1.2");
    VkDebugUtilsMessengerCreateInfoEXT messenger = {
        .sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT,
        .messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        .messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
        .pfnUserCallback = count_violation,
        .pUserData = driver,
    };
    if (validates)
        driver_note(driver, FIND(driver, CreateDebugUtilsMessengerEXT)(instance, &messenger, NULL, &driver->messenger));
    return true;
}

/* One without graphics, if there is any, so that long steps do not hold up the desktop. */
static bool find_queue(const struct driver *driver, struct adapter *adapter)
{
    VkQueueFamilyProperties families[MAX_QUEUE_FAMILIES];
    uint32_t count = COUNT_OF(families);
    driver->GetPhysicalDeviceQueueFamilyProperties(adapter->handle, &count, families);
    bool found = false;
    for (uint32_t i = count; i-- > 0;)
        if (families[i].queueFlags & VK_QUEUE_COMPUTE_BIT &&
            (!found || !(families[i].queueFlags & VK_QUEUE_GRAPHICS_BIT)))
            adapter->queue_family = i, found = true;
    return found;
}

#ifdef ROTON_VULKAN_MATRICES
static bool is_byte_product(const VkCooperativeMatrixPropertiesKHR *shape)
{
    return shape->AType == VK_COMPONENT_TYPE_SINT8_KHR && shape->BType == VK_COMPONENT_TYPE_SINT8_KHR &&
           shape->CType == VK_COMPONENT_TYPE_SINT32_KHR && shape->ResultType == VK_COMPONENT_TYPE_SINT32_KHR &&
           !shape->saturatingAccumulation && shape->scope == VK_SCOPE_SUBGROUP_KHR && 32 % shape->MSize == 0 &&
           16 % shape->NSize == 0 && 32 % shape->KSize == 0;
}

static bool has_float_sums(const VkCooperativeMatrixPropertiesKHR *shapes, uint32_t count,
                           const VkCooperativeMatrixPropertiesKHR *like)
{
    for (uint32_t i = 0; i < count; i++)
        if (shapes[i].CType == VK_COMPONENT_TYPE_FLOAT32_KHR && shapes[i].scope == like->scope &&
            shapes[i].MSize == like->MSize && shapes[i].NSize == like->NSize)
            return true;
    return false;
}

static void inspect_matrices(const struct driver *driver, struct adapter *adapter)
{
    VkPhysicalDeviceVulkan13Properties sizes = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES};
    driver->GetPhysicalDeviceProperties2(
        adapter->handle,
        &(VkPhysicalDeviceProperties2){VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &sizes});
    VkPhysicalDeviceVulkan12Features recent = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
    driver->GetPhysicalDeviceFeatures2(
        adapter->handle, &(VkPhysicalDeviceFeatures2){VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = &recent});
    VkCooperativeMatrixPropertiesKHR shapes[64];
    uint32_t count = COUNT_OF(shapes);
    for (uint32_t i = 0; i < count; i++)
        shapes[i] = (VkCooperativeMatrixPropertiesKHR){.sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR};
    if (!recent.shaderInt8 || !recent.vulkanMemoryModelDeviceScope ||
        !(sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) ||
        FIND(driver, GetPhysicalDeviceCooperativeMatrixPropertiesKHR)(adapter->handle, &count, shapes) < 0)
        return;
    adapter->matrices.subgroup_size = MIN(MAX(32, sizes.minSubgroupSize), sizes.maxSubgroupSize);
    for (const VkCooperativeMatrixPropertiesKHR *shape = shapes; shape < shapes + count; shape++) {
        int m = (int)shape->MSize, n = (int)shape->NSize, k = (int)shape->KSize;
        struct byte_matrices *best = &adapter->matrices;
        if (!is_byte_product(shape) || !has_float_sums(shapes, count, shape))
            continue;
        if (m * k > best->m * best->k)
            best->m = m, best->k = k, best->least_n = best->most_n = n;
        else if (m == best->m && k == best->k)
            best->least_n = MIN(best->least_n, n), best->most_n = MAX(best->most_n, n);
    }
    adapter->has_path[PATH_MATRIX] = adapter->matrices.k && adapter->has_path[PATH_DOT];
}
#endif

static void inspect_extensions(const struct driver *driver, struct adapter *adapter)
{
    uint32_t count = 0;
    driver->EnumerateDeviceExtensionProperties(adapter->handle, NULL, &count, NULL);
    VkExtensionProperties *extensions = xcalloc(count + 1, sizeof *extensions);
    driver->EnumerateDeviceExtensionProperties(adapter->handle, NULL, &count, extensions);
    adapter->has_budget = lists(extensions, count, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
    adapter->is_portability_subset = lists(extensions, count, PORTABILITY_SUBSET);
    adapter->has_path[PATH_PLAIN] = true;
    adapter->has_path[PATH_DOT] = lists(extensions, count, VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME);
#ifdef ROTON_VULKAN_MATRICES
    if (adapter->properties.apiVersion >= VK_API_VERSION_1_3 &&
        lists(extensions, count, VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME))
        inspect_matrices(driver, adapter);
#endif
    free(extensions);
}

static struct adapter inspect(const struct driver *driver, VkPhysicalDevice handle)
{
    VkPhysicalDeviceProperties2 properties = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
    driver->GetPhysicalDeviceProperties2(handle, &properties);
    struct adapter adapter = {handle, properties.properties, .lack = "Vulkan 1.2"};
    if (adapter.properties.apiVersion < VK_API_VERSION_1_2)
        return adapter;
    inspect_extensions(driver, &adapter);

    VkPhysicalDeviceVulkan11Properties more = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES};
    VkPhysicalDeviceSubgroupSizeControlProperties sizes = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES, .minSubgroupSize = TEAM};
    properties.pNext = &more;
    more.pNext = adapter.properties.apiVersion >= VK_API_VERSION_1_3 ? &sizes : NULL;
    driver->GetPhysicalDeviceProperties2(handle, &properties);
    adapter.least_subgroup = (int)MAX(sizes.minSubgroupSize, TEAM);
    memcpy(adapter.driver_id, more.driverUUID, VK_UUID_SIZE);
    /* Some drivers make larger allocations than buffers, and none limits a buffer to less than this. */
    adapter.allocation_bytes = (size_t)MIN(more.maxMemoryAllocationSize, (4ull << 30) - (1 << 20));

    VkPhysicalDeviceVulkan12Features recent = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
    VkPhysicalDeviceFeatures2 features = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = &recent};
    driver->GetPhysicalDeviceFeatures2(handle, &features);
    const VkPhysicalDeviceLimits *limits = &adapter.properties.limits;
    bool shuffles = more.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT && more.subgroupSize >= TEAM;
    adapter.lack =
        !find_queue(driver, &adapter)                       ? "a compute queue"
        : !recent.bufferDeviceAddress                       ? "buffer device addresses"
        : !features.features.shaderInt64                    ? "64-bit integers in shaders"
        : !shuffles                                         ? "shuffles in subgroups of at least 8"
        : limits->maxComputeSharedMemorySize < SHARED_BYTES ? "32 KiB of shared memory"
        : limits->maxComputeWorkGroupSize[0] < ROW_THREADS || limits->maxComputeWorkGroupInvocations < ROW_THREADS
            ? "workgroups of 256"
            : NULL;
    return adapter;
}

static int preference(const struct adapter *adapter)
{
    return is_discrete(adapter) ? 3 : is_software(adapter) ? 1 : 2;
}

static int list_adapters(const struct driver *driver, VkPhysicalDevice handles[MAX_ADAPTERS])
{
    uint32_t count = MAX_ADAPTERS;
    return driver->EnumeratePhysicalDevices(driver->instance, &count, handles) < 0 ? 0 : (int)count;
}

bool driver_choose(struct driver *driver, int card, const struct vulkan_options *options, struct error *err)
{
    if (!open_instance(driver, options->validates, err))
        return false;
    VkPhysicalDevice handles[MAX_ADAPTERS];
    int count = list_adapters(driver, handles);
    if (card >= count)
        return failure_as(err, ERROR_INVALID, "there is no Vulkan device %d: this machine has %d, counted from 0", card,
                          count);
    struct buffer reasons = {0};
    for (int i = 0; i < count; i++) {
        if (card >= 0 && i != card)
            continue;
        struct adapter adapter = inspect(driver, handles[i]);
        if (adapter.lack)
            buffer_printf(&reasons, "; %s lacks %s", adapter.properties.deviceName, adapter.lack);
        else if (is_software(&adapter) && !options->allows_software)
            buffer_printf(&reasons, "; %s runs on the CPU", adapter.properties.deviceName);
        else if (!driver->adapter.handle || preference(&adapter) > preference(&driver->adapter))
            driver->adapter = adapter;
    }
    if (!driver->adapter.handle)
        error_set(err, ERROR_FAILED, "Vulkan has no usable GPU%s", buffer_str(&reasons).data);
    buffer_free(&reasons);
    return driver->adapter.handle;
}

/* One GPU may be listed by two drivers, so only the chosen one's driver counts. */
int driver_list_alike(const struct driver *driver, int ordinals[MAX_CARDS])
{
    VkPhysicalDevice handles[MAX_ADAPTERS];
    int listed = 1;
    for (int i = 0, count = list_adapters(driver, handles); i < count; i++) {
        struct adapter adapter = inspect(driver, handles[i]);
        if (handles[i] == driver->adapter.handle)
            ordinals[0] = i;
        else if (!adapter.lack && is_discrete(&adapter) && listed < MAX_CARDS &&
                 !memcmp(adapter.driver_id, driver->adapter.driver_id, VK_UUID_SIZE))
            ordinals[listed++] = i;
    }
    return listed;
}

bool driver_start(struct driver *driver, enum product_path path, struct error *err)
{
    const struct adapter *adapter = &driver->adapter;
    const char *extensions[8];
    uint32_t count = 0;
    if (adapter->has_budget)
        extensions[count++] = VK_EXT_MEMORY_BUDGET_EXTENSION_NAME;
    if (adapter->is_portability_subset) /* what the subset leaves out is all graphics */
        extensions[count++] = PORTABILITY_SUBSET;
    if (path >= PATH_DOT)
        extensions[count++] = VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME;
    VkPhysicalDeviceShaderIntegerDotProductFeaturesKHR dots = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES_KHR, .shaderIntegerDotProduct = VK_TRUE};
    VkPhysicalDeviceVulkan12Features recent = {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                               .pNext = path >= PATH_DOT ? &dots : NULL,
                                               .bufferDeviceAddress = VK_TRUE};
#ifdef ROTON_VULKAN_MATRICES
    VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR, .cooperativeMatrix = VK_TRUE};
    VkPhysicalDeviceSubgroupSizeControlFeatures sizes = {
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES, &matrices, VK_TRUE, VK_TRUE};
    if (path == PATH_MATRIX) {
        extensions[count++] = VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME;
        dots.pNext = &sizes,
        recent.shaderInt8 = recent.vulkanMemoryModel = recent.vulkanMemoryModelDeviceScope = VK_TRUE;
    }
#endif
    VkDeviceCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
        .pNext = &recent,
        .queueCreateInfoCount = 1,
        .pQueueCreateInfos = &(VkDeviceQueueCreateInfo){VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                                        .queueFamilyIndex = adapter->queue_family, .queueCount = 1,
                                                        .pQueuePriorities = (const float[]){0.5f}},
        .enabledExtensionCount = count,
        .ppEnabledExtensionNames = extensions,
        .pEnabledFeatures = &(VkPhysicalDeviceFeatures){.shaderInt64 = VK_TRUE},
    };
    VkDevice device;
    if (driver_note(driver, driver->CreateDevice(adapter->handle, &info, NULL, &device)))
        driver->GetDeviceQueue(driver->device = device, adapter->queue_family, 0, &driver->queue);
    return driver_check(driver, "starting", err);
}

void driver_close(struct driver *driver)
{
    if (driver->device)
        driver->DestroyDevice(driver->device, NULL);
    if (driver->messenger)
        FIND(driver, DestroyDebugUtilsMessengerEXT)(driver->instance, driver->messenger, NULL);
    if (driver->instance)
        driver->DestroyInstance(driver->instance, NULL);
}
