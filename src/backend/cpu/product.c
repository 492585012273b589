#include "backend/cpu/product.h"

#include <assert.h>
#include <string.h>

#include "backend/cpu/pager.h"

enum {
    MIN_CHUNK_ROWS = 96,
    CHUNK_ROW_STEP = 16,
    CHUNK_BYTES = 1 << 20, /* a thread's next task has the same chunk, which should stay in its cache */
    PREPARE_ROWS = 8,
    SMALL_TASK_ROWS = 32,
    READ_AHEAD_BYTES = 128 << 10, /* more gains nothing, and crowds a core's cache */
};

struct panel_sums {
    float first[(MAX_CHUNK_ROWS + SPARE_ROWS) * PANEL], second[(MAX_CHUNK_ROWS + SPARE_ROWS) * PANEL];
};

/* Rows as one matrix takes them: floats, or slabs for a coded layout. */
struct operand {
    struct rows floats;
    struct input_slab *slabs; /* [slab][row], or NULL */
    size_t slab_stride;
};

/* One matrix, or a gate and its up projection, and where the sums go. */
struct projection {
    const struct packed_matrix *matrix, *second;
    int panels;
    struct rows out;
    enum delivery delivery;
};

struct job {
    struct cpu *cpu;
    struct product product;
    int columns;
    int *gathered; /* the chunk in each thread's room, or -1; NULL if a chunk's rows lie together in the input */
    struct projection projections[MAX_PARTS_OF_PRODUCT];
    struct input_slab *quantized[LAYOUT_COUNT]; /* for each coded layout among the matrices */
    int prepare_rows, chunk_rows, panel_count;
    int head_rows; /* the product's rows, or with heads those of each */
};

static const enum delivery deliveries[] = {
    [ACTIVATION_SWIGLU] = DELIVER_GATED,          [ACTIVATION_SQUARED_RELU] = DELIVER_RELU_SQUARED,
    [ACTIVATION_TANH_GELU] = DELIVER_TANH_GELU,   [ACTIVATION_SILU] = DELIVER_SILU,
    [ACTIVATION_GEGLU] = DELIVER_GEGLU,           [ACTIVATION_CLAMPED_SWIGLU] = DELIVER_CLAMPED_SWIGLU,
    [ACTIVATION_EXACT_GELU] = DELIVER_EXACT_GELU,
};

/* One of the product's rows in its input or its result, of which a head has `width` columns and any carried ones. */
static float *own_row(const struct job *job, struct rows rows, int row, int width)
{
    const struct op *op = job->product.op;
    if (!op->weights->heads)
        return row_at(rows, row);
    return row_at(rows, row % job->head_rows) + row / job->head_rows * (width + op->product.carried);
}

/* Where a part starts in a product's `out`. The one after the last matrix's is the dot product. */
static int part_start(const struct weights *weights, int part)
{
    int column = 0;
    for (int i = activated_matrices(weights->activation); i < part; i++)
        column += whole_panels(weights->matrices[i].rows / MAX(weights->experts, 1));
    return column;
}

/* Returns the panels of them all, which a loop numbers in one run. */
static int list_projections(const struct product *product, struct projection *list)
{
    const struct op *op = product->op;
    const struct packed_matrix *matrices = ((const struct cpu_weights *)op->weights->loaded)->matrices;
    int activated = activated_matrices(op->weights->activation), panels = 0;
    if (activated) {
        *list++ = (struct projection){matrices, activated == 2 ? &matrices[1] : NULL, panels = matrices->panel_count,
                                      product->activated, deliveries[op->weights->activation]};
    }
    for (int i = MAX(activated, op->kind == OP_PRODUCT ? op->product.first_wanted : 0); i < op->weights->count; i++) {
        int own = op->kind == OP_SAMPLE ? DIVIDE_UP(op->sample.vocabulary, PANEL) : matrices[i].panel_count;
        struct rows out = product->out.values ? columns_from(product->out, part_start(op->weights, i)) : product->out;
        *list++ = (struct projection){&matrices[i], NULL, own, out, product->adds ? DELIVER_ADD : DELIVER_STORE};
        panels += own;
    }
    return panels;
}

