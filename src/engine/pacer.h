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
    bool new_states_are_slow;            /* host memory is mapped when it is first written */
    double doubling_depth;               /* the position at which a row costs twice as much */
    double seconds_per_work[PACE_COUNT]; /* 0 until it is measured */
    double decode_seconds;               /* of a step that holds decode rows of `decode_load` alone */
    double decode_load;
    int probes_due, steps_since_probe;
};

/* A step as the pacer sees it. */
struct paced_step {
    enum pace pace;
    double load; /* the work of its decode rows */
    double work; /* of its prompt rows */
    bool drafts;
    bool full; /* more prompt rows were waiting */
};

/* A prompt that asks for rows of a step. */
struct paced_prompt {
    int position, rows_left;
    int rows_to_new_state; /* with this many, the step writes a state's memory for the first time */
    int least_rows, most_rows;
};

struct pacer pacer_for(const struct model *model);

static inline double pacer_row_work(const struct pacer *pacer, int position)
{
    return 1 + position / pacer->doubling_depth;
}

/* Whether the next step should hold these decode rows and nothing else, to time it. */
bool pacer_wants_probe(struct pacer *pacer, double load);

/* The prompt work that the next step may hold, when other things take `spent` seconds of its budget. */
double pacer_allowance(const struct pacer *pacer, enum pace pace, double spent);

/* The rows that a prompt gets for `work`. */
int pacer_prompt_rows(const struct pacer *pacer, enum pace pace, double work, struct paced_prompt prompt);

/* The fewest prompt rows that are worth a step, however long they take. */
int pacer_min_rows(enum pace pace);

void pacer_learn(struct pacer *pacer, struct paced_step step, double seconds);
