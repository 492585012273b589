/* What a model asks its devices to compute: programs of ops, with the weights and the pools that they use.
 *
 * An op reads and writes *values*, each of which has a float32 row for every row of the step. A value lives within one
 * program. What outlasts a step is in a *pool*, such as a layer's KV cache. src/model/lower.c writes graphs, and a
 * back end knows nothing of a model but its graph. */
#pragma once

#include "backend/activation.h"
#include "backend/backend.h"
#include "backend/layout.h"
#include "backend/ngram_table.h"

enum {
    NO_VALUE = 0,
    MAX_PARTS_OF_PRODUCT = 4,
};

/* Floats that an op applies as they stand. Once the graph is loaded, they are in the memory of the op's device. */
struct vector {
    const float *values; /* NULL where an op may do without */
    int count;
};

struct graph_value {
    int width;
    bool outputs_only; /* it has rows only for the step's outputs */
    /* In a mixture of `experts`, it has `fan_out` rows in place of each: one for every chosen expert. With no width, it
     * is the routing itself: which experts those are, and their weights. */
    int experts, fan_out;
};

/* Matrices that meet the same input. A device may pack them as one. */
struct weights {
    struct matrix_source matrices[MAX_PARTS_OF_PRODUCT];
    int count;
    enum activation activation;
    const float
        *dot;        /* [columns] or NULL: one more part, a single column, which is the input's dot product with this */
    int experts;     /* if not 0, each matrix is a stack of so many */
    int heads;       /* likewise, but each of the stack meets its own run of the input's columns: see product_op */
    bool split_sums; /* each sum may be cut into runs that the shape alone fixes, to spread a product with few rows */
    int layer;

    /* Placement's decisions: */
    int device;
    bool offloaded; /* on the CPU, though its op runs on a GPU, which has the CPU compute it or does as the CPU does */
    int cached_experts;  /* of offloaded ones, the GPU keeps copies of so many */
    size_t paging_bytes; /* if not 0, the CPU keeps only so much of these experts, and reads the rest when needed */

    void *loaded; /* the device's own form */
};

/* How many matrices each of the weights' is a stack of. */
static inline int stack_of(const struct weights *weights)
{
    return weights->experts ? weights->experts : weights->heads ? weights->heads : 1;
}

enum pool_kind {
    POOL_KV,        /* keys and values of every position, in the sequence's pages */
    POOL_WINDOW_KV, /* those of a sliding window alone. They lie in its state, so they do not grow with the context */
    POOL_RECURRENT, /* a fixed state, and for each draft row a log row from which the state can be advanced */
};

/* One layer's share of what sequences keep between steps. Ops of several programs, or layers, may use one pool. */
struct state_pool {
    enum pool_kind kind;
    int kv_heads, head_size;
    int window;       /* a row sees only keys that are fewer positions back; 0 is all, and only for POOL_KV */
    int state_floats; /* about what a recurrent pool holds, for placement */
    int latent_size;  /* if not 0, no values are kept: a head's are the first so many of its key. A multiple of 32 */
    int key_group; /* of sparse attention: the consecutive keys that are chosen together. From 2 to 32, a power of 2 */
    int layer, device;

    size_t bytes, log_bytes; /* of a page or a state, and of a log row. The device says, when it compiles an op */
    /* Where its share of page, state or log row 0 is, and the bytes from each to the next. */
    uint8_t *base, *log;
    size_t stride, log_stride;
};

