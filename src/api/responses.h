/* OpenAI's Responses API. */
#pragma once

#include "api/job.h"

extern const struct adapter responses_adapter;

/* GET and DELETE of /v1/responses/ID. */
void responses_handle_stored(struct exchange *exchange, void *api);

/* How the client knows a tool, which the model sees as a plain function. The strings are the request body's. */
struct tool_origin {
    struct str space, name; /* `space` is its namespace, or empty */
    bool custom;            /* takes free text, which the model passes as the argument CUSTOM_INPUT */
};

#define CUSTOM_INPUT "input"

struct responses_state {
    struct tool_origin *origins; /* one for each of the conversation's tools */
    size_t origin_capacity;
    size_t history_start; /* the first message after the instructions, which do not carry over */
    bool store;
    bool summary; /* the client shows reasoning only as a summary */
    int sequence_number;
};

void responses_read_request(struct job *job);
