/* The engine: one thread that owns a model and serves many generations at once by continuous batching. Tokens in,
 * tokens out. Every function here may be called from any thread. See docs/scheduler.md. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "backend/sampling.h"
#include "base/error.h"
#include "cache/usage.h"
#include "engine/drafter.h"
#include "model/model.h"

#define ENGINE_SIZE_AUTO SIZE_MAX

enum draft_method { DRAFT_AUTO, DRAFT_OFF, DRAFT_LOOKUP, DRAFT_MTP, DRAFT_BLOCKS };

/* Speculation changes speed only, never a reply. */
struct draft_options {
    enum draft_method method;
    int depth;             /* a fixed number of draft tokens, for measuring; 0 lets the controller choose */
    struct drafter *other; /* one more drafter, for checks; or NULL */
    int leaves;            /* with `depth`, a fixed number of leaves in a step, which otherwise has none */
};

/* Whether to load the model with its own drafter. */
static inline bool drafts_want_mtp(struct draft_options drafts)
{
    return drafts.method == DRAFT_AUTO || drafts.method == DRAFT_MTP;
}

struct image;
struct vision;

struct engine_options {
    int context;  /* 0 is the largest that fits */
    int parallel; /* generations that run at once; 0 is the default */
    int queue;    /* generations that may wait beyond those; 0 is the default */
    /* The prefix cache's budgets in main memory and on disk, or ENGINE_SIZE_AUTO. No memory turns both off. */
    size_t cache_memory, cache_disk;
    const char *cache_dir; /* NULL is the default */
    struct draft_options drafts;
    struct vision *vision; /* or NULL. It must outlive the engine */
    /* A model's share among several; 0 is all that is free. The first is for the KV cache, states and log rows. The
     * second is the main memory that a GPU's prefix cache is planned from. */
    size_t pool_memory, host_memory;
    /* Caps on the KV cache, so that checks and tests can fill it quickly. 0 is no cap. */
    int max_pages, max_checkpoints;
    /* Aborts when a numbered invariant of docs/scheduler.md or docs/cache.md is broken. Slow, and only in a build with
     * ROTON_TESTS, where setting ROTON_CHECK_INVARIANTS in the environment does the same. */
    bool check_invariants;
};

struct penalties {
    float presence, frequency; /* over the reply's tokens; 0 is off */
    float repetition;          /* over the prompt's too; 1 is off */
    int window;                /* `repetition` counts only this many of the latest tokens; 0 is all */
};

struct logit_bias {
    int32_t token;
    float bias;
};

enum generation_end {
    GENERATION_STOPPED, /* on_token said so */
    GENERATION_LENGTH,  /* max_tokens, or the end of the context */
    GENERATION_CANCELLED,
    GENERATION_FAILED,
};

struct generation_report {
    enum generation_end end;
    int prompt_tokens, cached_tokens, generated_tokens;
    int drafted_tokens, accepted_tokens;
    double queue_seconds, first_token_seconds, total_seconds; /* each counted from engine_submit */
    struct error error;                                       /* when it failed */
};

/* Called on the engine thread, so each must be quick and never block. */
struct generation_callbacks {
    /* The tokens that may come next, as in sample_request, or NULL for any. The mask must stay valid until the next
     * callback of this generation. It may be asked twice for one token. The callback itself may be NULL. */
    const uint32_t *(*allowed)(void *context);
    /* Returns false to end the generation: the engine knows no end-of-turn token. */
    bool (*on_token)(void *context, const struct sample_result *token);
    /* The last call, made exactly once. */
    void (*on_end)(void *context, const struct generation_report *report);
    /* For a request with images, once none of them can turn out to be damaged. May be NULL. */
    void (*on_images_sound)(void *context);
};

/* A prompt position that a later request is likely to share. A recurrent model saves a checkpoint there. */
struct resume_point {
    int position;
    enum resume_kind {
        RESUME_SYSTEM,  /* after the system prompt and tools */
        RESUME_MESSAGE, /* between two messages */
        RESUME_REPLY,   /* before the header of the reply now being asked for */
    } kind;
};

/* engine_submit copies all of it but `scores`. */
struct generation_request {
    const int32_t *tokens;
    int token_count;
    struct image *const *images; /* for which its image tokens stand, in turn */
    int image_count;
    const struct resume_point *resume_points; /* ascending */
    int resume_point_count;
    int max_tokens; /* clamped to the room left */
    struct sampling sampling;
    struct penalties penalties;
    const struct logit_bias *biases;
    int bias_count;
    bool logprobs;
    int top_logprobs;
    /* NULL, or room for [token_count][1 + top_logprobs], which must last until on_end. Each prompt token but the first
     * gets its log-probability there, and then the likeliest tokens for its place, before any callback. */
    struct token_logprob *scores;
    const struct generation_callbacks *callbacks;
    void *context;
};

struct engine_stats {
    /* Current values. A preempted generation counts as waiting. */
    int running, waiting, idle_prompts;
    int parallel; /* the most that run at once */
    struct cache_usage cache;
    /* Totals since the start. A prompt is counted when its generation first runs. */
    uint64_t prompt_tokens, cached_tokens, generated_tokens;
    uint64_t computed_tokens; /* prompt tokens prefilled for requests, and again after a preemption */
    uint64_t idle_tokens;     /* tokens prefilled for engine_prefill_idle */
    uint64_t drafted_tokens, accepted_tokens;
    uint64_t decoded_images, encoded_images;
    uint64_t steps, preemptions;
    double busy_seconds;
};

struct engine;

/* Plans memory and starts the thread. The model must outlive the engine. */
struct engine *engine_start(struct model *model, const struct engine_options *options, struct error *err);
/* Cancels what is running, writes out the cache and frees the engine. */
void engine_stop(struct engine *engine);

int engine_context(const struct engine *engine);
/* By the time of a generation's on_end, the figures include it. */
struct engine_stats engine_stats(struct engine *engine);

/* True, for good, once the device cannot run a step at all, as after a sticky CUDA error. Only a new process recovers.
 * It is true before the on_end of the first generation that fails so. The others fail too, and new ones are refused
 * with ERROR_BUSY. `why` may be NULL. */
bool engine_failed(const struct engine *engine, struct error *why);

/* Returns the generation's id, or 0 with ERROR_TOO_LONG, ERROR_BUSY or ERROR_INVALID and no callback.
 * Callbacks may begin before it returns. */
uint64_t engine_submit(struct engine *engine, const struct generation_request *request, struct error *err);

/* Both ignore an id that has ended. Holding is backpressure for a client that reads too slowly: a held generation is
 * left out of every step until it is released, and is the first to be preempted. */
void engine_cancel(struct engine *engine, uint64_t id);
void engine_hold(struct engine *engine, uint64_t id, bool held);

/* Prefills and caches a prompt that is expected later, whenever no request has work to do. */
void engine_prefill_idle(struct engine *engine, const int32_t *tokens, int token_count, struct image *const *images,
                         int image_count);
