/* Stands in for the Vulkan back end in a build without its headers or its shader compiler. */
#include "backend/vulkan/vulkan.h"

bool vulkan_usable(struct error *err)
{
    return failure(err, "this build has no Vulkan back end. Install libvulkan-dev and glslc, and build again");
}

int vulkan_cards(int ordinals[MAX_CARDS]) // NOLINT(readability-non-const-parameter)
{
    (void)ordinals;
    return 0;
}

struct device *vulkan_open(const struct backend_options *options, const struct vulkan_options *own, struct error *err)
{
    (void)options, (void)own;
    vulkan_usable(err);
    return NULL;
}

int vulkan_kernel_names(const struct backend_options *options, const char **names, int capacity)
{
    (void)options, (void)names, (void)capacity;
    return 0;
}