/* Turns a loop's number for a panel into its owner's. */
static const struct projection *panel_owner(const struct projection *projections, int *panel)
{
    for (; *panel >= projections->panels; projections++)
        *panel -= projections->panels;
    return projections;
}

static struct operand carve_operand(enum layout_id layout, int columns, struct carver *carver)
{
    if (!layouts[layout].block)
        return (struct operand){.floats = carve_rows(carver, MAX_CHUNK_ROWS, columns)};
    size_t slabs = MAX_CHUNK_ROWS * (size_t)DIVIDE_UP(columns, SLAB) + SPARE_ROWS;
    return (struct operand){.slabs = carve(carver, slabs, sizeof(struct input_slab))};
}

static bool is_first_in_its_layout(const struct weights *weights, int index)
{
    for (int i = 0; i < index; i++)
        if (weights->matrices[i].layout == weights->matrices[index].layout)
            return false;
    return true;
}

/* Room for any one of the weights' compact panels, expanded. */
static uint8_t *carve_expanded(const struct weights *weights, struct carver *carver)
{
    size_t most = 0;
    for (const struct matrix_source *m = weights->matrices; m < weights->matrices + weights->count; m++)
        if (m->compact && layouts[m->layout].block)
            most = MAX(most, (size_t)(m->columns / layouts[m->layout].block) * (size_t)block_bytes(layouts[m->layout]));
    return carve(carver, most, 1);
}

size_t product_thread_bytes(const struct weights *weights)
{
    struct carver measure = {.used = sizeof(struct panel_sums)};
    carve_expanded(weights, &measure);
    for (int i = 0; weights->experts && i < weights->count; i++)
        if (is_first_in_its_layout(weights, i))
            carve_operand(weights->matrices[i].layout, weights->matrices[i].columns, &measure);
    return measure.used;
}

size_t product_slab_bytes(const struct weights *weights, int rows)
{
    size_t slabs = SPARE_ROWS;
    for (int i = 0; i < weights->count; i++)
        if (layouts[weights->matrices[i].layout].block && is_first_in_its_layout(weights, i))
            slabs += (size_t)rows * (size_t)DIVIDE_UP(weights->matrices[i].columns, SLAB);
    return slabs * sizeof(struct input_slab);
}

static void prepare_task(void *context, int task, int thread)
{
    (void)thread;
    const struct job *job = context;
    const struct product *p = &job->product;
    const struct kernel_set *kernels = job->cpu->kernels;
    const float *dot = ((const struct cpu_weights *)p->op->weights->loaded)->dot;
    for (int row = task * job->prepare_rows; row < MIN((task + 1) * job->prepare_rows, p->rows); row++) {
        float *input = own_row(job, p->input, row, job->columns);
        if (p->op->weights->heads) {
            int results = job->projections->matrix->rows;
            memcpy(own_row(job, p->out, row, results) + results, input + job->columns,
                   (size_t)p->op->product.carried * sizeof(float));
        }
        if (p->norm)
            rms_norm(kernels->floats, input, row_at(rows_of(job->cpu, p->norm->in), row), p->norm->norm.weight.values,
                     job->columns, p->norm->norm.epsilon);
        if (dot)
            row_at(p->out, row)[part_start(p->op->weights, p->op->weights->count)] =
                kernels->floats->dot(input, dot, job->columns);
        for (enum layout_id layout = 0; layout < LAYOUT_COUNT; layout++)
            if (job->quantized[layout])
                kernels->floats->quantize(layout, kernels->narrow_sums, input, job->columns,
                                          job->quantized[layout] + row, (size_t)p->rows);
    }
}

static struct operand rows_from(const struct job *job, const struct packed_matrix *matrix, int row)
{
    struct input_slab *slabs = job->quantized[matrix->layout];
    return (struct operand){{own_row(job, job->product.input, row, job->columns), job->product.input.stride},
                            slabs ? slabs + row : NULL,
                            (size_t)job->product.rows};
}

