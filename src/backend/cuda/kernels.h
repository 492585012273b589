/* The kernels, as the host's C code launches them. Pointers are the device's.
 *
 * A launch's grid depends only on a `batch_shape`, and kernels read the true counts from the `batch` in device
 * memory. So one captured graph serves every step of a shape. */
#pragma once

#include <cuda_runtime_api.h>

#include "backend/activation.h"
#include "backend/cpu/panel_stack.h"
#include "backend/cuda/packing.h"
#include "backend/cuda/trace.h"
#include "backend/step.h"
#include "base/alloc.h"

enum {
    MAX_HIDDEN = 8192,
    MAX_COLUMNS = 1 << 17,
    KEY_SIZE = 128, /* of a recurrent head; a DeltaNet head's values are as many */
    MAX_VALUE_SIZE = 128,
    MAX_GROUP_COLUMNS = 4096, /* that Mamba-2 norms together */
    CONV_TAPS = 4,
    SHORT_SPAN_ROWS = 16, /* up to here, a DeltaNet layer is one kernel */
    MAX_EXPERTS = 512,
    FEW_ROUTED_ROWS = 8,    /* up to here, every chosen expert takes all rows */
    NARROW_TILE_PAIRS = 16, /* an attention tile takes (row, query head) pairs */
    LARGE_HEAD_SIZE = 512,  /* all its tiles have that many pairs, and read keys and values in two parts */
    LATENT_KEY_SIZE = LARGE_HEAD_SIZE + 64, /* a latent, which is also the value, and then what RoPE turns */
    SINK_HEAD_SIZE = 64,                    /* the only one whose kernels take sinks */

    PARTIAL_EXTRA = 4, /* floats after a split's sums: its highest score and total weight */
    SCORE_RUN = 256,   /* sampling keeps the highest score of each such run of tokens */
    MAX_VOCABULARY = 1 << 20,
    MAX_TILINGS = 12, /* shapes of attention in one model, where that of its last layers counts apart */
};

/* A feed-forward layer's inner values can pass float16's range, so they are kept this much smaller. */
#define FFN_SHRINK 0x1p-4f

/* `masked` is attention over whole spans, or over chosen groups of keys. */
PACKING_INLINE bool has_hopper_tiles(bool hopper, int kv_bits, bool masked, int head_size)
{
    return hopper && kv_bits == 16 && !masked && head_size != LARGE_HEAD_SIZE;
}

/* Whether a product's own kernel has it. The others take one more. */
PACKING_INLINE bool is_fused_activation(enum activation activation)
{
    return activation == ACTIVATION_SWIGLU || activation == ACTIVATION_SQUARED_RELU;
}

PACKING_INLINE int wide_tile_pairs(bool hopper, int head_size)
{
    return head_size == LARGE_HEAD_SIZE ? NARROW_TILE_PAIRS : hopper ? 128 : 64;
}

/* A head's state, then its own copy of its query, key and value windows, so that no two heads share a write. */
PACKING_INLINE int head_state_floats(int value_size)
{
    return KEY_SIZE * value_size + (CONV_TAPS - 1) * (2 * KEY_SIZE + value_size);
}

/* The positions of a span's first and last rows. */
struct span_ends {
    int32_t first, last;
    int32_t reach; /* 0, or the later position up to which a row of an image sees in a sliding window */
};

/* The pages that a row reads, and how they are cut into at most `max_splits` runs. All rows of a page and a reach agree
 * in it, and it depends on their span only where they see all of that. */
struct key_range {
    int first_page, end_page, split_size, splits;
};

SHARED_INLINE struct key_range key_range_of(int window, int max_splits, bool whole_span, int position,
                                            struct span_ends span)
{
    int first = window_first_page(window, position / PAGE_TOKENS);
    if (whole_span)
        first = window ? MAX(span.first + 1 - window, 0) / PAGE_TOKENS : 0;
    int pages = (whole_span ? span.last : window ? MAX(position, span.reach) : position) / PAGE_TOKENS + 1 - first;
    int size = MAX(2, DIVIDE_UP(pages, max_splits));
    struct key_range range = {first, first + pages, size, DIVIDE_UP(pages, size)};
    return range;
}

