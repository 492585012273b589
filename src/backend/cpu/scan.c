#include "backend/cpu/scan.h"

#include <stdlib.h>
#include <string.h>

#include "base/chains.h"

enum { PREFETCH_ROWS = 4, MAX_LINKS = 4 };

/* How many of the heads that share a query and a key are done with a span. */
struct key_readers {
    alignas(CACHE_LINE) atomic_int done;
};

struct job {
    const struct cpu *cpu;
    const struct scan *scan;
    int links; /* that a head's rows of a span are cut into */
    struct chain *chains;
    struct key_readers *readers; /* [span][key head] */
    int first_span, first_logged_row;
};

/* Rows of a span, up to one after which the state is wanted. Either slot may be NO_STATE. */
struct stretch {
    int first_row, end_row;
    int slot, second_slot;
};

INLINE void prefetch_floats(const float *values, int count)
{
    for (int i = 0; i < count; i += CACHE_LINE / (int)sizeof(float))
        __builtin_prefetch(values + i);
}

static size_t head_floats(const struct scan *scan)
{
    return (size_t)scan->op->key_size * (size_t)whole_panels(scan->op->value_size);
}

/* The head past the last is the window. */
static float *state_at(const struct scan *scan, int slot, int head)
{
    return state_in(scan->pool, slot) + (size_t)head * head_floats(scan);
}

static float *window_row(const struct scan *scan, int slot, int row)
{
    return state_at(scan, slot, scan->op->heads) + (size_t)row * (size_t)scan->channels;
}

/* A span's turns are its replayed rows, then its own. */
static int turn_of(const struct cpu *cpu, int span, int row)
{
    if (row >= cpu->step->row_count)
        return row - cpu->index.first_replayed[span];
    return row - cpu->index.first_rows[span] + cpu->step->spans[span].replay_count;
}

/* A turn's row of channels, which comes from the window of `slot` when it is before `first_turn`. */
static const float *conv_input(const struct cpu *cpu, const struct scan *scan, int span, int slot, int first_turn,
                               int turn)
{
    if (turn < first_turn)
        return slot == NO_STATE ? scan->zeros : window_row(scan, slot, turn - first_turn + scan->op->taps - 1);
    int replayed = cpu->step->spans[span].replay_count;
    int row = turn < replayed ? cpu->index.first_replayed[span] + turn : cpu->index.first_rows[span] + turn - replayed;
    return row_at(scan->in, row) + scan->first_channel;
}

/* Returns room for a state that no slot wants. */
static float *carve_block(struct head_block *block, struct carver *carver)
{
    const struct scan *scan = block->scan;
    block->queries = carve(carver, SCAN_ROWS * (size_t)scan->op->key_size, sizeof(float));
    block->keys = carve(carver, SCAN_ROWS * (size_t)scan->op->key_size, sizeof(float));
    block->values = carve(carver, SCAN_ROWS * (size_t)whole_panels(scan->op->value_size), sizeof(float));
    block->decays = carve(carver, SCAN_ROWS, sizeof(float));
    block->betas = carve(carver, SCAN_ROWS, sizeof(float));
    block->taps = carve(carver, (size_t)scan->op->taps, sizeof(const float *));
    return carve(carver, head_floats(scan), sizeof(float));
}

/* Steps through a span's stretches. Start with one that ends at the span's first row. */
static bool next_stretch(const struct cpu *cpu, int span_index, struct stretch *stretch)
{
    const struct step_span *span = &cpu->step->spans[span_index];
    const struct step_row *rows = cpu->step->rows;
    int end = cpu->index.first_rows[span_index] + span->row_count;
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
    const struct scan *scan = block->scan;
    int slot = cpu->step->spans[block->span].state_in, turn = turn_of(cpu, block->span, row);
    if (row + PREFETCH_ROWS < cpu->step->row_count)
        prefetch_floats(row_at(scan->in, row + PREFETCH_ROWS) + scan->first_channel + channel, count);
    for (int tap = 0; tap < scan->op->taps; tap++)
        block->taps[tap] = conv_input(cpu, scan, block->span, slot, 0, turn - scan->op->taps + 1 + tap) + channel;
    const float *bias = scan->op->conv_bias.values;
    cpu->floats->convolve(out, bias ? bias + channel : scan->zeros, block->taps, scan->op->conv.values + channel,
                          (size_t)scan->channels, scan->op->taps, count);
}

