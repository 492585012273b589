/* The CUDA back end's own state, shared by its host files. */
#pragma once

#include "backend/backend.h"
#include "backend/cuda/batch.h"
#include "backend/cuda/kernels.h"

enum { MAX_INPUT_BUFFERS = 16, MAX_GRAPHS = 128 };

enum input_use {
    INPUT_NORMED,
    INPUT_INNER, /* between a layer's two products */
    INPUT_FEATURES,
    INPUT_SORTED, /* these two have a row for every choice of an expert */
    INPUT_SORTED_INNER,
};

/* The input of a matrix product. Columns past `width` stay zero, so only layers of one width share one. */
struct input_buffer {
    enum input_use use;
    int width;
    struct activations rows;
};

/* What the layers loaded so far need, in floats a row. */
struct scratch_widths {
    int residual, projected, prepared, scanned, queries, partial, logits, expert_output;
    int coefficients;
    int experts, experts_used; /* counts */
};

struct scratch {
    void *memory;
    float *residual, *update, *projected, *prepared, *scanned, *partials;
    uint16_t *queries;
    float *logits, *scores, *maxima, *hidden;
    float *expert_output, *coefficients;
    struct expert_choice *chosen, *placed;
    struct expert_tiles *expert_tiles;
    struct streaming_scratch {
        uint8_t *stacks[STACK_ROLES];
        float *inner, *scales;
        uint32_t *codes;
    } streaming;
};

/* Lays arrays out one after another. With no `base` it only measures them. */
struct carver {
    uintptr_t base;
    size_t bytes;
};

static inline void *carve(struct carver *carver, int rows, int floats)
{
    size_t offset = carver->bytes;
    carver->bytes += ROUND_UP((size_t)rows * (size_t)floats * sizeof(float), 1024);
    return (void *)(carver->base + offset);
}

struct step_graph {
    struct batch_shape shape;
    uint64_t layers_hash;
    cudaGraphExec_t executable;
};

struct pending_step {
    struct step *step;
    struct layer *const *layers;
    int layer_count;
};

struct device {
    struct backend base;
    struct launch launch;
    cudaError_t fault; /* the first error since the last await */

    size_t memory_limit, memory_used;
    void **owned; /* weights */
    size_t owned_count, owned_capacity;
    struct device_layer **layers;
    size_t layer_count, layer_capacity;
    struct uploader *uploader; /* until the first reserve */
    int threads;
    bool kv_bytes;
    struct host_experts *host_experts; /* or NULL */

    struct batch_sizes sizes;
    struct scratch_widths widths;

    struct input_buffer inputs[MAX_INPUT_BUFFERS];
    int input_count;

    struct scratch scratch;
    uint8_t *slots[2], *log;
    size_t reserved_bytes;
    struct sample_result *results; /* mapped host memory */

    struct encoded_batch batch;
    void *batch_memory;
    size_t batch_capacity;
    struct pending_step encoded, running;
    struct step_graph graphs[MAX_GRAPHS];
    int graph_count;
};

/* The most sorted rows that `rows` rows can make: each expert's are padded to a multiple of 8. */
static inline int sorted_row_bound(int rows, int experts, int used)
{
    return ROUND_UP(rows * used + 7 * MIN(experts, rows * used), 8);
}

/* Returns whether `status` is success, and keeps it for the next await if not. */
static inline bool device_note(struct device *device, cudaError_t status)
{
    if (device->fault == cudaSuccess)
        device->fault = status;
    return status == cudaSuccess;
}

/* Turns a noted fault into an error. */
bool device_check(struct device *device, const char *doing, struct error *err);

size_t device_free_bytes(const struct device *device);

/* Counts against the memory limit. The caller frees it. */
void *device_allocate(struct device *device, size_t bytes, const char *purpose, struct error *err);

/* Memory for weights, which lives until the device closes. */
void *device_allocate_weights(struct device *device, size_t bytes, struct error *err);
