/* Sampling and the verification of drafts. A sequence has one output for its last token and one for each draft token.
 * Each is sampled as if the drafts before it were right, and is used only if they were. */
#pragma once

#include "engine/sequence.h"

/* The logit edits that verify_prepare needs room for. */
size_t verify_edit_room(const struct sequence *sequence);

/* Sets the `sample` of its 1 + draft.count outputs. */
void verify_prepare(struct sequence *sequence, struct step_output *outputs, struct logit_edit *edit_room);

/* Passes to on_token each token that decoding without drafts would have given, and sets `kept` to the number of drafts
 * accepted. False when the generation is over; its report then says why. */
bool verify_accept(struct sequence *sequence, const struct step_output *outputs, int *kept);
