/* Layers with seeded random weights in any layout, for testing back ends without files. */
#pragma once

#include <stdint.h>

#include "backend/backend.h"

/* A pure function of its seed. Weights have a deviation near 1 / sqrt(columns). */
struct matrix_source random_matrix(int rows, int columns, enum layout_id layout, uint32_t seed);

struct random_shape {
    /* Between the embedding and the head: a for attention, d for DeltaNet, m for Mamba-2, f for feed-forward, u for an
     * ungated one, x for experts as Qwen has them, n for experts as Nemotron has them (ungated, with a choice bias).
     * For a block drafter: b for its attention, c for its feed-forward layer, F for a feature and M for their mix. */
    const char *layers;
    enum layout_id layout;
    enum layout_id other_layout; /* of values, DeltaNet gates and up projections, as real files mix them */
    int vocabulary, hidden, ffn;
    int heads, kv_heads, head_size;
    bool plain_attention; /* as Llama's: no gate, no norms, and every value turns */
    int key_heads, value_heads;
    bool heads_tiled, tied;
    int experts, experts_used, shared_ffn; /* an expert's width is `ffn`; a shared width of 0 is none */
    int mamba_heads, mamba_head_size, mamba_groups;
    bool no_rope, row_scales;
    bool kv_bytes;                    /* for whoever opens the back end */
    bool host_experts, paged_experts; /* the latter with the least room */
    unsigned cpu_layers;              /* a bit for each letter */
    int window, conv_taps, summary;   /* of a block drafter */
    bool sees_ahead;
};

enum { RANDOM_MODEL_MAX_LAYERS = 32 };

/* Loads the layers, and returns how many; 0 on failure. */
int random_model_load(struct backend *backend, const struct random_shape *shape, struct layer **layers,
                      struct error *err);
