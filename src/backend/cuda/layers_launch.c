/* A layer leaves what it adds to the residual stream as a `residual_update`, and the next layer's norm adds it in. */
#include "backend/cuda/layers.h"

/* A step's way through its layers. */
struct pass {
    struct device *device;
    const struct launch *launch;
    const struct scratch *scratch;
    const struct device_layer *layer, *next; /* `next` is NULL at the last layer */
    struct residual_update update;
};

static void normalise(struct pass *p, float *unrounded)
{
    struct norm_args args = {
        .residual = p->scratch->residual,
        .update = p->update,
        .hidden = p->device->sizes.hidden,
        .width = p->device->widths.residual,
        .weight = p->layer->norm,
        .epsilon = p->layer->epsilon,
        .outputs_only = p->layer->base.kind == LAYER_HEAD,
        .normed = p->layer->normed->rows,
        .unrounded = unrounded,
    };
    launch_norm(p->launch, &args);
    if (!args.outputs_only)
        p->update = (struct residual_update){0};
}

static struct matmul_args input_product(const struct pass *p, const struct product_pair *pair, const char *name)
{
    return (struct matmul_args){
        .matrix = pair->input,
        .input = p->layer->normed->rows,
        .rows = p->launch->shape.rows,
        .output = p->scratch->projected,
        .stride = pair->input.rows,
        .gain = 1,
        .next = pair->inner ? &pair->output : NULL,
        .name = name,
    };
}

static void project_input(struct pass *p, const char *name)
{
    normalise(p, NULL);
    struct matmul_args product = input_product(p, &p->layer->products, name);
    launch_matmul(p->launch, &product);
}

static struct matmul_args output_product(const struct pass *p, const struct product_pair *pair, float gain,
                                         const char *name)
{
    return (struct matmul_args){
        .matrix = pair->output,
        .input = pair->inner->rows,
        .rows = p->launch->shape.rows,
        .output = p->scratch->update,
        .segment_stride = (size_t)p->launch->shape.rows * (size_t)pair->output.rows,
        .stride = pair->output.rows,
        .gain = gain,
        .next = p->next ? &p->next->products.input : NULL,
        .name = name,
    };
}

static void project_output(struct pass *p, float gain, const char *name)
{
    struct matmul_args product = output_product(p, &p->layer->products, gain, name);
    p->update.segments = product.output;
    p->update.segment_stride = product.segment_stride;
    p->update.count = launch_matmul(p->launch, &product);
}

static void embed(const struct pass *p, const struct device_layer *embedding)
{
    launch_embed(p->launch, &embedding->products.input, p->scratch->residual, p->device->widths.residual);
}

static void run_attention(struct pass *p)
{
    project_input(p, "attention: in");
    struct attention_args args = p->layer->attention;
    args.projected = p->scratch->projected;
    args.queries = p->scratch->queries;
    args.pages = p->device->slots[SLOT_PAGE] + p->layer->slot_offset;
    args.page_bytes = p->device->base.slot_bytes[SLOT_PAGE];
    args.partials = p->scratch->partials;
    args.output = p->layer->products.inner->rows;
    launch_attention(p->launch, &args, !p->next);
    if (p->next)
        project_output(p, 1, "attention: out");
}

static struct recurrent_memory recurrent_memory(const struct pass *p)
{
    return (struct recurrent_memory){
        .states = (float *)(p->device->slots[SLOT_STATE] + p->layer->slot_offset),
        .log = (float *)(p->device->log + p->layer->log_offset),
        .state_floats = p->device->base.slot_bytes[SLOT_STATE] / sizeof(float),
        .log_floats = p->device->base.log_row_bytes / sizeof(float),
    };
}

static void run_recurrent(struct pass *p)
{
    struct recurrent_args args = p->layer->recurrent.args;
    project_input(p, args.mamba ? "mamba: in" : "delta net: in");
    args.gates = p->scratch->projected;
    args.inputs = p->scratch->projected + p->layer->recurrent.input_offset;
    args.memory = recurrent_memory(p);
    args.prepared = p->scratch->prepared;
    args.scanned = p->scratch->scanned;
    args.output = p->layer->products.inner->rows;
    launch_recurrent(p->launch, &args);
    project_output(p, 1, args.mamba ? "mamba: out" : "delta net: out");
}

/* Runs a feed-forward part's first product, through to its activations. */
static void activate(const struct pass *p, const struct product_pair *pair, struct matmul_args product)
{
    product.activation = pair->activation;
    product.activated_rows = pair->activated_rows;
    if (pair->inner)
        product.activated = pair->inner->rows;
    launch_matmul(p->launch, &product);
    if (pair->inner && !pair->activated_rows)
        launch_swiglu(p->launch, &product, pair->up_offset, pair->inner->width);
}

