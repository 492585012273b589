/* Sampling and the verification of drafts. A sequence has one output for its last token and one for each draft token.
 * Each is sampled as if the drafts before it were right, and is used only if they were. */
#pragma once

#include "engine/sequence.h"

enum { NO_LEAF = -1 };

struct sampled_outputs {
    struct step_output *trunk; /* 1 + draft.count of them */
    struct step_output *leaves;
};

struct verdict {
    int kept;     /* the drafts accepted, with any leaf */
    int leaf;     /* that was the last of those, or NO_LEAF */
    bool goes_on; /* otherwise the generation is over, and its report says why */
};

/* The logit edits that verify_prepare needs room for. */
size_t verify_edit_room(const struct sequence *sequence);

/* Sets each output's `sample`. */
void verify_prepare(struct sequence *sequence, struct sampled_outputs outputs, struct logit_edit *edit_room);

/* Passes to on_token each token that decoding without drafts would have given. */
struct verdict verify_accept(struct sequence *sequence, struct sampled_outputs outputs);
