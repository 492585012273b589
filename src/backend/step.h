/* A step: one forward pass over a ragged batch of rows from many sequences.
 *
 * The exactness rule: a row's results depend on its input, its positions and the rows before it, and on nothing
 * else. Not on its role, the other rows, where the prompt was cut, or which pages and slots hold the sequence.
 * In an encoder a span is a whole sequence, and a row depends on all of it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "backend/sampling.h"

enum {
    PAGE_TOKENS = 64, /* a page holds the keys and values of this many positions, for all attention layers */
    ROPE_STREAMS = 3, /* the positions that one row has for RoPE: in an image, its time, height and width */
    NO_STATE = -1,    /* a state slot holds the states of all recurrent layers, and the pages of sliding windows */
    MAX_QUEUED_STEPS = 8,
    MAX_STEP_LEAVES = 8,
    MAX_TREE_ROWS = 16, /* of a span that has leaves, with those and the rows that it replays */
};

/* The first page that the rows of `page` may read through a window of so many positions, where 0 is all. It depends on
 * no other row, and so neither does any sum. */
SHARED_INLINE int window_first_page(int window, int page)
{
    int first = page * PAGE_TOKENS + 1 - window;
    return window && first > 0 ? first / PAGE_TOKENS : 0;
}

enum row_role { ROW_PROMPT, ROW_DECODE, ROW_DRAFT };

struct step_row {
    int32_t token;
    /* A draft row sees the rows before it and writes its keys, but does not reach `state_out`.
     * Draft rows come last in their span, and are never the whole of it, unless it is a leaf. */
    enum row_role role;
    int checkpoint;         /* the slot that receives the state as it is after this row, or NO_STATE */
    const float *embedding; /* NULL, or the row's input in place of its token's, such as a patch of an image */
    int ahead;              /* in a sliding window, it also sees so many later rows. They must be in its span */
    /* NULL, or an output of a queued step. The row takes the token chosen there, or `token` if that is lower. */
    const struct step_output *guess;
    int guess_rank; /* 0 for that token, 1 for the first runner-up, and so on */
};

/* Consecutive rows of one sequence. Spans take the step's rows in order. No span reads a page or slot that another
 * span of the same step writes; several may read the same one.
 *
 * A leaf of a draft tree is the exception. It is one draft row, in the place of its trunk's draft at the same position:
 * it sees the trunk's rows before that, and no row sees it. In a model with states, the trunk has a `state_out` and
 * records all its drafts. The caller sets only `row_count`, `position`, `rope_positions` and `trunk`. The runtime fills
 * in the rest as for a span of the next step, but with a last page of its own. In each pool, a device fills that page
 * from the trunk's once the trunk's keys are there. */
struct step_span {
    int row_count;
    int position; /* of the first row */
    /* Entry i holds positions from i * PAGE_TOKENS, up to the span's last row.
     * What a page holds beyond that row is arbitrary, and has no effect. */
    const int32_t *pages;
    int state_in;  /* the state before the first row; NO_STATE is all zeros */
    int state_out; /* receives the state after the last row that is no draft; may be `state_in`, or NO_STATE */
    /* A log row holds one row's inputs to all recurrent layers. Replaying log rows advances `state_in` over them before
     * the span's first row, to the very bits that running them gives. `position` counts them already, and their keys
     * are in the pages. A step never replays a log row that it records. */
    int replay, replay_count;
    int record, record_count; /* the log rows that receive the span's last rows, which are drafts */
    const float *hidden;      /* for a token shift, in place of the row that the state keeps; or NULL */
    /* [row_count][ROPE_STREAMS], or NULL when each row turns by its own position in every stream. */
    const int32_t *rope_positions;
    const int32_t *window_pages; /* as `pages`, for pools of a sliding window. The runtime fills it in */
    int second_text;             /* in a pair, the position from which tokens are of type 1; otherwise 0 */
    int trunk;                   /* of a leaf: that span's index */
};

/* A row whose next token is wanted. Outputs are in ascending row order, one a row at most. */
struct step_output {
    int row;
    struct sample_request sample;
    float *logits; /* NULL, or room for the vocabulary's logits before any edit */
    float *hidden; /* NULL, or room for the row after the final norm */
    struct sample_result result;
};

struct step {
    struct step_row *rows;
    struct step_span *spans;
    struct step_output *outputs;
    int row_count, span_count, output_count;
    int leaf_count; /* the last so many spans are leaves, if the back end takes `leaves` */
    bool cold;      /* a GPU sets it if it first had to record a step of this shape, so its time is not typical */

    /* The rest is for a back end that `overlaps`. */

    /* Another step is submitted before this one is awaited, and the last of such a run is not queued. A queued step
     * gives only its tokens. Its `hidden` rows stay on the device, for the next step's spans that name the same
     * addresses. */
    bool queued;
    double seconds; /* that the device spent on a queued step */
    /* The outputs' `sample` is read only by the await, so masks can be made while the step runs. Not if `queued`. */
    bool samples_late;
};

static inline int first_leaf(const struct step *step)
{
    return step->span_count - step->leaf_count;
}

static inline int first_leaf_row(const struct step *step)
{
    return step->row_count - step->leaf_count;
}
