/* Runs a graph's programs on its devices. All that is the same for every back end happens here: loading, the layout of
 * pages and states, scratch, sliding windows, and carrying values from one device to another. */
#pragma once

#include "backend/device.h"

/* Ops, weights and pools name their devices by number: the main one, any other cards, and then the host.
 * The other cards run the first layers, in their order, and the main one the last layers and the head. */
enum { MAIN_DEVICE, MAX_DEVICES = MAX_CARDS + 1 };

static inline int host_device(const struct graph *graph)
{
    return 1 + graph->other_cards;
}

/* Loads a placed graph on `device` and its next cards, and on the CPU where it names the host. It takes the devices and
 * the graph, even when it fails. What the graph points to may be freed afterwards, except for the sources of paged
 * weights. */
struct backend *runtime_open(struct device *device, struct graph *graph, const struct backend_options *options,
                             struct error *err);