/* The keys or the values of one head in one page. In 8 or 4 bits, they are followed by a float16 scale for each 64. */
PACKING_INLINE int page_tile_bytes(int head_size, int kv_bits)
{
    return PAGE_TOKENS * head_size * (kv_bits == 16 ? 64 : 4 * kv_bits + 1) / 32;
}

struct batch_row {
    const float *embedding; /* or NULL */
    int32_t token, position;
    int32_t pages[2]; /* that receive its keys: an ordinary one, and one of a window */
    int32_t rope[ROPE_STREAMS];
    struct span_ends span;
    int32_t token_type;
};

/* What recurrent layers walk through: a span's replayed rows, then its own. Its leaves come just before the drafts that
 * they stand in for. */
struct recurrent_row {
    int32_t source; /* a row of the step, or the complement of a log row */
    int32_t record; /* the log row that receives its inputs, or -1 */
    int32_t span;
    int32_t saves[2]; /* the checkpoint and the span's `state_out`, where they get the state after this row */
    bool leaf;        /* later rows do not see it */
};

struct batch_span {
    int32_t first_row, row_count, last_committed; /* in recurrent rows */
    int32_t state_in;
    const float *hidden;
};

/* The last recurrent row that this one sees. Those before the span's first are in its state. */
SHARED_INLINE int row_before(const struct recurrent_row *rows, struct batch_span span, int index)
{
    do
        index--;
    while (index >= span.first_row && rows[index].leaf);
    return index;
}

/* Pairs count from (first_row, the group's first head). All of a tile's rows have one page and one reach. */
struct attention_tile {
    const int32_t *pages;
    int32_t first_row, position, first_pair, pair_count;
    struct span_ends span;
    int32_t first_partial; /* of first_row; -1 when one thread block takes all of the tile's keys */
};

struct batch_output {
    struct sample_request sample;
    int32_t row;
    bool wants_hidden;
};

/* The step's rows as tiles, for all attention ops of one shape. */
struct batch_tiling {
    const struct attention_tile *tiles[2]; /* narrow, wide */
    const int32_t *partial_rows;
    int32_t tile_counts[2], partial_count;
};

struct batch {
    const struct batch_row *rows;
    const struct recurrent_row *recurrent_rows;
    const struct batch_span *spans;
    const struct batch_output *outputs;
    int32_t row_count, recurrent_count, span_count, output_count;
    int32_t leaf_count;                      /* they are the last rows, and are not counted as spans */
    int32_t trunk_pages[MAX_STEP_LEAVES][2]; /* that each leaf's `pages` are filled from */
    struct batch_tiling tilings[MAX_TILINGS];
};

/* Upper bounds of the batch's counts. All ints, so that shapes compare as bytes. */
struct batch_shape {
    int rows, recurrent_rows, spans, leaves, outputs;
    int short_spans, long_spans; /* there are such; how many */
    struct tiling_shape {
        int tiles[2], partials;
        int splits[2]; /* the most thread blocks that a tile of this width is spread over */
    } tilings[MAX_TILINGS];
};

struct launch {
    cudaStream_t stream;
    bool hopper;   /* use bulk copies and wgmma */
    bool overlaps; /* each kernel may start while the last one drains */
    int multiprocessors;
    int shared_limit; /* bytes of shared memory that a thread block may have */
    const struct batch *batch;
    struct batch_shape shape;
    struct kernel_trace *trace; /* or NULL */
};

/* The sorted rows, cut into tiles of one expert each. */
struct expert_tiles {
    int32_t count;
    struct expert_tile {
        int32_t expert, first_row, end_row; /* the end of the expert's rows, which may be past the tile's */
    } tiles[];
};

