/* Layers on the device: loading each, and the kernels that run it. */
#pragma once

#include "backend/cuda/device.h"

/* Every layer but the embedding is: norm, `input` product, something between, `output` product. */
struct device_layer {
    struct layer base;
    const float *norm;
    float epsilon;
    struct packed_matrix input, output; /* an embedding and a head have only an input */
    const struct input_buffer *normed, *inner;
    union {
        struct attention_args attention;
        struct delta_net_args delta_net;
        int up_offset; /* of a feed-forward layer; 0 when its gate and up rows are paired */
    };
    size_t slot_offset; /* of its part of a page or a state */
};

/* The caller frees it. */
struct device_layer *layer_load(struct device *device, const struct layer_spec *spec, struct error *err);

/* Launches the whole step on the device's stream. */
void layers_launch(struct device *device, struct layer *const *layers, int count);
