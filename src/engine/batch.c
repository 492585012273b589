#include "engine/batch.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/turns.h"
#include "engine/speculation.h"
#include "engine/token_budget.h"
#include "engine/verify.h"

#define SHORTEST_STEP 1e-9
#define DRAFT_COST_WITH_PREFILL 0.5 /* the most that drafts may add to a step with prefill, in plain decode steps */

enum { TILED_ROWS = 128 }; /* from here on, a step's rows are rounded to fill the kernels' tiles */

struct scheduled {
    struct sequence *sequence;
    int rows;                       /* without leaves */
    struct sampled_outputs sampled; /* for its next token and its drafts; NULL if it wants none */
    int first_leaf;                 /* among the step's spans */
};

struct batch {
    struct model *model;
    struct scheduler *scheduler;
    struct token_budget budget;
    struct speculation *speculation;
    double last_step_end;
    struct scheduled *items; /* the decodes, then the prefills, each in order of arrival */
    struct sequence **decodes;
    int item_count, decode_count, rows, draft_rows;
    double draft_seconds;     /* what the draft rows are expected to add to the step */
    struct logit_edit *edits; /* of draft rows */
    size_t edit_capacity;
    struct logit_edit *score_edits; /* by output */
    struct budgeted_step budgeted;
    struct step step;
    bool device_lost;
    struct error fatal_error;
};

struct batch *batch_new(struct model *model, struct scheduler *scheduler)
{
    const struct memory_plan *plan = &scheduler->plan->memory;
    struct batch *batch = xcalloc(1, sizeof *batch);
    *batch = (struct batch){
        .model = model,
        .scheduler = scheduler,
        .budget = token_budget_for(model),
        .speculation = speculation_new(model, scheduler),
        .decodes = xcalloc(plan->max_spans, sizeof(struct sequence *)),
        .items = xcalloc(plan->max_spans, sizeof(struct scheduled)),
        .score_edits = xcalloc(plan->max_outputs, sizeof(struct logit_edit)),
        .step.rows = xcalloc(plan->max_rows, sizeof(struct step_row)),
        .step.spans = xcalloc(plan->max_spans, sizeof(struct step_span)),
        .step.outputs = xcalloc(plan->max_outputs, sizeof(struct step_output)),
    };
    return batch;
}

void batch_free(struct batch *batch)
{
    speculation_free(batch->speculation);
    free(batch->items);
    free(batch->decodes);
    free(batch->edits);
    free(batch->score_edits);
    free(batch->step.rows);
    free(batch->step.spans);
    free(batch->step.outputs);
    free(batch);
}

static void gather(struct batch *batch, bool decodes)
{
    struct sequence *sequence;
    TAILQ_FOREACH (sequence, &batch->scheduler->sequences, link)
        if (sequence->phase == SEQUENCE_RUNNING && !sequence->held && sequence_is_decoding(sequence) == decodes &&
            sequence_rows_ready(sequence))
            batch->items[batch->item_count++] = (struct scheduled){sequence, .rows = decodes};
}

static int rows_unplanned(const struct scheduled *item)
{
    return sequence_rows_ready(item->sequence) - item->rows;
}

static double row_work(const struct batch *batch, const struct scheduled *item)
{
    return token_budget_row_work(&batch->budget, sequence_position(item->sequence));
}

static void add_rows(struct batch *batch, struct scheduled *item, int rows)
{
    item->rows += rows;
    batch->rows += rows;
    batch->budgeted.work += rows * row_work(batch, item);
}

/* The rows until the prompt first writes to a state slot: its own as it starts, then one at each checkpoint. */
static int rows_to_new_state(const struct sequence *sequence)
{
    const struct checkpoint_plan *checkpoints = &sequence->checkpoints;
    int position = sequence_position(sequence);
    size_t next = checkpoint_plan_find(checkpoints, position + 1);
    if (next == checkpoints->count)
        return INT_MAX;
    return position == sequence->report.cached_tokens ? 0 : checkpoints->items[next].position - position;
}

static int scored_rows(struct scheduled item)
{
    return scores_in_rows(&item.sequence->scores, sequence_position(item.sequence), item.rows);
}

