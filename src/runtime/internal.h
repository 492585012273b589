/* What the runtime's files share. */
#pragma once

#include "runtime/runtime.h"
#include "runtime/windows.h"

/* A device, and its share of every page, state and log row. */
struct member {
    struct device *device;
    bool runs_ops; /* otherwise it only holds offloaded weights */
    size_t slot_bytes[2], log_row_bytes;
    uint8_t *slots[2], *log;
    struct windows windows;
};

struct runtime {
    struct backend backend;
    struct graph graph;
    struct member members[MAX_DEVICES];
    int member_count;

    bool split[PROGRAM_COUNT];       /* the program runs on more than one device, or pauses */
    bool has_windows[PROGRAM_COUNT]; /* it uses a pool of a sliding window */
    int part_rows;                   /* a longer step is cut, so that cards overlap; 0 if they cannot */
    int *holders;                    /* of each value: the device that last wrote or received it */
    int32_t *leaf_tables;            /* a page table for each leaf */
    struct step *step;               /* the last one encoded */
    enum program_id program;
    bool running;  /* a step was submitted to the main device, and has yet to be awaited */
    int unawaited; /* steps, each of which has entered the tenant's turn */
};

static inline struct runtime *runtime_of(struct backend *backend)
{
    return (struct runtime *)backend;
}

/* The longest run of a program's ops from `first` on that one device takes. */
struct program runtime_stretch(const struct graph *graph, struct program program, int first);

/* Fetches what a stretch reads from other devices, and notes what it will write. */
void runtime_carry_inputs(struct runtime *runtime, struct program stretch, int rows);

/* For the model's own program. The second runs the whole of the encoded step. */
int pipeline_part_rows(const struct graph *graph);
bool pipeline_run(struct runtime *runtime, struct error *err);

/* The third fills in a step's leaves, and the last is the back end's `keep_leaf`. */
bool leaves_can_run(const struct runtime *runtime);
void leaves_reserve(struct runtime *runtime, const struct memory_plan *plan);
void leaves_map(struct runtime *runtime, struct step *step);
void leaves_keep(struct backend *backend, const struct step *step, int span);

/* Loads and compiles the graph, and describes the back end. */
bool runtime_load(struct runtime *runtime, struct error *err);

/* Sizes pages, states and log rows, once all programs are compiled. The rest are the back end's memory operations. */
void slots_measure(struct runtime *runtime);
size_t slots_free_bytes(struct backend *backend);
size_t slots_scratch_bytes(struct backend *backend, const struct memory_plan *plan);
bool slots_reserve(struct backend *backend, const struct memory_plan *plan, struct error *err);
void slots_copy(struct backend *backend, enum slot_kind kind, int to, int from);
void slots_read(struct backend *backend, enum slot_kind kind, int slot, void *bytes);
void slots_write(struct backend *backend, enum slot_kind kind, int slot, const void *bytes);
bool slots_pin(struct backend *backend, void *bytes, size_t size);
void slots_unpin(struct backend *backend, void *bytes);
void slots_start_read(struct backend *backend, enum slot_kind kind, int slot, void *bytes);
void slots_start_write(struct backend *backend, enum slot_kind kind, int slot, const void *bytes);
void slots_finish_copies(struct backend *backend);
