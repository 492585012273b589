/* Times a step's kernels, for bench/vulkan_step. A mark ends all the launches since the last barrier. */
#pragma once

#include "backend/vulkan/internal.h"

enum { MAX_MARKS = 4096 };

struct trace {
    VkQueryPool timestamps;
    int count;
    struct mark {
        const char *op, *shader;
        double seconds;
    } marks[MAX_MARKS];
};

/* From the first to the second, each step is recorded afresh. That returns the last one's marks, to be freed. */
void vulkan_trace_start(struct device *device);
struct trace *vulkan_trace_stop(struct device *device);

void trace_begin(struct vulkan *v, VkCommandBuffer buffer);
void trace_mark(struct vulkan *v, VkCommandBuffer buffer, const char *op, const char *shader);
