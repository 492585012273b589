#include "chat/call_parser.h"

#include "base/json_write.h"
#include "chat/argument.h"
#include "chat/json_repair.h"
#include "chat/scan.h"

#define CALL_CLOSE_TAG STR("</tool_call>")
#define PARAMETER_TAG STR("<parameter=")
#define FUNCTION_CLOSE_TAG STR("</function>")
#define VALUE_END STR("\n</parameter>\n")

enum { MAX_NAME = 256 };

enum state {
    HEADER,
    /* The Qwen3.5 form. */
    BETWEEN_PARAMETERS,
    VALUE_START,
    VALUE_HELD,   /* its type shows only at its end */
    VALUE_STRING, /* passed on as it comes */
    /* The Hermes form. */
    JSON_HELD, /* members in an unusual order: read once the object has ended */
    JSON_ARGUMENTS,
    JSON_REST,

    TAIL,
    CLOSED,
    ABSENT,
};

/* Each step returns the next state. Returning the same one means that it needs more text. */

static bool take_name(struct scan *s, char terminator, struct str *name)
{
    for (size_t end = s->at; end - s->at <= MAX_NAME; end++) {
        if (end == s->text.length) {
            s->starved = true;
            return false;
        }
        char c = s->text.data[end];
        if (c == terminator) {
            *name = str_slice(s->text, s->at, end);
            s->at = end + 1;
            return name->length > 0;
        }
        if (c == '\n' || c == '<' || c == '\\')
            break;
    }
    return false;
}

static void set_name(struct call_parser *p, struct str name)
{
    buffer_append_str(&p->name, name);
    const struct tool *tool = conversation_find_tool(p->conversation, name);
    p->parameters = tool ? tool->parameters : NULL;
}

static bool take_key(struct scan *s, struct str key)
{
    return scan_take_after_space(s, key) && scan_take_after_space(s, STR(":"));
}

/* The cursor is past the opening brace. */
static enum state read_json_header(struct call_parser *p, struct scan *s)
{
    size_t members = s->at;
    struct str name;
    if (take_key(s, STR("\"name\"")) && scan_take_after_space(s, STR("\"")) && take_name(s, '"', &name) &&
        scan_take_after_space(s, STR(",")) && take_key(s, STR("\"arguments\"")) && scan_take_after_space(s, STR("{"))) {
        set_name(p, name);
        buffer_append_char(&p->arguments, '{');
        p->depth = 2;
        return JSON_ARGUMENTS;
    }
    if (s->starved)
        return HEADER;
    s->at = members;
    p->value_start = members - 1;
    p->depth = 1;
    return JSON_HELD;
}

static enum state read_header(struct call_parser *p, struct scan *s)
{
    s->at = CALL_OPEN_TAG.length;
    if (scan_take_after_space(s, STR("{")))
        return read_json_header(p, s);
    struct str name;
    if (!scan_take(s, STR("<function=")) || !take_name(s, '>', &name))
        return s->starved ? HEADER : ABSENT;
    set_name(p, name);
    buffer_append_char(&p->arguments, '{');
    return BETWEEN_PARAMETERS;
}

static void begin_parameter(struct call_parser *p, struct str name)
{
    char key[MAX_NAME + 1] = {0};
    memcpy(key, name.data, name.length);
    p->value_types = argument_types(p->parameters, key);
    json_write_comma(&p->arguments);
    json_write(&p->arguments, "'%s':", key);
}

/* Skips whatever is no tag. */
static enum state read_between_parameters(struct call_parser *p, struct scan *s)
{
    for (;; s->at++) {
        struct scan ahead = *s;
        struct str name;
        if (scan_take(&ahead, PARAMETER_TAG) && take_name(&ahead, '>', &name)) {
            s->at = ahead.at;
            begin_parameter(p, name);
            return VALUE_START;
        }
        if (scan_take(s, FUNCTION_CLOSE_TAG) || scan_sees(s, CALL_CLOSE_TAG)) {
            buffer_append_char(&p->arguments, '}');
            p->complete = true;
            return TAIL;
        }
        if (ahead.starved || s->starved)
            return BETWEEN_PARAMETERS;
    }
}

/* The form has no escapes, so a closing tag ends a value only on a line of its own and before another tag. */
static bool sees_value_end(struct scan *s)
{
    struct scan ahead = *s;
    bool seen =
        scan_take(&ahead, VALUE_END) && (scan_sees(&ahead, PARAMETER_TAG) || scan_sees(&ahead, FUNCTION_CLOSE_TAG));
    s->starved = !seen && ahead.starved;
    return seen;
}

/* Stops at the value's end, or where it might be. */
static bool advance_in_value(struct scan *s)
{
    for (; !sees_value_end(s); s->at++)
        if (s->starved)
            return false;
    return true;
}

