#include "backend/cuda/offload.h"

#include <stdlib.h>

#include "backend/cuda/expert_cache.h"
#include "backend/cuda/streaming.h"
#include "base/log.h"

enum { MAX_PAIRS = MAX_OFFLOADED_ROWS * CHOICE_STRIDE };

struct offload {
    void **pinned;
    size_t pinned_count, pinned_capacity;
    bool pinning_failed;
    struct streaming streaming;
    struct expert_cache *caches;
    struct expert_cache *unattended; /* it has seen this step's choices, and has yet to act on them */

    /* Main memory that kernels read and write in place. Experts have their own, since they are chosen early. */
    struct exchange {
        size_t input_floats, output_floats;
        float *input, *output;
        cudaEvent_t input_ready;
    } exchanges[2];
    struct expert_choice *choices;
    uint8_t *hits; /* expert_tiles, then their sources */

    uint8_t *device_hits;
    int32_t hit_rows[MAX_PAIRS];
};

static struct exchange *exchange_of(const struct gpu *gpu, const struct op *op)
{
    return &gpu->offload->exchanges[op->routing != NO_VALUE];
}

static size_t hit_bytes(int pairs)
{
    return ROUND_UP(sizeof(struct expert_tiles) + (size_t)pairs * (sizeof(struct expert_tile) + sizeof(int32_t)), 16);
}

static struct offload *offload_new(struct gpu *gpu)
{
    struct offload *offload = xcalloc(1, sizeof *offload);
    streaming_open(gpu, &offload->streaming);
    for (int i = 0; i < 2; i++)
        gpu_note(gpu, cudaEventCreateWithFlags(&offload->exchanges[i].input_ready, cudaEventDisableTiming));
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
        add_panel_part(hosted, i, stack);
        if (!weights->paging_bytes)
            pin(offload, stack.panels, (size_t)(stack_of(weights) * stack.panel_count) * stack.panel_bytes);
    }
    streaming_add(gpu, &offload->streaming, op);

    size_t rows = op->routing ? MAX_OFFLOADED_ROWS : MAX_OFFLOADED_DENSE_ROWS;
    size_t fan_out = (size_t)MAX(value_of(gpu, op->routing)->fan_out, 1);
    struct exchange *exchange = exchange_of(gpu, op);
    if (!op[-1].fused)
        exchange->input_floats = MAX(exchange->input_floats, rows * ROUND_UP(weights->matrices->columns, PART_ROWS));
    if (op->out)
        exchange->output_floats = MAX(exchange->output_floats, rows * fan_out * (size_t)hosted->width);
    if (!op[-1].fused || !weights->cached_experts)
        return true;
    return (own_op(gpu, op - 1)->cache = expert_cache_new(gpu, op - 1, &offload->caches, err));
}

void offload_plan_scratch(struct gpu *gpu, const struct memory_plan *plan, struct scratch_plan *scratch)
{
    struct offload *offload = gpu->offload;
    if (!offload)
        return;
    streaming_plan_scratch(&offload->streaming, plan, scratch);
    scratch_for_all(scratch, (struct scratch_buffer){&offload->device_hits, hit_bytes(MAX_PAIRS), 0});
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
    }
    offload->choices = exchange_memory(gpu, MAX_PAIRS * sizeof *offload->choices);
    offload->hits = exchange_memory(gpu, hit_bytes(MAX_PAIRS));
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
        cudaEventDestroy(offload->exchanges[i].input_ready);
        cudaFreeHost(offload->exchanges[i].input);
        cudaFreeHost(offload->exchanges[i].output);
    }
    cudaFreeHost(offload->choices);
    cudaFreeHost(offload->hits);
    free(offload->pinned);
    free(offload);
}

void offload_start(struct pass *p)
{
    streaming_start(p, &p->gpu->offload->streaming);
}

static struct rows exchanged_input(const struct gpu *gpu, const struct op *op)
{
    return (struct rows){exchange_of(gpu, op)->input, ROUND_UP((size_t)op->weights->matrices->columns, PART_ROWS)};
}

static void send_input(struct pass *p, const struct op *op)
{
    struct recode_args args = pass_recoding(p, op->in, p->gpu->running.step->row_count);
    args.to_floats = exchange_of(p->gpu, op)->input, args.to_stride = (int)exchanged_input(p->gpu, op).stride;
    launch_recode(p->launch, &args);
}

void offload_choose(struct pass *p, const struct op *experts, struct route_args *route)
{
    send_input(p, experts);
    route->chosen = route->placed = p->gpu->offload->choices;
    launch_choose(p->launch, route);
    gpu_note(p->gpu, cudaEventRecord(exchange_of(p->gpu, experts)->input_ready, p->launch->stream));
}

