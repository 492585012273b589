#include "backend/cuda/memory.h"

#include "backend/cuda/host_experts.h"
#include "backend/cuda/steps.h"
#include "backend/cuda/upload.h"

enum { WIDEST_TILE = 256, PARTIAL_FLOATS = 48 << 20 };
enum { SPARE_TILES = 2048 }; /* a product's thread block reads its first before it knows the count */

static int output_capacity(const struct memory_plan *plan)
{
    return MAX(plan->max_outputs, batch_bucket(MIN(plan->max_outputs, MAX_GRAPH_ROWS)));
}

/* Sets the device's scratch pointers for memory at `base`, and returns the bytes that they take. */
static size_t lay_out_scratch(struct device *device, const struct memory_plan *plan, void *base)
{
    const struct scratch_widths *widths = &device->widths;
    int rows = ROUND_UP(plan->max_rows, WIDEST_TILE), outputs = output_capacity(plan);
    device->sizes.partial_rows = widths->partial ? MIN(rows, MAX(PARTIAL_FLOATS / widths->partial, MAX_GRAPH_ROWS)) : 0;

    struct carver carver = {(uintptr_t)base, 0};
    struct scratch *s = &device->scratch;
    s->memory = base;
    s->residual = carve(&carver, rows, widths->residual);
    s->update = carve(&carver, MAX(rows, MAX_SEGMENTS * MIN(rows, MAX_SEGMENTED_ROWS)), widths->residual);
    s->projected = carve(&carver, rows, widths->projected);
    s->prepared = carve(&carver, rows + plan->log_rows, widths->prepared);
    s->scanned = carve(&carver, rows + plan->log_rows, widths->scanned);
    s->queries = carve(&carver, rows, widths->queries);
    s->partials = carve(&carver, device->sizes.partial_rows, widths->partial);
    s->logits = carve(&carver, outputs, widths->logits);
    s->scores = carve(&carver, outputs, widths->logits);
    s->maxima = carve(&carver, outputs, 2 * DIVIDE_UP(widths->logits, SCORE_RUN));
    s->hidden = carve(&carver, outputs, widths->residual);
    int sorted_rows = sorted_row_bound(rows, widths->experts, widths->experts_used) + WIDEST_TILE;
    s->expert_output = carve(&carver, sorted_rows, widths->expert_output);
    s->coefficients = carve(&carver, rows, widths->coefficients);
    s->streaming = host_experts_carve(device->host_experts, plan, sorted_rows, &carver);
    s->chosen = carve(&carver, rows, CHOICE_STRIDE * sizeof *s->chosen / sizeof(float));
    s->placed = carve(&carver, rows, CHOICE_STRIDE * sizeof *s->placed / sizeof(float));
    s->expert_tiles = carve(&carver, sorted_rows / 8 + SPARE_TILES, sizeof(struct expert_tile) / sizeof(float));
    for (int i = 0; i < device->input_count; i++) {
        struct input_buffer *input = &device->inputs[i];
        int capacity = input->use == INPUT_SORTED || input->use == INPUT_SORTED_INNER ? sorted_rows : rows;
        input->rows =
            (struct activations){carve(&carver, capacity, ROUND_UP(input->width, BLOCK_COLUMNS) / 2), capacity};
    }
    return carver.bytes;
}

size_t memory_free_bytes(struct backend *backend)
{
    struct device *device = (struct device *)backend;
    return device_free_bytes(device) + device->reserved_bytes;
}

size_t memory_scratch_bytes(struct backend *backend, const struct memory_plan *plan)
{
    struct device trial = *(struct device *)backend;
    return lay_out_scratch(&trial, plan, NULL);
}

void memory_release(struct device *device)
{
    steps_forget_graphs(device);
    cudaFree(device->scratch.memory);
    cudaFreeHost(device->results);
    device->memory_used -= device->reserved_bytes;
    device->reserved_bytes = 0;
    device->scratch = (struct scratch){0};
    device->results = NULL;
}

bool memory_reserve(struct backend *backend, const struct memory_plan *plan, struct error *err)
{
    struct device *device = (struct device *)backend;
    upload_finish(device);
    memory_release(device);

    size_t scratch_bytes = memory_scratch_bytes(backend, plan);
    size_t page_bytes = (size_t)plan->pages * backend->slot_bytes[SLOT_PAGE];
    size_t state_bytes = (size_t)plan->states * backend->slot_bytes[SLOT_STATE];
    size_t bytes = scratch_bytes + page_bytes + state_bytes + (size_t)plan->log_rows * backend->log_row_bytes;
    uint8_t *memory = device_allocate(device, bytes, "the context", err);
    if (!memory)
        return false;
    device->reserved_bytes = bytes;
    lay_out_scratch(device, plan, memory);
    device->slots[SLOT_PAGE] = memory + scratch_bytes;
    device->slots[SLOT_STATE] = memory + scratch_bytes + page_bytes;
    device->log = device->slots[SLOT_STATE] + state_bytes;
    device_note(device, cudaMemsetAsync(memory, 0, scratch_bytes, device->launch.stream));
    size_t result_bytes = (size_t)MAX(output_capacity(plan), 1) * sizeof *device->results;
    device_note(device, cudaHostAlloc((void **)&device->results, result_bytes, cudaHostAllocMapped));
    return host_experts_reserve(device, err) && device_check(device, "reserving memory", err);
}

static uint8_t *slot_address(const struct device *device, enum slot_kind kind, int slot)
{
    return device->slots[kind] + (size_t)slot * device->base.slot_bytes[kind];
}

static void move_slot(struct device *device, enum slot_kind kind, void *to, const void *from, enum cudaMemcpyKind way)
{
    device_note(device, cudaMemcpyAsync(to, from, device->base.slot_bytes[kind], way, device->launch.stream));
    if (way != cudaMemcpyDeviceToDevice)
        device_note(device, cudaStreamSynchronize(device->launch.stream));
}

void memory_copy_slot(struct backend *backend, enum slot_kind kind, int to, int from)
{
    struct device *device = (struct device *)backend;
    move_slot(device, kind, slot_address(device, kind, to), slot_address(device, kind, from), cudaMemcpyDeviceToDevice);
}

void memory_read_slot(struct backend *backend, enum slot_kind kind, int slot, void *bytes)
{
    struct device *device = (struct device *)backend;
    move_slot(device, kind, bytes, slot_address(device, kind, slot), cudaMemcpyDeviceToHost);
}

void memory_write_slot(struct backend *backend, enum slot_kind kind, int slot, const void *bytes)
{
    struct device *device = (struct device *)backend;
    move_slot(device, kind, slot_address(device, kind, slot), bytes, cudaMemcpyHostToDevice);
}
