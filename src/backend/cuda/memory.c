/* The buffers that a program's values and kernels need. */
#include "backend/cuda/offload.h"
#include "backend/cuda/program.h"

enum { PARTIAL_FLOATS = 48 << 20 };
enum { SPARE_TILES = 2048 }; /* a product's thread block reads its first before it knows the count */
enum { FEW_TILES = FEW_ROUTED_ROWS * CHOICE_STRIDE + SPARE_TILES };

/* Kinds of buffer. Those of halves have one for each shape. */
enum { FLOATS, ROUTING, ZEROS };

static float *carve_floats(struct carver *carver, int rows, int width)
{
    return carve(carver, (size_t)rows * (size_t)width, sizeof(float));
}

static size_t coded_bytes(struct coded_rows coded, int width)
{
    size_t chunks = coded.block ? (size_t)DIVIDE_UP(width, coded_columns(coded.block)) : 0;
    return chunks * (size_t)coded.capacity * (size_t)coded_row_stride(coded.block);
}

static int partial_floats(const struct tiling *tiling)
{
    return tiling->heads * tiling->max_splits * (tiling->head_size + PARTIAL_EXTRA);
}

int partial_rows(const struct tiling *tiling, const struct memory_plan *plan)
{
    return MIN(row_capacity(plan), MAX(PARTIAL_FLOATS / partial_floats(tiling), MAX_GRAPH_ROWS));
}

struct attention_args attention_args_of(const struct gpu *gpu, const struct op *op, const struct memory_plan *plan,
                                        struct carver *carver)
{
    const struct tiling *tiling = &gpu->sizes.tilings[own_op(gpu, op)->tiling];
    struct attention_args args = {.tiling = own_op(gpu, op)->tiling, .max_splits = tiling->max_splits};
    args.queries = carve(carver, (size_t)row_capacity(plan) * (size_t)(tiling->heads * op->pool->head_size), 2);
    args.partials = carve_floats(carver, op->out ? partial_rows(tiling, plan) : 0, partial_floats(tiling));
    return args;
}

struct recurrent_args recurrent_args_of(const struct op *op, const struct memory_plan *plan, struct carver *carver)
{
    const struct scan_op *scan = &op->scan;
    int rows = row_capacity(plan) + plan->log_rows;
    struct recurrent_args args = {.mamba = scan->rule == SCAN_MAMBA2};
    args.prepared = carve_floats(carver, rows, args.mamba ? 0 : scan_channels(scan) + 4 * scan->heads);
    args.scanned = carve_floats(carver, rows, scan->heads * scan->value_size);
    return args;
}

struct route_args route_args_of(const struct gpu *gpu, const struct op *op, const struct memory_plan *plan,
                                struct carver *carver)
{
    size_t choices = (size_t)row_capacity(plan) * CHOICE_STRIDE;
    size_t tiles = (size_t)sorted_capacity(plan, value_of(gpu, op->out)) / 8 + SPARE_TILES;
    struct route_args args = {.chosen = carve(carver, choices, sizeof *args.chosen)};
    args.placed = carve(carver, choices, sizeof *args.placed);
    args.tiles = carve(carver, tiles, sizeof(struct expert_tile));
    args.missed = carve(carver, FEW_TILES, sizeof(struct expert_tile));
    args.sources = carve(carver, (size_t)sorted_capacity(plan, value_of(gpu, op->out)), sizeof *args.sources);
    return args;
}

struct sample_args sample_args_of(const struct gpu *gpu, const struct op *op, const struct memory_plan *plan,
                                  struct carver *carver)
{
    int stride = weights_of(gpu, op)->width, outputs = output_capacity(plan);
    struct sample_args args = {.vocabulary = op->sample.vocabulary, .stride = stride, .results = gpu->results};
    args.logits = carve_floats(carver, outputs, stride);
    args.scores = carve_floats(carver, outputs, stride);
    args.maxima = carve_floats(carver, outputs, 2 * DIVIDE_UP(stride, SCORE_RUN));
    return args;
}

