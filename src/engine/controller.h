/* Chooses how many tokens each stream drafts, for the most tokens a second of all together.
 * Costs are in plain steps: the time of a step with the same streams and no drafts is 1. */
#pragma once

#include "engine/drafter.h"

enum { SIZE_CLASSES = 7 }; /* of a count: 1, 2, 3 to 4, 5 to 8, and so on */

struct controller {
    bool gpu;
    float row_costs[SIZE_CLASSES][SIZE_CLASSES]; /* of one draft row, by the step's streams and its draft rows */
    int largest_tried[SIZE_CLASSES];             /* class of draft rows; larger ones are taken to cost the same */
};

/* What a drafter offers one stream. */
struct offer {
    struct drafter *drafter;
    float chances[MAX_DRAFTS];
    int count;
    double guess_cost; /* of each level of depth, which streams share */
    double block_cost; /* of guessing at all, likewise */
    /* The controller's. */
    int taken;
    double next_chance; /* that one more would be kept */
};

struct controller controller_for(bool gpu);

/* The best speed-up that the offer could give by itself, for choosing between drafters. */
double controller_worth(const struct controller *controller, const struct offer *offer, int streams);

/* Sets `taken` in the streams' offers, to at most `max_rows` and `max_cost` in all. Returns what those rows cost. */
double controller_choose(const struct controller *controller, struct offer *offers, int streams, int max_rows,
                         double max_cost);

/* A step with this many draft rows took `cost`. With none, it forgets a little, so that no bad reading is for ever. */
void controller_learn(struct controller *controller, int streams, int rows, double cost);
