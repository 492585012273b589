/* What lower.c, which orders a model's layers, shares with lower_layer.c, which writes each layer's ops. */
#pragma once

#include "model/lower.h"

/* A drafter's layers appear in both programs, and must name the same weights and pool there. */
struct shared_parts {
    struct weights *input, *indexer, *streams_down, *streams_up;
    struct state_pool *pool, *indexer_pool;
};

struct lowering {
    struct graph graph;
    const struct layer_spec *const *layers;
    struct shared_parts *shared; /* of each layer */
    int layer;                   /* whose ops are being written */
    bool drafter;                /* that is a drafter's */
    /* A draft model runs whole in both programs. The second time, it takes these of the graph's weights and pools. */
    struct reused_range {
        int next, end;
    } reused_weights, reused_pools;
    int token_inputs; /* the value with every layer's per-layer embedding, if there is one */
};

static inline const struct layer_spec *lowered_spec(const struct lowering *l)
{
    return l->layers[l->layer];
}

/* A value with the rows of `like`, or of the step when that is NO_VALUE. */
int new_value(struct lowering *l, int like, int width);

/* Each adds an op of the current layer, and returns its `out`. */
int add_op(struct lowering *l, struct op op);
int add_norm(struct lowering *l, int in, const float *weight);
int add_product(struct lowering *l, const char *name, int in, struct weights *weights);
int add_convolution(struct lowering *l, int in, struct short_conv_op conv);
int add_sum(struct lowering *l, int residual, int in);
int add_scale(struct lowering *l, int x, float factor); /* in place */
int pick_outputs(struct lowering *l, int x);
int add_ffn(struct lowering *l, const struct ffn_spec *spec, int normed);
int add_output_product(struct lowering *l, const char *name, int in, struct matrix_source matrix);

/* Each makes an op, which is still to be added. The second lacks its values. */
struct op product_of(struct lowering *l, const char *name, int in, int routing, struct weights *weights);
struct op attend_of(struct lowering *l);

/* Weights or a pool of the current layer. With `kept`, they are made only if that does not hold them yet. */
struct weights *layer_weights(struct lowering *l, struct weights **kept, struct weights weights);
struct state_pool *layer_pool(struct lowering *l, struct state_pool **kept, struct state_pool pool);

/* What the layer reads of x: its norm, or a mix of its streams. */
int add_layer_input(struct lowering *l, int x, const float *norm);

/* x += f(norm(x)), for a mixer or a feed-forward layer. */
void lower_layer(struct lowering *l, int x);

/* Only the keys and values of an attention layer, from rows that are normed already. */
void lower_keys(struct lowering *l, int normed);

/* In lower_streams.c. The first gives a layer's input, and the gates that the second needs to add its update. With no
 * `x` and no gates, the second starts the streams. */
int add_stream_mix(struct lowering *l, int x, int *gates);
int add_to_streams(struct lowering *l, int x, int update, int gates);
void lower_ngram_layer(struct lowering *l, int x);

/* In lower_latent.c: the heads' results, or with `attends` unset only the keys. */
int add_latent_attend(struct lowering *l, int normed, bool attends);

/* In lower_token_inputs.c: all layers' inputs from the embedded rows, and what one layer makes of its own. */
int add_token_inputs(struct lowering *l, int embedded);
int add_token_input(struct lowering *l, int x);

/* In lower_encoder.c. The last makes a graph of one program that stays on one device. */
int add_layer_norm(struct lowering *l, int in);
int add_span_attend(struct lowering *l, int x);
struct graph finish_encoder(struct graph graph);
