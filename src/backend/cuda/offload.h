/* Products whose weights stay in main memory. For a few rows the CPU computes them, but for any experts that the GPU
 * has cached. For many they are streamed to the GPU. All three ways give the same bits. */
#pragma once

#include "backend/cuda/pass.h"

/* Describes the op's panels as its `hosted` weights. */
bool offload_add(struct gpu *gpu, const struct op *op, struct error *err);

/* These three also take a GPU that has none. */
void offload_plan_scratch(struct gpu *gpu, const struct memory_plan *plan, struct scratch_plan *scratch);
void offload_reserve(struct gpu *gpu);
void offload_free(struct offload *offload);

static inline bool offload_streams(const struct gpu *gpu, const struct op *op)
{
    return op->weights && op->weights->offloaded && gpu->launch.shape.rows > most_offloaded_rows(op->routing);
}

bool offload_streams_any(const struct gpu *gpu);

/* Before a program's first op. */
void offload_start(struct pass *p);
/* Sends the CPU the input of a product that is not streamed. For experts, this comes as soon as they are chosen. */
void offload_hand_over(struct pass *p, const struct op *op);
void offload_product(struct pass *p, const struct op *op, const struct expert_rows *experts);

/* The host's part, which launches nothing on the step's stream: waits for the input, and computes. */
void offload_compute(struct gpu *gpu, const struct op *op);
