#include "engine/stepwise_drafter.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/turns.h"
#include "engine/sequence.h"

enum { MAX_DEPTH = MAX_QUEUED_STEPS };

struct stepwise {
    struct drafter drafter;
    struct model *model;
    struct step steps[MAX_DEPTH];
    struct draft **drafts; /* that those are for */
    int depth, draft_count;
    float *hidden[2]; /* for MTP, a row for each sequence: the last step's output, and room for this one's */
};

static int estimate(struct drafter *drafter, struct sequence *sequence, float chances[MAX_DRAFTS])
{
    (void)drafter;
    return draft_acceptance_estimate(&sequence->acceptance, MAX_DEPTH, chances);
}

static void learn(struct drafter *drafter, struct sequence *sequence, int right, bool rejected)
{
    (void)drafter;
    draft_acceptance_learn(&sequence->acceptance, right, rejected);
}

/* Samples with the sequence's own seed and position. That gives the same random numbers as the model will draw, so
 * where the two distributions are alike, it gives the same token. No state may advance over a guess, so a draft model
 * that has one reads all of its guesses again. */
static void add_span(struct stepwise *d, const struct sequence *sequence, int index, int depth)
{
    struct step *step = &d->steps[depth];
    int first = d->model->draft_model == DRAFT_MODEL_WITH_STATE ? 0 : depth;
    for (int i = first; i <= depth; i++) {
        int32_t token = i ? sequence->draft.tokens[i - 1] : sequence->tokens[sequence->length - 1];
        step->rows[step->row_count++] = (struct step_row){token, ROW_DECODE, .checkpoint = NO_STATE,
                                                          .guess = i ? sequence->draft.guesses[i - 1] : NULL};
    }
    struct step_span *span = &step->spans[step->span_count++];
    *span = sequence_span(sequence, depth + 1 - first);
    span->position += first;
    span->rope_positions = sequence_rope_positions(sequence, span->position);
    span->state_out = NO_STATE;
    struct step_output *output = &step->outputs[step->output_count++];
    *output = (struct step_output){.row = step->row_count - 1, .sample.sampling = sequence->sample.sampling};
    output->sample.runners_up = sequence->draft.ranked ? MAX_RUNNERS_UP : 0;
    if (d->model->draft_model)
        return;
    size_t offset = (size_t)index * (size_t)d->model->hidden;
    span->hidden = depth ? d->hidden[(depth - 1) % 2] + offset : NULL;
    output->hidden = depth + 1 < sequence->draft.count ? d->hidden[depth % 2] + offset : NULL;
}

/* A draft model may have more padding ids than the model. */
static int32_t last_token(const struct stepwise *d)
{
    return d->model->vocabulary - 1;
}

/* Gives each draft its token at this depth, or while the step is still to run, the output that will have it. */
static void pass_on(struct stepwise *d, int depth, bool finished)
{
    const struct step_output *output = d->steps[depth].outputs;
    for (int i = 0; i < d->draft_count; i++) {
        struct draft *draft = d->drafts[i];
        if (depth >= draft->count)
            continue;
        draft->tokens[depth] = finished ? MIN(output->result.chosen.token, last_token(d)) : last_token(d);
        for (int rank = 0; rank < output->sample.runners_up; rank++)
            draft->runners_up[depth][rank] =
                finished ? MIN(output->result.top[rank].token, last_token(d)) : last_token(d);
        draft->guesses[depth] = finished ? NULL : output;
        output++;
    }
}

static void finish_step(struct stepwise *d, int depth, double seconds)
{
    pass_on(d, depth, true);
    d->drafter.seconds_per_token = smooth_seconds(d->drafter.seconds_per_token, seconds);
}

static bool start_step(struct stepwise *d, int depth, struct error *err)
{
    struct step *step = &d->steps[depth];
    if (step->queued) {
        pass_on(d, depth, false);
        return model_queue_drafter(d->model, step, err);
    }
    double start = tenant_clock(d->model->backend->tenant);
    if (!model_run_drafter(d->model, step, err))
        return false;
    finish_step(d, depth, tenant_clock(d->model->backend->tenant) - start);
    return true;
}

static bool draft(struct drafter *drafter, struct sequence *const *sequences, int count, struct error *err)
{
    struct stepwise *d = (struct stepwise *)drafter;
    d->draft_count = count, d->depth = 0;
    for (int i = 0; i < count; i++) {
        d->drafts[i] = &sequences[i]->draft;
        d->depth = MAX(d->depth, d->drafts[i]->count);
    }
    for (int depth = 0; depth < d->depth; depth++) {
        struct step *step = &d->steps[depth];
        *step = (struct step){step->rows, step->spans, step->outputs, .queued = d->model->backend->can.overlaps};
        for (int i = 0; i < count; i++)
            if (depth < sequences[i]->draft.count)
                add_span(d, sequences[i], i, depth);
        if (!start_step(d, depth, err))
            return false;
    }
    return true;
}

static bool collect(struct drafter *drafter, double *seconds, struct error *err)
{
    struct stepwise *d = (struct stepwise *)drafter;
    for (int depth = 0; depth < d->depth; depth++) {
        if (!model_await(d->model, err))
            return false;
        finish_step(d, depth, d->steps[depth].seconds);
        *seconds += d->steps[depth].seconds;
    }
    return true;
}

static void close_drafter(struct drafter *drafter)
{
    struct stepwise *d = (struct stepwise *)drafter;
    for (struct step *step = d->steps; step < d->steps + MAX_DEPTH; step++) {
        free(step->rows);
        free(step->spans);
        free(step->outputs);
    }
    free(d->drafts);
    free(d->hidden[0]);
    free(d->hidden[1]);
    free(d);
}

struct drafter *stepwise_drafter_new(struct model *model, int max_streams)
{
    struct stepwise *d = xcalloc(1, sizeof *d);
    *d = (struct stepwise){
        .drafter = {.estimate = estimate,
                    .draft = draft,
                    .learn = learn,
                    .close = close_drafter,
                    .collect = collect,
                    .ranks = true},
        .model = model,
        .drafts = xcalloc(max_streams, sizeof(struct draft *)),
    };
    for (struct step *step = d->steps; step < d->steps + MAX_DEPTH; step++) {
        step->rows = xcalloc(max_streams + MAX_STEP_DRAFTS, sizeof *step->rows);
        step->spans = xcalloc(max_streams, sizeof *step->spans);
        step->outputs = xcalloc(max_streams, sizeof *step->outputs);
    }
    for (int i = 0; i < 2; i++)
        d->hidden[i] = xcalloc((size_t)max_streams * (size_t)model->hidden, sizeof(float));
    return &d->drafter;
}
