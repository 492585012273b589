#include "backend/cuda/upload.h"

#include <stdlib.h>

#include "backend/cuda/pack.h"
#include "base/pool.h"

enum { STAGING_BYTES = 24 << 20, MAX_COLUMNS = 1 << 17, TILE_STRIPS = TILE_ROWS / STRIP_ROWS };

struct uploader {
    struct pool *pool;
    uint8_t *staging[2]; /* pinned */
    cudaEvent_t sent[2];
    int next;
};

/* The consecutive sources that share a layout. */
struct part_job {
    const struct matrix_source *const *sources;
    int source_count, stack;
    int rows; /* of one matrix of the stack */
    bool paired;
    enum layout_id layout;
    int padded_columns;
    size_t tile_bytes;
    struct matrix_row *thread_rows; /* two a thread */
    float *row_scales;
    int matrix_rows; /* between the row scales of two matrices of the stack */
    uint8_t *staging;
    int first_tile; /* of the stretch being packed */
};

static void clear_row(struct matrix_row *row, const struct layout *layout, int first, int end)
{
    size_t width = layout->block ? 1 : (size_t)layout->bits / 8;
    memset(row->codes + (size_t)first * width, 0, (size_t)(end - first) * width);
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
    return job->sources[index]->rows / job->stack;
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
        job->sources[index]->read_row(job->sources[index], matrix * source_rows(job, index) + row, out);
        columns = job->sources[index]->columns;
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
        pack_row_pair(job->staging + (size_t)(task / TILE_STRIPS) * job->tile_bytes, row % TILE_ROWS / 2, job->layout,
                      job->padded_columns, rows, &job->row_scales[matrix * job->matrix_rows + row]);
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
        if (from < to && job->sources[i]->release_rows)
            job->sources[i]->release_rows(job->sources[i], from, to - from);
    }
}

static void send_part(struct device *device, struct part_job *job, uint8_t *tiles)
{
    struct uploader *u = device->uploader;
    int stretch = (int)(STAGING_BYTES / job->tile_bytes);
    for (job->first_tile = 0; job->first_tile < part_tiles(job); job->first_tile += stretch, u->next ^= 1) {
        int count = MIN(stretch, part_tiles(job) - job->first_tile);
        device_note(device, cudaEventSynchronize(u->sent[u->next]));
        job->staging = u->staging[u->next];
        pool_for(u->pool, count * TILE_STRIPS, pack_strip, job);
        device_note(device,
                    cudaMemcpyAsync(tiles + (size_t)job->first_tile * job->tile_bytes, job->staging,
                                    (size_t)count * job->tile_bytes, cudaMemcpyHostToDevice, device->launch.stream));
        device_note(device, cudaEventRecord(u->sent[u->next], device->launch.stream));
        release_tiles(job, job->first_tile, job->first_tile + count);
    }
}

static bool start_uploader(struct device *device, struct error *err)
{
    if (device->uploader)
        return true;
    struct uploader *u = device->uploader = xcalloc(1, sizeof *u);
    for (int i = 0; i < 2; i++) {
        device_note(device, cudaMallocHost((void **)&u->staging[i], STAGING_BYTES));
        device_note(device, cudaEventCreateWithFlags(&u->sent[i], cudaEventDisableTiming));
    }
    if (device_check(device, "preparing to load weights", err) && (u->pool = pool_new(device->threads, err)))
        return true;
    upload_finish(device);
    return false;
}

void upload_finish(struct device *device)
{
    struct uploader *u = device->uploader;
    if (!u)
        return;
    device_note(device, cudaStreamSynchronize(device->launch.stream));
    for (int i = 0; i < 2; i++) {
        cudaFreeHost(u->staging[i]);
        if (u->sent[i])
            cudaEventDestroy(u->sent[i]);
    }
    if (u->pool)
        pool_free(u->pool);
    free(u);
    device->uploader = NULL;
}

