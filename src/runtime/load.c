/* Puts a graph on its devices, and names the result. */
#include <stdio.h>
#include <string.h>

#include "runtime/internal.h"
#include "runtime/moves.h"

static bool check_ops(const struct runtime *runtime, struct error *err)
{
    for (const struct op *op = runtime->graph.ops; op < runtime->graph.ops + runtime->graph.op_count; op++) {
        const struct device *device = runtime->members[op->device].device;
        if (!device->ops->supports(device, op, err))
            return false;
    }
    return true;
}

static bool load_weights(struct runtime *runtime, struct weights *weights, struct error *err)
{
    struct device *device = runtime->members[weights->device].device;
    if (!(weights->loaded = device->ops->load_weights(device, weights, err)))
        return false;
    /* Reading one row brings its neighbours back into memory, so some may have outlasted their own release. */
    for (const struct matrix_source *source = weights->matrices; source < weights->matrices + weights->count; source++)
        if (source->release_rows)
            source->release_rows(source, 0, source->rows);
    return true;
}

static bool load_vectors(struct device *device, struct op *op, struct error *err)
{
    struct vector *vectors[MAX_OP_VECTORS];
    for (int i = 0, count = op_vectors(op, vectors); i < count; i++)
        if (!(vectors[i]->values = device->ops->load_vector(device, *vectors[i], err)))
            return false;
    return true;
}

static bool compile_program(struct runtime *runtime, enum program_id id, struct error *err)
{
    struct program program = runtime->graph.programs[id];
    for (struct program stretch = {.end = program.first}; stretch.end < program.end;) {
        stretch = runtime_stretch(&runtime->graph, program, stretch.end);
        struct device *device = runtime->members[runtime->graph.ops[stretch.first].device].device;
        runtime->members[device->index].runs_ops = true;
        runtime->split[id] |= device->index != MAIN_DEVICE || stretch.end < program.end;
        for (struct op *op = runtime->graph.ops + stretch.first; op < runtime->graph.ops + stretch.end; op++) {
            runtime->has_windows[id] |= op->pool && op->pool->kind == POOL_WINDOW_KV;
            if (!load_vectors(device, op, err))
                return false;
        }
        if (!device->ops->compile(device, stretch, err))
            return false;
    }
    return true;
}

static int layer_count(const struct graph *graph, int device, bool (*counts)(const struct weights *))
{
    int count = 0, last = -1;
    for (int i = 0; i < graph->weights_count; i++) {
        const struct weights *weights = graph->weights[i];
        if (weights->device == device && counts(weights) && weights->layer != last)
            count++, last = weights->layer;
    }
    return count;
}

static bool is_resident(const struct weights *weights)
{
    return !weights->offloaded;
}

static bool is_offloaded_experts(const struct weights *weights)
{
    return weights->offloaded && weights->experts;
}

static bool is_offloaded_floats(const struct weights *weights)
{
    return weights->offloaded && !weights_are_coded(weights);
}

/* The CPU and a GPU round floats differently, so where those run is a part of the arithmetic. */
static void describe_host(struct backend *backend, const struct graph *graph, const struct device *host)
{
    int offloaded =
        layer_count(graph, host->index, backend->can.cpu_products ? is_offloaded_floats : is_offloaded_experts);
    int moved = layer_count(graph, host->index, is_resident);
    char *end = backend->arithmetic + strlen(backend->arithmetic);
    /* Experts have no keys, so the width of those, which ends the CPU's name, is left out. */
    const char *kv = strstr(host->arithmetic, "-kv");
    int products = (int)MIN(kv ? (size_t)(kv - host->arithmetic) : strlen(host->arithmetic), 12);
    if (layer_count(graph, host->index, is_offloaded_experts))
        backend->can.step_rows = STREAMED_STEP_ROWS;
    if (offloaded)
        end += snprintf(end, 34, "+experts%dx%.*s", offloaded, products, host->arithmetic);
    if (moved) {
        snprintf(end, 30, "+%dx%.16s", moved, host->arithmetic);
        backend->name = strcmp(backend->name, "cuda") ? "vulkan+cpu" : "cuda+cpu";
        backend->weight_bytes += host->weight_bytes;
    }
    size_t length = MIN(strlen(backend->description), 100);
    snprintf(backend->description + length, sizeof backend->description - length, ", and the %.48s", host->description);
}

/* Cards of one kind give one card's bits, and their shares of a slot lie as on one. But each has its own ring for
 * sliding windows, and layers on the CPU need no longer be the first. */
static void describe_cards(struct backend *backend, const struct graph *graph)
{
    const struct device *main = backend->device;
    bool differs = backend->has_windows || (main->host && layer_count(graph, main->host->index, is_resident));
    uint64_t split = 0;
    for (const struct device *card = main->next_card; card; card = card->next_card) {
        differs |= strcmp(card->arithmetic, main->arithmetic) != 0;
        for (const char *letter = card->arithmetic; *letter; letter++)
            split = sample_mix(split + (uint64_t)*letter);
        backend->weight_bytes += card->weight_bytes;
    }
    for (int i = 0; i < graph->op_count; i++)
        split = sample_mix(split + (uint64_t)graph->ops[i].device);
    if (differs)
        snprintf(backend->arithmetic + strlen(backend->arithmetic), 16, "+cards%08x", (unsigned)split);
    snprintf(backend->description, sizeof backend->description, "%.80s, on %d cards", main->description,
             graph->other_cards + 1);
}

static void describe(struct backend *backend, const struct graph *graph)
{
    const struct device *device = backend->device;
    backend->name = device->name;
    backend->can = device->can;
    backend->weight_bytes = device->weight_bytes;
    snprintf(backend->description, sizeof backend->description, "%s", device->description);
    snprintf(backend->arithmetic, sizeof backend->arithmetic, "%.48s", device->arithmetic);
    if (device->next_card)
        describe_cards(backend, graph);
    if (device->host)
        describe_host(backend, graph, device->host);
}

bool runtime_load(struct runtime *runtime, struct error *err)
{
    if (!check_ops(runtime, err))
        return false;
    for (int i = 0; i < runtime->graph.weights_count; i++)
        if (!load_weights(runtime, runtime->graph.weights[i], err))
            return false;
    for (enum program_id id = 0; id < PROGRAM_COUNT; id++)
        if (!compile_program(runtime, id, err))
            return false;
    slots_measure(runtime);
    runtime->part_rows = pipeline_part_rows(&runtime->graph);
    describe(&runtime->backend, &runtime->graph);
    runtime->backend.can.leaves = leaves_can_run(runtime);
    /* Otherwise the host takes part in each step, which is over by the time that it has been submitted. */
    runtime->backend.can.overlaps &=
        runtime->member_count == 1 && !runtime->split[PROGRAM_STEP] && !runtime->split[PROGRAM_DRAFT];
    return true;
}
