/* Runs the same sequences through a model in different ways, to test the exactness rule of step.h on any back end.
 * Each run reserves its own memory, and fills every page and state with NaN first. A failed step ends the program. */
#pragma once

#include "support/test_model.h"

enum { MAX_SEQUENCES = 8 };

struct workload {
    int lengths[MAX_SEQUENCES + 1]; /* of each sequence, then 0 */
    int max_rows;                   /* of a step */
    int score_every;                /* logits are kept at multiples of this position */
};

/* Rows are each sequence's scored positions, and then what its drafting steps gave. */
struct outcome {
    int row_count, vocabulary, hidden;
    struct outcome_row {
        int sequence, position;
        bool drafted;
        float *logits, *hidden; /* NULL where the run did not ask */
    } * rows;
    uint64_t pages, states; /* digests of what the sequences hold at their ends */
};

/* One sequence after another, in steps of these sizes in turn. The list ends with 0; NULL is the largest steps. */
struct outcome *run_in_cuts(struct test_model *model, const struct workload *workload, const int *cuts);

/* Sequences share steps, in spans of random sizes. Spans end in right and wrong drafts, which are dropped, replayed
 * from the log or kept through a checkpoint, and some have leaves. Between steps, pages and states move to other slots.
 */
struct outcome *run_randomly(struct test_model *model, const struct workload *workload, uint64_t seed);

/* `want` comes from run_in_cuts. Prints the first difference after `label`. */
bool outcome_has_same_bits(const struct outcome *got, const struct outcome *want, const char *label);
/* Its opposite, for counting failures. It formats the label, and frees `got`. */
PRINTF_LIKE(3) bool outcome_differs(struct outcome *got, const struct outcome *want, const char *format, ...);

/* The distance over the length of `want`. Infinite where either is not a number. */
double relative_error(const float *got, const float *want, int count);

bool outcome_is_finite(const struct outcome *outcome);

/* Of the logits and hidden rows that ordinary steps gave, or that drafting steps did. */
uint64_t outcome_digest(const struct outcome *outcome, bool drafted);

void outcome_free(struct outcome *outcome);
