/* Room for panels on the GPU, and copying them there. */
#pragma once

#include "backend/cuda/gpu.h"

/* Makes the stack the next part of the weights, for the source of that index. */
bool add_panel_part(struct gpu *gpu, struct gpu_weights *weights, int source, struct panel_stack stack,
                    struct error *err);

/* Weights like these, with room for `stack` of each matrix. */
struct gpu_weights carve_panels(const struct gpu_weights *like, int stack, struct carver *carver);

/* Matrices of one stack, to another of their shape. */
struct panel_copy {
    const struct panel_stack *to, *from;
    int to_first, from_first, count;
    cudaStream_t stream;
};

void send_panels(struct gpu *gpu, struct panel_copy copy);
