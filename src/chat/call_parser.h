/* Reads one tool call, in the Qwen3.5 or the Hermes form, while it is being written. */
#pragma once

#include "chat/conversation.h"

#define CALL_OPEN_TAG STR("<tool_call>")

enum call_status {
    CALL_UNDECIDED, /* too little text to say */
    CALL_ABSENT,    /* the tag begins no call */
    CALL_OPEN,      /* `name` is known, and `arguments` may grow */
    CALL_CLOSED,    /* the call took `at` bytes */
};

/* Set `conversation`, whose tools type the arguments, and zero the rest. */
struct call_parser {
    const struct conversation *conversation;
    struct buffer name;
    struct buffer arguments; /* JSON text, only ever appended to */
    bool complete;           /* `arguments` has been closed */
    size_t at;

    /* Private. */
    int state;
    struct json_object *parameters;
    unsigned value_types;
    size_t value_start;
    int depth;
    bool in_string, escaped;
};

/* `text` is valid UTF-8 that begins at the opening tag. Each call passes all of it so far. */
enum call_status call_parser_read(struct call_parser *parser, struct str text);

/* Frees what it holds, and makes it ready for another call. */
void call_parser_reset(struct call_parser *parser);
