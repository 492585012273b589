#include "backend/vulkan/tables.h"

#include <assert.h>
#include <string.h>

/* What a program's ops read beside the tables. */
struct needs {
    const struct state_pool *paged[2]; /* for each kind of page, the pool with the longest window; or NULL */
    int embedding, hidden, vocabulary; /* widths */
};

struct writer {
    const struct vulkan *v;
    struct needs needs;
    struct carver carver; /* over the host's copy */
    int span_pages;       /* that are taken */
    struct row_entry *rows;
    struct turn_entry *turns;
    struct span_entry *spans;
    struct output_entry *outputs;
};

static int power_of_two_from(int count)
{
    int power = 1;
    while (power < count)
        power *= 2;
    return power;
}

int rounded_replays(int count)
{
    return count ? power_of_two_from(MAX(count, 8)) : 0;
}

static int page_count(const struct step_span *span)
{
    return DIVIDE_UP(span->position + span->row_count, PAGE_TOKENS);
}

struct shape shape_of(const struct step *step, struct program program)
{
    int replayed = 0, pages = 4;
    for (const struct step_span *span = step->spans; span < step->spans + step->span_count; span++)
        replayed += span->replay_count, pages = MAX(pages, page_count(span));
    return (struct shape){program,
                          rounded_count(step->row_count),
                          rounded_count(step->output_count),
                          power_of_two_from(step->span_count),
                          rounded_replays(replayed),
                          power_of_two_from(pages)};
}

static struct writer carve_tables(const struct vulkan *v, struct shape shape, void *base)
{
    struct writer w = {v, .carver.base = base};
    w.rows = carve(&w.carver, (size_t)shape.rows, sizeof *w.rows);
    w.turns = carve(&w.carver, (size_t)shape.rows + (size_t)shape.replayed, sizeof *w.turns);
    w.spans = carve(&w.carver, (size_t)shape.spans, sizeof *w.spans);
    w.outputs = carve(&w.carver, (size_t)shape.outputs, sizeof *w.outputs);
    return w;
}

struct step_tables tables_at(const struct vulkan *v, struct shape shape)
{
    struct writer w = carve_tables(v, shape, (void *)(uintptr_t)v->tables.address);
    return (struct step_tables){(uintptr_t)w.rows, (uintptr_t)w.turns, (uintptr_t)w.spans, (uintptr_t)w.outputs};
}

static struct needs needs_of(const struct vulkan *v, struct program program)
{
    struct needs needs = {0};
    for (const struct op *op = v->device.graph->ops + program.first; op < v->device.graph->ops + program.end; op++) {
        const struct state_pool **paged = &needs.paged[op->pool && op->pool->kind == POOL_WINDOW_KV];
        if (op->pool && op->pool->kind != POOL_RECURRENT && (!*paged || op->pool->window > (*paged)->window))
            *paged = op->pool;
        if (op->kind == OP_PATCHES || (op->kind == OP_EMBED && !op->embed.by_token))
            needs.embedding = value_of(v, op->out)->width;
        if (op->kind == OP_TOKEN_SHIFT)
            needs.hidden = op->token_shift.width;
        if (op->kind == OP_SAMPLE)
            needs.vocabulary = op->sample.vocabulary;
    }
    return needs;
}

size_t tables_bytes(const struct vulkan *v, const struct step *step, struct shape shape)
{
    struct carver carver = carve_tables(v, shape, NULL).carver;
    struct needs needs = needs_of(v, shape.program);
    for (const struct step_span *span = step->spans; span < step->spans + step->span_count; span++) {
        for (size_t i = 0; i < COUNT_OF(needs.paged); i++)
            carve(&carver, (size_t)page_count(span), sizeof(uint64_t));
        carve(&carver, 2 * (size_t)span->row_count, sizeof(struct save_entry));
        carve(&carver, (size_t)needs.hidden, sizeof(float));
    }
    for (int i = 0; i < step->row_count; i++)
        carve(&carver, step->rows[i].embedding ? (size_t)needs.embedding : 0, sizeof(float));
    for (const struct step_output *output = step->outputs; output < step->outputs + step->output_count; output++) {
        carve(&carver, (size_t)output->sample.edit_count, sizeof(struct logit_edit));
        carve(&carver, output->sample.allowed ? (size_t)DIVIDE_UP(needs.vocabulary, 32) : 0, sizeof(uint32_t));
    }
    return carver.used;
}

static uint8_t *region_of(const struct vulkan *v, const struct state_pool *pool)
{
    return memory_region_start(&v->memory, pool->kind == POOL_KV ? REGION_PAGES : REGION_STATES);
}

int pool_offset(const struct vulkan *v, const struct state_pool *pool)
{
    return (int)(pool->base - region_of(v, pool));
}

static uint64_t slot_address(const struct vulkan *v, enum slot_region_kind kind, int slot)
{
    size_t bytes = v->device.regions[kind].slot_bytes;
    return slot != NO_STATE && bytes ? address_of(v, memory_region_start(&v->memory, kind) + (size_t)slot * bytes) : 0;
}

/* Where the device will find what the host writes at `written`. */
static uint64_t on_device(const struct writer *w, const void *written)
{
    return w->v->tables.address + (uint64_t)((const uint8_t *)written - w->v->written_tables.mapped);
}

static uint64_t append(struct writer *w, const void *items, int count, size_t size)
{
    return items && count ? on_device(w, memcpy(carve(&w->carver, (size_t)count, size), items, (size_t)count * size))
                          : 0;
}

