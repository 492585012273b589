/* Attention: placing the heads, attending, and merging the splits. */
#include "backend/vulkan/record.h"

enum {
    MAX_SPLIT_ROWS = 32, /* with more, a step has work enough without sharing out a row's splits */
    PROMPT_TILE_ROWS = 16,
};

static int value_size(const struct state_pool *pool)
{
    return pool->latent_size ? pool->latent_size : pool->head_size;
}

/* Sparse attention keeps at least 8, as on the other back ends. */
static int kv_bits_in(const struct vulkan *v, const struct op *op)
{
    return op->kind == OP_SPAN_ATTEND ? 16 : op->kind == OP_SPARSE_ATTEND ? MAX(v->kv_bits, 8) : v->kv_bits;
}

static int chosen_groups(const struct vulkan *v, const struct op *op)
{
    return op->kind == OP_SPARSE_ATTEND ? value_of(v, op->second)->width : 0;
}

struct paged_keys paged_keys_of(const struct recorder *r, const struct state_pool *pool)
{
    return (struct paged_keys){r->tables.rows, pool->kind == POOL_WINDOW_KV, pool->base ? pool_offset(r->v, pool) : 0,
                               .window = pool->window};
}

static void size_pool(const struct vulkan *v, const struct op *op)
{
    int bits = kv_bits_in(v, op);
    size_t token = (size_t)(op->pool->head_size * bits / 8) + (bits < 16 ? sizeof(float) : 0);
    op->pool->bytes = (size_t)op->pool->kv_heads * (op->pool->latent_size ? 1 : 2) * PAGE_TOKENS * token;
}

static struct attend_args carve_attention(const struct vulkan *v, const struct op *op, const struct memory_plan *plan,
                                          struct carver *carver)
{
    size_t rows = op->out ? (size_t)rows_at_most(v, op->in, plan) : 0, heads = (size_t)op->attend.heads;
    size_t partials = MAX(rows, MIN(rows, MAX_SPLIT_ROWS) * MAX_SPLITS);
    struct attend_args args = {.queries =
                                   carve_address(carver, rows * heads * (size_t)op->pool->head_size, sizeof(float))};
    args.partials =
        carve_address(carver, partials * heads * (size_t)(PARTIAL_HEADER + value_size(op->pool)), sizeof(float));
    return args;
}

static void measure(const struct vulkan *v, const struct op *op, const struct memory_plan *plan, struct carver *carver)
{
    carve_attention(v, op, plan, carver);
}

static struct kernel kernel_for(const struct recorder *r, const struct op *op, const struct shader *shader, int mode)
{
    struct kernel kernel = {shader,
                            {[MODE] = mode,
                             [HEADS] = op->attend.heads,
                             [KV_HEADS] = op->pool->kv_heads,
                             [KEY_SIZE] = op->pool->head_size,
                             [VALUE_SIZE] = value_size(op->pool),
                             [IS_LATENT] = op->pool->latent_size != 0,
                             [KV_BITS] = kv_bits_in(r->v, op),
                             [KEY_GROUP] = op->pool->key_group,
                             [CHOSEN_GROUPS] = chosen_groups(r->v, op)}};
    kernel_set_table(&kernel, TABLE_NONLINEAR);
    return kernel;
}

static struct view queries_of(const struct recorder *r, const struct op *op)
{
    return view_of_column(r->v, op->kind == OP_ATTEND && op->second ? op->second : op->in, op->attend.query, 0);
}

static void place_heads(struct recorder *r, const struct op *op, const struct attend_args *room, bool turns_halves)
{
    const struct attend_op *attend = &op->attend;
    struct place_args args = {
        .keys = room->keys,
        .queries_in = queries_of(r, op),
        .keys_in = view_of_column(r->v, op->in, attend->key, 0).at,
        .values_in = view_of_column(r->v, op->in, attend->value, 0).at,
        .queries = room->queries,
        .query_norm = vector_address(attend->query_norm),
        .key_norm = vector_address(attend->key_norm),
        .frequencies = vector_address(attend->rope.frequencies),
        .keys_stride = r->v->values[op->in].stride,
        .key_norm_count = attend->key_norm.values ? attend->key_norm.count : 0,
        .epsilon = attend->epsilon,
        .scale = attend->scale,
        .rope_scale = attend->rope.scale,
        .growth_rate = attend->growth.rate,
        .growth_period = attend->growth.period,
        .gated = attend->gated,
        .norms_values = attend->norms_values,
    };
    int first = op->out ? 0 : attend->heads, stored = attend->reads_only ? 0 : op->pool->latent_size ? 1 : 2;
    struct kernel kernel = kernel_for(r, op, &shader_attend_place, first);
    kernel_turn_heads(&kernel, &attend->rope, turns_halves);
    record_launch(r, &kernel, args, attend->heads + stored * op->pool->kv_heads - first, r->shape.rows);
}

