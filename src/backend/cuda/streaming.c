#include "backend/cuda/streaming.h"

#include "backend/cuda/offload.h"
#include "backend/cuda/panel_memory.h"

void streaming_open(struct gpu *gpu, struct streaming *streaming)
{
    gpu_note(gpu, cudaStreamCreateWithFlags(&streaming->copies, cudaStreamNonBlocking));
    for (int i = 0; i < STREAMING_SLOTS; i++) {
        gpu_note(gpu, cudaEventCreateWithFlags(&streaming->slots[i].arrived, cudaEventDisableTiming));
        gpu_note(gpu, cudaEventCreateWithFlags(&streaming->slots[i].used, cudaEventDisableTiming));
    }
}

void streaming_close(struct streaming *streaming)
{
    cudaStreamSynchronize(streaming->copies);
    cudaStreamDestroy(streaming->copies);
    for (int i = 0; i < STREAMING_SLOTS; i++) {
        cudaEventDestroy(streaming->slots[i].arrived);
        cudaEventDestroy(streaming->slots[i].used);
    }
}

void streaming_add(struct gpu *gpu, struct streaming *streaming, const struct op *op)
{
    struct carver measure = {0};
    carve_panels(weights_of(gpu, op), stack_of(op->weights), &measure);
    own_op(gpu, op)->slot = streaming->products++ % STREAMING_SLOTS;
    size_t *bytes = &streaming->slots[own_op(gpu, op)->slot].bytes[op->routing != NO_VALUE];
    *bytes = MAX(*bytes, measure.used);
}

void streaming_plan_scratch(struct streaming *streaming, const struct memory_plan *plan, struct scratch_plan *scratch)
{
    for (struct streaming_slot *slot = streaming->slots; slot < streaming->slots + STREAMING_SLOTS; slot++) {
        size_t dense = plan->max_rows > MAX_OFFLOADED_DENSE_ROWS ? slot->bytes[0] : 0;
        size_t routed = plan->max_rows > MAX_OFFLOADED_ROWS ? slot->bytes[1] : 0;
        scratch_for_all(scratch, (struct scratch_buffer){&slot->memory, MAX(dense, routed), 0});
    }
}

/* Sends the slot's next product from `op` on, once the kernels launched so far are done with the one that is there. */
static void send_next(struct pass *p, struct streaming *streaming, int index, const struct op *op)
{
    struct gpu *gpu = p->gpu;
    const struct op *end = gpu->device.graph->ops + p->program.end;
    while (op < end && !(offload_streams(gpu, op) && own_op(gpu, op)->slot == index))
        op++;
    if (op == end)
        return;
    const struct gpu_weights *hosted = weights_of(gpu, op);
    struct streaming_slot *slot = &streaming->slots[index];
    slot->weights = carve_panels(hosted, stack_of(op->weights), &(struct carver){.base = slot->memory});
    gpu_note(gpu, cudaEventRecord(slot->used, p->launch->stream));
    gpu_note(gpu, cudaStreamWaitEvent(streaming->copies, slot->used, 0));
    for (int i = 0; i < hosted->panel_parts; i++) {
        if (op->weights->paging_bytes)
            offload_fetch(gpu->device.host, op->weights, i);
        send_panels(gpu, (struct panel_copy){&slot->weights.panels[i].stack, &hosted->panels[i].stack, 0, 0,
                                             stack_of(op->weights), streaming->copies});
    }
    gpu_note(gpu, cudaEventRecord(slot->arrived, streaming->copies));
}

void streaming_start(struct pass *p, struct streaming *streaming)
{
    for (int i = 0; i < STREAMING_SLOTS; i++)
        send_next(p, streaming, i, p->gpu->device.graph->ops + p->program.first);
}

void streaming_multiply(struct pass *p, struct streaming *streaming, const struct op *op,
                        const struct expert_rows *experts)
{
    int index = own_op(p->gpu, op)->slot;
    gpu_note(p->gpu, cudaStreamWaitEvent(p->launch->stream, streaming->slots[index].arrived, 0));
    pass_multiply(p, op, &streaming->slots[index].weights, experts);
    send_next(p, streaming, index, op + 1);
}
