/* Gated DeltaNet, token by token in prefill too. A task takes one value head of one span from the convolution to the
 * output gate, so nothing between them leaves the cache. */
#include <math.h>
#include <string.h>

#include "backend/cpu/maths.h"
#include "backend/cpu/project.h"

enum { BLOCK_ROWS = 32, PREFETCH_ROWS = 4, WINDOW_TASK_CHANNELS = 2048 };

struct delta_net {
    struct cpu_layer layer;
    int key_heads, value_heads, key_size, value_size, taps;
    bool heads_tiled;
    struct packed_matrix qkv, gate, beta, alpha, output;
    float *conv; /* [tap][channel] */
    const float *decay_rate, *alpha_bias, *output_norm;
    /* In a state slot: each value head's state, then the last taps - 1 rows of qkv, the oldest first. */
    size_t state_offset;
    const float *zeros; /* a row of qkv from before the sequence */
};

struct job {
    const struct cpu *cpu;
    const struct delta_net *layer;
    struct rows qkv, gates, betas, alphas;
    int window_tasks; /* for each span */
};

struct workspace {
    float *state; /* for rows whose state no slot wants */
    float *queries, *keys, *values, *decays, *betas;
    const float **taps;
};

/* Rows of a span, up to one after which the state is wanted. Either slot may be NO_STATE. */
struct stretch {
    int first_row, end_row;
    int slot, second_slot;
};

static size_t head_floats(const struct delta_net *d)
{
    return (size_t)d->key_size * (size_t)whole_panels(d->value_size);
}

/* The head past the last is the window. */
static float *state_at(const struct job *job, int slot, int head)
{
    return (float *)(slot_at(job->cpu, SLOT_STATE, slot) + job->layer->state_offset) +
           (size_t)head * head_floats(job->layer);
}

static float *window_row(const struct job *job, int slot, int row)
{
    return state_at(job, slot, job->layer->value_heads) + (size_t)row * (size_t)job->layer->qkv.rows;
}

/* A row of qkv, which comes from the window of `slot` when it is before `first_row`. */
static const float *conv_input(const struct job *job, int slot, int first_row, int row)
{
    if (row >= first_row)
        return row_at(job->qkv, row);
    return slot == NO_STATE ? job->layer->zeros : window_row(job, slot, row - first_row + job->layer->taps - 1);
}

static struct workspace carve_workspace(const struct delta_net *d, struct carver *carver)
{
    struct workspace w;
    w.state = carve(carver, head_floats(d), sizeof(float));
    w.queries = carve(carver, BLOCK_ROWS * (size_t)d->key_size, sizeof(float));
    w.keys = carve(carver, BLOCK_ROWS * (size_t)d->key_size, sizeof(float));
    w.values = carve(carver, BLOCK_ROWS * (size_t)whole_panels(d->value_size), sizeof(float));
    w.decays = carve(carver, BLOCK_ROWS, sizeof(float));
    w.betas = carve(carver, BLOCK_ROWS, sizeof(float));
    w.taps = carve(carver, (size_t)d->taps, sizeof(const float *));
    return w;
}

/* Steps through a span's stretches. Start with one that ends at the span's first row. */
static bool next_stretch(const struct cpu *cpu, int span_index, struct stretch *stretch)
{
    const struct step_span *span = &cpu->step->spans[span_index];
    const struct step_row *rows = cpu->step->rows;
    int end = cpu->scratch.first_rows[span_index] + span->row_count;
    stretch->first_row = stretch->end_row;
    for (int row = stretch->first_row; row < end; row++) {
        bool commits = rows[row].role != ROW_DRAFT && (row + 1 == end || rows[row + 1].role == ROW_DRAFT);
        int checkpoint = rows[row].checkpoint, out = commits ? span->state_out : NO_STATE;
        if (checkpoint != NO_STATE || out != NO_STATE || row + 1 == end) {
            stretch->end_row = row + 1;
            stretch->slot = out != NO_STATE ? out : checkpoint;
            stretch->second_slot = stretch->slot != checkpoint ? checkpoint : NO_STATE;
            return true;
        }
    }
    return false;
}

static void prefetch_floats(const float *values, int count)
{
    for (int i = 0; i < count; i += CACHE_LINE / (int)sizeof(float))
        __builtin_prefetch(values + i);
}

