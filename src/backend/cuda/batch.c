#include "backend/cuda/batch.h"

#include <assert.h>

#include "backend/device.h"

/* One array of the block, from both sides. */
struct area {
    void *host;
    const void *device;
};

struct encoder {
    struct encoded_batch *batch;
    const struct batch_sizes *sizes;
    struct batch *header;
    struct batch_row *rows;
    struct recurrent_row *recurrent_rows;
    const struct queued_steps *queued;
    struct batch_span *spans;
};

/* One tiling's share of the block. */
struct tiler {
    const struct tiling *tiling;
    int most_partials;
    struct batch_tiling *counts;
    struct tiling_shape *shape;
    struct attention_tile *tiles[2];
    int32_t *partial_rows;
};

enum { AREA_ALIGNMENT = 16, RESULT_WORDS = sizeof(struct token_logprob) / sizeof(int32_t) };

int batch_bucket(int count)
{
    int bucket = count ? 1 : 0;
    while (bucket < count)
        bucket *= 2;
    return bucket;
}

static struct area take(struct encoded_batch *batch, size_t count, size_t size)
{
    size_t offset = batch->bytes.length;
    batch->bytes.length += ROUND_UP(count * size, AREA_ALIGNMENT);
    assert(batch->bytes.length <= batch->bytes.capacity);
    return (struct area){batch->bytes.data + offset, batch->address + offset};
}

static const void *take_copy(struct encoded_batch *batch, const void *items, size_t count, size_t size)
{
    if (!items || !count)
        return NULL;
    struct area area = take(batch, count, size);
    memcpy(area.host, items, count * size);
    return area.device;
}

static size_t page_count(const struct step_span *span)
{
    return (size_t)DIVIDE_UP(span->position + span->row_count, PAGE_TOKENS);
}

/* Of either width. A span starts a new tile in each page that it touches, and at both ends of an image. */
static size_t most_tiles(const struct step *step, const struct tiling *tiling)
{
    int group = tiling->heads / tiling->kv_heads;
    size_t tiles = (size_t)step->row_count * (size_t)(group + 1) / NARROW_TILE_PAIRS + 5 * (size_t)step->span_count;
    for (int i = 0; tiling->window && i < step->row_count; i++)
        tiles += step->rows[i].ahead == 1 ? 2 : 0;
    return tiles;
}

static size_t recurrent_row_count(const struct step *step)
{
    size_t count = (size_t)step->row_count;
    for (int i = 0; i < first_leaf(step); i++)
        count += (size_t)step->spans[i].replay_count;
    return count;
}

static size_t mask_words(const struct batch_sizes *sizes)
{
    return DIVIDE_UP((size_t)sizes->vocabulary, 32);
}

static size_t output_bytes(const struct step *step, const struct batch_sizes *sizes, bool with_samples)
{
    size_t bytes = (size_t)step->output_count * sizeof(struct batch_output) + AREA_ALIGNMENT;
    for (int i = 0; with_samples && i < step->output_count; i++) {
        const struct sample_request *request = &step->outputs[i].sample;
        bytes += (size_t)request->edit_count * sizeof(struct logit_edit) +
                 (request->allowed ? mask_words(sizes) * sizeof(uint32_t) : 0) + 2 * AREA_ALIGNMENT;
    }
    return bytes;
}

static const struct step *last_queued(const struct queued_steps *queued)
{
    return queued->steps[queued->count - 1];
}

static size_t most_links(const struct step *step, const struct queued_steps *queued)
{
    int count = queued->count ? last_queued(queued)->output_count + step->span_count : 0;
    for (int i = 0; queued->count && i < step->row_count; i++)
        count += step->rows[i].guess != NULL;
    return (size_t)count;
}

