#include "chat/jinja/parser.h"

static struct node *parse_body(struct parser *p);

static void close_tag(struct parser *p)
{
    parser_expect_kind(p, LEXEME_CLOSE, "the end of the tag");
}

/* The end of an opening tag, its body, and the tag that ends it. */
static struct node *parse_block(struct parser *p, const char *end)
{
    struct node *body = parse_body(p);
    parser_expect(p, end);
    return body;
}

static struct node *parse_branch(struct parser *p, bool conditional)
{
    struct node *branch = parser_node(p, NODE_BRANCH);
    branch->condition = conditional ? parse_tuple(p, parse_expression) : NULL;
    branch->body = parse_body(p);
    return branch;
}

static struct node *parse_if(struct parser *p)
{
    struct node *node = parser_node(p, NODE_IF), *last = node->items = parse_branch(p, true);
    while (parser_take(p, "elif"))
        last = parser_link(last, parse_branch(p, true));
    if (parser_take(p, "else"))
        last->next = parse_branch(p, false);
    parser_expect(p, "endif");
    return node;
}

static struct node *parse_for(struct parser *p)
{
    struct node *node = parser_node(p, NODE_FOR);
    node->left = parse_tuple(p, parse_postfix);
    parser_expect(p, "in");
    node->right = parse_tuple(p, parse_or);
    if (parser_take(p, "if"))
        node->condition = parse_expression(p);
    node->body = parse_body(p);
    if (parser_take(p, "else"))
        node->otherwise = parse_body(p);
    parser_expect(p, "endfor");
    return node;
}

/* A block's output as a value, through the filters that its opening tag lists. */
static struct node *parse_capture(struct parser *p, bool filtered, const char *end)
{
    struct node *capture = parser_node(p, NODE_CAPTURE), *value = filtered ? parse_filter(p, capture) : capture;
    while (parser_take(p, "|"))
        value = parse_filter(p, value);
    capture->body = parse_block(p, end);
    return value;
}

static struct node *parse_set(struct parser *p)
{
    struct node *node = parser_node(p, NODE_SET);
    node->left = parse_tuple(p, parse_postfix);
    node->right = parser_take(p, "=") ? parse_tuple(p, parse_expression) : parse_capture(p, false, "endset");
    return node;
}

static struct node *parse_macro(struct parser *p)
{
    struct node *node = parser_node(p, NODE_MACRO);
    node->name = parser_expect_kind(p, LEXEME_NAME, "the macro's name");
    parser_expect(p, "(");
    for (struct node **link = &node->items; !parser_take(p, ")"); link = &(*link)->next) {
        *link = parser_node(p, NODE_NAME);
        (*link)->name = parser_expect_kind(p, LEXEME_NAME, "a parameter");
        if (parser_take(p, "="))
            (*link)->right = parse_expression(p);
        if (!parser_sees(p, ")"))
            parser_expect(p, ",");
    }
    node->body = parse_block(p, "endmacro");
    return node;
}

static struct node *printed(struct parser *p, struct node *value)
{
    struct node *node = parser_node(p, NODE_PRINT);
    node->line = value->line;
    node->right = value;
    return node;
}

/* NULL at a word that continues or ends an outer statement. */
static struct node *parse_statement(struct parser *p)
{
    if (parser_take(p, "if"))
        return parse_if(p);
    if (parser_take(p, "for"))
        return parse_for(p);
    if (parser_take(p, "set"))
        return parse_set(p);
    if (parser_take(p, "macro"))
        return parse_macro(p);
    if (parser_take(p, "filter"))
        return printed(p, parse_capture(p, true, "endfilter"));
    if (parser_take(p, "generation")) /* marks the assistant's text for training */
        return printed(p, parse_capture(p, false, "endgeneration"));
    if (parser_take(p, "break"))
        return parser_node(p, NODE_BREAK);
    if (parser_take(p, "continue"))
        return parser_node(p, NODE_CONTINUE);
    return NULL;
}

/* Stops at the end, or inside the first tag that begins no statement. */
static struct node *parse_statements(struct parser *p)
{
    struct node *first = NULL;
    for (struct node **link = &first; p->next->kind != LEXEME_END; link = &(*link)->next) {
        const struct lexeme *opener = p->next++;
        if (opener->kind == LEXEME_DATA) {
            *link = printed(p, parser_constant(p, value_string(text_markup(p->sandbox, opener->text))));
            continue;
        }
        *link = opener->kind == LEXEME_PRINT ? printed(p, parse_tuple(p, parse_expression)) : parse_statement(p);
        if (!*link)
            break;
        close_tag(p);
    }
    return first;
}

static struct node *parse_body(struct parser *p)
{
    close_tag(p);
    sandbox_enter(p->sandbox);
    struct node *body = parse_statements(p);
    sandbox_leave(p->sandbox);
    return body;
}

const struct node *parse_template(struct sandbox *sandbox, struct str source)
{
    struct parser parser = {sandbox, lex_template(sandbox, source)};
    struct node *statements = parse_statements(&parser);
    parser_expect_kind(&parser, LEXEME_END, "a statement that is supported");
    return statements;
}