enum op_kind {
    OP_EMBED,          /* struct embed_op */
    OP_NORM,           /* struct norm_op */
    OP_COPY,           /* out[column...] = in. Where `out` has only outputs' rows, this picks them */
    OP_ADD,            /* out = residual + in */
    OP_SCALE,          /* struct scale_op */
    OP_PRODUCT,        /* struct product_op */
    OP_ATTEND,         /* struct attend_op */
    OP_SCAN,           /* struct scan_op */
    OP_TOKEN_SHIFT,    /* struct token_shift_op */
    OP_SHORT_CONV,     /* struct short_conv_op */
    OP_SELECT_KEYS,    /* struct select_keys_op */
    OP_SPARSE_ATTEND,  /* as OP_ATTEND's struct, over the keys that `second` selects. See select_keys_op */
    OP_MIX_STREAMS,    /* out = the sum, over runs as wide as `out`, of sigmoid(in) * second */
    OP_ADD_TO_STREAMS, /* run i of out = that of residual + in * 2 sigmoid(second[i]), or + in with no `second` */
    OP_NGRAMS,         /* out = the table's row for each head. The pool keeps the last tokens */
    OP_NGRAM_GATE,     /* struct ngram_gate_op */
    OP_SPAN_CONV,      /* struct span_conv_op */
    OP_ROUTE,          /* struct route_op */
    OP_COMBINE,     /* out = residual + each chosen expert's row of `in` by its weight, best first, + gate * second */
    OP_SAMPLE,      /* struct sample_op */
    OP_LAYER_NORM,  /* struct layer_norm_op */
    OP_POSITIONS,   /* struct positions_op */
    OP_SPAN_ATTEND, /* struct span_attend_op */
    OP_POOL,        /* ends its program: an output's `hidden` = its row of `in`, or the mean of its span up to there */
    OP_PATCHES,     /* out = the row's own embedding, which is a patch's pixels */
    OP_JOIN,        /* struct join_op */
    OP_CLAMP,       /* out = `in`, within the bounds of struct clamp_op. `out` may be `in` */
    OP_GEGLU,       /* out = tanh_gelu(in) * second, where both are products' results */
    OP_KINDS,
};

/* A place in a product's result, which has a part for each matrix. Devices may pad the parts. */
struct column {
    int part, first;
};

/* out = weights[token] * scale, or the row's own embedding as it is */
struct embed_op {
    float scale;   /* 0 is none */
    bool by_token; /* even for a row that has an embedding */
};

/* out = in / sqrt(mean(in^2) + epsilon) * weight */
struct norm_op {
    struct vector weight;
    float epsilon;
    int group; /* if not 0, the mean is taken over each run of so many columns */
};

/* out = in * factor, times the columns of any `second` from `first` on. `out` may be `in`. */
struct scale_op {
    float factor;
    int first;
};

/* Each of the weights' matrices times `in`, plus its bias. Those that the activation takes make `activated`, and the
 * others are the parts of `out`. With a `routing`, each row meets the matrices of its chosen experts. */
struct product_op {
    int first_wanted; /* the parts before this may be left out */
    /* Weights with `heads` have one matrix, whose heads have a multiple of 32 rows each. In `in`, so many more columns
     * follow each head's inputs, and they follow its results in `out` unchanged. */
    int carried;
};

/* Value j < pairs of a head turns with value j + pairs. The angle is the float32 sum, over the streams, of the row's
 * position in that stream * frequencies[stream][j]. Sines and cosines are multiplied by `scale`. */
struct rope {
    int pairs, streams;
    struct vector frequencies;
    float scale;
    int first;     /* values are counted from here, and those before it stay */
    bool adjacent; /* value 2j turns with 2j + 1 instead */
};

/* Norms and turns each query and key head, and stores the keys and values in the pool, as float16 or in 8 bits. If it
 * has an `out`, that is the causal softmax(scale * q k) v, where a row reads even its own key from the pool.
 * Query head h reads key/value head h / (heads / kv_heads). The queries are in `second` if there is one. */
struct attend_op {
    int heads;
    struct column query, key, value; /* the last two may be the same: values are read before keys are changed */
    bool gated; /* each query head is followed by a gate of its size, and its result is scaled by sigmoid(gate) */
    struct vector query_norm, key_norm; /* RMS norms of a head's first `count` values, or none */
    float epsilon, scale;
    struct rope rope;
    bool whole_span;     /* a row also sees the later rows of its span, so its result depends on where that ends */
    bool norms_values;   /* each value head gets an RMS norm without weights */
    bool reads_only;     /* it has no keys or values: an earlier op has stored them. It can take outputs' rows alone */
    struct vector sinks; /* [heads] scores that count in the softmax, but have no value; or none */
    /* With a period, `scale` is multiplied by 1 + rate * log(1 + floor(position / period)). */
    struct scale_growth {
        int period;
        float rate;
    } growth;
};

/* Selects the keys that each row attends to. A whole group's key is the mean of its rows' keys, normed, and turned as
 * its first row. Its score is the sum of max(query . key, 0) over the row's queries, which are normed and turned.
 * `out`, if there is one, lists the best groups in ascending order, with ties going to the earlier. The row sees those
 * and its own unfinished group. A row with no more whole groups than that sees all, and its `out` is not written. */
struct select_keys_op {
    int heads;
    struct column query, key;
    struct vector query_norm, key_norm;
    float epsilon;
    struct rope rope;
};

