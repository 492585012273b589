/* Attention over paged keys and values: float16, or 8 or 4 bits with a scale for each head of each token.
 *
 * Keys are taken in segments that absolute position fixes. Each segment has a softmax of its own, and a query's
 * segments are merged in ascending order: as they are made when there are many queries, or afterwards when there are
 * few and the segments themselves are shared out among the threads.
 *
 * In a page, a head's keys are float panels with a token to a lane, and its values are panels with a column to a
 * lane. So both products run on the kernel that float weights use. A latent pool has only the keys, which
 * are transposed as they are read to serve as values. With 4 bits, a byte also holds the column that is half a head on,
 * and panels are widened to bytes as they are read. */
#include <math.h>
#include <string.h>

#include "backend/cpu/internal.h"
#include "backend/cpu/kv_nibbles.h"
#include "backend/cpu/maths.h"
#include "backend/cpu/rope.h"
#include "backend/cpu/transpose.h"

enum {
    SEGMENT = 4 * PAGE_TOKENS,
    TILE_QUERIES = 96, /* that share one read of the keys */
    MOST_ROTATED = 256,
    SPLIT_QUERIES = 32, /* a tile with no more than these has its segments shared out */
};

/* Finite, so that a segment which lies wholly before a window still has a softmax, which then merges to nothing. */
#define OUTSIDE_WINDOW (-1e30f)

/* An op's sizes. */
struct attention {
    const struct attend_op *op;
    const struct state_pool *pool;
    int head_size, value_size, group;
    enum layout_id page_layout;
    int half, rotated; /* with 4 bits: the columns in the low nibbles, and those that rotate together. Otherwise 0 */
};

/* One query's softmax over some keys: the sum of exp(score - highest), and the values weighted likewise. */
struct partial {
    float highest, total;
    alignas(CACHE_LINE) float values[];
};

/* Consecutive rows of one span, with all the query heads of one key head. */
struct tile {
    int first_row, rows, kv_head;
    int own_row;   /* the first, among the op's own rows */
    int first_key; /* the start of the page where its first row's window begins */
    int first_task;
    char *partials; /* [segment][query] when a task takes one segment; NULL when it takes them all */
};

struct job {
    const struct cpu *cpu;
    const struct attention *sizes;
    struct rows queries, keys, values, out; /* `out` has no values when keys are only stored */
    int rows;
    int place_rows, place_heads; /* the rows and key heads of one place_task */
    bool outputs_only;           /* the op's rows are those of the step's outputs */
    char *partials;
    struct tile *tiles;
    int tile_count, task_count;
    size_t partials_used;
};

struct workspace {
    struct rows queries, scores;
    char *merged, *partials;
    struct angles angles;
    float *padded;       /* one head, in whole panels */
    uint8_t *coded;      /* likewise, as a page has it */
    uint8_t *transposed; /* a panel of a page's values, from a latent pool */
    uint8_t *widened;    /* a panel of keys or values of 4 bits */
};

static size_t partial_bytes(const struct attention *a)
{
    return sizeof(struct partial) + (size_t)whole_panels(a->value_size) * sizeof(float);
}

static struct partial *partial_at(const struct attention *a, char *partials, int index)
{
    return (struct partial *)(partials + (size_t)index * partial_bytes(a));
}

static int tile_rows(const struct attention *a)
{
    return MAX(TILE_QUERIES / a->group, 1);
}

static int split_rows(const struct attention *a)
{
    return MAX(SPLIT_QUERIES / a->group, 1);
}

static struct workspace carve_workspace(const struct attention *a, struct carver *carver)
{
    int queries = tile_rows(a) * a->group;
    struct workspace w;
    w.queries = carve_rows(carver, queries, a->head_size);
    w.scores = carve_rows(carver, queries, SEGMENT);
    w.merged = carve(carver, (size_t)queries, partial_bytes(a));
    w.partials = carve(carver, (size_t)queries, partial_bytes(a));
    w.angles = carve_angles(&a->op->rope, carver);
    w.padded = carve(carver, (size_t)whole_panels(a->head_size), sizeof(float));
    w.coded = carve(carver, (size_t)whole_panels(a->head_size), sizeof(uint16_t));
    w.widened = carve(carver, (size_t)a->half, 2 * PANEL);
    w.transposed = carve(carver, a->pool->latent_size ? PAGE_TOKENS * PANEL : 0, sizeof(uint16_t));
    return w;
}