/* The experts that a layer will probably choose (launch_guess.c). */
struct expert_guess {
    int32_t *input_ready; /* raised once their input is written */
    struct expert_tiles *tiles;
};

/* What a norm adds to its input first: the sum of a product's segments. In a mixture of experts, that is the
 * shared expert's part, and it follows the chosen experts' rows, each with its weight. */
struct residual_update {
    const float *segments; /* [count][rows][width] */
    size_t segment_stride;
    int count;
    const float *expert_rows;            /* [sorted rows][width] */
    const struct expert_choice *choices; /* [rows][CHOICE_STRIDE] */
    int experts_used;
};

struct norm_args {
    const float *input; /* [rows][input_stride] */
    int input_stride;   /* 0 for a row of zeros: a test for NULL would hold up the other loads */
    struct residual_update update;
    float *sum; /* NULL, or receives the input and the update */
    int hidden, width;
    const float *weight; /* NULL leaves the rows as they are */
    float epsilon;
    bool outputs_only;         /* norms only the rows of the batch's outputs */
    bool picked;               /* the input has no others */
    struct activations normed; /* may have no values */
    int first_column;
    float *unrounded;        /* NULL, or the normed rows as [rows][width] */
    bool only_if_asked;      /* it is only for outputs that want their `hidden` */
    struct coded_rows coded; /* may have no chunks */
};

struct group_norm_args {
    struct residual_update from; /* only its segments */
    const float *weight;
    float epsilon;
    int group, width, stride;
    float *output;             /* [rows][stride] */
    struct activations halves; /* may have no values */
};

struct mix_streams_args {
    int count, hidden;
    const float *gates, *streams;
    int gates_stride, streams_stride, stride;
    float *floats;             /* NULL, or [rows][stride] */
    struct activations halves; /* may have no values */
};

struct add_to_streams_args {
    int count, hidden;
    struct residual_update update; /* only its segments */
    struct residual_update gates;  /* likewise; they may be none */
    float *streams;
    int update_stride, gates_stride, streams_stride;
    bool starts; /* they count as zeros */
};

/* Multiplies a value in place, in each form that it has. */
struct scale_args {
    float *segments; /* [count][rows][stride] */
    size_t segment_stride;
    int count, width, stride;
    struct activations halves; /* may have no values */
    float factor;
    const float *factors; /* NULL, or [rows][factors_stride] */
    int factors_stride;
};

/* What a recurrent layer is about to read, to be brought into the L2 cache: `bytes` of each of the first spans' slots.
 */
struct state_warming {
    const uint8_t *start;
    size_t stride;
    int bytes, spans;
};

/* Likewise the last few experts of a guess, whose thread blocks are the last to start. */
struct guess_warming {
    const struct expert_tiles *guessed;
    const uint8_t *start;
    size_t expert_bytes;
    int experts;
};

struct matmul_args {
    struct packed_matrix matrix;
    struct activations input;
    int rows;
    const struct expert_tiles *tiles; /* for a stack of experts: then `rows` is only a bound */
    int tile_width, expected_tiles;
    bool tiles_settled; /* an earlier product has waited for them */
    bool shared_input;  /* every tile reads the first rows */
    float *output;      /* [segments][rows][stride] */
    size_t segment_stride;
    int stride;
    float gain;
    int activated_rows; /* so many of the matrix's go through `activation` to `activated`, rather than to `output` */
    enum activation activation; /* a gate and its up projection are an even row and the odd one after it */
    struct activations activated;
    const struct packed_matrix *next; /* on the host: the next product's, or NULL */
    const char *name;
    const struct route_args *route; /* likewise: NULL, or what to route meanwhile, if matmul_takes_strips */
    struct state_warming states;

    struct expert_guess guess;         /* of a stack: tiles to take while `tiles` are still being chosen */
    const struct expert_tiles *missed; /* and then the rest of those */
    struct guess_warming guesses;
    bool beside_guess;                     /* it runs while a later product takes its guessed tiles */
    int32_t *input_ready;                  /* NULL, or that product's flag, since they have the same input */
    const struct matmul_args *next_router; /* on the host: NULL, or a second matrix for the strips' kernel */
};

