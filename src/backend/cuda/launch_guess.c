/* Guessing a layer's experts, so that memory is not idle while they are being chosen. No bit depends on a guess.
 *
 * The residual stream changes little from layer to layer. So a router's kernel also multiplies its input by the next
 * layer's router, and the routing after it lists each row's best experts by those logits. In the next layer, the
 * experts' first product starts on that list as soon as its input is ready, beside the router. It then waits for the
 * routing, and takes the experts that the guess missed. */
#include "backend/cuda/pass.h"

enum { GUESSED_BYTES = 40 << 20 }; /* about what memory delivers until the routing is known */
enum { WARM_BYTES = 8 << 20 };     /* of those, fetched into L2 by the product before the router */

/* NULL unless one kernel in fragment order computes all of the product. */
static const struct packed_matrix *whole_matrix(const struct pass *p, const struct op *op)
{
    if (op->kind != OP_PRODUCT || op->weights->offloaded || op->weights->heads)
        return NULL;
    const struct gpu_weights *weights = weights_of(p->gpu, op);
    return weights->run_count == 1 && !weights->panel_parts ? &weights->runs->matrix : NULL;
}

static const struct op *next_route(const struct pass *p, const struct op *op)
{
    while (++op < p->gpu->device.graph->ops + p->program.end)
        if (op->kind == OP_ROUTE)
            return op;
    return NULL;
}

/* A shared expert's second product may lie between them. */
static const struct op *router_of(const struct op *route)
{
    return route[-1].out == route->in ? route - 1 : route - 2;
}

/* The early product must have the router's input. It must also activate its own results, since a buffer of floats may
 * be the very one that holds the router's logits. */
static bool suits_guessing(const struct pass *p, const struct op *route)
{
    const struct op *router = router_of(route), *up = experts_of(p->gpu, route);
    if (router < p->gpu->device.graph->ops + p->program.first || router->out != route->in || router->in != up->in)
        return false;
    const struct packed_matrix *routing = whole_matrix(p, router), *experts = whole_matrix(p, up);
    return routing && experts && !route->route.expert_scales.values && experts->part_count == 1 &&
           weights_of(p->gpu, up)->activated_rows &&
           column_of(p->gpu, route->in, route->route.logits) % TILE_ROWS == 0 &&
           matmul_takes_strips(p->launch, &(struct matmul_args){*routing, .rows = p->launch->shape.rows});
}

/* The gate and up projections of a routing that suits guessing. */
static const struct matrix_part *expert_weights(const struct pass *p, const struct op *route)
{
    return weights_of(p->gpu, experts_of(p->gpu, route))->runs->matrix.parts;
}

/* The better half of a row's choices are mostly guessed right. A single row gains nothing: any miss costs it as much
 * as all its experts do. */
static int guesses_for_a_row(const struct pass *p, const struct op *route)
{
    size_t expert_bytes = expert_weights(p, route)->bytes;
    int rows = p->launch->shape.rows, affordable = (int)(GUESSED_BYTES / expert_bytes) / rows;
    return rows > 1 ? MIN(value_of(p->gpu, route->out)->fan_out / 2, affordable) : 0;
}

/* The routing that this one makes a guess for, or NULL. */
static const struct op *guessed_by(const struct pass *p, const struct op *route)
{
    const struct op *next = p->launch->hopper && p->launch->overlaps ? next_route(p, route) : NULL;
    if (!next || !suits_guessing(p, route) || !suits_guessing(p, next) || !guesses_for_a_row(p, next))
        return NULL;
    bool alike = router_of(next)->weights->matrices->columns == router_of(route)->weights->matrices->columns;
    return alike ? next : NULL;
}

static struct matmul_args next_router_args(const struct pass *p, const struct op *next, const struct matmul_args *own)
{
    struct packed_matrix router = *whole_matrix(p, router_of(next));
    skip_matrix_rows(&router, column_of(p->gpu, next->in, next->route.logits));
    router.rows = ROUND_UP(value_of(p->gpu, next->out)->experts, TILE_ROWS);
    return (struct matmul_args){
        router, own->input, own->rows, .output = p->gpu->guessed_logits, .stride = MAX_EXPERTS, .gain = own->gain};
}

/* A guess is settled for all kernels after the experts of the layer that made it, since those wait before they release
 * the next kernel. */
static void prepare_for_guess(const struct pass *p, const struct op *op, struct matmul_args *args)
{
    const struct op *router = router_of(p->guessed);
    const struct matrix_part *experts = expert_weights(p, p->guessed);
    args->beside_guess = op >= router;
    if (op == router)
        args->input_ready = p->guess->input_ready;
    else if (graph_next_product(p->gpu->device.graph, p->program, op) == router)
        args->guesses =
            (struct guess_warming){p->guess->tiles, experts->tiles, experts->bytes, (int)(WARM_BYTES / experts->bytes)};
}

void pass_guess_in_product(struct pass *p, const struct op *op, struct matmul_args *args)
{
    if (op->routing) {
        const struct route_args *route = &p->values[op->routing].route;
        if (op->activated)
            args->guess = route->guess, args->missed = route->missed;
        return;
    }
    const struct op *route = p->launch->shape.rows <= FEW_ROUTED_ROWS ? next_route(p, op) : NULL;
    if (route && route == p->guessed)
        prepare_for_guess(p, op, args);
    const struct op *next = route && op == router_of(route) ? guessed_by(p, route) : NULL;
    if (next) {
        p->next_router = next_router_args(p, next, args);
        args->next_router = &p->next_router;
    }
}

void pass_guess_in_routing(struct pass *p, const struct op *op, struct route_args *args)
{
    if (op == p->guessed)
        args->guess = *p->guess;
    const struct op *next = guessed_by(p, op);
    if (!next)
        return;
    p->guessed = next;
    p->guess = &p->gpu->guesses[p->guess == p->gpu->guesses];
    p->next_route = (struct route_args){
        .count = value_of(p->gpu, next->out)->experts,
        .used = guesses_for_a_row(p, next),
        .logits = p->gpu->guessed_logits,
        .stride = MAX_EXPERTS,
        .normalise = true,
        .choice_bias = next->route.choice_bias.values,
        .tiles = p->guess->tiles,
        .rehearses = true,
        .input_ready = p->guess->input_ready,
    };
    args->next = &p->next_route;
}
