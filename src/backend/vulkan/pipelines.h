/* Compiled kernels. They are first all asked for, then compiled together, so that no step waits for a compiler. */
#pragma once

#include "backend/vulkan/driver.h"
#include "backend/vulkan/shaders/interface.h"

/* What every device allows. */
enum { MAX_ARGUMENT_BYTES = 128, MAX_GRID = 65535 };

/* SPIR-V, which the build embeds from shaders/NAME.comp. */
struct shader {
    const char *name;
    const uint32_t *words;
    size_t bytes;
};

extern const struct shader shader_attend, shader_attend_finish, shader_attend_place, shader_elements, shader_embed,
    shader_ngram_gate, shader_norm, shader_probe, shader_product_few, shader_product_few_dot, shader_product_matrix,
    shader_product_matrix_few, shader_product_staged, shader_product_staged_dot, shader_product_tiled,
    shader_product_tiled_dot, shader_remember, shader_route, shader_sample, shader_scan, shader_scan_finish,
    shader_scan_prepare, shader_score, shader_select_choose, shader_select_place, shader_select_score,
    shader_short_conv, shader_sort_pairs;

/* A shader, and its specialisation constants by the names in interface.h. */
struct kernel {
    const struct shader *shader;
    int32_t constants[CONSTANT_COUNT];
};

struct pipelines {
    struct driver *driver;
    VkPipelineLayout layout;
    struct pipeline {
        struct kernel kernel;
        VkPipeline handle;
        VkResult result;
    } * list;
    size_t count, compiled, capacity;
};

bool pipelines_open(struct pipelines *pipelines, struct driver *driver, struct error *err);
void pipelines_close(struct pipelines *pipelines);

/* NULL until it is compiled. */
VkPipeline pipelines_ask(struct pipelines *pipelines, const struct kernel *kernel);

/* With a folder, what the driver makes is kept there for the next start. */
bool pipelines_compile(struct pipelines *pipelines, int threads, const char *folder, struct error *err);

/* Binds one that is compiled, and runs it. */
void pipelines_dispatch(struct pipelines *pipelines, VkCommandBuffer buffer, const struct kernel *kernel,
                        const void *args, size_t bytes, const int grid[3]);