static uint64_t write_pages(struct writer *w, const struct step_span *span, const struct state_pool *pool)
{
    if (!pool)
        return 0;
    uint64_t *table = carve(&w->carver, (size_t)page_count(span), sizeof *table);
    int first = window_first_page(pool->kind == POOL_WINDOW_KV ? pool->window : 0, span->position / PAGE_TOKENS);
    for (int i = first; i < page_count(span); i++)
        table[i] = address_of(w->v, region_of(w->v, pool) + (size_t)span_pages(span, pool)[i] * pool->stride);
    return on_device(w, table);
}

static uint64_t write_span_pages(struct writer *w, const struct step_span *span)
{
    assert(span->position == 0);
    uint64_t *table = carve(&w->carver, (size_t)page_count(span), sizeof *table);
    for (int i = 0; i < page_count(span); i++)
        table[i] = address_of(w->v, w->v->span_pages + (size_t)w->span_pages++ * w->v->span_page_bytes);
    return on_device(w, table);
}

static void write_saves(struct writer *w, const struct step_span *span, const struct step_row *rows,
                        struct span_entry *entry)
{
    struct save_entry *saves = carve(&w->carver, 0, sizeof *saves);
    for (int i = 0; i < span->row_count; i++) {
        bool commits = rows[i].role != ROW_DRAFT && (i + 1 == span->row_count || rows[i + 1].role == ROW_DRAFT);
        int slots[] = {rows[i].checkpoint, commits ? span->state_out : NO_STATE};
        for (size_t k = 0; k < COUNT_OF(slots); k++) {
            uint64_t state = slot_address(w->v, REGION_STATES, slots[k]);
            if (state)
                saves[entry->save_count++] =
                    (struct save_entry){state, .turn = entry->first_turn + entry->replayed + i};
        }
    }
    entry->saves = on_device(w, carve(&w->carver, (size_t)entry->save_count, sizeof *saves));
}

static void write_span(struct writer *w, const struct step *step, int index, int first_row, int first_turn)
{
    const struct step_span *span = &step->spans[index];
    assert(span->position + span->row_count <= w->v->device.plan.context);
    struct span_entry *entry = &w->spans[index];
    *entry = (struct span_entry){
        .state_in = slot_address(w->v, REGION_STATES, span->state_in),
        .hidden = append(w, span->hidden, w->needs.hidden, sizeof(float)),
        .first_row = first_row,
        .first_turn = first_turn,
        .replayed = span->replay_count,
        .turns = span->replay_count + span->row_count,
        .recorded = span->record_count,
    };
    write_saves(w, span, step->rows + first_row, entry);
    struct turn_entry *turn = w->turns + first_turn;
    for (int i = 0; i < span->replay_count; i++)
        *turn++ = (struct turn_entry){slot_address(w->v, REGION_LOG, span->replay + i), -1, index};
    struct row_entry row = {.span = index};
    row.pages[0] = w->v->span_page_bytes ? write_span_pages(w, span) : write_pages(w, span, w->needs.paged[0]);
    row.pages[1] = write_pages(w, span, w->needs.paged[1]);
    for (int i = 0; i < span->row_count; i++, turn++) {
        const struct step_row *own = &step->rows[first_row + i];
        int recorded = i - (span->row_count - span->record_count);
        *turn = (struct turn_entry){recorded < 0 ? 0 : slot_address(w->v, REGION_LOG, span->record + recorded),
                                    first_row + i, index};
        row.embedding = append(w, own->embedding, w->needs.embedding, sizeof(float));
        row.token = own->token, row.ahead = own->ahead, row.position = span->position + i,
        row.turn = (int)(turn - w->turns);
        row.before = i, row.left = span->row_count - i, row.token_type = span_token_type(span, row.position);
        for (int stream = 0; stream < ROPE_STREAMS; stream++)
            row.rope[stream] = span_rope_position(span, row.position, stream);
        w->rows[first_row + i] = row;
    }
}

static struct output_entry output_entry_of(struct writer *w, const struct step_output *output)
{
    const struct sample_request *request = &output->sample;
    struct output_entry entry = {
        .seed = request->sampling.seed,
        .edits = append(w, request->edits, request->edit_count, sizeof *request->edits),
        .temperature = request->sampling.temperature,
        .top_p = request->sampling.top_p,
        .min_p = request->sampling.min_p,
        .top_k = request->sampling.top_k,
        .edit_count = request->edit_count,
        .logprobs = request->logprobs,
        .top_logprobs = request->top_logprobs,
        .wants_hidden = output->hidden != NULL,
        .row = output->row,
        .position = w->rows[output->row].position,
    };
    entry.allowed = append(w, request->allowed, DIVIDE_UP(w->needs.vocabulary, 32), sizeof *request->allowed);
    return entry;
}

size_t tables_write(const struct vulkan *v, const struct step *step, struct shape shape)
{
    struct writer w = carve_tables(v, shape, v->written_tables.mapped);
    w.needs = needs_of(v, shape.program);
    memset(w.carver.base, 0, w.carver.used);
    int turn = 0;
    for (int i = 0, row = 0; i < step->span_count; turn += w.spans[i].turns, row += step->spans[i++].row_count)
        write_span(&w, step, i, row, turn);
    for (; turn < shape.rows + shape.replayed; turn++)
        w.turns[turn].span = -1;
    for (int i = 0; i < step->output_count; i++)
        w.outputs[i] = output_entry_of(&w, &step->outputs[i]);
    return w.carver.used;
}
