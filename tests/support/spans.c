#include "support/spans.h"

#include <assert.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"

enum {
    MAX_DRAFTS = 50,
    SEQUENCE_STATES = 3,
    DRAFTING_STOPS = 2, /* the positions in a sequence at which every run calls the drafter */
    MTP_DEPTH = 2,
};

struct sequence {
    int index, length, position;
    int32_t *pages;
    int state;
    int replay, replay_count; /* accepted drafts that `state` has yet to pass over */
    int stops_done;
    struct outcome_row *scored, *drafted;
};

/* One that the step at hand is to get. */
struct leaf {
    struct sequence *sequence;
    int trunk, position;
    bool wrong, kept;
};

struct run {
    struct test_model *model;
    const struct workload *workload;
    struct outcome *outcome;
    struct sequence sequences[MAX_SEQUENCES];
    int sequence_count, spare_page;
    struct memory_plan plan;
    struct step step;
    struct leaf leaves[MAX_STEP_LEAVES];
    int leaf_count;
    float *embeddings; /* for each row of the step */
    int32_t *rope_positions;
    void *slot; /* room for a page or a state */
    uint64_t random;
};

static int below(struct run *r, int bound)
{
    return (int)((sample_mix(++r->random) >> 32) * (unsigned)bound >> 32);
}

static uint64_t digest(uint64_t hash, const void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i += sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes + i, MIN(sizeof word, size - i));
        hash = sample_mix(hash + 0x9e3779b97f4a7c15u) ^ word;
    }
    return sample_mix(hash);
}

static void require(bool ok, const struct error *err)
{
    if (!ok) {
        fprintf(stderr, "%s\n", err->message);
        exit(1);
    }
}

static int32_t token_at(const struct run *r, const struct sequence *s, int position, bool wrong)
{
    uint64_t token = sample_mix((uint64_t)(s->index + 1) << 32 | (uint32_t)position) >> 1;
    return (int32_t)((token + wrong) % (unsigned)r->model->vocabulary);
}

static int drafting_rows(const struct test_model *model)
{
    return model->block_rows ? model->block_rows : model->draft_vocabulary ? MTP_DEPTH : 0;
}

/* No row of any run lies past a sequence's end, so that its last page can be compared whole. */
static int stop_count(const struct run *r, const struct sequence *s)
{
    return drafting_rows(r->model) && s->length > drafting_rows(r->model) + DRAFTING_STOPS ? DRAFTING_STOPS : 0;
}

static int stop_position(const struct run *r, const struct sequence *s, int stop)
{
    return stop < stop_count(r, s) ? (s->length - drafting_rows(r->model)) * (stop + 1) / DRAFTING_STOPS : s->length;
}

static int next_stop(const struct run *r, const struct sequence *s)
{
    return stop_position(r, s, s->stops_done);
}

static bool must_draft(const struct run *r, const struct sequence *s)
{
    return s->position < s->length && s->position == next_stop(r, s);
}

static int page_count(const struct sequence *s)
{
    return DIVIDE_UP(s->length, PAGE_TOKENS);
}

static void lay_out_outcome(struct run *r)
{
    int every = r->workload->score_every, block = drafting_rows(r->model), count = 0;
    for (struct sequence *s = r->sequences; s < r->sequences + r->sequence_count; s++)
        count += DIVIDE_UP(s->length, every) + stop_count(r, s) * block;
    struct outcome_row *row = xcalloc((size_t)count, sizeof *row);
    r->outcome = xcalloc(1, sizeof *r->outcome);
    *r->outcome = (struct outcome){count, r->model->vocabulary, r->model->hidden, .rows = row};
    for (struct sequence *s = r->sequences; s < r->sequences + r->sequence_count; s++) {
        s->scored = row;
        for (int position = 0; position < s->length; position += every)
            *row++ = (struct outcome_row){.sequence = s->index, .position = position};
        s->drafted = row;
        for (int i = 0; i < stop_count(r, s) * block; i++)
            *row++ = (struct outcome_row){s->index, stop_position(r, s, i / block) + i % block, .drafted = true};
    }
}

