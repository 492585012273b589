/* Where a step's time goes. Kernels overlap, so timing each alone would mislead: instead each notes the moment at
 * which its inputs were ready, and the time from there to the next note is its share of the step. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { TRACE_CAPACITY = 2048 };

struct traced_kernel {
    const char *name;
    double weight_bytes, flops; /* of a matrix product; otherwise 0 */
    double seconds;
    bool stacked;               /* until the step has run, its bytes are those of one expert */
    int guesses, right_guesses; /* of experts. The wrong ones are not among its bytes */
};

struct kernel_stamp {
    uint64_t nanoseconds;
    int experts; /* that a product of stacks has read */
    int guesses, misses;
};

struct kernel_trace {
    struct kernel_stamp *stamps; /* device memory */
    int count;
    struct traced_kernel kernels[TRACE_CAPACITY];
};

struct device;

/* Until it is stopped, each await fills in this trace of its step. NULL if there is no room for it. */
const struct kernel_trace *cuda_start_trace(struct device *device);
void cuda_stop_trace(struct device *device);

/* Choices of experts that a cache has been asked for so far, and those that it held. */
struct expert_counts {
    uint64_t uses, hits;
};

struct expert_counts cuda_expert_counts(struct device *device);
