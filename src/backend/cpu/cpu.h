/* The CPU back end. */
#pragma once

#include "backend/device.h"

struct device *cpu_open(const struct backend_options *options, struct error *err);

/* The instruction sets that this CPU can run, slowest first. Returns how many. */
int cpu_kernel_names(const char **names, int capacity);

/* NULL unless it was opened as shared. */
struct tenant *cpu_tenant(struct device *device);

/* As in struct capabilities, for the kernels that it picks by itself. */
bool cpu_has_quick_grids(void);
