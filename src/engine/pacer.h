/* Decides how much prompt a step may hold, from what earlier steps cost. Since rows are exact however they are cut,
 * this may follow the clock freely. Work is counted in rows at position 0; a deeper row attends to more. */
#pragma once

#include "model/model.h"

enum pace {
    PACE_STREAMS, /* decode rows share the step, and their readers feel its length */
    PACE_PROMPTS, /* only newcomers and cancellations wait for it */
    PACE_IDLE,
    PACE_COUNT,
};

struct pacer {
    double min_stream_gap;
    double doubling_depth;               /* the position at which a row costs twice as much */
    double seconds_per_work[PACE_COUNT]; /* 0 until it is measured */
    double decode_seconds;               /* of a step that holds `decode_streams` decode rows alone */
    int decode_streams;
    int probes_due, steps_since_probe;
};

/* A step as the pacer sees it. */
struct paced_step {
    enum pace pace;
    int streams;
    double work; /* of its prompt rows */
    bool full;   /* more prompt rows were waiting */
};

struct pacer pacer_for(const struct model *model);

static inline double pacer_row_work(const struct pacer *pacer, int position)
{
    return 1 + position / pacer->doubling_depth;
}

/* The prompt work that the next step may hold, when `spent` seconds have passed since the last. 0 asks for a step of
 * decode rows alone, to time it. */
double pacer_allowance(struct pacer *pacer, enum pace pace, int streams, double spent);

/* The fewest prompt rows that are worth a step, however long they take. */
int pacer_min_rows(enum pace pace);

void pacer_learn(struct pacer *pacer, struct paced_step step, double seconds);
