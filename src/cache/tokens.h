#pragma once

#include <stdint.h>
#include <string.h>

/* How many of the first `count` tokens are the same, before any differs. */
static inline int common_prefix(const int32_t *a, const int32_t *b, int count)
{
    enum { STRIDE = 64 };
    int length = 0;
    while (length + STRIDE <= count && !memcmp(a + length, b + length, STRIDE * sizeof *a))
        length += STRIDE;
    while (length < count && a[length] == b[length])
        length++;
    return length;
}
