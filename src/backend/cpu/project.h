/* Matrix products over a step's rows. All the products of one input share one pass to quantise it, and one loop. */
#pragma once

#include "backend/cpu/internal.h"

enum { MAX_CHUNK_ROWS = 256 };

struct projection {
    const struct packed_matrix *matrix;
    struct rows out; /* with room for whole panels */
    enum delivery delivery;
    const struct packed_matrix *second; /* for DELIVER_GATED */
};

/* A loop numbers the panels of its projections in one run. This turns `panel` into its owner's number for it. */
static inline const struct projection *panel_owner(const struct projection *projections, int *panel)
{
    for (; *panel >= projections->matrix->panel_count; projections++)
        *panel -= projections->matrix->panel_count;
    return projections;
}

/* Consecutive rows that meet the same matrix of a stack. */
struct chunk {
    int first_row, rows, expert;
};

/* Each of the step's rows goes to `fan_out` experts. The pairs of a row and an expert are sorted by expert. */
struct routing {
    int fan_out;
    int *places;  /* [row][fan_out]: where the pair is in that order */
    int *sources; /* the row of the pair in each place */
    struct chunk *chunks;
    int chunk_count;
};

/* The input is residual rows from `first_row`, after the layer's norm. They are left in scratch.normed from row 0. */
void project_normed(struct cpu *cpu, const struct cpu_layer *layer, int first_row, int row_count,
                    const struct projection *projections, int count);
void project_normed_by(struct cpu *cpu, const float *norm, float epsilon, int first_row, int row_count,
                       const struct projection *projections, int count);

/* The input is what project_normed left, and the output has a row for each pair. */
void project_to_experts(struct cpu *cpu, const struct routing *routing, const struct projection *projection);

/* Input and output have a row for each pair, or with no `routing` for each of the step's rows. */
void project_rows(struct cpu *cpu, const struct routing *routing, struct rows input,
                  const struct projection *projection);

/* residual += matrix * input */
void project_to_residual(struct cpu *cpu, const struct packed_matrix *matrix, struct rows input);

/* out = x / sqrt(mean(x^2) + epsilon) * weights */
void rms_norm(const struct float_kernels *floats, float *out, const float *x, const float *weights, int count,
              float epsilon);

/* A thread's room for any product, and for `gathered` to be given to project_to_experts unless it is NULL. */
size_t projection_thread_bytes(const struct projection *gathered);
