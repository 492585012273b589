/* Finds and opens the devices of all back ends. */
#pragma once

#include "runtime/placement.h"

struct device *device_open(const struct backend_options *options, struct error *err);

/* Closes its next cards too. */
void device_close(struct device *device);

/* Fills in what `limits` says of the devices. If a CUDA GPU cannot hold the graph alone, it is joined by as many other
 * cards as that takes, and unless the options name kernels it is opened again with the integer ones. On failure it is
 * closed.
 */
struct device *device_fit(struct device *device, const struct graph *graph, const struct backend_options *options,
                          struct placement_limits *limits, struct error *err);

/* Whether device_open would choose a GPU, and what would be free there: 0 if it cannot be opened. */
bool device_is_gpu(const struct backend_options *options);
size_t device_free_bytes(const struct backend_options *options);

/* Whether the options leave the back end open, and this one cannot run the graph. If so, a warning says why. */
bool device_yields_to_cpu(struct device *device, struct graph *graph, const struct backend_options *options);

/* The kernel sets that this machine can run on the named back end, slowest first. Returns how many. */
int backend_kernel_names(const char *backend_name, const char **names, int capacity);
