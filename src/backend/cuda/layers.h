/* Layers on the device: loading each, and the kernels that run it. */
#pragma once

#include "backend/cuda/device.h"

/* Two matrix products, and what lies between them. */
struct product_pair {
    struct packed_matrix input, output; /* an embedding and a head have only an input */
    const struct input_buffer *inner;
    /* Of a feed-forward part: */
    enum activation activation;
    int activated_rows; /* 0 when the gate and up rows could not be paired */
    int up_offset;      /* where the up rows then start */
};

struct device_layer {
    struct layer base;
    const float *norm, *context_norm;
    float epsilon;
    const struct input_buffer *normed;
    struct product_pair products;   /* in a layer of experts: the shared one, with the router among its input's rows */
    size_t slot_offset, log_offset; /* of its part of a page or a state, and of a log row */
    struct {
        struct packed_matrix projection;
        const float *base;
        int taps, group;
    } block_conv;
    union {
        struct attention_args attention;
        struct {
            struct recurrent_args args;
            int input_offset; /* the gates come before */
        } recurrent;
        struct {
            struct route_args route;
            int router_offset;
            const struct input_buffer *sorted;
            struct product_pair products;
            struct lent_experts *lent; /* in place of those two, when they are in main memory */
        } experts;
        struct {
            const struct device_layer *embedding;
            const float *token_norm, *hidden_norm;
        } draft_input;
        struct {
            int vocabulary, hidden_size; /* the latter is of an output's `hidden` */
            struct packed_matrix summary;
        } head;
        int feature_index;
    };
};

/* The caller frees it. */
struct device_layer *layer_load(struct device *device, const struct layer_spec *spec, struct error *err);

/* Launches the whole step on the device's stream. With experts in main memory, it also waits for parts of it. */
void layers_launch(struct device *device, struct layer *const *layers, int count);
