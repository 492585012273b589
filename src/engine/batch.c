#include "engine/batch.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/log.h"
#include "engine/pacer.h"

enum { TILED_ROWS = 128 }; /* from here on, a step's rows are rounded to fill the kernels' tiles */

struct share {
    struct sequence *sequence;
    int rows;
};

struct batch {
    struct model *model;
    struct scheduler *scheduler;
    struct pacer pacer;
    double last_step_end;
    struct share *shares; /* the streams, then the prompts, each in order of arrival */
    int share_count, rows;
    struct paced_step paced;
    struct step step;
};

struct batch *batch_new(struct model *model, struct scheduler *scheduler)
{
    const struct memory_plan *plan = &scheduler->plan->memory;
    struct batch *batch = xcalloc(1, sizeof *batch);
    *batch = (struct batch){
        .model = model,
        .scheduler = scheduler,
        .pacer = pacer_for(model),
        .shares = xcalloc(plan->max_spans, sizeof(struct share)),
        .step.rows = xcalloc(plan->max_rows, sizeof(struct step_row)),
        .step.spans = xcalloc(plan->max_spans, sizeof(struct step_span)),
        .step.outputs = xcalloc(plan->max_outputs, sizeof(struct step_output)),
    };
    return batch;
}

void batch_free(struct batch *batch)
{
    free(batch->shares);
    free(batch->step.rows);
    free(batch->step.spans);
    free(batch->step.outputs);
    free(batch);
}

static void gather(struct batch *batch, bool streams)
{
    struct sequence *sequence;
    TAILQ_FOREACH (sequence, &batch->scheduler->sequences, link)
        if (sequence->phase == SEQUENCE_RUNNING && !sequence->held && sequence_is_streaming(sequence) == streams)
            batch->shares[batch->share_count++] = (struct share){sequence, streams};
}

static int rows_unplanned(const struct share *share)
{
    return sequence_rows_left(share->sequence) - share->rows;
}

static double row_work(const struct batch *batch, const struct share *share)
{
    return pacer_row_work(&batch->pacer, sequence_position(share->sequence));
}

static void add_rows(struct batch *batch, struct share *share, int rows)
{
    share->rows += rows;
    batch->rows += rows;
    batch->paced.work += rows * row_work(batch, share);
}

/* Gives a prompt the rows that keep the step within `work` and `max_rows`, or that it needs to be worth running. */
static void give_rows(struct batch *batch, struct share *share, double work, int max_rows, int min_rows)
{
    double affordable = (work - batch->paced.work) / row_work(batch, share);
    double wanted = MAX(affordable, min_rows - (batch->rows - batch->paced.streams));
    int possible = MIN(rows_unplanned(share), max_rows - batch->rows);
    add_rows(batch, share, (int)MAX(MIN(wanted, possible), 0));
}

static struct share *shortest_prompt(struct batch *batch)
{
    struct share *shortest = NULL;
    for (struct share *share = batch->shares + batch->paced.streams; share < batch->shares + batch->share_count;
         share++)
        if (rows_unplanned(share) && (!shortest || rows_unplanned(share) < rows_unplanned(shortest)))
            shortest = share;
    return shortest;
}

static void round_to_tiles(struct batch *batch, struct share *last)
{
    int tile = TILED_ROWS / 4;
    while (tile * 8 <= batch->rows)
        tile *= 2;
    if (batch->rows >= TILED_ROWS && batch->rows % tile < last->rows)
        add_rows(batch, last, -(batch->rows % tile));
}

/* The shortest goes first, so that it does not wait out a long one. The earliest has a quarter, so that it ends. */
static void share_among_prompts(struct batch *batch, double work)
{
    int max_rows = batch->scheduler->plan->memory.max_rows, min_rows = pacer_min_rows(batch->paced.pace);
    give_rows(batch, &batch->shares[batch->paced.streams], work / 4, batch->rows + max_rows / 4, min_rows / 4);
    for (struct share *share; !batch->paced.full && (share = shortest_prompt(batch));) {
        give_rows(batch, share, work, max_rows, min_rows);
        batch->paced.full = rows_unplanned(share) > 0;
        if (batch->paced.full)
            round_to_tiles(batch, share);
    }
}

static void choose_rows(struct batch *batch)
{
    batch->share_count = 0;
    gather(batch, true);
    int streams = batch->rows = batch->share_count;
    gather(batch, false);
    batch->paced = (struct paced_step){.pace = PACE_STREAMS, .streams = streams};
    if (batch->share_count == streams)
        return;
    if (!streams)
        batch->paced.pace = sequence_is_idle(batch->shares[0].sequence) ? PACE_IDLE : PACE_PROMPTS;
    double work = pacer_allowance(&batch->pacer, batch->paced.pace, streams, clock_seconds() - batch->last_step_end);
    if (work > 0)
        share_among_prompts(batch, work);
}

