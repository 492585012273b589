/* The kernel sets. Every set gives the same bits as "scalar"; docs/cpu.md states the arithmetic. */
#pragma once

#include <stdalign.h>

#include "backend/activation.h"
#include "backend/cpu/compact_panel.h"

enum {
    CACHE_LINE = 64,
    /* A kernel may read this many input rows past the last, and write as many rows of a coded product's sums. */
    SPARE_ROWS = 32,
    MAX_COMPACT_ROWS = 6,
    EXP_LIMIT = 64, /* exp is 0 below minus this, which keeps slow subnormal numbers away; and level above it */
};

/* Weights stream from memory once, and the hardware alone does not ask for them early enough. */
enum { PREFETCH_DISTANCE = 4096 };

/* How a product of few rows reads its panels. No bit depends on it. */
enum read_pattern {
    READ_STREAMS,    /* several at once, by turns */
    READ_ONE_STREAM, /* one after another */
    READ_STAGED,     /* likewise, and a single row prefetches codes a second time, from the L2 cache to the L1 */
    READ_PATTERNS,
};

/* Up to 256 activations of one row as int8, in the blocks of the layout that they will meet. */
struct input_slab {
    alignas(CACHE_LINE) int8_t codes[SLAB];

    /* Each block's scale, and the sum of each group's codes. The sums are in the form that the layout and the kernel
     * set want: with sub-mins, as int16 pairs of groups (0, 2), (1, 3), (4, 6) and so on; with a min alone, as they
     * are; with a zero, times minus that zero, which is what an unsigned dot product must start from. */
    struct {
        float scale;
        int32_t sum;
    } parts[MAX_GROUPS];
};

/* sums[i][row][0..31] = input[row] * panel i, for panels that follow one another */
struct coded_product {
    enum layout_id layout;
    const uint8_t *panel;
    int panels, columns, rows;
    const struct input_slab *input; /* [slab][row] */
    size_t input_stride;            /* from slab to slab */
    float *sums;                    /* [panels][rows][PANEL] */
    const float *destination;       /* where they go next, for the kernel to prefetch; or NULL */
    size_t destination_stride;
    /* With up to MAX_COMPACT_ROWS, the panels may be in a compact form, which the kernel expands slab by slab. */
    const struct compact *compact;
    const struct shuffled_grid *grid;
    expand_function *expand;
    const uint8_t *next; /* the weights that the thread reads next, to prefetch; NULL for those that follow these */
    enum read_pattern pattern;
};

/* Some of the product's blocks in the ordinary form, for which `room` may be used. */
INLINE const uint8_t *ordinary_blocks(const struct coded_product *p, const uint8_t *stored, int blocks,
                                      const uint8_t *ahead, uint8_t *room)
{
    if (!p->compact)
        return stored;
    p->expand(&(struct expansion){p->compact, p->grid, p->layout, stored, room, blocks, ahead});
    return room;
}

/* Take them in ascending order, since one's spare rows are the next one's first. */
INLINE struct coded_product one_panel(struct layout coding, struct coded_product product, int i)
{
    product.panel +=
        (size_t)i * (size_t)(product.columns / coding.block) * (size_t)stored_block_bytes(product.compact, coding);
    product.panels = 1;
    product.sums += i * product.rows * PANEL;
    if (product.destination)
        product.destination += i * PANEL;
    return product;
}

/* As the layout of a float panel: signed bytes, with no scales. */
#define PLAIN_BYTES LAYOUT_8_ZERO_32

struct float_product {
    enum layout_id layout;
    const void *panel;
    int columns, rows;
    const float *input;
    size_t input_stride;
    float *sums;
    size_t sums_stride;
    bool resume;              /* the sums go on from what they hold */
    const float *destination; /* as in a coded product */
    size_t destination_stride;
    const struct compact *compact; /* the panel's form of FP8 (fp8_panel.h), or NULL */
    int more_panels;               /* that follow the first, as their sums and destinations do */
    int prefetch_distance;         /* the kernel's own; 0 is PREFETCH_DISTANCE */
    enum read_pattern pattern;
};

/* A part of consecutive rows, which a kernel that has no use for memory fetches on the side. */
struct wanted_rows {
    const float *first;
    size_t stride;
    int count; /* floats of each */
};

/* One head's recurrence over consecutive rows. A state S is [value_size / PANEL][key_size][PANEL]. For each row,
 * S = decay * S + key * (beta * value)' and the output is S'query. */
struct state_scan {
    const float *from;
    float *to;                        /* may be `from` */
    int key_size, value_size, rows;   /* value_size is a multiple of PANEL */
    const float *queries, *keys;      /* [rows][key_size] */
    float *values;                    /* [rows][value_size]; replaced by the outputs */
    const float *decays, *betas;      /* [rows] */
    bool corrects;                    /* the delta rule: the value is first reduced by decay * S'key */
    const struct wanted_rows *wanted; /* each of `rows` rows */
    int wanted_count;
};

