#include <stdlib.h>

#include "chat/jinja/builtins.h"
#include "chat/jinja/parser.h"

struct node *parser_node(struct parser *p, enum node_kind kind)
{
    struct node *node = sandbox_alloc(p->sandbox, 1, sizeof *node);
    node->kind = kind;
    node->line = p->next->line;
    return node;
}

struct node *parser_constant(struct parser *p, struct value value)
{
    struct node *node = parser_node(p, NODE_CONSTANT);
    node->constant = value;
    return node;
}

static struct node *joined(struct parser *p, enum node_kind kind, struct node *left, struct node *right)
{
    struct node *node = parser_node(p, kind);
    node->left = left;
    node->right = right;
    return node;
}

static struct node *operated(struct parser *p, enum operation operation, struct node *left, struct node *right)
{
    struct node *node = joined(p, NODE_OPERATOR, left, right);
    node->operation = operation;
    return node;
}

__attribute__((noreturn)) static void expected(struct parser *p, const char *description)
{
    struct str found = p->next->kind == LEXEME_DATA ? STR("text") : p->next->text;
    sandbox_fail(p->sandbox, "line %d: expected %s, not %.*s", p->next->line, description, STR_ARGS(found));
}

bool parser_sees(const struct parser *p, const char *word)
{
    return (p->next->kind == LEXEME_NAME || p->next->kind == LEXEME_SYMBOL) && str_equal(p->next->text, str_from(word));
}

bool parser_take(struct parser *p, const char *word)
{
    bool seen = parser_sees(p, word);
    p->next += seen;
    return seen;
}

void parser_expect(struct parser *p, const char *word)
{
    if (!parser_take(p, word))
        expected(p, word);
}

struct str parser_expect_kind(struct parser *p, enum lexeme_kind kind, const char *description)
{
    if (p->next->kind != kind)
        expected(p, description);
    return p->next++->text;
}

static struct node *nested(struct parser *p, parse_rule *rule)
{
    sandbox_enter(p->sandbox);
    struct node *node = rule(p);
    sandbox_leave(p->sandbox);
    return node;
}

/* Elements with commas between, up to `closer`. An element may be several linked nodes. */
static struct node *parse_items(struct parser *p, parse_rule *element, const char *closer)
{
    struct node *first = NULL, **link = &first;
    while (!parser_take(p, closer)) {
        for (*link = element(p); *link;)
            link = &(*link)->next;
        if (!parser_sees(p, closer))
            parser_expect(p, ",");
    }
    return first;
}

static struct node *parse_pair(struct parser *p)
{
    struct node *key = parse_expression(p);
    parser_expect(p, ":");
    key->next = parse_expression(p);
    return key;
}

static struct node *parse_argument(struct parser *p)
{
    struct str keyword = {0};
    if (p->next->kind == LEXEME_NAME && parser_sees(&(struct parser){.next = p->next + 1}, "=")) {
        keyword = p->next->text;
        p->next += 2;
    }
    struct node *argument = parse_expression(p);
    argument->keyword = keyword;
    return argument;
}

static struct node *parse_number(struct parser *p)
{
    struct buffer *digits = &p->sandbox->scratch;
    buffer_truncate(digits, 0);
    struct str text = p->next++->text;
    for (size_t i = 0; i < text.length; i++)
        if (text.data[i] != '_')
            buffer_append_char(digits, text.data[i]);
    bool real = strpbrk(digits->data, ".eE");
    return parser_constant(p,
                           real ? value_float(strtod(digits->data, NULL)) : value_int(strtoll(digits->data, NULL, 10)));
}

static struct node *parse_string(struct parser *p)
{
    struct text text = {0};
    while (p->next->kind == LEXEME_STRING)
        text_append(p->sandbox, &text, text_markup(p->sandbox, p->next++->text));
    text.store = NULL; /* threads share the template, so nothing may grow into it */
    return parser_constant(p, value_string(text));
}

static struct node *parse_container(struct parser *p, enum node_kind kind, parse_rule *element, const char *closer)
{
    struct node *node = parser_node(p, kind);
    node->items = parse_items(p, element, closer);
    return node;
}