/* The further rows that a prompt may have before the step runs out of outputs for its scores. */
static int rows_within_outputs(const struct batch *batch, const struct scheduled *item)
{
    const struct sequence *sequence = item->sequence;
    if (!scores_are_pending(&sequence->scores))
        return INT_MAX;
    int outputs = batch->scheduler->plan->memory.max_outputs - batch->item_count - batch->draft_rows;
    for (int i = batch->decode_count; i < batch->item_count; i++)
        outputs -= scored_rows(batch->items[i]);
    return MAX(sequence_reusable(sequence) - sequence_position(sequence) - item->rows, 0) + outputs;
}

/* Rows that would end in an image which is read whole stop short of it. If it comes first, they take all of it, over
 * the budget, or wait for a step that has room. */
static int around_images(const struct batch *batch, const struct scheduled *item, int rows)
{
    int start = sequence_position(item->sequence), next = start + item->rows;
    const struct placed_image *image = images_uncut(&item->sequence->images, next + rows);
    if (!image)
        return rows;
    if (image->first > start)
        return image->first - next;
    return batch->rows + image->end - next <= batch->scheduler->plan->memory.max_rows ? image->end - next : 0;
}

/* Gives a prompt as many rows as keep the step within `work`, but enough for `min_rows` of prefill in the step, and no
 * more than `max_rows` of any kind. */
static void give_rows(struct batch *batch, struct scheduled *item, double work, int max_rows, int min_rows)
{
    struct budgeted_prompt prompt = {
        .position = sequence_position(item->sequence),
        .rows_left = rows_unplanned(item),
        .rows_to_new_state = rows_to_new_state(item->sequence) - item->rows,
        .least_rows = min_rows - (batch->rows - batch->decode_count - batch->draft_rows),
        .most_rows = MIN(max_rows - batch->rows, rows_within_outputs(batch, item)),
    };
    int rows = token_budget_prompt_rows(&batch->budget, batch->budgeted.kind, work - batch->budgeted.work, prompt);
    add_rows(batch, item, around_images(batch, item, rows));
}

static struct scheduled *shortest_prompt(struct batch *batch)
{
    struct scheduled *shortest = NULL;
    for (struct scheduled *item = batch->items + batch->decode_count; item < batch->items + batch->item_count; item++)
        if (rows_unplanned(item) && (!shortest || rows_unplanned(item) < rows_unplanned(shortest)))
            shortest = item;
    return shortest;
}

static void round_to_tiles(struct batch *batch, struct scheduled *last)
{
    int tile = TILED_ROWS / 4;
    while (tile * 8 <= batch->rows)
        tile *= 2;
    int kept = last->rows - batch->rows % tile;
    if (batch->rows >= TILED_ROWS && kept > 0 &&
        !images_uncut(&last->sequence->images, sequence_position(last->sequence) + kept))
        add_rows(batch, last, kept - last->rows);
}

/* Chunked prefill. The oldest prompt gets a quarter of the step, so that short prompts cannot starve it. The rest goes
 * to the shortest first, so that they do not wait for a long one. */
static void schedule_prefills(struct batch *batch, double work)
{
    int max_rows = batch->scheduler->plan->memory.max_rows, min_rows = token_budget_min_rows(batch->budgeted.kind);
    give_rows(batch, &batch->items[batch->decode_count], work / 4, batch->rows + max_rows / 4, min_rows / 4);
    for (struct scheduled *item; !batch->budgeted.full && (item = shortest_prompt(batch));) {
        give_rows(batch, item, work, max_rows, min_rows);
        batch->budgeted.full = rows_unplanned(item) > 0;
        if (batch->budgeted.full)
            round_to_tiles(batch, item);
    }
}

static void add_drafts(struct batch *batch, double max_cost)
{
    batch->draft_seconds = speculation_plan(batch->speculation, batch->decodes, batch->decode_count,
                                            batch->budget.decode_seconds, max_cost);
    batch->draft_rows = 0;
    for (int i = 0; i < batch->decode_count; i++) {
        batch->items[i].rows += batch->decodes[i]->draft.count;
        batch->draft_rows += draft_row_count(&batch->decodes[i]->draft);
    }
    batch->rows += batch->draft_rows;
    batch->budgeted.drafts = batch->draft_rows > 0;
}

