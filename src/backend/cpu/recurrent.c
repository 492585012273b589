#include "backend/cpu/recurrent.h"

#include <assert.h>
#include <string.h>

#include "backend/cpu/maths.h"

enum { PREFETCH_ROWS = 4, WINDOW_TASK_CHANNELS = 2048, MAX_LINKS = 4 };

struct job {
    const struct cpu *cpu;
    const struct recurrent *layer;
    int links;        /* that a head's rows of a span are cut into */
    int window_tasks; /* for each span */
};

/* Rows of a span, up to one after which the state is wanted. Either slot may be NO_STATE. */
struct stretch {
    int first_row, end_row;
    int slot, second_slot;
};

static size_t head_floats(const struct recurrent *r)
{
    return (size_t)r->key_size * (size_t)whole_panels(r->value_size);
}

/* The head past the last is the window. */
static float *state_at(const struct cpu *cpu, const struct recurrent *r, int slot, int head)
{
    return (float *)(slot_at(cpu, SLOT_STATE, slot) + r->state_offset) + (size_t)head * head_floats(r);
}

static float *window_row(const struct cpu *cpu, const struct recurrent *r, int slot, int row)
{
    return state_at(cpu, r, slot, r->heads) + (size_t)row * (size_t)r->channels;
}

/* A span's turns are its replayed rows, then its own. */
static int turn_of(const struct cpu *cpu, int span, int row)
{
    if (row >= cpu->row_count)
        return row - cpu->scratch.first_replayed[span];
    return row - cpu->scratch.first_rows[span] + cpu->step->spans[span].replay_count;
}

/* A turn's row of channels, which comes from the window of `slot` when it is before `first_turn`. */
static const float *conv_input(const struct cpu *cpu, const struct recurrent *r, int span, int slot, int first_turn,
                               int turn)
{
    if (turn < first_turn)
        return slot == NO_STATE ? r->zeros : window_row(cpu, r, slot, turn - first_turn + r->taps - 1);
    int replayed = cpu->step->spans[span].replay_count;
    int row =
        turn < replayed ? cpu->scratch.first_replayed[span] + turn : cpu->scratch.first_rows[span] + turn - replayed;
    return row_at(cpu->scratch.projected, row) + r->first_channel;
}

/* Returns room for a state that no slot wants. */
static float *carve_block(struct head_block *block, struct carver *carver)
{
    const struct recurrent *r = block->layer;
    block->queries = carve(carver, SCAN_ROWS * (size_t)r->key_size, sizeof(float));
    block->keys = carve(carver, SCAN_ROWS * (size_t)r->key_size, sizeof(float));
    block->values = carve(carver, SCAN_ROWS * (size_t)whole_panels(r->value_size), sizeof(float));
    block->decays = carve(carver, SCAN_ROWS, sizeof(float));
    block->betas = carve(carver, SCAN_ROWS, sizeof(float));
    block->taps = carve(carver, (size_t)r->taps, sizeof(const float *));
    return carve(carver, head_floats(r), sizeof(float));
}

/* Steps through a span's stretches. Start with one that ends at the span's first row. */
static bool next_stretch(const struct cpu *cpu, int span_index, struct stretch *stretch)
{
    const struct step_span *span = &cpu->step->spans[span_index];
    const struct step_row *rows = cpu->step->rows;
    int end = cpu->scratch.first_rows[span_index] + span->row_count;
    stretch->first_row = stretch->end_row;
    for (int row = stretch->first_row; row < end; row++) {
        int checkpoint = rows[row].checkpoint, out = slot_committed_at(cpu, row);
        if (checkpoint != NO_STATE || out != NO_STATE || row + 1 == end) {
            stretch->end_row = row + 1;
            stretch->slot = out != NO_STATE ? out : checkpoint;
            stretch->second_slot = stretch->slot != checkpoint ? checkpoint : NO_STATE;
            return true;
        }
    }
    return false;
}

static void convolve(const struct head_block *block, int row, int channel, int count, float *out)
{
    const struct cpu *cpu = block->cpu;
    const struct recurrent *r = block->layer;
    int slot = cpu->step->spans[block->span].state_in, turn = turn_of(cpu, block->span, row);
    if (row + PREFETCH_ROWS < cpu->row_count)
        prefetch_floats(row_at(cpu->scratch.projected, row + PREFETCH_ROWS) + r->first_channel + channel, count);
    for (int tap = 0; tap < r->taps; tap++)
        block->taps[tap] = conv_input(cpu, r, block->span, slot, 0, turn - r->taps + 1 + tap) + channel;
    cpu->floats->convolve(out, r->conv_bias ? r->conv_bias + channel : r->zeros, block->taps, r->conv + channel,
                          (size_t)r->channels, r->taps, count);
}

