/* OP_SPARSE_ATTEND. A row sees few enough keys for one softmax over all of them.
 *
 * In a page, a head has its groups in turn, and then any scales. A group is its keys as [column][token], and then its
 * values as [panel][token][column]. */
#include <string.h>

#include "backend/cpu/key_groups.h"
#include "backend/cpu/rope.h"

enum { TILE_QUERIES = 96, VALUE_RUN = 128 };

struct sizes {
    int head_size, padded_size, sharing; /* the last is the query heads of a key head */
    int group, chosen;                   /* keys in a group, and the groups that a row may choose */
    int value_bytes, group_bytes, head_bytes, tile_rows;
    enum layout_id layout;
};

struct scratch {
    struct rows queries;    /* later the results */
    const uint8_t **groups; /* that the tile reads, in order */
    uint8_t *panel;
    struct angles angles;
};

static struct sizes sizes_of(const struct cpu *cpu, const struct op *op)
{
    const struct state_pool *pool = op->pool;
    struct sizes s = {
        .head_size = pool->head_size,
        .padded_size = whole_panels(pool->head_size),
        .sharing = op->attend.heads / pool->kv_heads,
        .group = pool->key_group,
        .chosen = value_of(cpu, op->second)->width,
        .value_bytes = cpu->kv_bits < 16 ? 1 : 2,
        .layout = cpu->kv_bits < 16 ? PLAIN_BYTES : LAYOUT_F16,
    };
    s.group_bytes = s.group * (s.head_size + s.padded_size) * s.value_bytes;
    s.head_bytes =
        PAGE_TOKENS / s.group * s.group_bytes + (cpu->kv_bits < 16 ? 2 * PAGE_TOKENS * (int)sizeof(float) : 0);
    s.tile_rows = MAX(TILE_QUERIES / s.sharing, 1);
    return s;
}

static struct scratch carve_scratch(const struct op *op, const struct sizes *s, struct carver *carver)
{
    struct scratch scratch = {.queries = carve_rows(carver, s->tile_rows * s->sharing, s->head_size)};
    scratch.groups = carve(carver, (size_t)s->chosen + PANEL, sizeof *scratch.groups);
    scratch.panel = carve(carver, (size_t)MAX(s->padded_size, VALUE_RUN) * PANEL, sizeof(uint16_t));
    scratch.angles = carve_angles(&op->attend.rope, carver);
    return scratch;
}

static uint8_t *group_at(const struct cpu *cpu, const struct op *op, const struct sizes *s, struct row_tile tile,
                         int position)
{
    return page_at(cpu, op->pool, tile.first_row, position) + tile.kv_head * s->head_bytes +
           position % PAGE_TOKENS / s->group * s->group_bytes;
}

/* The key's, which the value's follows by PAGE_TOKENS. Only pages of bytes have them. */
static float *scale_at(const struct cpu *cpu, const struct op *op, const struct sizes *s, struct row_tile tile,
                       int position)
{
    uint8_t *end = page_at(cpu, op->pool, tile.first_row, position) + (tile.kv_head + 1) * s->head_bytes;
    return (float *)end - 2 * PAGE_TOKENS + position % PAGE_TOKENS;
}

static float *head_at(const struct cpu *cpu, const struct op *op, int row, struct column column, int head)
{
    return row_at(rows_of(cpu, op->in), row) + column_of(cpu, op->in, column) + head * op->pool->head_size;
}

static float *query_at(const struct cpu *cpu, const struct op *op, int row, int head)
{
    return head_at(cpu, op, row, op->attend.query, op->attend.gated ? 2 * head : head);
}

/* Leaves a key or a value at the start of the scratch's panel, as a page has it. */
static void encode(const struct cpu *cpu, const struct sizes *s, const struct scratch *scratch, const float *head,
                   float *scale)
{
    float *padded = memset(scratch->queries.values, 0, (size_t)s->padded_size * sizeof(float));
    memcpy(padded, head, (size_t)s->head_size * sizeof(float));
    if (cpu->kv_bits < 16)
        *scale = cpu->floats->to_bytes((int8_t *)scratch->panel, padded, s->padded_size);
    else
        cpu->floats->to_halves((uint16_t *)scratch->panel, padded, s->padded_size);
}

