#include "backend/cuda/offload.h"

#include <stdlib.h>

#include "backend/cuda/expert_cache.h"
#include "backend/cuda/panel_memory.h"
#include "backend/cuda/steps.h"
#include "backend/cuda/streaming.h"
#include "base/log.h"

enum { MAX_PAIRS = MAX_OFFLOADED_ROWS * CHOICE_STRIDE };

struct offload {
    void **pinned;
    size_t pinned_count, pinned_capacity;
    bool pinning_failed;
    struct streaming streaming;
    struct expert_cache *caches;
    int cache_count;
    struct expert_cache *unattended; /* it has seen this step's choices, and has yet to act on them */

    /* Main memory that kernels read and write in place. Experts have their own, since they are chosen early. */
    struct exchange {
        size_t input_floats, output_floats;
        float *input, *output;
        _Atomic int32_t *ready;
    } exchanges[2];
    int32_t *choices;
};

static struct exchange *exchange_of(const struct gpu *gpu, const struct op *op)
{
    return &gpu->offload->exchanges[op->routing != NO_VALUE];
}

static struct offload *offload_new(struct gpu *gpu)
{
    struct offload *offload = xcalloc(1, sizeof *offload);
    streaming_open(gpu, &offload->streaming);
    return offload;
}

static void pin(struct offload *offload, const uint8_t *panels, size_t bytes)
{
    if (offload->pinning_failed)
        return;
    offload->pinning_failed = cudaHostRegister((void *)panels, bytes, cudaHostRegisterPortable) != cudaSuccess;
    if (offload->pinning_failed) {
        log_warning("prompts will be slower, since weights could not be pinned in main memory: %s",
                    cudaGetErrorString(cudaGetLastError()));
        return;
    }
    offload->pinned = xgrow(offload->pinned, &offload->pinned_capacity, offload->pinned_count + 1, sizeof(void *));
    offload->pinned[offload->pinned_count++] = (void *)panels;
}

bool offload_add(struct gpu *gpu, const struct op *op, struct error *err)
{
    struct offload *offload = gpu->offload = gpu->offload ? gpu->offload : offload_new(gpu);
    const struct weights *weights = op->weights;
    struct gpu_weights *hosted = own_op(gpu, op)->hosted = xcalloc(1, sizeof *hosted);
    for (int i = 0; i < weights->count; i++) {
        struct panel_stack stack = offload_stack(weights, i);
        if (!add_panel_part(gpu, hosted, i, stack, err))
            return false;
        if (!weights->paging_bytes)
            pin(offload, stack.panels, (size_t)(stack_of(weights) * stack.panel_count) * stack.panel_bytes);
    }
    streaming_add(gpu, &offload->streaming, op);

    size_t rows = (size_t)most_offloaded_rows(op->routing);
    size_t fan_out = (size_t)MAX(value_of(gpu, op->routing)->fan_out, 1);
    struct exchange *exchange = exchange_of(gpu, op);
    if (!op[-1].fused)
        exchange->input_floats = MAX(exchange->input_floats, rows * ROUND_UP(weights->matrices->columns, PART_ROWS));
    if (op->out)
        exchange->output_floats = MAX(exchange->output_floats, rows * fan_out * (size_t)hosted->width);
    if (!op[-1].fused || !weights->cached_experts)
        return true;
    offload->cache_count++;
    return (own_op(gpu, op - 1)->cache = expert_cache_new(gpu, op - 1, &offload->caches, err));
}

void offload_plan_scratch(struct gpu *gpu, const struct memory_plan *plan, struct scratch_plan *scratch)
{
    if (gpu->offload)
        streaming_plan_scratch(&gpu->offload->streaming, plan, scratch);
}

static void *exchange_memory(struct gpu *gpu, size_t bytes)
{
    void *memory = NULL;
    return gpu_note(gpu, cudaHostAlloc(&memory, bytes, cudaHostAllocMapped)) ? memset(memory, 0, bytes) : NULL;
}

void offload_reserve(struct gpu *gpu)
{
    struct offload *offload = gpu->offload;
    if (!offload || offload->choices)
        return;
    for (struct exchange *exchange = offload->exchanges; exchange < offload->exchanges + 2; exchange++) {
        exchange->input = exchange_memory(gpu, MAX(exchange->input_floats, 1) * sizeof(float));
        exchange->output = exchange_memory(gpu, MAX(exchange->output_floats, 1) * sizeof(float));
        exchange->ready = exchange_memory(gpu, sizeof *exchange->ready);
    }
    offload->choices = exchange_memory(gpu, MAX_PAIRS * sizeof *offload->choices);
}

