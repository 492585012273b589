/* One generation, or one prompt to prefill while idle, from its arrival to its end. */
#pragma once

#include <sys/queue.h>

#include "base/alloc.h"
#include "engine/checkpoint_plan.h"
#include "engine/edits.h"
#include "engine/images.h"
#include "engine/lookup.h"
#include "engine/plan.h"
#include "engine/scores.h"

enum sequence_phase {
    SEQUENCE_WAITING, /* not admitted yet, waiting for its leader, or preempted */
    SEQUENCE_LOADING, /* admitted; its cached prefix is being copied to the device */
    SEQUENCE_RUNNING,
};

/* The draft tokens that the next step verifies: a trunk, in which each follows the last, and any leaves. A leaf is a
 * runner-up for one of those tokens, and nothing follows it. */
struct draft {
    struct drafter *drafter;
    int32_t tokens[MAX_DRAFTS];
    const struct step_output *guesses[MAX_DRAFTS]; /* NULL, or as a row's `guess` until `tokens` are collected */
    int count;
    int record; /* the first log row that receives their inputs */
    bool ranked;
    int32_t runners_up[MAX_DRAFTS][MAX_RUNNERS_UP];
    struct draft_leaf {
        int depth, rank; /* its place in `runners_up` */
    } leaves[MAX_STEP_LEAVES];
    int leaf_count;
};

static inline int draft_row_count(const struct draft *draft)
{
    return draft->count + draft->leaf_count;
}

static inline int32_t draft_leaf_token(const struct draft *draft, int leaf)
{
    return draft->runners_up[draft->leaves[leaf].depth][draft->leaves[leaf].rank];
}

struct sequence {
    uint64_t id;
    int32_t *tokens; /* the prompt, then the reply so far */
    int32_t *keys;   /* by which the prefix cache knows them: the same array, unless there are images */
    int length, max_length;
    struct sequence_images images;
    bool images_sound;
    struct sample_request sample; /* without edits and mask */
    struct edits edits;
    struct scores scores;
    struct checkpoint_plan checkpoints;
    const struct generation_callbacks *callbacks; /* NULL for idle prefill */
    void *context;

    enum sequence_phase phase;
    struct page_table *page_table;      /* NULL while it is waiting */
    const struct page_table_view *view; /* of `page_table` */
    bool held, has_run;
    struct sequence *leader; /* an earlier sequence that will prefill their first `shared` tokens, or NULL */
    int shared;

    struct draft draft;
    int replay, replay_count; /* the log rows of accepted drafts that its recurrent state does not include yet */
    struct lookup lookup;
    struct draft_acceptance acceptance;
    struct acceptance runners_up[MAX_RUNNERS_UP]; /* how often each was right, where a draft was wrong */
    uint32_t *draft_mask;                         /* room for a copy of a mask */
    size_t mask_bytes;

    double arrival;
    struct generation_report report;
    TAILQ_ENTRY(sequence) link;
};

TAILQ_HEAD(sequence_list, sequence);

/* Checks the request. One with no callbacks is for idle prefill. */
struct sequence *sequence_new(const struct generation_request *request, const struct engine_plan *plan, int vocabulary,
                              struct error *err);
void sequence_free(struct sequence *sequence);

static inline bool sequence_is_idle(const struct sequence *sequence)
{
    return !sequence->callbacks;
}

/* The most tokens that may come from the cache. A request must run its last token, to get logits, and any whose logits
 * give a score that it lacks. */
static inline int sequence_reusable(const struct sequence *sequence)
{
    if (scores_are_pending(&sequence->scores))
        return sequence->scores.known - 1;
    return sequence->length - !sequence_is_idle(sequence);
}

/* The tokens that have been run. */
static inline int sequence_position(const struct sequence *sequence)
{
    return sequence->phase == SEQUENCE_RUNNING ? sequence->view->position : 0;
}

static inline int sequence_rows_left(const struct sequence *sequence)
{
    return sequence->length - sequence_position(sequence);
}

/* Those of them that can run now, without waiting for an image. */
static inline int sequence_rows_ready(const struct sequence *sequence)
{
    return MIN(sequence->length, sequence->images.stop) - sequence_position(sequence);
}

/* For a span that starts at `position`. */
static inline const int32_t *sequence_rope_positions(const struct sequence *sequence, int position)
{
    return sequence->images.rope_positions ? sequence->images.rope_positions + position * ROPE_STREAMS : NULL;
}

/* The positions that a block drafter writes in this step, which need pages too. */
static inline int sequence_block_rows(const struct sequence *sequence)
{
    int wanted = sequence->draft.count ? sequence->draft.drafter->block_rows : 0;
    return MIN(wanted, sequence->max_length - sequence->length);
}

static inline bool sequence_is_decoding(const struct sequence *sequence)
{
    return sequence->report.generated_tokens && sequence_rows_left(sequence) == 1;
}

/* The span of a running sequence's next `rows` tokens. The caller sets the log rows to record, if any. */
struct step_span sequence_span(const struct sequence *sequence, int rows);
