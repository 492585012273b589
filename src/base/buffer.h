/* Strings that carry their length: a borrowed view, and a buffer that grows. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "base/error.h"

/* May hold NULs, and need not end in one. Print with "%.*s" and STR_ARGS. */
struct str {
    const char *data;
    size_t length;
};

#define STR(literal) ((struct str){"" literal, sizeof(literal) - 1})
#define STR_ARGS(s) (int)(s).length, (s).data

static inline struct str str_from(const char *text)
{
    return (struct str){text, strlen(text)};
}

static inline bool str_starts_with(struct str s, struct str prefix)
{
    return s.length >= prefix.length && (!prefix.length || !memcmp(s.data, prefix.data, prefix.length));
}

static inline bool str_equal(struct str a, struct str b)
{
    return a.length == b.length && str_starts_with(a, b);
}

static inline struct str str_slice(struct str s, size_t start, size_t end)
{
    return (struct str){s.data + start, end - start};
}

static inline bool str_ends_with(struct str s, struct str suffix)
{
    return s.length >= suffix.length && str_equal(str_slice(s, s.length - suffix.length, s.length), suffix);
}

/* The offset of the first `part` in `s`, or SIZE_MAX. */
size_t str_find(struct str s, struct str part);
/* The last such byte in `s`, or NULL. */
const char *str_last_byte(struct str s, char byte);
/* The length of the longest common prefix. */
size_t str_common_length(struct str a, struct str b);
/* Orders by unsigned bytes, as memcmp does. */
int str_compare(struct str a, struct str b);

static inline bool str_contains(struct str s, struct str part)
{
    return str_find(s, part) != SIZE_MAX;
}

/* Zero-initialised is empty. After any append, `data` ends in a NUL that `length` does not count. */
struct buffer {
    char *data;
    size_t length, capacity;
};

void buffer_append(struct buffer *b, const void *data, size_t length);
void buffer_append_str(struct buffer *b, struct str s);
void buffer_append_char(struct buffer *b, char c);
PRINTF_LIKE(2) void buffer_printf(struct buffer *b, const char *format, ...);
void buffer_truncate(struct buffer *b, size_t length);
void buffer_free(struct buffer *b);

static inline struct str buffer_str(const struct buffer *b)
{
    return (struct str){b->data ? b->data : "", b->length};
}