static void store_head(const struct cpu *cpu, const struct op *op, const struct sizes *s, const struct scratch *scratch,
                       struct row_tile at)
{
    int position = cpu->index.positions[at.first_row], token = position % s->group, line = PANEL * s->value_bytes;
    uint8_t *keys = group_at(cpu, op, s, at, position), *values = keys + s->head_size * s->group * s->value_bytes;
    float *scales = cpu->kv_bits < 16 ? scale_at(cpu, op, s, at, position) : NULL;
    encode(cpu, s, scratch, head_at(cpu, op, at.first_row, op->attend.key, at.kv_head), scales);
    for (int i = 0; i < s->head_size; i++) {
        if (cpu->kv_bits < 16)
            keys[i * s->group + token] = scratch->panel[i];
        else
            ((uint16_t *)keys)[i * s->group + token] = ((const uint16_t *)scratch->panel)[i];
    }
    encode(cpu, s, scratch, head_at(cpu, op, at.first_row, op->attend.value, at.kv_head),
           scales ? scales + PAGE_TOKENS : NULL);
    for (int panel = 0; panel < s->padded_size / PANEL; panel++)
        memcpy(values + (panel * s->group + token) * line, scratch->panel + panel * line, (size_t)line);
}

struct job {
    const struct cpu *cpu;
    const struct op *op;
};

static void place_row(void *context, int row, int thread)
{
    const struct job *job = context;
    const struct cpu *cpu = job->cpu;
    const struct op *op = job->op;
    const struct attend_op *attend = &op->attend;
    struct sizes s = sizes_of(cpu, op);
    struct scratch scratch = carve_scratch(op, &s, &(struct carver){.base = thread_scratch(cpu, thread)});
    set_row_angles(scratch.angles, cpu, row);
    for (int head = 0; op->out && head < attend->heads; head++)
        norm_and_rotate(cpu, attend->query_norm, attend->epsilon, scratch.angles, query_at(cpu, op, row, head));
    for (int head = 0; head < op->pool->kv_heads; head++) {
        norm_and_rotate(cpu, attend->key_norm, attend->epsilon, scratch.angles,
                        head_at(cpu, op, row, attend->key, head));
        store_head(cpu, op, &s, &scratch, (struct row_tile){row, 1, head});
    }
}

static int visible_keys(const struct cpu *cpu, const struct sizes *s, int row)
{
    int keys = cpu->index.positions[row] + 1;
    return MIN(keys / s->group, s->chosen) * s->group + keys % s->group;
}

static bool sees_all(const struct cpu *cpu, const struct sizes *s, int row)
{
    return visible_keys(cpu, s, row) == cpu->index.positions[row] + 1;
}

/* Of the first key in the tile's group number `index`. */
static int group_position(const struct cpu *cpu, const struct op *op, const struct sizes *s, struct row_tile tile,
                          int index)
{
    if (sees_all(cpu, s, tile.first_row))
        return index * s->group;
    return index < s->chosen ? (int)row_at(rows_of(cpu, op->second), tile.first_row)[index] * s->group
                             : cpu->index.positions[tile.first_row] / s->group * s->group;
}

/* Returns how many keys the tile's last row sees. The last group is repeated to fill a panel. */
static int list_groups(const struct cpu *cpu, const struct op *op, const struct sizes *s, struct row_tile tile,
                       const uint8_t **groups)
{
    int keys = visible_keys(cpu, s, tile.first_row + tile.rows - 1);
    for (int i = 0; i < whole_panels(keys) / s->group; i++)
        groups[i] = group_at(cpu, op, s, tile, group_position(cpu, op, s, tile, MIN(i, (keys - 1) / s->group)));
    return keys;
}

