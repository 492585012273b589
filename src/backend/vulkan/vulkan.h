/* The Vulkan back end (docs/vulkan.md). A build without Vulkan's headers or glslc has these functions too, and they
 * say so. */
#pragma once

#include "backend/device.h"
#include "base/file.h"

/* Zero-initialised is the usual. */
struct vulkan_options {
    const char *cache_folder; /* that keeps compiled pipelines, or NULL */
    bool allows_software;     /* a driver that runs on the CPU, if there is no other */
    int card;                 /* which of the cards that the back end's options name, or else of `vulkan_cards` */

    /* For tests, which force the limits of other devices: */
    bool validates;          /* an error from the validation layers fails the next call */
    size_t allocation_bytes; /* the largest; at least 128 KiB */
    double submission_work;  /* multiply-adds */
    int tiled_from;          /* panels times tiles of rows, from which a product is tiled */
};

/* Whether the system shows any GPU. Asking Vulkan loads every driver, which a machine without one should be spared. */
static inline bool vulkan_may_find_gpu(void)
{
#ifdef __APPLE__
    return true;
#else
    return file_exists("/dev/dri") || file_exists("/dev/nvidiactl") || file_exists("/dev/dxg");
#endif
}

/* Whether a real GPU can run it. When none can, the error says what each lacks. */
bool vulkan_usable(struct error *err);

/* Lists the best GPU, and then those that may share a model with it, by Vulkan's numbers. Returns how many. */
int vulkan_cards(int ordinals[MAX_CARDS]);

struct device *vulkan_open(const struct backend_options *options, const struct vulkan_options *own, struct error *err);

/* The paths that the options' card can run, slowest first. Returns how many. */
int vulkan_kernel_names(const struct backend_options *options, const char **names, int capacity);
