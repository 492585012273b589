#include "chat/json_repair.h"

#include <ctype.h>

#include "base/alloc.h"
#include "base/json_write.h"
#include "chat/scan.h"

static bool copy_value(struct scan *s, int depth, struct buffer *out);

static char peek(const struct scan *s)
{
    return s->at < s->text.length ? s->text.data[s->at] : '\0';
}

static bool take_one_of(struct scan *s, const char *characters)
{
    if (!peek(s) || !strchr(characters, peek(s)))
        return false;
    s->at++;
    return true;
}

static bool take_digits(struct scan *s)
{
    size_t start = s->at;
    while (isdigit((unsigned char)peek(s)))
        s->at++;
    return s->at > start;
}

static bool copy_number(struct scan *s, struct buffer *out)
{
    size_t start = s->at;
    take_one_of(s, "-");
    if (!take_one_of(s, "0") && !take_digits(s))
        return false;
    if (take_one_of(s, ".") && !take_digits(s))
        return false;
    if (take_one_of(s, "eE")) {
        take_one_of(s, "+-");
        if (!take_digits(s))
            return false;
    }
    buffer_append_str(out, str_slice(s->text, start, s->at));
    return true;
}

/* The cursor is past the backslash. */
static bool copy_escape(struct scan *s, struct buffer *out)
{
    size_t start = s->at - 1;
    if (take_one_of(s, "'")) {
        buffer_append_char(out, '\'');
        return true;
    }
    if (take_one_of(s, "u")) {
        for (int i = 0; i < 4; i++)
            if (!take_one_of(s, "0123456789abcdefABCDEF"))
                return false;
    } else if (!take_one_of(s, "\"\\/bfnrt")) {
        return false;
    }
    buffer_append_str(out, str_slice(s->text, start, s->at));
    return true;
}

static bool copy_string(struct scan *s, struct buffer *out)
{
    char quote = peek(s);
    if (!take_one_of(s, "\"'"))
        return false;
    buffer_append_char(out, '"');
    for (;;) {
        size_t start = s->at;
        while (s->at < s->text.length && peek(s) != quote && peek(s) != '\\')
            s->at++;
        json_write_escaped(out, str_slice(s->text, start, s->at));
        if (s->at == s->text.length)
            return false;
        if (s->text.data[s->at++] == quote)
            break;
        if (!copy_escape(s, out))
            return false;
    }
    buffer_append_char(out, '"');
    return true;
}

static bool copy_key(struct scan *s, struct buffer *out)
{
    if (!copy_string(s, out) || !scan_take_after_space(s, STR(":")))
        return false;
    buffer_append_char(out, ':');
    return true;
}

static bool copy_container(struct scan *s, int depth, struct buffer *out)
{
    bool object = peek(s) == '{';
    struct str close = object ? STR("}") : STR("]");
    buffer_append_char(out, s->text.data[s->at++]);
    while (!scan_take_after_space(s, close)) {
        json_write_comma(out);
        if ((object && !copy_key(s, out)) || !copy_value(s, depth + 1, out))
            return false;
        if (!scan_take_after_space(s, STR(",")) && !scan_sees(s, close))
            return false;
    }
    buffer_append_str(out, close);
    return true;
}

static bool copy_value(struct scan *s, int depth, struct buffer *out)
{
    static const char *const words[][2] = {{"true", "True"}, {"false", "False"}, {"null", "None"}};
    scan_skip_space(s);
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (scan_take(s, str_from(words[i][0])) || scan_take(s, str_from(words[i][1]))) {
            buffer_append_str(out, str_from(words[i][0]));
            return true;
        }
    }
    if (peek(s) == '{' || peek(s) == '[')
        return depth < JSON_MAX_DEPTH && copy_container(s, depth, out);
    return peek(s) == '"' || peek(s) == '\'' ? copy_string(s, out) : copy_number(s, out);
}

bool json_repair(struct str text, struct buffer *out)
{
    size_t old_length = out->length;
    struct scan s = {.text = text};
    bool copied = copy_value(&s, 0, out);
    scan_skip_space(&s);
    if (copied && s.at == text.length)
        return true;
    buffer_truncate(out, old_length);
    return false;
}