static struct workspace workspace_of(const struct job *job, int thread)
{
    return carve_workspace(job->sizes, &(struct carver){.base = thread_scratch(job->cpu, thread)});
}

static int value_bytes(const struct attention *a)
{
    return a->page_layout == PLAIN_BYTES ? 1 : 2;
}

static int stored_key_columns(const struct attention *a)
{
    return a->half ? a->half : a->head_size;
}

static int panels_bytes(const struct attention *a)
{
    int value_columns = a->pool->latent_size ? 0 : whole_panels(stored_key_columns(a));
    return PAGE_TOKENS * (stored_key_columns(a) + value_columns) * value_bytes(a);
}

static int head_bytes(const struct attention *a)
{
    int scales = a->page_layout != PLAIN_BYTES ? 0 : a->pool->latent_size ? PAGE_TOKENS : 2 * PAGE_TOKENS;
    return panels_bytes(a) + scales * (int)sizeof(float);
}

/* Where the page that holds `position` of this row's sequence has the head's keys. Values and any scales follow. */
static uint8_t *page_head(const struct job *job, int row, int kv_head, int position)
{
    const struct step_span *span = &job->cpu->step->spans[job->cpu->index.spans[row]];
    const struct state_pool *pool = job->sizes->pool;
    size_t page = (size_t)span_pages(span, pool)[position / PAGE_TOKENS];
    return pool->base + page * pool->stride + kv_head * head_bytes(job->sizes);
}

static uint8_t *key_panel(const struct attention *a, uint8_t *head, int position)
{
    return head + position % PAGE_TOKENS / PANEL * stored_key_columns(a) * PANEL * value_bytes(a);
}

static uint8_t *value_panel(const struct attention *a, uint8_t *head, int column)
{
    return head + (stored_key_columns(a) + column) * PAGE_TOKENS * value_bytes(a);
}

static float *page_scales(const struct attention *a, uint8_t *head, bool of_values)
{
    return (float *)(head + panels_bytes(a)) + (of_values && !a->pool->latent_size) * PAGE_TOKENS;
}

/* A panel of keys, of which only the columns from `first` to `end` need be there. */
static const uint8_t *read_keys(const struct job *job, const struct workspace *w, uint8_t *head, int position,
                                int first, int end)
{
    const struct attention *a = job->sizes;
    const uint8_t *panel = key_panel(a, head, position);
    for (int column = first; a->half && column < end; column += PANEL)
        job->cpu->floats->widen_nibbles(w->widened + column * PANEL, panel + column % a->half * PANEL,
                                        column / a->half * 4, PANEL * PANEL);
    return a->half ? w->widened : panel;
}

/* The values of a page's first `tokens`, from `column` on. */
static const uint8_t *read_values(const struct job *job, const struct workspace *w, uint8_t *head, int column,
                                  int tokens)
{
    const struct attention *a = job->sizes;
    int line = PANEL * value_bytes(a);
    if (a->pool->latent_size) {
        for (int token = 0; token < tokens; token += PANEL)
            transpose_square(w->transposed + token * line,
                             read_keys(job, w, head, token, column, column + PANEL) + column * line,
                             (size_t)value_bytes(a));
        return w->transposed;
    }
    if (!a->half)
        return value_panel(a, head, column);
    job->cpu->floats->widen_nibbles(w->widened, value_panel(a, head, column % a->half), column / a->half * 4,
                                    PAGE_TOKENS * PANEL);
    return w->widened;
}

static int step_row_of(const struct job *job, int own_row)
{
    return job->outputs_only ? job->cpu->step->outputs[own_row].row : own_row;
}

static float *query_at(const struct job *job, int row, int head)
{
    return row_at(job->queries, row) + head * job->sizes->head_size * (job->sizes->op->gated ? 2 : 1);
}

/* Leaves a key or a value in `coded`. */
static void encode_head(const struct job *job, const struct workspace *w, const float *x, bool normed, float *scale)
{
    const struct attention *a = job->sizes;
    int width = whole_panels(a->head_size);
    memcpy(w->padded, x, (size_t)a->head_size * sizeof *x);
    memset(w->padded + a->head_size, 0, (size_t)(width - a->head_size) * sizeof *x);
    if (normed)
        rms_norm(job->cpu->floats, w->padded, w->padded, NULL, a->head_size, a->op->epsilon);
    if (a->half) {
        spread_outliers(w->padded, a->head_size, a->rotated);
        *scale = to_nibbles(memset(w->coded, 0, 2 * (size_t)a->half), w->padded, a->head_size);
        for (int i = 0; i < a->half; i++)
            w->coded[i] |= (uint8_t)(w->coded[a->half + i] << 4);
    } else if (a->page_layout == PLAIN_BYTES) {
        *scale = job->cpu->floats->to_bytes((int8_t *)w->coded, w->padded, width);
    } else {
        job->cpu->floats->to_halves((uint16_t *)w->coded, w->padded, width);
    }
}

