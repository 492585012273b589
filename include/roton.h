/* Roton as a library: load a model, and chat or embed with it.
 *
 * Any number of threads may share a model, each with chats of its own; their replies run as one batch and share one
 * prefix cache. Text is UTF-8, and is copied. The library prints nothing and installs no signal handler.
 *
 * Later releases only add: functions, enumerators, and members at the end of a struct. */
#ifndef ROTON_H
#define ROTON_H

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

enum roton_status {
    ROTON_OK,
    ROTON_FAILED,    /* the machine, a file or the network */
    ROTON_INVALID,   /* an argument, or a conversation that the model's template refuses */
    ROTON_TOO_LONG,  /* the prompt does not fit the context */
    ROTON_NOT_FOUND, /* no such model */
    ROTON_BUSY,      /* the queue is full: try again later */
    ROTON_CANCELLED  /* the event handler asked to stop */
};

/* Such as "0.1.0". */
const char *roton_version(void);

/* Why this thread's latest failed call failed. */
const char *roton_last_error(void);

enum roton_log_level { ROTON_LOG_INFO, ROTON_LOG_WARNING, ROTON_LOG_ERROR };

/* Set it before opening a model. Any thread may call the handler. Lines never hold a prompt or a reply. */
void roton_set_log(void (*handler)(void *context, enum roton_log_level level, const char *line), void *context);

/* Zero and NULL are the defaults, so begin with `struct roton_options options = {.size = sizeof options}`. */
struct roton_options {
    size_t size;
    const char *backend;  /* "cpu", "cuda" or "vulkan"; by default a usable GPU, or else the CPU */
    const char *quantize; /* "q4" or "q8", for 16-bit weights; by default they stay as stored */
    int threads;
    int context;                     /* in tokens; by default the most that fit */
    int parallel;                    /* replies that run at once */
    size_t gpu_memory, cache_memory; /* caps in bytes */
    size_t cache_disk;               /* bytes of the prefix cache to keep on disk; by default none */
    const char *cache_dir;
    int image_tokens; /* larger images are scaled down to this; from 64 to 16,384, and by default 2,048 */
    int no_vision;    /* if not 0, the vision tower is left out */
};

struct roton_model;

/* `name` is a GGUF file, a Hugging Face folder, or a hub name, which is downloaded if need be. `options` may be NULL.
 */
enum roton_status roton_model_open(const char *name, const struct roton_options *options, struct roton_model **model);
/* Free its chats first. Takes NULL. */
void roton_model_close(struct roton_model *model);

/* In tokens. */
int roton_model_context(const struct roton_model *model);

bool roton_model_sees(const struct roton_model *model);

/* The values in a vector of an embedding model, and 0 for any other. */
int roton_model_dimensions(const struct roton_model *model);

/* Writes a vector for each text, one after another, with the bits that /v1/embeddings gives. Each has `dimensions`
 * values, or with 0 the model's own number. A text that is longer than the context is cut if `truncate`, and is
 * otherwise ROTON_TOO_LONG. */
enum roton_status roton_embed(struct roton_model *model, const char *const *texts, size_t count, int dimensions,
                              bool truncate, float *vectors);

/* With a reranker: writes how well each text answers the query, from 0 to 1. */
enum roton_status roton_rerank(struct roton_model *model, const char *query, const char *const *texts, size_t count,
                               bool truncate, float *scores);

/* A conversation, and how to reply to it. One thread at a time. */
struct roton_chat;

struct roton_chat *roton_chat_new(struct roton_model *model);
/* Takes NULL. */
void roton_chat_free(struct roton_chat *chat);

enum roton_role { ROTON_SYSTEM, ROTON_USER, ROTON_ASSISTANT };

enum roton_status roton_chat_add(struct roton_chat *chat, enum roton_role role, const char *text);
/* `parameters` is a JSON Schema, or NULL for none. */
enum roton_status roton_chat_add_tool(struct roton_chat *chat, const char *name, const char *description,
                                      const char *parameters);
/* Answers a ROTON_EVENT_CALL. */
enum roton_status roton_chat_add_result(struct roton_chat *chat, const char *call_id, const char *text);

/* Puts an image before the text of the last message or result, after any that it has. `file` holds a PNG, JPEG, WebP
 * or GIF file, and is copied. */
enum roton_status roton_chat_add_image(struct roton_chat *chat, const void *file, size_t size);

/* Until it is set, each is the model's own, unlimited or random. */
enum roton_setting {
    ROTON_TEMPERATURE, /* 0 is greedy */
    ROTON_TOP_K,       /* 0 is off */
    ROTON_TOP_P,
    ROTON_MIN_P,
    ROTON_SEED, /* a whole number from 0 to 2^53 */
    ROTON_MAX_TOKENS,
    ROTON_THINKING, /* 0 or 1 */
    ROTON_THINKING_BUDGET
};

enum roton_status roton_chat_set(struct roton_chat *chat, enum roton_setting setting, double value);

/* Holds the content of replies to a JSON Schema, or with NULL frees it again. A keyword that cannot be enforced makes
 * roton_chat_reply fail. */
enum roton_status roton_chat_set_schema(struct roton_chat *chat, const char *schema);

/* Ignore a kind that you do not know. */
enum roton_event_kind {
    ROTON_EVENT_WAITING,   /* nothing has come for a tenth of a second: a chance to stop */
    ROTON_EVENT_REASONING, /* `text` is more of it */
    ROTON_EVENT_CONTENT,   /* `text` is more of it */
    ROTON_EVENT_CALL,      /* a whole call: `text` is its arguments, as a JSON object */
    ROTON_EVENT_END        /* the last of a reply that succeeds */
};

/* Valid until the handler returns, or until the chat is next used. */
struct roton_event {
    enum roton_event_kind kind;
    const char *text; /* never NULL: whole characters, then a NUL */
    size_t length;
    const char *call_id, *tool; /* of a call */
    /* Of the end. */
    bool cut_short; /* by ROTON_MAX_TOKENS or the context */
    int prompt_tokens, cached_tokens, generated_tokens;
};

/* Returns false to stop the reply. It must not use the chat. */
typedef bool roton_event_handler(void *context, const struct roton_event *event);

/* Writes the assistant's next turn, and calls `handler` on this thread as it does. Only a reply that succeeds joins
 * the conversation. */
enum roton_status roton_chat_reply(struct roton_chat *chat, roton_event_handler *handler, void *context);

/* The same reply for a caller that would rather ask for events: begin, then call roton_chat_next until it fails or
 * gives ROTON_EVENT_END. It waits at most a tenth of a second. Meanwhile the chat refuses to be changed. */
enum roton_status roton_chat_begin(struct roton_chat *chat);
enum roton_status roton_chat_next(struct roton_chat *chat, const struct roton_event **event);
/* Drops the reply that is under way, if any. */
void roton_chat_cancel(struct roton_chat *chat);

#ifdef __cplusplus
}
#endif

#endif