static void choose_rows(struct batch *batch, bool with_drafts)
{
    batch->item_count = 0;
    gather(batch, true);
    batch->decode_count = batch->rows = batch->item_count;
    gather(batch, false);
    batch->budgeted = (struct budgeted_step){.kind = BUDGET_DECODE};
    for (int i = 0; i < batch->decode_count; i++) {
        batch->decodes[i] = batch->items[i].sequence;
        batch->budgeted.load += row_work(batch, &batch->items[i]);
    }
    bool prompts = batch->item_count > batch->decode_count;
    bool probe = batch->decode_count && token_budget_wants_probe(&batch->budget, batch->budgeted.load);
    add_drafts(batch, probe || !with_drafts ? 0 : prompts ? DRAFT_COST_WITH_PREFILL : INFINITY);
    if (!prompts || probe)
        return;
    if (!batch->decode_count)
        batch->budgeted.kind = sequence_is_idle(batch->items[0].sequence) ? BUDGET_IDLE : BUDGET_PREFILL;
    double spent = clock_seconds() - batch->last_step_end + batch->draft_seconds;
    schedule_prefills(batch, token_budget_allowance(&batch->budget, batch->budgeted.kind, spent));
}

static bool reserve_pages(struct batch *batch)
{
    for (struct scheduled *item = batch->items; item < batch->items + batch->item_count; item++)
        if (!page_table_reserve(item->sequence->page_table, sequence_position(item->sequence) +
                                                                MAX(item->rows, sequence_block_rows(item->sequence))))
            return false;
    return true;
}

/* Sets the `checkpoint` of the item's rows. It takes rows away if a checkpoint has to wait for the next step. */
static void reserve_checkpoints(struct batch *batch, struct scheduled *item, struct step_row *rows)
{
    struct sequence *sequence = item->sequence;
    const struct checkpoint_plan *plan = &sequence->checkpoints;
    int start = sequence_position(sequence), end = start + item->rows - sequence->draft.count;
    for (int i = 0; i < item->rows; i++)
        rows[i].checkpoint = NO_STATE;
    for (size_t i = checkpoint_plan_find(plan, start + 1); i < plan->count && plan->items[i].position <= end; i++) {
        struct planned_checkpoint planned = plan->items[i];
        int row = planned.position - start - 1;
        int slot = page_table_reserve_checkpoint(sequence->page_table, planned.position, planned.flags);
        if (slot == CHECKPOINT_NEXT_STEP && images_uncut(&sequence->images, start + row))
            continue;
        if (slot == CHECKPOINT_NEXT_STEP) {
            add_rows(batch, item, row - item->rows);
            return;
        }
        rows[row].checkpoint = slot;
    }
}

static bool wants_token(struct scheduled item)
{
    return item.sequence->length < item.sequence->max_length && item.rows >= sequence_rows_left(item.sequence);
}

/* Returns the outputs of its next token and its drafts, or NULL. */
static struct step_output *add_span(struct batch *batch, struct scheduled item)
{
    struct step *step = &batch->step;
    struct sequence *sequence = item.sequence;
    const struct draft *draft = &sequence->draft;
    enum row_role role = sequence_is_decoding(sequence) ? ROW_DECODE : ROW_PROMPT;
    struct step_row *rows = step->rows + step->row_count;
    int known = item.rows - draft->count;
    for (int i = 0; i < item.rows; i++) {
        rows[i].token = i < known ? sequence->tokens[sequence_position(sequence) + i] : draft->tokens[i - known];
        rows[i].role = i < known ? role : ROW_DRAFT;
        rows[i].guess = i < known ? NULL : draft->guesses[i - known];
        rows[i].guess_rank = 0;
    }
    images_embed(&sequence->images, sequence_position(sequence), rows, item.rows);

    struct step_span *span = &step->spans[step->span_count++];
    *span = sequence_span(sequence, item.rows);
    span->record = draft->record;
    span->record_count = span->state_out == NO_STATE ? 0 : draft->count;
    int scored = scored_rows(item);
    scores_prepare(&sequence->scores, scored, step->row_count, span->position, step->outputs + step->output_count,
                   batch->score_edits + step->output_count);
    step->output_count += scored;
    struct step_output *sampled = wants_token(item) ? step->outputs + step->output_count : NULL;
    for (int row = known - 1; sampled && row < item.rows; row++)
        step->outputs[step->output_count++] = (struct step_output){.row = step->row_count + row};
    step->row_count += item.rows;
    return sampled;
}

