#include "base/alloc.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"

static void *or_abort(void *memory)
{
    if (!memory) {
        log_error("out of memory");
        abort();
    }
    return memory;
}

void *xcalloc(size_t count, size_t size)
{
    return or_abort(calloc(MAX(count, 1), size));
}

void *xrealloc(void *items, size_t count, size_t size)
{
    size_t bytes;
    return or_abort(__builtin_mul_overflow(MAX(count, 1), size, &bytes) ? NULL : realloc(items, bytes));
}

void *xmemdup(const void *items, size_t count, size_t size)
{
    void *copy = xrealloc(NULL, count, size);
    return count ? memcpy(copy, items, count * size) : copy;
}

char *xstrdup(const char *text)
{
    return or_abort(strdup(text));
}

char *xformat(const char *format, ...)
{
    char *text;
    va_list args;
    va_start(args, format);
    int length = vasprintf(&text, format, args);
    va_end(args);
    return or_abort(length < 0 ? NULL : text);
}

void *xgrow(void *items, size_t *capacity, size_t needed, size_t size)
{
    if (items && needed <= *capacity)
        return items;
    *capacity = MAX(MAX(needed, 8), 2 * *capacity);
    return xrealloc(items, *capacity, size);
}
