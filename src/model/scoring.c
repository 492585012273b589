#include "model/scoring.h"

#include <stdlib.h>

#include "base/alloc.h"

struct scorer {
    struct model *model;
    int32_t *pages;
    struct step_row *rows;
    struct step_output *outputs;
    float *logits;
    int state;
};

struct scorer *scorer_new(struct model *model, int context, int max_rows, struct error *err)
{
    bool recurrent = model->backend->slot_bytes[SLOT_STATE] > 0;
    struct memory_plan plan = {
        .max_rows = max_rows,
        .max_spans = 1,
        .max_outputs = max_rows,
        .context = context,
        .pages = DIVIDE_UP(context, PAGE_TOKENS),
        .states = recurrent,
    };
    if (!model->backend->ops->reserve(model->backend, &plan, err))
        return NULL;
    struct scorer scorer = {
        .model = model,
        .pages = xcalloc((size_t)plan.pages, sizeof *scorer.pages),
        .rows = xcalloc((size_t)max_rows, sizeof *scorer.rows),
        .outputs = xcalloc((size_t)max_rows, sizeof *scorer.outputs),
        .logits = xcalloc((size_t)max_rows * (size_t)model->vocabulary, sizeof *scorer.logits),
        .state = recurrent ? 0 : NO_STATE,
    };
    for (int i = 0; i < plan.pages; i++)
        scorer.pages[i] = i;
    return xmemdup(&scorer, 1, sizeof scorer);
}

void scorer_free(struct scorer *scorer)
{
    if (!scorer)
        return;
    free(scorer->pages);
    free(scorer->rows);
    free(scorer->outputs);
    free(scorer->logits);
    free(scorer);
}

const float *scorer_run(struct scorer *scorer, const int32_t *tokens, int position, int count, int skipped,
                        struct error *err)
{
    int vocabulary = scorer->model->vocabulary;
    for (int i = 0; i < count; i++) {
        if (tokens[i] < 0 || tokens[i] >= vocabulary) {
            error_set(err, ERROR_FAILED, "token %d is outside the model's vocabulary of %d", tokens[i], vocabulary);
            return NULL;
        }
        scorer->rows[i] = (struct step_row){tokens[i], count == 1 ? ROW_DECODE : ROW_PROMPT, .checkpoint = NO_STATE};
    }
    for (int i = 0; i < count - skipped; i++)
        scorer->outputs[i] = (struct step_output){
            .row = skipped + i,
            .sample.sampling.top_p = 1,
            .logits = scorer->logits + (size_t)i * (size_t)vocabulary,
        };
    struct step_span span = {
        .row_count = count,
        .position = position,
        .pages = scorer->pages,
        .state_in = position ? scorer->state : NO_STATE,
        .state_out = scorer->state,
    };
    struct step step = {scorer->rows, &span, scorer->outputs, count, 1, .output_count = count - skipped};
    return model_run(scorer->model, &step, err) ? scorer->logits : NULL;
}
