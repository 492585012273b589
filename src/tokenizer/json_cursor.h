/* Steps through JSON text without building it. As json-c objects, a large vocabulary and its merges would take most
 * of the time and memory that start-up is allowed. After a mistake `failed` is set, and every loop ends. */
#pragma once

#include "base/buffer.h"

struct json_cursor {
    struct str text;
    size_t at;
    bool failed;
};

/* Takes the next character if it is `c`. */
bool json_cursor_take(struct json_cursor *cursor, char c);

/* For `for (size_t i = 0; json_cursor_item(cursor, i); i++)` over an array. The body reads the value. */
bool json_cursor_item(struct json_cursor *cursor, size_t index);
/* The same over an object. `key` is replaced with the member's name. */
bool json_cursor_member(struct json_cursor *cursor, size_t index, struct buffer *key);

/* Appends a string's characters. */
void json_cursor_string(struct json_cursor *cursor, struct buffer *out);
/* A number that is whole and not negative. */
long json_cursor_count(struct json_cursor *cursor);
/* Passes over any value, which it does not check, and returns its text. */
struct str json_cursor_skip(struct json_cursor *cursor);