static size_t most_bytes(const struct step *step, const struct queued_steps *queued, const struct batch_sizes *sizes)
{
    size_t rows = (size_t)step->row_count, row_bytes = (size_t)ROUND_UP(sizes->hidden, PART_ROWS) * sizeof(float);
    size_t bytes = sizeof(struct batch) + rows * sizeof(struct batch_row) +
                   recurrent_row_count(step) * sizeof(struct recurrent_row) + 8 * AREA_ALIGNMENT;
    for (int i = 0; i < sizes->tiling_count; i++)
        bytes += 2 * most_tiles(step, &sizes->tilings[i]) * sizeof(struct attention_tile) + rows * sizeof(int32_t) +
                 3 * AREA_ALIGNMENT;
    for (int i = 0; i < step->row_count; i++)
        bytes += step->rows[i].embedding ? row_bytes : 0;
    for (int i = 0; i < step->span_count; i++)
        bytes += sizeof(struct batch_span) +
                 (step->spans[i].hidden ? (size_t)ROUND_UP(sizes->shifted, PART_ROWS) * sizeof(float) : 0) +
                 (size_t)sizes->tiling_count * (page_count(&step->spans[i]) * sizeof(int32_t) + AREA_ALIGNMENT);
    return bytes + most_links(step, queued) * sizeof(struct batch_link) +
           output_bytes(step, sizes, !step->samples_late);
}

/* The row that the last queued step leaves in place of `hidden`, or NULL. */
static const float *queued_hidden(const struct queued_steps *queued, const float *hidden)
{
    for (int i = 0; hidden && queued->count && i < last_queued(queued)->output_count; i++)
        if (last_queued(queued)->outputs[i].hidden == hidden)
            return queued->hidden + (size_t)i * (size_t)queued->hidden_stride;
    return NULL;
}

static const int32_t *queued_token(const struct queued_steps *queued, const struct step_row *row)
{
    for (int place = 0, rank = row->guess_rank; place < queued->count; place++) {
        for (int i = 0; i < queued->steps[place]->output_count; i++) {
            if (&queued->steps[place]->outputs[i] != row->guess)
                continue;
            if (place + 1 < queued->count)
                return &queued->tokens[i][place][rank].token;
            return rank ? &queued->results[i].top[rank - 1].token : &queued->results[i].chosen.token;
        }
    }
    return NULL;
}

/* With zeros after it, as a residual stream has. */
static const float *take_row(const struct encoder *e, const float *values, int count)
{
    if (!values)
        return NULL;
    size_t width = (size_t)ROUND_UP(count, PART_ROWS);
    struct area area = take(e->batch, width, sizeof *values);
    memcpy(memset(area.host, 0, width * sizeof *values), values, (size_t)count * sizeof *values);
    return area.device;
}

static struct batch_row place_row(const struct encoder *e, const struct step_span *span, const struct step_row *row,
                                  int position)
{
    const float *embedding = e->sizes->uses_embeddings ? take_row(e, row->embedding, e->sizes->hidden) : NULL;
    struct span_ends ends = {span->position, span->position + span->row_count - 1,
                             row->ahead ? position + row->ahead : 0};
    struct batch_row placed = {embedding, row->token, position, .span = ends};
    placed.token_type = span_token_type(span, position);
    placed.pages[0] = span->pages ? span->pages[position / PAGE_TOKENS] : 0;
    placed.pages[1] = e->sizes->uses_windows ? span->window_pages[position / PAGE_TOKENS] : 0;
    for (int stream = 0; stream < ROPE_STREAMS; stream++)
        placed.rope[stream] = span_rope_position(span, position, stream);
    return placed;
}

/* Those that stand in for this row of the trunk. */
static void add_leaves(struct encoder *e, const struct step *step, int trunk, const struct batch_row *replaced)
{
    for (int i = 0; i < step->leaf_count; i++) {
        const struct step_span *leaf = &step->spans[first_leaf(step) + i];
        if (leaf->trunk != trunk || leaf->position != replaced->position)
            continue;
        int row = first_leaf_row(step) + i;
        e->rows[row] = place_row(e, leaf, &step->rows[row], leaf->position);
        memcpy(e->header->trunk_pages[i], replaced->pages, sizeof replaced->pages);
        e->recurrent_rows[e->header->recurrent_count++] =
            (struct recurrent_row){row, leaf->record_count ? leaf->record : -1, trunk, {NO_STATE, NO_STATE}, true};
    }
}

