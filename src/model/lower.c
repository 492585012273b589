#include "model/lower.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "model/lowering.h"

/* Where the model ends, and what the two programs share. */
struct outline {
    int head, count;
    bool ops_on_outputs;
    struct weights *table, *head_table, *draft_table;
    int features, feature_count; /* the value that collects them, and how many it has so far */
};

static void enter_layer(struct lowering *l, const struct outline *o, int layer)
{
    l->layer = layer;
    l->drafter = layer > o->head;
}

static struct weights *single(struct lowering *l, struct weights **kept, struct matrix_source matrix)
{
    return layer_weights(l, kept, (struct weights){{matrix}, .count = 1});
}

static int add_embed(struct lowering *l, struct outline *o)
{
    enter_layer(l, o, 0);
    struct weights *table = single(l, &o->table, l->layers[0]->embedding.table);
    return add_op(l, (struct op){OP_EMBED, "embed", .out = new_value(l, NO_VALUE, l->layers[0]->hidden),
                                 .weights = table, .embed.scale = l->layers[0]->embedding.scale});
}

static void keep_feature(struct lowering *l, struct outline *o, int x)
{
    if (!o->features)
        o->features = new_value(l, x, l->layers[o->head + 1]->feature_mix.mix.columns);
    int column = o->feature_count++ * lowered_spec(l)->hidden;
    add_op(l, (struct op){OP_COPY, "feature", .in = x, .out = o->features, .column = column});
}

int pick_outputs(struct lowering *l, int x)
{
    int out = graph_add_value(&l->graph, (struct graph_value){l->graph.values[x].width, .outputs_only = true});
    return add_op(l, (struct op){OP_COPY, "pick outputs", .in = x, .out = out});
}

/* Whether no other row depends on what the layer makes of a row. */
static bool leaves_no_trace(const struct layer_spec *spec)
{
    if (spec->kind == LAYER_ATTENTION)
        return spec->attention.shares_keys;
    return (spec->kind == LAYER_FFN || spec->kind == LAYER_EXPERTS || spec->kind == LAYER_TOKEN_INPUT) &&
           !spec->block_conv.taps;
}

/* Lowers the layers from `first` to the head that is `end`. After the last mixer that keeps anything, with
 * `picks_early` only the outputs' go on. Returns the residual stream. */
static int add_layers(struct lowering *l, struct outline *o, int x, int first, int end, bool picks_early)
{
    int last_mixer = end - 1;
    while (leaves_no_trace(l->layers[last_mixer]))
        last_mixer--;
    for (int i = first; i < end; i++) {
        enter_layer(l, o, i);
        if (picks_early && i == last_mixer + 1) {
            x = pick_outputs(l, x);
            l->token_inputs = l->token_inputs ? pick_outputs(l, l->token_inputs) : NO_VALUE;
        }
        if (l->layers[i]->kind == LAYER_FEATURE)
            keep_feature(l, o, x);
        else
            lower_layer(l, x);
    }
    return x;
}

static void add_head(struct lowering *l, struct outline *o, int x, int layer)
{
    enter_layer(l, o, layer);
    const struct head_spec *spec = &lowered_spec(l)->head;
    int picked = l->graph.values[x].outputs_only ? x : pick_outputs(l, x);
    int normed = lowered_spec(l)->streams.count && !o->ops_on_outputs
                     ? pick_outputs(l, add_layer_input(l, x, NULL))
                     : add_layer_input(l, picked, lowered_spec(l)->norm);
    if (spec->pooling) {
        add_op(l, (struct op){OP_POOL, "pool", .in = normed});
        return;
    }
    o->head_table = !spec->tied ? single(l, NULL, spec->output) : l->drafter ? o->head_table : o->table;
    int hidden = spec->summary.rows ? add_product(l, "head: summary", normed, single(l, NULL, spec->summary)) : normed;
    int vocabulary = o->head_table->matrices[0].rows;
    add_op(l, (struct op){
                  OP_SAMPLE, "head", .in = normed, .second = lowered_spec(l)->streams.count ? picked : hidden,
                  .weights = o->head_table,
                  .sample = {spec->first_tokens ? MIN(spec->first_tokens, vocabulary) : vocabulary, spec->softcap}});
}

/* `previous` is the model's last hidden rows. A drafting step has none, and takes them from its spans. */
static int add_mtp_input(struct lowering *l, struct outline *o, int previous)
{
    int embedded = add_embed(l, o), hidden = l->layers[0]->hidden;
    enter_layer(l, o, o->head + 1);
    const struct layer_spec *layer = lowered_spec(l);
    const struct mtp_input_spec *spec = &layer->mtp_input;
    struct shared_parts *shared = &l->shared[l->layer];
    int width = MAX(layer->streams.count, 1) * hidden,
        x = layer->streams.count ? new_value(l, embedded, width) : NO_VALUE;
    for (int first = 0; first < width; first += hidden) {
        struct op shift = {OP_TOKEN_SHIFT, "token shift", .in = embedded, .second = previous,
                           .out = new_value(l, embedded, 2 * hidden)};
        shift.pool = layer_pool(l, &shared->pool, (struct state_pool){.kind = POOL_RECURRENT});
        shift.token_shift = (struct token_shift_op){
            {spec->token_norm, hidden}, {spec->hidden_norm + first, hidden}, layer->epsilon, first, width};
        struct weights *mix = layer_weights(l, &shared->input, (struct weights){{spec->mix}, 1, .split_sums = true});
        int mixed = add_product(l, "mtp: mix", add_op(l, shift), mix);
        if (layer->streams.count)
            add_op(l, (struct op){OP_COPY, "mtp: stream", .in = mixed, .out = x, .column = first});
        else
            x = add_sum(l, NO_VALUE, mixed);
    }
    return x;
}

