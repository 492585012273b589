/* The grammar of a whole reply: its reasoning, then its content or its tool calls. */
#pragma once

#include "constraint/constraint.h"
#include "constraint/grammar.h"

struct reply_rules {
    const struct reply_format *format;
    const struct conversation *conversation;
    enum call_form call_form;
    enum reasoning_start reasoning;
    bool guide_arguments; /* hold tools that are not strict to as much of their schemas as can be enforced */
};

/* Returns where the reply starts. */
label reply_grammar(struct grammar *g, const struct reply_rules *rules);