static void prefetch_groups(const uint8_t *const *groups, int count, int offset, int bytes)
{
    for (int i = 0; i < count; i++)
        for (int at = offset; at < offset + bytes; at += CACHE_LINE)
            __builtin_prefetch(groups[i] + at, 0, 2);
}

static void score(const struct cpu *cpu, const struct op *op, const struct tile_part *part)
{
    struct sizes s = sizes_of(cpu, op);
    struct scratch scratch = carve_scratch(op, &s, &(struct carver){.base = part->scratch});
    struct row_tile tile = part->tile;
    int queries = tile.rows * s.sharing, panels = DIVIDE_UP(list_groups(cpu, op, &s, tile, scratch.groups), PANEL);
    for (int i = 0; i < queries; i++)
        cpu->floats->scale(row_at(scratch.queries, i),
                           query_at(cpu, op, tile.first_row + i / s.sharing, tile.kv_head * s.sharing + i % s.sharing),
                           op->attend.scale, NULL, s.head_size);
    for (int i = part_first(part, panels), count = PANEL / s.group, unit = s.group * s.value_bytes;
         i < part_end(part, panels); i++) {
        gather_panel(scratch.panel, scratch.groups + i * count, count, s.head_size, unit);
        if (i + 1 < panels)
            prefetch_groups(scratch.groups + (i + 1) * count, count, 0, MIN(s.head_size * unit, 4 * CACHE_LINE));
        cpu->floats->multiply(&(struct float_product){
            s.layout, scratch.panel, s.head_size, queries, scratch.queries.values, scratch.queries.stride,
            part->scores.values + i * PANEL, part->scores.stride, .resume = false});
    }
}

/* The scales of keys go into the scores, and those of values into the weights. */
static void gather_scales(const struct cpu *cpu, const struct op *op, const struct sizes *s, struct row_tile tile,
                          int keys, struct rows scales)
{
    for (int key = 0; key < keys; key += s->group) {
        const float *kept = scale_at(cpu, op, s, tile, group_position(cpu, op, s, tile, key / s->group));
        memcpy(row_at(scales, 0) + key, kept, (size_t)s->group * sizeof(float));
        memcpy(row_at(scales, 1) + key, kept + PAGE_TOKENS, (size_t)s->group * sizeof(float));
    }
}

static void take_softmax(const struct cpu *cpu, const struct op *op, const struct tile_part *part)
{
    struct sizes s = sizes_of(cpu, op);
    struct row_tile tile = part->tile;
    int queries = tile.rows * s.sharing, keys = visible_keys(cpu, &s, tile.first_row + tile.rows - 1);
    struct rows scales = carve_rows(&(struct carver){.base = part->scratch}, 2, (s.chosen + 1) * s.group);
    if (cpu->kv_bits < 16)
        gather_scales(cpu, op, &s, tile, keys, scales);
    for (int i = part_first(part, queries); i < part_end(part, queries); i++) {
        float *scores = row_at(part->scores, i);
        int visible = visible_keys(cpu, &s, tile.first_row + i / s.sharing);
        if (cpu->kv_bits < 16)
            cpu->floats->scale(scores, scores, 1, row_at(scales, 0), visible);
        float total = cpu->floats->exponentiate(scores, scores, cpu->floats->highest(scores, visible), 1, visible);
        cpu->floats->scale(scores, scores, 1 / total, cpu->kv_bits < 16 ? row_at(scales, 1) : NULL, visible);
        memset(scores + visible, 0, (size_t)(keys - visible) * sizeof(float));
    }
}

static void write_results(const struct cpu *cpu, const struct op *op, const struct sizes *s, struct row_tile tile,
                          struct rows sums, int first, int count)
{
    for (int i = 0; i < tile.rows * s->sharing && count > 0; i++) {
        int row = tile.first_row + i / s->sharing, head = tile.kv_head * s->sharing + i % s->sharing;
        float *out = row_at(rows_of(cpu, op->out), row) + head * s->head_size + first;
        memcpy(out, row_at(sums, i) + first, (size_t)count * sizeof(float));
        if (op->attend.gated)
            cpu->floats->times_sigmoid(out, out, query_at(cpu, op, row, head) + s->head_size + first, count);
    }
}

