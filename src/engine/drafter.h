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
    double seconds_per_block;               /* likewise, for one that makes all its guesses at once */
    int block_rows;                         /* the positions that it writes to, however few guesses are wanted */
};

/* A running estimate that one slow reading cannot spoil. */
static inline double seconds_after(double known, double measured)
{
    if (!known || measured < known / 2)
        return measured;
    return known + ((measured < 2 * known ? measured : 2 * known) - known) / 8;
}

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

/* For drafters that are models. The first guess starts from the model's own rows, so it has a tally apart. */
struct model_tallies {
    struct tally first, later;
};

static inline int model_tallies_offer(struct model_tallies *tallies, int count, float chances[MAX_DRAFTS])
{
    const float prior = 0.7f, kept_each_step = 0.998f; /* so that a drafter which was given up is tried again in time */
    tally_fade(&tallies->first, kept_each_step);
    tally_fade(&tallies->later, kept_each_step);
    chances[0] = tally_chance(tallies->first, prior);
    for (int depth = 1; depth < count; depth++)
        chances[depth] = tally_chance(tallies->later, chances[0]);
    return count;
}

static inline void model_tallies_learn(struct model_tallies *tallies, int right, bool refuted)
{
    for (int depth = 0; depth < right + refuted; depth++)
        tally_add(depth ? &tallies->later : &tallies->first, depth < right);
}
