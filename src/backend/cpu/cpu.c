#include "backend/cpu/cpu.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "backend/cpu/internal.h"
#include "backend/cpu/pager.h"
#include "backend/cpu/project.h"
#include "backend/cpu/read_ahead.h"
#include "backend/cpu/sampler.h"
#include "base/system.h"

/* Raise it with any change to a result's bits, or to the order of a page or a state. */
#define ARITHMETIC "cpu-1"

enum { COPY_TASK_BYTES = 1 << 20 };

static struct cpu *cpu_of(struct backend *backend)
{
    return (struct cpu *)backend;
}

bool load_vector(struct cpu *cpu, const float **copy, const float *values, int count, struct error *err)
{
    if (!values)
        return true;
    size_t size = (size_t)count * sizeof(float);
    void *room = arena_take(&cpu->weights, size, err);
    *copy = room ? memcpy(room, values, size) : NULL;
    return room != NULL;
}

bool load_matrix(struct cpu *cpu, struct packed_matrix *matrix, const struct matrix_source *source, struct error *err)
{
    AT_LEAST(cpu->needs.slabs, DIVIDE_UP(source->columns, SLAB));
    return packed_matrix_load(matrix, source, 1, &cpu->weights, cpu->pool, err) &&
           (matrix->sequel = arena_take(&cpu->weights, sizeof *matrix->sequel, err)) != NULL;
}

static struct layer *load_layer(struct backend *backend, const struct layer_spec *spec, struct error *err)
{
    static struct cpu_layer *(*const loaders[])(struct cpu *, const struct layer_spec *, struct error *) = {
        [LAYER_EMBEDDING] = embedding_load, [LAYER_ATTENTION] = attention_load,
        [LAYER_DELTA_NET] = delta_net_load, [LAYER_GATED_FFN] = feed_forward_load,
        [LAYER_HEAD] = head_load,           [LAYER_EXPERTS] = experts_load,
        [LAYER_MAMBA] = mamba_load,         [LAYER_DRAFT_INPUT] = draft_input_load,
        [LAYER_FEATURE] = feature_load,     [LAYER_FEATURE_MIX] = feature_mix_load,
    };
    struct cpu *cpu = cpu_of(backend);
    if (spec->kind >= COUNT_OF(loaders) || !loaders[spec->kind]) {
        error_set(err, ERROR_FAILED, "the CPU back end has no layer of kind %d", (int)spec->kind);
        return NULL;
    }
    struct cpu_layer *layer = loaders[spec->kind](cpu, spec, err);
    if (!layer || !load_vector(cpu, &layer->norm, spec->norm, spec->hidden, err) ||
        !block_conv_load(cpu, layer, spec, err))
        return NULL;
    layer->layer = (struct layer){spec->kind, backend};
    layer->hidden = spec->hidden;
    layer->epsilon = spec->epsilon;
    AT_LEAST(cpu->needs.hidden, spec->hidden);
    AT_LEAST(cpu->needs.slabs, MAX_PROJECTIONS * DIVIDE_UP(spec->hidden, SLAB));
    backend->weight_bytes = cpu->weights.taken_bytes;
    return &layer->layer;
}