/* Every step gives the drafter the keys and values of its rows, so that it can draft after any of them. */
static void fill_drafter_cache(struct lowering *l, struct outline *o, int x)
{
    enter_layer(l, o, o->head + 1);
    const struct layer_spec *start = lowered_spec(l);
    int context = start->kind == LAYER_MTP_INPUT
                      ? add_mtp_input(l, o, start->streams.count ? x : add_norm(l, x, start->norm))
                      : add_product(l, "features: mix", o->features, single(l, NULL, start->feature_mix.mix));
    for (int i = o->head + 2; i < o->count; i++) {
        enter_layer(l, o, i);
        const struct layer_spec *spec = lowered_spec(l);
        if (spec->kind == LAYER_ATTENTION)
            lower_keys(l, add_layer_input(l, context,
                                          spec->attention.context_norm ? spec->attention.context_norm : spec->norm));
    }
}

/* Another model's embedding and layers, which follow the head. It reads an image's placeholders, not its embeddings. */
static int add_draft_model(struct lowering *l, struct outline *o, bool picks_early)
{
    enter_layer(l, o, o->head + 1);
    memset(l->shared + l->layer, 0, (size_t)(o->count - l->layer) * sizeof *l->shared);
    const struct layer_spec *spec = lowered_spec(l);
    o->draft_table = single(l, NULL, spec->embedding.table);
    int x = add_op(l, (struct op){OP_EMBED, "draft model: embed", .out = new_value(l, NO_VALUE, spec->hidden),
                                  .weights = o->draft_table, .embed = {spec->embedding.scale, .by_token = true}});
    l->token_inputs = spec->embedding.token_inputs.size ? add_token_inputs(l, x) : NO_VALUE;
    return add_layers(l, o, x, o->head + 2, o->count - 1, picks_early);
}

/* Every step takes its rows through the draft model too, so that model's keys and states are cached with the prefix. */
static void lower_with_draft_model(struct lowering *l, struct outline *o, int x)
{
    struct graph *graph = &l->graph;
    struct reused_range weights = {.next = graph->weights_count}, pools = {.next = graph->pool_count};
    add_draft_model(l, o, false);
    weights.end = graph->weights_count, pools.end = graph->pool_count;
    add_head(l, o, x, o->head);
    graph->programs[PROGRAM_STEP].end = graph->programs[PROGRAM_DRAFT].first = graph->op_count;
    l->reused_weights = weights, l->reused_pools = pools;
    x = add_draft_model(l, o, o->ops_on_outputs);
    o->head_table = o->draft_table;
    add_head(l, o, x, o->count - 1);
}

/* With no drafter, or with one that reads what the model has made: MTP or a block drafter. */
static void lower_with_own_drafter(struct lowering *l, struct outline *o, int x, bool has_mtp)
{
    bool has_drafter = o->head + 1 < o->count;
    if (has_drafter)
        fill_drafter_cache(l, o, x);
    add_head(l, o, x, o->head);
    l->graph.programs[PROGRAM_STEP].end = l->graph.programs[PROGRAM_DRAFT].first = l->graph.op_count;
    if (!has_drafter)
        return;
    x = has_mtp ? add_mtp_input(l, o, NO_VALUE) : add_embed(l, o);
    add_head(l, o, add_layers(l, o, x, o->head + 2, o->count - 1, o->ops_on_outputs), o->count - 1);
}

struct graph lower_model(const struct layer_spec *const *layers, int count, struct capabilities can)
{
    struct lowering l = {
        .graph.layer_count = count, .layers = layers, .shared = xcalloc((size_t)count, sizeof *l.shared)};
    struct outline o = {.count = count, .ops_on_outputs = can.ops_on_outputs};
    while (layers[o.head]->kind != LAYER_HEAD)
        o.head++;
    enum layer_kind drafter_start = layers[MIN(o.head + 1, count - 1)]->kind;
    bool has_mtp = drafter_start == LAYER_MTP_INPUT;

    int x = add_embed(&l, &o);
    if (layers[0]->embedding.token_inputs.size)
        l.token_inputs = add_token_inputs(&l, x);
    if (layers[0]->streams.count)
        x = add_to_streams(&l, NO_VALUE, x, NO_VALUE);
    x = add_layers(&l, &o, x, 1, o.head, can.ops_on_outputs && !has_mtp);
    l.token_inputs = NO_VALUE;
    if (drafter_start == LAYER_EMBEDDING)
        lower_with_draft_model(&l, &o, x);
    else
        lower_with_own_drafter(&l, &o, x, has_mtp);
    l.graph.programs[PROGRAM_DRAFT].end = l.graph.op_count;
    free(l.shared);
    return l.graph;
}
