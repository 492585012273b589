/* A layer leaves what it adds to the residual stream as a `residual_update`, and the next layer's norm adds it in. */
#include "backend/cuda/host_experts.h"
#include "backend/cuda/layers.h"

/* A step's way through its layers. */
struct pass {
    struct device *device;
    const struct launch *launch;
    const struct scratch *scratch;
    const struct device_layer *layer;
    struct layer *const *later, *const *end;
    struct residual_update update;
    bool past_head;
};

/* Adds the update in. As they stand, the arguments do no more. */
static struct norm_args settling(struct pass *p)
{
    struct norm_args args = {
        .residual = p->scratch->residual,
        .update = p->update,
        .hidden = p->device->sizes.hidden,
        .width = p->device->widths.residual,
        .outputs_only = p->layer->base.kind == LAYER_HEAD,
    };
    if (!args.outputs_only)
        p->update = (struct residual_update){0};
    return args;
}

static bool convolves(const struct pass *p)
{
    return p->layer->block_conv.taps && !p->past_head;
}

/* The first side makes the layer's input, and the second adds to the residual stream. */
static void convolve_block(const struct pass *p, int side, struct residual_update from)
{
    int hidden = p->device->sizes.hidden, taps = p->layer->block_conv.taps, group = p->layer->block_conv.group;
    struct block_conv_args args = {
        .hidden = hidden,
        .width = p->device->widths.residual,
        .taps = taps,
        .group = group,
        .base = p->layer->block_conv.base + side * taps * hidden,
        .coefficients = p->scratch->coefficients + side * taps * (hidden / group),
        .stride = p->layer->block_conv.projection.rows,
        .from = from,
        .residual = side ? p->scratch->residual : NULL,
        .normed = p->layer->normed->rows,
    };
    launch_block_conv(p->launch, &args);
}

static void project_aside(const struct pass *p, const struct packed_matrix *matrix, const struct input_buffer *input,
                          int rows, float *output, int stride, const char *name)
{
    launch_matmul(p->launch, &(struct matmul_args){*matrix, input->rows, rows, .output = output, .stride = stride,
                                                   .gain = 1, .name = name});
}

static void normalise(struct pass *p, float *unrounded)
{
    const struct device_layer *layer = p->layer;
    struct norm_args args = settling(p);
    args.weight = p->past_head && layer->context_norm ? layer->context_norm : layer->norm;
    args.epsilon = layer->epsilon;
    args.normed = layer->normed->rows;
    args.unrounded = convolves(p) ? p->scratch->scanned : unrounded;
    launch_norm(p->launch, &args);
    if (!convolves(p))
        return;
    const struct packed_matrix *projection = &layer->block_conv.projection;
    project_aside(p, projection, layer->normed, p->launch->shape.rows, p->scratch->coefficients, projection->rows,
                  "block convolution: coefficients");
    convolve_block(p, 0, (struct residual_update){.segments = args.unrounded, .count = 1});
}

