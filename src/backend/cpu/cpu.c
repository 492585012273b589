#include "backend/cpu/cpu.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "backend/cpu/loop_plan.h"
#include "backend/cpu/offload.h"
#include "backend/cpu/pager.h"
#include "base/shared_pool.h"
#include "base/system.h"

/* Raise it with any change to a result's bits, or to the order of a page or a state. */
#define ARITHMETIC "cpu-1"

enum { COPY_TASK_BYTES = 1 << 20 };

/* Kernels read spare rows past a buffer's end, which is slow if those hold integers. So only values share memory with
 * values, and each kind of op has workspaces of its own kind. */
enum { FLOAT_BUFFER = OP_KINDS, OTHER_BUFFER };

static const struct cpu_op *const ops[OP_KINDS] = {
    [OP_EMBED] = &cpu_embed,
    [OP_SHORT_CONV] = &cpu_short_conv,
    [OP_SELECT_KEYS] = &cpu_select_keys,
    [OP_SPARSE_ATTEND] = &cpu_sparse_attend,
    [OP_MIX_STREAMS] = &cpu_mix_streams,
    [OP_ADD_TO_STREAMS] = &cpu_add_to_streams,
    [OP_NGRAMS] = &cpu_ngrams,
    [OP_NGRAM_GATE] = &cpu_ngram_gate,
    [OP_NORM] = &cpu_norm,
    [OP_COPY] = &cpu_copy,
    [OP_ADD] = &cpu_add,
    [OP_PRODUCT] = &cpu_product,
    [OP_ATTEND] = &cpu_attend,
    [OP_SCAN] = &cpu_scan,
    [OP_TOKEN_SHIFT] = &cpu_token_shift,
    [OP_ROUTE] = &cpu_route,
    [OP_SPAN_CONV] = &cpu_span_conv,
    [OP_COMBINE] = &cpu_combine,
    [OP_SAMPLE] = &cpu_sample,
    [OP_SCALE] = &cpu_scale,
    [OP_LAYER_NORM] = &cpu_layer_norm,
    [OP_POSITIONS] = &cpu_positions,
    [OP_SPAN_ATTEND] = &cpu_span_attend,
    [OP_POOL] = &cpu_pool,
    [OP_PATCHES] = &cpu_patches,
    [OP_JOIN] = &cpu_join,
    [OP_CLAMP] = &cpu_clamp,
    [OP_GEGLU] = &cpu_geglu,
};

static struct cpu *cpu_of(struct device *device)
{
    return (struct cpu *)device;
}

static bool supports(const struct device *device, const struct op *op, struct error *why)
{
    (void)device;
    return ops[op->kind] || failure(why, "the CPU back end cannot run the op '%s'", op->name);
}

static const float *load_vector(struct device *device, struct vector vector, struct error *err)
{
    size_t size = (size_t)vector.count * sizeof(float);
    void *room = arena_take(&cpu_of(device)->weights, size, err);
    device->weight_bytes = cpu_of(device)->weights.taken_bytes;
    return room ? memcpy(room, vector.values, size) : NULL;
}

static bool load_matrix(struct cpu *cpu, const struct weights *weights, int index, struct packed_matrix *matrix,
                        struct error *err)
{
    const struct matrix_source *source = &weights->matrices[index];
    int stack = stack_of(weights);
    if (weights->offloaded) /* so that no two stacks share a page, and a GPU can pin each */
        arena_end_region(&cpu->weights);
    bool loaded = weights->paging_bytes
                      ? pager_add(&cpu->pager, matrix, source, stack, weights->paging_bytes / weights->count, err)
                      : packed_matrix_load(matrix, source, stack, &cpu->weights, cpu->pool, err);
    return loaded && packed_matrix_load_bias(matrix, source, &cpu->weights, err);
}

