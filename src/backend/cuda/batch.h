/* Lays a step out as the kernels read it: one block of bytes that starts with a `struct batch`. */
#pragma once

#include "backend/cuda/links.h"
#include "base/buffer.h"

/* Steps of up to this many rows have their shape rounded up, and replay a graph. */
enum { MAX_GRAPH_ROWS = 64 };

/* All that decides how an attention op's rows are cut into tiles. All ints, so that tilings compare as bytes. */
struct tiling {
    int heads, kv_heads, head_size;
    int window, window_pages, whole_span;
    int max_splits, wide_pairs;
    int serves_outputs; /* so a span's rows before its first output get no tiles */
};

/* What encoding needs to know of the model. */
struct batch_sizes {
    int shifted; /* the width of a span's `hidden` */
    int hidden, vocabulary;
    struct tiling tilings[MAX_TILINGS];
    int partial_rows[MAX_TILINGS]; /* how many rows a step may spread */
    int tiling_count;
    /* Of the program at hand: */
    unsigned used_tilings; /* a bit for each */
    bool uses_windows, uses_embeddings;
};

struct encoded_batch {
    struct buffer bytes;
    struct batch_shape shape;
    const uint8_t *address; /* where its pointers expect it to be */
    size_t filled;          /* of its bytes; links fill the rest on the device */
    struct batch_links links;
};

/* The queued steps that have been submitted, and where their outputs lie. */
struct queued_steps {
    struct step *steps[MAX_QUEUED_STEPS];
    int count;
    /* The last one's, which the next step overwrites. */
    const struct sample_result *results;
    const float *hidden;
    int hidden_stride;
    /* So that step's links first save their tokens here, with any runners-up. It is mapped host memory. */
    struct token_logprob (*tokens)[MAX_QUEUED_STEPS][1 + MAX_RUNNERS_UP];
};

/* The count that a step of few rows is launched for. */
int batch_bucket(int count);

void batch_encode(struct encoded_batch *batch, const struct step *step, const struct queued_steps *queued,
                  const struct batch_sizes *sizes);

/* For a step that samples late: a second batch, with its requests. `header` is its first one's. */
void batch_encode_samples(struct encoded_batch *batch, const struct step *step, const struct batch *header,
                          const struct batch_sizes *sizes);