static const struct packed_matrix *next_matrix(const struct pass *p)
{
    if (p->later == p->end)
        return NULL;
    const struct device_layer *next = (const struct device_layer *)*p->later;
    return next->products.input.rows ? &next->products.input : NULL;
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
        .next = next_matrix(p),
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
    launch_attention(p->launch, &args, p->past_head);
    if (!p->past_head)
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

static void run_ffn(struct pass *p)
{
    const struct product_pair *pair = &p->layer->products;
    normalise(p, NULL);
    activate(p, pair, input_product(p, pair, "ffn: gate and up"));
    project_output(p, 1 / FFN_SHRINK, "ffn: down");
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

static void finish_shared_expert(struct pass *p)
{
    if (p->layer->products.inner)
        project_output(p, 1 / FFN_SHRINK, "experts: shared down");
}

/* The router's product also starts the shared expert. */
static struct route_args run_router(struct pass *p, float *unrounded)
{
    normalise(p, unrounded);
    activate(p, &p->layer->products, input_product(p, &p->layer->products, "experts: router"));
    struct route_args route = p->layer->experts.route;
    route.logits = p->scratch->projected + p->layer->experts.router_offset;
    route.chosen = p->scratch->chosen;
    route.placed = p->scratch->placed;
    route.tiles = p->scratch->expert_tiles;
    return route;
}

static void note_experts(struct pass *p, const float *rows, const struct expert_choice *choices)
{
    p->update.expert_rows = rows;
    p->update.choices = choices;
    p->update.experts_used = p->layer->experts.route.used;
}

static void run_experts(struct pass *p)
{
    const struct product_pair *pair = &p->layer->experts.products;
    struct route_args route = run_router(p, NULL);
    finish_shared_expert(p);
    route.normed = p->layer->normed->rows;
    route.sorted = p->layer->experts.sorted->rows;
    route.width = expert_tile_width(&route, p->launch->shape.rows);
    launch_route(p->launch, &route);

    struct matmul_args product = for_experts(p, &route, input_product(p, pair, "experts: gate and up"));
    product.shared_input = p->launch->shape.rows <= FEW_ROUTED_ROWS;
    product.input = product.shared_input ? route.normed : route.sorted;
    activate(p, pair, product);
    product = for_experts(p, &route, output_product(p, pair, 1 / FFN_SHRINK, "experts: down"));
    product.tiles_settled = true;
    launch_matmul(p->launch, &product);
    note_experts(p, product.output, route.placed);
}

static struct lent_experts *next_host_experts(const struct pass *p)
{
    for (struct layer *const *layer = p->later; layer < p->end; layer++)
        if ((*layer)->kind == LAYER_EXPERTS && ((const struct device_layer *)*layer)->experts.lent)
            return ((const struct device_layer *)*layer)->experts.lent;
    return NULL;
}

static void run_streamed_experts(struct pass *p)
{
    struct route_args route = run_router(p, p->scratch->scanned);
    finish_shared_expert(p);
    host_experts_stream(p->device, p->layer->experts.lent, next_host_experts(p), route, p->scratch->scanned);
    note_experts(p, p->scratch->expert_output, route.placed);
}

static void run_experts_on_cpu(struct pass *p)
{
    struct host_exchange exchange = host_experts_exchange(p->device->host_experts);
    struct route_args route = run_router(p, exchange.input);
    route.chosen = exchange.choices;
    launch_choose(p->launch, &route);
    host_experts_mark_input(p->device);
    finish_shared_expert(p);
    host_experts_compute(p->device, p->layer->experts.lent);
    note_experts(p, exchange.output, exchange.choices);
}

static void run_head(struct pass *p)
{
    if (!p->launch->shape.outputs)
        return;
    const struct packed_matrix *summary = &p->layer->head.summary;
    normalise(p, summary->rows ? NULL : p->scratch->hidden);
    if (summary->rows)
        project_aside(p, summary, p->layer->normed, p->launch->shape.outputs, p->scratch->hidden,
                      p->device->widths.residual, "head: summary");
    struct matmul_args product = input_product(p, &p->layer->products, "head");
    product.output = p->scratch->logits;
    product.stride = p->device->widths.logits;
    product.rows = p->launch->shape.outputs;
    launch_matmul(p->launch, &product);
    struct sample_args args = {
        .logits = p->scratch->logits,
        .scores = p->scratch->scores,
        .maxima = p->scratch->maxima,
        .vocabulary = p->layer->head.vocabulary,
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

static void run_feature(struct pass *p)
{
    struct norm_args args = settling(p);
    args.normed = p->layer->products.inner->rows;
    args.first_column = p->layer->feature_index * args.hidden;
    launch_norm(p->launch, &args);
}

static void run_feature_mix(struct pass *p)
{
    p->update = (struct residual_update){0};
    project_aside(p, &p->layer->products.input, p->layer->products.inner, p->launch->shape.rows, p->scratch->residual,
                  p->device->widths.residual, "features: mix");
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
        run_ffn(p);
        break;
    case LAYER_EXPERTS:
        if (!p->layer->experts.lent)
            run_experts(p);
        else if (p->launch->shape.rows > MAX_CPU_EXPERT_ROWS)
            run_streamed_experts(p);
        else
            run_experts_on_cpu(p);
        break;
    case LAYER_HEAD:
        run_head(p);
        p->past_head = true;
        break;
    case LAYER_DRAFT_INPUT:
        run_draft_input(p, first);
        break;
    case LAYER_FEATURE:
        run_feature(p);
        break;
    case LAYER_FEATURE_MIX:
        run_feature_mix(p);
        break;
    }
    if (convolves(p)) {
        convolve_block(p, 1, p->update);
        p->update = (struct residual_update){0};
    }
}

void layers_launch(struct device *device, struct layer *const *layers, int count)
{
    struct pass p = {device, &device->launch, &device->scratch, .later = layers, .end = layers + count};
    if (device->host_experts && device->launch.shape.rows > MAX_CPU_EXPERT_ROWS)
        host_experts_start_streaming(device, next_host_experts(&p));
    for (int i = 0; i < count; i++) {
        p.layer = (const struct device_layer *)*p.later++;
        run_layer(&p, i == 0);
    }
    if (p.layer && !p.past_head) {
        struct norm_args args = settling(&p);
        launch_norm(p.launch, &args);
    }
    if (device->launch.trace)
        launch_end_of_trace(&device->launch);
}
