/* Numbers byte strings from 0, in the order they are first seen. Zero-initialised is empty. */
#pragma once

#include "base/buffer.h"

struct intern_table {
    struct buffer bytes;
    size_t *ends; /* of each string, in `bytes` */
    size_t count, capacity;
    uint32_t *slots; /* a number plus one, or 0 */
    size_t slot_count;
};

uint32_t intern(struct intern_table *table, const void *data, size_t length);

/* Valid until the next new string. It is aligned as far as every string's length is. */
struct str intern_get(const struct intern_table *table, uint32_t number);

void intern_table_free(struct intern_table *table);