/* The value goes first, since it may be the very floats that then become the key. */
static void store_head(const struct job *job, const struct workspace *w, int row, int kv_head)
{
    const struct attention *a = job->sizes;
    int position = job->cpu->index.positions[row], token = position % PAGE_TOKENS, line = PANEL * value_bytes(a);
    uint8_t *head = page_head(job, row, kv_head, position), *keys = key_panel(a, head, position);
    if (!a->pool->latent_size) {
        const float *value = row_at(job->values, row) + kv_head * a->head_size;
        encode_head(job, w, value, a->op->norms_values, page_scales(a, head, true) + token);
        for (int first = 0; first < stored_key_columns(a); first += PANEL)
            memcpy(value_panel(a, head, first) + token * line, w->coded + first * value_bytes(a), (size_t)line);
    }
    float *key = row_at(job->keys, row) + kv_head * a->head_size;
    norm_and_rotate(job->cpu, a->op->key_norm, a->op->epsilon, w->angles, key);
    encode_head(job, w, key, false, page_scales(a, head, false) + token);
    for (int i = 0, at = position % PANEL; i < stored_key_columns(a); i++, at += PANEL) {
        if (a->page_layout == PLAIN_BYTES)
            keys[at] = w->coded[i];
        else
            ((uint16_t *)keys)[at] = ((const uint16_t *)w->coded)[i];
    }
}

/* Norms and rotates the rows' queries and keys, and writes their keys and values to the pages. */
static void place_task(void *context, int task, int thread)
{
    const struct job *job = context;
    const struct attention *a = job->sizes;
    struct workspace w = workspace_of(job, thread);
    int parts = a->pool->kv_heads / job->place_heads, first_row = task / parts * job->place_rows;
    int first = task % parts * job->place_heads, end = first + job->place_heads;
    for (int row = first_row; row < MIN(first_row + job->place_rows, job->rows); row++) {
        set_row_angles(w.angles, job->cpu, step_row_of(job, row));
        for (int head = first * a->group; head < end * a->group && job->out.values; head++)
            norm_and_rotate(job->cpu, a->op->query_norm, a->op->epsilon, w.angles, query_at(job, row, head));
        bool stores = !a->op->reads_only && row < first_leaf_row(job->cpu->step);
        for (int head = first; head < end && stores; head++)
            store_head(job, &w, row, head);
    }
}

/* One head of a leaf's page: the trunk's keys and values, and then its own. */
static void place_leaf_task(void *context, int task, int thread)
{
    const struct job *job = context;
    const struct cpu *cpu = job->cpu;
    struct workspace w = workspace_of(job, thread);
    int row = first_leaf_row(cpu->step) + task / job->sizes->pool->kv_heads, head = task % job->sizes->pool->kv_heads;
    const struct step_span *leaf = &cpu->step->spans[cpu->index.spans[row]];
    memcpy(page_head(job, row, head, leaf->position),
           page_head(job, cpu->index.first_rows[leaf->trunk], head, leaf->position), (size_t)head_bytes(job->sizes));
    set_row_angles(w.angles, cpu, row);
    store_head(job, &w, row, head);
}

static int segment_start(const struct tile *tile, int segment)
{
    return (tile->first_key / SEGMENT + segment) * SEGMENT;
}

/* The keys that a segment skips, whose pages may be gone. They would only add zeros to its sums. */
static int skipped_keys(const struct tile *tile, int segment)
{
    return segment ? 0 : tile->first_key % SEGMENT;
}

/* The position after the last that a row sees. */
static int keys_end(const struct job *job, int row)
{
    const struct step_span *span = &job->cpu->step->spans[job->cpu->index.spans[row]];
    if (job->sizes->op->whole_span)
        return span->position + span->row_count;
    return job->cpu->index.positions[row] + 1 + (job->sizes->pool->window ? job->cpu->step->rows[row].ahead : 0);
}

