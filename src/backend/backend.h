/* A model's programs, loaded on their devices, as the engine sees them. One thread at a time may call it.
 * src/runtime/ implements this once, over the devices of device.h.
 *
 * After `reserve`, a step is encoded, submitted and awaited. The next may be encoded while one runs, but is submitted
 * only after the await, unless that one is `queued`. Steps are awaited in the order of their submission, and a failure
 * drops those that remain. Pages and states move between steps. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>

#include "backend/step.h"
#include "base/error.h"

enum { MAX_CARDS = 8 };

/* GPUs by their back end's numbers. One may be named twice, and is then shared out. */
struct card_list {
    int ordinals[MAX_CARDS];
    int count; /* 0 is as many as a model needs */
};

static inline int times_named(const struct card_list *cards, int ordinal)
{
    int times = 0;
    for (int i = 0; i < cards->count; i++)
        times += cards->ordinals[i] == ordinal;
    return times;
}

struct backend_options {
    const char *name;    /* "cpu", "cuda", "vulkan", or NULL or "auto" for a GPU when one is usable */
    const char *kernels; /* forces an instruction set or GPU path; NULL picks the fastest */
    int threads;         /* 0 picks from the affinity mask and the cgroup's quota */
    size_t gpu_memory;   /* a cap on each card's memory; 0 is what is free */
    struct card_list cards;
    int kv_bits;           /* of each key and value: 8 or 4, or 0 for 16 */
    bool shared;           /* it takes turns with the process's other shared back ends */
    bool keeps_kernels;    /* those that a driver compiles, in the cache's folder */
    const char *cache_dir; /* NULL is the default */
};

static inline int kv_bits_of(const struct backend_options *options)
{
    return options->kv_bits ? options->kv_bits : 16;
}

/* The largest step, and the pools that sequences and the cache share. */
struct memory_plan {
    int max_rows, max_spans, max_outputs;
    int context; /* no position reaches this */
    int pages, states, log_rows;
    int leaves; /* the most in a step. The last so many pages, and of any log rows, are theirs */
};

/* A step that streams weights to a GPU has a high fixed cost, so it should be large. */
enum { CPU_STEP_ROWS = 512, GPU_STEP_ROWS = 2048, STREAMED_STEP_ROWS = 4096 };

enum slot_kind { SLOT_PAGE, SLOT_STATE };

/* What lowering and the engine's policies may know of a device. They never ask for its name. */
struct capabilities {
    bool host_memory;       /* pages and states are in the host's own memory */
    bool ops_on_outputs;    /* any op that takes each row alone can run on the outputs' rows only */
    bool quick_grids;       /* it looks up a compact form's grid (compact.h) in registers, not in memory */
    bool cpu_products;      /* it multiplies coded weights with the CPU's arithmetic, so they may live on either */
    bool compact_forms;     /* a GPU that keeps them all (compact.h), rather than FP8 alone */
    bool unified;           /* a GPU whose memory is the host's */
    bool reads_main_memory; /* it keeps offloaded weights itself, and its kernels read them over the bus */
    bool overlaps;          /* it takes steps that are `queued`, or whose sampling comes late (step.h) */
    bool leaves;            /* it takes the leaves of draft trees, and samples runners-up for them */
    int step_rows;          /* that make a step efficient */
};

enum program_id {
    PROGRAM_STEP,  /* the model's forward pass, which also fills a drafter's pools */
    PROGRAM_DRAFT, /* the drafter's own pass; empty when there is none */
    PROGRAM_COUNT,
};

struct backend;

struct backend_ops {
    void (*close)(struct backend *backend);

    /* What `reserve` may still take, and what it would take for this plan beside pages, states and log rows. */
    size_t (*free_bytes)(struct backend *backend);
    size_t (*scratch_bytes)(struct backend *backend, const struct memory_plan *plan);
    /* Replaces any earlier plan. After it, a step allocates nothing. */
    bool (*reserve)(struct backend *backend, const struct memory_plan *plan, struct error *err);

    /* The step and all it points to stay untouched until `await` has filled in its outputs. */
    void (*encode)(struct backend *backend, struct step *step, enum program_id program);
    bool (*submit)(struct backend *backend, struct error *err);
    bool (*await)(struct backend *backend, struct error *err);
    /* Before the next is encoded: puts a leaf's keys and log row in the place of the draft that it stood in for. */
    void (*keep_leaf)(struct backend *backend, const struct step *step, int span);

    /* Bytes move in the back end's own order, which is part of `arithmetic`. A device fault shows in the next await. */
    void (*copy_slot)(struct backend *backend, enum slot_kind kind, int to, int from);
    void (*read_slot)(struct backend *backend, enum slot_kind kind, int slot, void *bytes);
    void (*write_slot)(struct backend *backend, enum slot_kind kind, int slot, const void *bytes);

    /* Pinned main memory is copied at the bus's full speed. Ranges share no page, and no copy may leave one. */
    bool (*pin)(struct backend *backend, void *bytes, size_t size);
    void (*unpin)(struct backend *backend, void *bytes);
    /* As `read_slot` and `write_slot`, and in order with steps and other copies. But the host may touch those bytes
     * only after `finish_copies`. */
    void (*start_read)(struct backend *backend, enum slot_kind kind, int slot, void *bytes);
    void (*start_write)(struct backend *backend, enum slot_kind kind, int slot, const void *bytes);
    void (*finish_copies)(struct backend *backend);
};

struct backend {
    const struct backend_ops *ops;
    const char *name;      /* its device's, with "+cpu" when layers are split between them */
    char description[160]; /* for people: the device, the kernels, the threads */
    char arithmetic[128];  /* versioned: back ends that agree in this and in weights give the same bits */
    struct capabilities can;
    struct device *device; /* the main one, for benchmarks that trace its kernels */
    struct tenant *tenant; /* at the main device, if that is shared (base/turns.h) */
    size_t weight_bytes;
    size_t slot_bytes[2];  /* by slot_kind; 0 when the model has no such pools */
    size_t log_row_bytes;  /* 0 when it has no states, or when the back end cannot replay */
    atomic_bool abandoned; /* any thread may set it: a step that pauses then fails there */
    bool has_windows;      /* states hold pages of sliding windows, so some of their bytes are arbitrary */
};
