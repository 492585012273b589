#include "backend/vulkan/pipelines.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "backend/vulkan/pipeline_file.h"
#include "backend/vulkan/spirv.h"
#include "base/pool.h"

bool pipelines_open(struct pipelines *pipelines, struct driver *driver, struct error *err)
{
    VkPushConstantRange arguments = {VK_SHADER_STAGE_COMPUTE_BIT, 0, MAX_ARGUMENT_BYTES};
    VkPipelineLayoutCreateInfo info = {VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO, .pushConstantRangeCount = 1,
                                       .pPushConstantRanges = &arguments};
    pipelines->driver = driver;
    driver_note(driver, driver->CreatePipelineLayout(driver->device, &info, NULL, &pipelines->layout));
    return driver_check(driver, "starting", err);
}

void pipelines_close(struct pipelines *pipelines)
{
    const struct driver *vk = pipelines->driver;
    for (size_t i = 0; i < pipelines->count; i++)
        vk->DestroyPipeline(vk->device, pipelines->list[i].handle, NULL);
    if (pipelines->layout)
        vk->DestroyPipelineLayout(vk->device, pipelines->layout, NULL);
    free(pipelines->list);
}

VkPipeline pipelines_ask(struct pipelines *pipelines, const struct kernel *kernel)
{
    for (const struct pipeline *known = pipelines->list; known != pipelines->list + pipelines->count; known++)
        if (known->kernel.shader == kernel->shader &&
            !memcmp(known->kernel.constants, kernel->constants, sizeof kernel->constants))
            return known->handle;
    pipelines->list = xgrow(pipelines->list, &pipelines->capacity, pipelines->count + 1, sizeof *pipelines->list);
    pipelines->list[pipelines->count++] = (struct pipeline){.kernel = *kernel};
    return VK_NULL_HANDLE;
}

struct job {
    const struct pipelines *pipelines;
    VkPipelineCache cache;
};

static void compile_task(void *context, int task, int thread)
{
    (void)thread;
    const struct job *job = context;
    const struct driver *vk = job->pipelines->driver;
    struct pipeline *pipeline = job->pipelines->list + job->pipelines->compiled + task;
    const struct kernel *kernel = &pipeline->kernel;

    VkShaderModuleCreateInfo source = {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, .codeSize = kernel->shader->bytes};
    uint32_t *words = spirv_forbid_contraction(kernel->shader->words, &source.codeSize);
    source.pCode = words;
    VkShaderModule module;
    pipeline->result = vk->CreateShaderModule(vk->device, &source, NULL, &module);
    free(words);
    if (pipeline->result != VK_SUCCESS)
        return;

    VkSpecializationMapEntry entries[CONSTANT_COUNT];
    for (uint32_t i = 0; i < CONSTANT_COUNT; i++)
        entries[i] = (VkSpecializationMapEntry){i, i * sizeof(int32_t), sizeof(int32_t)};
    VkSpecializationInfo constants = {CONSTANT_COUNT, entries, sizeof kernel->constants, kernel->constants};
    VkComputePipelineCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO, .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                  .module = module, .pName = "main", .pSpecializationInfo = &constants},
        .layout = job->pipelines->layout,
    };
    VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroups = {
        VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
        .requiredSubgroupSize = vk->adapter.matrices.subgroup_size};
    if (kernel->constants[MATRIX_K]) /* the one kernel that counts its subgroups */
        info.stage.pNext = &subgroups, info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    pipeline->result = vk->CreateComputePipelines(vk->device, job->cache, 1, &info, NULL, &pipeline->handle);
    vk->DestroyShaderModule(vk->device, module, NULL);
}

/* Of the shaders and their constants, so that each model's pipelines have a file of their own. */
static struct hash wanted_key(const struct pipelines *pipelines)
{
    const VkPhysicalDeviceProperties *device = &pipelines->driver->adapter.properties;
    struct hash key =
        hash_chain((struct hash){device->vendorID, device->deviceID}, device->pipelineCacheUUID, VK_UUID_SIZE);
    for (size_t i = pipelines->compiled; i < pipelines->count; i++) {
        const struct kernel *kernel = &pipelines->list[i].kernel;
        key = hash_chain(hash_chain(key, kernel->shader->words, kernel->shader->bytes), kernel->constants,
                         sizeof kernel->constants);
    }
    return key;
}

static void keep(const struct job *job, const char *folder, struct hash key)
{
    const struct driver *vk = job->pipelines->driver;
    size_t bytes = 0;
    vk->GetPipelineCacheData(vk->device, job->cache, &bytes, NULL);
    void *data = xcalloc(bytes + 1, 1);
    if (vk->GetPipelineCacheData(vk->device, job->cache, &bytes, data) == VK_SUCCESS)
        pipeline_file_write(folder, key, (struct str){data, bytes});
    free(data);
}

bool pipelines_compile(struct pipelines *pipelines, int threads, const char *folder, struct error *err)
{
    struct driver *vk = pipelines->driver;
    if (pipelines->compiled == pipelines->count)
        return true;
    struct pool *pool = pool_new(threads, err);
    if (!pool)
        return false;
    struct hash key = wanted_key(pipelines);
    struct buffer kept = {0};
    bool was_kept = folder && pipeline_file_read(folder, key, &kept);
    VkPipelineCacheCreateInfo cache = {VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO, .initialDataSize = kept.length,
                                       .pInitialData = kept.data};
    struct job job = {.pipelines = pipelines};
    if (driver_note(vk, vk->CreatePipelineCache(vk->device, &cache, NULL, &job.cache)))
        pool_for(pool, (int)(pipelines->count - pipelines->compiled), compile_task, &job);
    for (; pipelines->compiled < pipelines->count; pipelines->compiled++)
        driver_note(vk, pipelines->list[pipelines->compiled].result);
    if (folder && !was_kept && !vk->fault)
        keep(&job, folder, key);
    vk->DestroyPipelineCache(vk->device, job.cache, NULL);
    buffer_free(&kept);
    pool_free(pool);
    return driver_check(vk, "compiling its kernels", err);
}

void pipelines_dispatch(struct pipelines *pipelines, VkCommandBuffer buffer, const struct kernel *kernel,
                        const void *args, size_t bytes, const int grid[3])
{
    const struct driver *vk = pipelines->driver;
    VkPipeline pipeline = pipelines_ask(pipelines, kernel);
    assert(pipeline && bytes <= MAX_ARGUMENT_BYTES);
    vk->CmdBindPipeline(buffer, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    vk->CmdPushConstants(buffer, pipelines->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, (uint32_t)bytes, args);
    vk->CmdDispatch(buffer, (uint32_t)grid[0], (uint32_t)MAX(grid[1], 1), (uint32_t)MAX(grid[2], 1));
}
