/* A mixture of experts: choosing them, and adding up their results. */
#include <string.h>

#include "backend/cpu/maths.h"
#include "backend/cpu/product.h"

struct routing *routing_carve(const struct graph_value *routed, int rows, struct carver *carver)
{
    size_t pairs = (size_t)rows * (size_t)routed->fan_out;
    struct routing *place = carve(carver, 1, sizeof *place), routing = {routed->experts, .fan_out = routed->fan_out};
    routing.choices = carve(carver, pairs, sizeof(int));
    routing.weights = carve(carver, pairs + (size_t)rows, sizeof(float));
    routing.places = carve(carver, pairs, sizeof(int));
    routing.sources = carve(carver, pairs, sizeof(int));
    routing.starts = carve(carver, (size_t)routed->experts, sizeof(int));
    routing.chunks = carve(carver, pairs, sizeof(struct chunk));
    return carver->base ? memcpy(place, &routing, sizeof routing) : NULL;
}

void routing_sort(struct routing *routing, int rows)
{
    int *starts = memset(routing->starts, 0, (size_t)routing->experts * sizeof *starts);
    for (int pair = 0; pair < rows * routing->fan_out; pair++)
        starts[routing->choices[pair]]++;
    for (int expert = 0, end = 0; expert < routing->experts; expert++) {
        int first = end;
        end += starts[expert];
        for (starts[expert] = first; first < end; first += MAX_CHUNK_ROWS)
            routing->chunks[routing->chunk_count++] = (struct chunk){first, MIN(MAX_CHUNK_ROWS, end - first), expert};
    }
    for (int pair = 0; pair < rows * routing->fan_out; pair++) {
        routing->places[pair] = starts[routing->choices[pair]]++;
        routing->sources[routing->places[pair]] = pair / routing->fan_out;
    }
}

static float choice_score(const float *scores, const float *bias, int expert)
{
    return bias ? scores[expert] + bias[expert] : scores[expert];
}

/* The best first, and ties to the lower index. */
static void choose(const struct routing *routing, const float *scores, const float *bias, int *choices)
{
    for (int expert = 0, used = routing->fan_out; expert < routing->experts; expert++) {
        float score = choice_score(scores, bias, expert);
        int rank = MIN(expert, used);
        for (; rank > 0 && score > choice_score(scores, bias, choices[rank - 1]); rank--)
            if (rank < used)
                choices[rank] = choices[rank - 1];
        if (rank < used)
            choices[rank] = expert;
    }
}

/* The scores take the place of the logits. */
static void route_row(const struct cpu *cpu, const struct op *op, int row)
{
    const struct route_op *route = &op->route;
    const struct routing *routing = routing_of(cpu, op->out);
    float *in = row_at(rows_of(cpu, op->in), row), *scores = in + column_of(cpu, op->in, route->logits);
    int used = routing->fan_out, *choices = routing->choices + row * used;
    float *weights = routing->weights + row * (used + 1), total = 1, chosen_total = 1e-20f;
    for (int i = 0; route->scoring == SCORING_SIGMOID && i < routing->experts; i++)
        scores[i] = (float)exact_sigmoid(scores[i]);
    choose(routing, scores, route->choice_bias.values, choices);
    if (route->scoring == SCORING_SOFTMAX)
        total = cpu->floats->exponentiate(scores, scores, scores[choices[0]], 1, routing->experts);
    for (int rank = 0; rank < used; rank++) {
        weights[rank] = scores[choices[rank]];
        chosen_total += weights[rank];
    }
    cpu->floats->scale(weights, weights, route->scale / (route->normalize ? chosen_total : total), NULL, used);
    for (int rank = 0; route->expert_scales.values && rank < used; rank++)
        weights[rank] *= route->expert_scales.values[choices[rank]];
    weights[used] = route->shared_gated ? (float)exact_sigmoid(in[column_of(cpu, op->in, route->shared_gate)]) : 1;
}

static void run_route(struct cpu *cpu, const struct op *op)
{
    int rows = row_count_of(cpu, op->in);
    routing_carve(value_of(cpu, op->out), rows, &(struct carver){.base = routing_of(cpu, op->out)});
    for_rows(cpu, op, rows, route_row);
    routing_sort(routing_of(cpu, op->out), rows);
}

static size_t routing_bytes(const struct cpu *cpu, const struct op *op, const struct memory_plan *plan)
{
    struct carver measure = {0};
    routing_carve(value_of(cpu, op->out), most_rows_of(cpu, op->in, plan), &measure);
    return measure.used;
}

const struct cpu_op cpu_route = {.workspace_bytes = routing_bytes, .run = run_route};

static void combine_row(const struct cpu *cpu, const struct op *op, int row)
{
    const struct routing *routing = routing_of(cpu, op->routing);
    int used = routing->fan_out, width = value_of(cpu, op->out)->width;
    const float *weights = routing->weights + row * (used + 1);
    float *out = residual_row(cpu, op, row);
    for (int rank = 0; rank < used; rank++)
        cpu->floats->blend(out, 1, row_at(rows_of(cpu, op->in), routing->places[row * used + rank]), weights[rank],
                           width);
    if (op->second)
        cpu->floats->blend(out, 1, row_at(rows_of(cpu, op->second), row), weights[used], width);
}

static void run_combine(struct cpu *cpu, const struct op *op)
{
    for_rows(cpu, op, row_count_of(cpu, op->out), combine_row);
}

const struct cpu_op cpu_combine = {.run = run_combine};
