#include "backend/cpu/project.h"

#include <assert.h>
#include <math.h>

enum {
    /* A task is one panel times a chunk of rows. A thread's next task has the same chunk, which so stays in its cache.
     */
    MAX_CHUNK_ROWS = 256,
    MIN_CHUNK_ROWS = 96,
    CHUNK_ROW_STEP = 16,
    CHUNK_BYTES = 1 << 20,
    PREPARE_ROWS = 8,
};

struct panel_sums {
    float first[(MAX_CHUNK_ROWS + SPARE_ROWS) * PANEL], second[(MAX_CHUNK_ROWS + SPARE_ROWS) * PANEL];
};

struct job {
    const struct cpu *cpu;
    const struct cpu_layer *normed_by; /* or NULL */
    struct rows source, input;         /* before and after the norm */
    int rows, columns;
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
    floats->scale(out, x, 1 / sqrtf(floats->sum_of_squares(x, count) / (float)count + epsilon), weights, count);
}

static void prepare_task(void *context, int task, int thread)
{
    (void)thread;
    const struct job *job = context;
    const struct kernel_set *kernels = job->cpu->kernels;
    for (int row = task * job->prepare_rows; row < MIN((task + 1) * job->prepare_rows, job->rows); row++) {
        float *input = row_at(job->input, row);
        if (job->normed_by)
            rms_norm(kernels->floats, input, row_at(job->source, row), job->normed_by->norm, job->columns,
                     job->normed_by->epsilon);
        for (enum layout_id layout = 0; layout < LAYOUT_COUNT; layout++)
            if (job->quantized[layout])
                kernels->floats->quantize(layout, kernels->narrow_sums, input, job->columns,
                                          job->quantized[layout] + row, (size_t)job->rows);
    }
}

static void multiply(const struct job *job, const struct packed_matrix *matrix, int panel, int first_row, int rows,
                     float *sums)
{
    const uint8_t *bytes = matrix->panels + (size_t)panel * matrix->panel_bytes;
    const struct input_slab *quantized = job->quantized[matrix->layout];
    if (quantized)
        job->cpu->kernels->multiply_coded(&(struct coded_product){matrix->layout, bytes, job->columns, rows,
                                                                  quantized + first_row, (size_t)job->rows, sums});
    else
        job->cpu->floats->multiply(&(struct float_product){matrix->layout, bytes, job->columns, rows,
                                                           row_at(job->input, first_row), job->input.stride, sums,
                                                           PANEL, false});
}

static void multiply_task(void *context, int task, int thread)
{
    const struct job *job = context;
    int first_row = task / job->panel_count * job->chunk_rows, rows = MIN(job->chunk_rows, job->rows - first_row);
    int panel = task % job->panel_count;
    const struct projection *projection = job->projections;
    for (; panel >= projection->matrix->panel_count; projection++)
        panel -= projection->matrix->panel_count;
    struct panel_sums *sums = thread_scratch(job->cpu, thread);
    multiply(job, projection->matrix, panel, first_row, rows, sums->first);
    if (projection->second)
        multiply(job, projection->second, panel, first_row, rows, sums->second);
    job->cpu->floats->deliver(projection->delivery, sums->first, sums->second, rows,
                              row_at(projection->out, first_row) + panel * PANEL, projection->out.stride);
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
    if (job->normed_by || slabs != job->cpu->scratch.slabs)
        pool_for(pool, DIVIDE_UP(job->rows, job->prepare_rows), prepare_task, job);
    pool_for(pool, DIVIDE_UP(job->rows, job->chunk_rows) * job->panel_count, multiply_task, job);
}

void project_normed(struct cpu *cpu, const struct cpu_layer *layer, int first_row, int row_count,
                    const struct projection *projections, int count)
{
    struct rows residual = cpu->scratch.residual;
    struct job job = {
        .cpu = cpu,
        .normed_by = layer,
        .source = {row_at(residual, first_row), residual.stride},
        .input = cpu->scratch.normed,
        .rows = row_count,
        .projections = projections,
    };
    project(&job, count);
}

void project_to_residual(struct cpu *cpu, const struct packed_matrix *matrix, struct rows input)
{
    struct projection projection = {.matrix = matrix, .out = cpu->scratch.residual, .delivery = DELIVER_ADD};
    project(&(struct job){.cpu = cpu, .input = input, .rows = cpu->row_count, .projections = &projection}, 1);
}
