/* A step's way through its program, for the files that launch its ops. */
#pragma once

#include "backend/cuda/program.h"

struct pass {
    struct gpu *gpu;
    const struct launch *launch;
    struct gpu_value *values;
    struct program program;
    struct norm_args norm;    /* what the ops fused so far ask of the next norm kernel */
    const struct op *routed;  /* the last routing that the product before it took along */
    const struct op *guessed; /* the last routing that has been guessed, and where that guess is */
    const struct expert_guess *guess;
    struct matmul_args next_router; /* room for the arguments that make a guess */
    struct route_args next_route;
};

static inline struct carver workspace_of(const struct op *op)
{
    return (struct carver){.base = op->workspace};
}

/* For rows of the value's shape. A NULL input is zeros. */
static inline struct norm_args pass_norm_of(const struct pass *p, int value, const float *input)
{
    int stride = p->values[value].stride;
    return (struct norm_args){input ? input : p->gpu->zeros, input ? stride : 0,
                              .hidden = value_of(p->gpu, value)->width, .width = stride};
}

/* The rows that a routed product takes, sorted by expert. */
struct expert_rows {
    const struct expert_tiles *tiles;
    const int32_t *sources; /* the step's row for each; NULL when every tile has all of those */
    int rows, tile_rows, most_tiles, expected_tiles;
};

/* In launch.c. */
const struct route_args *pass_route_args(struct pass *p, const struct op *op);

/* In launch_product.c. */
void pass_product(struct pass *p, const struct op *op);
void pass_logits(struct pass *p, const struct op *op);
/* With weights that may lie elsewhere than the op's own. `experts` is NULL for a product that has none. */
void pass_multiply(struct pass *p, const struct op *op, const struct gpu_weights *weights,
                   const struct expert_rows *experts);
/* Arguments that read a value in its most exact form, and have no destination yet. */
struct recode_args pass_recoding(const struct pass *p, int value, int rows);

/* Leaves out the matrix's first rows, which are whole tiles. */
void skip_matrix_rows(struct packed_matrix *rest, int rows);

/* In launch_guess.c. They add what an op does for the guess of its layer's experts, or of the next layer's. */
void pass_guess_in_product(struct pass *p, const struct op *op, struct matmul_args *args);
void pass_guess_in_routing(struct pass *p, const struct op *op, struct route_args *args);

/* In launch_sparse.c. */
void pass_select_keys(struct pass *p, const struct op *op);
void pass_ngram_gate(struct pass *p, const struct op *op);
void pass_head_product(struct pass *p, const struct op *op);

/* In launch_encoder.c. */
void pass_patches(struct pass *p, const struct op *op);
void pass_join(struct pass *p, const struct op *op);
void pass_clamp(struct pass *p, const struct op *op); /* also GEGLU */
void pass_layer_norm(struct pass *p, const struct op *op);
void pass_positions(struct pass *p, const struct op *op);
void pass_span_attend(struct pass *p, const struct op *op);
void pass_pool(struct pass *p, const struct op *op);
