/* The choice of experts, and the lists by which products find their rows. */
#include "backend/vulkan/record.h"

bool is_sorted(const struct recorder *r, int routing)
{
    return rows_now(r, routing) > value_of(r->v, routing)->experts;
}

int staged_rows(const struct vulkan *v)
{
    return v->path == PATH_MATRIX ? MATRIX_ROWS : STAGED_ROWS;
}

int most_tiles(const struct graph_value *routing, int pairs, int tile_rows)
{
    return (pairs + MIN(pairs, routing->experts) * (tile_rows - 1)) / tile_rows;
}

struct routing_lists carve_routing(const struct vulkan *v, int value, const struct memory_plan *plan,
                                   struct carver *carver)
{
    int pairs = rows_at_most(v, value, plan);
    struct routing_lists lists = {.choices = carve_address(carver, (size_t)pairs, sizeof(int32_t))};
    lists.weights = carve_address(carver, 2 * (size_t)pairs, sizeof(float));
    for (size_t i = 0; i < COUNT_OF(lists.tiles); i++)
        lists.tiles[i] =
            carve_address(carver, (size_t)most_tiles(value_of(v, value), pairs, TILE_ROWS), 4 * sizeof(int32_t));
    lists.order = carve_address(carver, (size_t)pairs, sizeof(int32_t));
    return lists;
}

struct routing_lists routing_lists_of(const struct vulkan *v, int value)
{
    struct carver carver = {.base = (void *)(uintptr_t)address_of(v, v->values[value].floats)};
    return carve_routing(v, value, &v->device.plan, &carver);
}

static void record_route(struct recorder *r, const struct op *op)
{
    const struct route_op *route = &op->route;
    const struct graph_value *routing = value_of(r->v, op->out);
    struct routing_lists lists = routing_lists_of(r->v, op->out);
    struct route_args args = {
        .logits = view_of_column(r->v, op->in, route->logits, routing->experts),
        .shared_gates = route->shared_gated ? view_of_column(r->v, op->in, route->shared_gate, 1).at : 0,
        .choice_bias = vector_address(route->choice_bias),
        .expert_scales = vector_address(route->expert_scales),
        .choices = lists.choices,
        .weights = lists.weights,
        .chosen = routing->fan_out,
        .sigmoid_scoring = route->scoring == SCORING_SIGMOID,
        .normalizes = route->normalize,
        .scale = route->scale,
    };
    struct kernel kernel = {&shader_route, {[THREADS] = ROW_THREADS}};
    record_launch(r, &kernel, args, rows_now(r, op->in));
    if (!is_sorted(r, op->out))
        return;
    int pairs = rows_now(r, op->out);
    struct sort_args sort = {
        .choices = lists.choices,
        .order = lists.order,
        .tiles = {lists.tiles[0], lists.tiles[1]},
        .tile_rows = {TILE_ROWS, staged_rows(r->v)},
        .tile_counts = {most_tiles(routing, pairs, TILE_ROWS), most_tiles(routing, pairs, staged_rows(r->v))},
        .pairs = pairs,
        .experts = routing->experts,
    };
    kernel.shader = &shader_sort_pairs;
    record_barrier(r);
    record_launch(r, &kernel, sort, 1);
}

const struct vulkan_op vulkan_route = {.record = record_route};
