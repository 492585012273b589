/* A template's source as lexemes, with white space already handled as trim_blocks and lstrip_blocks ask. */
#pragma once

#include "base/sandbox.h"

enum lexeme_kind {
    LEXEME_END,
    LEXEME_DATA,      /* text between tags */
    LEXEME_PRINT,     /* {{ */
    LEXEME_STATEMENT, /* {% */
    LEXEME_CLOSE,     /* }} or %} */
    LEXEME_NAME,
    LEXEME_SYMBOL,
    LEXEME_NUMBER,
    LEXEME_STRING, /* its text has no quotes and no escapes */
};

struct lexeme {
    enum lexeme_kind kind;
    int line;
    struct str text;
};

/* The array ends with LEXEME_END, and does not point into `source`. */
const struct lexeme *lex_template(struct sandbox *sandbox, struct str source);
