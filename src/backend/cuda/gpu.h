/* The CUDA back end's own state, shared by its host files. */
#pragma once

#include "backend/cpu/offload.h"
#include "backend/cuda/batch.h"
#include "backend/cuda/panel_kernels.h"
#include "backend/panel_format.h"

enum { MAX_GRAPHS = 128, WIDEST_TILE = 256 };

enum { CODED_FORMS = 4 }; /* sizes of a block of activations */

/* The `loaded` of struct weights. On the integer path its coded matrices are panels. The others are in fragment order,
 * where those that follow one another are one matrix. */
struct gpu_weights {
    struct fragment_run {
        struct packed_matrix matrix;
        int first_column;
    } runs[MAX_PARTS / 2];
    struct panel_part panels[MAX_PARTS];
    int run_count, panel_parts;
    int width, parts[MAX_PARTS]; /* of a result's row, and where each source's columns start */
    int activated_rows; /* 0 when there is no fused activation, or a gate and its up rows could not be paired */
};

/* How a value may be held. Its producer says which forms it can give, and each reader which it needs. */
enum form {
    AS_FLOATS = 1,
    AS_HALVES = 2,   /* the input of a product in fragment order */
    AS_SEGMENTS = 4, /* floats in runs, which the reader adds up */
    AS_CODES = 8,    /* the input of coded panels, in one size of block. A product can also quantise for itself */
};

struct gpu_value {
    unsigned offered, needed;
    float *floats;
    int stride;
    struct activations halves;
    bool shrunk;                          /* its halves are FFN_SHRINK times the value */
    struct coded_rows coded[CODED_FORMS]; /* those that nobody reads have a block of 0 */
    int written_block;                    /* of the one that its producer writes, or 0 */
    bool products_read_floats;
    struct seen_groups seen;        /* of a selection of keys, in place of any other form */
    const struct gpu_weights *from; /* NULL, or those whose parts it has */
    int segments;                   /* that its product left, in this step */
    struct route_args route;        /* of a routing, in this step */
};

static inline int coded_form(int block)
{
    return block == BLOCK_COLUMNS ? CODED_FORMS - 1 : block / 32;
}

static inline struct coded_rows written_codes(const struct gpu_value *value)
{
    return value->written_block ? value->coded[coded_form(value->written_block)] : (struct coded_rows){0};
}

struct step_graph {
    struct batch_shape shape;
    int first_op;
    bool samples_late; /* it stops at the logits */
    struct graph_segment {
        cudaGraphExec_t executable;
        const struct op *hosted; /* the product that the CPU then computes; NULL after the last */
    } * segments;
    size_t segment_count, segment_capacity;
};

struct pending_step {
    struct step *step;
    struct program program;
};

/* A batch, and its place on the device. */
struct staged_batch {
    struct encoded_batch encoded;
    void *memory;
    size_t capacity;
};

struct step_queue {
    struct queued_steps submitted;
    int awaited;
    cudaEvent_t marks[MAX_QUEUED_STEPS + 1]; /* each step's links are done, so the one before it has left its tokens */
};

struct gpu {
    struct device device;
    struct launch launch;
    int card, capability; /* such as 86 */
    cudaError_t fault;    /* the first error since the last await */

    size_t memory_limit, memory_used;
    size_t spared_bytes; /* of what is free, for other programs */
    void **owned;        /* weights */
    size_t owned_count, owned_capacity;
    struct uploader *uploader; /* until the first reserve */
    int threads;
    int kv_bits;
    bool integer; /* coded weights meet the CPU's arithmetic */
    bool has_integer_products;
    const uint32_t *grids[COMPACT_COUNT]; /* those that its panels use */
    struct offload *offload;              /* or NULL */
    struct expert_counts expert_counts;

    struct gpu_value *values;
    struct gpu_op {
        int tiling;            /* of an attention op */
        unsigned used_tilings; /* of the program that starts here */
        bool uses_windows;     /* likewise */
        bool uses_embeddings;
        struct gpu_weights *hosted;     /* of an offloaded product: its panels in main memory */
        int slot;                       /* that they are streamed to */
        struct expert_cache *cache;     /* or NULL */
        struct activations head_halves; /* of a product with heads: its input, sorted by head */
    } * ops;
    struct batch_sizes sizes;

    void *memory;
    const float *zeros; /* a row of them */
    size_t memory_bytes;
    struct expert_guess guesses[2]; /* layers take them in turn */
    float *guessed_logits;          /* [FEW_ROUTED_ROWS][MAX_EXPERTS] */
    struct sample_result *results;  /* mapped host memory */

    struct staged_batch batch, late_samples;
    struct batch running_header; /* of `batch`, which the next encode replaces */
    cudaStream_t sample_stream;  /* uploads `late_samples` while the step runs */
    struct step_queue queue;
    struct pending_step encoded, running;
    struct step_graph graphs[MAX_GRAPHS];
    int graph_count;
    struct step_graph *capturing; /* or NULL */
};

/* For each way into the back end. CUDA's calls go to the thread's current card, so this makes it the device's. */
static inline struct gpu *gpu_of(struct device *device)
{
    cudaSetDevice(((struct gpu *)device)->card);
    return (struct gpu *)device;
}

/* The rows that buffers have room for. */
static inline int row_capacity(const struct memory_plan *plan)
{
    return ROUND_UP(plan->max_rows, WIDEST_TILE);
}

static inline int output_capacity(const struct memory_plan *plan)
{
    return MAX(plan->max_outputs, batch_bucket(MIN(plan->max_outputs, MAX_GRAPH_ROWS)));
}

/* The most sorted rows that `rows` rows can make: each expert's are padded to a multiple of 8. */
static inline int sorted_row_bound(int rows, const struct graph_value *routed)
{
    return ROUND_UP(rows * routed->fan_out + 7 * MIN(routed->experts, rows * routed->fan_out), 8);
}

static inline int sorted_capacity(const struct memory_plan *plan, const struct graph_value *routed)
{
    return sorted_row_bound(row_capacity(plan), routed) + WIDEST_TILE;
}

/* Returns whether `status` is success, and keeps it for the next await if not. */
static inline bool gpu_note(struct gpu *gpu, cudaError_t status)
{
    if (gpu->fault == cudaSuccess)
        gpu->fault = status;
    return status == cudaSuccess;
}

/* Turns a noted fault into an error. */
bool gpu_check(struct gpu *gpu, const char *doing, struct error *err);

/* From its options, and from the programs that it has compiled. */
void gpu_name_arithmetic(struct gpu *gpu);

/* What no program uses and is not spared; and of that, what this device may still take. */
size_t gpu_unused_bytes(const struct gpu *gpu);
size_t gpu_free_bytes(const struct gpu *gpu);

/* Counts against the memory limit. The caller frees it. */
void *gpu_allocate(struct gpu *gpu, size_t bytes, const char *purpose, struct error *err);

/* Memory for weights, which lives until the device closes. */
void *gpu_allocate_weights(struct gpu *gpu, size_t bytes, struct error *err);