static struct scratch carve_scratch(const struct cpu *cpu, const struct memory_plan *plan, struct carver *carver)
{
    const struct needs *needs = &cpu->needs;
    size_t rows = (size_t)plan->max_rows, threads = (size_t)pool_threads(cpu->pool);
    int batch = MIN(plan->max_outputs, HEAD_BATCH);
    struct scratch scratch;
    scratch.residual = carve_rows(carver, plan->max_rows, needs->hidden);
    scratch.normed = carve_rows(carver, plan->max_rows, needs->hidden);
    scratch.projected = carve_rows(carver, plan->max_rows + plan->log_rows, needs->projected);
    scratch.mixed = carve_rows(carver, plan->max_rows + plan->log_rows, needs->mixed);
    scratch.features = carve_rows(carver, needs->features ? plan->max_rows : 0, needs->features);
    int block_rows = needs->coefficients ? plan->max_rows : 0;
    scratch.coefficients = carve_rows(carver, block_rows, needs->coefficients);
    scratch.convolved = carve_rows(carver, block_rows, needs->hidden);
    scratch.added = carve_rows(carver, block_rows, needs->hidden);
    scratch.slabs = carve(carver, rows * (size_t)needs->slabs + SPARE_ROWS, sizeof(struct input_slab));
    scratch.positions = carve(carver, rows, sizeof(int));
    scratch.spans = carve(carver, rows, sizeof(int));
    scratch.first_rows = carve(carver, (size_t)plan->max_spans, sizeof(int));
    scratch.first_replayed = carve(carver, (size_t)plan->max_spans, sizeof(int));
    scratch.log_rows = carve(carver, rows + (size_t)plan->log_rows, sizeof(int));
    scratch.chains = carve(carver, (size_t)plan->max_spans * (size_t)needs->recurrent_heads, sizeof(struct chain));
    scratch.output_residual = carve_rows(carver, plan->max_outputs, needs->hidden);
    scratch.threads = carve(carver, threads, needs->thread_bytes);
    scratch.attention = carve(carver, 1, attention_scratch_bytes(needs, plan));
    scratch.experts = carve(carver, rows, needs->expert_bytes);
    scratch.logits = carve_rows(carver, batch, needs->vocabulary);
    scratch.samplers = carve(carver, MIN(threads, (size_t)batch), sampler_bytes(needs->vocabulary));
    return scratch;
}

static size_t scratch_bytes(struct backend *backend, const struct memory_plan *plan)
{
    struct carver measure = {0};
    carve_scratch(cpu_of(backend), plan, &measure);
    return measure.used;
}

static size_t free_bytes(struct backend *backend)
{
    size_t available = system_available_memory();
    return available - MIN(available, pager_unused_bytes(cpu_of(backend)->pager));
}

static void release_plan(struct cpu *cpu)
{
    system_free(cpu->scratch_memory, cpu->scratch_size);
    system_free(cpu->slots[SLOT_PAGE], cpu->slots_size[SLOT_PAGE]);
    system_free(cpu->slots[SLOT_STATE], cpu->slots_size[SLOT_STATE]);
    system_free(cpu->log, cpu->log_size);
    cpu->log = cpu->scratch_memory = cpu->slots[SLOT_PAGE] = cpu->slots[SLOT_STATE] = NULL;
    cpu->plan = (struct memory_plan){0};
}

static bool reserve_slots(struct cpu *cpu, enum slot_kind kind, int count, const char *purpose, struct error *err)
{
    cpu->slots_size[kind] = (size_t)count * cpu->backend.slot_bytes[kind];
    cpu->slots[kind] = system_allocate(cpu->slots_size[kind], purpose, err);
    return cpu->slots[kind] != NULL;
}

static bool reserve(struct backend *backend, const struct memory_plan *plan, struct error *err)
{
    struct cpu *cpu = cpu_of(backend);
    release_plan(cpu);
    cpu->scratch_size = scratch_bytes(backend, plan);
    cpu->scratch_memory = system_allocate(cpu->scratch_size, "a step's working memory", err);
    cpu->log_size = (size_t)plan->log_rows * backend->log_row_bytes;
    cpu->log = system_allocate(cpu->log_size, "the log of draft rows", err);
    if (!cpu->scratch_memory || !cpu->log || !reserve_slots(cpu, SLOT_PAGE, plan->pages, "keys and values", err) ||
        !reserve_slots(cpu, SLOT_STATE, plan->states, "recurrent states", err)) {
        release_plan(cpu);
        return false;
    }
    cpu->plan = *plan;
    cpu->scratch = carve_scratch(cpu, plan, &(struct carver){.base = cpu->scratch_memory});
    return true;
}

static void encode(struct backend *backend, struct step *step, struct layer *const *layers, int layer_count)
{
    struct cpu *cpu = cpu_of(backend);
    assert(step->row_count <= cpu->plan.max_rows && step->span_count <= cpu->plan.max_spans &&
           step->output_count <= cpu->plan.max_outputs);
    cpu->step = step;
    cpu->layers = layers;
    cpu->layer_count = layer_count;
}

