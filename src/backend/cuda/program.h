/* Programs on the GPU: compile.c checks and fuses their ops, memory.c lays out their buffers, and launch.c starts
 * their kernels. */
#pragma once

#include "backend/cuda/encoder_kernels.h"
#include "backend/cuda/gpu.h"
#include "backend/cuda/sparse_kernels.h"

/* As in struct device_ops. */
bool program_supports(const struct device *device, const struct op *op, struct error *why);
bool program_compile(struct device *device, struct program program, struct error *err);
void program_plan_scratch(struct device *device, const struct memory_plan *plan, struct scratch_plan *scratch);

/* Launches the whole step on the GPU's stream. With offloaded weights, it also waits for parts of it. */
void program_launch(struct gpu *gpu, struct program program);

/* The arguments that point into an op's workspace, which the carver lays out. The others are left as zeros. */
struct attention_args attention_args_of(const struct gpu *gpu, const struct op *op, const struct memory_plan *plan,
                                        struct carver *carver);
struct recurrent_args recurrent_args_of(const struct op *op, const struct memory_plan *plan, struct carver *carver);
struct route_args route_args_of(const struct gpu *gpu, const struct op *op, const struct memory_plan *plan,
                                struct carver *carver);
struct sample_args sample_args_of(const struct gpu *gpu, const struct op *op, const struct memory_plan *plan,
                                  struct carver *carver);
struct span_attention_args span_attention_args_of(const struct op *op, const struct memory_plan *plan,
                                                  struct carver *carver);
struct select_args select_args_of(const struct op *op, const struct memory_plan *plan, struct carver *carver);
struct head_rows_args head_rows_args_of(const struct gpu *gpu, const struct op *op, const struct memory_plan *plan,
                                        struct carver *carver, struct coded_rows *codes);

/* How many rows may have their keys spread over thread blocks. */
int partial_rows(const struct tiling *tiling, const struct memory_plan *plan);

static inline const struct graph_value *value_of(const struct gpu *gpu, int value)
{
    return &gpu->device.graph->values[value];
}

static inline struct gpu_op *own_op(const struct gpu *gpu, const struct op *op)
{
    return &gpu->ops[op - gpu->device.graph->ops];
}

static inline const struct gpu_weights *weights_of(const struct gpu *gpu, const struct op *op)
{
    return op->weights->offloaded ? own_op(gpu, op)->hosted : op->weights->loaded;
}

static inline int column_of(const struct gpu *gpu, int value, struct column column)
{
    const struct gpu_weights *from = gpu->values[value].from;
    return (from ? from->parts[column.part] : 0) + column.first;
}

static inline bool is_attention(const struct op *op)
{
    return op->kind == OP_ATTEND || op->kind == OP_SPARSE_ATTEND;
}

/* Of each head's result. */
static inline int value_size_of(const struct state_pool *pool)
{
    return pool->latent_size ? pool->latent_size : pool->head_size;
}

/* Whether it fills some columns of a wider value. */
static inline bool joins_columns(const struct graph *graph, const struct op *op)
{
    return op->kind == OP_COPY && graph->values[op->in].width != graph->values[op->out].width;
}

static inline bool is_group_norm(const struct op *op)
{
    return op->kind == OP_NORM && op->norm.group;
}

/* Whether it copies the outputs' rows of several streams, which serve only as their `hidden`. */
static inline bool picks_streams(const struct graph *graph, const struct op *op)
{
    return op->kind == OP_COPY && graph->values[op->out].outputs_only && op[-1].kind == OP_ADD_TO_STREAMS;
}

/* The first routed product of a routing. */
static inline const struct op *experts_of(const struct gpu *gpu, const struct op *route)
{
    return graph_next_reader(gpu->device.graph, route, route->out);
}