/* Fills in the jobs and all of the matrix but its memory, and returns the number of jobs. */
static int plan_parts(const struct matrix_recipe *recipe, struct part_job *jobs, struct packed_matrix *matrix,
                      int *first_rows)
{
    int columns = ROUND_UP(recipe->sources[0]->columns, BLOCK_COLUMNS);
    *matrix = (struct packed_matrix){.blocks = columns / BLOCK_COLUMNS, .segments = 1, .stack = MAX(recipe->stack, 1)};
    int count = 0;
    for (int i = 0; i < recipe->source_count;) {
        enum layout_id layout = recipe->sources[i]->layout;
        struct part_job *job = &jobs[count];
        *job = (struct part_job){.sources = &recipe->sources[i], .stack = matrix->stack, .layout = layout};
        job->paired = i == 0 && recipe->activated == 2;
        int end = i < recipe->activated ? recipe->activated : recipe->source_count;
        job->padded_columns = columns;
        job->tile_bytes = tile_bytes(layout, columns);
        for (; i < end && recipe->sources[i]->layout == layout; i++, job->source_count++) {
            first_rows[i] = matrix->rows + job->rows;
            job->rows += source_rows(job, job->source_count);
        }
        size_t bytes = (size_t)(padded_rows(job) / TILE_ROWS) * job->tile_bytes;
        matrix->parts[count++] = (struct matrix_part){NULL, bytes, layout, matrix->rows};
        matrix->rows += padded_rows(job);
        matrix->bytes += (size_t)matrix->stack * bytes;
        matrix->largest_chunk = MAX(matrix->largest_chunk, chunk_bytes(format_of(layout)));
    }
    return matrix->part_count = count;
}

bool upload_matrix(struct device *device, const struct matrix_recipe *recipe, struct packed_matrix *matrix,
                   int first_rows[MAX_PARTS], struct error *err)
{
    if (recipe->sources[0]->columns > MAX_COLUMNS)
        return failure(err, "the CUDA back end takes matrices of up to %d columns, not %d", MAX_COLUMNS,
                       recipe->sources[0]->columns);
    for (int i = 0; i < recipe->source_count; i++) {
        enum layout_id layout = recipe->sources[i]->layout;
        if (format_of(layout).bits == 16 && layouts[layout].block)
            return failure(err, "the CUDA back end has no kernels for %s weights; use --backend cpu",
                           layouts[layout].name);
    }
    struct part_job jobs[MAX_PARTS];
    int job_count = plan_parts(recipe, jobs, matrix, first_rows);
    size_t scale_bytes = (size_t)matrix->stack * (size_t)matrix->rows * sizeof(float);
    uint8_t *memory = device_allocate_weights(device, matrix->bytes + scale_bytes, err);
    if (!memory || !start_uploader(device, err))
        return false;

    int row_count = 2 * pool_threads(device->uploader->pool);
    struct matrix_row *rows = xcalloc((size_t)row_count, sizeof *rows);
    for (int i = 0; i < row_count; i++)
        rows[i] = matrix_row_new(matrix->blocks * BLOCK_COLUMNS);
    float *row_scales = xcalloc(1, scale_bytes);
    for (int i = 0; i < job_count; i++) {
        jobs[i].thread_rows = rows;
        jobs[i].matrix_rows = matrix->rows;
        jobs[i].row_scales = row_scales + matrix->parts[i].first_row;
        matrix->parts[i].tiles = memory;
        send_part(device, &jobs[i], memory);
        memory += (size_t)part_tiles(&jobs[i]) * jobs[i].tile_bytes;
    }
    matrix->row_scales = (const float *)memory;
    device_note(device,
                cudaMemcpyAsync(memory, row_scales, scale_bytes, cudaMemcpyHostToDevice, device->launch.stream));
    free(row_scales);
    for (int i = 0; i < row_count; i++)
        matrix_row_free(&rows[i]);
    free(rows);
    return device_check(device, "loading weights", err);
}

bool upload_vector(struct device *device, const float *values, int count, const float **copy, struct error *err)
{
    *copy = NULL;
    if (!values || !count)
        return true;
    size_t padded_bytes = (size_t)ROUND_UP(count, PART_ROWS) * sizeof *values;
    float *memory = device_allocate_weights(device, padded_bytes, err);
    if (!memory)
        return false;
    device_note(device, cudaMemsetAsync(memory, 0, padded_bytes, device->launch.stream));
    device_note(device, cudaMemcpyAsync(memory, values, (size_t)count * sizeof *values, cudaMemcpyHostToDevice,
                                        device->launch.stream));
    *copy = memory;
    return device_check(device, "loading weights", err);
}