/* Each thread copies an expert's rows together for itself. The input is small enough to stay in its cache, which a
 * copy for every pair would not be. */
static struct operand chunk_operand(const struct job *job, const struct packed_matrix *matrix, struct chunk chunk,
                                    bool is_gathered, struct carver *room)
{
    if (!job->gathered)
        return rows_from(job, matrix, chunk.first_row);
    const int *sources = job->product.routing->sources + chunk.first_row;
    if (chunk.rows == 1)
        return rows_from(job, matrix, sources[0]);
    struct operand own = carve_operand(matrix->layout, job->columns, room);
    own.slab_stride = (size_t)chunk.rows;
    for (int row = 0; row < chunk.rows && !is_gathered; row++) {
        struct operand source = rows_from(job, matrix, sources[row]);
        assert(!own.slabs == !source.slabs);
        if (!own.slabs)
            memcpy(row_at(own.floats, row), source.floats.values, (size_t)job->columns * sizeof(float));
        for (int slab = 0; own.slabs && slab * SLAB < job->columns; slab++)
            own.slabs[slab * chunk.rows + row] = source.slabs[slab * job->product.rows];
    }
    return own;
}

/* Consecutive panels times one chunk. */
struct piece {
    struct chunk chunk;
    int first_panel, panels;
    uint8_t *expanded; /* the thread's room for a compact panel */
};

/* Many rows share each panel's expansion as a whole. */
static void multiply_coded(const struct kernel_set *kernels, struct coded_product product, uint8_t *expanded)
{
    product.grid = product.compact ? compact_shuffled_grid(product.compact) : NULL;
    product.expand = kernels->expand;
    if (!product.compact || product.rows <= MAX_COMPACT_ROWS) {
        kernels->multiply_coded(&product);
        return;
    }
    struct layout coding = layouts[product.layout];
    for (int i = 0; i < product.panels; i++) {
        struct coded_product one = one_panel(coding, product, i);
        one.panel =
            ordinary_blocks(&one, one.panel, one.columns / coding.block, one.panel + PREFETCH_DISTANCE, expanded);
        one.compact = NULL;
        kernels->multiply_coded(&one);
    }
}

static void multiply(const struct cpu *cpu, const struct packed_matrix *matrix, struct piece piece,
                     struct operand input, float *sums, struct rows out)
{
    int rows = piece.chunk.rows;
    size_t index = (size_t)piece.chunk.expert * (size_t)matrix->panel_count + (size_t)piece.first_panel;
    const uint8_t *bytes = matrix->panels + index * matrix->panel_bytes;
    if (input.slabs)
        multiply_coded(cpu->kernels,
                       (struct coded_product){matrix->layout, bytes, piece.panels, matrix->columns, rows, input.slabs,
                                              input.slab_stride, sums, out.values, out.stride,
                                              .compact = matrix->compact},
                       piece.expanded);
    else
        cpu->floats->multiply(&(struct float_product){matrix->layout, bytes, matrix->columns, rows, input.floats.values,
                                                      input.floats.stride, sums, PANEL, false, out.values, out.stride,
                                                      matrix->compact, .more_panels = piece.panels - 1});
    for (int i = 0; i < piece.panels; i++, index++, sums += rows * PANEL) {
        if (matrix->row_scales || matrix->biases)
            cpu->floats->scale_and_bias(sums, rows, matrix->row_scales ? matrix->row_scales + index * PANEL : NULL,
                                        matrix->biases ? matrix->biases + index * PANEL : NULL);
    }
}

static struct chunk chunk_at(const struct job *job, int index)
{
    if (job->product.routing)
        return job->product.routing->chunks[index];
    int head_chunks = DIVIDE_UP(job->head_rows, job->chunk_rows);
    int head = index / head_chunks, first = index % head_chunks * job->chunk_rows;
    return (struct chunk){head * job->head_rows + first, MIN(job->chunk_rows, job->head_rows - first), head};
}

