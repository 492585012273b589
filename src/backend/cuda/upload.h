/* Loading weights onto the GPU: packed by the host's threads, a stretch at a time, while the last stretch is sent. */
#pragma once

#include "backend/cuda/gpu.h"

enum { STAGING_BYTES = 24 << 20 };

struct uploader {
    struct pool *pool;
    uint8_t *staging[2]; /* pinned */
    cudaEvent_t sent[2];
    int next;
};

/* As in struct device_ops. */
void *upload_weights(struct device *device, const struct weights *weights, struct error *err);
const float *upload_vector(struct device *device, struct vector vector, struct error *err);

/* Waits for the copies, and frees what only loading needs. */
void upload_finish(struct gpu *gpu);

/* Room for the next stretch, and then sending it. */
uint8_t *upload_staging(struct gpu *gpu);
void upload_send(struct gpu *gpu, void *to, size_t bytes);

/* Adds `count` of the weights' matrices to `loaded`, as one run in fragment order. Unless they are all of them, each is
 * padded alone and nothing is fused. */
bool upload_fragments(struct gpu *gpu, const struct weights *weights, int first, int count, struct gpu_weights *loaded,
                      struct error *err);
/* Adds one of them as panels. */
bool upload_panels(struct gpu *gpu, const struct weights *weights, int index, struct gpu_weights *loaded,
                   struct error *err);