static struct node *parse_primary(struct parser *p)
{
    if (p->next->kind == LEXEME_NUMBER)
        return parse_number(p);
    if (p->next->kind == LEXEME_STRING)
        return parse_string(p);
    if (parser_take(p, "true") || parser_take(p, "True"))
        return parser_constant(p, value_bool(true));
    if (parser_take(p, "false") || parser_take(p, "False"))
        return parser_constant(p, value_bool(false));
    if (parser_take(p, "none") || parser_take(p, "None"))
        return parser_constant(p, value_none());
    if (parser_take(p, "["))
        return parse_container(p, NODE_LIST, parse_expression, "]");
    if (parser_take(p, "{"))
        return parse_container(p, NODE_DICT, parse_pair, "}");
    if (parser_take(p, "(")) {
        struct node *node = parser_sees(p, ")") ? parser_node(p, NODE_TUPLE) : parse_tuple(p, parse_expression);
        parser_expect(p, ")");
        return node;
    }
    struct node *node = parser_node(p, NODE_NAME);
    node->name = parser_expect_kind(p, LEXEME_NAME, "an expression");
    return node;
}

static struct node *parse_bound(struct parser *p)
{
    return parser_sees(p, ":") || parser_sees(p, "]") ? parser_constant(p, value_none()) : parse_expression(p);
}

static struct node *parse_subscript(struct parser *p, struct node *object)
{
    struct node *node = joined(p, NODE_ITEM, object, parse_bound(p));
    if (parser_take(p, ":")) {
        node->kind = NODE_SLICE;
        node->items = node->right;
        node->items->next = parse_bound(p);
        parser_take(p, ":");
        node->items->next->next = parse_bound(p);
    }
    parser_expect(p, "]");
    return node;
}

struct node *parse_postfix(struct parser *p)
{
    for (struct node *node = parse_primary(p);;) {
        if (parser_take(p, "[")) {
            node = parse_subscript(p, node);
        } else if (parser_take(p, "(")) {
            node = joined(p, NODE_CALL, node, NULL);
            node->items = parse_items(p, parse_argument, ")");
        } else if (!parser_take(p, ".")) {
            return node;
        } else if (p->next->kind == LEXEME_NUMBER) {
            node = joined(p, NODE_ITEM, node, parse_number(p));
        } else {
            node = joined(p, NODE_ATTRIBUTE, node, NULL);
            node->name = parser_expect_kind(p, LEXEME_NAME, "an attribute");
        }
    }
}

static struct node *parse_application(struct parser *p, struct node *input, const struct builtin *(*find)(struct str))
{
    struct node *node = joined(p, NODE_FILTER, input, NULL);
    node->name = parser_expect_kind(p, LEXEME_NAME, "the name of a filter or a test");
    node->builtin = find(node->name);
    if (parser_take(p, "("))
        node->items = parse_items(p, parse_argument, ")");
    return node;
}

struct node *parse_filter(struct parser *p, struct node *input)
{
    return parse_application(p, input, find_filter);
}

static bool sees_bare_argument(const struct parser *p)
{
    if (p->next->kind == LEXEME_NAME)
        return !parser_sees(p, "else") && !parser_sees(p, "or") && !parser_sees(p, "and") && !parser_sees(p, "if");
    return p->next->kind == LEXEME_NUMBER || p->next->kind == LEXEME_STRING || parser_sees(p, "[");
}

static struct node *parse_test(struct parser *p, struct node *input)
{
    bool negated = parser_take(p, "not");
    struct node *node = parse_application(p, input, find_test);
    if (!node->items && sees_bare_argument(p))
        node->items = nested(p, parse_postfix);
    return negated ? joined(p, NODE_NOT, node, NULL) : node;
}

static struct node *parse_signed(struct parser *p)
{
    if (!parser_sees(p, "-") && !parser_sees(p, "+"))
        return parse_postfix(p);
    struct node *sign = parser_constant(p, value_int(p->next++->text.data[0] == '-' ? -1 : 1));
    return operated(p, OPERATION_MULTIPLY, sign, nested(p, parse_signed));
}

