#include "backend/cuda/batch.h"

#include <assert.h>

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
    struct attention_tile *tiles[2];
    int32_t *partial_rows;
};

enum { AREA_ALIGNMENT = 16 };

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

static size_t span_pages(const struct step_span *span)
{
    return (size_t)DIVIDE_UP(span->position + span->row_count, PAGE_TOKENS);
}

/* Of either width. A span starts a new tile in each page that it touches. */
static size_t most_tiles(const struct step *step, int group)
{
    return (size_t)step->row_count * (size_t)(group + 1) / NARROW_TILE_PAIRS + 5 * (size_t)step->span_count;
}

static size_t recurrent_row_count(const struct step *step)
{
    size_t count = (size_t)step->row_count;
    for (int i = 0; i < step->span_count; i++)
        count += (size_t)step->spans[i].replay_count;
    return count;
}

static size_t mask_words(const struct batch_sizes *sizes)
{
    return DIVIDE_UP((size_t)sizes->vocabulary, 32);
}

static size_t most_bytes(const struct step *step, const struct batch_sizes *sizes)
{
    size_t bytes = sizeof(struct batch) + 2 * most_tiles(step, sizes->group) * sizeof(struct attention_tile) +
                   (size_t)step->row_count * (sizeof(struct batch_row) + sizeof(int32_t)) +
                   recurrent_row_count(step) * sizeof(struct recurrent_row) + 8 * AREA_ALIGNMENT;
    for (int i = 0; i < step->span_count; i++)
        bytes += sizeof(struct batch_span) + span_pages(&step->spans[i]) * sizeof(int32_t) +
                 (step->spans[i].hidden ? (size_t)sizes->hidden * sizeof(float) : 0) + 2 * AREA_ALIGNMENT;
    for (int i = 0; i < step->output_count; i++) {
        const struct sample_request *request = &step->outputs[i].sample;
        bytes += sizeof(struct batch_output) + (size_t)request->edit_count * sizeof(struct logit_edit) +
                 (request->allowed ? mask_words(sizes) * sizeof(uint32_t) : 0) + 2 * AREA_ALIGNMENT;
    }
    return bytes;
}

static struct span_ends ends_of(const struct step_span *span)
{
    return (struct span_ends){span->position, span->position + span->row_count - 1};
}

static struct batch_span add_rows(struct encoder *e, const struct step *step, int span_index, int first_row)
{
    const struct step_span *span = &step->spans[span_index];
    struct batch_span added = {
        .first_row = e->header->recurrent_count,
        .row_count = span->replay_count + span->row_count,
        .state_in = span->state_in,
        .hidden = take_copy(e->batch, span->hidden, (size_t)e->sizes->hidden, sizeof(float)),
    };
    for (int i = 0; i < span->replay_count; i++)
        e->recurrent_rows[e->header->recurrent_count++] =
            (struct recurrent_row){~(span->replay + i), -1, span_index, {NO_STATE, NO_STATE}};
    for (int i = 0; i < span->row_count; i++) {
        const struct step_row *row = &step->rows[first_row + i];
        int position = span->position + i, recorded = i - (span->row_count - span->record_count);
        if (i == 0 || row->role != ROW_DRAFT)
            added.last_committed = e->header->recurrent_count;
        e->rows[first_row + i] = (struct batch_row){
            row->token, position, e->sizes->group ? span->pages[position / PAGE_TOKENS] : 0, ends_of(span)};
        e->recurrent_rows[e->header->recurrent_count++] = (struct recurrent_row){
            first_row + i, recorded < 0 ? -1 : span->record + recorded, span_index, {row->checkpoint, NO_STATE}};
    }
    e->recurrent_rows[added.last_committed].saves[1] = span->state_out;
    return added;
}

/* Few rows against many keys would leave most of the device idle, unless each split gets its own thread block. */
static int spread_rows(struct encoder *e, const struct step_span *span, int first_row, bool few_pairs)
{
    int first = e->header->partial_count;
    if (first + span->row_count > e->sizes->partial_rows || (!few_pairs && span->position < 8 * span->row_count))
        return -1;
    for (int i = 0; i < span->row_count; i++)
        e->partial_rows[e->header->partial_count++] = first_row + i;
    return first;
}