/* A long prompt at depth is launched some rows at a time, so that it can be cut into parts. */
static void attend_rows(struct recorder *r, const struct op *op, struct attend_args args, int mode)
{
    struct kernel kernel = kernel_for(r, op, &shader_attend, mode);
    int rows = r->shape.rows, group = op->attend.heads / op->pool->kv_heads, pages = r->shape.pages;
    if (op->pool->window)
        pages = MIN(pages, DIVIDE_UP(op->pool->window, PAGE_TOKENS) + 1 +
                               op->attend.whole_span * DIVIDE_UP(rows, PAGE_TOKENS));
    if (op->kind == OP_SPARSE_ATTEND)
        pages = MIN(pages, DIVIDE_UP((chosen_groups(r->v, op) + 1) * op->pool->key_group, PAGE_TOKENS));
    args.tile_rows = rows == 1 || op->kind == OP_SPARSE_ATTEND ? 1 : mode == ATTEND_WHOLE ? PROMPT_TILE_ROWS : 8;
    kernel.constants[THREADS] = ROW_THREADS;
    kernel.constants[QUERIES] = op->pool->head_size > 256 || args.tile_rows * group <= 8 ? 8 : 16;
    args.chunks = DIVIDE_UP(MIN(args.tile_rows, rows) * group, kernel.constants[QUERIES]);
    double row_work = 4.0 * pages * PAGE_TOKENS * op->attend.heads * (op->pool->head_size + value_size(op->pool));
    int most = (int)MIN(MAX(r->v->options.submission_work / row_work, PROMPT_TILE_ROWS), rows);
    for (int count; args.first_row < rows; args.first_row += count) {
        count = MIN(most, rows - args.first_row);
        record_work(r, row_work * count);
        record_launch(r, &kernel, args, mode == ATTEND_SPLIT ? MIN(pages, MAX_SPLITS) : 1,
                      op->pool->kv_heads * args.chunks, count);
    }
}

static void record_attention(struct recorder *r, const struct op *op, bool turns_halves)
{
    struct carver carver = workspace_carver(r->v, op);
    struct attend_args args = carve_attention(r->v, op, &r->v->device.plan, &carver);
    args.keys = paged_keys_of(r, op->pool);
    args.keys.whole_span = op->attend.whole_span;
    args.chosen = view_of(r->v, op->second);
    place_heads(r, op, &args, turns_halves);
    if (!op->out)
        return;
    int mode = r->shape.rows <= MAX_SPLIT_ROWS ? ATTEND_SPLIT : ATTEND_WHOLE;
    record_barrier(r);
    attend_rows(r, op, args, mode);
    struct attend_finish_args finish = {.keys = args.keys,
                                        .gates = op->attend.gated ? queries_of(r, op) : (struct view){0},
                                        .partials = args.partials,
                                        .sinks = vector_address(op->attend.sinks)};
    record_barrier(r);
    record_emitter(r, kernel_for(r, op, &shader_attend_finish, mode), finish, emission_of(r, op->out));
}

static void record(struct recorder *r, const struct op *op)
{
    record_attention(r, op, false);
}

const struct vulkan_op vulkan_attend = {measure, record, size_pool, .emits = true};

/* An encoder's attention is the same over whole spans, with pages that are scratch. */
static struct op as_paged(const struct op *op, struct state_pool *pool)
{
    const struct span_attend_op *own = &op->span_attend;
    *pool = (struct state_pool){POOL_KV, own->heads, .head_size = own->head_size};
    return (struct op){
        op->kind,
        op->name,
        .in = op->in,
        .out = op->out,
        .pool = pool,
        .attend = {own->heads, own->query, own->key, own->value, .scale = own->scale, own->rope, .whole_span = true},
        .workspace = op->workspace};
}

size_t span_page_bytes(const struct op *op)
{
    return (size_t)op->span_attend.heads * (size_t)op->span_attend.head_size * 2 * PAGE_TOKENS * sizeof(uint16_t);
}

static void measure_span(const struct vulkan *v, const struct op *op, const struct memory_plan *plan,
                         struct carver *carver)
{
    struct state_pool pool;
    struct op paged = as_paged(op, &pool);
    carve_attention(v, &paged, plan, carver);
}

static void record_span(struct recorder *r, const struct op *op)
{
    struct state_pool pool;
    struct op paged = as_paged(op, &pool);
    record_attention(r, &paged, op->span_attend.turns_halves);
}

const struct vulkan_op vulkan_span_attend = {measure_span, record_span, .emits = true};
