/* Runs made-up prompts on a model in steps of any shape, and enters what comes out in a ledger. */
#pragma once

#include "check/ledger.h"
#include "model/model.h"

enum {
    RIG_LONG_TEXT = 0, /* the other texts fill one page */
    RIG_TEXTS = 3,
    RIG_MAX_RUNS = 24,
    RIG_MAX_DRAFTS = 8,
    RIG_MAX_PAGES = 21,
};

/* One pass over a text, in pages and a state slot of its own. */
struct run {
    int text, position, length;
    int32_t pages[RIG_MAX_PAGES];
    int state_in, state_out;
    int replay, replay_count;
};

/* The next rows of a run. */
struct piece {
    int rows;
    int right_drafts, wrong_drafts; /* after the rows, in this order */
    int accepted;                   /* of the right ones: the next piece replays them, where the back end can */
    bool checkpoints;               /* at the rows whose state is observed; for one piece of a step */
};

struct rig;

/* Replaces the back end's memory plan. */
struct rig *rig_new(struct model *model, struct ledger *ledger, struct error *err);
void rig_free(struct rig *rig);

/* Ends all runs. Later ones get other slots, which hold what earlier ones left there. */
void rig_reset(struct rig *rig);
struct run rig_start(struct rig *rig, int text);
/* Continues `parent` from the first checkpoint that the last step wrote at or after `position`. */
struct run rig_fork(struct rig *rig, const struct run *parent, int position);

/* Adds to the next step what is left of the piece before the text ends. */
void rig_add(struct rig *rig, struct run *run, struct piece piece);
/* Runs the step, unless it is empty. After a step has failed, runs nothing more. */
void rig_step(struct rig *rig);

/* False when a step has failed. */
bool rig_healthy(const struct rig *rig, struct error *err);
