/* A drafter guesses a stream's next tokens, for the model to verify in one step. It can change speed only: a guess is
 * kept when it is the very token that the model then picks. Engine thread only. */
#pragma once

#include "base/error.h"

enum { MAX_DRAFTS = 16, MAX_STEP_DRAFTS = 64 }; /* of one stream, and of all */

struct sequence;

struct drafter {
    /* Says cheaply how far it could guess. chances[i] is that guess i is right if those before it are. */
    int (*offer)(struct drafter *drafter, struct sequence *stream, float chances[MAX_DRAFTS]);
    /* Fills in the `draft.count` tokens of each stream, whose page table covers them. */
    bool (*draft)(struct drafter *drafter, struct sequence *const *streams, int count, struct error *err);
    /* The first `right` guesses were right, and the next was wrong if `refuted`. May be NULL. */
    void (*learn)(struct drafter *drafter, struct sequence *stream, int right, bool refuted);
    void (*close)(struct drafter *drafter); /* may be NULL */
    double seconds_per_guess;               /* for any number of streams together */
};

/* How often a kind of guess has been right lately. Zero-initialised knows nothing. */
struct tally {
    float right, all;
};

static inline void tally_fade(struct tally *tally, float kept)
{
    *tally = (struct tally){tally->right * kept, tally->all * kept};
}

static inline void tally_add(struct tally *tally, bool right)
{
    tally_fade(tally, 0.98f);
    tally->right += right;
    tally->all++;
}

/* `prior` counts for as much as a few guesses. */
static inline float tally_chance(struct tally tally, float prior)
{
    return (tally.right + 4 * prior) / (tally.all + 4);
}