static void reserve(struct run *r, const struct memory_plan *plan)
{
    struct error err;
    struct backend *backend = r->model->backend;
    require(backend->ops->reserve(backend, plan, &err), &err);
    size_t size = MAX(backend->slot_bytes[SLOT_PAGE], backend->slot_bytes[SLOT_STATE]);
    r->slot = memset(xcalloc(size + 1, 1), 0xff, size);
    for (int page = 0; page < plan->pages; page++)
        backend->ops->write_slot(backend, SLOT_PAGE, page, r->slot);
    for (int state = 0; state < plan->states; state++)
        backend->ops->write_slot(backend, SLOT_STATE, state, r->slot);
    r->step.rows = xcalloc((size_t)plan->max_rows, sizeof *r->step.rows);
    r->embeddings = xcalloc((size_t)plan->max_rows * (size_t)r->model->hidden, sizeof *r->embeddings);
    r->rope_positions = xcalloc((size_t)plan->max_rows * ROPE_STREAMS, sizeof *r->rope_positions);
    r->step.spans = xcalloc((size_t)plan->max_spans, sizeof *r->step.spans);
    r->step.outputs = xcalloc((size_t)plan->max_outputs, sizeof *r->step.outputs);
}

static void start(struct run *r)
{
    struct memory_plan plan = {.max_rows = r->workload->max_rows, .pages = 1}; /* page 0 starts as the spare */
    for (const int *length = r->workload->lengths; *length; length++) {
        struct sequence *s = &r->sequences[r->sequence_count];
        *s = (struct sequence){r->sequence_count++, *length, .state = NO_STATE};
        s->pages = xcalloc((size_t)page_count(s), sizeof *s->pages);
        for (int i = page_count(s) - 1; i >= 0; i--)
            s->pages[i] = plan.pages++;
        plan.context = MAX(plan.context, *length);
    }
    assert(r->sequence_count * drafting_rows(r->model) <= plan.max_rows);
    lay_out_outcome(r);
    plan.leaves = r->random && r->model->backend->can.leaves ? MAX_STEP_LEAVES : 0;
    plan.max_rows += plan.leaves, plan.pages += plan.leaves;
    plan.max_spans = r->sequence_count + plan.leaves;
    plan.max_outputs = MIN(plan.max_rows, r->outcome->row_count);
    plan.states = r->sequence_count * SEQUENCE_STATES;
    plan.log_rows = r->model->backend->log_row_bytes ? r->sequence_count * 2 * MAX_DRAFTS + plan.leaves : 0;
    r->plan = plan;
    reserve(r, &plan);
}

static uint64_t digest_slot(struct run *r, uint64_t hash, enum slot_kind kind, int slot)
{
    struct backend *backend = r->model->backend;
    backend->ops->read_slot(backend, kind, slot, r->slot);
    return backend->slot_bytes[kind] ? digest(hash, r->slot, backend->slot_bytes[kind]) : 0;
}

static struct outcome *finish(struct run *r)
{
    for (struct sequence *s = r->sequences; s < r->sequences + r->sequence_count; s++) {
        for (int i = 0; i < page_count(s); i++)
            r->outcome->pages = digest_slot(r, r->outcome->pages, SLOT_PAGE, s->pages[i]);
        if (!r->model->backend->has_windows) /* or only the logits can tell */
            r->outcome->states = digest_slot(r, r->outcome->states, SLOT_STATE, s->state);
        free(s->pages);
    }
    free(r->embeddings);
    free(r->rope_positions);
    free(r->step.rows);
    free(r->step.spans);
    free(r->step.outputs);
    free(r->slot);
    return r->outcome;
}

static float *room(float **values, int count)
{
    return *values ? *values : (*values = xcalloc((size_t)count, sizeof **values));
}

