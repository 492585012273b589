#include "support/fake_model.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"

enum { PAGE_WORDS = FAKE_PAGE_BYTES / sizeof(uint64_t), STATE_WORDS = FAKE_STATE_BYTES / sizeof(uint64_t) };

struct fake {
    struct backend backend;
    struct model model;
    struct fake_options options;
    struct memory_plan plan;
    uint64_t *pools[2];
    int *writers[2]; /* for each slot, 1 + the span that writes it in this step */
    struct logged {
        int32_t token;
        int position;
        bool recording; /* in this step */
    } * log;
    uint64_t leaf_keys[MAX_STEP_LEAVES];
    struct step *step;
    bool running;
    struct started_copy {
        enum slot_kind kind;
        int slot;
        void *to;         /* of a read */
        const void *from; /* of a write */
    } * copies;           /* put off as long as they may be, so that a missing `finish_copies` shows */
    size_t copy_count, copy_capacity;
    int pinned_ranges;
};

/* What a sequence carries from one row to the next. */
struct stream {
    uint64_t state, keys_sum;
};

static uint64_t next_state(uint64_t state, int32_t token)
{
    return sample_mix(state + (uint64_t)token + 1);
}

static uint64_t advance(const struct fake_options *options, struct stream *stream, int32_t token, int position)
{
    if (!options->stateless)
        stream->state = next_state(stream->state, token);
    uint64_t key = sample_mix(sample_mix(stream->state ^ stream->keys_sum ^ options->weights) + (uint64_t)token);
    stream->keys_sum += key * (2 * (uint64_t)position + 1);
    return key;
}

static void fill_logits(const struct stream *stream, float *logits)
{
    for (int i = 0; i < FAKE_VOCABULARY; i++)
        logits[i] = (float)(sample_mix(stream->keys_sum + stream->state + (uint64_t)i) >> 40) * 0x1p-21f - 4;
}

void fake_model_logits(const struct fake_options *options, const int32_t *tokens, int count, float *logits)
{
    struct stream stream = {0};
    for (int i = 0; i < count; i++)
        advance(options, &stream, tokens[i], i);
    fill_logits(&stream, logits);
}

struct sample_result fake_sample(const float *logits, const struct sample_request *request, int position)
{
    float scores[FAKE_VOCABULARY], total = 0;
    memcpy(scores, logits, sizeof scores);
    for (int i = 0; i < request->edit_count; i++) {
        const struct logit_edit *edit = &request->edits[i];
        float score = scores[edit->token];
        scores[edit->token] = (score > 0 ? score / edit->repetition : score * edit->repetition) + edit->add;
    }
    int best = 0;
    const struct sampling *sampling = &request->sampling;
    for (int i = 0; i < FAKE_VOCABULARY; i++) {
        total += expf(logits[i]);
        if (sampling->temperature > 0)
            scores[i] = scores[i] / sampling->temperature - logf(-logf(sample_uniform(sampling->seed, position, i)));
        if (request->allowed && !(request->allowed[i / 32] >> i % 32 & 1))
            scores[i] = -INFINITY;
        best = scores[i] > scores[best] ? i : best;
    }
    return (struct sample_result){.chosen = {best, request->logprobs ? logits[best] - logf(total) : 0}};
}

static uint64_t *slot_words(struct fake *fake, enum slot_kind kind, int slot)
{
    assert(fake->backend.slot_bytes[kind]);
    assert(slot >= 0 && slot < (kind == SLOT_PAGE ? fake->plan.pages - fake->plan.leaves : fake->plan.states));
    return fake->pools[kind] + (size_t)slot * (kind == SLOT_PAGE ? PAGE_WORDS : STATE_WORDS);
}

static uint64_t *key_at(struct fake *fake, const struct step_span *span, int position)
{
    return slot_words(fake, SLOT_PAGE, span->pages[position / PAGE_TOKENS]) + position % PAGE_TOKENS;
}

/* A state lies at both ends of its slot, so that a partial copy shows. */
static void store_state(struct fake *fake, int slot, uint64_t state)
{
    if (slot == NO_STATE)
        return;
    uint64_t *words = slot_words(fake, SLOT_STATE, slot);
    words[0] = state - 1;
    words[STATE_WORDS - 1] = 1;
}

