/* Decides where the weights live when they do not all fit on the device. */
#pragma once

#include "model/description.h"

struct placement {
    int host_expert_layers; /* a GPU's layers whose routed experts stay in main memory */
    int cpu_layers;         /* that a GPU leaves to the CPU altogether */
    bool pages_experts;     /* those in main memory are read from the file as they are needed */
};

struct memories {
    size_t gpu; /* 0 on the CPU back end */
    size_t host;
};

/* Marks the description's specs, and logs what it chose. What still does not fit is left to fail as it loads. */
struct placement placement_plan(struct description *description, struct memories free_bytes,
                                const struct model_options *options);