/* Where the block's head has its query and its key, within those of all heads. */
static int key_column(const struct head_block *block)
{
    const struct scan_op *op = block->scan->op;
    return (op->heads_tiled ? block->head % op->key_heads : block->head / (op->heads / op->key_heads)) * op->key_size;
}

void scan_convolve(const struct head_block *block, int i)
{
    const struct scan_op *op = block->scan->op;
    int row = block->first_row + i, column = block->head * op->value_size, keys = key_column(block);
    float *value = scan_value(block, i);
    prefetch_floats(row_at(block->scan->in, row) + block->scan->gates + column, op->value_size);
    convolve(block, row, op->query_channel + keys, op->key_size, block->queries + i * op->key_size);
    convolve(block, row, op->key_channel + keys, op->key_size, block->keys + i * op->key_size);
    convolve(block, row, op->value_channel + column, op->value_size, value);
    memset(value + op->value_size, 0, (size_t)(whole_panels(op->value_size) - op->value_size) * sizeof(float));
}

/* Meanwhile it fetches the head's inputs for the next block, and the lines that its outputs go to. */
void scan_advance(const struct head_block *b, bool corrects)
{
    const struct scan *scan = b->scan;
    const struct scan_op *op = scan->op;
    int keys = scan->first_channel + key_column(b), column = b->head * op->value_size;
    const float *next = row_at(scan->in, b->first_row + b->rows);
    const struct wanted_rows wanted[] = {
        {next + keys + op->query_channel, scan->in.stride, op->key_size},
        {next + keys + op->key_channel, scan->in.stride, op->key_size},
        {next + scan->first_channel + op->value_channel + column, scan->in.stride, op->value_size},
        {next + scan->gates + column, scan->in.stride, op->value_size},
        {next + scan->betas + b->head, scan->in.stride, 1},
        {next + scan->alphas + b->head, scan->in.stride, 1},
        {row_at(scan->out, b->first_row) + column, scan->out.stride, op->value_size},
    };
    int count = b->rows == SCAN_ROWS ? (int)COUNT_OF(wanted) : 1; /* a shorter block is the last */
    b->cpu->floats->scan(&(struct state_scan){b->from, b->to, op->key_size, whole_panels(op->value_size), b->rows,
                                              b->queries, b->keys, b->values, b->decays, b->betas, corrects,
                                              wanted + COUNT_OF(wanted) - count, count});
}

INLINE void fetch_channels(const struct head_block *block, int row, int channel, int count)
{
    const struct scan *scan = block->scan;
    int slot = block->cpu->step->spans[block->span].state_in, turn = turn_of(block->cpu, block->span, row);
    for (int tap = 0; tap < scan->op->taps; tap++) {
        prefetch_floats(conv_input(block->cpu, scan, block->span, slot, 0, turn - tap) + channel, count);
        prefetch_floats(scan->op->conv.values + tap * scan->channels + channel, count);
    }
}

/* A head's first convolution reads many short rows that no cache holds, and would wait for each in turn. The state's
 * first panel arrives meanwhile, and the kernel fetches the others itself. */
INLINE void fetch_head(const struct head_block *block, int row)
{
    const struct scan_op *op = block->scan->op;
    fetch_channels(block, row, op->query_channel + key_column(block), op->key_size);
    fetch_channels(block, row, op->key_channel + key_column(block), op->key_size);
    fetch_channels(block, row, op->value_channel + block->head * op->value_size, op->value_size);
    for (int i = 0; i < op->key_size * PANEL; i += CACHE_LINE / (int)sizeof(float))
        __builtin_prefetch(block->from + i, 0, 2);
}

static void run_rows(struct head_block *block, int first_row, int count)
{
    for (block->first_row = first_row; block->first_row < first_row + count; block->first_row += SCAN_ROWS) {
        block->rows = MIN(SCAN_ROWS, first_row + count - block->first_row);
        scan_run_block(block);
        block->from = block->to;
    }
}