static void index_rows(struct cpu *cpu)
{
    int row = 0;
    for (int i = 0; i < cpu->step->span_count; i++) {
        const struct step_span *span = &cpu->step->spans[i];
        assert(span->position + span->row_count <= cpu->plan.context);
        cpu->scratch.first_rows[i] = row;
        for (int j = 0; j < span->row_count; j++, row++) {
            cpu->scratch.positions[row] = span->position + j;
            cpu->scratch.spans[row] = i;
        }
    }
    assert(row == cpu->step->row_count);
    cpu->row_count = row;
}

static void index_log_rows(struct cpu *cpu)
{
    int *own = cpu->scratch.log_rows, end = cpu->row_count;
    cpu->recorded_rows = 0;
    for (int i = 0; i < cpu->step->span_count; i++) {
        const struct step_span *span = &cpu->step->spans[i];
        assert(MAX(span->replay + span->replay_count, span->record + span->record_count) <= cpu->plan.log_rows);
        assert(end + span->replay_count <= cpu->plan.max_rows + cpu->plan.log_rows);
        for (int j = span->record_count - span->row_count; j < span->record_count; j++)
            *own++ = j < 0 ? NO_LOG_ROW : span->record + j;
        cpu->scratch.first_replayed[i] = end;
        for (int j = 0; j < span->replay_count; j++)
            cpu->scratch.log_rows[end++] = span->replay + j;
        cpu->recorded_rows += span->record_count;
    }
    cpu->replayed_rows = end - cpu->row_count;
}

static bool takes_rows_alone(const struct layer *layer)
{
    return (layer->kind == LAYER_GATED_FFN || layer->kind == LAYER_EXPERTS) &&
           !((const struct cpu_layer *)layer)->block_conv;
}

static void run_layers(struct cpu *cpu, int first, int end)
{
    for (int i = first; i < end && cpu->row_count; i++) {
        const struct cpu_layer *layer = (const struct cpu_layer *)cpu->layers[i];
        if (layer->block_conv && !cpu->past_head)
            block_conv_run(cpu, layer);
        else
            layer->run(cpu, layer);
    }
}

/* Leaves the residual stream of all rows as it was. */
static void run_layers_on_outputs(struct cpu *cpu, int first, int end)
{
    struct rows all = cpu->scratch.residual, kept = cpu->scratch.residual = cpu->scratch.output_residual;
    cpu->row_count = cpu->step->output_count;
    for (int i = 0; i < cpu->row_count; i++)
        memcpy(row_at(kept, i), row_at(all, cpu->step->outputs[i].row), all.stride * sizeof(float));
    run_layers(cpu, first, end);
    cpu->scratch.residual = all;
    cpu->row_count = cpu->step->row_count;
}

static void copy_residual(const struct cpu *cpu, bool inwards)
{
    size_t hidden = (size_t)cpu->needs.hidden;
    for (int row = 0; cpu->step->residual && row < cpu->row_count; row++) {
        float *own = row_at(cpu->scratch.residual, row), *outer = cpu->step->residual + (size_t)row * hidden;
        memcpy(inwards ? own : outer, inwards ? outer : own, hidden * sizeof(float));
    }
}

/* `end` is the index after the head's. */
static void run_with_head(struct cpu *cpu, int end)
{
    /* After the last mixer rows no longer meet, so only those with an output go on, unless a drafter needs all. */
    int tail = end - 1;
    while (tail > 0 && end == cpu->layer_count && takes_rows_alone(cpu->layers[tail - 1]))
        tail--;
    run_layers(cpu, 0, tail);
    run_layers_on_outputs(cpu, tail, end);
    cpu->past_head = true;
    run_layers(cpu, end, cpu->layer_count);
    cpu->past_head = false;
}

/* The calling thread is one of the pool's, so the whole step runs here and `await` has nothing to wait for. */
static bool submit(struct backend *backend, struct error *err)
{
    (void)err;
    struct cpu *cpu = cpu_of(backend);
    index_rows(cpu);
    index_log_rows(cpu);
    if (cpu->layers[0]->kind != LAYER_EMBEDDING)
        copy_residual(cpu, true);
    int end = cpu->layer_count;
    while (end > 0 && cpu->layers[end - 1]->kind != LAYER_HEAD)
        end--;
    if (end) {
        run_with_head(cpu, end);
    } else {
        run_layers(cpu, 0, cpu->layer_count);
        copy_residual(cpu, false);
    }
    return true;
}

