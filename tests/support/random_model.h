/* Layers with seeded random weights in any layout, for testing back ends without files. */
#pragma once

#include <stdint.h>

#include "backend/backend.h"

/* A pure function of its seed. Weights have a deviation near 1 / sqrt(columns). */
struct matrix_source random_matrix(int rows, int columns, enum layout_id layout, uint32_t seed);

struct random_shape {
    const char *layers; /* between the embedding and the head: a for attention, d for DeltaNet, f for feed-forward */
    enum layout_id layout;
    enum layout_id other_layout; /* of values, DeltaNet gates and up projections, as real files mix them */
    int vocabulary, hidden, ffn;
    int heads, kv_heads, head_size;
    bool plain_attention; /* as Llama's: no gate, no norms, and every value turns */
    int key_heads, value_heads;
    bool heads_tiled, tied;
};

enum { RANDOM_MODEL_MAX_LAYERS = 32 };

/* Loads the layers, and returns how many; 0 on failure. */
int random_model_load(struct backend *backend, const struct random_shape *shape, struct layer **layers,
                      struct error *err);