static void *load_weights(struct device *device, const struct weights *weights, struct error *err)
{
    struct cpu *cpu = cpu_of(device);
    struct cpu_weights *loaded = arena_take(&cpu->weights, sizeof *loaded, err);
    for (int i = 0; loaded && i < weights->count; i++)
        if (!load_matrix(cpu, weights, i, &loaded->matrices[i], err))
            return NULL;
    struct vector dot = {weights->dot, weights->matrices[0].columns};
    if (!loaded || (dot.values && !(loaded->dot = load_vector(device, dot, err))))
        return NULL;
    AT_LEAST(cpu->thread_bytes, product_thread_bytes(weights));
    device->weight_bytes = cpu->weights.taken_bytes;
    return loaded;
}

/* A shared expert's down projection is too small for a loop of its own. It joins that of the experts chosen next. */
static bool joins_experts(const struct graph *graph, const struct op *op, const struct op *end)
{
    return op + 2 < end && op->kind == OP_PRODUCT && !op->routing && !op->activated && !op[-1].fused &&
           op[1].kind == OP_ROUTE && op[2].kind == OP_PRODUCT && op[2].routing == op[1].out &&
           graph_next_reader(graph, op, op->out) > op + 2;
}

/* A product norms each row as it quantises it, and adds its sums to the residual stream as it makes them. */
static bool fuses(const struct graph *graph, const struct op *op, const struct op *next)
{
    if (!op->out || next->in != op->out)
        return false;
    if (op->kind == OP_NORM)
        return next->kind == OP_PRODUCT && !next->routing && !next->weights->heads && !op->norm.group;
    return op->kind == OP_PRODUCT && next->kind == OP_ADD && op->weights->count == 1 && !op->weights->dot &&
           !op->weights->heads && !graph_next_reader(graph, next, op->out);
}

static void note_value(struct cpu *cpu, int value)
{
    AT_LEAST(cpu->values[value].width, value_of(cpu, value)->width);
}

static bool compile(struct device *device, struct program program, struct error *err)
{
    struct cpu *cpu = cpu_of(device);
    if (!cpu->values)
        cpu->values = xcalloc((size_t)device->graph->value_count, sizeof *cpu->values);
    struct op *first = device->graph->ops + program.first, *end = device->graph->ops + program.end;
    for (struct op *op = first; op < end; op++) {
        op->fused = op + 1 < end && fuses(device->graph, op, op + 1);
        op->fused |= joins_experts(device->graph, op, end) || (op->kind == OP_ROUTE && op > first && op[-1].fused);
        for (size_t i = 0; i < COUNT_OF(op->inputs); i++)
            note_value(cpu, op->inputs[i]);
        for (size_t i = 0; i < COUNT_OF(op->outputs); i++)
            note_value(cpu, op->outputs[i]);
        if (ops[op->kind]->compile && !ops[op->kind]->compile(cpu, op, err))
            return false;
        if (op->kind == OP_ADD && op > first && op[-1].fused)
            cpu->values[op->in].width = 0;
    }
    return true;
}

static struct step_index carve_index(const struct memory_plan *plan, struct carver *carver)
{
    struct step_index index = {0};
    index.positions = carve(carver, (size_t)plan->max_rows, sizeof(int));
    index.spans = carve(carver, (size_t)plan->max_rows, sizeof(int));
    index.first_rows = carve(carver, (size_t)plan->max_spans, sizeof(int));
    index.first_replayed = carve(carver, (size_t)plan->max_spans, sizeof(int));
    index.log_rows = carve(carver, (size_t)plan->max_rows + (size_t)plan->log_rows, sizeof(int));
    return index;
}

static void plan_value(struct cpu *cpu, int id, const struct memory_plan *plan, struct scratch_plan *scratch)
{
    struct cpu_value *value = &cpu->values[id];
    int rows = most_rows_of(cpu, id, plan) * MAX(value_of(cpu, id)->fan_out, 1) + (value->replays ? plan->log_rows : 0);
    value->rows.stride = stride_for(value->width);
    size_t bytes = value->width ? (size_t)rows * value->rows.stride * sizeof(float) : 0;
    scratch_for_value(scratch, id, (struct scratch_buffer){&value->rows.values, bytes, FLOAT_BUFFER});
}

