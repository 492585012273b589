/* A model that is ready to reply: its weights on a running engine, its tokenizer and its chat template.
 * Any number of threads may use it. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "chat/prompt.h"
#include "engine/engine.h"

struct service_options {
    struct model_options model;
    struct engine_options engine;
};

struct duration_total {
    atomic_ullong microseconds, count;
};

/* Of the generations that have ended. The engine counts their tokens. */
struct service_totals {
    atomic_ullong cancelled, failed;
    struct duration_total queue, first_token, whole; /* of the others */
};

struct service {
    char *name; /* as replies and model lists show it */
    char *path;
    int64_t opened; /* Unix time */
    int context;
    struct model *model;
    struct model_text *text;
    struct engine *engine;
    struct prompt_renderer *renderer; /* NULL when the model cannot chat */
    struct error why_no_chat;
    pthread_mutex_t index_lock;
    struct token_index *token_index;
    struct service_totals totals;
    atomic_int open_replies;
};

/* `model` is a path or a hub name, which is downloaded if need be. */
struct service *service_open(const char *model, const struct service_options *options, struct error *err);
/* Every reply must have been freed. */
void service_close(struct service *service);

/* For constraints. Made on first use, which takes a moment with a large vocabulary. */
const struct token_index *service_token_index(struct service *service);

bool service_can_think(const struct service *service);

bool service_render(const struct service *service, const struct conversation *conversation, struct prompt *prompt,
                    struct error *err);

/* Has the engine compute a prefix while it is idle. Returns false if there is none, or it does not fit. */
bool service_prefill_idle(const struct service *service, const struct token_list *tokens);

/* The conversation ends with a reply just given. Has the engine compute it, while idle, as the next request will
 * render it: templates rewrite past replies. */
void service_expect_next_turn(const struct service *service, const struct conversation *conversation);