static struct batch_span add_rows(struct encoder *e, const struct step *step, int span_index, int first_row)
{
    const struct step_span *span = &step->spans[span_index];
    struct batch_span added = {
        .first_row = e->header->recurrent_count,
        .state_in = span->state_in,
        .hidden = queued_hidden(e->queued, span->hidden) ? NULL : take_row(e, span->hidden, e->sizes->shifted),
    };
    for (int i = 0; i < span->replay_count; i++)
        e->recurrent_rows[e->header->recurrent_count++] =
            (struct recurrent_row){~(span->replay + i), -1, span_index, .saves = {NO_STATE, NO_STATE}};
    for (int i = 0; i < span->row_count; i++) {
        const struct step_row *row = &step->rows[first_row + i];
        int position = span->position + i, recorded = i - (span->row_count - span->record_count);
        if (i == 0 || row->role != ROW_DRAFT)
            added.last_committed = e->header->recurrent_count;
        e->rows[first_row + i] = place_row(e, span, row, position);
        add_leaves(e, step, span_index, &e->rows[first_row + i]);
        e->recurrent_rows[e->header->recurrent_count++] =
            (struct recurrent_row){first_row + i, recorded < 0 ? -1 : span->record + recorded, span_index,
                                   .saves = {row->checkpoint, NO_STATE}};
    }
    e->recurrent_rows[added.last_committed].saves[1] = span->state_out;
    added.row_count = e->header->recurrent_count - added.first_row;
    assert(added.row_count == span->replay_count + span->row_count || added.row_count <= MAX_TREE_ROWS);
    return added;
}

/* Few rows against many keys would leave most of the device idle, unless each split gets its own thread block. */
static int spread_rows(const struct tiler *t, const struct step_span *span, int first_row, bool few_pairs)
{
    int first = t->counts->partial_count;
    if (first + span->row_count > t->most_partials || (!few_pairs && span->position < 8 * span->row_count))
        return -1;
    for (int i = 0; i < span->row_count; i++)
        t->partial_rows[t->counts->partial_count++] = first_row + i;
    return first;
}

/* How many of these rows a tile can share with the first. */
static int rows_of_a_kind(const struct tiling *tiling, const struct batch_row *rows, int count)
{
    count = MIN(count, PAGE_TOKENS - rows->position % PAGE_TOKENS);
    for (int i = 1; tiling->window && i < count; i++)
        if (rows[i].span.reach != rows->span.reach)
            return i;
    return count;
}

/* Each narrow tile reads all the keys. Deep in a context, two take longer than one of Hopper's that is mostly empty. */
static bool wide_is_faster(const struct tiling *tiling, const struct step_span *span)
{
    enum { DEEP_POSITION = 12288 };
    return span->row_count > 1 && span->row_count * tiling->heads / tiling->kv_heads > NARROW_TILE_PAIRS &&
           span->position >= DEEP_POSITION && !tiling->window &&
           tiling->wide_pairs > wide_tile_pairs(false, tiling->head_size);
}

static void add_tiles(const struct encoder *e, const struct tiler *t, const struct step_span *span, int first_row)
{
    const struct tiling *tiling = t->tiling;
    int group = tiling->heads / tiling->kv_heads;
    bool few_pairs = span->row_count * group <= 3 * NARROW_TILE_PAIRS || (tiling->whole_span && span->row_count <= 32);
    int first_partial = spread_rows(t, span, first_row, few_pairs);
    bool wide = !few_pairs || first_partial < 0 || wide_is_faster(tiling, span);
    int width = wide ? tiling->wide_pairs : NARROW_TILE_PAIRS;
    const int32_t *pages =
        take_copy(e->batch, tiling->window_pages ? span->window_pages : span->pages, page_count(span), sizeof *pages);

    for (int done = 0, rows; done < span->row_count; done += rows) {
        int position = span->position + done;
        struct span_ends ends = e->rows[first_row + done].span;
        ends.reach = tiling->window ? ends.reach : 0;
        struct key_range keys = key_range_of(tiling->window, tiling->max_splits, tiling->whole_span, position, ends);
        t->shape->splits[wide] = MAX(t->shape->splits[wide], first_partial < 0 ? 1 : keys.splits);
        rows = rows_of_a_kind(tiling, &e->rows[first_row + done], span->row_count - done);
        for (int pair = 0; pair < rows * group; pair += width)
            t->tiles[wide][t->counts->tile_counts[wide]++] = (struct attention_tile){
                .pages = pages,
                .first_row = first_row + done,
                .position = position,
                .first_pair = pair,
                .pair_count = MIN(width, rows * group - pair),
                .span = ends,
                .first_partial = first_partial < 0 ? -1 : first_partial + done,
            };
    }
}

