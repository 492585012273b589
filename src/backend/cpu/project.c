#include "backend/cpu/project.h"

#include <assert.h>
#include <math.h>
#include <string.h>

#include "backend/cpu/read_ahead.h"

enum {
    MIN_CHUNK_ROWS = 96,
    CHUNK_ROW_STEP = 16,
    CHUNK_BYTES = 1 << 20, /* a thread's next task has the same chunk, which should stay in its cache */
    PREPARE_ROWS = 8,
    SMALL_TASK_ROWS = 32,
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

struct job {
    struct cpu *cpu;
    const float *norm; /* or NULL */
    float epsilon;
    struct rows source, input; /* before and after the norm */
    int rows, columns;
    const struct routing *routing; /* or NULL */
    int *gathered; /* the chunk in each thread's room, or -1; NULL if a chunk's rows lie together in the input */
    const struct projection *projections;
    struct input_slab *quantized[LAYOUT_COUNT]; /* for each coded layout among the matrices */
    int prepare_rows, chunk_rows, panel_count;
};

static struct operand carve_operand(const struct packed_matrix *matrix, struct carver *carver)
{
    if (!layouts[matrix->layout].block)
        return (struct operand){.floats = carve_rows(carver, MAX_CHUNK_ROWS, matrix->columns)};
    size_t slabs = MAX_CHUNK_ROWS * (size_t)DIVIDE_UP(matrix->columns, SLAB) + SPARE_ROWS;
    return (struct operand){.slabs = carve(carver, slabs, sizeof(struct input_slab))};
}

static bool shares_operand(const struct projection *projection)
{
    return !projection->second || projection->second->layout == projection->matrix->layout;
}

size_t projection_thread_bytes(const struct projection *gathered)
{
    struct carver measure = {.used = sizeof(struct panel_sums)};
    if (gathered)
        carve_operand(gathered->matrix, &measure);
    if (gathered && !shares_operand(gathered))
        carve_operand(gathered->second, &measure);
    return measure.used;
}

void rms_norm(const struct float_kernels *floats, float *out, const float *x, const float *weights, int count,
              float epsilon)
{
    floats->scale(out, x, 1 / sqrtf(floats->dot(x, x, count) / (float)count + epsilon), weights, count);
}

static void prepare_task(void *context, int task, int thread)
{
    (void)thread;
    const struct job *job = context;
    const struct kernel_set *kernels = job->cpu->kernels;
    for (int row = task * job->prepare_rows; row < MIN((task + 1) * job->prepare_rows, job->rows); row++) {
        float *input = row_at(job->input, row);
        if (job->norm)
            rms_norm(kernels->floats, input, row_at(job->source, row), job->norm, job->columns, job->epsilon);
        for (enum layout_id layout = 0; layout < LAYOUT_COUNT; layout++)
            if (job->quantized[layout])
                kernels->floats->quantize(layout, kernels->narrow_sums, input, job->columns,
                                          job->quantized[layout] + row, (size_t)job->rows);
    }
}

static struct operand rows_from(const struct job *job, const struct packed_matrix *matrix, int row)
{
    struct input_slab *slabs = job->quantized[matrix->layout];
    return (struct operand){
        {row_at(job->input, row), job->input.stride}, slabs ? slabs + row : NULL, (size_t)job->rows};
}

/* Each thread copies an expert's rows together for itself. The input is small enough to stay in its cache, which a
 * copy for every pair would not be. */
static struct operand chunk_operand(const struct job *job, const struct packed_matrix *matrix, struct chunk chunk,
                                    bool is_gathered, struct carver *room)
{
    if (!job->gathered)
        return rows_from(job, matrix, chunk.first_row);
    const int *sources = job->routing->sources + chunk.first_row;
    if (chunk.rows == 1)
        return rows_from(job, matrix, sources[0]);
    struct operand own = carve_operand(matrix, room);
    own.slab_stride = (size_t)chunk.rows;
    for (int row = 0; row < chunk.rows && !is_gathered; row++) {
        struct operand source = rows_from(job, matrix, sources[row]);
        if (!own.slabs)
            memcpy(row_at(own.floats, row), source.floats.values, (size_t)job->columns * sizeof(float));
        for (int slab = 0; own.slabs && slab * SLAB < job->columns; slab++)
            own.slabs[slab * chunk.rows + row] = source.slabs[slab * job->rows];
    }
    return own;
}

/* Consecutive panels times one chunk. */
struct piece {
    struct chunk chunk;
    int first_panel, panels;
};

static void multiply(const struct cpu *cpu, const struct packed_matrix *matrix, struct piece piece,
                     struct operand input, float *sums, struct rows out)
{
    int rows = piece.chunk.rows;
    size_t index = (size_t)piece.chunk.expert * (size_t)matrix->panel_count + (size_t)piece.first_panel;
    const uint8_t *bytes = matrix->panels + index * matrix->panel_bytes;
    if (input.slabs)
        cpu->kernels->multiply_coded(&(struct coded_product){matrix->layout, bytes, piece.panels, matrix->columns, rows,
                                                             input.slabs, input.slab_stride, sums, out.values,
                                                             out.stride});
    for (int i = 0; i < piece.panels; i++, index++, bytes += matrix->panel_bytes, sums += rows * PANEL) {
        if (!input.slabs)
            cpu->floats->multiply(&(struct float_product){matrix->layout, bytes, matrix->columns, rows,
                                                          input.floats.values, input.floats.stride, sums, PANEL,
                                                          false});
        for (int row = 0; matrix->row_scales && row < rows; row++)
            cpu->floats->scale(sums + row * PANEL, sums + row * PANEL, 1, matrix->row_scales + index * PANEL, PANEL);
    }
}

static struct chunk chunk_at(const struct job *job, int index)
{
    if (job->routing)
        return job->routing->chunks[index];
    return (struct chunk){index * job->chunk_rows, MIN(job->chunk_rows, job->rows - index * job->chunk_rows), 0};
}

static void run_piece(const struct job *job, const struct projection *projection, int chunk_index, struct piece piece,
                      int thread)
{
    const struct cpu *cpu = job->cpu;
    struct carver room = {.base = thread_scratch(cpu, thread)};
    struct panel_sums *sums = carve(&room, 1, sizeof *sums);
    struct rows out = {row_at(projection->out, piece.chunk.first_row) + piece.first_panel * PANEL,
                       projection->out.stride};
    bool is_gathered = job->gathered && job->gathered[thread] == chunk_index;
    struct operand input = chunk_operand(job, projection->matrix, piece.chunk, is_gathered, &room);
    multiply(cpu, projection->matrix, piece, input, sums->first, projection->second ? (struct rows){0} : out);
    if (!shares_operand(projection))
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
        struct piece piece = {chunk_at(job, chunk_index), task % job->panel_count, end - task};
        const struct projection *projection = panel_owner(job->projections, &piece.first_panel);
        piece.panels = MIN(piece.panels, projection->matrix->panel_count - piece.first_panel);
        piece.panels = MIN(piece.panels, MAX_CHUNK_ROWS / piece.chunk.rows);
        run_piece(job, projection, chunk_index, piece, thread);
        task += piece.panels;
    }
}

