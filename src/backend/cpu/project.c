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
};

struct panel_sums {
    float first[(MAX_CHUNK_ROWS + SPARE_ROWS) * PANEL], second[(MAX_CHUNK_ROWS + SPARE_ROWS) * PANEL];
};

struct job {
    struct cpu *cpu;
    const float *norm; /* or NULL */
    float epsilon;
    struct rows source, input; /* before and after the norm */
    int input_rows;
    const struct routing *routing; /* or NULL */
    bool spreads;                  /* each input row is copied to its experts' places */
    int rows, columns;             /* of the products' input */
    const struct projection *projections;
    struct input_slab *quantized[LAYOUT_COUNT]; /* for each coded layout among the matrices */
    int prepare_rows, chunk_rows, panel_count;
};

size_t projection_thread_bytes(void)
{
    return sizeof(struct panel_sums);
}

void rms_norm(const struct float_kernels *floats, float *out, const float *x, const float *weights, int count,
              float epsilon)
{
    floats->scale(out, x, 1 / sqrtf(floats->dot(x, x, count) / (float)count + epsilon), weights, count);
}

static bool has_float_matrix(const struct projection *projection)
{
    return !layouts[projection->matrix->layout].block ||
           (projection->second && !layouts[projection->second->layout].block);
}

static void spread_row(const struct job *job, int row, const int *places)
{
    for (int i = 0; i < job->routing->fan_out && has_float_matrix(job->projections); i++)
        memcpy(row_at(job->routing->spread, places[i]), row_at(job->input, row), (size_t)job->columns * sizeof(float));
    for (enum layout_id layout = 0; layout < LAYOUT_COUNT; layout++) {
        for (int slab = 0; job->quantized[layout] && slab * SLAB < job->columns; slab++) {
            struct input_slab *slabs = job->quantized[layout] + slab * job->rows;
            for (int i = 1; i < job->routing->fan_out; i++)
                slabs[places[i]] = slabs[places[0]];
        }
    }
}

static void prepare_task(void *context, int task, int thread)
{
    (void)thread;
    const struct job *job = context;
    const struct kernel_set *kernels = job->cpu->kernels;
    for (int row = task * job->prepare_rows; row < MIN((task + 1) * job->prepare_rows, job->input_rows); row++) {
        float *input = row_at(job->input, row);
        const int *places = job->spreads ? job->routing->places + row * job->routing->fan_out : &row;
        if (job->norm)
            rms_norm(kernels->floats, input, row_at(job->source, row), job->norm, job->columns, job->epsilon);
        for (enum layout_id layout = 0; layout < LAYOUT_COUNT; layout++)
            if (job->quantized[layout])
                kernels->floats->quantize(layout, kernels->narrow_sums, input, job->columns,
                                          job->quantized[layout] + places[0], (size_t)job->rows);
        if (job->spreads)
            spread_row(job, row, places);
    }
}

static void multiply(const struct job *job, const struct packed_matrix *matrix, int panel, struct chunk chunk,
                     float *sums, struct rows out)
{
    const struct cpu *cpu = job->cpu;
    size_t index = (size_t)chunk.expert * (size_t)matrix->panel_count + (size_t)panel;
    const uint8_t *bytes = matrix->panels + index * matrix->panel_bytes;
    const struct input_slab *quantized = job->quantized[matrix->layout];
    struct rows input = job->spreads ? job->routing->spread : job->input;
    if (quantized)
        cpu->kernels->multiply_coded(&(struct coded_product){matrix->layout, bytes, job->columns, chunk.rows,
                                                             quantized + chunk.first_row, (size_t)job->rows, sums,
                                                             out.values, out.stride});
    else
        cpu->floats->multiply(&(struct float_product){matrix->layout, bytes, job->columns, chunk.rows,
                                                      row_at(input, chunk.first_row), input.stride, sums, PANEL,
                                                      false});
    for (int row = 0; matrix->row_scales && row < chunk.rows; row++)
        cpu->floats->scale(sums + row * PANEL, sums + row * PANEL, 1, matrix->row_scales + index * PANEL, PANEL);
}

static struct chunk chunk_at(const struct job *job, int index)
{
    if (job->routing)
        return job->routing->chunks[index];
    return (struct chunk){index * job->chunk_rows, MIN(job->chunk_rows, job->rows - index * job->chunk_rows), 0};
}

/* One panel times one chunk. */
static void multiply_task(void *context, int task, int thread)
{
    const struct job *job = context;
    struct chunk chunk = chunk_at(job, task / job->panel_count);
    int panel = task % job->panel_count;
    const struct projection *projection = panel_owner(job->projections, &panel);
    struct rows out = {row_at(projection->out, chunk.first_row) + panel * PANEL, projection->out.stride};
    struct panel_sums *sums = thread_scratch(job->cpu, thread);
    multiply(job, projection->matrix, panel, chunk, sums->first, projection->second ? (struct rows){0} : out);
    if (projection->second)
        multiply(job, projection->second, panel, chunk, sums->second, out);
    job->cpu->floats->deliver(projection->delivery, sums->first, sums->second, chunk.rows, out.values, out.stride);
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
    job->rows = job->input_rows * (job->spreads ? job->routing->fan_out : 1);
    job->columns = job->projections->matrix->columns;
    for (const struct projection *p = job->projections; p < job->projections + count; p++) {
        assert(p->matrix->columns == job->columns);
        slabs = plan_input(job, p->second, plan_input(job, p->matrix, slabs));
        job->panel_count += p->matrix->panel_count;
    }
    job->prepare_rows = MIN(DIVIDE_UP(job->input_rows, pool_threads(pool)), PREPARE_ROWS);
    job->chunk_rows = chunk_rows(job);
    if (job->norm || job->spreads || slabs != job->cpu->scratch.slabs)
        pool_for(pool, DIVIDE_UP(job->input_rows, job->prepare_rows), prepare_task, job);
    int chunks = job->routing ? job->routing->chunk_count : DIVIDE_UP(job->rows, job->chunk_rows);
    if (!job->routing)
        read_ahead_after(job->cpu, job->projections, count, job->rows);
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
        .input_rows = row_count,
        .projections = projections,
    };
    project(&job, count);
}

void project_normed(struct cpu *cpu, const struct cpu_layer *layer, int first_row, int row_count,
                    const struct projection *projections, int count)
{
    if (layer->block_conv) /* which has normed the rows already */
        project(
            &(struct job){
                .cpu = cpu, .input = cpu->scratch.convolved, .input_rows = row_count, .projections = projections},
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
    struct job job = {
        .cpu = cpu,
        .input = cpu->scratch.normed,
        .input_rows = cpu->row_count,
        .routing = routing,
        .spreads = true,
        .projections = projection,
    };
    project(&job, 1);
}

void project_rows(struct cpu *cpu, const struct routing *routing, struct rows input,
                  const struct projection *projection)
{
    int rows = cpu->row_count * (routing ? routing->fan_out : 1);
    project(
        &(struct job){.cpu = cpu, .input = input, .input_rows = rows, .routing = routing, .projections = projection},
        1);
}