static void run_ffn(struct pass *p, const char *input_name, const char *output_name)
{
    const struct product_pair *pair = &p->layer->products;
    normalise(p, NULL);
    activate(p, pair, input_product(p, pair, input_name));
    if (pair->inner)
        project_output(p, 1 / FFN_SHRINK, output_name);
}

/* About an average expert's rows. A busier one takes a second tile, which costs less than padding all the others. */
static int expert_tile_width(const struct route_args *route, int rows)
{
    int busy_expert = MIN(rows, 9 * rows * route->used / route->count / 10 + 4), width = 8;
    while (width < MIN(busy_expert, 128))
        width *= 2;
    return width;
}

static struct matmul_args for_experts(const struct pass *p, const struct route_args *route, struct matmul_args product)
{
    int choices = product.rows * route->used;
    product.rows = sorted_row_bound(product.rows, route->count, route->used);
    product.tiles = route->tiles;
    product.tile_width = route->width;
    product.expected_tiles = MAX(MIN(choices, route->count), DIVIDE_UP(choices, route->width));
    product.output = p->scratch->expert_output;
    return product;
}

static void run_experts(struct pass *p)
{
    const struct product_pair *pair = &p->layer->experts.products;
    run_ffn(p, "experts: router", "experts: shared down");
    struct route_args route = p->layer->experts.route;
    route.logits = p->scratch->projected + p->layer->experts.router_offset;
    route.normed = p->layer->normed->rows;
    route.sorted = p->layer->experts.sorted->rows;
    route.chosen = p->scratch->chosen;
    route.placed = p->scratch->placed;
    route.tiles = p->scratch->expert_tiles;
    route.width = expert_tile_width(&route, p->launch->shape.rows);
    launch_route(p->launch, &route);

    struct matmul_args product = for_experts(p, &route, input_product(p, pair, "experts: gate and up"));
    product.input = route.sorted;
    activate(p, pair, product);
    product = for_experts(p, &route, output_product(p, pair, 1 / FFN_SHRINK, "experts: down"));
    launch_matmul(p->launch, &product);
    p->update.expert_rows = product.output;
    p->update.choices = route.placed;
    p->update.experts_used = route.used;
}

static void run_head(struct pass *p)
{
    if (!p->launch->shape.outputs)
        return;
    normalise(p, p->scratch->hidden);
    struct matmul_args product = input_product(p, &p->layer->products, "head");
    product.output = p->scratch->logits;
    product.stride = p->device->widths.logits;
    product.rows = p->launch->shape.outputs;
    launch_matmul(p->launch, &product);
    struct sample_args args = {
        .logits = p->scratch->logits,
        .scores = p->scratch->scores,
        .maxima = p->scratch->maxima,
        .vocabulary = p->layer->vocabulary,
        .stride = product.stride,
        .results = p->device->results,
    };
    launch_sample(p->launch, &args);
}

static void run_draft_input(struct pass *p, bool drafting)
{
    if (!drafting)
        normalise(p, p->scratch->projected);
    embed(p, p->layer->draft_input.embedding);
    struct draft_input_args args = {
        .hidden = p->device->sizes.hidden,
        .width = p->device->widths.residual,
        .epsilon = p->layer->epsilon,
        .token_norm = p->layer->draft_input.token_norm,
        .hidden_norm = p->layer->draft_input.hidden_norm,
        .embedded = p->scratch->residual,
        .normed = drafting ? NULL : p->scratch->projected,
        .memory = recurrent_memory(p),
        .output = p->layer->products.inner->rows,
    };
    launch_draft_input(p->launch, &args);
    project_output(p, 1, "draft input: mix");
}

static void run_layer(struct pass *p, bool first)
{
    switch (p->layer->base.kind) {
    case LAYER_EMBEDDING:
        embed(p, p->layer);
        break;
    case LAYER_ATTENTION:
        run_attention(p);
        break;
    case LAYER_DELTA_NET:
    case LAYER_MAMBA:
        run_recurrent(p);
        break;
    case LAYER_GATED_FFN:
        run_ffn(p, "ffn: gate and up", "ffn: down");
        break;
    case LAYER_EXPERTS:
        run_experts(p);
        break;
    case LAYER_HEAD:
        run_head(p);
        break;
    case LAYER_DRAFT_INPUT:
        run_draft_input(p, first);
        break;
    }
}

void layers_launch(struct device *device, struct layer *const *layers, int count)
{
    struct pass p = {.device = device, .launch = &device->launch, .scratch = &device->scratch};
    for (int i = 0; i < count; i++) {
        p.layer = (const struct device_layer *)layers[i];
        p.next = i + 1 < count ? (const struct device_layer *)layers[i + 1] : NULL;
        run_layer(&p, i == 0);
    }
    if (device->launch.trace)
        launch_end_of_trace(&device->launch);
}