struct route_args {
    int count, used, hidden;
    const float *logits; /* [rows][stride] */
    int stride, shared_gate_offset;
    bool sigmoid, shared_gated, normalise;
    const float *choice_bias;
    float scale;
    struct activations normed, sorted;     /* `sorted` may have no values */
    struct expert_choice *chosen, *placed; /* [rows][CHOICE_STRIDE], by expert and by sorted row */
    struct expert_tiles *tiles;
    int width;                  /* of a tile; a power of two */
    const float *expert_scales; /* or NULL */
    int32_t *sources;           /* the row of each sorted row */
    bool rehearses;             /* kernels overlap, so there is time for a dry run */

    struct expert_guess guess;     /* may have no tiles. Those have their sorted rows already */
    struct expert_tiles *missed;   /* then receives the other chosen ones */
    const struct route_args *next; /* on the host: NULL, or a guess to make meanwhile */
    int32_t *input_ready;          /* only a guess has it. That lowers the flag, and writes only its `tiles` */
};

/* For each row, a bit for each group of keys that it sees. */
struct seen_groups {
    uint32_t *bits; /* [rows][words] */
    int words, group_shift;
};

struct attention_args {
    int heads, kv_heads, head_size;
    int key_size; /* of queries too. Only a latent's is not `head_size` */
    int rotary_pairs, rope_streams;
    int tiling;
    int max_splits; /* of a row's keys; part of the arithmetic */
    int kv_bits;
    bool gated, whole_span;
    bool window_pages; /* the pool is one of a window, with pages of its own */
    int window;
    float epsilon, rope_scale;
    float scale; /* of scores, times log2(e) */
    const float *query_norm, *key_norm, *frequencies;
    const float *projected; /* [rows][stride] */
    int stride, query_offset, key_offset, value_offset;
    uint16_t *queries; /* [rows][heads][head_size] */
    uint8_t *pages;    /* this pool's part of page 0: [kv_heads][keys, values] */
    size_t page_bytes;
    float *partials; /* [partial][heads][max_splits][head_size + PARTIAL_EXTRA] */
    struct activations output;
    bool norms_values, reads_only;
    int growth_period;
    float growth_rate;
    const float *sinks;
    struct seen_groups seen;     /* with no bits, a row sees all */
    const float *latent_queries; /* [rows][latent_stride] */
    int latent_stride;
    bool adjacent; /* a latent's value 2j turns with 2j + 1 */
};

/* One pool's part of state slot 0 and of log row 0, and the floats from each to the next. */
struct recurrent_memory {
    float *states, *log;
    size_t state_floats, log_floats;
};

struct recurrent_args {
    bool mamba; /* otherwise Gated DeltaNet */
    bool sigmoid_gate;
    int key_heads, heads, value_size;
    bool heads_tiled;
    float epsilon, step_min, step_max;
    const float *conv, *conv_bias, *decay_rate, *alpha_bias, *skip, *output_norm;
    const float *gates, *inputs; /* [rows][stride]; the convolution's channels come first in `inputs` */
    int stride, query_offset, key_offset, value_offset, beta_offset, alpha_offset;
    struct recurrent_memory memory; /* [heads][head_state_floats]; a log row is laid out as `inputs` */
    float *prepared;                /* DeltaNet's long spans: [recurrent rows][channels, then 4 floats a head] */
    float *scanned;                 /* [recurrent rows][heads][value_size] */
    struct activations output;
};

struct token_shift_args {
    int hidden, width;
    float epsilon;
    const float *norm, *previous_norm;
    const float *input, *shifted; /* [rows][width] and [rows][shifted_stride]; the latter may be NULL */
    int shifted_stride, first;    /* of the columns that it takes from `shifted`, from the memory and from a span */
    struct recurrent_memory memory;
    struct activations output;
};

