/* The kernels of encoders and embedding models, launched as those of kernels.h are. */
#pragma once

#include "backend/cuda/kernels.h"

enum { MAX_SPAN_HEAD_SIZE = 128 };

enum span_part { SPAN_QUERIES, SPAN_KEYS, SPAN_VALUES, SPAN_PARTS };

/* Tensor cores take 32 columns at a time. */
PACKING_INLINE int padded_head_size(int head_size)
{
    return ROUND_UP(head_size, 32);
}

struct layer_norm_args {
    float *input;                  /* [rows][stride] */
    struct residual_update update; /* only its segments; any is added to `input` in place */
    const float *weight, *bias;
    float epsilon;
    int width, stride;
    float *floats;             /* NULL, or [rows][stride] */
    struct activations halves; /* may have no values */
};

struct positions_args {
    const float *types, *table; /* each is NULL, or [][width] */
    float *rows;                /* [rows][stride] */
    int width, stride, side;
    bool by_axis;
};

struct span_attention_args {
    int heads, head_size;
    float scale; /* of scores, times log2(e) */
    int rotary_pairs, rope_streams;
    int turned_pairs; /* of each run of a head that turns as a head of its own would */
    const float *frequencies;
    float rope_scale;
    const float *projected; /* [rows][stride] */
    int stride, offsets[SPAN_PARTS];
    uint16_t *placed; /* [SPAN_PARTS][heads][capacity][padded_head_size] */
    int capacity;
    struct activations output;
};

struct join_args {
    const float *rows; /* [rows][stride] */
    int width, stride, count;
    struct activations joined;
    const float *scale, *bias; /* NULL, or the rows are added up instead, to `sums` */
    float *sums;               /* [outputs][stride] */
};

/* Bounds a value, or tanh_gelu of it times another. */
struct clamp_args {
    int width;
    const float *input, *up; /* [rows][stride]. Without the first, it reads `input_halves` */
    int input_stride, up_stride, stride;
    struct activations input_halves;
    float least, most;
    float *floats;             /* NULL, or [rows][stride] */
    struct activations halves; /* may have no values */
    float shrink;              /* of those */
};

struct pool_args {
    const float *rows; /* [rows][stride] */
    int width, stride;
    bool picked; /* it has only the outputs' rows */
    bool averages;
    float *pooled; /* [outputs][stride] */
};

void launch_patches(const struct launch *launch, struct activations patches, int width);
void launch_join(const struct launch *launch, const struct join_args *args);
void launch_clamp(const struct launch *launch, const struct clamp_args *args);
void launch_layer_norm(const struct launch *launch, const struct layer_norm_args *args);
void launch_positions(const struct launch *launch, const struct positions_args *args);
void launch_span_attention(const struct launch *launch, const struct span_attention_args *args);
void launch_pool(const struct launch *launch, const struct pool_args *args);