/* A step of few rows is launched for rounder counts, so that few graphs serve all. */
static int launched(const struct step *step, int count)
{
    return step->row_count > MAX_GRAPH_ROWS ? count : batch_bucket(count);
}

/* Of these rows. */
static int rows_before_output(const struct step *step, int first_row, int count)
{
    for (int i = 0; i < step->output_count; i++)
        if (step->outputs[i].row >= first_row)
            count = MIN(count, step->outputs[i].row - first_row);
    return count;
}

static void add_tiling(struct encoder *e, const struct step *step, int index)
{
    const struct tiling *tiling = &e->sizes->tilings[index];
    struct area narrow = take(e->batch, most_tiles(step, tiling), sizeof(struct attention_tile));
    struct area wide = take(e->batch, most_tiles(step, tiling), sizeof(struct attention_tile));
    struct area partials = take(e->batch, (size_t)step->row_count, sizeof(int32_t));
    struct tiler t = {tiling,
                      e->sizes->partial_rows[index],
                      &e->header->tilings[index],
                      &e->batch->shape.tilings[index],
                      {narrow.host, wide.host},
                      partials.host};
    *t.counts = (struct batch_tiling){{narrow.device, wide.device}, .partial_rows = partials.device};
    for (int i = 0, first_row = 0; i < step->span_count; first_row += step->spans[i++].row_count) {
        struct step_span span = step->spans[i];
        int skipped = tiling->serves_outputs ? rows_before_output(step, first_row, span.row_count) : 0;
        span.position += skipped, span.row_count -= skipped;
        if (span.row_count)
            add_tiles(e, &t, &span, first_row + skipped);
    }
    t.shape->partials = launched(step, t.counts->partial_count);
    for (int is_wide = 0; is_wide < 2; is_wide++) {
        t.shape->tiles[is_wide] = launched(step, t.counts->tile_counts[is_wide]);
        if (step->row_count <= MAX_GRAPH_ROWS && (t.shape->splits[is_wide] > 1 || !is_wide))
            t.shape->splits[is_wide] = t.shape->splits[is_wide] > 8 ? tiling->max_splits : 8;
    }
}

static void add_spans(struct encoder *e, const struct step *step)
{
    struct area area = take(e->batch, (size_t)step->span_count, sizeof(struct batch_span));
    e->header->spans = area.device, e->spans = area.host;
    for (int i = 0, first_row = 0; i < first_leaf(step); first_row += step->spans[i++].row_count) {
        struct batch_span added = e->spans[i] = add_rows(e, step, i, first_row);
        e->batch->shape.short_spans |= added.row_count <= SHORT_SPAN_ROWS;
        e->batch->shape.long_spans += added.row_count > SHORT_SPAN_ROWS;
    }
}

static void add_outputs(struct encoder *e, const struct step *step, bool with_samples)
{
    struct area area = take(e->batch, (size_t)step->output_count, sizeof(struct batch_output));
    e->header->outputs = area.device;
    for (int i = 0; i < step->output_count; i++) {
        const struct step_output *output = &step->outputs[i];
        struct sample_request sample = with_samples ? output->sample : (struct sample_request){0};
        sample.edits = take_copy(e->batch, sample.edits, (size_t)sample.edit_count, sizeof *sample.edits);
        sample.allowed = take_copy(e->batch, sample.allowed, mask_words(e->sizes), sizeof *sample.allowed);
        ((struct batch_output *)area.host)[i] = (struct batch_output){sample, output->row, output->hidden != NULL};
    }
}