static void convolve(const struct job *job, const struct workspace *w, int row, int channel, int count, float *out)
{
    const struct delta_net *d = job->layer;
    int span = job->cpu->scratch.spans[row], slot = job->cpu->step->spans[span].state_in;
    if (row + PREFETCH_ROWS < job->cpu->row_count)
        prefetch_floats(row_at(job->qkv, row + PREFETCH_ROWS) + channel, count);
    for (int tap = 0; tap < d->taps; tap++)
        w->taps[tap] = conv_input(job, slot, job->cpu->scratch.first_rows[span], row - d->taps + 1 + tap) + channel;
    job->cpu->floats->convolve(out, w->taps, d->conv + channel, (size_t)d->qkv.rows, d->taps, count);
}

static void normalize(const struct float_kernels *floats, float *x, int count, float length)
{
    floats->scale(x, x, length / sqrtf(floats->sum_of_squares(x, count) + 1e-6f), NULL, count);
}

static void prepare_row(const struct job *job, const struct workspace *w, int head, int row, int place)
{
    const struct delta_net *d = job->layer;
    int key_head = d->heads_tiled ? head % d->key_heads : head / (d->value_heads / d->key_heads);
    int value_stride = whole_panels(d->value_size);
    float *query = w->queries + place * d->key_size, *key = w->keys + place * d->key_size;
    float *value = w->values + place * value_stride;
    convolve(job, w, row, key_head * d->key_size, d->key_size, query);
    convolve(job, w, row, (d->key_heads + key_head) * d->key_size, d->key_size, key);
    convolve(job, w, row, 2 * d->key_heads * d->key_size + head * d->value_size, d->value_size, value);
    memset(value + d->value_size, 0, (size_t)(value_stride - d->value_size) * sizeof(float));
    normalize(job->cpu->floats, query, d->key_size, 1 / sqrtf((float)d->key_size));
    normalize(job->cpu->floats, key, d->key_size, 1);
    double log_decay = d->decay_rate[head] * exact_softplus(row_at(job->alphas, row)[head] + d->alpha_bias[head]);
    w->decays[place] = log_decay < -EXP_LIMIT ? 0 : (float)exact_exp(log_decay);
    w->betas[place] = (float)exact_sigmoid(row_at(job->betas, row)[head]);
}

static void scan_block(const struct job *job, const struct workspace *w, int head, int first_row, int rows,
                       const float *from, float *to)
{
    const struct delta_net *d = job->layer;
    const struct float_kernels *floats = job->cpu->floats;
    int value_stride = whole_panels(d->value_size), column = head * d->value_size;
    for (int i = 0; i < rows; i++) {
        prefetch_floats(row_at(job->gates, first_row + i) + column, d->value_size);
        prepare_row(job, w, head, first_row + i, i);
    }
    floats->delta_scan(&(struct delta_scan){from, to, d->key_size, value_stride, rows, w->queries, w->keys, w->values,
                                            w->decays, w->betas});
    for (int i = 0; i < rows; i++) {
        float *output = w->values + i * value_stride;
        rms_norm(floats, output, output, d->output_norm, d->value_size, d->layer.epsilon);
        floats->times_silu(row_at(job->cpu->scratch.mixed, first_row + i) + column, output,
                           row_at(job->gates, first_row + i) + column, d->value_size);
    }
}

static void head_task(void *context, int task, int thread)
{
    const struct job *job = context;
    const struct delta_net *d = job->layer;
    int span = task / d->value_heads, head = task % d->value_heads, slot = job->cpu->step->spans[span].state_in;
    struct workspace w = carve_workspace(d, &(struct carver){.base = thread_scratch(job->cpu, thread)});
    size_t head_bytes = head_floats(d) * sizeof(float);
    const float *from = slot == NO_STATE ? memset(w.state, 0, head_bytes) : state_at(job, slot, head);
    for (struct stretch s = {.end_row = job->cpu->scratch.first_rows[span]}; next_stretch(job->cpu, span, &s);) {
        float *to = s.slot == NO_STATE ? w.state : state_at(job, s.slot, head);
        for (int row = s.first_row; row < s.end_row; row += BLOCK_ROWS, from = to)
            scan_block(job, &w, head, row, MIN(BLOCK_ROWS, s.end_row - row), from, to);
        if (s.second_slot != NO_STATE)
            memcpy(state_at(job, s.second_slot, head), to, head_bytes);
    }
}

