#include "backend/cpu/offload.h"

#include "backend/cpu/pager.h"
#include "backend/cpu/product.h"

struct panel_stack offload_stack(const struct weights *weights, int index)
{
    const struct packed_matrix *matrix = &((const struct cpu_weights *)weights->loaded)->matrices[index];
    return (struct panel_stack){matrix->panels, matrix->row_scales,  matrix->biases, matrix->panel_bytes,
                                matrix->layout, matrix->panel_count, matrix->compact};
}

void offload_fetch(struct device *device, const struct weights *weights, int matrix)
{
    const struct cpu *cpu = (struct cpu *)device;
    for (int expert = 0; expert < weights->experts; expert++)
        pager_want(cpu->pager, &((const struct cpu_weights *)weights->loaded)->matrices[matrix], expert);
    pager_fetch(cpu->pager, cpu->pool);
}

struct offload_room {
    struct routing *routing;
    struct rows inner;
    struct input_slab *slabs;
};

/* A routing gets one more expert, which takes the choices that are left out. */
static struct offload_room carve_room(const struct graph *graph, const struct op *op, int rows, struct carver *carver)
{
    struct graph_value inner = graph->values[op->activated];
    int inner_rows = rows * MAX(inner.fan_out, 1);
    size_t bytes = product_slab_bytes(op->weights, rows);
    struct offload_room room = {.inner = carve_rows(carver, inner_rows, inner.width)};
    inner.experts++;
    if (op->routing)
        room.routing = routing_carve(&inner, rows, carver);
    if (op->activated)
        bytes = MAX(bytes, product_slab_bytes(op[1].weights, inner_rows));
    room.slabs = carve(carver, 1, bytes);
    return room;
}

size_t offload_bytes(const struct device *cpu)
{
    size_t most = 0;
    for (const struct op *op = cpu->graph->ops; op < cpu->graph->ops + cpu->graph->op_count; op++) {
        if (!op->weights || !op->weights->offloaded)
            continue;
        struct carver measure = {0};
        carve_room(cpu->graph, op, most_offloaded_rows(op->routing), &measure);
        most = MAX(most, measure.used);
        op += op->activated != NO_VALUE;
    }
    return most;
}

/* Returns how many pairs of a row and an expert there are to compute. They come first in the sorted order. */
static int sort_choices(struct routing *routing, int rows, int32_t *choices)
{
    int used = routing->fan_out, left_out = routing->experts - 1, pairs = 0;
    for (int pair = 0; pair < rows * used; pair++) {
        int expert = choices[pair / used * CHOICE_STRIDE + pair % used];
        routing->choices[pair] = expert < 0 ? left_out : expert;
        pairs += expert >= 0;
    }
    routing_sort(routing, rows);
    while (routing->chunk_count && routing->chunks[routing->chunk_count - 1].expert == left_out)
        routing->chunk_count--;
    for (int pair = 0; pair < rows * used; pair++)
        if (routing->choices[pair] != left_out)
            choices[pair / used * CHOICE_STRIDE + pair % used] = routing->places[pair];
    return pairs;
}

void offload_run(struct device *device, const struct op *op, int rows, struct rows input, int32_t *choices,
                 struct rows output)
{
    struct cpu *cpu = (struct cpu *)device;
    struct offload_room room = carve_room(device->graph, op, rows, &(struct carver){.base = cpu->offload_memory});
    int inner_rows = op->routing ? sort_choices(room.routing, rows, choices) : rows;
    int first = (int)(op - device->graph->ops);
    cpu->program = (struct program){first, first + 1 + (op->activated != NO_VALUE)}; /* that it reads ahead in */
    if (!inner_rows)
        return;
    product_run(cpu, (struct product){op, NULL, input, rows, room.routing, output, room.inner, .slabs = room.slabs});
    if (op->activated)
        product_run(cpu,
                    (struct product){op + 1, NULL, room.inner, inner_rows, room.routing, output, .slabs = room.slabs});
}
