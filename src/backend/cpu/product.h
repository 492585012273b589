/* Matrix products over a step's rows. All the matrices of one input share one pass to quantise it, and one loop. */
#pragma once

#include "backend/cpu/internal.h"

enum { MAX_CHUNK_ROWS = 256 };

/* Consecutive rows that meet the same matrix of a stack. */
struct chunk {
    int first_row, rows, expert;
};

/* Each row goes to `fan_out` experts. The pairs of a row and an expert are sorted by expert, so that each expert's
 * weights are read once, and all experts run in one parallel loop. */
struct routing {
    int experts, fan_out;
    int *choices;   /* [row][fan_out], the best first */
    float *weights; /* [row][fan_out + 1], of which the last is the shared expert's gate */
    int *places;    /* [row][fan_out]: where the pair is in the sorted order */
    int *sources;   /* the row of the pair in each place */
    int *starts;    /* of each expert's pairs */
    struct chunk *chunks;
    int chunk_count;
};

/* A routing and its arrays, for so many rows of a routed value. NULL when the carver only measures. */
struct routing *routing_carve(const struct graph_value *routed, int rows, struct carver *carver);
/* From the choices, fills in all that follows the weights. */
void routing_sort(struct routing *routing, int rows);

static inline struct routing *routing_of(const struct cpu *cpu, int value)
{
    return (struct routing *)cpu->values[value].rows.values;
}

struct product {
    const struct op *op;   /* an OP_PRODUCT or an OP_SAMPLE */
    const struct op *norm; /* NULL, or the op that is to make `input` on the way */
    struct rows input;
    int rows; /* of the input. With heads, a row counts once for each: all of the first head's, and so on */
    const struct routing *routing;
    struct rows out, activated;
    bool adds;                /* to what `out` holds */
    struct input_slab *slabs; /* product_slab_bytes of room */
};

void product_run(struct cpu *cpu, struct product product);
/* Neither may read the other's results. With few rows they take one loop. */
void product_run_pair(struct cpu *cpu, struct product dense, struct product routed);

size_t product_slab_bytes(const struct weights *weights, int rows);
size_t product_thread_bytes(const struct weights *weights);
