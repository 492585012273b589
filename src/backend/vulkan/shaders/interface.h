/* What the host and the shaders agree on. This file is both C and GLSL.
 *
 * There are no descriptors: a uint64_t is a device address, or 0 for none. A kernel's arguments are push constants, of
 * which every device has 128 bytes, and what fixes its loops are specialisation constants. */

#ifndef VULKAN_INTERFACE_H /* GLSL has no #pragma once */
#define VULKAN_INTERFACE_H

#ifdef VULKAN /* the shader compiler defines this */
#define STRUCT
#define NUMBER(name, value) const int name = value;
#define CONSTANT(id, name) layout(constant_id = id) const int name = 64;
#else
#include <stdint.h>
#define STRUCT struct
#define NUMBER(name, value) enum { name = (value) };
#define CONSTANT(id, name) enum { name = (id) };
#endif

/* clang-format off */
NUMBER(TEAM, 8)               /* lanes that shuffle among themselves. Every supported subgroup is a multiple of it */
NUMBER(ROW_THREADS, 256)      /* of a kernel that ends in `emit`: each has four columns of a row */
NUMBER(RUN_RECORD_BYTES, 48)  /* 32 activations as bytes; then for each 16 of them their sum; then their scales */
NUMBER(FLOAT_BLOCK, 32)       /* columns whose float products are summed before they join the row's sum */
NUMBER(TILE_ROWS, 8)          /* the most that one thread of a product takes */
NUMBER(TILED_PANELS, 4)       /* a workgroup of the tiled product takes so many panels, */
NUMBER(TILED_TILES, 4)        /* and so many tiles of rows */
NUMBER(STAGED_SLOTS, 4)       /* one that stages its operands takes so many panels, or blocks of one, */
NUMBER(STAGED_CHUNK, 64)      /* so many columns of each at a time, */
NUMBER(STAGED_ROWS, 32)       /* and so many rows by dot products, */
NUMBER(MATRIX_ROWS, 64)       /* or on cooperative matrices unless they are few */
NUMBER(MAX_SPLITS, 64)        /* of a row's keys */
NUMBER(PARTIAL_HEADER, 4)     /* floats before a split's values: its highest score and its total, then padding */
NUMBER(MAX_EXPERTS, 1024)
NUMBER(MAX_CHOSEN_EXPERTS, 15) /* so that a grid has room for all the pairs of a step */
NUMBER(MAX_HISTORY, 12)       /* rows that a convolution keeps */
NUMBER(SCORE_CHUNK, 256)      /* tokens that share a peak */
NUMBER(SCORED_GROUPS, 256)    /* of keys, in one workgroup of `select_score` */
NUMBER(MAX_INDEXER_WIDTH, 4096) /* of a row's queries, which that holds in shared memory */

CONSTANT(0, THREADS)
CONSTANT(1, MODE)             /* one of the kernel's own list, below */
CONSTANT(2, EMITTED_BLOCK)    /* `emit` also quantises, in blocks of so many; or 0 */
CONSTANT(3, CODE_BITS)        /* from here to CODE_TABLE_3, a weight layout (backend/layout.h) */
CONSTANT(4, CODE_BLOCK)
CONSTANT(5, CODE_GROUP)
CONSTANT(6, CODE_ZERO)
CONSTANT(7, HAS_MIN)
CONSTANT(8, SUB_BITS)
CONSTANT(9, SUBS_OFFSET)
CONSTANT(10, CODES_OFFSET)
CONSTANT(11, BLOCK_BYTES)
CONSTANT(12, IS_BF16)
CONSTANT(13, HAS_TABLE)
CONSTANT(14, CODE_TABLE_0)
CONSTANT(15, CODE_TABLE_1)
CONSTANT(16, CODE_TABLE_2)
CONSTANT(17, CODE_TABLE_3)
CONSTANT(18, THREAD_ROWS)
CONSTANT(19, UNROLL)          /* runs whose weights are loaded together, chunks on matrices, or a scan's turns */
CONSTANT(20, ROUND_BLOCKS)    /* that a workgroup of the product for few rows takes between two barriers */
CONSTANT(21, HEADS)
CONSTANT(22, KV_HEADS)
CONSTANT(23, KEY_SIZE)
CONSTANT(24, VALUE_SIZE)
CONSTANT(25, IS_LATENT)
CONSTANT(26, KV_BITS)
CONSTANT(27, QUERIES)         /* that share one read of the keys */
CONSTANT(28, ACTIVATION)
CONSTANT(29, NORMED_COLUMNS)
CONSTANT(30, MATRIX_M)        /* the shape of a cooperative product: rows, outputs and columns */
CONSTANT(31, MATRIX_N)
CONSTANT(32, MATRIX_K)
CONSTANT(33, SLICES)          /* teams that share a block of a product */
CONSTANT(34, ROPE_PAIRS)      /* these four are a struct rope (backend/graph.h) */
CONSTANT(35, ROPE_FIRST)
CONSTANT(36, ROPE_RUN)        /* so many values turn with the next so many */
CONSTANT(37, ROPE_STREAM_COUNT)
CONSTANT(38, KEY_GROUP)       /* of sparse attention, or 0 */
CONSTANT(39, CHOSEN_GROUPS)
CONSTANT(40, FORM_SIZE_BITS)  /* these six are a compact form (backend/compact.h), or 0 */
CONSTANT(41, FORM_OFFSET)
CONSTANT(42, FORM_INDEX_BITS)
CONSTANT(43, FORM_POINT_COLUMNS)
CONSTANT(44, FORM_SIGNS)
CONSTANT(45, FORM_RUN_SUBS)
CONSTANT(46, FP8_FORM)        /* 1 + an enum fp8_form, or 0 */
CONSTANT(47, SUBGROUP_ROWS)   /* that a subgroup takes on cooperative matrices */
NUMBER(CONSTANT_COUNT, 48)