static struct stream read_stream(struct fake *fake, const struct step_span *span)
{
    struct stream stream = {0};
    if (span->state_in != NO_STATE) {
        const uint64_t *words = slot_words(fake, SLOT_STATE, span->state_in);
        stream.state = words[0] + words[STATE_WORDS - 1];
    }
    for (int i = fake->options.flaw == FLAW_SHORT_REPLAY; i < span->replay_count; i++) {
        struct logged row = fake->log[span->replay + i];
        assert(!row.recording && row.position == span->position - span->replay_count + i);
        stream.state = next_state(stream.state, row.token);
    }
    for (int i = 0; i < span->position; i++)
        stream.keys_sum += *key_at(fake, span, i) * (2 * (uint64_t)i + 1);
    return stream;
}

static void fill_output(const struct fake *fake, const struct stream *stream, struct step_output *output, int position)
{
    float logits[FAKE_VOCABULARY];
    fill_logits(stream, logits);
    enum fake_flaw flaw = fake->options.flaw;
    if ((flaw == FLAW_ROW_COUNT && fake->step->row_count > 16) || (flaw == FLAW_BATCH && fake->step->span_count > 1))
        logits[7] = nextafterf(logits[7], INFINITY);
    if (output->logits)
        memcpy(output->logits, logits, sizeof logits);
    output->result = fake_sample(logits, &output->sample, position);
}

static void run_span(struct fake *fake, const struct step_span *span, int first_row, int *next_output)
{
    struct step *step = fake->step;
    struct stream stream = read_stream(fake, span);
    for (int i = 0; i < span->row_count; i++) {
        const struct step_row *row = &step->rows[first_row + i];
        assert(row->token >= 0 && row->token < FAKE_VOCABULARY);
        *key_at(fake, span, span->position + i) = advance(&fake->options, &stream, row->token, span->position + i);
        store_state(fake, row->checkpoint, stream.state);
        if (row->role != ROW_DRAFT || fake->options.flaw == FLAW_DRAFT_COMMITTED)
            store_state(fake, span->state_out, stream.state);
        if (*next_output < step->output_count && step->outputs[*next_output].row == first_row + i)
            fill_output(fake, &stream, &step->outputs[(*next_output)++], span->position + i);
    }
    for (int i = 0; i < span->row_count && fake->options.flaw == FLAW_LATE_CHECKPOINT; i++)
        store_state(fake, step->rows[first_row + i].checkpoint, stream.state);
}

/* The leaf, as a span of the step after its trunk's. */
static struct step_span leaf_span(const struct step *step, int leaf)
{
    const struct step_span *own = &step->spans[first_leaf(step) + leaf], *trunk = &step->spans[own->trunk];
    int before = trunk->position + trunk->row_count - own->position;
    assert(own->row_count == 1 && own->trunk < first_leaf(step) && before > 0 && before < trunk->row_count);
    return (struct step_span){1,
                              own->position,
                              trunk->pages,
                              trunk->state_out,
                              NO_STATE,
                              trunk->record,
                              .replay_count = trunk->record_count ? trunk->record_count - before : 0};
}

static void run_leaves(struct fake *fake, int *next_output)
{
    struct step *step = fake->step;
    for (int i = 0; i < fake->plan.log_rows; i++)
        fake->log[i].recording = false;
    for (int i = 0, row = first_leaf_row(step); i < step->leaf_count; i++, row++) {
        struct step_span span = leaf_span(step, i);
        struct stream stream = read_stream(fake, &span);
        fake->leaf_keys[i] = advance(&fake->options, &stream, step->rows[row].token, span.position);
        assert(step->outputs[*next_output].row == row);
        fill_output(fake, &stream, &step->outputs[(*next_output)++], span.position);
    }
}

static void fake_keep_leaf(struct backend *backend, const struct step *step, int index)
{
    struct fake *fake = (struct fake *)backend;
    int leaf = index - first_leaf(step);
    struct step_span span = leaf_span(step, leaf);
    *key_at(fake, &span, span.position) = fake->leaf_keys[leaf];
    if (span.state_in != NO_STATE && fake->options.flaw != FLAW_LEAF_UNLOGGED)
        fake->log[span.replay + span.replay_count].token = step->rows[first_leaf_row(step) + leaf].token;
}

static void claim(struct fake *fake, enum slot_kind kind, int slot, int span, bool writing)
{
    if (kind == SLOT_STATE && slot == NO_STATE)
        return;
    (void)slot_words(fake, kind, slot);
    int *writer = &fake->writers[kind][slot];
    assert(*writer == 0 || (!writing && *writer == span + 1));
    if (writing)
        *writer = span + 1;
}