/* These come last, so that the room for hidden rows need not be uploaded. */
static void add_links(struct encoder *e, const struct step *step)
{
    const struct queued_steps *queued = e->queued;
    struct area area = take(e->batch, most_links(step, queued), sizeof(struct batch_link));
    struct batch_link *items = area.host;
    struct batch_links *links = &e->batch->links;
    *links = (struct batch_links){area.device, .longest = (1 + MAX_RUNNERS_UP) * RESULT_WORDS};
    e->batch->filled = e->batch->bytes.length;
    if (!queued->count)
        return;
    for (int i = 0; i < last_queued(queued)->output_count; i++) {
        int words = (1 + last_queued(queued)->outputs[i].sample.runners_up) * RESULT_WORDS;
        items[links->count++] = (struct batch_link){(const int32_t *)&queued->results[i],
                                                    (int32_t *)queued->tokens[i][queued->count - 1], words, INT32_MAX};
    }
    for (int i = 0; i < step->row_count; i++) {
        if (!step->rows[i].guess)
            continue;
        const int32_t *from = queued_token(queued, &step->rows[i]);
        assert(from);
        items[links->count++] = (struct batch_link){from, (int32_t *)&e->header->rows[i].token, 1, step->rows[i].token};
    }
    for (int i = 0; i < step->span_count; i++) {
        const float *from = queued_hidden(queued, step->spans[i].hidden);
        if (!from)
            continue;
        links->longest = e->sizes->shifted;
        e->spans[i].hidden = take(e->batch, (size_t)links->longest, sizeof *from).device;
        items[links->count++] =
            (struct batch_link){(const int32_t *)from, (int32_t *)e->spans[i].hidden, links->longest, INT32_MAX};
    }
}

void batch_encode_samples(struct encoded_batch *batch, const struct step *step, const struct batch *header,
                          const struct batch_sizes *sizes)
{
    size_t bytes = sizeof *header + AREA_ALIGNMENT + output_bytes(step, sizes, true);
    batch->bytes.data = xgrow(batch->bytes.data, &batch->bytes.capacity, bytes, 1);
    batch->bytes.length = 0;
    struct encoder e = {batch, sizes, .header = take(batch, 1, sizeof *header).host};
    *e.header = *header;
    add_outputs(&e, step, true);
    batch->filled = batch->bytes.length;
}

void batch_encode(struct encoded_batch *batch, const struct step *step, const struct queued_steps *queued,
                  const struct batch_sizes *sizes)
{
    batch->bytes.data = xgrow(batch->bytes.data, &batch->bytes.capacity, most_bytes(step, queued, sizes), 1);
    batch->bytes.length = 0;
    struct batch *header = take(batch, 1, sizeof *header).host;
    struct area rows = take(batch, (size_t)step->row_count, sizeof(struct batch_row));
    struct area recurrent = take(batch, recurrent_row_count(step), sizeof(struct recurrent_row));
    *header = (struct batch){
        .rows = rows.device,
        .recurrent_rows = recurrent.device,
        .row_count = step->row_count,
        .span_count = first_leaf(step),
        .leaf_count = step->leaf_count,
        .output_count = step->output_count,
    };
    batch->shape = (struct batch_shape){
        .rows = launched(step, step->row_count),
        .recurrent_rows = launched(step, (int)recurrent_row_count(step)),
        .spans = launched(step, first_leaf(step)),
        .leaves = step->leaf_count ? MAX_STEP_LEAVES : 0,
        .outputs = launched(step, step->output_count),
    };
    struct encoder e = {batch, sizes, header, rows.host, recurrent.host, .queued = queued};
    add_spans(&e, step);
    add_outputs(&e, step, !step->samples_late);
    batch->shape.long_spans = launched(step, batch->shape.long_spans);
    for (int i = 0; i < sizes->tiling_count; i++)
        if (sizes->used_tilings >> i & 1)
            add_tiling(&e, step, i);
    add_links(&e, step);
}
