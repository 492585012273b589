/* Chooses each sequence's draft length and leaves, to maximise the tokens a second of all together. Costs are relative:
 * a step with the same decoding sequences and no drafts costs 1. */
#pragma once

#include "backend/step.h"
#include "engine/drafter.h"

enum { SIZE_CLASSES = 7 }; /* counts are grouped as 1, 2, 3 to 4, 5 to 8, and so on */

struct controller {
    bool gpu;
    int max_leaves;                              /* in a step */
    float row_costs[SIZE_CLASSES][SIZE_CLASSES]; /* of one draft row, by the step's decodes and its draft rows */
    bool measured[SIZE_CLASSES][SIZE_CLASSES];   /* the others are assumed to cost as much as the nearest that was */
    float replay_costs[SIZE_CLASSES];            /* of an accepted token, which the next step replays into the state */
};

/* What a drafter could draft for one sequence, and at what cost. */
struct draft_estimate {
    struct drafter *drafter;
    float chances[MAX_DRAFTS];
    int count;
    double token_cost;                /* of drafting one more position, which all sequences share */
    double block_cost;                /* of drafting at all, shared likewise */
    int tree_rows;                    /* the most tokens, leaves included, of a draft that has any */
    float runners_up[MAX_RUNNERS_UP]; /* the chance that each is right, where a token is wrong */
    double leaf_cost;                 /* beyond that of any draft row */
    /* Set by the controller. */
    int taken, leaves;
    uint8_t widths[MAX_DRAFTS]; /* the runners-up taken for each token */
    double next_chance;         /* that one more token would be accepted */
};

struct controller controller_for(bool gpu);

/* The best speed-up if all sequences drafted like this. It is used to choose between drafters. */
double controller_speed_up(const struct controller *controller, const struct draft_estimate *estimate, int decodes);

/* Sets each `taken` and its leaves, within `max_rows` and `max_cost` in all. Returns the cost of verifying those rows.
 * Leaves are only for a step whose cost has no bound, which is one without prompts. */
double controller_choose(const struct controller *controller, struct draft_estimate *estimates, int decodes,
                         int max_rows, double max_cost);

/* Adds the likeliest leaves to what is `taken`, as far as there is room. */
void controller_add_leaves(struct draft_estimate *estimates, int decodes, int leaves);

/* A step that replayed so many tokens, and had so many draft rows, took `cost`, less any `leaf_cost`. Costs also
 * drift back to their initial values, so that one bad measurement cannot turn drafting off for good. */
void controller_learn(struct controller *controller, int decodes, int replayed, int rows, double cost);

double controller_replay_cost(const struct controller *controller, int decodes, double tokens);