void recurrent_convolve(const struct head_block *block, int i, int query_channel, int key_channel, int value_channel)
{
    const struct recurrent *r = block->layer;
    int row = block->first_row + i;
    float *value = recurrent_value(block, i);
    convolve(block, row, query_channel, r->key_size, block->queries + i * r->key_size);
    convolve(block, row, key_channel, r->key_size, block->keys + i * r->key_size);
    convolve(block, row, value_channel, r->value_size, value);
    memset(value + r->value_size, 0, (size_t)(whole_panels(r->value_size) - r->value_size) * sizeof(float));
}

void recurrent_scan(const struct head_block *b, bool corrects, const struct columns inputs[MAX_HEAD_INPUTS])
{
    const struct recurrent *r = b->layer;
    struct rows projected = b->cpu->scratch.projected, mixed = b->cpu->scratch.mixed;
    struct wanted_rows wanted[1 + MAX_HEAD_INPUTS];
    int count = 0;
    for (; b->rows == SCAN_ROWS && count < MAX_HEAD_INPUTS && inputs[count].count; count++)
        wanted[count] = (struct wanted_rows){row_at(projected, b->first_row + SCAN_ROWS) + inputs[count].first,
                                             projected.stride, inputs[count].count};
    wanted[count++] =
        (struct wanted_rows){row_at(mixed, b->first_row) + b->head * r->value_size, mixed.stride, r->value_size};
    b->cpu->floats->scan(&(struct state_scan){b->from, b->to, r->key_size, whole_panels(r->value_size), b->rows,
                                              b->queries, b->keys, b->values, b->decays, b->betas, corrects, wanted,
                                              count});
}

float recurrent_decay(float rate, double step)
{
    return rate * step < -EXP_LIMIT ? 0 : (float)exact_exp(rate * step);
}

static void run_rows(struct head_block *block, int first_row, int count)
{
    for (block->first_row = first_row; block->first_row < first_row + count; block->first_row += SCAN_ROWS) {
        block->rows = MIN(SCAN_ROWS, first_row + count - block->first_row);
        block->layer->run_block(block);
        block->from = block->to;
    }
}

/* Each link has half of the rows that are left, and the last has the rest. */
static int link_start(const struct job *job, int span, int link)
{
    int rows = job->cpu->step->spans[span].row_count;
    int start = link == job->links ? rows : (rows - (rows >> link)) / SCAN_ROWS * SCAN_ROWS;
    return job->cpu->scratch.first_rows[span] + start;
}

/* Between links the state is in a slot. So a stretch that has none runs whole, in the link where it begins. */
static void run_link(void *context, int chain, int link, int thread)
{
    const struct job *job = context;
    const struct cpu *cpu = job->cpu;
    const struct recurrent *r = job->layer;
    int span = chain / r->heads, span_start = cpu->scratch.first_rows[span];
    int first_row = link_start(job, span, link), end_row = link_start(job, span, link + 1);
    struct head_block block = {.cpu = cpu, .layer = r, .span = span, .head = chain % r->heads};
    float *spare = carve_block(&block, &(struct carver){.base = thread_scratch(cpu, thread)});
    size_t head_bytes = head_floats(r) * sizeof(float);
    struct stretch s = {.end_row = span_start};
    for (int slot = cpu->step->spans[span].state_in; next_stretch(cpu, span, &s) && s.first_row < end_row;
         slot = s.slot) {
        int first = MAX(s.first_row, first_row), end = s.slot == NO_STATE ? s.end_row : MIN(s.end_row, end_row);
        bool begins = first == s.first_row;
        if (first >= MIN(end, end_row) || (s.slot == NO_STATE && !begins))
            continue;
        int from = begins ? slot : s.slot;
        block.from = from == NO_STATE ? memset(spare, 0, head_bytes) : state_at(cpu, r, from, block.head);
        block.to = s.slot == NO_STATE ? spare : state_at(cpu, r, s.slot, block.head);
        if (first == span_start)
            run_rows(&block, cpu->scratch.first_replayed[span], cpu->step->spans[span].replay_count);
        run_rows(&block, first, end - first);
        if (end == s.end_row && s.second_slot != NO_STATE)
            memcpy(state_at(cpu, r, s.second_slot, block.head), block.to, head_bytes);
    }
}

