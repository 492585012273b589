#include <stdlib.h>

#include "backend/compact.h"
#include "backend/cuda/pack.h"
#include "backend/cuda/upload.h"
#include "base/pool.h"

enum { TILE_STRIPS = TILE_ROWS / STRIP_ROWS };

/* The consecutive sources that pack alike. Those of an activation make a part of their own, where a gate's rows
 * alternate with its up projection's. */
struct part_job {
    const struct matrix_source *sources;
    int source_count, stack;
    int rows; /* of one matrix of the stack */
    bool paired;
    enum layout_id layout;
    int padded_columns;
    size_t tile_bytes;
    struct matrix_row *thread_rows; /* two a thread */
    struct pair_finish *finishes;
    int matrix_rows; /* between the finishes of two matrices of the stack */
    uint8_t *staging;
    int first_tile; /* of the stretch being packed */
};

static void clear_row(struct matrix_row *row, const struct layout *layout, int first, int end)
{
    size_t width = layout->block ? 1 : (size_t)layout->bits / 8;
    memset(row->codes + (size_t)first * width, 0, (size_t)(end - first) * width);
    memset(row->fp8 + first, 0, (size_t)(end - first));
    for (int column = first; layout->block && column < end; column += layout->group) {
        row->sub_scales[column / layout->group] = 0;
        row->sub_mins[column / layout->group] = 0;
        row->scales[column / layout->block] = row->mins[column / layout->block] = 0;
    }
}

static int padded_rows(const struct part_job *job)
{
    return ROUND_UP(job->rows, PART_ROWS);
}

static int part_tiles(const struct part_job *job)
{
    return job->stack * padded_rows(job) / TILE_ROWS;
}

static int source_rows(const struct part_job *job, int index)
{
    return job->sources[index].rows / job->stack;
}

static void read_part_row(const struct part_job *job, int matrix, int row, struct matrix_row *out)
{
    int columns = 0;
    out->row_scale = 1;
    if (row < job->rows) {
        int index = job->paired ? row % 2 : 0;
        row = job->paired ? row / 2 : row;
        while (row >= source_rows(job, index))
            row -= source_rows(job, index++);
        job->sources[index].read_row(&job->sources[index], matrix * source_rows(job, index) + row, out);
        columns = job->sources[index].columns;
    }
    clear_row(out, &layouts[job->layout], columns, job->padded_columns);
}

static void pack_strip(void *context, int task, int thread)
{
    const struct part_job *job = context;
    struct matrix_row *rows = &job->thread_rows[2 * thread];
    int first = job->first_tile * TILE_ROWS + task * STRIP_ROWS, matrix = first / padded_rows(job);
    for (int i = 0; i < STRIP_ROWS; i += 2) {
        int row = first % padded_rows(job) + i;
        read_part_row(job, matrix, row, &rows[0]);
        read_part_row(job, matrix, row + 1, &rows[1]);
        pack_row_pair(job->staging + (size_t)(task / TILE_STRIPS) * job->tile_bytes, row % TILE_ROWS / 2, job->sources,
                      job->padded_columns, rows, job->finishes[(matrix * job->matrix_rows + row) / 2].scales);
    }
}

/* How many of a source's rows lie before this tile. */
static int source_rows_before(const struct part_job *job, int index, int tile)
{
    int row = tile * TILE_ROWS % padded_rows(job) / (job->paired ? 2 : 1);
    for (int i = 0; !job->paired && i < index; i++)
        row -= source_rows(job, i);
    return tile * TILE_ROWS / padded_rows(job) * source_rows(job, index) + MAX(0, MIN(row, source_rows(job, index)));
}

static void release_tiles(const struct part_job *job, int first, int end)
{
    for (int i = 0; i < job->source_count; i++) {
        int from = source_rows_before(job, i, first), to = source_rows_before(job, i, end);
        if (from < to && job->sources[i].release_rows)
            job->sources[i].release_rows(&job->sources[i], from, to - from);
    }
}

static void send_part(struct gpu *gpu, struct part_job *job, uint8_t *tiles)
{
    int stretch = (int)(STAGING_BYTES / job->tile_bytes);
    for (job->first_tile = 0; job->first_tile < part_tiles(job); job->first_tile += stretch) {
        int count = MIN(stretch, part_tiles(job) - job->first_tile);
        job->staging = upload_staging(gpu);
        pool_for(gpu->uploader->pool, count * TILE_STRIPS, pack_strip, job);
        upload_send(gpu, tiles + (size_t)job->first_tile * job->tile_bytes, (size_t)count * job->tile_bytes);
        release_tiles(job, job->first_tile, job->first_tile + count);
    }
}

static bool packs_alike(const struct matrix_source *a, const struct matrix_source *b)
{
    return a->layout == b->layout && fp8_form_of(a) == fp8_form_of(b);
}

