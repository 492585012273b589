#include "backend/cpu/product.h"

#include <assert.h>
#include <string.h>

#include "backend/cpu/loop_plan.h"
#include "backend/cpu/pager.h"

enum {
    MIN_CHUNK_ROWS = 96,
    CHUNK_ROW_STEP = 16,
    CHUNK_BYTES = 1 << 20, /* a thread's next task has the same chunk, which should stay in its cache */
    PREPARE_ROWS = 8,
    SMALL_TASK_ROWS = 32,
    SERIAL_PREPARE_FLOATS = 4096, /* so few take less time than a parallel loop does */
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

/* Another core wrote it, and each pointer that a task follows from here costs a miss. So it repeats what tasks need. */
struct job {
    struct cpu *cpu;
    struct product product;
    int columns, heads;
    size_t expanded_bytes;
    int *gathered; /* the chunk in each thread's room, or -1; NULL if a chunk's rows lie together in the input */
    struct projection projections[MAX_PARTS_OF_PRODUCT];
    struct input_slab *quantized[LAYOUT_COUNT]; /* for each coded layout among the matrices */
    int prepare_rows, chunk_rows, panel_count, chunk_count;
    int head_rows;                /* the product's rows, or with heads those of each */
    const int *starts;            /* of the threads' shares */
    const struct loop_plan *plan; /* NULL with many rows, which leave no time to gain */
    const struct job *following;  /* in the same loop, or NULL */
};

/* One of the product's rows in its input or its result, of which a head has `width` columns and any carried ones. */
static float *own_row(const struct job *job, struct rows rows, int row, int width)
{
    if (!job->heads)
        return row_at(rows, row);
    return row_at(rows, row % job->head_rows) + row / job->head_rows * (width + job->product.op->product.carried);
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
static size_t expanded_bytes(const struct weights *weights)
{
    size_t most = 0;
    for (const struct matrix_source *m = weights->matrices; m < weights->matrices + weights->count; m++)
        if (m->compact && layouts[m->layout].block)
            most = MAX(most, (size_t)(m->columns / layouts[m->layout].block) * (size_t)block_bytes(layouts[m->layout]));
    return most;
}

size_t product_thread_bytes(const struct weights *weights)
{
    struct carver measure = {.used = sizeof(struct panel_sums)};
    carve(&measure, expanded_bytes(weights), 1);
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
        if (job->heads) {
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
    uint8_t *expanded;   /* the thread's room for a compact panel */
    const uint8_t *next; /* as in a coded product */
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

static size_t panel_index(const struct packed_matrix *matrix, struct piece piece)
{
    return (size_t)piece.chunk.expert * (size_t)matrix->panel_count + (size_t)piece.first_panel;
}

static const uint8_t *piece_bytes(const struct packed_matrix *matrix, struct piece piece)
{
    return matrix->panels + panel_index(matrix, piece) * matrix->panel_bytes;
}

static void multiply(const struct cpu *cpu, const struct packed_matrix *matrix, struct piece piece,
                     struct operand input, float *sums, struct rows out)
{
    int rows = piece.chunk.rows;
    size_t index = panel_index(matrix, piece);
    const uint8_t *bytes = piece_bytes(matrix, piece);
    if (input.slabs)
        multiply_coded(cpu->kernels,
                       (struct coded_product){matrix->layout, bytes, piece.panels, matrix->columns, rows, input.slabs,
                                              input.slab_stride, sums, out.values, out.stride,
                                              .compact = matrix->compact, .next = piece.next,
                                              .pattern = cpu_read_pattern(rows)},
                       piece.expanded);
    else
        cpu->floats->multiply(&(struct float_product){matrix->layout, bytes, matrix->columns, rows, input.floats.values,
                                                      input.floats.stride, sums, PANEL, false, out.values, out.stride,
                                                      matrix->compact, .more_panels = piece.panels - 1,
                                                      .pattern = cpu_read_pattern(rows)});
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
    piece.expanded = carve(&room, job->expanded_bytes, 1);
    float *first_out = own_row(job, projection->out, piece.chunk.first_row, projection->matrix->rows);
    struct rows out = {first_out + piece.first_panel * PANEL, projection->out.stride};
    bool is_gathered = job->gathered && job->gathered[thread] == chunk_index;
    struct operand input = chunk_operand(job, projection->matrix, piece.chunk, is_gathered, &room);
    struct piece first = piece;
    if (projection->second && piece.next)
        first.next = piece_bytes(projection->second, piece);
    multiply(cpu, projection->matrix, first, input, sums->first, projection->second ? (struct rows){0} : out);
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
static const struct projection *piece_at(const struct job *job, int task, struct piece *piece)
{
    *piece = (struct piece){chunk_at(job, task / job->panel_count), .first_panel = task % job->panel_count};
    return panel_owner(job->projections, &piece->first_panel);
}

static const uint8_t *task_weights(const struct job *job, int task)
{
    struct piece piece;
    const struct projection *projection = piece_at(job, task, &piece);
    return piece_bytes(projection->matrix, piece);
}

/* The weights that a thread will most likely read next, when its run has ended before `task`. */
static const uint8_t *weights_after_run(const struct job *job, int task, int thread, const struct read_ahead *ahead)
{
    const struct job *next = job->following;
    if (task > job->starts[thread] && task < job->starts[thread + 1])
        return task_weights(job, task);
    if (task == job->starts[thread + 1] && next && next->starts[thread] < next->starts[thread + 1])
        return task_weights(next, next->starts[thread]);
    return ahead->ranges[0][0].first;
}

static void multiply_run(void *context, int task, int end, int thread)
{
    const struct job *job = context, *last = job->following ? job->following : job;
    const struct read_ahead *ahead =
        job->plan ? loop_plan_take_up(last->plan, last->product.routing, job->cpu->pool, thread) : NULL;
    while (task < end) {
        struct piece piece;
        const struct projection *projection = piece_at(job, task, &piece);
        piece.panels = MIN(end - task, projection->panels - piece.first_panel);
        piece.panels = MIN(piece.panels, MAX_CHUNK_ROWS / piece.chunk.rows);
        int next = task + piece.panels;
        if (ahead)
            piece.next = next < end ? task_weights(job, next) : weights_after_run(job, next, thread, ahead);
        run_piece(job, projection, task / job->panel_count, piece, thread);
        task = next;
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

static void fetch_chosen_experts(const struct cpu *cpu, const struct weights *weights, const struct routing *routing)
{
    const struct cpu_weights *loaded = weights->loaded;
    for (int i = 0; i < routing->chunk_count; i++)
        for (int j = 0; j < weights->count; j++)
            pager_want(cpu->pager, &loaded->matrices[j], routing->chunks[i].expert);
    pager_fetch(cpu->pager, cpu->pool);
}

/* For a job's arrays. */
struct job_room {
    int gathered[POOL_MAX_THREADS], starts[POOL_MAX_THREADS + 1];
};

/* Does all that comes before the product's loop. */
static struct job prepare(struct cpu *cpu, struct product product, struct job_room *room)
{
    const struct weights *weights = product.op->weights;
    int heads = MAX(weights->heads, 1), threads = pool_threads(cpu->pool);
    struct job job = {cpu,
                      product,
                      weights->matrices[0].columns,
                      weights->heads,
                      expanded_bytes(weights),
                      .head_rows = product.rows / heads,
                      .starts = room->starts};
    job.panel_count = list_projections(&product, job.projections);
    assert(job.projections->matrix);
    struct input_slab *slabs = product.slabs;
    for (int i = 0; i < weights->count; i++) {
        enum layout_id layout = weights->matrices[i].layout;
        if (layouts[layout].block && !job.quantized[layout])
            job.quantized[layout] = slabs, slabs += product.rows * DIVIDE_UP(job.columns, SLAB);
    }
    if (product.routing && !value_of(cpu, product.op->in)->fan_out)
        job.gathered = memset(room->gathered, -1, (size_t)threads * sizeof *job.gathered);
    bool is_small = product.rows <= SERIAL_PREPARE_FLOATS / job.columns;
    job.prepare_rows = is_small ? product.rows : MIN(DIVIDE_UP(product.rows, threads), PREPARE_ROWS);
    job.chunk_rows = chunk_rows(&job);
    job.chunk_count = product.routing ? product.routing->chunk_count : heads * DIVIDE_UP(job.head_rows, job.chunk_rows);
    job.plan = job.head_rows <= SMALL_TASK_ROWS ? loop_plan_of(cpu, product.op) : NULL;
    if (product.routing)
        cut_shares(job.projections, job.panel_count, job.chunk_count, threads, room->starts);
    else if (job.plan)
        job.starts = job.plan->starts;

    if (product.routing)
        fetch_chosen_experts(cpu, weights, product.routing);
    if (product.norm || weights->dot || weights->heads || slabs != product.slabs)
        pool_for(cpu->pool, DIVIDE_UP(product.rows, job.prepare_rows), prepare_task, &job);
    return job;
}

void product_run(struct cpu *cpu, struct product product)
{
    struct job_room room;
    struct job job = prepare(cpu, product, &room);
    if (product.routing || job.plan)
        pool_for_shares(cpu->pool, job.starts, multiply_run, &job);
    else
        pool_for(cpu->pool, job.chunk_count * job.panel_count, multiply_task, &job);
}

/* A thread's share of the loop is its share of the dense product, and then that of the routed one. */
struct pair {
    struct job dense, routed;
    int starts[POOL_MAX_THREADS + 1];
};

static void multiply_pair_run(void *context, int task, int end, int thread)
{
    struct pair *pair = context;
    int owner = task >= pair->starts[thread] ? thread : 0;
    while (task >= pair->starts[owner + 1])
        owner++;
    int routed_before = pair->routed.starts[owner], dense_before = pair->dense.starts[owner + 1];
    int middle = routed_before + dense_before;
    if (task < middle) {
        multiply_run(&pair->dense, task - routed_before, MIN(end, middle) - routed_before, thread);
        if (pair->routed.gathered && pair->dense.expanded_bytes) /* they may have shared the thread's room */
            pair->routed.gathered[thread] = -1;
    }
    if (end > middle)
        multiply_run(&pair->routed, MAX(task, middle) - dense_before, end - dense_before, thread);
}

void product_run_pair(struct cpu *cpu, struct product dense, struct product routed)
{
    if (routed.rows > SMALL_TASK_ROWS) {
        product_run(cpu, dense);
        product_run(cpu, routed);
        return;
    }
    struct job_room rooms[2];
    struct pair pair;
    pair.dense = prepare(cpu, dense, &rooms[0]);
    pair.routed = prepare(cpu, routed, &rooms[1]);
    pair.dense.following = &pair.routed;
    for (int i = 0; i <= pool_threads(cpu->pool); i++)
        pair.starts[i] = pair.dense.starts[i] + pair.routed.starts[i];
    pool_for_shares(cpu->pool, pair.starts, multiply_pair_run, &pair);
}