/* Gated results are kept FFN_SHRINK times smaller, since they are products of three projections. */
struct short_conv_args {
    int width, taps, dilation;
    float *ungated; /* NULL, or [rows][stride], which receives silu(conv) in place of `output` */
    const float *weights;
    const float *projected; /* [rows][stride] */
    int stride;
    struct recurrent_memory memory;
    struct activations output;
};

struct span_conv_args {
    int hidden, width, taps, group;
    const float *base, *coefficients; /* the latter is [rows][stride] */
    int stride;
    struct residual_update from; /* only its segments */
    float *residual;             /* is added to, or if it is NULL the result goes to `output` */
    struct activations output;
};

struct sample_args {
    const float *logits; /* [outputs][stride] */
    float *scores;       /* likewise */
    float *maxima;       /* [outputs][scores, logits][runs] */
    int vocabulary, stride;
    struct sample_result *results; /* mapped host memory */
};

/* Says when this build has no code for the device. Otherwise it gives the architecture that the code was written for,
 * such as 80. */
cudaError_t kernels_probe(int *architecture);
/* Loads every kernel on the current device, so that the driver compiles none in a step. */
cudaError_t kernels_prepare(void);

/* A failed launch shows in cudaGetLastError. */
void launch_embed(const struct launch *launch, const struct packed_matrix *table, float *output, int width);
/* As struct embed_op says, with a scale that is not 0. */
void launch_scaled_embed(const struct launch *launch, const struct packed_matrix *table, float *output, int width,
                         float scale, bool by_token);
void launch_group_norm(const struct launch *launch, const struct group_norm_args *args);
void launch_scale(const struct launch *launch, const struct scale_args *args);
/* For rows that are wider than a norm kernel takes. */
void launch_add(const struct launch *launch, float *sums, const struct residual_update *update, int stride);
/* Into some columns of a wider row. After the last of them come `zeros` more. */
void launch_copy_columns(const struct launch *launch, float *to, int to_stride, const struct residual_update *from,
                         int from_stride, int width, int zeros);
void launch_soft_cap(const struct launch *launch, float *logits, int stride, float cap);
void launch_norm(const struct launch *launch, const struct norm_args *args);
/* Returns the segments that it left for the reader to add up: 1, or the matrix's. */
int launch_matmul(const struct launch *launch, const struct matmul_args *args);
/* Whether it is small enough for matmul_strips.cu. */
bool matmul_takes_strips(const struct launch *launch, const struct matmul_args *args);
/* For a gate and an up projection that could not be paired, because their layouts differ. */
void launch_swiglu(const struct launch *launch, const struct matmul_args *product, int up_offset, int width);
/* For an activation that is not fused. */
void launch_activation(const struct launch *launch, const struct matmul_args *product, int segments, int up_offset,
                       int width);
void launch_route(const struct launch *launch, const struct route_args *args);
void launch_short_conv(const struct launch *launch, const struct short_conv_args *args);
void launch_mix_streams(const struct launch *launch, const struct mix_streams_args *args);
void launch_add_to_streams(const struct launch *launch, const struct add_to_streams_args *args);
/* Copies the rows of the outputs that want their `hidden`, at any width. */
void launch_pick_rows(const struct launch *launch, const float *rows, float *picked, int stride);
void launch_span_conv(const struct launch *launch, const struct span_conv_args *args);
void launch_attention(const struct launch *launch, const struct attention_args *args, bool only_store);
void launch_recurrent(const struct launch *launch, const struct recurrent_args *args);
void launch_token_shift(const struct launch *launch, const struct token_shift_args *args);
void launch_sample(const struct launch *launch, const struct sample_args *args);
/* Notes when the last kernel ended. */
void launch_end_of_trace(const struct launch *launch);

/* Above this many rows, a matrix product adds up its own segments. */
enum { MAX_SEGMENTED_ROWS = 512 };
