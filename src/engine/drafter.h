/* A drafter proposes a decoding sequence's next tokens, for the model to verify in one step. It changes speed only: a
 * draft token is accepted when it equals the token that the model then samples. Engine thread only. */
#pragma once

#include "backend/sampling.h"
#include "base/error.h"

enum { MAX_DRAFTS = 16, MAX_STEP_DRAFTS = 64 }; /* for one sequence, and for a whole step */

struct sequence;

struct drafter {
    /* Returns how many tokens it could draft, without running anything. chances[i] is the probability that token i is
     * accepted, given that those before it are. */
    int (*estimate)(struct drafter *drafter, struct sequence *sequence, float chances[MAX_DRAFTS]);
    /* Fills in the `draft.count` tokens of each sequence, whose page table covers them. Or it only queues the steps
     * that guess them, and fills in the `draft.guesses`. */
    bool (*draft)(struct drafter *drafter, struct sequence *const *sequences, int count, struct error *err);
    /* The first `right` tokens were accepted, and the next was wrong if `rejected`. May be NULL. */
    void (*learn)(struct drafter *drafter, struct sequence *sequence, int right, bool rejected);
    void (*close)(struct drafter *drafter); /* may be NULL */
    /* If it has queued steps: awaits them, fills in their tokens, and adds up their time. */
    bool (*collect)(struct drafter *drafter, double *seconds, struct error *err);
    double seconds_per_token; /* of each draft position, for all sequences together */
    double seconds_per_block; /* of a whole draft, for a drafter that makes it in one pass */
    int block_rows;           /* the KV cache positions that it writes, however short the draft */
    bool ranks;               /* it fills in `draft.runners_up` too, where the draft is `ranked` */
};

/* A moving average of a duration, which one slow measurement cannot spoil. */
static inline double smooth_seconds(double known, double measured)
{
    if (!known || measured < known / 2)
        return measured;
    return known + ((measured < 2 * known ? measured : 2 * known) - known) / 8;
}

/* A decaying count of accepted draft tokens. Zero-initialised is empty. */
struct acceptance {
    float right, all;
};

static inline void acceptance_decay(struct acceptance *rate, float kept)
{
    *rate = (struct acceptance){rate->right * kept, rate->all * kept};
}

static inline void acceptance_add(struct acceptance *rate, bool right)
{
    acceptance_decay(rate, 0.98f);
    rate->right += right;
    rate->all++;
}

/* The acceptance rate, with `prior` weighing as much as four observations. */
static inline float acceptance_chance(struct acceptance rate, float prior)
{
    return (rate.right + 4 * prior) / (rate.all + 4);
}

/* For drafters that are models. Their first token is drafted from the target model's own hidden state, and is accepted
 * more often, so it is counted apart. */
struct draft_acceptance {
    struct acceptance first, later;
};

static inline int draft_acceptance_estimate(struct draft_acceptance *rates, int count, float chances[MAX_DRAFTS])
{
    const float prior = 0.7f, kept_each_step = 0.998f; /* decay, so that a drafter that fell out of use is retried */
    acceptance_decay(&rates->first, kept_each_step);
    acceptance_decay(&rates->later, kept_each_step);
    chances[0] = acceptance_chance(rates->first, prior);
    for (int depth = 1; depth < count; depth++)
        chances[depth] = acceptance_chance(rates->later, chances[0]);
    return count;
}

static inline void draft_acceptance_learn(struct draft_acceptance *rates, int right, bool rejected)
{
    for (int depth = 0; depth < right + rejected; depth++)
        acceptance_add(depth ? &rates->later : &rates->first, depth < right);
}