/* Several heads read the same channels, so windows move on only after all the heads are done. */
static void window_task(void *context, int task, int thread)
{
    (void)thread;
    const struct job *job = context;
    const struct cpu *cpu = job->cpu;
    const struct recurrent *r = job->layer;
    int span = task / job->window_tasks, channel = task % job->window_tasks * WINDOW_TASK_CHANNELS;
    int from = cpu->step->spans[span].state_in, length = r->taps - 1;
    size_t bytes = (size_t)MIN(WINDOW_TASK_CHANNELS, r->channels - channel) * sizeof(float);
    struct stretch s = {.end_row = cpu->scratch.first_rows[span]};
    for (int first_turn = 0, end_turn; next_stretch(cpu, span, &s) && s.slot != NO_STATE;
         from = s.slot, first_turn = end_turn) {
        end_turn = turn_of(cpu, span, s.end_row - 1) + 1;
        for (int i = 0; i < length; i++) {
            const float *source = conv_input(cpu, r, span, from, first_turn, end_turn - length + i) + channel;
            memcpy(window_row(cpu, r, s.slot, i) + channel, source, bytes);
            if (s.second_slot != NO_STATE)
                memcpy(window_row(cpu, r, s.second_slot, i) + channel, source, bytes);
        }
    }
}

/* Records draft rows, and fetches the rows to replay. From there on these take the same way as any others. */
static void log_task(void *context, int row, int thread)
{
    (void)thread;
    const struct job *job = context;
    const struct cpu *cpu = job->cpu;
    if (cpu->scratch.log_rows[row] == NO_LOG_ROW)
        return;
    float *logged = log_at(cpu, cpu->scratch.log_rows[row], job->layer->log_offset);
    float *projected = row_at(cpu->scratch.projected, row);
    bool replayed = row >= cpu->row_count;
    memcpy(replayed ? projected : logged, replayed ? logged : projected, (size_t)job->layer->width * sizeof(float));
}

/* Heads are few, so whole ones would leave some threads waiting. But a state that moves to another core costs as much
 * as a few rows do. */
static int count_links(const struct cpu *cpu)
{
    int rows = 0, links = 1;
    for (int i = 0; i < cpu->step->span_count; i++)
        rows = MAX(rows, cpu->step->spans[i].row_count);
    while (links < MAX_LINKS && rows >> links >= SCAN_ROWS && pool_threads(cpu->pool) > 1)
        links++;
    return links;
}

void recurrent_run(const struct cpu *cpu, const struct recurrent *layer)
{
    struct job job = {cpu, layer, count_links(cpu), DIVIDE_UP(layer->channels, WINDOW_TASK_CHANNELS)};
    if (cpu->recorded_rows || cpu->replayed_rows)
        pool_for(cpu->pool, cpu->row_count + cpu->replayed_rows, log_task, &job);
    chains_run(cpu->pool, cpu->scratch.chains, cpu->step->span_count * layer->heads, job.links, run_link, &job);
    pool_for(cpu->pool, cpu->step->span_count * job.window_tasks, window_task, &job);
}

bool recurrent_load(struct cpu *cpu, struct recurrent *layer, const float *conv, const float *conv_bias,
                    struct error *err)
{
    size_t channels = (size_t)layer->channels, taps = (size_t)layer->taps;
    layer->conv = arena_take(&cpu->weights, (taps + 1) * channels * sizeof(float), err);
    if (!layer->conv || !load_vector(cpu, &layer->conv_bias, conv_bias, layer->channels, err))
        return false;
    for (size_t channel = 0; channel < channels; channel++)
        for (size_t tap = 0; tap < taps; tap++)
            layer->conv[tap * channels + channel] = conv[channel * taps + tap];
    layer->zeros = layer->conv + taps * channels;

    struct carver measure = {0};
    carve_block(&(struct head_block){.layer = layer}, &measure);
    AT_LEAST(cpu->needs.thread_bytes, measure.used);
    AT_LEAST(cpu->needs.recurrent_heads, layer->heads);
    AT_LEAST(cpu->needs.mixed, layer->heads * layer->value_size);
    assert(layer->width >= layer->first_channel + layer->channels);
    AT_LEAST(cpu->needs.projected, layer->width);
    layer->log_offset = cpu->backend.log_row_bytes;
    cpu->backend.log_row_bytes += (size_t)layer->width * sizeof(float);
    layer->state_offset = cpu->backend.slot_bytes[SLOT_STATE];
    cpu->backend.slot_bytes[SLOT_STATE] +=
        ((size_t)layer->heads * head_floats(layer) + (taps - 1) * channels) * sizeof(float);
    return true;
}