static void plan_scratch(struct device *device, const struct memory_plan *plan, struct scratch_plan *scratch)
{
    struct cpu *cpu = cpu_of(device);
    for (int value = 0; cpu->values && value < device->graph->value_count; value++)
        plan_value(cpu, value, plan, scratch);
    for (struct op *op = device->graph->ops; op < device->graph->ops + device->graph->op_count; op++) {
        if (op->device != device->index || !ops[op->kind]->workspace_bytes)
            continue;
        size_t bytes = ops[op->kind]->workspace_bytes(cpu, op, plan);
        if (op->kind == OP_ROUTE) /* its workspace is the routing that it makes */
            scratch_for_value(scratch, op->out,
                              (struct scratch_buffer){&cpu->values[op->out].rows.values, bytes, op->kind});
        else
            scratch_for_op(scratch, op, (struct scratch_buffer){&op->workspace, bytes, op->kind});
    }
    struct carver index = {0};
    carve_index(plan, &index);
    size_t thread_bytes = (size_t)pool_threads(cpu->pool) * cpu->thread_bytes;
    scratch_for_all(scratch, (struct scratch_buffer){&cpu->threads, thread_bytes, OTHER_BUFFER});
    size_t plan_bytes = (size_t)device->graph->op_count * loop_plan_bytes(pool_threads(cpu->pool));
    scratch_for_all(scratch, (struct scratch_buffer){&cpu->loop_plans, plan_bytes, OTHER_BUFFER});
    scratch_for_all(scratch, (struct scratch_buffer){&cpu->index_memory, index.used, OTHER_BUFFER});
    scratch_for_all(scratch, (struct scratch_buffer){&cpu->offload_memory, offload_bytes(device), OTHER_BUFFER});
}

static size_t free_bytes(struct device *device)
{
    size_t available = system_available_memory();
    return available - MIN(available, pager_unused_bytes(cpu_of(device)->pager));
}

static uint8_t *allocate(struct device *device, size_t bytes, size_t scratch_bytes, struct error *err)
{
    (void)scratch_bytes;
    struct cpu *cpu = cpu_of(device);
    system_free(cpu->memory, cpu->memory_bytes);
    cpu->memory_bytes = bytes;
    return cpu->memory = system_allocate(bytes, "the KV cache, states and working memory", err);
}

static void copy_task(void *context, int task, int thread)
{
    (void)thread;
    const struct transfer *transfer = context;
    size_t first = (size_t)task * COPY_TASK_BYTES;
    for (size_t i = 0; i < transfer->count; i++)
        memcpy((char *)transfer->to + i * transfer->to_stride + first,
               (const char *)transfer->from + i * transfer->from_stride + first,
               MIN(COPY_TASK_BYTES, transfer->bytes - first));
}

static void copy(struct device *device, struct transfer transfer)
{
    pool_for(cpu_of(device)->pool, (int)DIVIDE_UP(transfer.bytes, COPY_TASK_BYTES), copy_task, &transfer);
}

static struct rows value_rows(struct device *device, int value)
{
    return rows_of(cpu_of(device), value);
}

static void encode(struct device *device, struct step *step, struct program program)
{
    cpu_of(device)->step = step;
    cpu_of(device)->program = program;
}

static struct step_index index_step(const struct step *step, const struct memory_plan *plan, void *memory)
{
    struct step_index index = carve_index(plan, &(struct carver){.base = memory});
    int row = 0, replayed = step->row_count;
    for (int i = 0; i < step->span_count; i++) {
        const struct step_span *span = &step->spans[i];
        assert(span->position + span->row_count <= plan->context);
        assert(MAX(span->replay + span->replay_count, span->record + span->record_count) <= plan->log_rows);
        assert(replayed + span->replay_count <= plan->max_rows + plan->log_rows);
        index.first_rows[i] = row;
        for (int j = 0; j < span->row_count; j++, row++) {
            int recorded = j - (span->row_count - span->record_count);
            index.positions[row] = span->position + j;
            index.spans[row] = i;
            index.log_rows[row] = recorded < 0 ? NO_LOG_ROW : span->record + recorded;
        }
        index.first_replayed[i] = replayed;
        for (int j = 0; j < span->replay_count; j++)
            index.log_rows[replayed++] = span->replay + j;
        index.recorded_rows += span->record_count;
    }
    assert(row == step->row_count);
    index.replayed_rows = replayed - row;
    return index;
}