void offload_free(struct offload *offload)
{
    if (!offload)
        return;
    streaming_close(&offload->streaming);
    expert_caches_free(offload->caches);
    for (size_t i = 0; i < offload->pinned_count; i++)
        cudaHostUnregister(offload->pinned[i]);
    for (int i = 0; i < 2; i++) {
        cudaFreeHost(offload->exchanges[i].ready);
        cudaFreeHost(offload->exchanges[i].input);
        cudaFreeHost(offload->exchanges[i].output);
    }
    cudaFreeHost(offload->choices);
    free(offload->pinned);
    free(offload);
}

bool offload_streams_any(const struct gpu *gpu)
{
    bool has_dense = gpu->offload && gpu->offload->exchanges->output_floats;
    return gpu->offload && gpu->launch.shape.rows > most_offloaded_rows(!has_dense);
}

void offload_start(struct pass *p)
{
    if (offload_streams_any(p->gpu))
        streaming_start(p, &p->gpu->offload->streaming);
}

static struct rows exchanged_input(const struct gpu *gpu, const struct op *op)
{
    return (struct rows){exchange_of(gpu, op)->input, ROUND_UP((size_t)op->weights->matrices->columns, PART_ROWS)};
}

void offload_hand_over(struct pass *p, const struct op *op)
{
    const struct exchange *exchange = exchange_of(p->gpu, op);
    struct recode_args input = pass_recoding(p, op->in, p->launch->shape.rows);
    input.to_floats = exchange->input, input.to_stride = (int)exchanged_input(p->gpu, op).stride;
    launch_recode(p->launch, &input);
    const struct route_args *route = &p->values[op->routing].route;
    const struct expert_cache *cache = own_op(p->gpu, op)->cache;
    launch_handoff(p->launch, &(struct handoff_args){route->count, route->used, route->chosen, route->tiles,
                                                     cache ? expert_cache_slots(cache) : NULL, p->gpu->offload->choices,
                                                     (volatile int32_t *)exchange->ready});
}

/* The CPU pads each part to whole panels, and the GPU further. */
static void fetch_results(struct pass *p, const struct op *op)
{
    const struct gpu_weights *weights = weights_of(p->gpu, op);
    const struct route_args *route = &p->values[op->routing].route;
    const float *from = exchange_of(p->gpu, op)->output;
    for (const struct panel_part *part = weights->panels; part < weights->panels + weights->panel_parts; part++) {
        int width = part->stack.panel_count * PANEL;
        launch_fetch(p->launch,
                     &(struct fetch_args){p->values[op->out].floats + part->first_column, from, width, weights->width,
                                          route->placed, p->gpu->offload->choices, route->used});
        from += width;
    }
}

void offload_product(struct pass *p, const struct op *op, const struct expert_rows *experts)
{
    const struct expert_cache *cache = own_op(p->gpu, op)->cache;
    if (offload_streams(p->gpu, op)) {
        streaming_multiply(p, &p->gpu->offload->streaming, op, experts);
    } else if (!op[-1].fused) {
        if (!experts)
            offload_hand_over(p, op);
        for (int i = 0; cache && i < 2; i++)
            pass_multiply(p, op + i, expert_cache_weights(cache, i), experts);
        steps_host_turn(p->gpu, op);
        fetch_results(p, op + op->fused);
    }
}

/* False if the stream ends without it, which takes a fault. */
static bool await_input(struct gpu *gpu, const struct exchange *exchange)
{
    enum { POLLS_FOR_EACH_QUERY = 1 << 16 };
    cudaError_t status = cudaErrorNotReady;
    for (unsigned polls = 1; !*exchange->ready && status == cudaErrorNotReady; polls++)
        if (polls % POLLS_FOR_EACH_QUERY == 0)
            status = cudaStreamQuery(gpu->launch.stream);
    return atomic_exchange(exchange->ready, 0) || gpu_note(gpu, status ? status : cudaErrorLaunchFailure);
}

void offload_compute(struct gpu *gpu, const struct op *op)
{
    struct offload *offload = gpu->offload;
    struct expert_cache *cache = own_op(gpu, op)->cache;
    int rows = gpu->running.step->row_count, used = value_of(gpu, op->routing)->fan_out;
    /* The host would only wait now, so it sees to the caches of the layers before and after. */
    if (offload->unattended)
        expert_cache_refresh(gpu, offload->unattended, offload->streaming.copies);
    if (cache)
        expert_cache_receive_next(cache, offload->caches);
    offload->unattended = NULL;
    if (!await_input(gpu, exchange_of(gpu, op)))
        return;
    if (cache) {
        gpu->expert_counts.uses += (uint64_t)(rows * used);
        gpu->expert_counts.hits += (uint64_t)expert_cache_note(cache, offload->choices, rows, used);
        if (offload->cache_count > 1)
            offload->unattended = cache;
        else /* the next wait is for this layer again, which is too late */
            expert_cache_refresh(gpu, cache, offload->streaming.copies);
    }
    offload_run(gpu->device.host, op, rows, exchanged_input(gpu, op), offload->choices,
                (struct rows){exchange_of(gpu, op)->output, (size_t)weights_of(gpu, op + op->fused)->width});
}