struct span_attention_args span_attention_args_of(const struct op *op, const struct memory_plan *plan,
                                                  struct carver *carver)
{
    struct span_attention_args args = {.heads = op->span_attend.heads, .head_size = op->span_attend.head_size};
    args.capacity = row_capacity(plan);
    args.placed = carve(carver, (size_t)args.capacity * (size_t)(3 * args.heads * padded_head_size(args.head_size)), 2);
    return args;
}

static int seen_words(const struct op *op, const struct memory_plan *plan)
{
    return plan->context / op->pool->key_group / 32 + 1;
}

struct select_args select_args_of(const struct op *op, const struct memory_plan *plan, struct carver *carver)
{
    int rows = op->out ? row_capacity(plan) : 0;
    struct select_args args = {0};
    args.queries = carve(carver, (size_t)rows * (size_t)(op->select_keys.heads * op->pool->head_size), 2);
    args.scores = carve_floats(carver, MIN(rows, SELECTED_ROWS), 32 * seen_words(op, plan));
    return args;
}

static int head_capacity(const struct op *op, const struct memory_plan *plan)
{
    return op->weights->heads * row_capacity(plan) + WIDEST_TILE;
}

struct head_rows_args head_rows_args_of(const struct gpu *gpu, const struct op *op, const struct memory_plan *plan,
                                        struct carver *carver, struct coded_rows *codes)
{
    const struct gpu_weights *weights = weights_of(gpu, op);
    int rows = head_capacity(op, plan), block = layouts[weights->panels->stack.layout].block;
    struct head_rows_args args = {.results = carve_floats(carver, rows, weights->width)};
    args.tiles = carve(carver, (size_t)rows / 8 + SPARE_TILES, sizeof(struct expert_tile));
    *codes = (struct coded_rows){NULL, rows, block};
    if (weights->panel_parts)
        codes->chunks = carve(carver, 1, coded_bytes(*codes, op->weights->matrices->columns));
    return args;
}

/* Columns past the width must stay zero, so only buffers of one shape share memory. */
static struct scratch_buffer halves_buffer(struct activations *halves, int rows, int width)
{
    halves->capacity = rows;
    size_t bytes = (size_t)rows * (size_t)ROUND_UP(width, BLOCK_COLUMNS) * sizeof *halves->values;
    return (struct scratch_buffer){&halves->values, bytes, (uint64_t)rows << 32 | (uint32_t)width};
}

static void plan_halves(struct scratch_plan *scratch, int value, struct activations *halves, int rows, int width)
{
    scratch_for_value(scratch, value, halves_buffer(halves, rows, width));
}

static int value_rows(const struct graph_value *value, const struct memory_plan *plan)
{
    return value->fan_out ? sorted_capacity(plan, value) : row_capacity(plan);
}

static int rows_with_segments(int rows, bool segmented)
{
    return segmented ? MAX(rows, MAX_SEGMENTS * MIN(rows, MAX_SEGMENTED_ROWS)) : rows;
}

static void plan_value(struct gpu *gpu, int id, const struct memory_plan *plan, struct scratch_plan *scratch)
{
    struct gpu_value *value = &gpu->values[id];
    int rows = value_rows(value_of(gpu, id), plan);
    if (value->needed & AS_HALVES)
        plan_halves(scratch, id, &value->halves, rows, value_of(gpu, id)->width);
    if (value_of(gpu, id)->outputs_only)
        rows = output_capacity(plan);
    for (struct coded_rows *coded = value->coded; coded < value->coded + CODED_FORMS; coded++) {
        coded->capacity = rows;
        size_t bytes = coded_bytes(*coded, value_of(gpu, id)->width);
        scratch_for_value(scratch, id, (struct scratch_buffer){&coded->chunks, bytes, FLOATS});
    }
    rows = rows_with_segments(rows, value->needed & AS_SEGMENTS);
    size_t bytes = value->needed & ~AS_HALVES ? (size_t)rows * (size_t)value->stride * sizeof(float) : 0;
    scratch_for_value(scratch, id, (struct scratch_buffer){&value->floats, bytes, FLOATS});
}

