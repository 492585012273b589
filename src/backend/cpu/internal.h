/* What the parts of the CPU back end share. Each kind of layer has a file that loads and runs it. */
#pragma once

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "base/alloc.h"
#include "base/chains.h"

enum {
    MAX_PROJECTIONS = 4, /* of one input */
    NO_LOG_ROW = -1,
    HEAD_BATCH = 32, /* outputs whose logits are held at once */
};

struct rows {
    float *values;
    size_t stride;
};

static inline float *row_at(struct rows rows, int row)
{
    return rows.values + (size_t)row * rows.stride;
}

static inline int whole_panels(int count)
{
    return ROUND_UP(count, PANEL);
}

/* The same rows, from where the panels of their first `count` columns end. */
static inline struct rows columns_after(struct rows rows, int count)
{
    return (struct rows){rows.values + whole_panels(count), rows.stride};
}

/* An odd number of panels, so that a column's values spread over the sets of a cache. */
static inline size_t stride_for(int width)
{
    return (size_t)(DIVIDE_UP(width, PANEL) | 1) * PANEL;
}

/* Lays arrays out one after another. With no `base` it only measures them. */
struct carver {
    char *base;
    size_t used;
};

static inline void *carve(struct carver *carver, size_t count, size_t size)
{
    void *start = (void *)((uintptr_t)carver->base + carver->used);
    carver->used += ROUND_UP(count * size, LINE_BYTES);
    return start;
}

static inline struct rows carve_rows(struct carver *carver, int count, int width)
{
    return (struct rows){carve(carver, (size_t)count * stride_for(width), sizeof(float)), stride_for(width)};
}

/* The most that any loaded layer needs of each part of the scratch. */
struct needs {
    int hidden, projected, mixed, vocabulary; /* floats in a row */
    int features, coefficients;
    int slabs; /* for one row's quantised inputs */
    int kv_heads, recurrent_heads;
    size_t partial_bytes; /* for the attention of one shared-out tile over one segment */
    size_t expert_bytes;  /* for one row */
    size_t thread_bytes;
};

#define AT_LEAST(need, amount) ((need) = MAX(need, amount))

/* A step's working memory. Only `residual` and `features` carry anything from one layer to the next. */
struct scratch {
    struct rows residual, normed, projected, mixed, logits;
    struct rows features, coefficients, convolved, added; /* for a block drafter */
    struct input_slab *slabs;
    int *positions, *spans; /* of each row */
    int *first_rows;        /* of each span */
    /* Replayed rows lie after the step's own, in `projected` and `mixed`. */
    int *first_replayed;  /* of each span */
    int *log_rows;        /* of each row of both sorts: where it is recorded or comes from, or NO_LOG_ROW */
    struct chain *chains; /* for each recurrent head of each span */
    struct rows output_residual;
    char *attention, *experts, *samplers;
    char *threads;
};

struct cpu_layer;

struct cpu {
    struct backend backend;
    const struct kernel_set *kernels;
    const struct float_kernels *floats;
    struct pool *pool;
    struct arena weights;
    struct pager *pager; /* or NULL */
    bool kv_bytes;
    struct needs needs;

    struct memory_plan plan;
    struct scratch scratch;
    char *scratch_memory, *slots[2], *log;
    size_t scratch_size, slots_size[2], log_size;

    struct step *step;
    struct layer *const *layers;
    int layer_count;
    int row_count; /* in the residual stream now */
    int replayed_rows, recorded_rows;
    bool past_head;
    struct sequel *last_sequel; /* of the last product, or NULL */
};

struct cpu_layer {
    struct layer layer;
    void (*run)(struct cpu *cpu, const struct cpu_layer *layer);
    int hidden;
    const float *norm;
    float epsilon;
    const struct block_conv *block_conv; /* or NULL */
};

static inline char *slot_at(const struct cpu *cpu, enum slot_kind kind, int slot)
{
    return cpu->slots[kind] + (size_t)slot * cpu->backend.slot_bytes[kind];
}

static inline float *log_at(const struct cpu *cpu, int log_row, size_t offset)
{
    return (float *)(cpu->log + (size_t)log_row * cpu->backend.log_row_bytes + offset);
}

/* The `state_out` of the row's span if that receives the state after this row, or else NO_STATE. */
static inline int slot_committed_at(const struct cpu *cpu, int row)
{
    int index = cpu->scratch.spans[row];
    const struct step_span *span = &cpu->step->spans[index];
    const struct step_row *rows = cpu->step->rows;
    bool last = row + 1 == cpu->scratch.first_rows[index] + span->row_count;
    return rows[row].role != ROW_DRAFT && (last || rows[row + 1].role == ROW_DRAFT) ? span->state_out : NO_STATE;
}

static inline void *thread_scratch(const struct cpu *cpu, int thread)
{
    return cpu->scratch.threads + (size_t)thread * cpu->needs.thread_bytes;
}

/* For the loaders below. `copy` stays NULL when `values` is. */
bool load_vector(struct cpu *cpu, const float **copy, const float *values, int count, struct error *err);
bool load_matrix(struct cpu *cpu, struct packed_matrix *matrix, const struct matrix_source *source, struct error *err);

/* Each returns a layer in the weights' arena with `run` set, and raises the needs and slot sizes. */
struct cpu_layer *embedding_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err);
struct cpu_layer *attention_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err);
struct cpu_layer *delta_net_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err);
struct cpu_layer *feed_forward_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err);
struct cpu_layer *mamba_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err);
struct cpu_layer *experts_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err);
struct cpu_layer *head_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err);
struct cpu_layer *draft_input_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err);
struct cpu_layer *feature_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err);
struct cpu_layer *feature_mix_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err);

/* Sets the layer's `block_conv`, if the spec has one. Such a layer is run through block_conv_run. */
bool block_conv_load(struct cpu *cpu, struct cpu_layer *layer, const struct layer_spec *spec, struct error *err);
void block_conv_run(struct cpu *cpu, const struct cpu_layer *layer);

/* Of an embedding or a head. */
const struct packed_matrix *vocabulary_table(const struct layer *layer);

size_t attention_scratch_bytes(const struct needs *needs, const struct memory_plan *plan);