/* `kept` receives the row's results, or is NULL. */
static void add_row(struct run *r, int32_t token, enum row_role role, struct outcome_row *kept, bool with_hidden)
{
    if (kept)
        r->step.outputs[r->step.output_count++] = (struct step_output){
            .row = r->step.row_count,
            .logits = room(&kept->logits, r->model->vocabulary),
            .hidden = with_hidden ? room(&kept->hidden, r->model->hidden) : NULL,
        };
    r->step.rows[r->step.row_count++] = (struct step_row){token, role, .checkpoint = NO_STATE};
}

static struct outcome_row *scored_row(const struct run *r, const struct sequence *s, int position)
{
    return position % r->workload->score_every ? NULL : &s->scored[position / r->workload->score_every];
}

static struct step_span *add_span(struct run *r, const struct sequence *s, int rows, int state_out)
{
    struct step_span *span = &r->step.spans[r->step.span_count++];
    *span = (struct step_span){.row_count = rows,
                               .position = s->position,
                               .pages = s->pages,
                               .state_in = s->state,
                               .state_out = state_out,
                               .replay = s->replay,
                               .replay_count = s->replay_count};
    return span;
}

/* In every 48 positions, the last 16 are an image of 4 by 4, which counts as 4 positions for RoPE. */
static void add_images(struct run *r)
{
    int row = 0, hidden = r->model->hidden;
    for (struct step_span *span = r->step.spans; span < r->step.spans + r->step.span_count; span++) {
        span->rope_positions = r->rope_positions + row * ROPE_STREAMS;
        for (int position = span->position; position < span->position + span->row_count; position++, row++) {
            int patch = position % 48 - 32, time = position / 48 * 36 + MIN(position % 48, 32);
            int32_t *rope = r->rope_positions + row * ROPE_STREAMS;
            rope[0] = time, rope[1] = time + MAX(patch, 0) / 4, rope[2] = time + MAX(patch, 0) % 4;
            float *embedding = r->embeddings + row * hidden;
            for (int i = 0; i < hidden; i++)
                embedding[i] = sample_uniform((uint64_t)r->step.rows[row].token, position, i) - 0.5f;
            r->step.rows[row].embedding = patch < 0 ? NULL : embedding;
        }
    }
}

/* Every output samples greedily, so its token shows whether it was sampled from its own logits. */
static void finish_step(struct run *r, bool drafting)
{
    int scored = drafting ? r->model->draft_vocabulary : r->model->vocabulary;
    for (struct step_output *output = r->step.outputs; output < r->step.outputs + r->step.output_count; output++) {
        int best = 0;
        for (int token = 1; token < scored; token++)
            best = output->logits[token] > output->logits[best] ? token : best;
        assert(isnan(output->logits[0]) || output->result.chosen.token == best);
        memset(output->logits + scored, 0, (size_t)(r->model->vocabulary - scored) * sizeof(float));
    }
    r->step.row_count = r->step.span_count = r->step.output_count = r->step.leaf_count = 0;
}

static void run_step(struct run *r, bool drafting)
{
    struct error err;
    if (r->model->images)
        add_images(r);
    if (r->step.span_count)
        require(r->model->run(r->model, &r->step, drafting, &err), &err);
    for (int i = 0; i < r->step.leaf_count; i++)
        if (r->leaves[i].kept)
            r->model->backend->ops->keep_leaf(r->model->backend, &r->step, first_leaf(&r->step) + i);
    finish_step(r, drafting);
}

/* The rows after the first have wrong tokens, as a real drafter's may, and later steps must replace their keys. */
static void add_drafting_span(struct run *r, const struct sequence *s, int depth)
{
    int block = r->model->block_rows;
    struct outcome_row *kept = s->drafted + s->stops_done * drafting_rows(r->model) + depth;
    struct step_span *span = add_span(r, s, MAX(block, 1), NO_STATE);
    span->position += depth;
    span->hidden = depth ? kept[-1].hidden : NULL;
    if (block) {
        span->state_in = NO_STATE;
        span->replay_count = 0;
    }
    for (int i = 0; i < span->row_count; i++)
        add_row(r, token_at(r, s, span->position + i, depth + i > 0), ROW_DECODE, kept + i, true);
}