static void record_drafts(struct fake *fake, const struct step_span *span, int end_row)
{
    int log_rows = MAX(fake->plan.log_rows - fake->plan.leaves, 0);
    assert(span->replay + span->replay_count <= log_rows && span->record + span->record_count <= log_rows);
    for (int i = 0; i < span->record_count; i++) {
        const struct step_row *row = &fake->step->rows[end_row - span->record_count + i];
        struct logged *logged = &fake->log[span->record + i];
        assert(row->role == ROW_DRAFT && !logged->recording);
        *logged = (struct logged){row->token, span->position + span->row_count - span->record_count + i, true};
    }
}

static void assert_step_rules(struct fake *fake)
{
    const struct step *step = fake->step;
    const struct memory_plan *plan = &fake->plan;
    assert(step->row_count > 0 && step->row_count <= plan->max_rows);
    assert(step->span_count <= plan->max_spans && step->output_count <= plan->max_outputs);
    memset(fake->writers[SLOT_PAGE], 0, plan->pages * sizeof(int));
    memset(fake->writers[SLOT_STATE], 0, plan->states * sizeof(int));
    for (int i = 0; i < plan->log_rows; i++)
        fake->log[i].recording = false;
    int row = 0;
    for (int s = 0; s < first_leaf(step); s++) {
        const struct step_span *span = &step->spans[s];
        int end = span->position + span->row_count, leaves = 0;
        for (int leaf = first_leaf(step); leaf < step->span_count; leaf++)
            leaves += step->spans[leaf].trunk == s;
        assert(!leaves || span->replay_count + span->row_count + leaves <= MAX_TREE_ROWS);
        assert(span->row_count > 0 && end <= plan->context);
        for (int page = span->position / PAGE_TOKENS; page < DIVIDE_UP(end, PAGE_TOKENS); page++)
            claim(fake, SLOT_PAGE, span->pages[page], s, true);
        claim(fake, SLOT_STATE, span->state_out, s, true);
        for (int i = 0; i < span->row_count; i++)
            claim(fake, SLOT_STATE, step->rows[row++].checkpoint, s, true);
        record_drafts(fake, span, row);
    }
    assert(row == first_leaf_row(step) && step->leaf_count <= plan->leaves);
    for (int s = 0; s < first_leaf(step); s++) {
        claim(fake, SLOT_STATE, step->spans[s].state_in, s, false);
        for (int page = 0; page < step->spans[s].position / PAGE_TOKENS; page++)
            claim(fake, SLOT_PAGE, step->spans[s].pages[page], s, false);
    }
}

static void fake_finish_copies(struct backend *backend)
{
    struct fake *fake = (struct fake *)backend;
    for (size_t i = 0; i < fake->copy_count; i++) {
        struct started_copy copy = fake->copies[i];
        uint64_t *words = slot_words(fake, copy.kind, copy.slot);
        memcpy(copy.to ? copy.to : words, copy.to ? words : copy.from, backend->slot_bytes[copy.kind]);
        words[0] ^= !copy.to && fake->options.flaw == FLAW_SLOT_WRITE;
    }
    fake->copy_count = 0;
}

static void fake_encode(struct backend *backend, struct step *step, enum program_id program)
{
    (void)program;
    ((struct fake *)backend)->step = step;
}

static bool fake_submit(struct backend *backend, struct error *err)
{
    (void)err;
    fake_finish_copies(backend);
    ((struct fake *)backend)->running = true;
    return true;
}

static bool fake_await(struct backend *backend, struct error *err)
{
    struct fake *fake = (struct fake *)backend;
    fake->running = false;
    assert_step_rules(fake);
    if (fake->options.before_step && !fake->options.before_step(fake->options.context, fake->step))
        return failure(err, "the fake device has a fault");
    int next_output = 0;
    for (int s = 0, row = 0; s < first_leaf(fake->step); row += fake->step->spans[s++].row_count)
        run_span(fake, &fake->step->spans[s], row, &next_output);
    run_leaves(fake, &next_output);
    assert(next_output == fake->step->output_count);
    return true;
}

static size_t fake_free_bytes(struct backend *backend)
{
    size_t memory = ((struct fake *)backend)->options.memory;
    return memory ? memory : 64 << 20;
}

static size_t fake_scratch_bytes(struct backend *backend, const struct memory_plan *plan)
{
    (void)backend;
    return (size_t)plan->max_rows;
}

static void free_pools(struct fake *fake)
{
    free(fake->log);
    for (int kind = 0; kind < 2; kind++) {
        free(fake->pools[kind]);
        free(fake->writers[kind]);
    }
}

