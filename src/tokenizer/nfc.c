#include "tokenizer/nfc.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/alloc.h"
#include "base/utf8.h"

enum { OPTIONS = UTF8PROC_STABLE | UTF8PROC_COMPOSE, LONGEST_DECOMPOSITION = 4, CODE_BITS = 21 };

struct code_points {
    int32_t *items;
    size_t count, capacity;
};

static uint64_t combining_class(int32_t code)
{
    return (uint64_t)utf8proc_get_property(code)->combining_class;
}

static int compare_keys(const void *a, const void *b)
{
    uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

/* A stable sort by combining class. utf8proc's own takes quadratic time, which one long run of marks would exploit. */
static void sort_marks(int32_t *marks, size_t count)
{
    uint64_t *keys = xcalloc(count, sizeof *keys);
    for (size_t i = 0; i < count; i++)
        keys[i] = combining_class(marks[i]) << 56 | (uint64_t)i << CODE_BITS | (uint64_t)marks[i];
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++)
        marks[i] = (int32_t)(keys[i] & ((1u << CODE_BITS) - 1));
    free(keys);
}

static void normalise(struct buffer *out, struct str text, struct code_points *codes)
{
    codes->count = 0;
    for (size_t at = 0; at < text.length;) {
        int32_t code;
        at += utf8_decode(str_slice(text, at, text.length), &code);
        codes->items = xgrow(codes->items, &codes->capacity, codes->count + LONGEST_DECOMPOSITION, sizeof code);
        codes->count += utf8proc_decompose_char(code, codes->items + codes->count, LONGEST_DECOMPOSITION,
                                                (utf8proc_option_t)OPTIONS, NULL);
    }
    for (size_t start = 0, end; start < codes->count; start = end + 1) {
        for (end = start; end < codes->count && combining_class(codes->items[end]);)
            end++;
        if (end - start > 1)
            sort_marks(codes->items + start, end - start);
    }
    codes->count = utf8proc_normalize_utf32(codes->items, codes->count, (utf8proc_option_t)OPTIONS);
    for (size_t i = 0; i < codes->count; i++)
        utf8_append(out, codes->items[i]);
}

/* ASCII never changes and never joins what precedes it, so only the other runs need work, each with its base. */
void nfc_append(struct buffer *out, struct str text)
{
    struct code_points codes = {0};
    size_t done = 0;
    for (size_t at = 0; at < text.length; at++) {
        if (!(text.data[at] & 0x80))
            continue;
        size_t start = at ? at - 1 : 0;
        while (at < text.length && text.data[at] & 0x80)
            at++;
        buffer_append_str(out, str_slice(text, done, start));
        normalise(out, str_slice(text, start, at), &codes);
        done = at;
    }
    buffer_append_str(out, str_slice(text, done, text.length));
    free(codes.items);
}