static void add_drafting_spans(struct run *r, int depth)
{
    for (struct sequence *s = r->sequences; s < r->sequences + r->sequence_count; s++)
        if (must_draft(r, s))
            add_drafting_span(r, s, depth);
}

/* Runs the first drafting step again, queued, and then the second. The address that links them holds logits on the
 * host, so the second is right only if it takes its hidden rows from the device. */
static void run_linked_drafts(struct run *r)
{
    struct backend *backend = r->model->backend;
    struct step_output outputs[MAX_SEQUENCES];
    struct step queued = r->step;
    struct error err;
    run_step(r, true);
    for (int i = 0; i < queued.output_count; i++)
        outputs[i] = (struct step_output){.row = i, .hidden = queued.outputs[i].logits};
    struct step_output *ran = xmemdup(queued.outputs, (size_t)queued.output_count, sizeof *ran);
    queued.outputs = outputs, queued.queued = true;
    backend->ops->encode(backend, &queued, PROGRAM_DRAFT);
    require(backend->ops->submit(backend, &err), &err);

    add_drafting_spans(r, 1);
    for (int i = 0; i < queued.output_count; i++)
        r->step.spans[i].hidden = outputs[i].hidden;
    r->step.samples_late = true;
    backend->ops->encode(backend, &r->step, PROGRAM_DRAFT);
    require(backend->ops->submit(backend, &err), &err);
    for (int i = 0; i < MTP_DEPTH; i++)
        require(backend->ops->await(backend, &err), &err);
    for (int i = 0; i < queued.output_count; i++)
        assert(outputs[i].result.chosen.token == ran[i].result.chosen.token);
    r->step.samples_late = false;
    finish_step(r, true);
    free(ran);
}

/* For all the sequences that wait at a stop. */
static void run_drafter(struct run *r, bool linked)
{
    add_drafting_spans(r, 0);
    if (linked && r->step.span_count && !r->model->block_rows) {
        run_linked_drafts(r);
    } else {
        run_step(r, true);
        if (!r->model->block_rows)
            add_drafting_spans(r, 1);
        run_step(r, true);
    }
    for (struct sequence *s = r->sequences; s < r->sequences + r->sequence_count; s++)
        s->stops_done += must_draft(r, s);
}

struct outcome *run_in_cuts(struct test_model *model, const struct workload *workload, const int *cuts)
{
    struct run r = {.model = model, .workload = workload};
    start(&r);
    const int *cut = cuts;
    for (struct sequence *s = r.sequences; s < r.sequences + r.sequence_count; s++) {
        while (s->position < s->length) {
            int rows = MIN(MIN(cut ? *cut : s->length, workload->max_rows), next_stop(&r, s) - s->position);
            add_span(&r, s, rows, s->index);
            for (int end = s->position + rows; s->position < end; s->position++)
                add_row(&r, token_at(&r, s, s->position, false), ROW_PROMPT, scored_row(&r, s, s->position), true);
            s->state = s->index;
            run_step(&r, false);
            run_drafter(&r, false);
            cut = cut && cut[1] ? cut + 1 : cuts;
        }
    }
    return finish(&r);
}

/* One of the sequence's state slots. */
static int state_slot(const struct sequence *s, int turn)
{
    return s->index * SEQUENCE_STATES + turn % SEQUENCE_STATES;
}

/* Gives the step's last span some wrong leaves, and perhaps a right one for its first wrong draft. Returns whether that
 * is kept, as it is if `may_keep`. */
static bool choose_leaves(struct run *r, struct sequence *s, int drafts, int right, bool may_keep)
{
    const struct step_span *trunk = &r->step.spans[r->step.span_count - 1];
    int room = MIN(r->plan.leaves - r->leaf_count, MAX_TREE_ROWS - trunk->replay_count - trunk->row_count);
    int count = room > 0 && below(r, 4) ? 1 + below(r, MIN(room, 4)) : 0;
    int right_one = count && right < drafts ? below(r, count) : -1;
    for (int i = 0; i < count; i++)
        r->leaves[r->leaf_count++] =
            (struct leaf){s, r->step.span_count - 1, s->position + (i == right_one ? right : below(r, drafts)),
                          i != right_one, i == right_one && may_keep};
    return right_one >= 0 && may_keep;
}

