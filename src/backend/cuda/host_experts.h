/* Routed experts that stay in main memory. The CPU computes them for a few rows. For many, they are streamed to the
 * device, a layer ahead of the kernels, which repeat the CPU's arithmetic. */
#pragma once

#include "backend/cuda/device.h"

/* About where a desktop CPU takes as long over a layer as the bus does. */
enum { MAX_CPU_EXPERT_ROWS = 256 };

/* Main memory that kernels read and write in place. Rows are as wide as the residual stream's. */
struct host_exchange {
    float *input, *output;
    struct expert_choice *choices;
};

struct lent_experts *host_experts_add(struct device *device, const struct experts_spec *spec, struct error *err);

/* These three also take a device that has none. */
struct streaming_scratch host_experts_carve(const struct host_experts *host, const struct memory_plan *plan,
                                            int sorted_rows, struct carver *carver);
bool host_experts_reserve(struct device *device, struct error *err);
void host_experts_free(struct host_experts *host);

/* On the CPU: mark the point in the stream where the input and the choices are there, and then wait and compute. */
struct host_exchange host_experts_exchange(const struct host_experts *host);
void host_experts_mark_input(struct device *device);
void host_experts_compute(struct device *device, struct lent_experts *lent);

/* On the device, from the router's logits and the normed rows to the scratch's `expert_output`.
 * `first` and `next` may be NULL. */
void host_experts_start_streaming(struct device *device, struct lent_experts *first);
void host_experts_stream(struct device *device, struct lent_experts *lent, struct lent_experts *next,
                         struct route_args route, const float *normed);