static void add_leaves(struct step *step, struct scheduled *item, int trunk)
{
    const struct draft *draft = &item->sequence->draft;
    item->sampled.leaves = step->outputs + step->output_count;
    item->first_leaf = step->span_count;
    for (int i = 0; i < draft->leaf_count; i++, step->leaf_count++) {
        struct draft_leaf leaf = draft->leaves[i];
        int position = item->sequence->length + leaf.depth;
        step->spans[step->span_count++] = (struct step_span){
            1, position, .rope_positions = sequence_rope_positions(item->sequence, position), .trunk = trunk};
        step->outputs[step->output_count++] = (struct step_output){.row = step->row_count};
        step->rows[step->row_count++] =
            (struct step_row){draft_leaf_token(draft, i), ROW_DRAFT, NO_STATE, .guess = draft->guesses[leaf.depth],
                              .guess_rank = 1 + leaf.rank};
    }
}

/* A mask can take as long as a small model's step, and the penalties after a queued draft are not known yet. */
static bool samples_late(const struct sequence *sequence)
{
    return sequence->callbacks->allowed || (sequence->draft.guesses[0] && edits_follow_reply(&sequence->edits));
}

static void build_step(struct batch *batch)
{
    struct step *step = &batch->step;
    *step = (struct step){.rows = step->rows, .spans = step->spans, .outputs = step->outputs};
    for (struct scheduled *item = batch->items; item < batch->items + batch->item_count; item++) {
        item->sampled.trunk = add_span(batch, *item);
        step->samples_late |=
            batch->model->backend->can.overlaps && item->sampled.trunk && samples_late(item->sequence);
    }
    for (int i = 0; i < batch->item_count; i++)
        add_leaves(step, &batch->items[i], i);
}

static void prepare_sampling(struct batch *batch)
{
    size_t edit_count = 0;
    for (int i = 0; i < batch->decode_count; i++)
        edit_count += verify_edit_room(batch->decodes[i]);
    struct logit_edit *edit_room = batch->edits =
        xgrow(batch->edits, &batch->edit_capacity, edit_count, sizeof *edit_room);
    for (int i = 0; i < batch->item_count; i++) {
        if (batch->items[i].sampled.trunk)
            verify_prepare(batch->items[i].sequence, batch->items[i].sampled, edit_room);
        edit_room += verify_edit_room(batch->items[i].sequence);
    }
}

static void drop_empty_items(struct batch *batch)
{
    int kept = 0;
    for (int i = 0; i < batch->item_count; i++)
        if (batch->items[i].rows)
            batch->items[kept++] = batch->items[i];
    batch->item_count = kept;
}

/* Returns whether the sequence goes on. */
static bool finish_span(struct batch *batch, struct scheduled item, const struct step_output **outputs)
{
    struct sequence *sequence = item.sequence;
    struct scheduler *scheduler = batch->scheduler;
    struct engine_stats *stats = &scheduler->stats;
    int drafts = sequence->draft.count;
    if (!sequence_is_decoding(sequence)) {
        *(sequence_is_idle(sequence) ? &stats->idle_tokens : &stats->computed_tokens) += (uint64_t)item.rows;
        scheduler->admission_due = true; /* others may be waiting for this prefix */
    }
    int scored = scored_rows(item);
    scores_accept(&sequence->scores, scored, *outputs);
    *outputs += scored;
    struct verdict verdict = {.leaf = NO_LEAF, .goes_on = item.rows < sequence_rows_left(sequence)};
    sequence->report.end = GENERATION_LENGTH; /* should it end here with no token */
    if (wants_token(item)) {
        verdict = verify_accept(sequence, item.sampled);
        *outputs += 1 + drafts;
        stats->generated_tokens += 1 + (uint64_t)verdict.kept;
        stats->drafted_tokens += (uint64_t)draft_row_count(&sequence->draft);
        stats->accepted_tokens += (uint64_t)verdict.kept;
    }
    if (verdict.leaf != NO_LEAF)
        batch->model->backend->ops->keep_leaf(batch->model->backend, &batch->step, item.first_leaf + verdict.leaf);
    sequence->replay = sequence->draft.record;
    sequence->replay_count = sequence->view->state_out == NO_STATE ? 0 : verdict.kept;
    page_table_commit(sequence->page_table, sequence->keys + sequence_position(sequence),
                      item.rows - drafts + verdict.kept, sequence->replay_count);
    return verdict.goes_on;
}

/* Ending a sequence copies its state, which is slow, so all sequences get their tokens first. */
static void finish_step(struct batch *batch)
{
    const struct step_output *outputs = batch->step.outputs;
    int ended = 0;
    for (int i = 0; i < batch->item_count; i++)
        if (!finish_span(batch, batch->items[i], &outputs))
            batch->items[ended++] = batch->items[i];
    for (int i = 0; i < ended; i++)
        scheduler_end(batch->scheduler, batch->items[i].sequence, batch->items[i].sequence->report.end);
}