static void plan_selection(struct gpu *gpu, const struct op *op, const struct memory_plan *plan,
                           struct scratch_plan *scratch, struct carver *workspace)
{
    select_args_of(op, plan, workspace);
    if (!op->out)
        return;
    struct seen_groups *seen = &gpu->values[op->out].seen;
    seen->words = seen_words(op, plan), seen->group_shift = __builtin_ctz((unsigned)op->pool->key_group);
    size_t bytes = (size_t)row_capacity(plan) * (size_t)seen->words * sizeof *seen->bits;
    scratch_for_value(scratch, op->out, (struct scratch_buffer){&seen->bits, bytes, FLOATS});
}

static void plan_heads(struct gpu *gpu, const struct op *op, const struct memory_plan *plan,
                       struct scratch_plan *scratch, struct carver *workspace)
{
    head_rows_args_of(gpu, op, plan, workspace, &(struct coded_rows){0});
    if (weights_of(gpu, op)->run_count)
        scratch_for_op(
            scratch, op,
            halves_buffer(&own_op(gpu, op)->head_halves, head_capacity(op, plan), op->weights->matrices->columns));
}

static void plan_op(struct gpu *gpu, struct op *op, const struct memory_plan *plan, struct scratch_plan *scratch)
{
    struct carver measure = {0};
    if (is_attention(op))
        attention_args_of(gpu, op, plan, &measure);
    else if (op->kind == OP_SELECT_KEYS)
        plan_selection(gpu, op, plan, scratch, &measure);
    else if (op->kind == OP_PRODUCT && op->weights->heads)
        plan_heads(gpu, op, plan, scratch, &measure);
    else if (op->kind == OP_SCAN)
        recurrent_args_of(op, plan, &measure);
    else if (op->kind == OP_SAMPLE)
        sample_args_of(gpu, op, plan, &measure);
    else if (op->kind == OP_SPAN_ATTEND)
        span_attention_args_of(op, plan, &measure);
    else if (op->kind == OP_POOL)
        carve_floats(&measure, output_capacity(plan), gpu->values[op->in].stride);
    else if (op->activated && !op->out && !weights_of(gpu, op)->activated_rows)
        carve_floats(&measure,
                     rows_with_segments(value_rows(value_of(gpu, op->activated), plan), op->weights->split_sums),
                     weights_of(gpu, op)->width);
    scratch_for_op(scratch, op, (struct scratch_buffer){&op->workspace, measure.used, FLOATS});
    if (op->kind != OP_ROUTE)
        return;
    /* A routing also holds the experts' input, sorted by expert. Its tiles are read before they are settled. */
    const struct op *experts = experts_of(gpu, op);
    route_args_of(gpu, op, plan, &measure);
    scratch_for_value(scratch, op->out, (struct scratch_buffer){&op->workspace, measure.used, ROUTING});
    if (weights_of(gpu, experts)->run_count)
        plan_halves(scratch, op->out, &gpu->values[op->out].halves, sorted_capacity(plan, value_of(gpu, op->out)),
                    value_of(gpu, experts->in)->width);
}

static void plan_guesses(struct gpu *gpu, struct scratch_plan *scratch)
{
    for (struct expert_guess *guess = gpu->guesses; guess < gpu->guesses + COUNT_OF(gpu->guesses); guess++) {
        scratch_for_all(scratch, (struct scratch_buffer){&guess->input_ready, sizeof *guess->input_ready, ROUTING});
        scratch_for_all(scratch,
                        (struct scratch_buffer){&guess->tiles, FEW_TILES * sizeof(struct expert_tile), ROUTING});
    }
    scratch_for_all(
        scratch, (struct scratch_buffer){&gpu->guessed_logits, FEW_ROUTED_ROWS * MAX_EXPERTS * sizeof(float), FLOATS});
}

void program_plan_scratch(struct device *device, const struct memory_plan *plan, struct scratch_plan *scratch)
{
    struct gpu *gpu = gpu_of(device);
    for (int value = 0; value < device->graph->value_count; value++)
        plan_value(gpu, value, plan, scratch);
    for (struct op *op = device->graph->ops; op < device->graph->ops + device->graph->op_count; op++)
        if (op->device == device->index)
            plan_op(gpu, op, plan, scratch);
    scratch_for_all(scratch, (struct scratch_buffer){&gpu->zeros, MAX_HIDDEN * sizeof(float), ZEROS});
    plan_guesses(gpu, scratch);
    offload_plan_scratch(gpu, plan, scratch);
}
