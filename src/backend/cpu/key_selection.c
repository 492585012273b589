/* OP_SELECT_KEYS.
 *
 * A page holds its groups' keys as float16 [column][group]. It also holds what the last row of a group needs of the
 * others, so the op has no state to rewind: their keys as they came, and the RoPE positions of the first. */
#include <string.h>

#include "backend/cpu/key_groups.h"
#include "backend/cpu/rope.h"
#include "base/half.h"

enum { TILE_QUERIES = 32, DIGIT_BITS = 8 };

struct page {
    int32_t *positions;   /* [group][ROPE_STREAMS] */
    uint16_t *keys, *raw; /* the latter is [group][token but the last][column] */
};

struct scratch {
    struct rows queries, products;
    uint16_t *panel;
    struct angles angles;
};

struct job {
    const struct cpu *cpu;
    const struct op *op;
};

static int page_groups(const struct op *op)
{
    return PAGE_TOKENS / op->pool->key_group;
}

static int tile_rows(const struct op *op)
{
    return MAX(TILE_QUERIES / op->select_keys.heads, 1);
}

static size_t positions_bytes(const struct op *op)
{
    return ROUND_UP((size_t)page_groups(op) * ROPE_STREAMS * sizeof(int32_t), CACHE_LINE);
}

static struct page page_of(const struct cpu *cpu, const struct op *op, int row, int position)
{
    uint8_t *start = page_at(cpu, op->pool, row, position);
    uint16_t *keys = (uint16_t *)(start + positions_bytes(op));
    return (struct page){(int32_t *)start, keys, keys + page_groups(op) * op->pool->head_size};
}

static struct scratch carve_scratch(const struct op *op, struct carver *carver)
{
    int queries = tile_rows(op) * op->select_keys.heads;
    struct scratch scratch = {.queries = carve_rows(carver, queries, op->pool->head_size)};
    scratch.products = carve_rows(carver, queries, PANEL);
    scratch.panel = carve(carver, (size_t)op->pool->head_size * PANEL, sizeof(uint16_t));
    scratch.angles = carve_angles(&op->select_keys.rope, carver);
    return scratch;
}

static float *input_at(const struct cpu *cpu, const struct op *op, int row, struct column column)
{
    return row_at(rows_of(cpu, op->in), row) + column_of(cpu, op->in, column);
}

static void keep_raw_key(const struct cpu *cpu, const struct op *op, int row)
{
    int position = cpu->index.positions[row], length = op->pool->key_group, size = op->pool->head_size;
    int group = position % PAGE_TOKENS / length, token = position % length;
    struct page page = page_of(cpu, op, row, position);
    for (int stream = 0; !token && stream < ROPE_STREAMS; stream++)
        page.positions[group * ROPE_STREAMS + stream] =
            span_rope_position(&cpu->step->spans[cpu->index.spans[row]], position, stream);
    if (token < length - 1)
        cpu->floats->to_halves(page.raw + (group * (length - 1) + token) * size,
                               input_at(cpu, op, row, op->select_keys.key), size);
}

static void finish_group(void *context, int row, int thread)
{
    const struct job *job = context;
    const struct cpu *cpu = job->cpu;
    const struct op *op = job->op;
    const struct select_keys_op *select = &op->select_keys;
    int position = cpu->index.positions[row], length = op->pool->key_group, size = op->pool->head_size;
    if ((position + 1) % length)
        return;
    int group = position % PAGE_TOKENS / length;
    struct page page = page_of(cpu, op, row, position);
    struct scratch scratch = carve_scratch(op, &(struct carver){.base = thread_scratch(cpu, thread)});
    float *key = input_at(cpu, op, row, select->key);
    for (int token = 0; token < length - 1; token++)
        for (int i = 0; i < size; i++)
            key[i] += f16_to_float(page.raw[(group * (length - 1) + token) * size + i]);
    cpu->floats->scale(key, key, 1 / (float)length, NULL, size);
    set_angles(scratch.angles, page.positions + group * ROPE_STREAMS);
    norm_and_rotate(cpu, select->key_norm, select->epsilon, scratch.angles, key);
    cpu->floats->to_halves(scratch.panel, key, size);
    for (int i = 0; i < size; i++)
        page.keys[i * page_groups(op) + group] = scratch.panel[i];
}

static int whole_groups(const struct cpu *cpu, const struct op *op, int row)
{
    return (cpu->index.positions[row] + 1) / op->pool->key_group;
}

static void prepare_queries(const struct cpu *cpu, const struct op *op, struct row_tile tile,
                            const struct scratch *scratch)
{
    const struct select_keys_op *select = &op->select_keys;
    for (int row = 0, size = op->pool->head_size; row < tile.rows; row++) {
        set_row_angles(scratch->angles, cpu, tile.first_row + row);
        for (int head = 0; head < select->heads; head++) {
            float *query = row_at(scratch->queries, row * select->heads + head);
            memcpy(query, input_at(cpu, op, tile.first_row + row, select->query) + head * size,
                   (size_t)size * sizeof(float));
            norm_and_rotate(cpu, select->query_norm, select->epsilon, scratch->angles, query);
        }
    }
}