/* A causal depthwise convolution, whose taps are `dilation` rows apart. The pool keeps the rows that it needs. */
struct short_conv_op {
    enum conv_rule {
        CONV_SILU,  /* out = silu(conv(in)) */
        CONV_GATED, /* out = c * conv(b * x), where b, c and x are the thirds of `in` */
    } rule;
    int taps, dilation;
    struct vector weights; /* [taps][width], the newest tap last */
};

/* For each run of `size` columns of the keys and of `second`, with
 *     s = (rms_norm(key) * key_norm) . (rms_norm(second) * query_norm) / sqrt(size)
 * that run of out = value * sigmoid(sign(s) * sqrt(max(|s|, 1e-6))). There is one value, of `size`. */
struct ngram_gate_op {
    int size;
    struct column keys, value;
    struct vector key_norm, query_norm;
    float epsilon;
};

/* The channels pass a causal depthwise convolution and SiLU, and give each head a query q, a key k and a value v.
 * With step = softplus(alpha + alpha_bias), each head's state S[key_size][value_size] then takes the rows in turn. */
enum scan_rule {
    /*     q, k = x / sqrt(sum(x^2) + 1e-6);  q /= sqrt(key_size)
     *     S *= exp(decay_rate * step);  S += k (sigmoid(beta) * (v - S'k))'
     *     out = rms_norm(S'q) * output_norm * silu(gate), where output_norm is [value_size] */
    SCAN_GATED_DELTA,
    /*     step = clamp(step, step_min, step_max);  S = S * exp(decay_rate * step) + k (step * v)'
     *     out = rms_norm((S'q + skip * v) * silu(gate)) * output_norm
     * where the heads that share a key head are normed together, and output_norm is [heads][value_size] */
    SCAN_MAMBA2,
};

struct scan_op {
    enum scan_rule rule;
    int heads, key_heads, key_size, value_size, taps;
    bool sigmoid_gate; /* in place of the delta rule's silu(gate) */
    bool heads_tiled;  /* head h reads key head h % key_heads, rather than h / (heads / key_heads) */
    struct column gates, channels, betas, alphas;  /* in this order */
    int query_channel, key_channel, value_channel; /* where each starts among the channels */
    struct vector conv, conv_bias;                 /* [channels][taps], the newest tap last; [channels] or none */
    struct vector decay_rate, alpha_bias, skip;    /* [heads] */
    struct vector output_norm;
    float step_min, step_max, epsilon;
};

static inline int scan_channels(const struct scan_op *scan)
{
    return 2 * scan->key_heads * scan->key_size + scan->heads * scan->value_size;
}

/* out = [rms_norm(in) * norm, rms_norm(the sequence's previous row of `second`) * previous_norm]
 * The pool keeps that row between steps, and a span's `hidden` overrides it. With no `second`, every span has one row
 * and no `state_out`. */
struct token_shift_op {
    struct vector norm, previous_norm;
    float epsilon;
    int first, width; /* `second`, the pool and `hidden` have `width` columns, and it takes those from `first` on */
};

/* A causal convolution within each span, whose kernel each row adjusts. With c the row's own `second` from
 * `first_coefficient` on, as [tap][width / group]:
 *     out[i] = residual[i] + sum of (base[tap][i] + c[tap][i / group]) * in[i] of `tap` rows back */
struct span_conv_op {
    int taps, group, first_coefficient;
    struct vector base;
};

/* Makes a routing. An expert's weight is the softmax or the sigmoid of its logit. Those with the highest weight +
 * choice_bias are chosen, and ties go to the lower index. With `normalize`, their weights are divided by their sum +
 * 1e-20. Then they are multiplied by `scale`. The gate that OP_COMBINE applies is 1, or sigmoid(shared_gate). */
struct route_op {
    enum scoring { SCORING_SOFTMAX, SCORING_SIGMOID } scoring;
    struct column logits, shared_gate;
    bool shared_gated, normalize;
    struct vector choice_bias; /* [experts], only with sigmoid scoring; or none */
    float scale;
    struct vector expert_scales; /* [experts], by which the weights are multiplied last; or none */
};

/* Fills in the step's outputs: logits = weights * in, the token sampled from them, and `second` as their `hidden`.
 * It ends its program. */
struct sample_op {
    int vocabulary; /* the rows of the weights that are scored: all, or a multiple of 256 */
    float softcap;  /* if not 0, a logit x becomes softcap * tanh(x / softcap) */
};

