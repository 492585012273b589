#include "chat/jinja/print.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "base/utf8.h"
#include "chat/jinja/builtins.h"

struct printer {
    struct sandbox *sandbox;
    struct text out;
    struct json_style style;
    bool json; /* or else repr() */
    int level;
};

static void put(struct printer *p, struct str bytes)
{
    text_append_plain(p->sandbox, &p->out, bytes);
}

#define put_format(p, ...)                                                                                             \
    do {                                                                                                               \
        char formatted[64];                                                                                            \
        put(p, (struct str){formatted, snprintf(formatted, sizeof formatted, __VA_ARGS__)});                           \
    } while (0)

/* The fewest digits that read back as the same number. */
static void put_float(struct printer *p, double real)
{
    if (!isfinite(real)) {
        const char *name = isnan(real) ? (p->json ? "NaN" : "nan") : p->json ? "Infinity" : "inf";
        put_format(p, "%s%s", real < 0 ? "-" : "", name);
        return;
    }
    sandbox_charge(p->sandbox, 100);
    char digits[32];
    int precision = -1;
    do
        snprintf(digits, sizeof digits, "%.*e", ++precision, real);
    while (precision < 16 && strtod(digits, NULL) != real);
    int exponent = (int)strtol(strchr(digits, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16)
        put(p, str_from(digits));
    else
        put_format(p, "%.*f", precision > exponent ? precision - exponent : 1, real);
}

static bool is_printable(int32_t code)
{
    utf8proc_category_t category = utf8proc_category(code);
    return code == ' ' || (category > UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

static void put_escape(struct printer *p, int32_t code)
{
    const char *named = p->json ? "\"\\\n\r\t\b\f" : "'\\\n\r\t",
               *found = code > 0 && code < 0x80 ? strchr(named, code) : NULL;
    if (found)
        put_format(p, "\\%c", found == named ? code : "\\nrtbf"[found - named - 1]);
    else if (code < 0x100 && !p->json)
        put_format(p, "\\x%02x", code);
    else if (code < 0x10000)
        put_format(p, "\\u%04x", code);
    else if (p->json)
        put_format(p, "\\u%04x\\u%04x", 0xd800 + ((code - 0x10000) >> 10), 0xdc00 + (code & 0x3ff));
    else
        put_format(p, "\\U%08x", code);
}

static void put_quoted(struct printer *p, struct str s)
{
    bool doubled = p->json || (str_contains(s, STR("'")) && !str_contains(s, STR("\"")));
    struct str quote = doubled ? STR("\"") : STR("'");
    put(p, quote);
    size_t done = 0;
    for (size_t at = 0, length; at < s.length; at += length) {
        int32_t code = (uint8_t)s.data[at];
        length = code < 0x80 ? 1 : utf8_decode(str_slice(s, at, s.length), &code);
        bool plain = p->json ? code >= ' ' && (code < 0x7f || !p->style.ascii) : is_printable(code);
        if (plain && code != quote.data[0] && code != '\\')
            continue;
        put(p, str_slice(s, done, at));
        put_escape(p, code);
        done = at + length;
    }
    put(p, str_slice(s, done, s.length));
    put(p, quote);
}

static void put_line_break(struct printer *p)
{
    if (!p->style.indent.data)
        return;
    put(p, STR("\n"));
    sandbox_charge(p->sandbox, p->level);
    for (int i = 0; i < p->level; i++)
        put(p, p->style.indent);
}

static void put_value(struct printer *p, struct value value);

static void put_member(struct printer *p, struct value key, struct value value)
{
    if (p->json && key.kind != VALUE_STRING)
        key = value_string(print_json(p->sandbox, key, JSON_STYLE_DEFAULT));
    put_value(p, key);
    put(p, p->style.key_separator);
    put_value(p, value);
}

/* Items alone, or each under its key. */
static void put_items(struct printer *p, const char *brackets, const struct list *keys, struct list items)
{
    size_t *order = keys && p->style.sort_keys ? sorted_order(p->sandbox, *keys, false) : NULL;
    put(p, (struct str){brackets, 1});
    p->level++;
    for (size_t i = 0; i < items.count; i++) {
        size_t at = order ? order[i] : i;
        if (i)
            put(p, p->style.item_separator);
        put_line_break(p);
        if (keys)
            put_member(p, keys->items[at], items.items[at]);
        else
            put_value(p, items.items[at]);
    }
    p->level--;
    if (items.count)
        put_line_break(p);
    put(p, str_from(brackets + 1));
}

static void put_value(struct printer *p, struct value value)
{
    sandbox_enter(p->sandbox);
    if (value.kind == VALUE_NONE)
        put(p, p->json ? STR("null") : STR("None"));
    else if (value.kind == VALUE_BOOL)
        put(p, str_from((const char *[]){"False", "True", "false", "true"}[2 * p->json + value.integer]));
    else if (value.kind == VALUE_INT && value.clamped)
        put_format(p, "%" PRIu64, value.clamped);
    else if (value.kind == VALUE_INT)
        put_format(p, "%" PRId64, value.integer);
    else if (value.kind == VALUE_FLOAT)
        put_float(p, value.real);
    else if (value.kind == VALUE_STRING)
        put_quoted(p, value.text.bytes);
    else if (value.kind == VALUE_TUPLE && !p->json)
        put_items(p, value.list.count == 1 ? "(,)" : "()", NULL, value.list);
    else if (value_is_list(value))
        put_items(p, "[]", NULL, value.list);
    else if (value.kind == VALUE_DICT)
        put_items(p, "{}", &value.dict->keys, value.dict->values);
    else if (value.kind == VALUE_UNDEFINED && !p->json)
        put(p, STR("Undefined"));
    else
        value_fail(p->sandbox, "print", value);
    sandbox_leave(p->sandbox);
}

struct text print_value(struct sandbox *sandbox, struct value value)
{
    if (value.kind == VALUE_STRING)
        return value.text;
    struct printer printer = {.sandbox = sandbox, .out.bytes = STR(""), .style = JSON_STYLE_DEFAULT};
    if (value.kind != VALUE_UNDEFINED)
        put_value(&printer, value);
    return printer.out;
}

struct text print_json(struct sandbox *sandbox, struct value value, struct json_style style)
{
    struct printer printer = {.sandbox = sandbox, .style = style, .json = true};
    put_value(&printer, value);
    return printer.out;
}
