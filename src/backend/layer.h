/* What a model asks a back end to compute: a list of layers over a float32 residual stream x.
 *
 * With n = x / sqrt(mean(x^2) + epsilon) * norm, a mixer or feed-forward layer adds f(n) to x. A layer is as large
 * as it is so that each back end may fuse its insides as suits the hardware. Loaders undo a file format's habits
 * (the +1 in norms, permuted rows), so vectors here are used as they stand. Nothing in a spec outlives load_layer. */
#pragma once

#include "backend/layout.h"

struct backend;

enum { MAX_BLOCK_ROWS = 17 };

enum layer_kind {
    LAYER_EMBEDDING,
    LAYER_ATTENTION,
    LAYER_DELTA_NET,
    LAYER_GATED_FFN,
    LAYER_HEAD,
    LAYER_DRAFT_INPUT,
    LAYER_EXPERTS,
    LAYER_MAMBA,
    LAYER_FEATURE,
    LAYER_FEATURE_MIX,
};

/* A loaded layer. Each back end puts this first in a struct of its own. */
struct layer {
    enum layer_kind kind;
    struct backend *backend; /* the device that holds its weights, and frees them when it closes */
};

/* x = table[token] */
struct embedding_spec {
    struct matrix_source table; /* [vocabulary, hidden] */
};

/* Causal softmax(q k / sqrt(head_size)) v. Query head h reads key/value head h / (heads / kv_heads).
 * Keys and values are kept as float16 or in 8 bits, and a row reads even its own at that precision.
 * After a step's head, it is a drafter's: it writes its keys and values, and adds nothing. */
struct attention_spec {
    int heads, kv_heads, head_size;
    bool gated; /* each head's query rows are followed by as many gate rows; the result is scaled by sigmoid(gate) */
    struct matrix_source query, key, value, output;
    const float *query_norm, *key_norm; /* [head_size] RMS norms, applied before the rotation; or NULL */
    /* Value j < rotary_pairs turns with value j + rotary_pairs, by the float32 product position * frequencies[j].
     * There may be no pairs. */
    int rotary_pairs;
    const float *frequencies;
    /* Only in a block drafter, whose spans have at most MAX_BLOCK_ROWS, and whose bits may depend on the span: */
    const float *context_norm; /* [hidden]; takes the place of `norm` after the head */
    bool sees_ahead;           /* a row sees all of its span */
    int window;                /* a row sees only keys that are fewer positions back; 0 is all */
};

/* Gated DeltaNet. qkv passes a causal depthwise convolution and SiLU. Then for each value head, with state S[k][v]:
 *     q, k = x / sqrt(sum(x^2) + 1e-6);  q /= sqrt(key_size)
 *     S *= exp(decay_rate * softplus(alpha + alpha_bias))
 *     S += k (sigmoid(beta) * (v - S'k))'
 *     out = rms_norm(S'q) * output_norm * silu(gate) */
struct delta_net_spec {
    int key_heads, value_heads, key_size, value_size, conv_taps;
    bool heads_tiled;         /* value head h reads key head h % key_heads, rather than h / (value_heads / key_heads) */
    struct matrix_source qkv; /* all queries, then all keys, then all values */
    struct matrix_source gate, beta, alpha, output;
    const float *conv;                    /* [qkv.rows][conv_taps], the newest tap last */
    const float *decay_rate, *alpha_bias; /* [value_heads]; the rate is negative */
    const float *output_norm;             /* [value_size] */
};

/* Mamba-2. `input` gives z, x, B, C and dt in turn, of which x, B and C pass a causal depthwise convolution with a
 * bias, and SiLU. Then for each head, with state S[head_size][state_size] and the B and C of its group:
 *
 *     dt = clamp(softplus(dt + dt_bias), dt_min, dt_max)
 *     S = S * exp(decay_rate * dt) + dt * x B'
 *     y = (S C + skip * x) * silu(z)
 *
 * and out = rms_norm(y) * output_norm, where each group's consecutive heads are normed together. */
struct mamba_spec {
    int heads, head_size, state_size, groups, conv_taps;
    /* With inner = heads * head_size and channels = inner + 2 * groups * state_size: */
    struct matrix_source input;               /* [inner + channels + heads, hidden] */
    struct matrix_source output;              /* [hidden, inner] */
    const float *conv, *conv_bias;            /* [channels][conv_taps], the newest tap last; [channels] */
    const float *decay_rate, *dt_bias, *skip; /* [heads]; the rate is negative */
    const float *output_norm;                 /* [inner] */
    float dt_min, dt_max;                     /* usually 0 and infinity */
};

