#include "base/buffer.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/alloc.h"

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
