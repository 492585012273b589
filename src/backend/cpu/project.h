/* Matrix products over a step's rows. All the products of one input share one pass to quantise it, and one loop. */
#pragma once

#include "backend/cpu/internal.h"

struct projection {
    const struct packed_matrix *matrix;
    struct rows out; /* with room for whole panels */
    enum delivery delivery;
    const struct packed_matrix *second; /* for DELIVER_GATED */
};

/* The input is residual rows from `first_row`, after the layer's norm. They are left in scratch.normed from row 0. */
void project_normed(struct cpu *cpu, const struct cpu_layer *layer, int first_row, int row_count,
                    const struct projection *projections, int count);

/* residual += matrix * input */
void project_to_residual(struct cpu *cpu, const struct packed_matrix *matrix, struct rows input);

/* out = x / sqrt(mean(x^2) + epsilon) * weights */
void rms_norm(const struct float_kernels *floats, float *out, const float *x, const float *weights, int count,
              float epsilon);

size_t projection_thread_bytes(void);
