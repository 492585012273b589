/* Drafts by copying: finds where the sequence's last tokens stood before, and guesses that the same follows.
 * Its guess is scored at every token, drafted or not, so it knows when it is worth asking at no cost. */
#pragma once

#include <stdint.h>

#include "engine/drafter.h"

enum { LOOKUP_ORDERS = 2, MATCH_CLASSES = 6 };

/* A sequence's index of its own tokens. Positions are those just after an n-gram, and 0 is none. */
struct lookup {
    int32_t *latest[LOOKUP_ORDERS];  /* by hash */
    int32_t *earlier[LOOKUP_ORDERS]; /* by position: the one before with the same hash */
    uint32_t hash_mask;
    int length;          /* the tokens seen */
    int source, matched; /* tokens[source] is the next guess, and the `matched` before it equal the last ones */
    struct tally tallies[MATCH_CLASSES];
};

/* Indexes the prompt. Nothing is allocated after this. */
void lookup_init(struct lookup *lookup, const int32_t *tokens, int length, int max_length);
void lookup_free(struct lookup *lookup);

struct drafter *lookup_drafter(void);
