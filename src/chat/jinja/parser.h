/* What the parsers of statements and of expressions share. */
#pragma once

#include "chat/jinja/lexer.h"
#include "chat/jinja/syntax.h"

struct parser {
    struct sandbox *sandbox;
    const struct lexeme *next;
};

struct node *parser_node(struct parser *p, enum node_kind kind);
struct node *parser_constant(struct parser *p, struct value value);

/* Returns the list's new last node. */
static inline struct node *parser_link(struct node *last, struct node *next)
{
    last->next = next;
    return next;
}

/* `word` is a name or a symbol. */
bool parser_sees(const struct parser *p, const char *word);
bool parser_take(struct parser *p, const char *word);
void parser_expect(struct parser *p, const char *word);
struct str parser_expect_kind(struct parser *p, enum lexeme_kind kind, const char *description);

typedef struct node *parse_rule(struct parser *p);

/* From the loosest rule to the tightest. */
parse_rule parse_expression, parse_or, parse_postfix;

/* One element, or a tuple of them without brackets. */
struct node *parse_tuple(struct parser *p, parse_rule *element);

/* A filter's name and arguments, applied to `input`. */
struct node *parse_filter(struct parser *p, struct node *input);
