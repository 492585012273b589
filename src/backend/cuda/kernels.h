/* The kernels, as the host's C code launches them. Pointers are the device's.
 *
 * A launch's grid depends only on a `batch_shape`, and kernels read the true counts from the `batch` in device
 * memory. So one captured graph serves every step of a shape. */
#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/packing.h"
#include "backend/cuda/trace.h"
#include "backend/step.h"
#include "base/alloc.h"

enum {
    MAX_HIDDEN = 8192,
    DELTA_SIZE = 128, /* of a DeltaNet head's keys and values */
    CONV_TAPS = 4,
    /* A head's state, then its own copy of the query, key and value windows, so that no two heads share a write. */
    DELTA_STATE_FLOATS = DELTA_SIZE * DELTA_SIZE + (CONV_TAPS - 1) * 3 * DELTA_SIZE,
    SHORT_SPAN_ROWS = 8,    /* up to here, a DeltaNet layer is one kernel */
    NARROW_TILE_PAIRS = 16, /* an attention tile takes (row, query head) pairs */
    WIDE_TILE_PAIRS = 64,
    PARTIAL_EXTRA = 4, /* floats after a split's sums: its highest score and total weight */
    SCORE_RUN = 256,   /* sampling keeps the highest score of each such run of tokens */
    MAX_VOCABULARY = 1 << 20,
};

/* A feed-forward layer's inner values can pass float16's range, so they are kept this much smaller. */
#define FFN_SHRINK 0x1p-4f

/* A row's keys are cut into at most `max_splits` runs of this many pages. */
PACKING_INLINE int split_pages(int max_splits, int position)
{
    return MAX(2, DIVIDE_UP(position / PAGE_TOKENS + 1, max_splits));
}

PACKING_INLINE int split_count(int max_splits, int position)
{
    return DIVIDE_UP(position / PAGE_TOKENS + 1, split_pages(max_splits, position));
}

struct batch_row {
    int32_t token, position, page;
    int32_t span;
    int32_t saves[2]; /* the slots that receive the state after this row, or NO_STATE */
};

struct batch_span {
    int32_t first_row, row_count, state_in;
};

/* Pairs count from (first_row, the group's first head). All of a tile's rows are in one page. */
struct attention_tile {
    const int32_t *pages;
    int32_t first_row, position, first_pair, pair_count;
    int32_t first_partial; /* of first_row; -1 when one thread block takes all of the tile's keys */
};

struct batch_output {
    struct sample_request sample;
    int32_t row;
    bool wants_hidden;
};

struct batch {
    const struct batch_row *rows;
    const struct batch_span *spans;
    const struct attention_tile *tiles[2]; /* narrow, wide */
    const int32_t *partial_rows;
    const struct batch_output *outputs;
    int32_t row_count, span_count, tile_counts[2], partial_count, output_count;
};

/* Upper bounds of the batch's counts. All ints, so that shapes compare as bytes. */
struct batch_shape {
    int rows, spans, tiles[2], partials, outputs;
    int splits[2];               /* the most thread blocks that a tile of this width is spread over */
    int short_spans, long_spans; /* there are such */
};

struct launch {
    cudaStream_t stream;
    bool hopper; /* use bulk copies and wgmma, and let each kernel start while the last one drains */
    int multiprocessors;
    int shared_limit; /* bytes of shared memory that a thread block may have */
    const struct batch *batch;
    struct batch_shape shape;
    struct kernel_trace *trace; /* or NULL */
};

struct norm_args {
    float *residual;     /* [rows][width] */
    const float *update; /* [updates][rows][width]: what the last layer adds, in segments */
    size_t update_stride;
    int updates;
    int hidden, width;
    const float *weight;
    float epsilon;
    struct activations normed;
    float *output_hidden; /* not NULL: only the batch's outputs are normed, and this gets those that ask */
};

struct matmul_args {
    struct packed_matrix matrix;
    struct activations input;
    float *output; /* [segments][rows][matrix.rows] */
    size_t segment_stride;
    struct activations gated; /* when set, this receives silu(even row) * odd row, and `output` nothing */
    float gain;
    int rows;
    const char *name;
};

struct attention_args {
    int heads, kv_heads, head_size, rotary_pairs;
    int max_splits; /* of a row's keys; part of the arithmetic */
    bool gated;
    float epsilon;
    const float *query_norm, *key_norm, *frequencies;
    const float *projected; /* [rows][stride], with queries from 0 */
    int stride, key_offset, value_offset;
    uint16_t *queries; /* [rows][heads][head_size] */
    uint8_t *pages;    /* this layer's part of page 0: [kv_heads][keys, values] */
    size_t page_bytes;
    float *partials; /* [partial][heads][max_splits][head_size + PARTIAL_EXTRA] */
    struct activations output;
};

struct delta_net_args {
    int key_heads, value_heads;
    bool heads_tiled;
    float epsilon;
    const float *conv, *decay_rate, *alpha_bias, *output_norm;
    const float *projected; /* [rows][stride], with qkv from 0 */
    int stride, gate_offset, beta_offset, alpha_offset;
    float *states; /* this layer's part of slot 0: [value_heads][DELTA_STATE_FLOATS] */
    size_t state_floats;
    float *prepared; /* long spans: [rows][qkv, then 4 floats a value head] */
    float *scanned;  /* long spans: [rows][value_heads][DELTA_SIZE] */
    struct activations output;
};

struct sample_args {
    const float *logits; /* [outputs][stride] */
    float *scores;       /* likewise */
    float *maxima;       /* [outputs][scores, logits][runs] */
    int vocabulary, stride;
    struct sample_result *results; /* mapped host memory */
};

/* Says when this build has no code for the device. */
cudaError_t kernels_probe(void);

/* A failed launch shows in cudaGetLastError. */
void launch_embed(const struct launch *launch, const struct packed_matrix *table, float *residual, int width);
void launch_norm(const struct launch *launch, const struct norm_args *args);
/* Returns the segments that it left for the reader to add up: 1, or the matrix's. */
int launch_matmul(const struct launch *launch, const struct matmul_args *args);
/* For a gate and an up projection that could not be paired, because their layouts differ. */
void launch_swiglu(const struct launch *launch, const float *projected, int stride, int up_offset, int width,
                   struct activations gated);
void launch_attention(const struct launch *launch, const struct attention_args *args);
void launch_delta_net(const struct launch *launch, const struct delta_net_args *args);
void launch_sample(const struct launch *launch, const struct sample_args *args);
/* Notes when the last kernel ended. */
void launch_end_of_trace(const struct launch *launch);

/* Above this many rows, a matrix product adds up its own segments. */
enum { MAX_SEGMENTED_ROWS = 512 };

int knob(const char *name, int fallback); /* TUNING ONLY */
