/* Brings offloaded weights to the GPU for a step of many rows, ahead of the kernels that read them. Products take two
 * slots in turn, so one is filled while the other is read. */
#pragma once

#include "backend/cuda/pass.h"

enum { STREAMING_SLOTS = 2 };

struct streaming {
    cudaStream_t copies;
    int products;
    struct streaming_slot {
        size_t bytes[2]; /* the most of any product without experts, and with */
        uint8_t *memory;
        struct gpu_weights weights; /* that it holds, or is about to */
        cudaEvent_t arrived, used;
    } slots[STREAMING_SLOTS];
};

void streaming_open(struct gpu *gpu, struct streaming *streaming);
void streaming_close(struct streaming *streaming);
void streaming_add(struct gpu *gpu, struct streaming *streaming, const struct op *op);
void streaming_plan_scratch(struct streaming *streaming, const struct memory_plan *plan, struct scratch_plan *scratch);

void streaming_start(struct pass *p, struct streaming *streaming);
void streaming_multiply(struct pass *p, struct streaming *streaming, const struct op *op,
                        const struct expert_rows *experts);
