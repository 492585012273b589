#include "engine/stepwise_drafter.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/turns.h"
#include "engine/sequence.h"

enum { MAX_DEPTH = 8 };

struct stepwise {
    struct drafter drafter;
    struct model *model;
    struct step step;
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
    struct step *step = &d->step;
    int first = d->model->draft_model == DRAFT_MODEL_WITH_STATE ? 0 : depth;
    for (int i = first; i <= depth; i++) {
        int32_t token = i ? sequence->draft.tokens[i - 1] : sequence->tokens[sequence->length - 1];
        step->rows[step->row_count++] = (struct step_row){token, ROW_DECODE, .checkpoint = NO_STATE};
    }
    struct step_span *span = &step->spans[step->span_count++];
    *span = sequence_span(sequence, depth + 1 - first);
    span->position += first;
    span->rope_positions = sequence_rope_positions(sequence, span->position);
    span->state_out = NO_STATE;
    struct step_output *output = &step->outputs[step->output_count++];
    *output = (struct step_output){.row = step->row_count - 1, .sample.sampling = sequence->sample.sampling};
    if (d->model->draft_model)
        return;
    size_t offset = (size_t)index * (size_t)d->model->hidden;
    span->hidden = depth ? d->hidden[(depth - 1) % 2] + offset : NULL;
    output->hidden = depth + 1 < sequence->draft.count ? d->hidden[depth % 2] + offset : NULL;
}

/* A draft model may have more padding ids than the model. */
static int32_t guess_of(const struct stepwise *d, const struct step_output *output)
{
    return MIN(output->result.chosen.token, d->model->vocabulary - 1);
}

static bool draft(struct drafter *drafter, struct sequence *const *sequences, int count, struct error *err)
{
    struct stepwise *d = (struct stepwise *)drafter;
    for (int depth = 0;; depth++) {
        double start = tenant_clock(d->model->backend->tenant);
        d->step.row_count = d->step.span_count = d->step.output_count = 0;
        for (int i = 0; i < count; i++)
            if (depth < sequences[i]->draft.count)
                add_span(d, sequences[i], i, depth);
        if (!d->step.row_count)
            return true;
        if (!model_run_drafter(d->model, &d->step, err))
            return false;
        const struct step_output *output = d->step.outputs;
        for (int i = 0; i < count; i++)
            if (depth < sequences[i]->draft.count)
                sequences[i]->draft.tokens[depth] = guess_of(d, output++);
        drafter->seconds_per_token =
            smooth_seconds(drafter->seconds_per_token, tenant_clock(d->model->backend->tenant) - start);
    }
}

static void close_drafter(struct drafter *drafter)
{
    struct stepwise *d = (struct stepwise *)drafter;
    free(d->step.rows);
    free(d->step.spans);
    free(d->step.outputs);
    free(d->hidden[0]);
    free(d->hidden[1]);
    free(d);
}

struct drafter *stepwise_drafter_new(struct model *model, int max_streams)
{
    struct stepwise *d = xcalloc(1, sizeof *d);
    *d = (struct stepwise){
        .drafter = {.estimate = estimate, .draft = draft, .learn = learn, .close = close_drafter},
        .model = model,
        .step.rows = xcalloc(max_streams + MAX_STEP_DRAFTS, sizeof(struct step_row)),
        .step.spans = xcalloc(max_streams, sizeof(struct step_span)),
        .step.outputs = xcalloc(max_streams, sizeof(struct step_output)),
    };
    for (int i = 0; i < 2; i++)
        d->hidden[i] = xcalloc((size_t)max_streams * (size_t)model->hidden, sizeof(float));
    return &d->drafter;
}