static enum state read_value_start(struct call_parser *p, struct scan *s)
{
    if (!sees_value_end(s)) { /* an empty value may share one newline between its tags */
        if (s->starved)
            return VALUE_START;
        scan_take(s, STR("\n"));
    }
    p->value_start = s->at;
    return VALUE_HELD;
}

static enum state read_held_value(struct call_parser *p, struct scan *s)
{
    bool ended = advance_in_value(s);
    struct str value = str_slice(s->text, p->value_start, s->at);
    if (ended) {
        argument_write(p->value_types, value, &p->arguments);
        s->at += VALUE_END.length;
        return BETWEEN_PARAMETERS;
    }
    if (!argument_is_string(p->value_types, value))
        return VALUE_HELD;
    json_write(&p->arguments, "'%.*s", STR_ARGS(value));
    return VALUE_STRING;
}

static enum state read_string_value(struct call_parser *p, struct scan *s)
{
    size_t start = s->at;
    bool ended = advance_in_value(s);
    json_write_escaped(&p->arguments, str_slice(s->text, start, s->at));
    if (!ended)
        return VALUE_STRING;
    buffer_append_char(&p->arguments, '"');
    s->at += VALUE_END.length;
    return BETWEEN_PARAMETERS;
}

static void copy_json_byte(const struct call_parser *p, const char *byte, struct buffer *out)
{
    if (p->in_string && (unsigned char)*byte < ' ')
        json_write_escaped(out, (struct str){byte, 1});
    else if (p->in_string || !scan_is_space(*byte))
        buffer_append_char(out, *byte);
}

/* Follows JSON until it is back at `depth`, or until a tag shows that it never will be. `copy` may be NULL. */
static bool advance_in_json(struct call_parser *p, struct scan *s, int depth, struct buffer *copy)
{
    for (; p->depth > depth; s->at++) {
        if (s->at == s->text.length)
            return false;
        char c = s->text.data[s->at];
        if (c == '<' && !p->in_string)
            break;
        if (copy)
            copy_json_byte(p, &s->text.data[s->at], copy);
        if (!p->in_string)
            p->depth += (c == '{' || c == '[') - (c == '}' || c == ']');
        p->in_string ^= c == '"' && !p->escaped;
        p->escaped = c == '\\' && !p->escaped;
    }
    return true;
}

static enum state read_held_json(struct call_parser *p, struct scan *s)
{
    if (!advance_in_json(p, s, 0, NULL))
        return JSON_HELD;
    struct json_object *call;
    struct error ignored;
    json_parse(str_slice(s->text, p->value_start, s->at), &call, &ignored);
    struct str name = json_str(json_get(call, "name"));
    if (name.length) {
        set_name(p, name);
        struct json_object *arguments = json_get(call, json_get(call, "arguments") ? "arguments" : "parameters");
        if (!arguments || !json_repair(str_from(json_object_get_string(arguments)), &p->arguments))
            json_write(&p->arguments, "{}");
        p->complete = true;
    }
    json_object_put(call);
    return p->complete ? TAIL : ABSENT;
}

static enum state read_json_arguments(struct call_parser *p, struct scan *s)
{
    if (!advance_in_json(p, s, 1, &p->arguments))
        return JSON_ARGUMENTS;
    p->complete = p->depth == 1;
    return JSON_REST;
}

static enum state read_json_rest(struct call_parser *p, struct scan *s)
{
    return advance_in_json(p, s, 0, NULL) ? TAIL : JSON_REST;
}

static enum state read_tail(struct call_parser *p, struct scan *s)
{
    (void)p;
    return scan_take_after_space(s, CALL_CLOSE_TAG) || !s->starved ? CLOSED : TAIL;
}

enum call_status call_parser_read(struct call_parser *p, struct str text)
{
    static enum state (*const steps[])(struct call_parser *, struct scan *) = {
        [HEADER] = read_header,
        [BETWEEN_PARAMETERS] = read_between_parameters,
        [VALUE_START] = read_value_start,
        [VALUE_HELD] = read_held_value,
        [VALUE_STRING] = read_string_value,
        [JSON_HELD] = read_held_json,
        [JSON_ARGUMENTS] = read_json_arguments,
        [JSON_REST] = read_json_rest,
        [TAIL] = read_tail,
    };
    while (p->state < CLOSED) {
        struct scan s = {.text = text, .at = p->at};
        int next = steps[p->state](p, &s);
        p->at = s.at;
        if (next == p->state)
            return p->name.length ? CALL_OPEN : CALL_UNDECIDED;
        p->state = next;
    }
    return p->state == CLOSED ? CALL_CLOSED : CALL_ABSENT;
}

void call_parser_reset(struct call_parser *p)
{
    buffer_free(&p->name);
    buffer_free(&p->arguments);
    *p = (struct call_parser){.conversation = p->conversation};
}