/* Their pages start as NaN too. */
static void add_leaves(struct run *r)
{
    struct backend *backend = r->model->backend;
    memset(r->slot, 0xff, backend->slot_bytes[SLOT_PAGE]);
    for (const struct leaf *leaf = r->leaves; leaf < r->leaves + r->leaf_count; leaf++) {
        backend->ops->write_slot(backend, SLOT_PAGE, r->plan.pages - ++r->step.leaf_count, r->slot);
        r->step.spans[r->step.span_count++] = (struct step_span){1, leaf->position, .trunk = leaf->trunk};
        add_row(r, token_at(r, leaf->sequence, leaf->position, leaf->wrong), ROW_DRAFT,
                leaf->wrong ? NULL : scored_row(r, leaf->sequence, leaf->position), true);
    }
    r->leaf_count = 0;
}

/* Records the span's drafts, and accepts some of the right ones. The next span replays those. */
static void accept_drafts(struct run *r, struct sequence *s, struct step_span *span, int drafts, int right)
{
    const struct backend *backend = r->model->backend;
    if (backend->slot_bytes[SLOT_STATE] && !backend->log_row_bytes)
        return;
    /* Replaying needs a row to follow. */
    int room = MIN(next_stop(r, s), s->length - 1) - s->position, most = MIN(right, room);
    int accepted = most <= 0 ? 0 : below(r, 2) ? most : below(r, most + 1);
    accepted += choose_leaves(r, s, drafts, right, accepted == right && right < room);
    s->position += accepted;
    if (!backend->log_row_bytes)
        return;
    int first = s->index * 2 * MAX_DRAFTS;
    span->record = s->replay = s->replay == first ? first + MAX_DRAFTS : first;
    span->record_count = drafts;
    s->replay_count = accepted;
}

static void add_random_span(struct run *r, struct sequence *s)
{
    int first_row = r->step.row_count, start = s->position, stop = next_stop(r, s);
    int room = MIN(r->workload->max_rows - first_row, s->length);
    int rows = 1 + below(r, below(r, 3) ? 3 : 1 + below(r, room));
    int drafts = below(r, 3) ? 1 + below(r, below(r, 4) ? 4 : MAX_DRAFTS) : 0;
    rows = MIN(MIN(rows, room), stop - start);
    drafts = MIN(drafts, MIN(room, s->length - start) - rows);
    int right = below(r, 2) ? drafts : below(r, drafts + 1), turn = below(r, SEQUENCE_STATES);

    struct step_span *span = add_span(r, s, rows + drafts, state_slot(s, turn));
    for (int i = 0; i < rows + drafts; i++) {
        bool wrong = i >= rows + right, scored = !wrong && below(r, 4), with_hidden = below(r, 2);
        enum row_role role = i >= rows ? ROW_DRAFT : rows == 1 && start ? ROW_DECODE : ROW_PROMPT;
        add_row(r, token_at(r, s, start + i, wrong), role, scored ? scored_row(r, s, start + i) : NULL, with_hidden);
    }
    s->position += rows;
    s->state = span->state_out;
    s->replay_count = 0;

    int checkpoint_row = below(r, 3) ? below(r, MIN(rows + right, stop - start)) : rows - 1;
    bool has_checkpoint = below(r, 2);
    if (has_checkpoint)
        r->step.rows[first_row + checkpoint_row].checkpoint = state_slot(s, turn + 1);
    if (has_checkpoint && below(r, 2)) {
        s->position = start + checkpoint_row + 1;
        s->state = state_slot(s, turn + 1);
    } else if (drafts) {
        accept_drafts(r, s, span, drafts, right);
    }
}

static void move_slot(struct run *r, enum slot_kind kind, int to, int from)
{
    struct backend *backend = r->model->backend;
    if (below(r, 2)) {
        backend->ops->copy_slot(backend, kind, to, from);
        return;
    }
    backend->ops->read_slot(backend, kind, from, r->slot);
    backend->ops->write_slot(backend, kind, to, r->slot);
}

