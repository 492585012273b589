/* A sequence's outputs in a step: one for its last token and one for each draft, and what it keeps of their results.
 * Each draft row is sampled as if the drafts before it were right, so a result is used only once they have proved so.
 */
#pragma once

#include "engine/sequence.h"

/* The logit edits that verify_prepare needs room for. */
size_t verify_edit_room(const struct sequence *sequence);

/* Fills in 1 + draft.count outputs, the first of them for step row `row`. */
void verify_prepare(struct sequence *sequence, int row, struct step_output *outputs, struct logit_edit *edit_room);

/* Hands the caller every token that plain decoding would have given, and counts the drafts that were kept.
 * False when the generation is over, as its report then says. */
bool verify_accept(struct sequence *sequence, const struct step_output *outputs, int *kept);
