/* OP_SELECT_KEYS: placing the indexer's heads, scoring each row's groups, and choosing among them. */
#include "backend/vulkan/record.h"

enum {
    SCORED_ROWS = 128, /* at a time, since each has a score for every group of the context */
    BYTE_VALUES = 256,
};

static void size_pool(const struct vulkan *v, const struct op *op)
{
    (void)v;
    size_t groups = (size_t)(PAGE_TOKENS / op->pool->key_group);
    op->pool->bytes = PAGE_TOKENS * (size_t)op->pool->head_size * sizeof(uint16_t) + groups * 4 * sizeof(int32_t);
}

static struct select_args carve_selection(const struct vulkan *v, const struct op *op, const struct memory_plan *plan,
                                          struct carver *carver)
{
    int rows = op->out ? rows_at_most(v, op->in, plan) : 0;
    struct select_args args = {.scores =
                                   carve_view(carver, MIN(rows, SCORED_ROWS), plan->context / op->pool->key_group)};
    args.queries = carve_view(carver, rows, op->select_keys.heads * op->pool->head_size).at;
    return args;
}

static void measure(const struct vulkan *v, const struct op *op, const struct memory_plan *plan, struct carver *carver)
{
    carve_selection(v, op, plan, carver);
}

static struct kernel kernel_for(const struct recorder *r, const struct op *op, const struct shader *shader, int threads)
{
    return (struct kernel){shader,
                           {[THREADS] = threads,
                            [HEADS] = op->select_keys.heads,
                            [KEY_SIZE] = op->pool->head_size,
                            [KEY_GROUP] = op->pool->key_group,
                            [CHOSEN_GROUPS] = value_of(r->v, op->out)->width}};
}

static void score_and_choose(struct recorder *r, const struct op *op, struct select_args args)
{
    struct kernel score = kernel_for(r, op, &shader_select_score, ROW_THREADS);
    struct kernel choose = kernel_for(r, op, &shader_select_choose, BYTE_VALUES);
    int groups = r->shape.pages * PAGE_TOKENS / op->pool->key_group;
    if (r->recording && groups <= args.chosen.width) /* every row sees all its keys */
        return;
    for (; args.first_row < r->shape.rows; args.first_row += SCORED_ROWS) {
        int rows = MIN(SCORED_ROWS, r->shape.rows - args.first_row);
        record_barrier(r);
        record_work(r, 4.0 * rows * groups * op->select_keys.heads * op->pool->head_size);
        record_launch(r, &score, args, DIVIDE_UP(groups, SCORED_GROUPS), rows);
        record_barrier(r);
        record_launch(r, &choose, args, rows);
    }
}

static void record(struct recorder *r, const struct op *op)
{
    const struct select_keys_op *select = &op->select_keys;
    struct carver carver = workspace_carver(r->v, op);
    struct select_args args = carve_selection(r->v, op, &r->v->device.plan, &carver);
    args.keys = paged_keys_of(r, op->pool);
    args.queries_in = view_of_column(r->v, op->in, select->query, 0);
    args.keys_in = view_of_column(r->v, op->in, select->key, 0).at;
    args.chosen = view_of(r->v, op->out);
    args.query_norm = vector_address(select->query_norm), args.key_norm = vector_address(select->key_norm);
    args.frequencies = vector_address(select->rope.frequencies);
    args.epsilon = select->epsilon, args.rope_scale = select->rope.scale;

    struct kernel kernel = kernel_for(r, op, &shader_select_place, 0);
    kernel_turn_heads(&kernel, &select->rope, false);
    kernel.constants[MODE] = SELECT_ROWS;
    record_launch(r, &kernel, args, 1 + (op->out ? select->heads : 0), r->shape.rows);
    kernel.constants[MODE] = SELECT_GROUPS;
    record_barrier(r);
    record_launch(r, &kernel, args, 1, r->shape.rows);
    if (op->out)
        score_and_choose(r, op, args);
}

const struct vulkan_op vulkan_select_keys = {measure, record, size_pool, .emits = false};
