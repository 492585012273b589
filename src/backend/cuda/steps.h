/* Encoding, submitting and awaiting steps. These are back-end operations. */
#pragma once

#include "backend/cuda/gpu.h"

void steps_encode(struct device *device, struct step *step, struct program program);
bool steps_submit(struct device *device, struct error *err);
bool steps_await(struct device *device, struct error *err);

/* Graphs hold addresses, so they go whenever memory moves. */
void steps_forget_graphs(struct gpu *gpu);

/* While a program is launched: the CPU computes this product before any later kernel starts. */
void steps_host_turn(struct gpu *gpu, const struct op *op);

/* The stream, events and memory that steps keep. */
void steps_open(struct gpu *gpu);
void steps_close(struct gpu *gpu);