/* down(silu(gate n) * up n), or down(relu(up n)^2) when the gate has no rows. */
struct gated_ffn_spec {
    struct matrix_source gate, up, down;
};

/* A mixture of experts. With r = router n, an expert's weight is softmax(r), or sigmoid(r) when there is a choice bias.
 * The `used` experts with the highest weight + choice_bias are chosen, and ties go to the lower index. When `normalize`
 * is set, their weights are divided by their sum + 1e-20; then they are multiplied by `scale`.
 * The weighted experts are added in order of rank, and the shared one last. */
struct experts_spec {
    int count, used;
    struct matrix_source router; /* [count, hidden] */
    const float *choice_bias;    /* [count], or NULL */
    bool normalize;
    float scale;
    struct gated_ffn_spec experts; /* each expert's rows in turn: [count * width, hidden] and [count * hidden, width] */
    struct gated_ffn_spec shared;  /* absent when `up` has no rows */
    const float *shared_gate;      /* [hidden]: the shared expert is scaled by sigmoid(shared_gate . n); or NULL */
    bool in_host_memory;           /* a GPU leaves `experts` to the CPU's arithmetic */
    /* If not 0, the CPU reads `experts` when they are needed, and this adds to the memory that it may keep them in.
     * Their sources must then live as long as the back end. */
    size_t paging_bytes;
};

/* logits = output n, then sampling, for the rows that a step's outputs name. */
struct head_spec {
    struct matrix_source output;  /* [vocabulary, hidden]; unused when tied */
    const struct layer *tied_to;  /* an embedding or head of the same back end whose matrix serves instead, or NULL */
    int first_tokens;             /* a tied head may score only this many, a multiple of 256; 0 is all */
    struct matrix_source summary; /* if it has rows, at most `hidden`: an output's `hidden` receives summary n */
};

/* The start of a model's own drafter (MTP). With h the value of n in the row before, and e = table[token]:
 *     x = mix [rms_norm(e) * token_norm, rms_norm(h) * hidden_norm]
 * So it is a recurrent layer, whose state and whose log row are one n. `norm` is the head's.
 *
 * An ordinary step runs it after the head, which must leave x as it is, and then ends with the drafter's attention
 * layer. A drafting step has this layer first, then that attention layer, a
 * feed-forward layer and a head. It has one row a span and no `state_out`, so there is no n to compute. */
struct draft_input_spec {
    const struct layer *embedding;
    const float *token_norm, *hidden_norm; /* [hidden] */
    struct matrix_source mix;              /* [hidden, 2 * hidden] */
};

/* A block drafter (DFlash) reads the model's x at a few depths. A feature layer keeps x as a part of the features, and
 * after the head the mix makes x = mix features, for the drafter's attention layers. A drafting step has the
 * embedding, those attention layers with feed-forward layers between, and a head. */
struct feature_spec {
    int index, count;
};

struct feature_mix_spec {
    struct matrix_source mix; /* [hidden, count * hidden] */
};

/* In a drafting step, the layer adds conv(1, f(conv(0, n))) to x. With c = projection n, as [side][tap][hidden / group]
 * of the row itself, conv(side, y) sums (base[side][tap][i] + c[side][tap][i / group]) * y[i], `tap` rows back in the
 * span. */
struct block_conv_spec {
    int taps, group;   /* there is none when `taps` is 0 */
    const float *base; /* [2][taps][hidden] */
    struct matrix_source projection;
};

struct layer_spec {
    enum layer_kind kind;
    int hidden;
    const float *norm; /* [hidden]; NULL for an embedding, a feature and their mix */
    float epsilon;     /* of every RMS norm in the layer */
    bool on_cpu;       /* for a back end that splits its layers */
    struct block_conv_spec block_conv;
    union {
        struct embedding_spec embedding;
        struct attention_spec attention;
        struct delta_net_spec delta_net;
        struct gated_ffn_spec gated_ffn;
        struct head_spec head;
        struct draft_input_spec draft_input;
        struct experts_spec experts;
        struct mamba_spec mamba;
        struct feature_spec feature;
        struct feature_mix_spec feature_mix;
    };
};