/* Each link has half of the rows that are left, and the last has the rest. */
static int link_start(const struct job *job, int span, int link)
{
    int rows = job->cpu->step->spans[span].row_count;
    int start = link == job->links ? rows : (rows - (rows >> link)) / SCAN_ROWS * SCAN_ROWS;
    return job->cpu->index.first_rows[span] + start;
}

/* Writes some channels of the window to each slot that the span saves a state in. */
static void move_window(const struct job *job, int span, int channel, int count)
{
    const struct cpu *cpu = job->cpu;
    const struct scan *scan = job->scan;
    int from = cpu->step->spans[span].state_in, length = scan->op->taps - 1;
    size_t bytes = (size_t)count * sizeof(float);
    struct stretch s = {.end_row = cpu->index.first_rows[span]};
    for (int first_turn = 0, end_turn; next_stretch(cpu, span, &s) && s.slot != NO_STATE;
         from = s.slot, first_turn = end_turn) {
        end_turn = turn_of(cpu, span, s.end_row - 1) + 1;
        for (int i = 0; i < length; i++) {
            const float *source = conv_input(cpu, scan, span, from, first_turn, end_turn - length + i) + channel;
            memcpy(window_row(scan, s.slot, i) + channel, source, bytes);
            if (s.second_slot != NO_STATE)
                memcpy(window_row(scan, s.second_slot, i) + channel, source, bytes);
        }
    }
}

/* A window may be overwritten in place, so the channels that several heads read are moved by the last of them. */
static void move_head_window(const struct job *job, const struct head_block *block)
{
    const struct scan_op *op = job->scan->op;
    int keys = key_column(block);
    move_window(job, block->span, op->value_channel + block->head * op->value_size, op->value_size);
    struct key_readers *readers = &job->readers[block->span * op->key_heads + keys / op->key_size];
    if (atomic_fetch_add(&readers->done, 1) + 1 < op->heads / op->key_heads)
        return;
    move_window(job, block->span, op->query_channel + keys, op->key_size);
    move_window(job, block->span, op->key_channel + keys, op->key_size);
}

/* A head's rows are cut into links, which threads take in turn (base/chains.h). Between links the state is in a slot.
 * So a stretch that has none runs whole, in the link where it begins. */
static void run_link(void *context, int chain, int link, int thread)
{
    const struct job *job = context;
    const struct cpu *cpu = job->cpu;
    const struct scan *scan = job->scan;
    int span = job->first_span + chain / scan->op->heads, span_start = cpu->index.first_rows[span];
    int first_row = link_start(job, span, link), end_row = link_start(job, span, link + 1);
    struct head_block block = {.cpu = cpu, .scan = scan, .span = span, .head = chain % scan->op->heads};
    float *spare = carve_block(&block, &(struct carver){.base = thread_scratch(cpu, thread)});
    size_t head_bytes = head_floats(scan) * sizeof(float);
    struct stretch s = {.end_row = span_start};
    for (int slot = cpu->step->spans[span].state_in; next_stretch(cpu, span, &s) && s.first_row < end_row;
         slot = s.slot) {
        int first = MAX(s.first_row, first_row), end = s.slot == NO_STATE ? s.end_row : MIN(s.end_row, end_row);
        bool begins = first == s.first_row;
        if (first >= MIN(end, end_row) || (s.slot == NO_STATE && !begins))
            continue;
        int from = begins ? slot : s.slot;
        block.from = from == NO_STATE ? memset(spare, 0, head_bytes) : state_at(scan, from, block.head);
        fetch_head(&block, first);
        block.to = s.slot == NO_STATE ? spare : state_at(scan, s.slot, block.head);
        if (first == span_start)
            run_rows(&block, cpu->index.first_replayed[span], cpu->step->spans[span].replay_count);
        run_rows(&block, first, end - first);
        if (end == s.end_row && s.second_slot != NO_STATE)
            memcpy(state_at(scan, s.second_slot, block.head), block.to, head_bytes);
    }
    if (link == job->links - 1)
        move_head_window(job, &block);
}

