/* What a model's files say about text. It never changes once it is open, so any number of threads may use it. */
#pragma once

#include "engine/engine.h"
#include "tokenizer/tokenizer.h"

enum { MAX_END_TOKENS = 8 };

struct model_text {
    struct tokenizer *tokenizer;
    struct buffer chat_template;        /* Jinja source; empty when the model has none */
    int32_t bos, eos;                   /* as the template's bos_token and eos_token; either may be NO_TOKEN */
    int32_t end_tokens[MAX_END_TOKENS]; /* each ends a reply */
    int end_token_count;
    struct sampling sampling; /* the model's own defaults; the seed is 0 */
    struct penalties penalties;
};

/* `path` is a GGUF file or a Hugging Face folder. No tensor is read, so this can run while the weights load. */
struct model_text *model_text_open(const char *path, struct error *err);
void model_text_close(struct model_text *text);

bool model_text_is_end(const struct model_text *text, int32_t token);

/* Appends the tokens of a raw completion's prompt: BOS if the model wants it, and control tokens where spelled. */
bool model_text_encode_raw(const struct model_text *text, struct str prompt, struct token_list *out, struct error *err);