/* Fills in the jobs, and returns all of the matrix but its memory. */
static struct packed_matrix plan_parts(const struct weights *weights, int first, int count, struct part_job *jobs,
                                       struct gpu_weights *loaded)
{
    const struct matrix_source *sources = weights->matrices;
    bool whole = count == weights->count;
    int columns = ROUND_UP(sources->columns, BLOCK_COLUMNS), activated = activated_matrices(weights->activation);
    if (!whole || !is_fused_activation(weights->activation) ||
        (activated == 2 && !packs_alike(&sources[0], &sources[1])))
        activated = 0;
    struct packed_matrix matrix = {.blocks = columns / BLOCK_COLUMNS, .stack = stack_of(weights)};
    /* A product with few rows and few outputs would leave most of the device idle, unless its sums are cut. */
    matrix.segments = whole && weights->split_sums && !sources->bias ? MAX(1, MIN(matrix.blocks / 2, MAX_SEGMENTS)) : 1;
    for (int i = first; i < first + count;) {
        int form = fragment_form_of(&sources[i]);
        struct part_job *job = &jobs[matrix.part_count];
        *job = (struct part_job){.sources = &sources[i], .stack = matrix.stack, .layout = sources[i].layout};
        job->paired = i == 0 && activated == 2;
        job->padded_columns = columns;
        job->tile_bytes = tile_bytes(form, columns);
        if (i < activated)
            loaded->activated_rows = ROUND_UP(activated * source_rows(job, 0), PART_ROWS);
        for (int end = !whole          ? i + 1
                       : i < activated ? activated
                                       : count;
             i < end && packs_alike(&sources[i], job->sources); i++) {
            loaded->parts[i] = loaded->width + matrix.rows + job->rows;
            job->rows += source_rows(job, job->source_count++);
        }
        size_t bytes = (size_t)(padded_rows(job) / TILE_ROWS) * job->tile_bytes;
        matrix.parts[matrix.part_count++] = (struct matrix_part){NULL, bytes, form, matrix.rows};
        matrix.rows += padded_rows(job);
        matrix.bytes += (size_t)matrix.stack * bytes;
        matrix.largest_chunk = MAX(matrix.largest_chunk, chunk_bytes(format_of(form)));
    }
    return matrix;
}

static void gather_biases(const struct part_job *job)
{
    for (int i = 0, first = 0; i < job->source_count; first += job->paired ? 1 : source_rows(job, i), i++) {
        for (int row = 0, rows = source_rows(job, i); job->sources[i].bias && row < job->sources[i].rows; row++) {
            int place = row / rows * job->matrix_rows + first + row % rows * (job->paired ? 2 : 1);
            job->finishes[place / 2].biases[place % 2] = job->sources[i].bias[row];
        }
    }
}

bool upload_fragments(struct gpu *gpu, const struct weights *weights, int first, int count, struct gpu_weights *loaded,
                      struct error *err)
{
    struct packed_matrix *matrix = &loaded->runs[loaded->run_count].matrix;
    struct part_job jobs[MAX_PARTS];
    *matrix = plan_parts(weights, first, count, jobs, loaded);
    loaded->runs[loaded->run_count++].first_column = loaded->width;
    loaded->width += matrix->rows;
    size_t pairs = (size_t)matrix->stack * (size_t)matrix->rows / 2, finish_bytes = pairs * sizeof *matrix->finishes;
    uint8_t *memory = gpu_allocate_weights(gpu, matrix->bytes + finish_bytes, err);
    if (!memory)
        return false;

    int row_count = 2 * pool_threads(gpu->uploader->pool);
    struct matrix_row *thread_rows = xcalloc((size_t)row_count, sizeof *thread_rows);
    for (int i = 0; i < row_count; i++)
        thread_rows[i] = matrix_row_new(matrix->blocks * BLOCK_COLUMNS);
    struct pair_finish *finishes = xcalloc(pairs, sizeof *finishes);
    for (size_t i = 0; i < pairs; i++)
        finishes[i].biases[0] = finishes[i].biases[1] = -0.0f;
    for (int i = 0; i < matrix->part_count; i++) {
        jobs[i].thread_rows = thread_rows;
        jobs[i].matrix_rows = matrix->rows;
        jobs[i].finishes = finishes + matrix->parts[i].first_row / 2;
        matrix->parts[i].tiles = memory;
        send_part(gpu, &jobs[i], memory);
        gather_biases(&jobs[i]);
        memory += (size_t)part_tiles(&jobs[i]) * jobs[i].tile_bytes;
    }
    matrix->finishes = (const struct pair_finish *)memory;
    gpu_note(gpu, cudaMemcpyAsync(memory, finishes, finish_bytes, cudaMemcpyHostToDevice, gpu->launch.stream));
    free(finishes);
    for (int i = 0; i < row_count; i++)
        matrix_row_free(&thread_rows[i]);
    free(thread_rows);
    return true;
}
