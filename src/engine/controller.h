/* Chooses each sequence's draft length, to maximise the tokens a second of all together. Costs are relative: a step
 * with the same decoding sequences and no drafts costs 1. */
#pragma once

#include "engine/drafter.h"

enum { SIZE_CLASSES = 7 }; /* counts are grouped as 1, 2, 3 to 4, 5 to 8, and so on */

struct controller {
    bool gpu;
    float row_costs[SIZE_CLASSES][SIZE_CLASSES]; /* of one draft row, by the step's decodes and its draft rows */
    bool measured[SIZE_CLASSES][SIZE_CLASSES];   /* the others are assumed to cost as much as the nearest that was */
    float replay_costs[SIZE_CLASSES];            /* of an accepted token, which the next step replays into the state */
};

/* What a drafter could draft for one sequence, and at what cost. */
struct draft_estimate {
    struct drafter *drafter;
    float chances[MAX_DRAFTS];
    int count;
    double token_cost; /* of drafting one more position, which all sequences share */
    double block_cost; /* of drafting at all, shared likewise */
    /* Set by the controller. */
    int taken;
    double next_chance; /* that one more token would be accepted */
};

struct controller controller_for(bool gpu);

/* The best speed-up if all sequences drafted like this. It is used to choose between drafters. */
double controller_speed_up(const struct controller *controller, const struct draft_estimate *estimate, int decodes);

/* Sets each `taken`, within `max_rows` and `max_cost` in all. Returns the cost of verifying those rows. */
double controller_choose(const struct controller *controller, struct draft_estimate *estimates, int decodes,
                         int max_rows, double max_cost);

/* A step that replayed so many tokens, and had so many draft rows, took `cost`. Steps without drafts move the costs
 * slowly back to their initial values, so that one bad measurement cannot turn drafting off for good. */
void controller_learn(struct controller *controller, int decodes, int replayed, int rows, double cost);

double controller_replay_cost(const struct controller *controller, int decodes, double tokens);