static bool await(struct backend *backend, struct error *err)
{
    (void)backend, (void)err;
    return true;
}

struct copy_job {
    char *to;
    const char *from;
    size_t size;
};

static void copy_task(void *context, int task, int thread)
{
    (void)thread;
    const struct copy_job *job = context;
    size_t first = (size_t)task * COPY_TASK_BYTES;
    memcpy(job->to + first, job->from + first, MIN(COPY_TASK_BYTES, job->size - first));
}

static void copy_slot_bytes(struct cpu *cpu, enum slot_kind kind, void *to, const void *from)
{
    struct copy_job job = {to, from, cpu->backend.slot_bytes[kind]};
    if (to != from)
        pool_for(cpu->pool, (int)DIVIDE_UP(job.size, COPY_TASK_BYTES), copy_task, &job);
}

static void copy_slot(struct backend *backend, enum slot_kind kind, int to, int from)
{
    struct cpu *cpu = cpu_of(backend);
    copy_slot_bytes(cpu, kind, slot_at(cpu, kind, to), slot_at(cpu, kind, from));
}

static void read_slot(struct backend *backend, enum slot_kind kind, int slot, void *bytes)
{
    struct cpu *cpu = cpu_of(backend);
    copy_slot_bytes(cpu, kind, bytes, slot_at(cpu, kind, slot));
}

static void write_slot(struct backend *backend, enum slot_kind kind, int slot, const void *bytes)
{
    struct cpu *cpu = cpu_of(backend);
    copy_slot_bytes(cpu, kind, slot_at(cpu, kind, slot), bytes);
}

static void close_cpu(struct backend *backend)
{
    struct cpu *cpu = cpu_of(backend);
    release_plan(cpu);
    pager_free(cpu->pager);
    arena_free(&cpu->weights);
    pool_free(cpu->pool);
    free(cpu);
}

static const struct backend_ops cpu_ops = {
    .close = close_cpu,
    .load_layer = load_layer,
    .free_bytes = free_bytes,
    .scratch_bytes = scratch_bytes,
    .reserve = reserve,
    .encode = encode,
    .submit = submit,
    .await = await,
    .copy_slot = copy_slot,
    .read_slot = read_slot,
    .write_slot = write_slot,
};

static const struct kernel_set *choose_kernels(const char *name, struct error *err)
{
    const struct kernel_set *chosen = NULL, *set;
    char choices[128] = "";
    for (int i = 0; (set = kernel_set_at(i)); i++) {
        if (!name || !strcasecmp(name, set->name))
            chosen = set;
        size_t length = strlen(choices);
        snprintf(choices + length, sizeof choices - length, "%s%s", i ? ", " : "", set->name);
    }
    if (!chosen)
        error_set(err, ERROR_INVALID, "this CPU cannot run the kernels '%s'; choose from %s", name, choices);
    return chosen;
}

struct backend *cpu_open(const struct backend_options *options, struct error *err)
{
    const struct kernel_set *kernels = choose_kernels(options->kernels, err);
    struct pool *pool = kernels ? pool_new(options->threads, err) : NULL;
    if (!pool)
        return NULL;
    struct cpu *cpu = xcalloc(1, sizeof *cpu);
    *cpu = (struct cpu){
        .backend = {.ops = &cpu_ops, .name = "cpu", .host_memory = true},
        .kernels = kernels,
        .floats = kernels->floats,
        .pool = pool,
        .kv_bytes = options->kv_bytes,
        .needs.thread_bytes = projection_thread_bytes(NULL),
    };
    snprintf(cpu->backend.arithmetic, sizeof cpu->backend.arithmetic, ARITHMETIC "%s", cpu->kv_bytes ? "-kv8" : "");
    int threads = pool_threads(pool);
    snprintf(cpu->backend.description, sizeof cpu->backend.description, "CPU, %s kernels, %d thread%s", kernels->name,
             threads, threads == 1 ? "" : "s");
    return &cpu->backend;
}

int cpu_kernel_names(const char **names, int capacity)
{
    int count = 0;
    for (const struct kernel_set *set; count < capacity && (set = kernel_set_at(count)); count++)
        names[count] = set->name;
    return count;
}