static void add_tiles(struct encoder *e, const struct step_span *span, int first_row)
{
    int group = e->sizes->group;
    bool few_pairs = e->sizes->blocks || span->row_count * group <= 3 * NARROW_TILE_PAIRS;
    int first_partial = spread_rows(e, span, first_row, few_pairs);
    bool wide = !few_pairs || first_partial < 0;
    assert(!wide || !e->sizes->blocks); /* only narrow tiles know windows and blocks */
    int width = wide ? e->sizes->wide_pairs : NARROW_TILE_PAIRS, *splits = &e->batch->shape.splits[wide];
    const int32_t *pages = take_copy(e->batch, span->pages, span_pages(span), sizeof *pages);

    for (int done = 0, rows; done < span->row_count; done += rows) {
        int position = span->position + done;
        rows = MIN(span->row_count - done, PAGE_TOKENS - position % PAGE_TOKENS);
        *splits = MAX(*splits, e->sizes->blocks    ? e->sizes->max_splits
                               : first_partial < 0 ? 1
                                                   : split_count(e->sizes->max_splits, position));
        for (int pair = 0; pair < rows * group; pair += width)
            e->tiles[wide][e->header->tile_counts[wide]++] = (struct attention_tile){
                .pages = pages,
                .first_row = first_row + done,
                .position = position,
                .first_pair = pair,
                .pair_count = MIN(width, rows * group - pair),
                .span = ends_of(span),
                .first_partial = first_partial < 0 ? -1 : first_partial + done,
            };
    }
}

static void add_spans(struct encoder *e, const struct step *step)
{
    struct area area = take(e->batch, (size_t)step->span_count, sizeof(struct batch_span));
    e->header->spans = area.device;
    for (int i = 0, first_row = 0; i < step->span_count; first_row += step->spans[i++].row_count) {
        struct batch_span added = ((struct batch_span *)area.host)[i] = add_rows(e, step, i, first_row);
        e->batch->shape.short_spans |= added.row_count <= SHORT_SPAN_ROWS;
        e->batch->shape.long_spans += added.row_count > SHORT_SPAN_ROWS;
        if (e->sizes->group)
            add_tiles(e, &step->spans[i], first_row);
    }
}

static void add_outputs(struct encoder *e, const struct step *step)
{
    struct area area = take(e->batch, (size_t)step->output_count, sizeof(struct batch_output));
    e->header->outputs = area.device;
    for (int i = 0; i < step->output_count; i++) {
        const struct step_output *output = &step->outputs[i];
        struct sample_request sample = output->sample;
        sample.edits = take_copy(e->batch, sample.edits, (size_t)sample.edit_count, sizeof *sample.edits);
        sample.allowed = take_copy(e->batch, sample.allowed, mask_words(e->sizes), sizeof *sample.allowed);
        ((struct batch_output *)area.host)[i] = (struct batch_output){sample, output->row, output->hidden != NULL};
    }
}

static void set_shape(struct batch_shape *shape, const struct batch *header, int max_splits)
{
    shape->rows = header->row_count;
    shape->recurrent_rows = header->recurrent_count;
    shape->spans = header->span_count;
    shape->partials = header->partial_count;
    shape->outputs = header->output_count;
    memcpy(shape->tiles, header->tile_counts, sizeof shape->tiles);
    if (shape->rows > MAX_GRAPH_ROWS)
        return;
    int *counts[] = {&shape->rows,     &shape->recurrent_rows, &shape->long_spans, &shape->spans,
                     &shape->partials, &shape->outputs,        &shape->tiles[0],   &shape->tiles[1]};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        *counts[i] = batch_bucket(*counts[i]);
    for (int wide = 0; wide < 2; wide++)
        if (shape->splits[wide] > 1 || !wide)
            shape->splits[wide] = shape->splits[wide] > 8 ? max_splits : 8;
}

void batch_encode(struct encoded_batch *batch, const struct step *step, const struct batch_sizes *sizes)
{
    size_t rows = (size_t)step->row_count;
    batch->bytes.data = xgrow(batch->bytes.data, &batch->bytes.capacity, most_bytes(step, sizes), 1);
    batch->bytes.length = 0;
    batch->shape = (struct batch_shape){0};

    struct batch *header = take(batch, 1, sizeof *header).host;
    struct area row_area = take(batch, rows, sizeof(struct batch_row)), partials = take(batch, rows, sizeof(int32_t));
    struct area recurrent = take(batch, recurrent_row_count(step), sizeof(struct recurrent_row));
    struct area narrow = take(batch, most_tiles(step, sizes->group), sizeof(struct attention_tile));
    struct area wide = take(batch, most_tiles(step, sizes->group), sizeof(struct attention_tile));
    *header = (struct batch){
        .rows = row_area.device,
        .recurrent_rows = recurrent.device,
        .tiles = {narrow.device, wide.device},
        .partial_rows = partials.device,
        .row_count = step->row_count,
        .span_count = step->span_count,
        .output_count = step->output_count,
    };
    struct encoder e = {batch, sizes, header, row_area.host, recurrent.host, {narrow.host, wide.host}, partials.host};
    add_spans(&e, step);
    add_outputs(&e, step);
    set_shape(&batch->shape, header, sizes->max_splits);
}
