/* A model whose logits are a hash of everything that a step reads through its page tables and state slots, so that a
 * wrong page, a stale state or a lost token changes every later result. It asserts the rules of backend/step.h. */
#pragma once

#include "model/model.h"

enum { FAKE_VOCABULARY = 96, FAKE_PAGE_BYTES = 4096, FAKE_STATE_BYTES = 16384 };

enum fake_flaw {
    FLAW_NONE,
    FLAW_ROW_COUNT,       /* steps of more than 16 rows round differently */
    FLAW_BATCH,           /* so do steps with several spans */
    FLAW_LATE_CHECKPOINT, /* a checkpoint holds the state at the end of its span */
    FLAW_DRAFT_COMMITTED, /* draft rows reach state_out */
    FLAW_SHORT_REPLAY,    /* the first log row is skipped */
    FLAW_LEAF_UNLOGGED,   /* a leaf that is kept leaves the wrong draft in the log */
    FLAW_SLOT_WRITE,      /* write_slot drops a bit */
};

struct fake_options {
    bool stateless; /* attention alone */
    bool device;    /* pretends that its pools are not in host memory */
    size_t memory;  /* 0 is 64 MiB */
    uint64_t weights;
    enum fake_flaw flaw;
    /* Called on the stepping thread before each step. False fails the step. */
    bool (*before_step)(void *context, const struct step *step);
    void *context;
};

struct model *fake_model_new(struct fake_options options);
void fake_model_free(struct model *model);

/* The logits that follow `tokens`, computed with no pages, slots or steps. */
void fake_model_logits(const struct fake_options *options, const int32_t *tokens, int count, float *logits);

/* Edits, mask, temperature and seed as in backend/sampling.h. The top-k, top-p and min-p filters are left out. */
struct sample_result fake_sample(const float *logits, const struct sample_request *request, int position);
