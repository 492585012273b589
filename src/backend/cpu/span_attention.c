/* Attention over whole spans, in float32 and with no KV cache.
 *
 * A task is one head for a block of a span's rows. A lane owns a query, so a softmax needs no sum across lanes, and any
 * head size fills the vectors. Both products are the kernel that multiplies weights: the keys times a panel of queries
 * give a panel of scores, and the values' columns times that give a panel of results. Keys are taken in segments, each
 * of which serves the whole block from the cache. */
#include <math.h>
#include <string.h>

#include "backend/cpu/internal.h"
#include "backend/cpu/rope.h"
#include "backend/cpu/transpose.h"

enum {
    BLOCK_ROWS = 1024, /* enough that fetching and transposing a segment again for each block costs little */
    SEGMENT = 128,     /* keys. The results' bits depend on it */
    VALUES_STRIDE = SEGMENT + CACHE_LINE / sizeof(float),
};

struct block {
    int span, first_row, rows;
};

struct thread_room {
    float *queries, *sums; /* [row / PANEL][head_size][PANEL] */
    struct running_softmax *running;
    float *keys;   /* [key][head_size] */
    float *values; /* [head_size][VALUES_STRIDE] */
    float *scores; /* [key][PANEL] */
    struct angles angles;
};

struct job {
    const struct cpu *cpu;
    const struct op *op;
    struct block *blocks;
    char *rooms;
    size_t room_bytes;
    int longest; /* of the spans, under the plan */
};

static struct thread_room carve_room(const struct job *job, struct carver *carver)
{
    size_t rows = (size_t)whole_panels(MIN(job->longest, BLOCK_ROWS)), size = (size_t)job->op->span_attend.head_size;
    struct thread_room room = {.queries = carve(carver, rows * size, sizeof(float))};
    room.sums = carve(carver, rows * size, sizeof(float));
    room.running = carve(carver, rows / PANEL, sizeof *room.running);
    room.keys = carve(carver, SEGMENT * size, sizeof(float));
    room.values = carve(carver, size * VALUES_STRIDE, sizeof(float));
    room.scores = carve(carver, (size_t)SEGMENT * PANEL, sizeof(float));
    room.angles = carve_angles(&job->op->span_attend.rope, carver);
    return room;
}

static struct thread_room room_of(const struct job *job, int thread)
{
    return carve_room(job, &(struct carver){.base = job->rooms + (size_t)thread * job->room_bytes});
}

static struct job carve_job(const struct cpu *cpu, const struct op *op, const struct memory_plan *plan,
                            struct carver *carver)
{
    struct job job = {cpu, op, .longest = MIN(plan->context, plan->max_rows)};
    struct carver room = {0};
    carve_room(&job, &room);
    job.room_bytes = room.used;
    job.blocks = carve(carver, (size_t)plan->max_spans + (size_t)plan->max_rows / BLOCK_ROWS, sizeof *job.blocks);
    job.rooms = carve(carver, (size_t)pool_threads(cpu->pool), job.room_bytes);
    return job;
}

static struct rows head_rows(const struct cpu *cpu, const struct op *op, struct column part, int head, int first_row)
{
    struct rows in = rows_of(cpu, op->in);
    return (struct rows){row_at(in, first_row) + column_of(cpu, op->in, part) + head * op->span_attend.head_size,
                         in.stride};
}

static void rotate_task(void *context, int row, int thread)
{
    const struct job *job = context;
    const struct span_attend_op *attend = &job->op->span_attend;
    struct angles angles = room_of(job, thread).angles;
    set_row_angles(angles, job->cpu, row);
    const struct column parts[] = {attend->query, attend->key};
    struct rope run = {.pairs = attend->rope.pairs / (attend->turns_halves ? 2 : 1)};
    for (size_t part = 0; part < COUNT_OF(parts); part++)
        for (int head = 0; head < attend->heads; head++)
            for (int pair = 0; pair < attend->rope.pairs; pair += run.pairs)
                norm_and_rotate(job->cpu, (struct vector){0}, 0,
                                (struct angles){attend->turns_halves ? &run : angles.rope, angles.sines + pair,
                                                angles.cosines + pair},
                                head_rows(job->cpu, job->op, parts[part], head, row).values + 2 * pair);
}

