/* What a back end implements: a device that holds weights and runs ops. Only src/runtime/ calls it, from one thread at
 * a time and in this order: supports, load_weights and load_vector, compile, plan_scratch, allocate, and then steps. */
#pragma once

#include "backend/backend.h"
#include "backend/scratch.h"

struct device;

/* Rows of floats in a device's memory. */
struct rows {
    float *values;
    size_t stride;
};

/* `count` runs of bytes, each a stride after the last. */
struct transfer {
    void *to;
    const void *from;
    size_t bytes, count, to_stride, from_stride;
    bool with_host;      /* one side is not the device's own memory, so the copy must be done when the call returns */
    struct device *peer; /* NULL, or the other GPU that holds `from` */
    size_t padding;      /* bytes after each run that a GPU sets to zero */
    bool in_background;  /* with the host, it need not be done until `finish_copies` */
};

/* After its scratch, a device's block has the slots of each kind in turn. No copy or kernel reads from one into the
 * next. */
enum slot_region_kind { REGION_PAGES, REGION_STATES, REGION_LOG, SLOT_REGIONS };

struct slot_region {
    size_t start, slot_bytes;
};

struct device_ops {
    void (*close)(struct device *device);

    /* False, with the reason, for an op that is beyond the device's kernels. */
    bool (*supports)(const struct device *device, const struct op *op, struct error *why);
    /* Both return memory that lives until the device closes, or NULL. The first becomes the weights' `loaded`. */
    void *(*load_weights)(struct device *device, const struct weights *weights, struct error *err);
    const float *(*load_vector)(struct device *device, struct vector vector, struct error *err);
    /* Chooses a program's fusions and the forms of its values, and sets the sizes of its pools. */
    bool (*compile)(struct device *device, struct program program, struct error *err);
    /* Asks for the buffers that all its compiled programs need. */
    void (*plan_scratch)(struct device *device, const struct memory_plan *plan, struct scratch_plan *scratch);

    /* A device has one block of memory for scratch and pools. A new one replaces the last, and its first
     * `scratch_bytes` are zeros. `free_bytes` is the most that it could be. */
    size_t (*free_bytes)(struct device *device);
    uint8_t *(*allocate)(struct device *device, size_t bytes, size_t scratch_bytes, struct error *err);
    /* May be NULL. Called once all pointers into the block are set, to make ready whatever steps will need. */
    bool (*prepare)(struct device *device, struct error *err);
    /* In order with steps. A fault shows in the next await. */
    void (*copy)(struct device *device, struct transfer transfer);
    /* As in struct backend_ops. All three may be NULL. */
    bool (*pin)(struct device *device, void *bytes, size_t size);
    void (*unpin)(struct device *device, void *bytes);
    void (*finish_copies)(struct device *device);
    /* Where a residual stream lies between two programs. */
    struct rows (*rows_of)(struct device *device, int value);

    /* As in struct backend_ops. */
    void (*encode)(struct device *device, struct step *step, struct program program);
    bool (*submit)(struct device *device, struct error *err);
    bool (*await)(struct device *device, struct error *err);
};

/* Each back end puts this first in a struct of its own. */
struct device {
    const struct device_ops *ops;
    const char *name;      /* "cpu", "cuda" or "vulkan" */
    char description[160]; /* for people: the hardware, the kernels, the threads */
    char arithmetic[64];   /* versioned: devices that agree in this and in weights give the same bits */
    struct capabilities can;
    size_t weight_bytes;

    /* The runtime sets these. */
    struct graph *graph;
    int index;           /* by which ops and weights name it */
    struct device *host; /* the CPU that holds its offloaded weights, or NULL */
    struct memory_plan plan;
    struct slot_region regions[SLOT_REGIONS];
    struct device *next_card; /* another GPU that the same graph is to use, or NULL */
};

/* For the name of an arithmetic. */
static inline const char *kv_suffix(int kv_bits)
{
    return kv_bits == 8 ? "-kv8" : kv_bits == 4 ? "-kv4" : "";
}

/* The pages that hold a span's keys and values in this pool. */
static inline const int32_t *span_pages(const struct step_span *span, const struct state_pool *pool)
{
    return pool->kind == POOL_WINDOW_KV ? span->window_pages : span->pages;
}

/* Of the span's row at `position`. */
static inline int span_rope_position(const struct step_span *span, int position, int stream)
{
    return span->rope_positions ? span->rope_positions[(position - span->position) * ROPE_STREAMS + stream] : position;
}

static inline int span_token_type(const struct step_span *span, int position)
{
    return span->second_text && position >= span->second_text;
}
