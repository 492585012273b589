#include "backend/cuda/host_experts.h"

#include <stdio.h>
#include <stdlib.h>

#include "backend/cpu/cpu.h"
#include "base/log.h"

struct host_experts {
    struct backend *cpu;
    int layer_count, inner_width, widest_input;
    size_t own_arithmetic; /* the length of the device's, before these are named in it */
    void **pinned;
    size_t pinned_count, pinned_capacity;
    bool pinning_failed;

    struct host_exchange exchange;
    cudaEvent_t input_ready;

    size_t stack_bytes[STACK_ROLES]; /* the most of any layer */
    cudaStream_t copies;
    cudaEvent_t arrived[STACK_ROLES], used[STACK_ROLES];
};

static struct host_experts *open_host(struct device *device, struct error *err)
{
    struct backend *cpu = cpu_open(&(struct backend_options){.threads = device->threads}, err);
    if (!cpu)
        return NULL;
    struct host_experts *host = xcalloc(1, sizeof *host);
    *host = (struct host_experts){cpu, .own_arithmetic = strlen(device->base.arithmetic)};
    device_note(device, cudaStreamCreateWithFlags(&host->copies, cudaStreamNonBlocking));
    device_note(device, cudaEventCreateWithFlags(&host->input_ready, cudaEventDisableTiming));
    for (int role = 0; role < STACK_ROLES; role++) {
        device_note(device, cudaEventCreateWithFlags(&host->arrived[role], cudaEventDisableTiming));
        device_note(device, cudaEventCreateWithFlags(&host->used[role], cudaEventDisableTiming));
    }
    size_t length = strlen(device->base.description);
    snprintf(device->base.description + length, sizeof device->base.description - length, ", and the %.48s",
             cpu->description);
    device->base.streams_weights = true;
    return host;
}

static void pin(struct host_experts *host, const struct panel_stack *stack)
{
    if (!stack->rows || stack->paged || host->pinning_failed)
        return;
    host->pinning_failed =
        cudaHostRegister((void *)stack->panels, stack->bytes, cudaHostRegisterDefault) != cudaSuccess;
    if (host->pinning_failed) {
        log_warning("prompts will be slower, since experts could not be pinned in main memory: %s",
                    cudaGetErrorString(cudaGetLastError()));
        return;
    }
    host->pinned = xgrow(host->pinned, &host->pinned_capacity, host->pinned_count + 1, sizeof *host->pinned);
    host->pinned[host->pinned_count++] = (void *)stack->panels;
}

struct lent_experts *host_experts_add(struct device *device, const struct experts_spec *spec, struct error *err)
{
    if (!device->host_experts && !(device->host_experts = open_host(device, err)))
        return NULL;
    struct host_experts *host = device->host_experts;
    struct lent_experts *lent = lent_experts_load(host->cpu, spec, err);
    if (!lent)
        return NULL;
    for (enum stack_role role = 0; role < STACK_ROLES; role++) {
        struct panel_stack stack = lent_experts_stack(lent, role);
        pin(host, &stack);
        host->stack_bytes[role] = MAX(host->stack_bytes[role], stack.bytes + stack.scale_bytes);
        host->widest_input = MAX(host->widest_input, stack.columns);
    }
    host->inner_width = MAX(host->inner_width, ROUND_UP(spec->experts.down.columns, 32));
    snprintf(device->base.arithmetic + host->own_arithmetic, sizeof device->base.arithmetic - host->own_arithmetic,
             "+experts%dx%.20s", ++host->layer_count, host->cpu->arithmetic);
    return lent;
}

struct streaming_scratch host_experts_carve(const struct host_experts *host, const struct memory_plan *plan,
                                            int sorted_rows, struct carver *carver)
{
    struct streaming_scratch scratch = {0};
    if (!host || plan->max_rows <= MAX_CPU_EXPERT_ROWS)
        return scratch;
    for (int role = 0; role < STACK_ROLES; role++)
        scratch.stacks[role] = carve(carver, (int)DIVIDE_UP(host->stack_bytes[role], 1024), 1024 / sizeof(float));
    scratch.inner = carve(carver, sorted_rows, host->inner_width);
    scratch.codes = carve(carver, sorted_rows, DIVIDE_UP(host->widest_input, 4));
    scratch.scales = carve(carver, sorted_rows, DIVIDE_UP(host->widest_input, 16));
    return scratch;
}

static void *exchange_memory(struct device *device, size_t count, size_t size)
{
    void *memory = NULL;
    return device_note(device, cudaHostAlloc(&memory, count * size, cudaHostAllocMapped))
               ? memset(memory, 0, count * size)
               : NULL;
}

bool host_experts_reserve(struct device *device, struct error *err)
{
    struct host_experts *host = device->host_experts;
    if (!host || host->exchange.input)
        return true;
    size_t rows = MAX_CPU_EXPERT_ROWS, row_bytes = (size_t)device->widths.residual * sizeof(float);
    host->exchange.input = exchange_memory(device, rows, row_bytes);
    host->exchange.output = exchange_memory(device, rows * (size_t)device->widths.experts_used, row_bytes);
    host->exchange.choices = exchange_memory(device, rows * CHOICE_STRIDE, sizeof(struct expert_choice));
    return host->cpu->ops->reserve(host->cpu, &(struct memory_plan){.max_rows = MAX_CPU_EXPERT_ROWS}, err);
}

