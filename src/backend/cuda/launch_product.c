/* A product's kernels: those for weights in fragment order, and those for panels with what feeds them. */
#include "backend/cuda/offload.h"

/* The weights to bring into the L2 cache while this product ends. Experts are not known so early. */
static const struct packed_matrix *next_matrix(const struct pass *p, const struct op *op)
{
    const struct op *next = graph_next_product(p->gpu->device.graph, p->program, op);
    if (!next || (op[1].kind == OP_ROUTE ? !op->weights->split_sums : op->routing && op->activated))
        return NULL;
    const struct gpu_weights *weights = weights_of(p->gpu, next);
    return weights->run_count ? &weights->runs->matrix : NULL;
}

static int row_bound(const struct pass *p, int value)
{
    return value_of(p->gpu, value)->outputs_only ? p->launch->shape.outputs : p->launch->shape.rows;
}

static struct expert_rows chosen_experts(const struct pass *p, const struct op *op)
{
    const struct route_args *route = &p->values[op->routing].route;
    int rows = p->launch->shape.rows, choices = rows * route->used, experts = MIN(choices, route->count);
    return (struct expert_rows){
        .tiles = route->tiles,
        .sources = rows > FEW_ROUTED_ROWS ? route->sources : NULL,
        .rows = sorted_row_bound(rows, value_of(p->gpu, op->routing)),
        .tile_rows = route->width,
        .most_tiles = experts + (rows > route->width ? (choices - experts) / route->width : 0),
        .expected_tiles = MAX(experts, DIVIDE_UP(choices, route->width)),
    };
}

struct recode_args pass_recoding(const struct pass *p, int id, int rows)
{
    const struct gpu_value *value = &p->values[id];
    return (struct recode_args){
        .rows = rows,
        .width = value_of(p->gpu, id)->width,
        .floats = value->offered & AS_FLOATS ? value->floats : NULL,
        .stride = value->stride,
        .halves = value->halves,
        .gain = value->shrunk ? 1 / FFN_SHRINK : 1,
    };
}

/* What all of a product's kernels share. */
struct product_pass {
    struct pass *p;
    const struct op *op;
    const struct gpu_weights *weights;
    const struct expert_rows *experts;
    bool sorted_input;
    int input_rows, rows;
    float *output;
};

static bool is_followed_by(const struct pass *p, const struct op *op, enum op_kind kind)
{
    return op + 1 < p->gpu->device.graph->ops + p->program.end && op[1].kind == kind;
}

static struct state_warming next_states(const struct pass *p, const struct op *op)
{
    enum { MOST_BYTES = 18 << 20 };
    int most_bytes = p->guessed ? MOST_BYTES / 2 : MOST_BYTES; /* more slows a step whose experts are guessed */
    if (!is_followed_by(p, op, OP_SCAN) || p->launch->shape.long_spans)
        return (struct state_warming){0};
    const struct state_pool *pool = op[1].pool;
    return (struct state_warming){pool->base, pool->stride, (int)pool->bytes, most_bytes / (int)pool->bytes};
}

/* Whether a routing follows that needs nothing of this product. */
static bool can_route_meanwhile(const struct pass *p, const struct op *op)
{
    return is_followed_by(p, op, OP_ROUTE) && op[1].in != op->out && !op[1].route.expert_scales.values &&
           p->routed != op + 1 && p->launch->shape.rows <= FEW_ROUTED_ROWS;
}

void skip_matrix_rows(struct packed_matrix *rest, int rows)
{
    struct packed_matrix whole = *rest;
    rest->part_count = 0, rest->bytes = 0;
    for (int i = 0; i < whole.part_count; i++) {
        struct matrix_part part = whole.parts[i];
        int part_rows = (i + 1 < whole.part_count ? whole.parts[i + 1].first_row : whole.rows) - part.first_row;
        int skipped = MAX(rows - part.first_row, 0);
        if (skipped >= part_rows)
            continue;
        size_t skipped_bytes = part.bytes / (size_t)part_rows * (size_t)skipped;
        part.tiles += skipped_bytes, part.bytes -= skipped_bytes, part.first_row += skipped - rows;
        rest->parts[rest->part_count++] = part, rest->bytes += part.bytes;
    }
    rest->rows -= rows, rest->finishes += rows / 2;
}

/* How many of a run's first rows give results that nothing reads. */
static int unwanted_rows(const struct product_pass *product, const struct fragment_run *run)
{
    const struct op *op = product->op;
    int first_wanted = op->kind == OP_PRODUCT ? op->product.first_wanted : 0;
    return MAX(product->weights->parts[first_wanted] - run->first_column, 0) / PART_ROWS * PART_ROWS;
}