static void weigh_values(const struct cpu *cpu, const struct op *op, const struct tile_part *part)
{
    struct sizes s = sizes_of(cpu, op);
    struct scratch scratch = carve_scratch(op, &s, &(struct carver){.base = part->scratch});
    int keys = list_groups(cpu, op, &s, part->tile, scratch.groups), unit = s.group * PANEL * s.value_bytes;
    int first = part_first(part, s.padded_size / PANEL), end = part_end(part, s.padded_size / PANEL);
    for (int key = 0; key < keys; key += VALUE_RUN) {
        const uint8_t *const *groups = scratch.groups + key / s.group;
        int count = MIN(VALUE_RUN, keys - key), group_count = DIVIDE_UP(count, s.group);
        for (int panel = first; panel < end; panel++) {
            int offset = s.head_size * s.group * s.value_bytes + panel * unit;
            for (int i = 0; i < group_count; i++)
                memcpy(scratch.panel + i * unit, groups[i] + offset, (size_t)unit);
            if (panel + 1 < end)
                prefetch_groups(groups, group_count, offset + unit, unit);
            cpu->floats->multiply(&(struct float_product){s.layout, scratch.panel, count, part->tile.rows * s.sharing,
                                                          part->scores.values + key, part->scores.stride,
                                                          scratch.queries.values + panel * PANEL,
                                                          scratch.queries.stride, .resume = key > 0});
        }
    }
    write_results(cpu, op, &s, part->tile, scratch.queries, first * PANEL,
                  MIN(end * PANEL, s.head_size) - first * PANEL);
}

static struct tile_work carve_work(const struct cpu *cpu, const struct op *op, const struct memory_plan *plan,
                                   struct carver *carver)
{
    struct sizes s = sizes_of(cpu, op);
    return tile_work_carve(cpu, plan->max_rows * op->pool->kv_heads, s.tile_rows * s.sharing, (s.chosen + 1) * s.group,
                           carver);
}

/* Rows that see all keys share a tile, and every other has its own. */
static void run(struct cpu *cpu, const struct op *op)
{
    pool_for(cpu->pool, cpu->step->row_count, place_row, &(struct job){cpu, op});
    if (!op->out)
        return;
    struct sizes s = sizes_of(cpu, op);
    struct tile_work work = carve_work(cpu, op, &cpu->device.plan, &(struct carver){.base = op->workspace});
    for (int head = 0; head < op->pool->kv_heads; head++) {
        for (int row = 0, end; row < cpu->step->row_count; row = end) {
            for (end = row + 1; end < MIN(row + s.tile_rows, cpu->step->row_count); end++)
                if (cpu->index.spans[end] != cpu->index.spans[row] || !sees_all(cpu, &s, end))
                    break;
            work.tiles[work.count++] = (struct row_tile){row, end - row, head};
        }
    }
    tile_work_run(cpu, op, &work, (tile_phase *const[]){score, take_softmax, weigh_values, NULL});
}

static bool compile(struct cpu *cpu, const struct op *op, struct error *err)
{
    (void)err;
    struct sizes s = sizes_of(cpu, op);
    struct carver measure = {0}, scales = {0};
    carve_scratch(op, &s, &measure);
    carve_rows(&scales, 2, (s.chosen + 1) * s.group);
    AT_LEAST(cpu->thread_bytes, MAX(measure.used, scales.used));
    op->pool->bytes = (size_t)op->pool->kv_heads * (size_t)s.head_bytes;
    return true;
}

static size_t workspace_bytes(const struct cpu *cpu, const struct op *op, const struct memory_plan *plan)
{
    struct carver measure = {0};
    carve_work(cpu, op, plan, &measure);
    return measure.used;
}

const struct cpu_op cpu_sparse_attend = {compile, workspace_bytes, run};
