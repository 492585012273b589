#include "base/buffer.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/alloc.h"

size_t str_find(struct str s, struct str part)
{
    if (!part.length)
        return 0;
    const char *found = s.length ? memmem(s.data, s.length, part.data, part.length) : NULL;
    return found ? (size_t)(found - s.data) : SIZE_MAX;
}

const char *str_last_byte(struct str s, char byte)
{
    while (s.length--)
        if (s.data[s.length] == byte)
            return s.data + s.length;
    return NULL;
}

size_t str_common_length(struct str a, struct str b)
{
    size_t length = 0;
    while (length < a.length && length < b.length && a.data[length] == b.data[length])
        length++;
    return length;
}

int str_compare(struct str a, struct str b)
{
    int order = a.length && b.length ? memcmp(a.data, b.data, MIN(a.length, b.length)) : 0;
    return order ? order : (a.length > b.length) - (a.length < b.length);
}

/* Lengthens the buffer, and returns where the new bytes go. */
static char *extend(struct buffer *b, size_t extra)
{
    b->data = xgrow(b->data, &b->capacity, b->length + extra + 1, 1);
    b->length += extra;
    b->data[b->length] = '\0';
    return b->data + b->length - extra;
}

void buffer_append(struct buffer *b, const void *data, size_t length)
{
    char *end = extend(b, length);
    if (length)
        memcpy(end, data, length);
}

void buffer_append_str(struct buffer *b, struct str s)
{
    buffer_append(b, s.data, s.length);
}

void buffer_append_char(struct buffer *b, char c)
{
    *extend(b, 1) = c;
}

void buffer_printf(struct buffer *b, const char *format, ...)
{
    va_list args, again;
    va_start(args, format);
    va_copy(again, args);
    int length = vsnprintf(NULL, 0, format, args);
    assert(length >= 0);
    vsnprintf(extend(b, (size_t)length), (size_t)length + 1, format, again);
    va_end(again);
    va_end(args);
}

void buffer_truncate(struct buffer *b, size_t length)
{
    assert(length <= b->length);
    b->length = length;
    if (b->data)
        b->data[length] = '\0';
}

void buffer_free(struct buffer *b)
{
    free(b->data);
    *b = (struct buffer){0};
}
