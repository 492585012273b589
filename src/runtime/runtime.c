#include <assert.h>
#include <stdlib.h>

#include "backend/cpu/cpu.h"
#include "base/turns.h"
#include "runtime/internal.h"

/* A GPU's step cannot pause, so this is about as long as the engine lets a step be beside other models. */
static struct turns gpu_turns = TURNS_WITH_QUANTUM(0.04);

static void close_runtime(struct backend *backend)
{
    struct runtime *runtime = runtime_of(backend);
    if (!backend->device->can.host_memory) /* the CPU's tenant is its pool's */
        tenant_free(backend->tenant);
    for (int i = 0; i < runtime->member_count; i++) { /* a GPU first, since it has pinned the CPU's memory */
        runtime->members[i].device->ops->close(runtime->members[i].device);
        windows_free(&runtime->members[i].windows);
    }
    graph_free(&runtime->graph);
    free(runtime->holders);
    free(runtime->leaf_tables);
    free(runtime);
}

struct program runtime_stretch(const struct graph *graph, struct program program, int first)
{
    struct program stretch = {first, first};
    while (stretch.end < program.end && graph->ops[stretch.end].device == graph->ops[first].device)
        if (graph->ops[stretch.end++].pauses)
            break;
    return stretch;
}

static void encode_on(const struct runtime *runtime, struct member *member, struct program stretch)
{
    if (runtime->has_windows[runtime->program])
        windows_map(&member->windows, runtime->step);
    member->device->ops->encode(member->device, runtime->step, stretch);
}

static void encode(struct backend *backend, struct step *step, enum program_id program)
{
    struct runtime *runtime = runtime_of(backend);
    const struct memory_plan *plan = &backend->device->plan;
    assert(step->row_count <= plan->max_rows && step->span_count <= plan->max_spans &&
           step->output_count <= plan->max_outputs);
    assert(backend->can.overlaps || !(step->queued || step->samples_late));
    leaves_map(runtime, step);
    runtime->step = step;
    runtime->program = program;
    if (!runtime->split[program])
        encode_on(runtime, &runtime->members[MAIN_DEVICE], runtime->graph.programs[program]);
}

static void carry_value(struct runtime *runtime, int value, int to, int rows)
{
    struct device *source = runtime->members[runtime->holders[value]].device, *target = runtime->members[to].device;
    struct rows from = source->ops->rows_of(source, value), into = target->ops->rows_of(target, value);
    struct transfer transfer = {
        .to = into.values,
        .from = from.values,
        .bytes = (size_t)runtime->graph.values[value].width * sizeof(float),
        .count = (size_t)rows,
        .to_stride = into.stride * sizeof(float),
        .from_stride = from.stride * sizeof(float),
        .with_host = true,
        .peer = source->can.host_memory || target->can.host_memory ? NULL : source,
    };
    transfer.padding = target->can.host_memory ? 0 : transfer.to_stride - transfer.bytes;
    struct device *gpu = target->can.host_memory ? source : target;
    gpu->ops->copy(gpu, transfer);
    runtime->holders[value] = to;
}

void runtime_carry_inputs(struct runtime *runtime, struct program stretch, int rows)
{
    for (const struct op *op = runtime->graph.ops + stretch.first; op < runtime->graph.ops + stretch.end; op++) {
        for (size_t i = 0; i < COUNT_OF(op->inputs); i++)
            if (op->inputs[i] && runtime->holders[op->inputs[i]] != op->device)
                carry_value(runtime, op->inputs[i], op->device, rows);
        for (size_t i = 0; i < COUNT_OF(op->outputs); i++)
            runtime->holders[op->outputs[i]] = op->device;
    }
}

static bool start_stretch(struct runtime *runtime, struct program stretch, struct error *err)
{
    struct member *member = &runtime->members[runtime->graph.ops[stretch.first].device];
    runtime_carry_inputs(runtime, stretch, runtime->step->row_count);
    encode_on(runtime, member, stretch);
    return member->device->ops->submit(member->device, err);
}

static bool await_stretch(const struct runtime *runtime, struct program stretch, struct error *err)
{
    struct device *device = runtime->members[runtime->graph.ops[stretch.first].device].device;
    return device->ops->await(device, err);
}

/* A look-up of n-grams reads only tokens, so the host does it while a GPU runs the stretch before. */
static bool is_look_up(const struct graph *graph, struct program stretch)
{
    return stretch.end == stretch.first + 1 && graph->ops[stretch.first].kind == OP_NGRAMS;
}

