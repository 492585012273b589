/* A table of n-gram embeddings, which is too large to load: how tokens choose its rows, and how those are read. */
#pragma once

#include <stdint.h>

enum { MAX_NGRAM = 8, MAX_NGRAM_HEADS = 64 };

/* Each length n from 2 to `longest` has `heads_each` heads, the shortest first. With t[i] the token i positions back,
 * a head's row is first_rows[head] + (the XOR of t[i] * multipliers[i] for i below n) % sizes[head].
 * Before the start of a sequence, and before any earlier `end_token`, all tokens count as `end_token`. */
struct ngram_hash {
    int longest, heads_each, end_token;
    uint64_t multipliers[MAX_NGRAM];
    uint64_t first_rows[MAX_NGRAM_HEADS], sizes[MAX_NGRAM_HEADS];
};

static inline int ngram_heads(const struct ngram_hash *hash)
{
    return (hash->longest - 1) * hash->heads_each;
}

/* It must outlive the back end. */
struct ngram_table {
    struct ngram_hash hash;
    int columns;
    /* From any thread. The first does not wait, and the second lays the rows side by side. */
    void (*prefetch)(struct ngram_table *table, int row);
    void (*read)(const struct ngram_table *table, const int *rows, int count, float *values);
};