/* Modes of `elements` */
NUMBER(ELEMENTS_COPY, 0)
NUMBER(ELEMENTS_PICK, 1)
NUMBER(ELEMENTS_ADD, 2)
NUMBER(ELEMENTS_SCALE, 3)
NUMBER(ELEMENTS_ACTIVATE, 4)
NUMBER(ELEMENTS_COMBINE, 5)
NUMBER(ELEMENTS_MIX_STREAMS, 6)
NUMBER(ELEMENTS_ADD_TO_STREAMS, 7)
NUMBER(ELEMENTS_SPAN_CONV, 8)
NUMBER(ELEMENTS_POSITIONS, 9)
NUMBER(ELEMENTS_POOL, 10)
NUMBER(ELEMENTS_PATCHES, 11)
NUMBER(ELEMENTS_GRID_POSITIONS, 12)
NUMBER(ELEMENTS_AXIS_POSITIONS, 13)
NUMBER(ELEMENTS_JOIN, 14)
NUMBER(ELEMENTS_JOIN_SUM, 15)
NUMBER(ELEMENTS_CLAMP, 16)
/* Of `norm` */
NUMBER(NORM_ROW, 0)
NUMBER(NORM_GROUPS, 1)
NUMBER(NORM_PREVIOUS_ROW, 2)
NUMBER(NORM_LAYER, 3)
NUMBER(NORM_ODD_GROUPS, 4)    /* that are no multiple of a team's 32 columns */
/* Of the products: which matrix of the stack a row meets */
NUMBER(STACK_SINGLE, 0)
NUMBER(STACK_CHOSEN, 1)       /* a tile is one pair of a row and an expert */
NUMBER(STACK_SORTED, 2)       /* tiles come from `sort_pairs` */
NUMBER(STACK_HEADS, 3)
/* Of `attend` and `attend_finish` */
NUMBER(ATTEND_SPLIT, 0)       /* a workgroup takes one split of the keys */
NUMBER(ATTEND_WHOLE, 1)       /* it takes them all, and merges them as it goes */
/* Of `select_place` */
NUMBER(SELECT_ROWS, 0)        /* keeps each row's key as it came, and prepares its queries */
NUMBER(SELECT_GROUPS, 1)      /* makes the key of each group that a row ends */
/* Of the scan's kernels */
NUMBER(RULE_DELTA, 0)
NUMBER(RULE_MAMBA, 1)
/* clang-format on */

/* The step's tables. Each is padded to the rounded shape. */

struct row_entry {
    uint64_t embedding;
    uint64_t pages[2]; /* tables of the addresses of its sequence's pages: ordinary ones, and those of windows */
    int token, position;
    int rope[3];
    int before, left; /* its span's rows before it, and from it on. None are left in padding */
    int span, turn, token_type;
    int ahead, unused;
};

/* A span's turns are the rows that it replays, and then its own. */
struct turn_entry {
    uint64_t log; /* the log row that it replays or records */
    int row;      /* or -1 if it is replayed */
    int span;     /* or -1 in padding */
};

struct save_entry {
    uint64_t state; /* receives the state after this turn */
    int turn, unused;
};

struct span_entry {
    uint64_t state_in, hidden, saves;
    int first_row, first_turn, replayed, turns, recorded, save_count;
};