static void add_positive(float *restrict sums, const float *restrict products)
{
    for (int i = 0; i < PANEL; i++)
        sums[i] += products[i] > 0 ? products[i] : 0;
}

static void score(const struct cpu *cpu, const struct op *op, const struct tile_part *part)
{
    struct row_tile tile = part->tile;
    struct scratch scratch = carve_scratch(op, &(struct carver){.base = part->scratch});
    prepare_queries(cpu, op, tile, &scratch);
    int last_row = tile.first_row + tile.rows - 1, panels = DIVIDE_UP(whole_groups(cpu, op, last_row), PANEL);
    int pages = PANEL / page_groups(op), heads = op->select_keys.heads;
    for (int panel = part_first(part, panels); panel < part_end(part, panels); panel++) {
        const uint8_t *sources[PANEL];
        for (int i = 0; i < pages; i++) {
            int position = MIN((panel * pages + i) * PAGE_TOKENS, cpu->index.positions[last_row]);
            sources[i] = (const uint8_t *)page_of(cpu, op, last_row, position).keys;
        }
        gather_panel((uint8_t *)scratch.panel, sources, pages, op->pool->head_size,
                     page_groups(op) * (int)sizeof(uint16_t));
        cpu->floats->multiply(&(struct float_product){
            LAYOUT_F16, scratch.panel, op->pool->head_size, tile.rows * heads, scratch.queries.values,
            scratch.queries.stride, scratch.products.values, scratch.products.stride, .resume = false});
        for (int row = 0; row < tile.rows; row++) {
            float *sums = memset(row_at(part->scores, row) + panel * PANEL, 0, PANEL * sizeof(float));
            for (int head = 0; head < heads; head++)
                add_positive(sums, row_at(scratch.products, row * heads + head));
        }
    }
}

/* Scores are never negative, so their bits are in their order. */
static uint32_t bits_of(float score)
{
    uint32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits;
}

/* Finds the lowest score that is kept, a digit at a time. `wanted` ends as how many of those that equal it are. */
static void choose_row(const float *scores, int count, int wanted, float *chosen)
{
    uint32_t lowest = 0, known = 0, digits = (1 << DIGIT_BITS) - 1;
    for (int shift = 32 - DIGIT_BITS; shift >= 0; known |= digits << shift, shift -= DIGIT_BITS) {
        int counts[1 << DIGIT_BITS] = {0};
        for (int i = 0; i < count; i++)
            if ((bits_of(scores[i]) & known) == lowest)
                counts[bits_of(scores[i]) >> shift & digits]++;
        uint32_t digit = digits;
        for (; counts[digit] < wanted; digit--)
            wanted -= counts[digit];
        lowest |= digit << shift;
    }
    for (int i = 0; i < count; i++)
        if (bits_of(scores[i]) > lowest || (bits_of(scores[i]) == lowest && wanted-- > 0))
            *chosen++ = (float)i;
}

static void choose(const struct cpu *cpu, const struct op *op, const struct tile_part *part)
{
    for (int i = part_first(part, part->tile.rows); i < part_end(part, part->tile.rows); i++)
        choose_row(row_at(part->scores, i), whole_groups(cpu, op, part->tile.first_row + i),
                   value_of(cpu, op->out)->width, row_at(rows_of(cpu, op->out), part->tile.first_row + i));
}

static struct tile_work carve_work(const struct cpu *cpu, const struct op *op, const struct memory_plan *plan,
                                   struct carver *carver)
{
    return tile_work_carve(cpu, plan->max_rows, tile_rows(op), plan->context / op->pool->key_group, carver);
}

static void run(struct cpu *cpu, const struct op *op)
{
    for_rows(cpu, op, cpu->step->row_count, keep_raw_key);
    pool_for(cpu->pool, cpu->step->row_count, finish_group, &(struct job){cpu, op});
    if (!op->out)
        return;
    struct tile_work work = carve_work(cpu, op, &cpu->device.plan, &(struct carver){.base = op->workspace});
    for (int span = 0; span < cpu->step->span_count; span++) {
        int row = cpu->index.first_rows[span], end = row + cpu->step->spans[span].row_count;
        while (row < end && whole_groups(cpu, op, row) <= value_of(cpu, op->out)->width)
            row++;
        for (; row < end; row += tile_rows(op))
            work.tiles[work.count++] = (struct row_tile){row, MIN(tile_rows(op), end - row), 0};
    }
    tile_work_run(cpu, op, &work, (tile_phase *const[]){score, choose, NULL});
}

static bool compile(struct cpu *cpu, const struct op *op, struct error *err)
{
    (void)err;
    struct carver measure = {0};
    carve_scratch(op, &measure);
    AT_LEAST(cpu->thread_bytes, measure.used);
    op->pool->bytes = positions_bytes(op) + PAGE_TOKENS * (size_t)op->pool->head_size * sizeof(uint16_t);
    return true;
}

static size_t workspace_bytes(const struct cpu *cpu, const struct op *op, const struct memory_plan *plan)
{
    struct carver measure = {0};
    carve_work(cpu, op, plan, &measure);
    return measure.used;
}

const struct cpu_op cpu_select_keys = {compile, workspace_bytes, run};
