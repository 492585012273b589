#include "tokenizer/json_cursor.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/utf8.h"

/* 0 at the end. */
static char peek(const struct json_cursor *cursor)
{
    return cursor->at < cursor->text.length && !cursor->failed ? cursor->text.data[cursor->at] : '\0';
}

static void skip_space(struct json_cursor *cursor)
{
    for (char c; (c = peek(cursor)) == ' ' || c == '\n' || c == '\r' || c == '\t';)
        cursor->at++;
}

bool json_cursor_take(struct json_cursor *cursor, char c)
{
    skip_space(cursor);
    bool found = peek(cursor) == c;
    cursor->at += found;
    return found;
}

static bool expect(struct json_cursor *cursor, char c)
{
    cursor->failed = !json_cursor_take(cursor, c);
    return !cursor->failed;
}

static bool next_in(struct json_cursor *cursor, size_t index, char open, char close)
{
    if (index == 0)
        return expect(cursor, open) && !json_cursor_take(cursor, close);
    return !json_cursor_take(cursor, close) && expect(cursor, ',');
}

bool json_cursor_item(struct json_cursor *cursor, size_t index)
{
    return next_in(cursor, index, '[', ']');
}

bool json_cursor_member(struct json_cursor *cursor, size_t index, struct buffer *key)
{
    if (!next_in(cursor, index, '{', '}'))
        return false;
    buffer_truncate(key, 0);
    json_cursor_string(cursor, key);
    return expect(cursor, ':');
}

/* The part between the quotes, with its escapes as they are written. */
static struct str raw_string(struct json_cursor *cursor)
{
    if (!expect(cursor, '"'))
        return STR("");
    size_t start = cursor->at;
    for (char c; (c = peek(cursor)) && c != '"';)
        cursor->at += c == '\\' ? 2 : 1;
    return expect(cursor, '"') ? str_slice(cursor->text, start, cursor->at - 1) : STR("");
}

void json_cursor_string(struct json_cursor *cursor, struct buffer *out)
{
    struct str raw = raw_string(cursor);
    for (size_t at = 0; at < raw.length;) {
        const char *escape = memchr(raw.data + at, '\\', raw.length - at);
        size_t end = escape ? (size_t)(escape - raw.data) : raw.length;
        buffer_append_str(out, str_slice(raw, at, end));
        size_t length = escape ? utf8_append_escape(out, str_slice(raw, end, raw.length)) : 0;
        if (escape && !length) {
            cursor->failed = true;
            return;
        }
        at = end + length;
    }
}

long json_cursor_count(struct json_cursor *cursor)
{
    skip_space(cursor);
    size_t start = cursor->at;
    long value = 0;
    for (; isdigit((unsigned char)peek(cursor)) && cursor->at - start < 12; cursor->at++)
        value = value * 10 + peek(cursor) - '0';
    cursor->failed |= cursor->at == start;
    return value;
}

struct str json_cursor_skip(struct json_cursor *cursor)
{
    skip_space(cursor);
    size_t start = cursor->at, depth = 0;
    for (char c; (c = peek(cursor));) {
        bool closes = c == ']' || c == '}';
        if (!depth && (closes || c == ','))
            return str_slice(cursor->text, start, cursor->at);
        depth += (c == '[' || c == '{') - closes;
        if (c == '"')
            raw_string(cursor);
        else
            cursor->at++;
    }
    cursor->failed = true;
    return STR("");
}
