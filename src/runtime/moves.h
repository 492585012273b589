/* The marks that placement leaves on a graph. */
#pragma once

#include "runtime/runtime.h"

/* Products whose weights may stay in main memory while their ops run on a GPU, in the order in which they go. */
enum offload_kind {
    OFFLOAD_EXPERTS,
    OFFLOAD_NETWORK, /* both products of a feed-forward network, if their weights are coded */
    OFFLOAD_OTHER,   /* any other product of coded weights that has no activation */
    OFFLOAD_KINDS,
    OFFLOAD_NEVER = OFFLOAD_KINDS,
};

enum offload_kind offload_kind_of(const struct graph *graph, const struct op *op);

bool weights_are_coded(const struct weights *weights);

/* Which compact forms (backend/compact.h) a device keeps. Every device keeps FP8's. */
enum kept_forms { KEEPS_FP8, KEEPS_GRIDLESS, KEEPS_ALL };

size_t weights_bytes(const struct weights *weights, enum kept_forms kept);

/* So that the weights are loaded in their layouts, unless their forms are kept. */
void expand_forms(struct weights *weights, enum kept_forms kept);

/* Weights that another layer also uses, such as a tied embedding, are loaded on both devices. */
void move_layer(struct graph *graph, int layer, int device);

/* N-gram tables are on disk, so the host reads them for a GPU. */
void move_look_ups(struct graph *graph);

void offload_layer(struct graph *graph, int layer, enum offload_kind kind);

/* The share of a layer's offloaded experts that a GPU keeps copies of, and of those in main memory that may be there at
 * once. */
void cache_experts(struct graph *graph, int layer, double share);
void page_experts(struct graph *graph, int layer, double share);