static bool fake_reserve(struct backend *backend, const struct memory_plan *plan, struct error *err)
{
    struct fake *fake = (struct fake *)backend;
    size_t bytes = plan->pages * backend->slot_bytes[SLOT_PAGE] + plan->states * backend->slot_bytes[SLOT_STATE];
    if (bytes + fake_scratch_bytes(backend, plan) > fake_free_bytes(backend))
        return failure(err, "the plan is larger than the fake device");
    free_pools(fake);
    fake->plan = *plan;
    fake->log = xcalloc(plan->log_rows, sizeof *fake->log);
    fake->pools[SLOT_PAGE] = xcalloc(plan->pages, FAKE_PAGE_BYTES);
    fake->pools[SLOT_STATE] = xcalloc(plan->states, FAKE_STATE_BYTES);
    fake->writers[SLOT_PAGE] = xcalloc(plan->pages, sizeof(int));
    fake->writers[SLOT_STATE] = xcalloc(plan->states, sizeof(int));
    return true;
}

static void start_copy(struct fake *fake, struct started_copy copy)
{
    assert(!fake->running);
    fake->copies = xgrow(fake->copies, &fake->copy_capacity, fake->copy_count + 1, sizeof copy);
    fake->copies[fake->copy_count++] = copy;
}

static void fake_start_read(struct backend *backend, enum slot_kind kind, int slot, void *bytes)
{
    start_copy((struct fake *)backend, (struct started_copy){kind, slot, .to = bytes});
}

static void fake_start_write(struct backend *backend, enum slot_kind kind, int slot, const void *bytes)
{
    start_copy((struct fake *)backend, (struct started_copy){kind, slot, .from = bytes});
}

static void fake_read_slot(struct backend *backend, enum slot_kind kind, int slot, void *bytes)
{
    fake_start_read(backend, kind, slot, bytes);
    fake_finish_copies(backend);
}

static void fake_write_slot(struct backend *backend, enum slot_kind kind, int slot, const void *bytes)
{
    fake_start_write(backend, kind, slot, bytes);
    fake_finish_copies(backend);
}

static void fake_copy_slot(struct backend *backend, enum slot_kind kind, int to, int from)
{
    assert(to != from);
    fake_read_slot(backend, kind, from, slot_words((struct fake *)backend, kind, to));
}

static bool fake_pin(struct backend *backend, void *bytes, size_t size)
{
    assert(size && (uintptr_t)bytes % (uintptr_t)sysconf(_SC_PAGESIZE) == 0);
    ((struct fake *)backend)->pinned_ranges++;
    return true;
}

static void fake_unpin(struct backend *backend, void *bytes)
{
    (void)bytes;
    ((struct fake *)backend)->pinned_ranges--;
}

struct model *fake_model_new(struct fake_options options)
{
    static const struct backend_ops ops = {
        .free_bytes = fake_free_bytes,
        .scratch_bytes = fake_scratch_bytes,
        .reserve = fake_reserve,
        .encode = fake_encode,
        .submit = fake_submit,
        .await = fake_await,
        .keep_leaf = fake_keep_leaf,
        .copy_slot = fake_copy_slot,
        .read_slot = fake_read_slot,
        .write_slot = fake_write_slot,
        .pin = fake_pin,
        .unpin = fake_unpin,
        .start_read = fake_start_read,
        .start_write = fake_start_write,
        .finish_copies = fake_finish_copies,
    };
    struct fake *fake = xcalloc(1, sizeof *fake);
    fake->options = options;
    fake->backend = (struct backend){
        .ops = &ops,
        .name = "fake",
        .description = "a fake device",
        .arithmetic = "fake-1",
        .can = {.host_memory = !options.device,
                .overlaps = options.device,
                .leaves = true,
                .step_rows = options.device ? GPU_STEP_ROWS : CPU_STEP_ROWS},
        .slot_bytes = {FAKE_PAGE_BYTES, options.stateless ? 0 : FAKE_STATE_BYTES},
        .log_row_bytes = options.stateless ? 0 : sizeof(struct logged),
    };
    fake->model = (struct model){
        .family = "fake",
        .vocabulary = FAKE_VOCABULARY,
        .max_context = 1 << 16,
        .parameters = 1000000,
        .fingerprint = {options.weights, options.stateless},
        .backend = &fake->backend,
    };
    return &fake->model;
}

void fake_model_free(struct model *model)
{
    struct fake *fake = (struct fake *)model->backend;
    assert(!fake->pinned_ranges && !fake->copy_count);
    free_pools(fake);
    free(fake->copies);
    free(fake);
}
