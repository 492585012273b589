/* One answer to a prompt, as far as it has been read. */
#pragma once

#include "base/entropy.h"
#include "chat/output_parser.h"

struct part {
    enum part_kind kind;
    struct random_id id;
    struct buffer name;              /* of a call's tool */
    struct buffer text;              /* for a call, its arguments as JSON */
    bool complete;                   /* false while it is being written, and for a call that was cut short */
    size_t first_token, token_count; /* its share of the choice's tokens */
};

enum finish { FINISH_NONE, FINISH_TURN, FINISH_CALLS, FINISH_STOP_STRING, FINISH_LENGTH };

/* Zero-initialised is empty. */
struct choice {
    struct part *parts;
    size_t part_count, part_capacity;
    struct sample_result *tokens; /* when log-probabilities were asked for: all but the end of turn */
    size_t token_count, token_capacity;
    size_t tokens_placed; /* those that parts have taken; the rest have yielded no text so far */
    enum finish finish;
    struct str stop_string;
};

/* Takes in one of the parser's events. The result is valid until the next. */
const struct part *choice_add_output(struct choice *choice, enum output_event event, enum part_kind kind,
                                     struct str text);
void choice_free(struct choice *choice);

/* Appends the text of every part of one kind. */
void choice_join(const struct choice *choice, enum part_kind kind, struct buffer *out);

size_t choice_count_parts(const struct choice *choice, enum part_kind kind);

/* Appends a call's arguments as a JSON object that is sure to be valid: an empty one if they were cut short. */
void part_write_arguments(const struct part *call, struct buffer *out);

/* Adds the choice as the assistant's turn. */
void choice_add_to_conversation(const struct choice *choice, struct conversation *conversation);
