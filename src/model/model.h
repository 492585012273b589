/* A model: the layers that a checkpoint describes, as programs on a back end. One thread at a time. */
#pragma once

#include <stdint.h>

#include "backend/backend.h"
#include "model/pooling.h"

enum quantize { QUANTIZE_NONE, QUANTIZE_Q4, QUANTIZE_Q8 };

struct model_options {
    struct backend_options backend;
    enum quantize quantize; /* applies to float weights */
    bool mtp;               /* loads the multi-token predictor too, if there is one that can run */
    const char *drafter;    /* the path of a block drafter or a smaller model to load in its place, or NULL */
    enum quantize drafter_quantize;
    bool keep_quantized;   /* on disk, so that the next start need not quantise */
    const char *cache_dir; /* where; NULL is the default */
    int context;           /* tokens to leave room for when the weights crowd a GPU; 0 is the usual */
    size_t host_memory;    /* plans for only this much main memory; 0 is what is free */
    bool spills;           /* for checks: whatever may stay in main memory without changing a bit does so */
    bool may_pool;         /* otherwise an embedder or a reranker is refused */
};

enum draft_model_kind { NO_DRAFT_MODEL, DRAFT_MODEL_WITHOUT_STATE, DRAFT_MODEL_WITH_STATE };

struct model {
    const char *family; /* such as "qwen3.5" */
    int vocabulary;     /* the number of logits, padding included */
    int hidden;         /* the width of an output's `hidden` */
    int embedding_width;
    bool grid_positions; /* RoPE tells an image's rows and columns apart */
    int max_context;
    int64_t parameters;
    uint64_t fingerprint[2]; /* differs between different weights, settings or quantisation; ignores the path */
    struct backend *backend;
    enum model_task task;
    struct pooling *pooling; /* NULL for a model that generates */
    bool has_drafter;        /* the back end has a PROGRAM_DRAFT */
    enum draft_model_kind draft_model;
    struct block_drafting *blocks;   /* NULL unless the drafter guesses a block at once */
    struct description *description; /* kept while the back end reads experts or a table from the file; or NULL */
};

/* Whether it has MTP or a draft model, which both guess one token a step. */
static inline bool model_drafts_stepwise(const struct model *model)
{
    return model->has_drafter && !model->blocks;
}

/* `path` is a GGUF file or a Hugging Face folder. Call the back end's `reserve` before the first step. */
struct model *model_load(const char *path, const struct model_options *options, struct error *err);
void model_free(struct model *model);

/* A step of the model, under the rules in backend.h. */
void model_encode(struct model *model, struct step *step);
bool model_submit(struct model *model, struct error *err);
bool model_await(struct model *model, struct error *err);

/* The three in turn. */
bool model_run(struct model *model, struct step *step, struct error *err);
/* Likewise, a step of its drafter. */
bool model_run_drafter(struct model *model, struct step *step, struct error *err);
/* Only encodes and submits one. */
bool model_queue_drafter(struct model *model, struct step *step, struct error *err);