static int window_start(const struct job *job, int row)
{
    return job->sizes->pool->window ? MAX(job->cpu->index.positions[row] + 1 - job->sizes->pool->window, 0) : 0;
}

/* How many of a segment's keys this row of the tile reaches: perhaps none. */
static int visible_keys(const struct job *job, const struct tile *tile, int row, int segment)
{
    int count = keys_end(job, tile->first_row + row) - segment_start(tile, segment);
    return MIN(MAX(count, 0), SEGMENT);
}

static int segment_count(const struct job *job, const struct tile *tile)
{
    return DIVIDE_UP(keys_end(job, tile->first_row + tile->rows - 1) - segment_start(tile, 0), SEGMENT);
}

/* The scales of keys go into the scores, and those of values into the weights. */
static void apply_scales(const struct job *job, const struct tile *tile, int segment, bool of_values, float *scores,
                         int count)
{
    for (int key = skipped_keys(tile, segment); key < count && job->sizes->page_layout == PLAIN_BYTES;
         key += PAGE_TOKENS) {
        uint8_t *head = page_head(job, tile->first_row, tile->kv_head, segment_start(tile, segment) + key);
        job->cpu->floats->scale(scores + key, scores + key, 1, page_scales(job->sizes, head, of_values),
                                MIN(PAGE_TOKENS, count - key));
    }
}

static void attend_segment(const struct job *job, const struct tile *tile, const struct workspace *w, int segment,
                           char *partials)
{
    const struct attention *a = job->sizes;
    const struct float_kernels *floats = job->cpu->floats;
    int queries = tile->rows * a->group, keys = visible_keys(job, tile, tile->rows - 1, segment);
    int skipped = skipped_keys(tile, segment);
    for (int key = skipped; key < keys; key += PANEL) {
        uint8_t *head = page_head(job, tile->first_row, tile->kv_head, segment_start(tile, segment) + key);
        floats->multiply(&(struct float_product){a->page_layout, read_keys(job, w, head, key, 0, a->head_size),
                                                 a->head_size, queries, w->queries.values, w->queries.stride,
                                                 w->scores.values + key, w->scores.stride, .resume = false});
    }
    for (int query = 0; query < queries; query++) {
        struct partial *partial = partial_at(a, partials, query);
        float *scores = row_at(w->scores, query);
        int visible = visible_keys(job, tile, query / a->group, segment);
        apply_scales(job, tile, segment, false, scores, visible);
        int too_old = window_start(job, tile->first_row + query / a->group) - segment_start(tile, segment);
        for (int key = 0; key < MIN(too_old, visible); key++)
            scores[key] = OUTSIDE_WINDOW;
        partial->highest = floats->highest(scores, visible);
        partial->total = floats->exponentiate(scores, scores, partial->highest, 1, visible);
        apply_scales(job, tile, segment, true, scores, visible);
        memset(scores + visible, 0, (size_t)(keys - visible) * sizeof(float));
    }
    for (int key = skipped; key < keys; key += PAGE_TOKENS) {
        uint8_t *head = page_head(job, tile->first_row, tile->kv_head, segment_start(tile, segment) + key);
        for (int column = 0, tokens = MIN(PAGE_TOKENS, keys - key); column < a->value_size; column += PANEL)
            floats->multiply(&(struct float_product){a->page_layout, read_values(job, w, head, column, tokens), tokens,
                                                     queries, w->scores.values + key, w->scores.stride,
                                                     partial_at(a, partials, 0)->values + column,
                                                     partial_bytes(a) / sizeof(float), .resume = key > skipped});
    }
}

static void merge_segment(const struct job *job, const struct tile *tile, int query, int segment, char *merged,
                          char *partials)
{
    const struct attention *a = job->sizes;
    if (!visible_keys(job, tile, query / a->group, segment))
        return;
    struct partial *sum = partial_at(a, merged, query), *next = partial_at(a, partials, query);
    float gap = next->highest - sum->highest;
    float fade = fabsf(gap) > EXP_LIMIT ? 0 : (float)exact_exp(-fabsf(gap));
    float sum_factor = gap > 0 ? fade : 1, next_factor = gap > 0 ? 1 : fade;
    job->cpu->floats->blend(sum->values, sum_factor, next->values, next_factor, a->value_size);
    sum->total = sum->total * sum_factor + next->total * next_factor;
    sum->highest = MAX(sum->highest, next->highest);
}