/* Several value heads read one key head's window, so windows move on only after all the heads are done. */
static void window_task(void *context, int task, int thread)
{
    (void)thread;
    const struct job *job = context;
    int span = task / job->window_tasks, channel = task % job->window_tasks * WINDOW_TASK_CHANNELS;
    int from = job->cpu->step->spans[span].state_in, length = job->layer->taps - 1;
    size_t bytes = (size_t)MIN(WINDOW_TASK_CHANNELS, job->layer->qkv.rows - channel) * sizeof(float);
    struct stretch s = {.end_row = job->cpu->scratch.first_rows[span]};
    for (; next_stretch(job->cpu, span, &s) && s.slot != NO_STATE; from = s.slot) {
        for (int i = 0; i < length; i++) {
            const float *source = conv_input(job, from, s.first_row, s.end_row - length + i) + channel;
            memcpy(window_row(job, s.slot, i) + channel, source, bytes);
            if (s.second_slot != NO_STATE)
                memcpy(window_row(job, s.second_slot, i) + channel, source, bytes);
        }
    }
}

static void run(struct cpu *cpu, const struct cpu_layer *layer)
{
    const struct delta_net *d = (const struct delta_net *)layer;
    struct job job = {.cpu = cpu, .layer = d, .qkv = cpu->scratch.projected};
    job.gates = columns_after(job.qkv, d->qkv.rows);
    job.betas = columns_after(job.gates, d->gate.rows);
    job.alphas = columns_after(job.betas, d->beta.rows);
    job.window_tasks = DIVIDE_UP(d->qkv.rows, WINDOW_TASK_CHANNELS);
    const struct projection projections[] = {
        {.matrix = &d->qkv, .out = job.qkv},
        {.matrix = &d->gate, .out = job.gates},
        {.matrix = &d->beta, .out = job.betas},
        {.matrix = &d->alpha, .out = job.alphas},
    };
    project_normed(cpu, layer, 0, cpu->row_count, projections, COUNT_OF(projections));
    pool_for(cpu->pool, cpu->step->span_count * d->value_heads, head_task, &job);
    pool_for(cpu->pool, cpu->step->span_count * job.window_tasks, window_task, &job);
    project_to_residual(cpu, &d->output, cpu->scratch.mixed);
}

/* Turns the taps to run along the channels, and leaves a row of zeros after them. */
static bool load_conv(struct cpu *cpu, struct delta_net *d, const float *conv, struct error *err)
{
    size_t channels = (size_t)d->qkv.rows, taps = (size_t)d->taps;
    d->conv = arena_take(&cpu->weights, (taps + 1) * channels * sizeof(float), err);
    if (!d->conv)
        return false;
    for (size_t channel = 0; channel < channels; channel++)
        for (size_t tap = 0; tap < taps; tap++)
            d->conv[tap * channels + channel] = conv[channel * taps + tap];
    d->zeros = d->conv + taps * channels;
    return true;
}

static void raise_needs(struct cpu *cpu, struct delta_net *d)
{
    struct carver measure = {0};
    carve_workspace(d, &measure);
    AT_LEAST(cpu->needs.thread_bytes, measure.used);
    AT_LEAST(cpu->needs.projected,
             whole_panels(d->qkv.rows) + whole_panels(d->gate.rows) + 2 * whole_panels(d->value_heads));
    AT_LEAST(cpu->needs.mixed, d->output.columns);
    size_t floats = (size_t)d->value_heads * head_floats(d) + (size_t)(d->taps - 1) * (size_t)d->qkv.rows;
    d->state_offset = cpu->backend.slot_bytes[SLOT_STATE];
    cpu->backend.slot_bytes[SLOT_STATE] += floats * sizeof(float);
}

struct cpu_layer *delta_net_load(struct cpu *cpu, const struct layer_spec *spec, struct error *err)
{
    const struct delta_net_spec *source = &spec->delta_net;
    struct delta_net *d = arena_take(&cpu->weights, sizeof *d, err);
    if (!d)
        return NULL;
    *d = (struct delta_net){
        .layer.run = run,
        .key_heads = source->key_heads,
        .value_heads = source->value_heads,
        .key_size = source->key_size,
        .value_size = source->value_size,
        .taps = source->conv_taps,
        .heads_tiled = source->heads_tiled,
    };
    if (!load_matrix(cpu, &d->qkv, &source->qkv, err) || !load_matrix(cpu, &d->gate, &source->gate, err) ||
        !load_matrix(cpu, &d->beta, &source->beta, err) || !load_matrix(cpu, &d->alpha, &source->alpha, err) ||
        !load_matrix(cpu, &d->output, &source->output, err) || !load_conv(cpu, d, source->conv, err) ||
        !load_vector(cpu, &d->decay_rate, source->decay_rate, d->value_heads, err) ||
        !load_vector(cpu, &d->alpha_bias, source->alpha_bias, d->value_heads, err) ||
        !load_vector(cpu, &d->output_norm, source->output_norm, d->value_size, err))
        return NULL;
    raise_needs(cpu, d);
    return &d->layer;
}
