/* Models with seeded random weights in any layout, for testing back ends without files.
 * The golden digests depend on the order in which a model draws its random numbers. */
#pragma once

#include <stdint.h>

#include "backend/device.h"
#include "support/test_model.h"

/* A pure function of its seed. Weights have a deviation near 1 / sqrt(columns). */
struct matrix_source random_matrix(int rows, int columns, enum layout_id layout, uint32_t seed);

/* Likewise, with weights that fit a compact form. They stay the same if `compact` is then cleared. */
struct matrix_source random_compact_matrix(int rows, int columns, enum layout_id layout, const struct compact *form,
                                           uint32_t seed);

struct random_shape {
    /* Between the embedding and the head: a for attention, w for attention in a window, d for DeltaNet, m for Mamba-2,
     * f for feed-forward, u for an ungated one, x for experts as Qwen has them, n for experts as Nemotron has them
     * (ungated, with a choice bias), v for a gated convolution, s for sparse attention, g for n-grams, and F where a
     * block drafter reads a feature. l is latent attention, A and W share the keys of the last a and w, and t takes a
     * per-layer embedding. */
    const char *layers;
    enum layout_id layout;
    enum layout_id other_layout; /* of values, DeltaNet gates and up projections, as real files mix them */
    int vocabulary, hidden, ffn;
    int heads, kv_heads, head_size;
    bool plain_attention; /* as Llama's: no gate, no norms, and every value turns */
    int key_heads, value_heads;
    int key_size, value_size, delta_taps; /* of DeltaNet; 0 is as published */
    bool heads_tiled, tied;
    int experts, experts_used, shared_ffn; /* an expert's width is `ffn`; a shared width of 0 is none */
    int mamba_heads, mamba_head_size, mamba_groups;
    int window_heads, window_kv_heads, window_head_size; /* of w, which also takes `window` */
    int latent, token_input;                             /* sizes, of l and t */
    /* Gemma has scaled embeddings, norms after layers and of values, scaled streams, GEGLU, experts in branches and
     * capped logits; its a takes values from keys. gpt-oss has sinks and clamped SwiGLU. */
    bool as_gemma, as_gpt_oss;
    int growth_period;          /* of attention's scale */
    int streams;                /* of the residual; 0 is a plain one */
    int key_group, budget;      /* of s */
    int expert_latent;          /* the width at which n's routed experts work; 0 is `hidden` */
    const struct compact *form; /* NULL, or what the weights in `layout` fit */
    bool expanded;              /* they do not say so */
    bool no_rope, row_scales, biases;
    bool images; /* RoPE has three streams and a scale, and some rows come as embeddings with positions of their own */
    bool float_embedding;             /* in float16, whatever `layout` is */
    int kv_bits;                      /* the back end must have been opened with the same */
    bool host_experts, paged_experts; /* the latter with the least room */
    bool host_products;               /* all coded ones that can be, of which a GPU caches half of any experts */
    int card_layers;                  /* each of a device's next cards takes so many letters of `layers` */
    unsigned cpu_layers;              /* beside a GPU: a bit for each letter of `layers` */

    /* NULL; or MTP's "iaf" or "iax", where i is its input; or a block drafter's "Mbc", "Mbcbc" and so on, where M mixes
     * the features, b is its attention and c its feed-forward layer. */
    const char *drafter;
    int draft_vocabulary;                       /* MTP scores only so many tokens, a multiple of 256; 0 is all */
    int block_rows, window, conv_taps, summary; /* of a block drafter */
    bool whole_span;

    /* For references. Coded weights become their float32 values, except in experts that a GPU leaves to the CPU. */
    bool dequantised;
    int stop_at_router; /* if not 0, the model ends at the router of this letter of `layers`, counted from 1 */
};

/* Takes a device that has no graph yet, and closes it on failure too. A NULL one fails, and leaves `err` alone. */
struct test_model *random_model_load(struct device *device, const struct random_shape *shape, struct error *err);

/* For a model that stops at a router, given an output's `hidden`: two router logits must move against each other by at
 * least this much before other experts are chosen. */
double random_model_routing_margin(const struct test_model *model, const float *hidden);