static void finish_query(const struct job *job, const struct tile *tile, int query, char *merged)
{
    const struct attention *a = job->sizes;
    int row = tile->own_row + query / a->group, head = tile->kv_head * a->group + query % a->group;
    const struct partial *sum = partial_at(a, merged, query);
    float *out = row_at(job->out, row) + head * a->value_size, total = sum->total;
    if (a->op->sinks.values)
        total += (float)exact_exp(MIN(a->op->sinks.values[head] - sum->highest, (float)EXP_LIMIT));
    job->cpu->floats->scale(out, sum->values, 1 / total, NULL, a->value_size);
    if (a->half)
        spread_outliers(out, a->value_size, a->rotated);
    if (a->op->gated)
        job->cpu->floats->times_sigmoid(out, out, query_at(job, row, head) + a->head_size, a->head_size);
}

static char *segment_partials(const struct job *job, const struct tile *tile, int segment)
{
    return (char *)partial_at(job->sizes, tile->partials, segment * tile->rows * job->sizes->group);
}

static const struct tile *tile_of_task(const struct job *job, int task)
{
    int low = 0, high = job->tile_count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        *(job->tiles[middle].first_task <= task ? &low : &high) = middle;
    }
    return &job->tiles[low];
}

static float query_scale(const struct attend_op *op, int position)
{
    int periods = op->growth.period ? position / op->growth.period : 0;
    return periods ? op->scale * (1 + op->growth.rate * (float)exact_log(1 + periods)) : op->scale;
}

static void attend_task(void *context, int task, int thread)
{
    const struct job *job = context;
    const struct attention *a = job->sizes;
    const struct tile *tile = tile_of_task(job, task);
    struct workspace w = workspace_of(job, thread);
    for (int query = 0; query < tile->rows * a->group; query++) {
        const float *source =
            query_at(job, tile->own_row + query / a->group, tile->kv_head * a->group + query % a->group);
        float scale = query_scale(a->op, job->cpu->index.positions[tile->first_row + query / a->group]);
        job->cpu->floats->scale(row_at(w.queries, query), source, scale, NULL, a->head_size);
        if (a->half)
            spread_outliers(row_at(w.queries, query), a->head_size, a->rotated);
    }
    if (tile->partials) {
        int segment = task - tile->first_task;
        attend_segment(job, tile, &w, segment, segment_partials(job, tile, segment));
        return;
    }
    attend_segment(job, tile, &w, 0, w.merged);
    for (int segment = 1; segment < segment_count(job, tile); segment++) {
        attend_segment(job, tile, &w, segment, w.partials);
        for (int query = 0; query < tile->rows * a->group; query++)
            merge_segment(job, tile, query, segment, w.merged, w.partials);
    }
    for (int query = 0; query < tile->rows * a->group; query++)
        finish_query(job, tile, query, w.merged);
}

/* Takes one head of a tile's rows. */
static void merge_task(void *context, int task, int thread)
{
    (void)thread;
    const struct job *job = context;
    int group = job->sizes->group;
    const struct tile *tile = &job->tiles[task / group];
    for (int query = task % group; tile->partials && query < tile->rows * group; query += group) {
        for (int segment = 1; segment < segment_count(job, tile); segment++)
            merge_segment(job, tile, query, segment, tile->partials, segment_partials(job, tile, segment));
        finish_query(job, tile, query, tile->partials);
    }
}

/* Room to share out any one tile over the whole context. */
static size_t partials_capacity(const struct attention *a, const struct memory_plan *plan)
{
    return (size_t)DIVIDE_UP(plan->context, SEGMENT) * (size_t)split_rows(a) * (size_t)a->group * partial_bytes(a);
}

static void run_tiles(struct job *job)
{
    pool_for(job->cpu->pool, job->task_count, attend_task, job);
    if (job->partials_used)
        pool_for(job->cpu->pool, job->tile_count * job->sizes->group, merge_task, job);
    job->task_count = job->tile_count = 0;
    job->partials_used = 0;
}

static void add_tile(struct job *job, struct tile tile)
{
    tile.first_key = window_start(job, tile.first_row) / PAGE_TOKENS * PAGE_TOKENS;
    int segments = segment_count(job, &tile);
    if (segments > 1 && tile.rows <= split_rows(job->sizes)) {
        size_t bytes = (size_t)segments * (size_t)tile.rows * (size_t)job->sizes->group * partial_bytes(job->sizes);
        if (job->partials_used + bytes > partials_capacity(job->sizes, &job->cpu->device.plan))
            run_tiles(job);
        tile.partials = job->partials + job->partials_used;
        job->partials_used += bytes;
    }
    tile.first_task = job->task_count;
    job->task_count += tile.partials ? segments : 1;
    job->tiles[job->tile_count++] = tile;
}

