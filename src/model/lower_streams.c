/* The ops of a residual with several streams, and of the n-gram layer that adds to them. */
#include "model/lowering.h"

static int add_stream_norm(struct lowering *l, int x, const float *weight)
{
    const struct layer_spec *spec = lowered_spec(l);
    int width = l->graph.values[x].width;
    return add_op(l, (struct op){OP_NORM, "streams: norm", .in = x, .out = new_value(l, x, width),
                                 .norm = {{weight, width}, spec->epsilon, .group = spec->hidden}});
}

int add_stream_mix(struct lowering *l, int x, int *gates)
{
    const struct layer_spec *spec = lowered_spec(l);
    const struct streams_spec *streams = &spec->streams;
    struct shared_parts *shared = &l->shared[l->layer];
    int normed = add_stream_norm(l, x, spec->norm);
    struct weights narrow = {{streams->down, streams->inject},
                             streams->inject.rows ? 2 : 1,
                             .activation = ACTIVATION_SILU,
                             .split_sums = true};
    struct op down = product_of(l, "streams: down", normed, NO_VALUE, layer_weights(l, &shared->streams_down, narrow));
    *gates = add_op(l, down);
    struct weights *up = layer_weights(l, &shared->streams_up, (struct weights){{streams->up}, .count = 1});
    int shares = add_product(l, "streams: up", down.activated, up);
    return add_op(l, (struct op){OP_MIX_STREAMS, "streams: mix", .in = shares, .second = normed,
                                 .out = new_value(l, x, spec->hidden)});
}

int add_to_streams(struct lowering *l, int x, int update, int gates)
{
    const struct layer_spec *spec = lowered_spec(l);
    return add_op(l, (struct op){OP_ADD_TO_STREAMS, "streams: add", .in = update, .second = gates, .residual = x,
                                 .out = x ? x : new_value(l, update, spec->streams.count * spec->hidden)});
}

void lower_ngram_layer(struct lowering *l, int x)
{
    const struct layer_spec *layer = lowered_spec(l);
    const struct ngram_spec *spec = &layer->ngram;
    int width = l->graph.values[x].width;
    struct state_pool *tokens = layer_pool(l, NULL, (struct state_pool){.kind = POOL_RECURRENT});
    int rows = add_op(l, (struct op){OP_NGRAMS, "n-grams: look up", .out = new_value(l, x, spec->key.columns),
                                     .pool = tokens, .ngrams = spec->table});
    struct weights *inputs = layer_weights(l, NULL, (struct weights){{spec->key, spec->value}, .count = 2});
    struct ngram_gate_op gate = {
        .size = layer->hidden,
        .value.part = 1,
        .key_norm = {spec->key_norm, width},
        .query_norm = {layer->norm, width},
        .epsilon = layer->epsilon,
    };
    int keys = add_product(l, "n-grams: in", rows, inputs);
    int gated = add_op(l, (struct op){OP_NGRAM_GATE, "n-grams: gate", .in = keys, .second = x,
                                      .out = new_value(l, x, width), .ngram_gate = gate});
    add_sum(l, x, gated);
    add_sum(l, x, add_convolution(l, add_stream_norm(l, gated, spec->conv_norm), spec->conv));
}