/* Records draft rows, and fetches the rows to replay. From there on these take the same way as any others. */
static void log_task(void *context, int task, int thread)
{
    (void)thread;
    const struct job *job = context;
    const struct cpu *cpu = job->cpu;
    int row = job->first_logged_row + task;
    if (cpu->index.log_rows[row] == NO_LOG_ROW)
        return;
    float *logged = log_in(job->scan->pool, cpu->index.log_rows[row]), *own = row_at(job->scan->in, row);
    bool replayed = row >= cpu->step->row_count;
    memcpy(replayed ? own : logged, replayed ? logged : own, job->scan->pool->log_bytes);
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

static struct scan scan_of(const struct cpu *cpu, const struct op *op)
{
    return (struct scan){
        .op = &op->scan,
        .pool = op->pool,
        .in = rows_of(cpu, op->in),
        .out = rows_of(cpu, op->out),
        .gates = column_of(cpu, op->in, op->scan.gates),
        .betas = column_of(cpu, op->in, op->scan.betas),
        .alphas = column_of(cpu, op->in, op->scan.alphas),
        .first_channel = column_of(cpu, op->in, op->scan.channels),
        .channels = scan_channels(&op->scan),
        .zeros = cpu->zeros,
    };
}

static struct job carve_job(const struct scan_op *op, int spans, struct carver *carver)
{
    struct job job = {.chains = carve(carver, (size_t)spans * (size_t)op->heads, sizeof(struct chain))};
    job.readers = carve(carver, (size_t)spans * (size_t)op->key_heads, sizeof(struct key_readers));
    return job;
}

/* Takes the job on to these ends. */
static void run_spans(struct job *job, int end_span, int end_logged_row)
{
    const struct cpu *cpu = job->cpu;
    if (cpu->index.recorded_rows || cpu->index.replayed_rows)
        pool_for(cpu->pool, end_logged_row - job->first_logged_row, log_task, job);
    chains_run(cpu->pool, job->chains, (end_span - job->first_span) * job->scan->op->heads, job->links, run_link, job);
    job->first_span = end_span, job->first_logged_row = end_logged_row;
}

static void run(struct cpu *cpu, const struct op *op)
{
    struct scan scan = scan_of(cpu, op);
    int spans = cpu->step->span_count;
    struct job job = carve_job(&op->scan, spans, &(struct carver){.base = op->workspace});
    job.cpu = cpu, job.scan = &scan, job.links = count_links(cpu);
    for (int i = 0; i < spans * op->scan.key_heads; i++)
        atomic_init(&job.readers[i].done, 0);
    int trunks = first_leaf(cpu->step), rows = cpu->step->row_count + cpu->index.replayed_rows;
    run_spans(&job, trunks, trunks < spans ? cpu->index.first_replayed[trunks] : rows);
    if (trunks < spans) /* leaves start from the states and log rows that their trunks have just written */
        run_spans(&job, spans, rows);
    scan_finish(cpu, op);
}

static bool compile(struct cpu *cpu, const struct op *op, struct error *err)
{
    struct scan scan = scan_of(cpu, op);
    size_t channels = (size_t)scan.channels, taps = (size_t)op->scan.taps;
    /* The kernel reads the taps as [tap][channel], and this copy of them is the op's own. */
    float *conv = (float *)op->scan.conv.values, *given = xmemdup(conv, channels * taps, sizeof *conv);
    for (size_t i = 0; i < channels * taps; i++)
        conv[i % taps * channels + i / taps] = given[i];
    free(given);

    struct carver measure = {0};
    carve_block(&(struct head_block){.scan = &scan}, &measure);
    AT_LEAST(cpu->thread_bytes, measure.used);
    cpu->values[op->in].replays = cpu->values[op->out].replays = true;
    op->pool->bytes = ((size_t)op->scan.heads * head_floats(&scan) + (taps - 1) * channels) * sizeof(float);
    op->pool->log_bytes = (size_t)cpu->values[op->in].width * sizeof(float);
    if (scan.channels > cpu->zero_count) {
        cpu->zeros = arena_take(&cpu->weights, channels * sizeof(float), err);
        cpu->zero_count = scan.channels;
    }
    return cpu->zeros;
}

static size_t workspace_bytes(const struct cpu *cpu, const struct op *op, const struct memory_plan *plan)
{
    (void)cpu;
    struct carver measure = {0};
    carve_job(&op->scan, plan->max_spans, &measure);
    return measure.used;
}

const struct cpu_op cpu_scan = {compile, workspace_bytes, run};