/* Runs one token of a new sequence. The sequences that just failed have freed a page and a state for it. */
static bool device_still_works(struct batch *batch)
{
    struct page_table *table = page_table_new(batch->scheduler->cache, (int32_t[]){0}, 0, 1);
    bool works = true;
    if (page_table_load(table, INFINITY) == LOAD_DONE && page_table_reserve(table, 1)) {
        const struct page_table_view *view = page_table_view(table);
        struct step_row row = {0, ROW_PROMPT, .checkpoint = NO_STATE};
        struct step_span span = {
            .row_count = 1, .pages = view->pages, .state_in = NO_STATE, .state_out = view->state_out};
        struct step_output output = {.sample.sampling.top_p = 1};
        struct step trial = {
            .rows = &row, .spans = &span, .outputs = &output, .row_count = 1, .span_count = 1, .output_count = 1};
        works = model_run(batch->model, &trial, &(struct error){0});
    }
    page_table_free(table);
    return works;
}

static void fail_step(struct batch *batch, const struct error *err)
{
    log_error("a step failed: %s", err->message);
    cache_stop_writing(batch->scheduler->cache);
    for (int i = 0; i < batch->item_count; i++) {
        batch->items[i].sequence->report.error = *err;
        scheduler_end(batch->scheduler, batch->items[i].sequence, GENERATION_FAILED);
    }
    batch->device_lost = !device_still_works(batch);
    batch->fatal_error = *err;
}

const struct error *batch_fatal_error(const struct batch *batch)
{
    return batch->device_lost ? &batch->fatal_error : NULL;
}

/* When pages run out, drafts are dropped before any sequence is preempted. */
static void plan_step(struct batch *batch)
{
    for (choose_rows(batch, true); !reserve_pages(batch); choose_rows(batch, false))
        if (!batch->draft_rows)
            scheduler_preempt_one(batch->scheduler);
    for (int i = 0, row = 0; i < batch->item_count; row += batch->items[i++].rows)
        reserve_checkpoints(batch, &batch->items[i], batch->step.rows + row);
    drop_empty_items(batch);
}

/* Adds up the time of the drafting steps that were queued before it. */
static bool run_model(struct batch *batch, double *queued_seconds, struct error *err)
{
    if (!batch->step.samples_late)
        prepare_sampling(batch);
    if (!batch->model->backend->can.overlaps)
        return model_run(batch->model, &batch->step, err);
    model_encode(batch->model, &batch->step);
    if (!model_submit(batch->model, err) || !speculation_collect(batch->speculation, queued_seconds, err))
        return false;
    if (batch->step.samples_late)
        prepare_sampling(batch);
    return model_await(batch->model, err);
}

static bool run_step(struct batch *batch, struct error *err)
{
    const struct tenant *tenant = batch->model->backend->tenant;
    double before_drafts = tenant_clock(tenant), queued_seconds = 0;
    if (!speculation_draft(batch->speculation, batch->decodes, batch->decode_count, err))
        return false;
    double start = tenant_clock(tenant);
    build_step(batch);
    if (!run_model(batch, &queued_seconds, err))
        return false;
    start = MAX(start, before_drafts + queued_seconds);
    double seconds = MAX(tenant_clock(tenant) - start, SHORTEST_STEP);
    if (!batch->budgeted.work && !batch->step.cold)
        seconds /= 1 + speculation_learn(batch->speculation, batch->decodes, batch->decode_count,
                                         seconds / batch->budget.decode_seconds);
    token_budget_learn(&batch->budget, batch->budgeted, MAX(seconds - batch->draft_seconds, seconds / 2));
    return true;
}

double batch_step(struct batch *batch)
{
    const struct backend *backend = batch->model->backend;
    batch->budget.blocks_others = !backend->can.host_memory && tenant_has_company(backend->tenant);
    plan_step(batch);
    if (!batch->rows)
        return 0;
    struct error err;
    double start = tenant_clock(backend->tenant);
    bool ran = run_step(batch, &err);
    batch->last_step_end = clock_seconds();
    double seconds = MAX(tenant_clock(backend->tenant) - start, SHORTEST_STEP);
    batch->scheduler->stats.steps++;
    batch->scheduler->stats.busy_seconds += seconds;
    if (ran)
        finish_step(batch);
    else
        fail_step(batch, &err);
    return seconds;
}
