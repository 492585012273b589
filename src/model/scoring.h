/* The logits after each token of one known sequence: what measuring a model needs, with no engine in between. */
#pragma once

#include "model/model.h"

struct scorer;

/* Reserves the model's back end for sequences of up to `context` tokens, run `max_rows` at a time. */
struct scorer *scorer_new(struct model *model, int context, int max_rows, struct error *err);
void scorer_free(struct scorer *scorer);

/* Runs `count` tokens, which start a sequence when `position` is 0 and otherwise continue the last call's.
 * Returns [count - skipped][vocabulary] logits, those after each token but the first `skipped`, until the next call. */
const float *scorer_run(struct scorer *scorer, const int32_t *tokens, int position, int count, int skipped,
                        struct error *err);
