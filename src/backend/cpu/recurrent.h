/* What recurrent layers share: state slots, checkpoints, drafts, and a causal convolution with its window.
 *
 * They run token by token, in prefill too. A task takes one head of one span from the convolution to the output gate,
 * so nothing between them leaves the cache. */
#pragma once

#include "backend/cpu/internal.h"

enum { SCAN_ROWS = 32 };

struct recurrent;

/* Up to SCAN_ROWS consecutive rows of one head, and room to work on them. */
struct head_block {
    const struct cpu *cpu;
    const struct recurrent *layer;
    int span, head, first_row, rows;
    const float *from; /* the head's state before them */
    float *to;
    float *queries, *keys, *values, *decays, *betas; /* as in struct state_scan */
    const float **taps;
};

struct recurrent {
    struct cpu_layer layer;
    int heads, key_size, value_size; /* a head's state is [key_size] by [value_size] */
    /* The columns of scratch.projected that pass the convolution. */
    int first_channel, channels, taps;
    int width; /* all its columns of scratch.projected, which a log row holds */
    /* Reads the rows of scratch.projected, and writes the head's columns of scratch.mixed. */
    void (*run_block)(const struct head_block *block);

    float *conv;            /* [tap][channel] */
    const float *conv_bias; /* or NULL */
    const float *zeros;     /* a row of channels from before the sequence */
    /* In a state slot: each head's state, then the last taps - 1 rows of channels, the oldest first. */
    size_t state_offset, log_offset;
};

/* Completes a layer whose fields down to `run_block` are set. `conv` is [channel][tap]. */
bool recurrent_load(struct cpu *cpu, struct recurrent *layer, const float *conv, const float *conv_bias,
                    struct error *err);

/* Runs all heads of all spans, and leaves the states and windows in the slots that the step names. */
void recurrent_run(const struct cpu *cpu, const struct recurrent *layer);

/* Fills in the query, key and value of the block's row `i` from the convolution, at these channels. */
void recurrent_convolve(const struct head_block *block, int i, int query_channel, int key_channel, int value_channel);

/* Columns of scratch.projected. */
struct columns {
    int first, count;
};

enum { MAX_HEAD_INPUTS = 6 };

/* Takes the state past the block's rows. Row i's output then stands in place of its value. Meanwhile it fetches the
 * head's `inputs` for the next block, and the lines that its outputs go to. A count of 0 ends the inputs. */
void recurrent_scan(const struct head_block *block, bool corrects, const struct columns inputs[MAX_HEAD_INPUTS]);

static inline float *recurrent_value(const struct head_block *block, int i)
{
    return block->values + i * whole_panels(block->layer->value_size);
}

/* exp(rate * step), or 0 when that is negligible */
float recurrent_decay(float rate, double step);

static inline void prefetch_floats(const float *values, int count)
{
    for (int i = 0; i < count; i += CACHE_LINE / (int)sizeof(float))
        __builtin_prefetch(values + i);
}
