/* What the parts of the CPU back end share. It interprets a program: each op is one or two parallel loops. */
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/device.h"

enum { NO_LOG_ROW = -1 };

static inline float *row_at(struct rows rows, int row)
{
    return rows.values + (size_t)row * rows.stride;
}

static inline int whole_panels(int count)
{
    return ROUND_UP(count, PANEL);
}

/* An odd number of panels, so that a column's values spread over the sets of a cache. */
static inline size_t stride_for(int width)
{
    return (size_t)(DIVIDE_UP(width, PANEL) | 1) * PANEL;
}

static inline struct rows carve_rows(struct carver *carver, int count, int width)
{
    return (struct rows){carve(carver, (size_t)count * stride_for(width), sizeof(float)), stride_for(width)};
}

#define AT_LEAST(need, amount) ((need) = MAX(need, amount))

/* The `loaded` of struct weights. */
struct cpu_weights {
    struct packed_matrix matrices[MAX_PARTS_OF_PRODUCT];
    const float *dot;
};

struct cpu_value {
    struct rows rows;
    int width;                           /* with its parts padded to whole panels; 0 when it needs no memory here */
    int parts[MAX_PARTS_OF_PRODUCT + 1]; /* where each starts */
    bool replays;                        /* a scan's replayed rows follow the step's own */
};

/* Where a step's rows stand. */
struct step_index {
    int *positions, *spans;           /* of each row */
    int *first_rows, *first_replayed; /* of each span */
    int *log_rows;                    /* of each row of both sorts: where it is recorded or comes from, or NO_LOG_ROW */
    int replayed_rows, recorded_rows;
};

struct cpu {
    struct device device;
    const struct kernel_set *kernels;
    const struct float_kernels *floats;
    struct pool *pool;
    struct arena weights;
    struct pager *pager; /* or NULL */
    int kv_bits;
    const float *zeros; /* what a convolution reads before a sequence's start */
    int zero_count;

    struct cpu_value *values;
    uint8_t *memory;
    size_t memory_bytes, thread_bytes; /* the latter is the most that any op needs for each thread */
    char *threads;
    char *loop_plans; /* room for each op's */
    void *index_memory, *offload_memory;

    struct step *step;
    struct program program;
    struct step_index index;
};

/* What the CPU does for one kind of op. Only `run` is required. */
struct cpu_op {
    bool (*compile)(struct cpu *cpu, const struct op *op, struct error *err);
    size_t (*workspace_bytes)(const struct cpu *cpu, const struct op *op, const struct memory_plan *plan);
    void (*run)(struct cpu *cpu, const struct op *op);
};

extern const struct cpu_op cpu_embed, cpu_norm, cpu_copy, cpu_add, cpu_scale, cpu_product, cpu_attend, cpu_scan,
    cpu_token_shift, cpu_span_conv, cpu_route, cpu_combine, cpu_sample;
extern const struct cpu_op cpu_short_conv, cpu_select_keys, cpu_sparse_attend, cpu_mix_streams, cpu_add_to_streams,
    cpu_ngrams, cpu_ngram_gate;
extern const struct cpu_op cpu_layer_norm, cpu_positions, cpu_span_attend, cpu_pool, cpu_patches, cpu_join;
extern const struct cpu_op cpu_clamp, cpu_geglu;

static inline const struct graph_value *value_of(const struct cpu *cpu, int value)
{
    return &cpu->device.graph->values[value];
}

static inline struct rows rows_of(const struct cpu *cpu, int value)
{
    return cpu->values[value].rows;
}

static inline int column_of(const struct cpu *cpu, int value, struct column column)
{
    return cpu->values[value].parts[column.part] + column.first;
}

static inline struct rows columns_from(struct rows rows, int column)
{
    return (struct rows){rows.values + column, rows.stride};
}

/* Of a value in this step, or under a plan, before any fan-out to experts. */
static inline int row_count_of(const struct cpu *cpu, int value)
{
    return value_of(cpu, value)->outputs_only ? cpu->step->output_count : cpu->step->row_count;
}

static inline int most_rows_of(const struct cpu *cpu, int value, const struct memory_plan *plan)
{
    return value_of(cpu, value)->outputs_only ? plan->max_outputs : plan->max_rows;
}

static inline float *state_in(const struct state_pool *pool, int slot)
{
    return (float *)(pool->base + (size_t)slot * pool->stride);
}

static inline float *log_in(const struct state_pool *pool, int log_row)
{
    return (float *)(pool->log + (size_t)log_row * pool->log_stride);
}

/* The `state_out` of the row's span if that receives the state after this row, or else NO_STATE. */
static inline int slot_committed_at(const struct cpu *cpu, int row)
{
    int index = cpu->index.spans[row];
    const struct step_span *span = &cpu->step->spans[index];
    const struct step_row *rows = cpu->step->rows;
    bool last = row + 1 == cpu->index.first_rows[index] + span->row_count;
    return rows[row].role != ROW_DRAFT && (last || rows[row + 1].role == ROW_DRAFT) ? span->state_out : NO_STATE;
}

static inline void *thread_scratch(const struct cpu *cpu, int thread)
{
    return cpu->threads + (size_t)thread * cpu->thread_bytes;
}

typedef void row_function(const struct cpu *cpu, const struct op *op, int row);

/* Calls it for rows 0 to count - 1, in parallel. */
void for_rows(const struct cpu *cpu, const struct op *op, int count, row_function *function);
/* And for the step's leaves. They start from the states and log rows of their trunks, so an op takes them last. */
void for_leaves(const struct cpu *cpu, const struct op *op, row_function *function);

/* out = x / sqrt(mean(x^2) + epsilon) * weights */
void rms_norm(const struct float_kernels *floats, float *out, const float *x, const float *weights, int count,
              float epsilon);

/* The row of `out` that an op adds to, which it first clears if the op has no `residual`. */
float *residual_row(const struct cpu *cpu, const struct op *op, int row);