static void move_slots(struct run *r, struct sequence *s)
{
    int32_t *page = &s->pages[below(r, page_count(s))], old_page = *page;
    move_slot(r, SLOT_PAGE, *page = r->spare_page, old_page);
    r->spare_page = old_page;
    if (s->state == NO_STATE)
        return;
    int old_state = s->state;
    move_slot(r, SLOT_STATE, s->state = state_slot(s, old_state + 1), old_state);
}

struct outcome *run_randomly(struct test_model *model, const struct workload *workload, uint64_t seed)
{
    struct run r = {.model = model, .workload = workload, .random = sample_mix(seed + 1)};
    start(&r);
    for (bool more = true; more;) {
        more = false;
        for (int i = 0, first = below(&r, r.sequence_count); i < r.sequence_count; i++) {
            struct sequence *s = &r.sequences[(first + i) % r.sequence_count];
            more |= s->position < s->length;
            if (!below(&r, 8))
                move_slots(&r, s);
            if (s->position < next_stop(&r, s) && r.step.row_count < workload->max_rows && below(&r, 6))
                add_random_span(&r, s);
        }
        add_leaves(&r);
        run_step(&r, false);
        if (!below(&r, 3)) /* seldom, so that sequences meet at their stops */
            run_drafter(&r, model->backend->can.overlaps && !model->images);
    }
    return finish(&r);
}

static bool differ(const float *got, const float *want, int count)
{
    return got && memcmp((const void *)got, (const void *)want, (size_t)count * sizeof *got) != 0;
}

bool outcome_has_same_bits(const struct outcome *got, const struct outcome *want, const char *label)
{
    for (int i = 0; i < want->row_count; i++) {
        const struct outcome_row *row = &got->rows[i];
        bool other_logits = differ(row->logits, want->rows[i].logits, want->vocabulary);
        if (other_logits || differ(row->hidden, want->rows[i].hidden, want->hidden)) {
            printf("%s: sequence %d has other bits in the %s%s at position %d\n", label, row->sequence,
                   row->drafted ? "drafter's " : "", other_logits ? "logits" : "hidden row", row->position);
            return false;
        }
    }
    if (got->pages == want->pages && got->states == want->states)
        return true;
    printf("%s: the %s end with other bits\n", label, got->pages != want->pages ? "KV pages" : "states");
    return false;
}

bool outcome_is_finite(const struct outcome *outcome)
{
    for (const struct outcome_row *row = outcome->rows; row < outcome->rows + outcome->row_count; row++)
        for (int token = 0; row->logits && token < outcome->vocabulary; token++)
            if (!isfinite(row->logits[token]))
                return false;
    return true;
}

uint64_t outcome_digest(const struct outcome *outcome, bool drafted)
{
    uint64_t hash = 0;
    for (const struct outcome_row *row = outcome->rows; row < outcome->rows + outcome->row_count; row++) {
        if (row->drafted != drafted)
            continue;
        hash = digest(hash, row->logits, (size_t)outcome->vocabulary * sizeof(float));
        hash = digest(hash, row->hidden, (size_t)outcome->hidden * sizeof(float));
    }
    return hash;
}

void outcome_free(struct outcome *outcome)
{
    for (int i = 0; i < outcome->row_count; i++) {
        free(outcome->rows[i].logits);
        free(outcome->rows[i].hidden);
    }
    free(outcome->rows);
    free(outcome);
}

bool outcome_differs(struct outcome *got, const struct outcome *want, const char *format, ...)
{
    char label[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(label, sizeof label, format, arguments);
    va_end(arguments);
    bool same = outcome_has_same_bits(got, want, label);
    outcome_free(got);
    return !same;
}

double relative_error(const float *got, const float *want, int count)
{
    double error = 0, size = 0;
    for (int i = 0; i < count; i++) {
        error += ((double)got[i] - want[i]) * ((double)got[i] - want[i]);
        size += (double)want[i] * want[i];
    }
    return isfinite(error / size) ? sqrt(error / size) : INFINITY;
}