struct output_entry {
    uint64_t seed, edits, allowed;
    float temperature, top_p, min_p;
    int top_k, edit_count, logprobs, top_logprobs, wants_hidden;
    int row, position;
};

/* Parts of arguments. */

struct view {
    uint64_t at;
    int stride, width; /* in floats */
};

struct target {
    STRUCT view floats; /* not written if it is at 0 */
    uint64_t codes;
};

/* Rows that a sequence remembers: its state keeps the last `kept`, and its log those of drafts. */
struct history {
    STRUCT view rows;
    uint64_t turns, spans;
    int state_offset, log_offset, kept, log_width;
};

struct paged_keys {
    uint64_t rows;
    int table, offset; /* which of a row's tables has the pool's pages, and where the pool lies in each */
    int window, whole_span;
};

/* Each kernel's arguments. */

struct embed_args {
    STRUCT target to;
    uint64_t rows, panels, grid, row_scales;
    int panel_bytes, by_token;
    float scale;
};

struct elements_args {
    STRUCT target to;
    STRUCT view first, second, residual;
    uint64_t rows, outputs;
    uint64_t vector; /* a span convolution's base, a routing's weights, or a join's scale */
    float factor, least, most;
    int count; /* of chosen experts, of taps, of joined rows, or along a side of a table of positions */
    int group; /* columns that share a coefficient */
};

struct norm_args {
    STRUCT target to;
    STRUCT history from; /* only NORM_PREVIOUS_ROW reads more than its rows */
    uint64_t weight, bias, rows;
    float epsilon;
    int group, hidden_first;
};

struct product_args {
    STRUCT view to;
    uint64_t from; /* floats, or run records */
    uint64_t panels, grid, row_scales, biases;
    uint64_t choices, tiles, order;
    int from_bytes, panel_bytes, stack_panels, panel_count, columns;
    int rows, tile_count, pairs_per_input, adds;
    int head_from_bytes, head_to_columns;
};

struct place_args {
    STRUCT paged_keys keys;
    STRUCT view queries_in;
    uint64_t keys_in, values_in, queries, query_norm, key_norm, frequencies;
    int keys_stride, key_norm_count;
    float epsilon, scale, rope_scale, growth_rate;
    int growth_period, gated, norms_values;
};

struct attend_args {
    STRUCT paged_keys keys;
    STRUCT view chosen; /* of sparse attention: each row's groups, as integers */
    uint64_t queries, partials;
    int first_row, tile_rows, chunks;
};

struct select_args {
    STRUCT paged_keys keys;
    STRUCT view queries_in, scores, chosen; /* `scores` starts at `first_row` */
    uint64_t keys_in, queries, query_norm, key_norm, frequencies;
    float epsilon, rope_scale;
    int first_row;
};

struct ngram_gate_args {
    STRUCT view to, keys, queries;
    uint64_t values, key_norm, query_norm; /* the first has the keys' stride */
    float epsilon;
};

struct attend_finish_args {
    STRUCT target to;
    STRUCT paged_keys keys;
    STRUCT view gates;
    uint64_t partials, sinks;
};

struct scan_prepare_args {
    STRUCT history channels;
    STRUCT view prepared; /* for each turn: the channels, then each head's decay and step */
    uint64_t conv, conv_bias, decay_rate, alpha_bias;
    int betas, alphas, query_channel, key_channel;
    float step_min, step_max;
};

struct scan_args {
    STRUCT view prepared, scanned;
    uint64_t spans, skip;
    int state_offset, channels, query_channel, key_channel, value_channel, heads_tiled;
};

struct scan_finish_args {
    STRUCT target to;
    STRUCT view scanned, gates;
    uint64_t weight;
    float epsilon;
    int sigmoid_gate;
};

struct short_conv_args {
    STRUCT target to;
    STRUCT history from;
    STRUCT view gates;
    uint64_t rows, weights;
    int taps, dilation;
};

struct route_args {
    STRUCT view logits;
    uint64_t shared_gates, choice_bias, expert_scales;
    uint64_t choices, weights; /* [row][chosen], and [row][chosen + 1] */
    int chosen, sigmoid_scoring, normalizes;
    float scale;
};

struct sort_args {
    uint64_t choices, order;
    uint64_t tiles[2]; /* narrow ones, and wide ones for cooperative matrices */
    int tile_rows[2], tile_counts[2];
    int pairs, experts;
};

struct sample_args {
    STRUCT view logits, hidden;
    uint64_t outputs, scores, peaks, candidates;
    uint64_t results, hidden_out; /* in the host's memory */
    float softcap;
};

struct probe_args {
    uint64_t results;
    float factor, addend;
    int half_bits, reach;
};

#endif
