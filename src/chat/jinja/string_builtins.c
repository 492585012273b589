/* Filters and methods for strings. Each keeps apart the markup and the text of what it is given. */
#include "base/utf8.h"
#include "chat/jinja/builtins.h"
#include "chat/jinja/operators.h"
#include "chat/jinja/print.h"

static struct text self_text(const struct call *call)
{
    return print_value(call->sandbox, call->self);
}

static struct text text_argument(const struct call *call, size_t position, const char *name)
{
    return value_as_text(call->sandbox, call_argument(call, position, name));
}

/* Negative for no limit. */
static int64_t limit_argument(const struct call *call, size_t position, const char *name)
{
    struct value limit = call_argument(call, position, name);
    return value_is_given(limit) ? value_as_int(call->sandbox, limit) : -1;
}

static struct value to_string(const struct call *call)
{
    return value_string(self_text(call));
}

static struct value strip(const struct call *call)
{
    bool given = value_is_given(call_argument(call, 0, "chars"));
    struct str characters = given ? text_argument(call, 0, "chars").bytes : (struct str){0};
    return value_string(text_strip(call->sandbox, self_text(call), call->variant, characters));
}

static struct value change_case(const struct call *call)
{
    return value_string(text_change_case(call->sandbox, self_text(call), call->variant));
}

/* The variant is the end of the string to look at. */
static struct value has_affix(const struct call *call)
{
    struct value affix = call_argument(call, 0, "prefix");
    struct list choices = value_is_list(affix) ? affix.list : (struct list){&affix, 1, 0};
    for (size_t i = 0; i < choices.count; i++) {
        struct str choice = value_as_text(call->sandbox, choices.items[i]).bytes;
        sandbox_charge(call->sandbox, 1 + choice.length / 64);
        if ((call->variant == STRIP_START ? str_starts_with : str_ends_with)(call->self.text.bytes, choice))
            return value_bool(true);
    }
    return value_bool(false);
}

static struct list split_at(struct sandbox *sandbox, struct text text, struct str separator, int64_t limit)
{
    if (!separator.length)
        sandbox_fail(sandbox, "a separator is empty");
    struct list parts = {0};
    size_t start = 0;
    for (size_t end; (int64_t)parts.count != limit && (end = text_find(sandbox, text, start, separator)) != SIZE_MAX;
         start = end + separator.length)
        list_append(sandbox, &parts, value_string(text_slice(text, start, end)));
    list_append(sandbox, &parts, value_string(text_slice(text, start, text.bytes.length)));
    return parts;
}

static struct list split_words(struct sandbox *sandbox, struct text text, int64_t limit)
{
    struct list words = {0};
    while ((text = text_strip(sandbox, text, STRIP_START, (struct str){0})).bytes.length) {
        size_t end = (int64_t)words.count == limit ? text.bytes.length : 0;
        for (int32_t code; end < text.bytes.length;) {
            size_t length = utf8_decode(str_slice(text.bytes, end, text.bytes.length), &code);
            if (text_is_space(code))
                break;
            end += length;
            sandbox_charge(sandbox, 1);
        }
        list_append(sandbox, &words, value_string(text_slice(text, 0, end)));
        text = text_slice(text, end, text.bytes.length);
    }
    return words;
}

static struct value split(const struct call *call)
{
    int64_t limit = limit_argument(call, 1, "maxsplit");
    if (!value_is_given(call_argument(call, 0, "sep")))
        return value_list(split_words(call->sandbox, call->self.text, limit));
    return value_list(split_at(call->sandbox, call->self.text, text_argument(call, 0, "sep").bytes, limit));
}

static struct value join_all(struct sandbox *sandbox, struct list parts, struct text separator)
{
    sandbox_charge(sandbox, parts.count);
    struct text joined = {0};
    for (size_t i = 0; i < parts.count; i++) {
        if (i)
            text_append(sandbox, &joined, separator);
        text_append(sandbox, &joined, print_value(sandbox, parts.items[i]));
    }
    return value_string(joined);
}

static struct value join_method(const struct call *call)
{
    return join_all(call->sandbox, value_as_list(call->sandbox, call_argument(call, 0, "items")), call->self.text);
}

static struct value join_filter(const struct call *call)
{
    struct text separator = print_value(call->sandbox, call_argument(call, 0, "d"));
    return join_all(call->sandbox, attribute_of_each(call, call_argument(call, 1, "attribute")), separator);
}

static struct value replace(const struct call *call)
{
    struct str old = print_value(call->sandbox, call_argument(call, 0, "old")).bytes;
    struct list parts = split_at(call->sandbox, self_text(call), old, limit_argument(call, 2, "count"));
    return join_all(call->sandbox, parts, print_value(call->sandbox, call_argument(call, 1, "new")));
}