/* out = (in - mean(in)) / sqrt(variance(in) + epsilon) * weight + bias */
struct layer_norm_op {
    struct vector weight, bias;
    float epsilon;
};

/* out = residual + types[the row's token type] + table[its position]. Either may be none.
 * With a `side`, the table is a square that is stretched over an image, as backend/patch_grid.h says.
 * Or with `by_axis` it is [2][side], and a patch gets the first's entry for its column and the second's for its row. */
struct positions_op {
    struct vector types, table;
    int side;
    bool by_axis;
};

/* An output's row of `out` is made from so many rows of `in`, which end at its own: they are laid side by side, or with
 * a `scale`, out = their sum * scale + bias. */
struct join_op {
    int rows;
    struct vector scale, bias;
};

struct clamp_op {
    float least, most;
};

/* softmax(scale * q k) v over all the rows of a span, which is a whole sequence. It keeps nothing, and so has no pool.
 * RoPE may turn the queries and keys of `in` where they lie. */
struct span_attend_op {
    int heads, head_size;
    struct column query, key, value;
    float scale;
    struct rope rope;
    bool turns_halves; /* each half of a head turns as a head of its own would, by its half of the rope's pairs */
};

struct op {
    enum op_kind kind;
    const char *name; /* for traces and messages */
    int layer;        /* placement moves the ops, weights and pools of a layer together */
    bool movable;     /* to the CPU, when a GPU cannot hold them all */
    bool pauses;      /* after it, a long step lets others use the device, and may be abandoned */
    int device;
    union {
        int inputs[4];
        struct {
            int in, second, routing;
            int residual; /* NO_VALUE, which counts as zeros, or `out` itself */
        };
    };
    union {
        int outputs[2];
        struct {
            int out, activated;
        };
    };
    struct weights *weights;
    struct state_pool *pool;
    union {
        struct embed_op embed;
        struct norm_op norm;
        struct scale_op scale;
        int column; /* of OP_COPY */
        struct product_op product;
        struct attend_op attend;
        struct scan_op scan;
        struct token_shift_op token_shift;
        struct short_conv_op short_conv;
        struct select_keys_op select_keys;
        struct ngram_table *ngrams;
        struct ngram_gate_op ngram_gate;
        struct span_conv_op span_conv;
        struct route_op route;
        struct sample_op sample;
        struct layer_norm_op layer_norm;
        struct positions_op positions;
        struct span_attend_op span_attend;
        struct join_op join;
        struct clamp_op clamp;
        bool averages; /* of OP_POOL */
    };

    /* The device's own: */
    bool fused;      /* it runs as one with the next op, so the values of both are alive throughout both */
    void *workspace; /* scratch that only this op needs */
};

/* Consecutive ops. */
struct program {
    int first, end;
};

/* Zero-initialised is empty. Pools lie in a page or a state in the order of their list. */
struct graph {
    struct program programs[PROGRAM_COUNT];
    struct op *ops;
    struct graph_value *values; /* the first is NO_VALUE */
    struct weights **weights;
    struct state_pool **pools;
    int op_count, value_count, weights_count, pool_count, layer_count;
    int other_cards; /* GPUs beside the main one */
    size_t op_capacity, value_capacity;
};

void graph_free(struct graph *graph);

int graph_add_value(struct graph *graph, struct graph_value value);
void graph_add_op(struct graph *graph, struct op op);
struct weights *graph_add_weights(struct graph *graph, struct weights weights);
struct state_pool *graph_add_pool(struct graph *graph, struct state_pool pool);

enum { MAX_OP_VECTORS = 6 };

/* Lists those that the op has, and returns how many. */
int op_vectors(struct op *op, struct vector *list[MAX_OP_VECTORS]);

/* The first op after this one that reads the value, or NULL. */
const struct op *graph_next_reader(const struct graph *graph, const struct op *op, int value);

/* The next op whose product reads whole matrices, rather than chosen experts; or NULL if the program has none left. */
const struct op *graph_next_product(const struct graph *graph, struct program program, const struct op *op);

/* Whether the op's result matters only in the rows of the step's outputs: nothing that sequences keep follows from it,
 * and no other row. */
bool graph_serves_only_outputs(const struct graph *graph, struct program program, const struct op *op);

/* The weights' `dot`, for a device that takes it as one more matrix. */
struct matrix_source dot_matrix(const struct weights *weights);