/* The end of the op's rows that follow one another in the span of `first`. */
static int run_end(const struct job *job, int first)
{
    const int *spans = job->cpu->index.spans;
    int end = first + 1, row = step_row_of(job, first);
    while (end < job->rows && step_row_of(job, end) == row + end - first && spans[row + end - first] == spans[row])
        end++;
    return end;
}

static void attend(struct job *job)
{
    const struct cpu *cpu = job->cpu;
    const struct attention *a = job->sizes;
    job->tiles = (struct tile *)(job->partials + partials_capacity(a, &cpu->device.plan));
    /* Smaller tiles, when full ones would leave threads without work. */
    int most_rows = MIN(tile_rows(a), DIVIDE_UP(job->rows * a->pool->kv_heads, pool_threads(cpu->pool)));
    most_rows = MAX(most_rows, split_rows(a));
    for (int first = 0, end; first < job->rows; first = end) {
        end = run_end(job, first);
        for (int head = 0; head < a->pool->kv_heads; head++)
            for (int row = first; row < end; row += most_rows)
                add_tile(job, (struct tile){step_row_of(job, row), MIN(most_rows, end - row), head, .own_row = row});
    }
    run_tiles(job);
}

static struct attention sizes_of(const struct cpu *cpu, const struct op *op)
{
    int value_size = op->pool->latent_size ? op->pool->latent_size : op->pool->head_size;
    return (struct attention){&op->attend,
                              op->pool,
                              op->pool->head_size,
                              value_size,
                              op->attend.heads / op->pool->kv_heads,
                              cpu->kv_bits < 16 ? PLAIN_BYTES : LAYOUT_F16,
                              cpu->kv_bits == 4 ? whole_panels(DIVIDE_UP(op->pool->head_size, 2)) : 0,
                              1 << __builtin_ctz((unsigned)(op->pool->head_size | value_size | MOST_ROTATED))};
}

static bool compile(struct cpu *cpu, const struct op *op, struct error *err)
{
    (void)err;
    struct attention a = sizes_of(cpu, op);
    struct carver measure = {0};
    carve_workspace(&a, &measure);
    AT_LEAST(cpu->thread_bytes, measure.used);
    op->pool->bytes = (size_t)op->pool->kv_heads * (size_t)head_bytes(&a);
    return true;
}

static size_t workspace_bytes(const struct cpu *cpu, const struct op *op, const struct memory_plan *plan)
{
    struct attention a = sizes_of(cpu, op);
    return partials_capacity(&a, plan) + (size_t)plan->max_rows * (size_t)op->pool->kv_heads * sizeof(struct tile);
}

static void run(struct cpu *cpu, const struct op *op)
{
    struct attention a = sizes_of(cpu, op);
    struct rows in = rows_of(cpu, op->in);
    int queries = op->second ? op->second : op->in, rows = row_count_of(cpu, op->in);
    struct job job = {
        .cpu = cpu,
        .sizes = &a,
        .queries = columns_from(rows_of(cpu, queries), column_of(cpu, queries, op->attend.query)),
        .keys = columns_from(in, column_of(cpu, op->in, op->attend.key)),
        .values = columns_from(in, column_of(cpu, op->in, op->attend.value)),
        .out = rows_of(cpu, op->out),
        .rows = rows,
        .outputs_only = value_of(cpu, op->in)->outputs_only,
        .place_rows = MIN(DIVIDE_UP(rows, pool_threads(cpu->pool)), PANEL),
        .place_heads = rows < pool_threads(cpu->pool) ? 1 : op->pool->kv_heads,
        .partials = op->workspace,
    };
    pool_for(cpu->pool, DIVIDE_UP(rows, job.place_rows) * (op->pool->kv_heads / job.place_heads), place_task, &job);
    if (cpu->step->leaf_count && !op->attend.reads_only)
        pool_for(cpu->pool, cpu->step->leaf_count * op->pool->kv_heads, place_leaf_task, &job);
    if (op->out)
        attend(&job);
}

const struct cpu_op cpu_attend = {compile, workspace_bytes, run};