/* Fused ops are all run by the first product among them. */
static bool runs_in_product(const struct op *op, bool is_first)
{
    bool follows = !is_first && op[-1].fused;
    return op->kind == OP_PRODUCT ? follows && op[-1].kind == OP_ROUTE : follows || op->fused;
}

/* The calling thread is one of the pool's, so the whole step runs here and `await` has nothing to wait for. */
static bool submit(struct device *device, struct error *err)
{
    (void)err;
    struct cpu *cpu = cpu_of(device);
    cpu->index = index_step(cpu->step, &device->plan, cpu->index_memory);
    for (int i = cpu->program.first; i < cpu->program.end; i++) {
        const struct op *op = &device->graph->ops[i];
        if (!runs_in_product(op, i == cpu->program.first) && row_count_of(cpu, op->out ? op->out : op->in))
            ops[op->kind]->run(cpu, op);
    }
    return true;
}

static bool await(struct device *device, struct error *err)
{
    (void)device, (void)err;
    return true;
}

static void close_cpu(struct device *device)
{
    struct cpu *cpu = cpu_of(device);
    system_free(cpu->memory, cpu->memory_bytes);
    pager_free(cpu->pager);
    arena_free(&cpu->weights);
    pool_free(cpu->pool);
    free(cpu->values);
    free(cpu);
}

static const struct device_ops operations = {
    .close = close_cpu,
    .supports = supports,
    .load_weights = load_weights,
    .load_vector = load_vector,
    .compile = compile,
    .plan_scratch = plan_scratch,
    .free_bytes = free_bytes,
    .allocate = allocate,
    .copy = copy,
    .rows_of = value_rows,
    .encode = encode,
    .submit = submit,
    .await = await,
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

bool cpu_has_quick_grids(void)
{
    return choose_kernels(NULL, &(struct error){0})->floats->quick_grids;
}

struct device *cpu_open(const struct backend_options *options, struct error *err)
{
    const struct kernel_set *kernels = choose_kernels(options->kernels, err);
    struct pool *pool = kernels ? (options->shared ? pool_new_shared : pool_new)(options->threads, err) : NULL;
    if (!pool)
        return NULL;
    struct cpu *cpu = xcalloc(1, sizeof *cpu);
    *cpu = (struct cpu){
        .device.ops = &operations,
        .device.name = "cpu",
        .device.can = {.host_memory = true,
                       .ops_on_outputs = true,
                       .quick_grids = kernels->floats->quick_grids,
                       .leaves = true,
                       .step_rows = CPU_STEP_ROWS},
        .kernels = kernels,
        .floats = kernels->floats,
        .pool = pool,
        .kv_bits = kv_bits_of(options),
    };
    snprintf(cpu->device.arithmetic, sizeof cpu->device.arithmetic, ARITHMETIC "%s", kv_suffix(cpu->kv_bits));
    int threads = pool_threads(pool);
    snprintf(cpu->device.description, sizeof cpu->device.description, "CPU, %s kernels, %d thread%s", kernels->name,
             threads, threads == 1 ? "" : "s");
    return &cpu->device;
}

struct tenant *cpu_tenant(struct device *device)
{
    return pool_tenant(cpu_of(device)->pool);
}

int cpu_kernel_names(const char **names, int capacity)
{
    int count = 0;
    for (const struct kernel_set *set; count < capacity && (set = kernel_set_at(count)); count++)
        names[count] = set->name;
    return count;
}