void host_experts_free(struct host_experts *host)
{
    if (!host)
        return;
    cudaStreamSynchronize(host->copies);
    cudaStreamDestroy(host->copies);
    cudaEventDestroy(host->input_ready);
    for (int role = 0; role < STACK_ROLES; role++) {
        cudaEventDestroy(host->arrived[role]);
        cudaEventDestroy(host->used[role]);
    }
    for (size_t i = 0; i < host->pinned_count; i++)
        cudaHostUnregister(host->pinned[i]);
    cudaFreeHost(host->exchange.input);
    cudaFreeHost(host->exchange.output);
    cudaFreeHost(host->exchange.choices);
    host->cpu->ops->close(host->cpu);
    free(host->pinned);
    free(host);
}

struct host_exchange host_experts_exchange(const struct host_experts *host)
{
    return host->exchange;
}

void host_experts_mark_input(struct device *device)
{
    device_note(device, cudaEventRecord(device->host_experts->input_ready, device->launch.stream));
}

void host_experts_compute(struct device *device, struct lent_experts *lent)
{
    const struct host_experts *host = device->host_experts;
    device_note(device, cudaEventSynchronize(host->input_ready));
    if (device_note(device, cudaGetLastError()) && device->fault == cudaSuccess) /* or the choices may be anything */
        lent_experts_run(lent, device->running.step->row_count, host->exchange.input, host->exchange.choices,
                         host->exchange.output, (size_t)device->widths.residual);
}

/* Once the kernels launched so far are done with the one that is there. */
static void send_stack(struct device *device, struct lent_experts *lent, enum stack_role role)
{
    const struct host_experts *host = device->host_experts;
    struct panel_stack stack = lent ? lent_experts_stack(lent, role) : (struct panel_stack){0};
    if (!stack.rows)
        return;
    if (stack.paged)
        lent_experts_fetch(lent, role);
    uint8_t *to = device->scratch.streaming.stacks[role];
    device_note(device, cudaEventRecord(host->used[role], device->launch.stream));
    device_note(device, cudaStreamWaitEvent(host->copies, host->used[role], 0));
    if (stack.row_scales)
        device_note(device, cudaMemcpyAsync(to + stack.bytes, stack.row_scales, stack.scale_bytes,
                                            cudaMemcpyHostToDevice, host->copies));
    device_note(device, cudaMemcpyAsync(to, stack.panels, stack.bytes, cudaMemcpyHostToDevice, host->copies));
    device_note(device, cudaEventRecord(host->arrived[role], host->copies));
}

void host_experts_start_streaming(struct device *device, struct lent_experts *first)
{
    for (enum stack_role role = 0; role < STACK_ROLES; role++)
        send_stack(device, first, role);
}

static struct panel_product_args product_of(const struct device *device, const struct route_args *route,
                                            struct panel_stack stack, enum stack_role role)
{
    const struct streaming_scratch *scratch = &device->scratch.streaming;
    const struct layout *layout = &layouts[stack.layout];
    int rows = device->launch.shape.rows, inner = device->host_experts->inner_width, outer = device->widths.residual;
    stack.panels = scratch->stacks[role];
    stack.row_scales = stack.row_scales ? (const float *)(stack.panels + stack.bytes) : NULL;
    struct panel_product_args args = {
        .stack = stack,
        .bits = layout->bits,
        .block = layout->block,
        .group = layout->group,
        .zero = layout->zero,
        .has_min = layout->has_min,
        .has_table = layout->table != NULL,
        .short_scales = layout->short_scales,
        .tiles = route->tiles,
        .rows = sorted_row_bound(rows, route->count, route->used),
        .tile_count = rows * route->used / PANEL_TILE_ROWS + route->count,
        .input = role == STACK_DOWN ? scratch->inner : device->scratch.expert_output,
        .output = role == STACK_DOWN ? device->scratch.expert_output : scratch->inner,
        .input_stride = role == STACK_DOWN ? inner : outer,
        .output_stride = role == STACK_DOWN ? outer : inner,
        .codes = scratch->codes,
        .scales = scratch->scales,
    };
    if (layout->table)
        memcpy(args.table, layout->table, sizeof args.table);
    return args;
}

void host_experts_stream(struct device *device, struct lent_experts *lent, struct lent_experts *next,
                         struct route_args route, const float *normed)
{
    route.width = PANEL_TILE_ROWS;
    launch_route(&device->launch, &route);
    launch_spread(&device->launch, &route, normed, device->scratch.expert_output, device->widths.residual);
    const struct panel_stack gate = lent_experts_stack(lent, STACK_GATE);
    for (enum stack_role role = 0; role < STACK_ROLES; role++) {
        struct panel_product_args args = product_of(device, &route, lent_experts_stack(lent, role), role);
        if (role == STACK_UP)
            args.delivery = gate.rows ? PANELS_GATED : PANELS_SQUARED_RELU;
        if (args.stack.rows) {
            device_note(device, cudaStreamWaitEvent(device->launch.stream, device->host_experts->arrived[role], 0));
            launch_panel_product(&device->launch, &args, role == STACK_UP && layouts[gate.layout].block == args.block);
        }
        send_stack(device, next, role);
    }
}