static struct value count(const struct call *call)
{
    return value_int((int64_t)split_at(call->sandbox, call->self.text, text_argument(call, 0, "sub").bytes, -1).count -
                     1);
}

static struct value find(const struct call *call)
{
    struct sandbox *sandbox = call->sandbox;
    struct value start = call->positional.count > 1 ? call->positional.items[1] : value_none();
    struct text rest = value_slice(sandbox, call->self, start, value_none(), value_none()).text;
    size_t found = text_find(sandbox, rest, 0, text_argument(call, 0, "sub").bytes);
    if (found == SIZE_MAX)
        return value_int(-1);
    size_t offset = call->self.text.bytes.length - rest.bytes.length + found;
    return value_int((int64_t)text_character_count(sandbox, text_slice(call->self.text, 0, offset)));
}

static struct value indent(const struct call *call)
{
    struct sandbox *sandbox = call->sandbox;
    struct value width = call_argument(call, 0, "width");
    if (width.kind != VALUE_STRING)
        width = value_operate(sandbox, OPERATION_MULTIPLY, value_name(STR(" ")),
                              value_is_given(width) ? width : value_int(4));
    bool first = value_is_true(call_argument(call, 1, "first")), blank = value_is_true(call_argument(call, 2, "blank"));
    struct list lines = split_at(sandbox, self_text(call), STR("\n"), -1);
    for (size_t i = 0; i < lines.count; i++)
        if (i ? blank || value_is_true(lines.items[i]) : first)
            lines.items[i] = value_operate(sandbox, OPERATION_ADD, width, lines.items[i]);
    return join_all(sandbox, lines, value_name(STR("\n")).text);
}

/* What goes in one field of str.format: "", a position or a name. */
static struct value field_value(const struct call *call, struct str field, size_t *next_position)
{
    size_t position = field.length ? SIZE_MAX : (*next_position)++;
    if (field.length == 1 && field.data[0] >= '0' && field.data[0] <= '9')
        position = field.data[0] - '0';
    const struct value *value = position < call->positional.count
                                    ? &call->positional.items[position]
                                    : dict_find(call->sandbox, &call->named, value_name(field));
    if (!value)
        sandbox_fail(call->sandbox, "a format field has no argument, or a form that is not supported");
    return *value;
}

static struct value format(const struct call *call)
{
    struct text text = call->self.text, out = {0};
    sandbox_charge(call->sandbox, text.bytes.length);
    size_t done = 0, next_position = 0;
    for (size_t at = 0; at < text.bytes.length; at++) {
        char c = text.bytes.data[at];
        if (c != '{' && c != '}')
            continue;
        text_append(call->sandbox, &out, text_slice(text, done, at));
        if (at + 1 < text.bytes.length && text.bytes.data[at + 1] == c) {
            done = ++at;
            continue;
        }
        size_t close = text_find(call->sandbox, text, at + 1, STR("}"));
        if (c == '}' || close == SIZE_MAX)
            sandbox_fail(call->sandbox, "a format string has a lone brace");
        struct value value = field_value(call, str_slice(text.bytes, at + 1, close), &next_position);
        text_append(call->sandbox, &out, print_value(call->sandbox, value));
        at = close;
        done = close + 1;
    }
    text_append(call->sandbox, &out, text_slice(text, done, text.bytes.length));
    return value_string(out);
}

const struct builtin string_filters[] = {
    {"string", to_string, 0},
    {"safe", to_string, 0},
    {"trim", strip, STRIP_BOTH},
    {"lower", change_case, CASE_LOWER},
    {"upper", change_case, CASE_UPPER},
    {"capitalize", change_case, CASE_CAPITALIZED},
    {"title", change_case, CASE_TITLE},
    {"replace", replace, 0},
    {"join", join_filter, 0},
    {"indent", indent, 0},
    {0},
};

const struct builtin string_methods[] = {
    {"startswith", has_affix, STRIP_START},
    {"endswith", has_affix, STRIP_END},
    {"strip", strip, STRIP_BOTH},
    {"lstrip", strip, STRIP_START},
    {"rstrip", strip, STRIP_END},
    {"lower", change_case, CASE_LOWER},
    {"upper", change_case, CASE_UPPER},
    {"capitalize", change_case, CASE_CAPITALIZED},
    {"title", change_case, CASE_TITLE},
    {"split", split, 0},
    {"replace", replace, 0},
    {"join", join_method, 0},
    {"count", count, 0},
    {"find", find, 0},
    {"format", format, 0},
    {0},
};
