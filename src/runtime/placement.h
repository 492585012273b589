/* Decides where weights live and ops run when they do not all fit on the main device. */
#pragma once

#include "runtime/demand.h"
#include "runtime/moves.h"

struct placement {
    int card_layers[MAX_CARDS];
    int offloaded_layers[OFFLOAD_KINDS];
    double cached_share; /* of offloaded experts */
    int cpu_layers;      /* that a GPU leaves to the CPU altogether */
    bool pages_experts;  /* those in main memory are read from the file as they are needed */
};

struct placement_limits {
    size_t gpu_bytes[MAX_CARDS]; /* free on each card, and then 0 */
    size_t host_bytes;
    int context, max_context; /* the tokens to leave room for, of which 0 is the usual; and the model's most */
    int kv_bits;              /* as in struct backend_options */
    bool spills;              /* as in struct model_options */
    bool quick_grids, cpu_products, compact_forms, unified,
        reads_main_memory; /* as in struct capabilities, of which the first is the host's */
};

/* With all of it on one device. */
struct demand placement_demand(const struct graph *graph, int kv_bits);

/* Whether the cards alone can run it. */
bool placement_fits(const struct graph *graph, struct placement_limits limits);

/* Marks the graph, and logs what it chose. What still does not fit is left to fail as it loads. */
struct placement placement_plan(struct graph *graph, struct placement_limits limits);