static void multiply_task(void *context, int task, int thread)
{
    multiply_run(context, task, task + 1, thread);
}

/* Returns the slabs that are still free. */
static struct input_slab *plan_input(struct job *job, const struct packed_matrix *matrix, struct input_slab *slabs)
{
    if (!matrix || !layouts[matrix->layout].block || job->quantized[matrix->layout])
        return slabs;
    job->quantized[matrix->layout] = slabs;
    return slabs + job->rows * DIVIDE_UP(job->columns, SLAB);
}

static int chunk_rows(const struct job *job)
{
    bool coded = job->quantized[job->projections->matrix->layout];
    int row_bytes = coded ? DIVIDE_UP(job->columns, SLAB) * (SLAB + CACHE_LINE) : job->columns * (int)sizeof(float);
    int most = MIN(MAX(CHUNK_BYTES / row_bytes, MIN_CHUNK_ROWS), MAX_CHUNK_ROWS);
    return ROUND_UP(DIVIDE_UP(job->rows, DIVIDE_UP(job->rows, most)), CHUNK_ROW_STEP);
}

static void project(struct job *job, int count)
{
    struct pool *pool = job->cpu->pool;
    struct input_slab *slabs = job->cpu->scratch.slabs;
    job->columns = job->projections->matrix->columns;
    for (const struct projection *p = job->projections; p < job->projections + count; p++) {
        assert(p->matrix->columns == job->columns);
        slabs = plan_input(job, p->second, plan_input(job, p->matrix, slabs));
        job->panel_count += p->matrix->panel_count;
    }
    job->prepare_rows = MIN(DIVIDE_UP(job->rows, pool_threads(pool)), PREPARE_ROWS);
    job->chunk_rows = chunk_rows(job);
    if (job->norm || slabs != job->cpu->scratch.slabs)
        pool_for(pool, DIVIDE_UP(job->rows, job->prepare_rows), prepare_task, job);
    int chunks = job->routing ? job->routing->chunk_count : DIVIDE_UP(job->rows, job->chunk_rows);
    if (!job->routing)
        read_ahead_after(job->cpu, job->projections, count, job->rows);
    if (job->routing || job->rows <= SMALL_TASK_ROWS)
        pool_for_runs(pool, chunks * job->panel_count, multiply_run, job);
    else
        pool_for(pool, chunks * job->panel_count, multiply_task, job);
}

