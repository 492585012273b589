#include "engine/block_drafter.h"

#include <stdlib.h>

#include "base/clock.h"
#include "engine/sequence.h"
#include "model/block_drafting.h"

enum { PASS_ROWS = MAX_STEP_DRAFTS };

struct block_drafter {
    struct drafter drafter;
    struct model *model;
    struct step_row rows[PASS_ROWS];
    struct step_span spans[PASS_ROWS];
    struct step_output outputs[PASS_ROWS];
    float summaries[]; /* for each output */
};

static int offer(struct drafter *drafter, struct sequence *stream, float chances[MAX_DRAFTS])
{
    return model_tallies_offer(&stream->model_tallies, drafter->block_rows - 1, chances);
}

static void learn(struct drafter *drafter, struct sequence *stream, int right, bool refuted)
{
    (void)drafter;
    model_tallies_learn(&stream->model_tallies, right, refuted);
}

/* All of the block runs, as in training, but only the guesses that are wanted reach the head. */
static void add_block(struct block_drafter *d, struct step *step, const struct sequence *stream)
{
    const struct block_drafting *blocks = d->model->blocks;
    int rows = sequence_block_rows(stream);
    step->spans[step->span_count++] = (struct step_span){rows, sequence_position(stream), stream->view->pages,
                                                         .state_in = NO_STATE, .state_out = NO_STATE};
    for (int i = 0; i < rows; i++, step->row_count++) {
        int32_t token = i ? blocks->mask_token : stream->tokens[stream->length - 1];
        step->rows[step->row_count] = (struct step_row){token, ROW_DECODE, NO_STATE};
        if (i == 0 || i > stream->draft.count)
            continue;
        step->outputs[step->output_count++] = (struct step_output){
            .row = step->row_count,
            .sample = {.logprobs = true, .top_logprobs = blocks->candidates},
            .hidden = blocks->rank ? d->summaries + step->row_count * blocks->rank : NULL,
        };
    }
}

static void pick_tokens(const struct block_drafting *blocks, const struct step_output *outputs, struct sequence *stream)
{
    int32_t previous = stream->tokens[stream->length - 1];
    for (int i = 0; i < stream->draft.count; i++)
        previous = stream->draft.tokens[i] =
            block_drafting_pick(blocks, &outputs[i], previous, &stream->sample.sampling, stream->length + i);
}

static bool draft(struct drafter *drafter, struct sequence *const *streams, int count, struct error *err)
{
    struct block_drafter *d = (struct block_drafter *)drafter;
    double start = clock_seconds();
    for (int done = 0; done < count;) {
        struct step step = {.rows = d->rows, .spans = d->spans, .outputs = d->outputs};
        while (done + step.span_count < count && step.row_count + drafter->block_rows <= PASS_ROWS)
            add_block(d, &step, streams[done + step.span_count]);
        if (!model_run_drafter(d->model, &step, err))
            return false;
        for (int output = 0; output < step.output_count; output += streams[done++]->draft.count)
            pick_tokens(d->model->blocks, &d->outputs[output], streams[done]);
    }
    drafter->seconds_per_block = seconds_after(drafter->seconds_per_block, clock_seconds() - start);
    return true;
}

static void close_drafter(struct drafter *drafter)
{
    free(drafter);
}

struct drafter *block_drafter_new(struct model *model)
{
    struct block_drafter *d = xcalloc(1, sizeof *d + PASS_ROWS * (size_t)model->blocks->rank * sizeof(float));
    d->drafter = (struct drafter){offer, draft, learn, close_drafter, .block_rows = model->blocks->rows};
    d->model = model;
    return &d->drafter;
}