static bool reserve_pages(struct batch *batch)
{
    for (struct share *share = batch->shares; share < batch->shares + batch->share_count; share++)
        if (!lease_reserve(share->sequence->lease, sequence_position(share->sequence) + share->rows))
            return false;
    return true;
}

static void plan_checkpoints(struct sequence *sequence, struct step_row *rows, int count)
{
    const struct wishes *wishes = &sequence->wishes;
    int start = sequence_position(sequence);
    for (size_t i = wishes_from(wishes, start + 1); i < wishes->count; i++) {
        struct wish wish = wishes->items[i];
        if (wish.position > start + count)
            break;
        rows[wish.position - start - 1].checkpoint = lease_plan_checkpoint(sequence->lease, wish.position, wish.flags);
    }
}

static bool wants_token(struct share share)
{
    return !sequence_is_idle(share.sequence) && share.rows == sequence_rows_left(share.sequence);
}

static void add_span(struct step *step, struct share share)
{
    struct sequence *sequence = share.sequence;
    const struct lease_view *view = sequence->view;
    enum row_role role = sequence_is_streaming(sequence) ? ROW_DECODE : ROW_PROMPT;
    struct step_row *rows = step->rows + step->row_count;
    for (int i = 0; i < share.rows; i++)
        rows[i] = (struct step_row){sequence->tokens[view->position + i], role, NO_STATE};
    plan_checkpoints(sequence, rows, share.rows);
    step->row_count += share.rows;
    step->spans[step->span_count++] = (struct step_span){.row_count = share.rows,
                                                         .position = view->position,
                                                         .pages = view->pages,
                                                         .state_in = view->state_in,
                                                         .state_out = view->state_out};
    if (wants_token(share))
        step->outputs[step->output_count++] =
            (struct step_output){.row = step->row_count - 1, .sample = sequence_sample_request(sequence)};
}

static void build_step(struct batch *batch)
{
    struct step *step = &batch->step;
    step->row_count = step->span_count = step->output_count = 0;
    int kept = 0;
    for (int i = 0; i < batch->share_count; i++) {
        if (batch->shares[i].rows) {
            add_span(step, batch->shares[i]);
            batch->shares[kept++] = batch->shares[i];
        }
    }
    batch->share_count = kept;
}

static void commit(struct scheduler *scheduler, struct share share)
{
    struct sequence *sequence = share.sequence;
    if (!sequence_is_streaming(sequence)) {
        *(sequence_is_idle(sequence) ? &scheduler->stats.idle_tokens : &scheduler->stats.computed_tokens) += share.rows;
        scheduler->admission_due = true; /* for its followers */
    }
    lease_commit(sequence->lease, sequence->tokens + sequence_position(sequence), share.rows);
}

/* Ending a sequence copies its state, so that waits until all have their tokens. */
static void finish_step(struct batch *batch)
{
    struct scheduler *scheduler = batch->scheduler;
    const struct step_output *output = batch->step.outputs;
    int ended = 0;
    for (int i = 0; i < batch->share_count; i++) {
        struct share share = batch->shares[i];
        bool sampled = wants_token(share);
        commit(scheduler, share);
        if (sampled ? !sequence_accept(share.sequence, &output++->result) : !sequence_rows_left(share.sequence))
            batch->shares[ended++] = share;
    }
    scheduler->stats.generated_tokens += (uint64_t)batch->step.output_count;
    for (int i = 0; i < ended; i++)
        scheduler_end(scheduler, batch->shares[i].sequence, batch->shares[i].sequence->report.end);
}

static void fail_step(struct batch *batch, const struct error *err)
{
    log_error("a step failed: %s", err->message);
    cache_stop_writing(batch->scheduler->cache);
    for (int i = 0; i < batch->share_count; i++) {
        batch->shares[i].sequence->report.error = *err;
        scheduler_end(batch->scheduler, batch->shares[i].sequence, GENERATION_FAILED);
    }
}

double batch_step(struct batch *batch)
{
    for (choose_rows(batch); !reserve_pages(batch); choose_rows(batch))
        scheduler_pause_one(batch->scheduler);
    if (!batch->rows)
        return 0;
    build_step(batch);
    struct error err;
    double start = clock_seconds();
    bool ran = model_run(batch->model, &batch->step, &err);
    batch->last_step_end = clock_seconds();
    double seconds = MAX(batch->last_step_end - start, 1e-9);
    batch->scheduler->stats.steps++;
    batch->scheduler->stats.busy_seconds += seconds;
    if (ran) {
        pacer_learn(&batch->pacer, batch->paced, seconds);
        finish_step(batch);
    } else {
        fail_step(batch, &err);
    }
    return seconds;
}