static void multiply_fragments(const struct product_pass *product, const struct fragment_run *run)
{
    struct pass *p = product->p;
    const struct op *op = product->op;
    const struct gpu_weights *weights = product->weights;
    if (!(p->values[op->in].offered & AS_HALVES)) {
        struct norm_args copy = pass_norm_of(p, op->in, p->values[op->in].floats);
        copy.normed = p->values[op->in].halves;
        launch_norm(p->launch, &copy);
    }
    struct matmul_args args = {
        .matrix = run->matrix,
        .input = p->values[op->in].halves,
        .rows = product->rows,
        .output = product->output + run->first_column,
        .segment_stride = (size_t)p->launch->shape.rows * (size_t)weights->width,
        .stride = weights->width,
        .gain = p->values[op->in].shrunk ? 1 / FFN_SHRINK : 1,
        .activated_rows = weights->activated_rows,
        .activation = op->weights->activation,
        .activated = p->values[op->activated].halves,
        .next = next_matrix(p, op),
        .name = op->name,
        .states = next_states(p, op),
    };
    if (product->experts) {
        args.tiles = product->experts->tiles, args.tiles_settled = product->sorted_input;
        args.tile_width = product->experts->tile_rows, args.expected_tiles = product->experts->expected_tiles;
        args.shared_input = !product->sorted_input && !product->experts->sources;
        if (!product->sorted_input && !args.shared_input)
            args.input = p->values[op->routing].route.sorted;
    }
    int unwanted = unwanted_rows(product, run);
    if (unwanted && unwanted < run->matrix.rows) {
        skip_matrix_rows(&args.matrix, unwanted);
        args.output += unwanted;
    }
    pass_guess_in_product(p, op, &args);
    if (can_route_meanwhile(p, op) && matmul_takes_strips(p->launch, &args))
        args.route = pass_route_args(p, p->routed = op + 1);
    int segments = p->values[op->out].segments = launch_matmul(p->launch, &args);
    if (!op->activated || weights->panel_parts)
        return;
    int width = value_of(p->gpu, op->activated)->width;
    if (!is_fused_activation(args.activation))
        launch_activation(p->launch, &args, segments, is_gated(args.activation) ? weights->parts[1] : 0, width);
    else if (!weights->activated_rows)
        launch_swiglu(p->launch, &args, weights->parts[1], width);
}

/* Adds a coded part to the arguments, and quantises the input for it if nothing has yet. */
static void add_coded_part(const struct product_pass *product, struct panel_part part, struct panel_product_args *args)
{
    const struct gpu_value *in = &product->p->values[product->op->in];
    part.input = in->coded[coded_form(layouts[part.stack.layout].block)];
    bool is_coded = part.input.block == in->written_block;
    for (int i = 0; i < args->part_count; i++)
        is_coded |= args->parts[i].input.block == part.input.block;
    args->parts[args->part_count++] = part;
    if (is_coded)
        return;
    struct recode_args recode = pass_recoding(product->p, product->op->in, product->input_rows);
    recode.to_codes = part.input;
    launch_recode(product->p->launch, &recode);
}

static void multiply_panels(const struct product_pass *product)
{
    const struct launch *launch = product->p->launch;
    const struct gpu_weights *weights = product->weights;
    const struct expert_rows *experts = product->experts;
    struct panel_product_args args = {
        .columns = product->op->weights->matrices->columns,
        .rows = product->rows,
        .tile_rows = experts ? experts->tile_rows : panel_tile_rows(product->rows),
        .floats = product->p->values[product->op->in].floats,
        .floats_stride = product->p->values[product->op->in].stride,
        .output = product->output,
        .stride = weights->width,
        .name = product->op->name,
    };
    if (experts) {
        args.tiles = experts->tiles, args.tile_count = experts->most_tiles, args.tiles_settled = product->sorted_input;
        args.sources = product->sorted_input ? NULL : experts->sources;
        args.shared_input = !product->sorted_input && !experts->sources;
    }
    for (const struct panel_part *part = weights->panels; part < weights->panels + weights->panel_parts; part++) {
        struct panel_product_args own = args;
        own.parts[0] = *part, own.part_count = 1;
        if (layouts[part->stack.layout].block)
            add_coded_part(product, *part, &args);
        else
            launch_float_panels(launch, &own);
    }
    if (args.part_count)
        launch_coded_panels(launch, &args);
}

static void activate_panels(const struct product_pass *product)
{
    const struct op *op = product->op;
    const struct gpu_value *activated = &product->p->values[op->activated];
    struct recode_args args = {
        .rows = product->rows,
        .width = value_of(product->p->gpu, op->activated)->width,
        .floats = product->output,
        .stride = product->weights->width,
        .activation = op->weights->activation,
        .up_offset = is_gated(op->weights->activation) ? product->weights->parts[1] : 0,
        .to_codes = written_codes(activated),
        .to_halves = activated->halves,
        .to_floats = activated->floats,
        .to_stride = activated->stride,
    };
    launch_recode(product->p->launch, &args);
}

void pass_multiply(struct pass *p, const struct op *op, const struct gpu_weights *weights,
                   const struct expert_rows *experts)
{
    struct product_pass product = {p, op, weights, experts, .sorted_input = value_of(p->gpu, op->in)->fan_out};
    product.rows = experts ? experts->rows : row_bound(p, op->in);
    product.input_rows = product.sorted_input ? product.rows : row_bound(p, op->in);
    product.output = op->out ? p->values[op->out].floats : op->workspace;
    for (int i = 0; i < weights->run_count; i++)
        multiply_fragments(&product, &weights->runs[i]);
    if (weights->panel_parts)
        multiply_panels(&product);
    if (weights->panel_parts && op->activated)
        activate_panels(&product);
}

void pass_product(struct pass *p, const struct op *op)
{
    struct expert_rows experts = op->routing ? chosen_experts(p, op) : (struct expert_rows){0};
    if (op->weights->heads)
        pass_head_product(p, op);
    else if (op->weights->offloaded)
        offload_product(p, op, op->routing ? &experts : NULL);
    else
        pass_multiply(p, op, weights_of(p->gpu, op), op->routing ? &experts : NULL);
}

void pass_logits(struct pass *p, const struct op *op)
{
    struct gpu_weights scored = *weights_of(p->gpu, op);
    struct packed_matrix *matrix = &scored.runs->matrix;
    int vocabulary = op->sample.vocabulary;
    if (vocabulary < op->weights->matrices->rows && scored.panel_parts) {
        scored.panels->stack.panel_count = vocabulary / PANEL;
    } else if (vocabulary < op->weights->matrices->rows) {
        matrix->parts[0].bytes = matrix->bytes = matrix->bytes / (size_t)matrix->rows * (size_t)vocabulary;
        matrix->rows = vocabulary;
    }
    pass_multiply(p, op, &scored, NULL);
}