void project_normed_by(struct cpu *cpu, const float *norm, float epsilon, int first_row, int row_count,
                       const struct projection *projections, int count)
{
    struct rows residual = cpu->scratch.residual;
    struct job job = {
        .cpu = cpu,
        .norm = norm,
        .epsilon = epsilon,
        .source = {row_at(residual, first_row), residual.stride},
        .input = cpu->scratch.normed,
        .rows = row_count,
        .projections = projections,
    };
    project(&job, count);
}

void project_normed(struct cpu *cpu, const struct cpu_layer *layer, int first_row, int row_count,
                    const struct projection *projections, int count)
{
    if (layer->block_conv) /* which has normed the rows already */
        project(
            &(struct job){.cpu = cpu, .input = cpu->scratch.convolved, .rows = row_count, .projections = projections},
            count);
    else
        project_normed_by(cpu, layer->norm, layer->epsilon, first_row, row_count, projections, count);
}

void project_to_residual(struct cpu *cpu, const struct packed_matrix *matrix, struct rows input)
{
    struct projection projection = {.matrix = matrix, .out = cpu->scratch.residual, .delivery = DELIVER_ADD};
    project_rows(cpu, NULL, input, &projection);
}

void project_to_experts(struct cpu *cpu, const struct routing *routing, const struct projection *projection)
{
    int gathered[POOL_MAX_THREADS];
    memset(gathered, -1, (size_t)pool_threads(cpu->pool) * sizeof *gathered);
    struct job job = {
        .cpu = cpu,
        .input = cpu->scratch.normed,
        .rows = cpu->row_count,
        .routing = routing,
        .gathered = gathered,
        .projections = projection,
    };
    project(&job, 1);
}

void project_rows(struct cpu *cpu, const struct routing *routing, struct rows input,
                  const struct projection *projection)
{
    int rows = cpu->row_count * (routing ? routing->fan_out : 1);
    project(&(struct job){.cpu = cpu, .input = input, .rows = rows, .routing = routing, .projections = projection}, 1);
}
