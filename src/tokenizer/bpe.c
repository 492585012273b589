#include "tokenizer/bpe.h"

#include <stdlib.h>

#include "base/alloc.h"

enum { NO_SYMBOL = -1 };

struct bpe_symbol {
    int32_t token, previous, next;
    const struct merge *merge; /* with the next symbol, or NULL */
};

/* The queue is a binary heap of rank << 32 | symbol, so the lowest rank comes first, and the leftmost among equals. */
static void push(struct bpe_scratch *s, uint64_t entry)
{
    size_t at = s->queue_length++;
    for (; at && s->queue[(at - 1) / 2] > entry; at = (at - 1) / 2)
        s->queue[at] = s->queue[(at - 1) / 2];
    s->queue[at] = entry;
}

static uint64_t pop(struct bpe_scratch *s)
{
    uint64_t first = s->queue[0], moved = s->queue[--s->queue_length];
    size_t at = 0;
    for (size_t child = 1; child < s->queue_length; child = 2 * at + 1) {
        child += child + 1 < s->queue_length && s->queue[child + 1] < s->queue[child];
        if (moved <= s->queue[child])
            break;
        s->queue[at] = s->queue[child];
        at = child;
    }
    s->queue[at] = moved;
    return first;
}

static void queue_merge(const struct vocabulary *v, struct bpe_scratch *s, int32_t at)
{
    struct bpe_symbol *symbol = &s->symbols[at];
    symbol->merge = NULL;
    if (symbol->next == NO_SYMBOL)
        return;
    const struct merge *merge = vocabulary_find_merge(v, symbol->token, s->symbols[symbol->next].token);
    if (merge->rank) {
        symbol->merge = merge;
        push(s, (uint64_t)merge->rank << 32 | (uint32_t)at);
    }
}

static void apply_merge(const struct vocabulary *v, struct bpe_scratch *s, int32_t at)
{
    struct bpe_symbol *symbol = &s->symbols[at], *absorbed = &s->symbols[symbol->next];
    symbol->token = symbol->merge->result;
    symbol->next = absorbed->next;
    absorbed->merge = NULL;
    if (symbol->next != NO_SYMBOL)
        s->symbols[symbol->next].previous = at;
    queue_merge(v, s, at);
    if (symbol->previous != NO_SYMBOL)
        queue_merge(v, s, symbol->previous);
}

void bpe_encode(const struct vocabulary *v, struct str piece, struct bpe_scratch *s, struct token_list *out)
{
    s->symbols = xgrow(s->symbols, &s->symbol_capacity, piece.length, sizeof *s->symbols);
    s->queue = xgrow(s->queue, &s->queue_capacity, 2 * piece.length, sizeof *s->queue); /* a merge adds at most one */
    int32_t count = 0;
    for (size_t i = 0; i < piece.length; i++) {
        int32_t token = v->byte_tokens[(uint8_t)piece.data[i]];
        if (token != NO_TOKEN) {
            s->symbols[count] = (struct bpe_symbol){token, count - 1, count + 1, NULL};
            count++;
        }
    }
    if (!count)
        return;
    s->symbols[count - 1].next = NO_SYMBOL;

    for (int32_t at = 0; at < count; at++)
        queue_merge(v, s, at);
    while (s->queue_length) {
        uint64_t entry = pop(s);
        const struct merge *current = s->symbols[(uint32_t)entry].merge;
        if (current && current->rank == entry >> 32)
            apply_merge(v, s, (int32_t)entry);
    }
    for (int32_t at = 0; at != NO_SYMBOL; at = s->symbols[at].next)
        token_list_append(out, s->symbols[at].token);
}

void bpe_scratch_free(struct bpe_scratch *scratch)
{
    free(scratch->symbols);
    free(scratch->queue);
}