/* What becomes of a panel's sums. */
enum delivery {
    DELIVER_STORE,
    DELIVER_ADD,
    DELIVER_RELU_SQUARED,
    DELIVER_SILU,
    DELIVER_GATED,     /* out = silu(sums) * the sums of a second panel */
    DELIVER_TANH_GELU, /* these are as in enum activation */
    DELIVER_GEGLU,
    DELIVER_CLAMPED_SWIGLU,
    DELIVER_EXACT_GELU,
    DELIVERIES,
};

/* Of a panel of queries, over the keys so far: the highest score, and the sum of exp(score - that). */
struct running_softmax {
    float tops[PANEL], totals[PANEL];
};

enum { SOFTMAX_KEY_STEP = 4 };

/* Kernels that depend only on the width of the vectors. `out` may be an input. */
struct float_kernels {
    void (*multiply)(const struct float_product *product);
    /* sums[row] = sums[row] * scales + biases, rounded twice. Each is a panel wide, or NULL. */
    void (*scale_and_bias)(float *sums, int rows, const float *scales, const float *biases);
    void (*deliver)(enum delivery how, const float *sums, const float *second, int rows, float *out, size_t stride);
    /* `out_stride` is from slab to slab. */
    void (*quantize)(enum layout_id layout, bool narrow_sums, const float *x, int count, struct input_slab *out,
                     size_t out_stride);
    float (*dot)(const float *x, const float *y, int count);
    float (*highest)(const float *x, int count); /* passes over NaN */
    /* out = x * factor * weights, which may be NULL */
    void (*scale)(float *out, const float *x, float factor, const float *weights, int count);
    /* out = out * out_factor + x * factor */
    void (*blend)(float *out, float out_factor, const float *x, float factor, int count);
    /* out = exp((x - shift) / divisor), or 0 for NaN. Returns their sum. */
    float (*exponentiate)(float *out, const float *x, float shift, float divisor, int count);
    /* Turns more scores, [key][PANEL], into weights, and brings the weighted sums so far, [column][PANEL], to the same
     * scale. The scores have room for a multiple of SOFTMAX_KEY_STEP keys. */
    void (*lane_softmax)(struct running_softmax *running, float *scores, int keys, float *sums, int columns);
    void (*times_sigmoid)(float *out, const float *x, const float *gate, int count);
    void (*times_silu)(float *out, const float *x, const float *gate, int count);
    void (*soft_cap)(float *x, float cap, int count); /* x = cap * tanh(x / cap) */
    /* out = silu(bias + sum of rows[tap] * weights[tap]) */
    void (*convolve)(float *out, const float *bias, const float *const *rows, const float *weights,
                     size_t weights_stride, int taps, int count);
    void (*layer_norm)(float *out, const float *x, const float *weights, const float *biases, float epsilon, int count);
    void (*to_halves)(uint16_t *out, const float *x, int count); /* saturates */
    float (*to_bytes)(int8_t *out, const float *x, int count);   /* of whole panels; returns their scale */
    /* The IQ4 levels of the bytes' low nibbles, or with a `shift` of 4 their high ones. `count` is a multiple of 64. */
    void (*widen_nibbles)(uint8_t *out, const uint8_t *bytes, int shift, int count);
    void (*scan)(const struct state_scan *scan);
    bool quick_grids; /* as in struct capabilities */
};

struct kernel_set {
    const char *name;
    unsigned needs; /* CPU features */
    const struct float_kernels *floats;
    void (*multiply_coded)(const struct coded_product *product);
    expand_function *expand;
    /* Its dot products gather in two int16 halves of a lane, so its sums for a zero are such halves too. */
    bool narrow_sums;
};

/* The sets that this CPU can run, slowest first; NULL past the last. */
const struct kernel_set *kernel_set_at(int index);

/* The fastest on this CPU. Call kernel_set_at first. */
enum read_pattern cpu_read_pattern(int rows);

/* Each is defined in kernels/, in a file compiled for its instruction set. */
extern const struct float_kernels scalar_floats, avx2_floats, avx512_floats, neon_floats;
expand_function scalar_expand, avx2_expand, avx512_expand, avx512_vbmi_expand, neon_expand;
/* For single rows of a matrix: some lanes of an expansion, and one of an FP8 panel. */
void scalar_expand_lanes(const struct expansion *expansion, int first, int end);
void scalar_widen_lane(const struct compact *compact, const uint8_t *panel, int columns, int lane, float *values);
void scalar_multiply(const struct coded_product *product);
void avx2_multiply(const struct coded_product *product);
void avx_vnni_multiply(const struct coded_product *product);
void avx512_multiply(const struct coded_product *product);
void avx512_vnni_multiply(const struct coded_product *product);
void amx_multiply(const struct coded_product *product);
void neon_multiply(const struct coded_product *product);
void i8mm_multiply(const struct coded_product *product);
