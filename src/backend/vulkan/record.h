/* Turns a program's ops into kernel launches, for one shape of step. */
#pragma once

#include "backend/vulkan/tables.h"

struct recorder {
    struct vulkan *v;
    struct shape shape;
    struct step_tables tables;
    struct recording *recording; /* NULL when kernels are only being asked for */
    const struct op *op;
    const char *last_shader; /* NULL if there has been no launch since the last barrier */
    double work;             /* in this part */
};

struct vulkan_op {
    /* Lays out its workspace, if it has one. */
    void (*carve)(const struct vulkan *v, const struct op *op, const struct memory_plan *plan, struct carver *carver);
    void (*record)(struct recorder *r, const struct op *op);
    void (*size_pool)(const struct vulkan *v, const struct op *op);
    bool emits; /* it writes all of its `out` through `emit`, and so can quantise it */
};

extern const struct vulkan_op vulkan_product, vulkan_route, vulkan_sample, vulkan_attend, vulkan_scan, vulkan_embed,
    vulkan_norm, vulkan_copy, vulkan_elements, vulkan_token_shift, vulkan_short_conv, vulkan_layer_norm,
    vulkan_positions, vulkan_span_attend, vulkan_pool, vulkan_join, vulkan_select_keys, vulkan_ngram_gate;

/* NULL where there is none. */
extern const struct vulkan_op *const vulkan_ops[OP_KINDS];

void record_program(struct vulkan *v, struct shape shape, struct recording *recording);

/* Launches between two barriers may run at once. There is one after each op. */
#define record_launch(r, kernel, args, ...) record_dispatch(r, kernel, &(args), sizeof(args), (int[3]){__VA_ARGS__})
void record_dispatch(struct recorder *r, const struct kernel *kernel, const void *args, size_t bytes,
                     const int grid[3]);
void record_barrier(struct recorder *r);
/* Call it before launching so many multiply-adds of bytes. Floats count four times. It may start a new part. */
void record_work(struct recorder *r, double work);

/* Where a kernel that ends in `emit` puts its rows. */
struct emission {
    struct target to;
    int block, rows;
};

struct emission emission_of(const struct recorder *r, int value);
/* The arguments start with the target, which this fills in. */
#define record_emitter(r, kernel, args, emission) record_emitting(r, kernel, &(args).to, sizeof(args), emission)
void record_emitting(struct recorder *r, struct kernel kernel, struct target *args, size_t bytes, struct emission out);

/* In this step, and at most under a plan. Both count each of a row's experts. */
int rows_now(const struct recorder *r, int value);
int rows_at_most(const struct vulkan *v, int value, const struct memory_plan *plan);

struct view view_of(const struct vulkan *v, int value);
struct view view_of_column(const struct vulkan *v, int value, struct column column, int width);
struct view carve_view(struct carver *carver, int rows, int width);
/* For an op's own workspace, once there is a block. Its pointers are device addresses. */
struct carver workspace_carver(const struct vulkan *v, const struct op *op);

/* These set the constants that describe a table of codes, and weights with any compact form. */
void kernel_set_table(struct kernel *kernel, enum code_table table);
void kernel_set_layout(struct kernel *kernel, enum layout_id layout, const struct compact *form);
/* For a kernel on shaders/heads.glsl, whose KEY_SIZE is set. */
void kernel_turn_heads(struct kernel *kernel, const struct rope *rope, bool turns_halves);
/* Makes it a product on cooperative matrices. Tiles have MATRIX_ROWS, or for few rows 8 or 16. */
void kernel_use_matrices(struct kernel *kernel, const struct adapter *adapter, int rows);

/* The lists of a routing. */
struct routing_lists {
    uint64_t choices, weights, order, tiles[2]; /* as in struct sort_args */
};
struct routing_lists carve_routing(const struct vulkan *v, int value, const struct memory_plan *plan,
                                   struct carver *carver);
struct routing_lists routing_lists_of(const struct vulkan *v, int value);
/* Sorting pays once experts are chosen more than once each. */
bool is_sorted(const struct recorder *r, int routing);
int most_tiles(const struct graph_value *routing, int pairs, int tile_rows);
/* Of a tile in a product that stages its operands. */
int staged_rows(const struct vulkan *v);

/* The last `kept` rows of an op's pool, of which these are the step's. Drafts log `log_width` of their columns. */
struct history history_of(const struct recorder *r, const struct state_pool *pool, struct view rows, int kept,
                          int log_width);
void record_remember(struct recorder *r, struct history history);

struct paged_keys paged_keys_of(const struct recorder *r, const struct state_pool *pool);

/* Of the pages in which an OP_SPAN_ATTEND keeps its keys while it runs. */
size_t span_page_bytes(const struct op *op);

/* Where the logits of an OP_SAMPLE lie after its step. */
struct view logits_of(const struct vulkan *v, const struct op *op);

static inline uint64_t vector_address(struct vector vector)
{
    return (uintptr_t)vector.values;
}

static inline uint64_t carve_address(struct carver *carver, size_t count, size_t size)
{
    return (uintptr_t)carve(carver, count, size);
}

static inline struct view view_from(struct view view, int first, int width)
{
    return (struct view){view.at ? view.at + (size_t)first * sizeof(float) : 0, view.stride, width};
}

static inline size_t run_record_bytes(int width)
{
    return (size_t)DIVIDE_UP(width, RUN) * RUN_RECORD_BYTES;
}
