/* What the Vulkan back end's files share. */
#pragma once

#include "backend/compact_format.h"
#include "backend/vulkan/commands.h"
#include "backend/vulkan/pipelines.h"

/* A matrix or a stack of them, as panels. */
struct loaded_matrix {
    uint64_t panels, grid, row_scales, biases;
    enum layout_id layout;
    const struct compact *form;   /* or NULL */
    int panel_count, panel_bytes; /* the first is of one matrix */
};

/* The weights' `dot` is one more matrix, of a single row. */
struct loaded_weights {
    struct loaded_matrix matrices[MAX_PARTS_OF_PRODUCT + 1];
    int count;
};

/* How a value is held. Its pointers are the block's made-up ones. */
struct held_value {
    void *floats; /* of a routing: its lists */
    void *codes;  /* run records, if its writer also quantises it */
    int block;    /* of those */
    int stride;   /* 0 if this device never holds it */
    int parts[MAX_PARTS_OF_PRODUCT + 1];
};

/* All that a step's commands depend on. Counts are rounded up, and kernels take padding as they do any row. */
struct shape {
    struct program program;
    int rows, outputs, spans, replayed;
    int pages; /* that the deepest row reaches */
};

/* A step's commands, in parts that are each submitted alone. */
struct recording {
    struct shape shape;
    VkCommandBuffer *parts;
    int part_count;
};

struct vulkan {
    struct device device;
    struct vulkan_options options; /* with every default filled in */
    struct driver driver;
    struct memory memory;
    struct commands commands;
    struct pipelines pipelines;
    enum product_path path;
    int threads, kv_bits;
    struct pool *packers;          /* while weights load */
    uint64_t grids[COMPACT_COUNT]; /* those uploaded so far */

    struct held_value *values;
    uint8_t *span_pages; /* scratch, for attention that has no pool */
    size_t span_page_bytes;
    struct program *programs; /* those compiled */
    int program_count;

    struct allocation tables, written_tables; /* a step's, on the device and as the host writes them */
    struct allocation results;                /* each output's sample_result, and then each one's hidden row */
    VkCommandBuffer preamble;                 /* which copies the tables */
    VkFence step_done;
    struct recording *recordings;
    int recording_count;
    struct encoded {
        struct step *step;
        struct program program;
    } next, running;
    struct trace *trace; /* NULL unless a benchmark has asked */
};

static inline struct vulkan *vulkan_of(struct device *device)
{
    return (struct vulkan *)device;
}

static inline const struct graph_value *value_of(const struct vulkan *v, int value)
{
    return &v->device.graph->values[value];
}

static inline uint64_t address_of(const struct vulkan *v, const void *pointer)
{
    return pointer ? memory_locate(&v->memory, pointer).address : 0;
}

/* The most teams that a kernel may count on to share a subgroup. */
static inline int most_slices(const struct vulkan *v)
{
    return MIN(v->driver.adapter.least_subgroup / TEAM, 4);
}

/* Few shapes serve all steps, and none wastes much on padding. */
static inline int rounded_count(int count)
{
    return count <= 8 ? count : count <= 64 ? ROUND_UP(count, 8) : ROUND_UP(count, 32);
}

/* weights.c */
void *vulkan_load_weights(struct device *device, const struct weights *weights, struct error *err);
const float *vulkan_load_vector(struct device *device, struct vector vector, struct error *err);

/* probe.c: whether the driver rounds an fma once, and whether cooperative matrices give the other kernels' bits. */
bool vulkan_probe_arithmetic(struct vulkan *v, bool *fuses, struct error *err);
bool vulkan_probe_matrices(struct vulkan *v, bool *agree, struct error *err);

/* supports.c */
bool vulkan_supports(const struct device *device, const struct op *op, struct error *why);

/* compile.c */
bool vulkan_compile(struct device *device, struct program program, struct error *err);
void vulkan_plan_scratch(struct device *device, const struct memory_plan *plan, struct scratch_plan *scratch);

/* steps.c. The first follows a new block, and the second precedes one. */
bool vulkan_prepare_steps(struct vulkan *v, struct error *err);
void vulkan_forget_steps(struct vulkan *v);
void vulkan_forget_recordings(struct vulkan *v);
void vulkan_encode(struct device *device, struct step *step, struct program program);
bool vulkan_submit(struct device *device, struct error *err);
bool vulkan_await(struct device *device, struct error *err);
