/* A back end: one device, behind one table of operations. One thread at a time may call it.
 *
 * Its life: open, load_layer for each layer, reserve, then steps. A step is encoded, submitted and awaited; the next
 * may be encoded while one runs, but is submitted only after the await. Pages and states move between steps. */
#pragma once

#include <stddef.h>

#include "backend/layer.h"
#include "backend/step.h"
#include "base/error.h"

struct backend_options {
    const char *name;    /* "cpu", "cuda", or NULL or "auto" for the GPU when one is usable */
    const char *kernels; /* forces an instruction set or GPU path; NULL picks the fastest */
    int threads;         /* 0 picks from the affinity mask and the cgroup's quota */
    size_t gpu_memory;   /* a cap on all device memory; 0 is what is free */
    bool kv_bytes;       /* keys and values are kept in 8 bits */
};

/* The largest step, and the pools that sequences and the cache share. */
struct memory_plan {
    int max_rows, max_spans, max_outputs;
    int context; /* no position reaches this */
    int pages, states, log_rows;
};

/* The rows that make a step efficient. */
enum { CPU_STEP_ROWS = 512, GPU_STEP_ROWS = 2048, STREAMED_STEP_ROWS = 4096 };

enum slot_kind { SLOT_PAGE, SLOT_STATE };

struct backend_ops {
    void (*close)(struct backend *backend);

    struct layer *(*load_layer)(struct backend *backend, const struct layer_spec *spec, struct error *err);

    /* What `reserve` may still take, and what it would take for this plan beside pages, states and log rows. */
    size_t (*free_bytes)(struct backend *backend);
    size_t (*scratch_bytes)(struct backend *backend, const struct memory_plan *plan);
    /* Replaces any earlier plan. After it, a step allocates nothing. */
    bool (*reserve)(struct backend *backend, const struct memory_plan *plan, struct error *err);

    /* The step and all it points to stay untouched until `await` has filled in its outputs. */
    void (*encode)(struct backend *backend, struct step *step, struct layer *const *layers, int layer_count);
    bool (*submit)(struct backend *backend, struct error *err);
    bool (*await)(struct backend *backend, struct error *err);

    /* Bytes move in the back end's own order, which is part of `arithmetic`. A device fault shows in the next await. */
    void (*copy_slot)(struct backend *backend, enum slot_kind kind, int to, int from);
    void (*read_slot)(struct backend *backend, enum slot_kind kind, int slot, void *bytes);
    void (*write_slot)(struct backend *backend, enum slot_kind kind, int slot, const void *bytes);
};

/* Each back end puts this first in a struct of its own. The sizes are final once the last layer is loaded. */
struct backend {
    const struct backend_ops *ops;
    const char *name;      /* "cpu", "cuda", or "cuda+cpu" when layers are split between them */
    char description[160]; /* for people: the device, the kernels, the threads */
    char arithmetic[128];  /* versioned: back ends that agree in this and in weights give the same bits */
    bool host_memory;      /* pages and states are in the host's own memory */
    bool streams_weights;  /* a step of many rows has a high fixed cost, so it should be large */
    size_t weight_bytes;
    size_t slot_bytes[2]; /* by slot_kind; 0 when the model has no such layers */
    size_t log_row_bytes; /* 0 when it has no states, or when the back end cannot replay */
};

static inline int backend_step_rows(const struct backend *backend)
{
    return backend->host_memory ? CPU_STEP_ROWS : backend->streams_weights ? STREAMED_STEP_ROWS : GPU_STEP_ROWS;
}

struct backend *backend_open(const struct backend_options *options, struct error *err);

/* The kernel sets that this machine can run on the named back end, slowest first. Returns how many. */
int backend_kernel_names(const char *backend_name, const char **names, int capacity);
