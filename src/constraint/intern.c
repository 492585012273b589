#include "constraint/intern.h"

#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/alloc.h"

struct str intern_get(const struct intern_table *table, uint32_t number)
{
    return str_slice(buffer_str(&table->bytes), number ? table->ends[number - 1] : 0, table->ends[number]);
}

static uint32_t *find_slot(const struct intern_table *table, struct str text)
{
    size_t mask = table->slot_count - 1, at = XXH3_64bits(text.data, text.length) & mask;
    while (table->slots[at] && !str_equal(intern_get(table, table->slots[at] - 1), text))
        at = (at + 1) & mask;
    return &table->slots[at];
}

static void grow_slots(struct intern_table *table)
{
    free(table->slots);
    table->slot_count = MAX(2 * table->slot_count, 256);
    table->slots = xcalloc(table->slot_count, sizeof *table->slots);
    for (uint32_t number = 0; number < table->count; number++)
        *find_slot(table, intern_get(table, number)) = number + 1;
}

uint32_t intern(struct intern_table *table, const void *data, size_t length)
{
    if (2 * table->count >= table->slot_count)
        grow_slots(table);
    uint32_t *slot = find_slot(table, (struct str){data, length});
    if (!*slot) {
        buffer_append(&table->bytes, data, length);
        table->ends = xgrow(table->ends, &table->capacity, table->count + 1, sizeof *table->ends);
        table->ends[table->count++] = table->bytes.length;
        *slot = (uint32_t)table->count;
    }
    return *slot - 1;
}

void intern_table_free(struct intern_table *table)
{
    buffer_free(&table->bytes);
    free(table->ends);
    free(table->slots);
    *table = (struct intern_table){0};
}
