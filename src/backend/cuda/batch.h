/* Lays a step out as the kernels read it: one block of bytes that starts with a `struct batch`. */
#pragma once

#include "backend/cuda/kernels.h"
#include "base/buffer.h"

/* Steps of up to this many rows have their shape rounded up, and replay a graph. */
enum { MAX_GRAPH_ROWS = 64 };

/* What encoding needs to know of the model. */
struct batch_sizes {
    int hidden, vocabulary;
    int group; /* query heads to a key head; 0 when the model has no attention */
    int max_splits, wide_pairs;
    int partial_rows; /* how many rows a step may spread */
    bool blocks;      /* the step is a block drafter's */
};

struct encoded_batch {
    struct buffer bytes;
    struct batch_shape shape;
    const uint8_t *address; /* where its pointers expect it to be */
};

/* The count that a step of few rows is launched for. */
int batch_bucket(int count);

void batch_encode(struct encoded_batch *batch, const struct step *step, const struct batch_sizes *sizes);
