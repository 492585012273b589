#include "backend/vulkan/trace.h"

void vulkan_trace_start(struct device *device)
{
    struct vulkan *v = vulkan_of(device);
    VkQueryPoolCreateInfo info = {VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO, .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                  .queryCount = MAX_MARKS + 1};
    v->trace = xcalloc(1, sizeof *v->trace);
    driver_note(&v->driver, v->driver.CreateQueryPool(v->driver.device, &info, NULL, &v->trace->timestamps));
}

void trace_begin(struct vulkan *v, VkCommandBuffer buffer)
{
    v->trace->count = 0;
    v->driver.CmdResetQueryPool(buffer, v->trace->timestamps, 0, MAX_MARKS + 1);
    v->driver.CmdWriteTimestamp(buffer, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, v->trace->timestamps, 0);
}

void trace_mark(struct vulkan *v, VkCommandBuffer buffer, const char *op, const char *shader)
{
    struct trace *trace = v->trace;
    if (trace->count == MAX_MARKS)
        return;
    trace->marks[trace->count++] = (struct mark){op, .shader = shader};
    v->driver.CmdWriteTimestamp(buffer, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, trace->timestamps,
                                (uint32_t)trace->count);
}

struct trace *vulkan_trace_stop(struct device *device)
{
    struct vulkan *v = vulkan_of(device);
    struct driver *vk = &v->driver;
    struct trace *trace = v->trace;
    uint64_t ticks[MAX_MARKS + 1] = {0};
    driver_note(vk, vk->GetQueryPoolResults(vk->device, trace->timestamps, 0, (uint32_t)trace->count + 1, sizeof ticks,
                                            ticks, sizeof *ticks, VK_QUERY_RESULT_64_BIT));
    for (int i = 0; i < trace->count; i++)
        trace->marks[i].seconds =
            1e-9 * vk->adapter.properties.limits.timestampPeriod * (double)(ticks[i + 1] - ticks[i]);
    vulkan_forget_recordings(v);
    vk->DestroyQueryPool(vk->device, trace->timestamps, NULL);
    v->trace = NULL;
    return trace;
}
