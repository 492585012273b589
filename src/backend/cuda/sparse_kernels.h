/* The kernels that only sparse attention, n-gram layers and latent attention have. */
#pragma once

#include "backend/cuda/kernels.h"

enum {
    MAX_INDEXER_SIZE = 256,
    SELECTED_ROWS = 256, /* whose scores are held at once */
};

/* An indexer's page has a float16 row for each token: its key as it came, or for a group's last token the group's key.
 * Then come the RoPE positions of each group's first token. */
static inline int indexer_page_bytes(int head_size, int group)
{
    return PAGE_TOKENS * head_size * 2 + ROUND_UP(PAGE_TOKENS / group * ROPE_STREAMS * 4, 128);
}

/* As struct select_keys_op says. Its tiles have one pair for each row. */
struct select_args {
    int heads, head_size, group, wanted;
    int tiling;
    int rotary_pairs, rope_streams;
    float epsilon, rope_scale;
    const float *query_norm, *key_norm, *frequencies;
    const float *projected; /* [rows][stride] */
    int stride, query_offset, key_offset;
    uint8_t *pages;
    size_t page_bytes;
    uint16_t *queries;       /* [rows][heads][head_size] */
    float *scores;           /* [SELECTED_ROWS][32 * seen.words] */
    struct seen_groups seen; /* with no bits, keys are only stored */
};

struct ngram_gate_args {
    int size, width;
    const float *keys, *value, *queries;
    int stride, queries_stride; /* the latter is also the output's */
    const float *key_norm, *query_norm;
    float epsilon;
    float *output;
};

/* A product with a matrix for each head runs as one of experts, for which each head has `head_rows` sorted rows. */
struct head_rows_args {
    int heads, head_rows, tile_rows;
    struct expert_tiles *tiles;
    const float *results, *input;
    int results_stride, input_stride, stride;
    int columns, outputs, carried; /* of each head */
    float *output;
};

void launch_select(const struct launch *launch, const struct select_args *args);
void launch_ngram_gate(const struct launch *launch, const struct ngram_gate_args *args);
void launch_head_tiles(const struct launch *launch, const struct head_rows_args *args);
void launch_join_heads(const struct launch *launch, const struct head_rows_args *args);