/* The scale goes into the queries. Lanes past the last are zeros. */
static void start_panel(const struct float_kernels *floats, const struct span_attend_op *attend,
                        const struct thread_room *room, int row, struct rows queries, int count)
{
    int size = attend->head_size;
    float *panel = room->queries + row * size;
    if (count < PANEL)
        memset(panel, 0, (size_t)size * PANEL * sizeof(float));
    transpose_floats(panel, PANEL, row_at(queries, row), queries.stride, (size_t)count, (size_t)size);
    floats->scale(panel, panel, attend->scale, NULL, size * PANEL);
    for (int lane = 0; lane < PANEL; lane++)
        room->running[row / PANEL].tops[lane] = -INFINITY, room->running[row / PANEL].totals[lane] = 0;
}

static void lay_out_segment(const struct thread_room *room, struct rows keys, struct rows values, int count, int size)
{
    for (int key = 0; key < count; key++)
        memcpy(room->keys + key * size, row_at(keys, key), (size_t)size * sizeof(float));
    transpose_floats(room->values, VALUES_STRIDE, values.values, values.stride, (size_t)count, (size_t)size);
}

static void attend_segment(const struct float_kernels *floats, const struct thread_room *room, int row, int keys,
                           int size, bool resume)
{
    float *sums = room->sums + row * size;
    floats->multiply(&(struct float_product){LAYOUT_F32, room->queries + row * size, size, keys, room->keys,
                                             (size_t)size, room->scores, PANEL, .resume = false});
    floats->lane_softmax(&room->running[row / PANEL], room->scores, keys, sums, resume ? size : 0);
    floats->multiply(&(struct float_product){LAYOUT_F32, room->scores, keys, size, room->values, VALUES_STRIDE, sums,
                                             PANEL, .resume = resume});
}

static void finish_panel(const struct float_kernels *floats, const struct thread_room *room, int row, int size,
                         struct rows out, int count)
{
    float *sums = room->sums + row * size, inverses[PANEL];
    for (int lane = 0; lane < PANEL; lane++)
        inverses[lane] = 1 / room->running[row / PANEL].totals[lane];
    floats->scale_and_bias(sums, size, inverses, NULL);
    transpose_floats(row_at(out, row), out.stride, sums, PANEL, (size_t)size, (size_t)count);
}

static void attend_task(void *context, int task, int thread)
{
    const struct job *job = context;
    const struct cpu *cpu = job->cpu;
    const struct op *op = job->op;
    const struct span_attend_op *attend = &op->span_attend;
    struct block block = job->blocks[task / attend->heads];
    int head = task % attend->heads, size = attend->head_size;
    int first_key = cpu->index.first_rows[block.span], end_key = first_key + cpu->step->spans[block.span].row_count;
    struct thread_room room = room_of(job, thread);
    struct rows queries = head_rows(cpu, op, attend->query, head, block.first_row), out = rows_of(cpu, op->out);
    out.values = row_at(out, block.first_row) + head * size;
    for (int row = 0; row < block.rows; row += PANEL)
        start_panel(cpu->floats, attend, &room, row, queries, MIN(PANEL, block.rows - row));
    for (int key = first_key; key < end_key; key += SEGMENT) {
        int keys = MIN(SEGMENT, end_key - key);
        lay_out_segment(&room, head_rows(cpu, op, attend->key, head, key), head_rows(cpu, op, attend->value, head, key),
                        keys, size);
        for (int row = 0; row < block.rows; row += PANEL)
            attend_segment(cpu->floats, &room, row, keys, size, key > first_key);
    }
    for (int row = 0; row < block.rows; row += PANEL)
        finish_panel(cpu->floats, &room, row, size, out, MIN(PANEL, block.rows - row));
}

static void run(struct cpu *cpu, const struct op *op)
{
    struct job job = carve_job(cpu, op, &cpu->device.plan, &(struct carver){.base = op->workspace});
    int blocks = 0;
    for (int span = 0; span < cpu->step->span_count; span++)
        for (int row = 0, rows = cpu->step->spans[span].row_count; row < rows; row += BLOCK_ROWS)
            job.blocks[blocks++] = (struct block){span, cpu->index.first_rows[span] + row, MIN(BLOCK_ROWS, rows - row)};
    if (op->span_attend.rope.pairs)
        pool_for(cpu->pool, cpu->step->row_count, rotate_task, &job);
    pool_for(cpu->pool, blocks * op->span_attend.heads, attend_task, &job);
}

static size_t workspace_bytes(const struct cpu *cpu, const struct op *op, const struct memory_plan *plan)
{
    struct carver measure = {0};
    carve_job(cpu, op, plan, &measure);
    return measure.used;
}

const struct cpu_op cpu_span_attend = {.workspace_bytes = workspace_bytes, .run = run};
