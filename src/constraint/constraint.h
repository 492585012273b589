/* Constrained decoding: which tokens may come next, so that a reply is valid JSON or its tool calls are well formed. */
#pragma once

#include "chat/prompt.h"

enum tool_choice {
    TOOL_CHOICE_AUTO,     /* once a call begins, it names a declared tool and is well formed */
    TOOL_CHOICE_NONE,     /* no call begins */
    TOOL_CHOICE_REQUIRED, /* the reply is calls and nothing else */
};

/* What a request demands of its reply. Zero-initialised is the default. Reasoning is always free text. */
struct reply_format {
    enum tool_choice tool_choice;
    struct str tool_name;       /* if not empty, the only tool that may be called */
    bool single_call;           /* the reply ends after its first call */
    bool json;                  /* content is JSON: an object, or whatever `schema` says */
    struct json_object *schema; /* or NULL */
    bool strict;                /* refuse a keyword of `schema` that cannot be enforced, rather than relax it */
};

/* The vocabulary, arranged for making masks. Any number of threads may share it. */
struct token_index;

/* `logit_count` is the length of a mask in bits. `text` must outlive the index. */
struct token_index *token_index_new(const struct model_text *text, int logit_count);
void token_index_free(struct token_index *index);

/* Follows one generation. One thread at a time. */
struct constraint;

/* Keeps no pointer to anything but `index`. A demand that cannot be met is ERROR_INVALID, and the message names the
 * tool, the property and the keyword. Compiles the schemas, so call it off the engine thread. */
struct constraint *constraint_new(const struct token_index *index, const struct reply_format *format,
                                  const struct conversation *conversation, enum call_form call_form,
                                  enum reasoning_start reasoning, struct error *err);
void constraint_free(struct constraint *constraint);

/* For generation_callbacks.allowed: NULL while any token may come. Valid until the next call of either function. */
const uint32_t *constraint_allowed(struct constraint *constraint);

/* Give it every token of the reply, in order. After a token that was not allowed, nothing is constrained. */
void constraint_accept(struct constraint *constraint, int32_t token);