static struct node *parse_filtered(struct parser *p)
{
    for (struct node *node = parse_signed(p);;) {
        if (parser_take(p, "|"))
            node = parse_filter(p, node);
        else if (parser_take(p, "is"))
            node = parse_test(p, node);
        else
            return node;
    }
}

enum precedence { COMPARISON, SUM, CONCATENATION, PRODUCT, POWER, OPERAND };

static bool take_operator(struct parser *p, enum precedence precedence, enum operation *operation)
{
    static const struct {
        const char *word;
        enum precedence precedence;
    } operators[OPERATION_COUNT] = {
        [OPERATION_EQUAL] = {"==", COMPARISON},
        [OPERATION_UNEQUAL] = {"!=", COMPARISON},
        [OPERATION_LESS] = {"<", COMPARISON},
        [OPERATION_AT_MOST] = {"<=", COMPARISON},
        [OPERATION_GREATER] = {">", COMPARISON},
        [OPERATION_AT_LEAST] = {">=", COMPARISON},
        [OPERATION_IN] = {"in", COMPARISON},
        [OPERATION_NOT_IN] = {"not", COMPARISON},
        [OPERATION_ADD] = {"+", SUM},
        [OPERATION_SUBTRACT] = {"-", SUM},
        [OPERATION_JOIN] = {"~", CONCATENATION},
        [OPERATION_MULTIPLY] = {"*", PRODUCT},
        [OPERATION_DIVIDE] = {"/", PRODUCT},
        [OPERATION_FLOOR_DIVIDE] = {"//", PRODUCT},
        [OPERATION_MODULO] = {"%", PRODUCT},
        [OPERATION_POWER] = {"**", POWER},
    };
    for (*operation = 0; *operation < OPERATION_COUNT; ++*operation) {
        if (operators[*operation].precedence != precedence || !parser_take(p, operators[*operation].word))
            continue;
        if (*operation == OPERATION_NOT_IN)
            parser_expect(p, "in");
        return true;
    }
    return false;
}

static struct node *parse_binary(struct parser *p, enum precedence precedence)
{
    if (precedence == OPERAND)
        return parse_filtered(p);
    struct node *node = parse_binary(p, precedence + 1), *previous = NULL;
    for (enum operation operation; take_operator(p, precedence, &operation);) {
        struct node *right = parse_binary(p, precedence + 1);
        if (precedence == COMPARISON && previous) /* a < b < c */
            node = joined(p, NODE_AND, node, operated(p, operation, previous, right));
        else
            node = operated(p, operation, node, right);
        previous = right;
    }
    return node;
}

static struct node *parse_not(struct parser *p)
{
    return parser_take(p, "not") ? joined(p, NODE_NOT, nested(p, parse_not), NULL) : parse_binary(p, COMPARISON);
}

static struct node *parse_and(struct parser *p)
{
    struct node *node = parse_not(p);
    while (parser_take(p, "and"))
        node = joined(p, NODE_AND, node, parse_not(p));
    return node;
}

struct node *parse_or(struct parser *p)
{
    struct node *node = nested(p, parse_and);
    while (parser_take(p, "or"))
        node = joined(p, NODE_OR, node, nested(p, parse_and));
    return node;
}

struct node *parse_expression(struct parser *p)
{
    struct node *node = parse_or(p);
    while (parser_take(p, "if")) {
        node = joined(p, NODE_CONDITIONAL, node, NULL);
        node->condition = parse_or(p);
        if (parser_take(p, "else"))
            node->right = nested(p, parse_expression);
    }
    return node;
}

struct node *parse_tuple(struct parser *p, parse_rule *element)
{
    struct node *first = element(p), *last = first;
    if (!parser_sees(p, ","))
        return first;
    while (parser_take(p, ",") && !parser_sees(p, ")") && p->next->kind != LEXEME_CLOSE)
        last = parser_link(last, element(p));
    struct node *tuple = parser_node(p, NODE_TUPLE);
    tuple->items = first;
    return tuple;
}