static void run_piece(const struct job *job, const struct projection *projection, int chunk_index, struct piece piece,
                      int thread)
{
    const struct cpu *cpu = job->cpu;
    struct carver room = {.base = thread_scratch(cpu, thread)};
    struct panel_sums *sums = carve(&room, 1, sizeof *sums);
    piece.expanded = carve_expanded(job->product.op->weights, &room);
    float *first_out = own_row(job, projection->out, piece.chunk.first_row, projection->matrix->rows);
    struct rows out = {first_out + piece.first_panel * PANEL, projection->out.stride};
    bool is_gathered = job->gathered && job->gathered[thread] == chunk_index;
    struct operand input = chunk_operand(job, projection->matrix, piece.chunk, is_gathered, &room);
    multiply(cpu, projection->matrix, piece, input, sums->first, projection->second ? (struct rows){0} : out);
    if (projection->second && projection->second->layout != projection->matrix->layout)
        input = chunk_operand(job, projection->second, piece.chunk, is_gathered, &room);
    if (projection->second)
        multiply(cpu, projection->second, piece, input, sums->second, out);
    if (job->gathered && !is_gathered && piece.chunk.rows > 1)
        job->gathered[thread] = chunk_index;
    for (int i = 0, rows = piece.chunk.rows; i < piece.panels; i++)
        cpu->floats->deliver(projection->delivery, sums->first + i * rows * PANEL, sums->second + i * rows * PANEL,
                             rows, out.values + i * PANEL, out.stride);
}

/* A task is one panel times one chunk. */
static void multiply_run(void *context, int task, int end, int thread)
{
    const struct job *job = context;
    while (task < end) {
        int chunk_index = task / job->panel_count;
        struct piece piece = {chunk_at(job, chunk_index), task % job->panel_count, end - task, NULL};
        const struct projection *projection = panel_owner(job->projections, &piece.first_panel);
        piece.panels = MIN(piece.panels, projection->panels - piece.first_panel);
        piece.panels = MIN(piece.panels, MAX_CHUNK_ROWS / piece.chunk.rows);
        run_piece(job, projection, chunk_index, piece, thread);
        task += piece.panels;
    }
}

static void multiply_task(void *context, int task, int thread)
{
    multiply_run(context, task, task + 1, thread);
}

static int chunk_rows(const struct job *job)
{
    bool coded = job->quantized[job->projections->matrix->layout];
    int row_bytes = coded ? DIVIDE_UP(job->columns, SLAB) * (SLAB + CACHE_LINE) : job->columns * (int)sizeof(float);
    int most = MIN(MAX(CHUNK_BYTES / row_bytes, MIN_CHUNK_ROWS), MAX_CHUNK_ROWS), rows = job->head_rows;
    return ROUND_UP(DIVIDE_UP(rows, DIVIDE_UP(rows, most)), CHUNK_ROW_STEP);
}

/* Keeps memory busy between products: a thread that waits for others fetches the start of its share of the next one's
 * weights. After a program's last comes the next step's first. */
static void read_ahead(const struct cpu *cpu, const struct op *op)
{
    const struct graph *graph = cpu->device.graph;
    const struct op *next = graph_next_product(graph, cpu->program, op);
    struct product product = {.op = next ? next
                                         : graph_next_product(graph, cpu->program, &graph->ops[cpu->program.first])};
    struct projection projections[MAX_PARTS_OF_PRODUCT];
    int panels = product.op ? list_projections(&product, projections) : 0;
    for (int thread = 0, first = 0, end; first < panels; thread++, first = end) {
        end = pool_first_task(cpu->pool, panels, thread + 1);
        int panel = first;
        const struct projection *projection = panel_owner(projections, &panel);
        const struct packed_matrix *matrix = projection->matrix, *second = projection->second;
        size_t size = (size_t)(end - first) * matrix->panel_bytes;
        pool_foresee(cpu->pool, thread, matrix->panels + (size_t)panel * matrix->panel_bytes,
                     second ? second->panels + (size_t)panel * second->panel_bytes : NULL,
                     MIN(size, (size_t)READ_AHEAD_BYTES / (second ? 2 : 1)));
    }
}