/* The host has nothing else to do here, so it also starts an earlier layer's uploads. False after a fault, when the
 * choices may be anything. */
static bool await_input(struct gpu *gpu, const struct op *op)
{
    struct offload *offload = gpu->offload;
    if (offload->unattended)
        expert_cache_refresh(gpu, offload->unattended, offload->streaming.copies);
    offload->unattended = NULL;
    gpu_note(gpu, cudaEventSynchronize(exchange_of(gpu, op)->input_ready));
    return gpu_note(gpu, cudaGetLastError()) && gpu->fault == cudaSuccess;
}

/* The CPU pads each part to whole panels, and the GPU further, with zeros. */
static void fetch_results(struct pass *p, const struct op *op, int first_row, int rows)
{
    const struct gpu_weights *weights = weights_of(p->gpu, op);
    const float *from = exchange_of(p->gpu, op)->output;
    float *to = p->values[op->out].floats + (size_t)first_row * (size_t)weights->width;
    for (const struct panel_part *part = weights->panels; part < weights->panels + weights->panel_parts; part++) {
        int columns = part->stack.panel_count * PANEL, size = sizeof(float);
        launch_move(p->launch, &(struct move_args){to + part->first_column, from, rows, columns * size,
                                                   (ROUND_UP(columns, PART_ROWS) - columns) * size,
                                                   weights->width * size, weights->width * size});
        from += columns;
    }
}

/* Starts the cached experts, and takes them out of the choices. Returns their rows, which come first in the result. */
static int start_cached_experts(struct pass *p, const struct op *up, int rows, int used)
{
    struct offload *offload = p->gpu->offload;
    struct expert_cache *cache = offload->unattended = own_op(p->gpu, up)->cache;
    size_t sources_at = sizeof(struct expert_tiles) + (size_t)(rows * used) * sizeof(struct expert_tile);
    struct expert_tiles *tiles = (struct expert_tiles *)offload->hits;
    int hits = expert_cache_take(cache, (struct cached_rows){offload->choices, rows, used, tiles,
                                                             (int32_t *)(offload->hits + sources_at),
                                                             offload->hit_rows});
    p->gpu->expert_counts.uses += (uint64_t)(rows * used), p->gpu->expert_counts.hits += (uint64_t)hits;
    if (!hits)
        return 0;
    launch_move(p->launch,
                &(struct move_args){offload->device_hits, offload->hits, 1, .bytes = (int)hit_bytes(rows * used)});
    struct expert_rows experts = {(const struct expert_tiles *)offload->device_hits,
                                  (const int32_t *)(offload->device_hits + sources_at),
                                  hits,
                                  FEW_PANEL_ROWS,
                                  tiles->count,
                                  tiles->count};
    for (int i = 0; i < 2; i++)
        pass_multiply(p, up + i, expert_cache_weights(cache, i), &experts);
    return hits;
}

static void compute_on_cpu(struct pass *p, const struct op *op)
{
    struct gpu *gpu = p->gpu;
    struct offload *offload = gpu->offload;
    const struct op *last = op + op->fused;
    int rows = gpu->running.step->row_count, used = value_of(gpu, op->routing)->fan_out;
    if (!op->routing) {
        send_input(p, op);
        gpu_note(gpu, cudaEventRecord(exchange_of(gpu, op)->input_ready, p->launch->stream));
    }
    if (!await_input(gpu, op))
        return;
    int hits = own_op(gpu, op)->cache ? start_cached_experts(p, op, rows, used) : 0;
    offload_run(gpu->device.host, op, rows, exchanged_input(gpu, op), offload->choices,
                (struct rows){exchange_of(gpu, op)->output, (size_t)weights_of(gpu, last)->width});
    for (int pair = 0; hits && pair < rows * used; pair++) {
        int32_t *index = &offload->choices[pair / used * CHOICE_STRIDE + pair % used].index;
        *index = *index == NO_EXPERT ? offload->hit_rows[pair] : hits + *index;
    }
    if (hits < rows * MAX(used, 1))
        fetch_results(p, last, hits, rows * MAX(used, 1) - hits);
}

void offload_product(struct pass *p, const struct op *op, const struct expert_rows *experts)
{
    if (offload_streams(p->gpu, op))
        streaming_multiply(p, &p->gpu->offload->streaming, op, experts);
    else if (!op[-1].fused)
        compute_on_cpu(p, op);
}