/* Each stretch needs the one before, so the whole step runs here. */
static bool run_stretches(struct runtime *runtime, struct error *err)
{
    const struct step *step = runtime->step;
    if (runtime->program == PROGRAM_STEP && runtime->part_rows && step->row_count > runtime->part_rows &&
        !step->leaf_count)
        return pipeline_run(runtime, err);
    struct program program = runtime->graph.programs[runtime->program];
    for (struct program stretch = {.end = program.first}; stretch.end < program.end;) {
        if (runtime->backend.abandoned)
            return failure_as(err, ERROR_INTERRUPTED, "the step was abandoned");
        if (stretch.end && runtime->graph.ops[stretch.end - 1].pauses && tenant_is_wanted(runtime->backend.tenant))
            tenant_yield(runtime->backend.tenant);
        stretch = runtime_stretch(&runtime->graph, program, stretch.end);
        if (!start_stretch(runtime, stretch, err))
            return false;
        struct program next = runtime_stretch(&runtime->graph, program, stretch.end);
        bool overlaps = is_look_up(&runtime->graph, next);
        bool looked_up = !overlaps || (start_stretch(runtime, next, err) && await_stretch(runtime, next, err));
        if (!await_stretch(runtime, stretch, err) || !looked_up)
            return false;
        stretch = overlaps ? next : stretch;
    }
    return true;
}

static bool start_step(struct backend *backend, struct error *err)
{
    struct runtime *runtime = runtime_of(backend);
    int windowed = runtime->has_windows[runtime->program] ? runtime->member_count : 0;
    for (int i = 0; i < windowed; i++)
        windows_before_step(&runtime->members[i].windows, runtime->step);
    runtime->running = !runtime->split[runtime->program];
    if (!(runtime->running ? backend->device->ops->submit(backend->device, err) : run_stretches(runtime, err)))
        return false;
    for (int i = 0; i < windowed; i++)
        windows_after_step(&runtime->members[i].windows, runtime->step);
    return true;
}

static void retire(struct runtime *runtime, int steps)
{
    for (runtime->unawaited -= steps; steps; steps--)
        tenant_leave(runtime->backend.tenant);
}

static bool submit(struct backend *backend, struct error *err)
{
    struct runtime *runtime = runtime_of(backend);
    tenant_enter(backend->tenant);
    runtime->unawaited++;
    bool started = start_step(backend, err);
    if (!started)
        retire(runtime, runtime->unawaited);
    return started;
}

static bool await(struct backend *backend, struct error *err)
{
    struct runtime *runtime = runtime_of(backend);
    bool done = !runtime->running || backend->device->ops->await(backend->device, err);
    retire(runtime, done ? 1 : runtime->unawaited);
    return done;
}

static const struct backend_ops operations = {
    .close = close_runtime,
    .free_bytes = slots_free_bytes,
    .scratch_bytes = slots_scratch_bytes,
    .reserve = slots_reserve,
    .encode = encode,
    .submit = submit,
    .await = await,
    .keep_leaf = leaves_keep,
    .copy_slot = slots_copy,
    .read_slot = slots_read,
    .write_slot = slots_write,
    .pin = slots_pin,
    .unpin = slots_unpin,
    .start_read = slots_start_read,
    .start_write = slots_start_write,
    .finish_copies = slots_finish_copies,
};

static void add_member(struct runtime *runtime, struct device *device)
{
    device->graph = &runtime->graph;
    device->index = runtime->member_count++;
    runtime->members[device->index].device = device;
}

static void hand_back_offloaded(struct runtime *runtime)
{
    for (const struct op *op = runtime->graph.ops; op < runtime->graph.ops + runtime->graph.op_count; op++)
        if (op->weights && op->weights->offloaded && runtime->backend.device->can.reads_main_memory)
            op->weights->device = op->device;
}

static bool open_host(struct runtime *runtime, const struct backend_options *options, struct error *err)
{
    bool needed = false;
    for (int i = 0; i < runtime->graph.weights_count; i++)
        needed |= runtime->graph.weights[i]->device == host_device(&runtime->graph);
    for (int i = 0; i < runtime->graph.op_count; i++)
        needed |= runtime->graph.ops[i].device == host_device(&runtime->graph);
    if (!needed)
        return true;
    struct backend_options own = {.threads = options->threads, .kv_bits = options->kv_bits, .shared = options->shared};
    struct device *host = cpu_open(&own, err);
    for (struct device *card = runtime->backend.device; card; card = card->next_card)
        card->host = host;
    if (host)
        add_member(runtime, host);
    return host;
}

struct backend *runtime_open(struct device *device, struct graph *graph, const struct backend_options *options,
                             struct error *err)
{
    struct runtime *runtime = xcalloc(1, sizeof *runtime);
    runtime->backend = (struct backend){.ops = &operations, .device = device};
    if (options->shared)
        runtime->backend.tenant = device->can.host_memory ? cpu_tenant(device) : tenant_new(&gpu_turns);
    runtime->graph = *graph;
    runtime->holders = xcalloc((size_t)graph->value_count, sizeof *runtime->holders);
    *graph = (struct graph){0};
    add_member(runtime, device);
    for (struct device *card = device->next_card; card; card = card->next_card)
        add_member(runtime, card);
    assert(runtime->member_count == host_device(&runtime->graph));
    hand_back_offloaded(runtime);
    if (open_host(runtime, options, err) && runtime_load(runtime, err))
        return &runtime->backend;
    close_runtime(&runtime->backend);
    return NULL;
}