static void fetch_chosen_experts(const struct cpu *cpu, const struct weights *weights, const struct routing *routing)
{
    const struct cpu_weights *loaded = weights->loaded;
    for (int i = 0; i < routing->chunk_count; i++)
        for (int j = 0; j < weights->count; j++)
            pager_want(cpu->pager, &loaded->matrices[j], routing->chunks[i].expert);
    pager_fetch(cpu->pager, cpu->pool);
}

void product_run(struct cpu *cpu, struct product product)
{
    const struct weights *weights = product.op->weights;
    int heads = MAX(weights->heads, 1);
    struct job job = {cpu, product, .columns = weights->matrices[0].columns, .head_rows = product.rows / heads};
    job.panel_count = list_projections(&product, job.projections);
    assert(job.projections->matrix);
    struct input_slab *slabs = product.slabs;
    for (int i = 0; i < weights->count; i++) {
        enum layout_id layout = weights->matrices[i].layout;
        if (layouts[layout].block && !job.quantized[layout])
            job.quantized[layout] = slabs, slabs += product.rows * DIVIDE_UP(job.columns, SLAB);
    }
    int gathered[POOL_MAX_THREADS];
    if (product.routing && !value_of(cpu, product.op->in)->fan_out)
        job.gathered = memset(gathered, -1, (size_t)pool_threads(cpu->pool) * sizeof *gathered);
    job.prepare_rows = MIN(DIVIDE_UP(product.rows, pool_threads(cpu->pool)), PREPARE_ROWS);
    job.chunk_rows = chunk_rows(&job);

    if (product.routing)
        fetch_chosen_experts(cpu, weights, product.routing);
    if (product.norm || weights->dot || weights->heads || slabs != product.slabs)
        pool_for(cpu->pool, DIVIDE_UP(product.rows, job.prepare_rows), prepare_task, &job);
    if (!product.routing && job.head_rows <= SMALL_TASK_ROWS)
        read_ahead(cpu, product.op);
    int chunks = product.routing ? product.routing->chunk_count : heads * DIVIDE_UP(job.head_rows, job.chunk_rows);
    if (product.routing || job.head_rows <= SMALL_TASK_ROWS)
        pool_for_runs(cpu->pool, chunks * job.panel_count, multiply_run, &job);
    else
        pool_for(cpu->pool, chunks * job.panel_count, multiply_task, &job);
}

static bool compile(struct cpu *cpu, const struct op *op, struct error *err)
{
    (void)err;
    struct cpu_value *out = &cpu->values[op->out];
    for (int part = 0; op->out && !op->weights->heads && part <= op->weights->count; part++)
        out->width = (out->parts[part] = part_start(op->weights, part)) + (op->weights->dot != NULL);
    return true;
}

/* How many of the product's rows each of the step's makes. */
static int fan_out_of(const struct cpu *cpu, const struct op *op)
{
    return MAX(MAX(value_of(cpu, op->in)->fan_out, op->weights->heads), 1);
}

static size_t workspace_bytes(const struct cpu *cpu, const struct op *op, const struct memory_plan *plan)
{
    return product_slab_bytes(op->weights, most_rows_of(cpu, op->in, plan) * fan_out_of(cpu, op));
}

static void run(struct cpu *cpu, const struct op *op)
{
    struct product product = {
        .op = op,
        .norm = op[-1].fused ? &op[-1] : NULL,
        .input = rows_of(cpu, op->in),
        .rows = row_count_of(cpu, op->in) * fan_out_of(cpu, op),
        .routing = op->routing ? routing_of(cpu, op->routing) : NULL,
        .out = rows_of(cpu, op->fused ? op[1].out : op->out),
        .activated = rows_of(cpu, op->activated),
        .adds = op->fused && op[1].residual,
        .slabs = op->workspace,
    };
    product_run(cpu, product);
}

const struct cpu_op cpu_product = {compile, workspace_bytes, run};
