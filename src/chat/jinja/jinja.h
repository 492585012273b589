/* The part of Jinja that chat templates use, set up as transformers sets it up. A template is untrusted: its memory
 * and its work are bounded. A parsed template never changes, so any number of threads may render it. */
#pragma once

#include "chat/jinja/value.h"

struct jinja;

/* A mistake is ERROR_INVALID, and the message gives its line. */
struct jinja *jinja_parse(struct str source, struct error *err);
void jinja_free(struct jinja *template);

/* The bytes that the first loop pass to print anything for a labelled dict printed. Empty if there was none. */
struct jinja_span {
    size_t start, end;
};

struct jinja_output {
    struct text text;
    struct jinja_span *spans; /* spans[label - 1], for each label from 1 to span_count */
    size_t span_count;
    struct sandbox sandbox; /* holds the rest */
};

/* Makes the template's variables, as a dict in `sandbox`. What they borrow must outlive the output. */
typedef struct dict *jinja_variables(struct sandbox *sandbox, const void *context);

/* Free the output even after a failure, which is ERROR_INVALID. */
bool jinja_render(const struct jinja *template, jinja_variables *variables, const void *context, size_t label_count,
                  struct jinja_output *output, struct error *err);
void jinja_output_free(struct jinja_output *output);
