#include "backend/cpu/packed.h"

#include <stdlib.h>

#include "backend/cpu/compact_panel.h"
#include "backend/cpu/fp8_panel.h"
#include "backend/cpu/kernels.h"
#include "base/alloc.h"
#include "base/half.h"

enum {
    EACH_BYTE = 0x01010101,
    LOAD_TASK_BYTES = 1 << 19,
};

INLINE void pack_run(struct layout coding, const uint8_t *codes, uint8_t *lines, int lane)
{
    int bits = coding.bits;
    uint32_t words[RUN / 4] = {0}, high_bits = (uint32_t)MAX(bits - 4, 0),
                         high_mask = ((1u << high_bits) - 1) * EACH_BYTE;
    UNROLLED (quad, run_columns(coding) / 4) {
        uint32_t word = load_word(codes + quad * 4), place = (uint32_t)quad * high_bits;
        if (bits == 8) {
            words[quad] = word;
            continue;
        }
        if (bits == 2) {
            words[quad / 4] |= word << quad % 4 * 2;
            continue;
        }
        words[quad / 2] |= (word & 0x0fu * EACH_BYTE) << quad % 2 * 4;
        words[4 + place / 8] |= (word >> 4 & high_mask) << place % 8;
    }
    UNROLLED (line, run_bytes(coding) / LINE_BYTES)
        put_word(lines, line, lane, words[line]);
}

static void unpack_run(struct layout coding, const uint8_t *lines, int lane, uint8_t *codes)
{
    int bits = coding.bits;
    uint32_t high_bits = (uint32_t)MAX(bits - 4, 0), high_mask = ((1u << high_bits) - 1) * EACH_BYTE;
    for (int quad = 0; quad < run_columns(coding) / 4; quad++) {
        uint32_t place = (uint32_t)quad * high_bits;
        uint32_t word = bits == 8   ? get_word(lines, quad, lane)
                        : bits == 2 ? get_word(lines, quad / 4, lane) >> quad % 4 * 2 & 3u * EACH_BYTE
                                    : get_word(lines, quad / 2, lane) >> quad % 2 * 4 & 0x0fu * EACH_BYTE;
        if (bits == 5 || bits == 6)
            word |= (get_word(lines, 4 + (int)place / 8, lane) >> place % 8 & high_mask) << 4;
        memcpy(codes + quad * 4, &word, sizeof word);
    }
}

INLINE void pack_sub_scales(struct layout coding, const struct matrix_row *row, int group, uint8_t *lines, int lane)
{
    for (int line = 0; line < sub_scale_lines(coding); line++) {
        bool is_mins = has_six_bit_subs(coding) && line == 2;
        uint32_t word = is_mins ? load_word(row->sub_mins + group) : load_word(row->sub_scales + group + line * 4);
        if (has_nibble_subs(coding))
            word |= load_word(row->sub_mins + group + line * 4) << 4;
        if (has_six_bit_subs(coding))
            word |= (load_word(row->sub_mins + group + 4) >> line * 2 & 3u * EACH_BYTE) << 6;
        put_word(lines, line, lane, word);
    }
}

static void unpack_sub_scales(struct layout coding, const uint8_t *lines, int lane, int8_t *scales, uint8_t *mins)
{
    uint32_t words[4] = {EACH_BYTE, 0, EACH_BYTE, 0}, high_nibbles[4] = {0};
    for (int line = 0; line < sub_scale_lines(coding); line++) {
        words[line] = get_word(lines, line, lane);
        if (has_nibble_subs(coding)) {
            high_nibbles[line] = words[line] >> 4 & 15u * EACH_BYTE;
            words[line] &= 15u * EACH_BYTE;
        } else if (coding.has_min) {
            words[3] |= (words[line] >> 6 & 3u * EACH_BYTE) << line * 2;
            words[line] &= 63u * EACH_BYTE;
        }
    }
    memcpy(scales, words, sizeof words);
    memcpy(mins, high_nibbles, sizeof high_nibbles);
    if (!has_nibble_subs(coding))
        memcpy(mins, words + 2, SLAB / RUN);
}

INLINE void pack_coded_row(struct layout coding, const struct compact *compact, const struct matrix_row *row,
                           int columns, uint8_t *block, int lane)
{
    int step = stored_block_bytes(compact, coding);
    for (int i = 0; i < columns / coding.block; i++, block += step) {
        uint16_t *halves = (uint16_t *)block;
        if (has_short_scales(coding))
            block[lane] = (uint8_t)(float_to_f16(row->scales[i]) >> 7);
        else
            halves[lane] = float_to_f16(row->scales[i]);
        if (coding.has_min)
            halves[PANEL + lane] = float_to_f16(row->mins[i]);
        if (!compact || !compact->grid)
            pack_sub_scales(coding, row, i * (coding.block / coding.group), block + sub_scales_offset(coding), lane);
        if (compact)
            compact_pack_block(compact, coding, row, i * coding.block, block, lane);
        for (int run = 0; !compact && run < block_runs(coding); run++)
            pack_run(coding, row->codes + i * coding.block + run * RUN,
                     block + codes_offset(coding) + run * run_bytes(coding), lane);
    }
}

INLINE void pack_float_row(size_t size, const uint8_t *values, int columns, uint8_t *panel, int lane)
{
    for (size_t i = 0; i < (size_t)columns; i++)
        memcpy(panel + (i * PANEL + (size_t)lane) * size, values + i * size, size);
}

/* `index` counts the lanes of all panels. */
static void pack_row(const struct packed_matrix *matrix, const struct matrix_row *row, int index)
{
    uint8_t *panel = matrix->panels + (size_t)(index / PANEL) * matrix->panel_bytes;
    if (matrix->row_scales)
        matrix->row_scales[index] = row->row_scale;
    switch (matrix->layout) {
#define PACK_CASE(id, ...)                                                                                             \
    case id:                                                                                                           \
        pack_coded_row(coding_of(id), matrix->compact, row, matrix->columns, panel, index % PANEL);                    \
        break;
        CODED_LAYOUTS(PACK_CASE)
    case LAYOUT_F32:
        pack_float_row(4, row->codes, matrix->columns, panel, index % PANEL);
        break;
    default:
        if (matrix->compact)
            fp8_pack_row(matrix->compact, row, matrix->columns, panel, index % PANEL);
        else
            pack_float_row(2, row->codes, matrix->columns, panel, index % PANEL);
    }
}

void packed_matrix_fill(const struct packed_matrix *matrix, const struct matrix_source *source, int first, int count)
{
    struct matrix_row row = matrix_row_new(source->columns);
    for (int i = first; i < first + count; i++) {
        source->read_row(source, i, &row);
        pack_row(matrix, &row, i / matrix->rows * matrix->panel_count * PANEL + i % matrix->rows);
    }
    matrix_row_free(&row);
    if (source->release_rows)
        source->release_rows(source, first, count);
}

static size_t panel_bytes(const struct matrix_source *source)
{
    struct layout layout = layouts[source->layout];
    size_t columns = (size_t)source->columns;
    if (!layout.block)
        return source->compact ? fp8_panel_bytes(source->compact, source->columns)
                               : columns * PANEL * (size_t)layout.bits / 8;
    return columns / (size_t)layout.block * (size_t)stored_block_bytes(source->compact, layout);
}

struct packed_matrix packed_matrix_plan(const struct matrix_source *source, int stack)
{
    return (struct packed_matrix){
        .layout = source->layout,
        .rows = source->rows / stack,
        .columns = source->columns,
        .panel_count = DIVIDE_UP(source->rows / stack, PANEL),
        .panel_bytes = panel_bytes(source),
        .compact = source->compact,
    };
}

struct load_job {
    const struct packed_matrix *matrix;
    const struct matrix_source *source;
    int task_rows;
};

static void load_task(void *context, int task, int thread)
{
    (void)thread;
    const struct load_job *job = context;
    int first = task * job->task_rows;
    packed_matrix_fill(job->matrix, job->source, first, MIN(job->task_rows, job->source->rows - first));
}

bool packed_matrix_load(struct packed_matrix *matrix, const struct matrix_source *source, int stack,
                        struct arena *arena, struct pool *pool, struct error *err)
{
    *matrix = packed_matrix_plan(source, stack);
    size_t panels = (size_t)stack * (size_t)matrix->panel_count;
    matrix->panels = arena_take(arena, panels * matrix->panel_bytes, err);
    if (matrix->panels && source->row_scales)
        matrix->row_scales = arena_take(arena, panels * PANEL * sizeof(float), err);
    if (!matrix->panels || (source->row_scales && !matrix->row_scales))
        return false;
    struct load_job job = {matrix, source, (int)DIVIDE_UP(LOAD_TASK_BYTES, matrix->panel_bytes) * PANEL};
    pool_for(pool, DIVIDE_UP(source->rows, job.task_rows), load_task, &job);
    return true;
}

bool packed_matrix_load_bias(struct packed_matrix *matrix, const struct matrix_source *source, struct arena *arena,
                             struct error *err)
{
    size_t rows = (size_t)matrix->rows, lanes = (size_t)matrix->panel_count * PANEL,
           stack = (size_t)source->rows / rows;
    if (source->bias && !(matrix->biases = arena_take(arena, stack * lanes * sizeof(float), err)))
        return false;
    for (size_t i = 0; source->bias && i < stack; i++)
        memcpy(matrix->biases + i * lanes, source->bias + i * rows, rows * sizeof(float));
    return true;
}

void unpack_block(enum layout_id layout, const uint8_t *block, int lane, struct unpacked_block *out)
{
    struct layout coding = coding_of(layout);
    const uint16_t *halves = (const uint16_t *)block;
    out->scale =
        has_short_scales(coding) ? float_from_bits((uint32_t)block[lane] << 20) * 0x1p112f : f16_to_float(halves[lane]);
    out->min = coding.has_min ? f16_to_float(halves[PANEL + lane]) : 0;
    int8_t sub_scales[MAX_GROUPS];
    unpack_sub_scales(coding, block + sub_scales_offset(coding), lane, sub_scales, out->sub_mins);
    const int8_t *table = coding.table ? code_tables[coding.table] : NULL;
    for (int first = 0; first < coding.block; first += RUN) {
        uint8_t codes[RUN];
        unpack_run(coding, block + codes_offset(coding) + first / RUN * run_bytes(coding), lane, codes);
        for (int start = 0; start < run_columns(coding); start += RUN / 2) {
            int8_t sub_scale = sub_scales[(first + start) / coding.group];
            for (int i = start; i < start + RUN / 2; i++)
                out->products[first + i] = (int16_t)(sub_scale * (table ? table[codes[i]] : codes[i] - coding.zero));
        }
    }
}

static void coded_row(const struct packed_matrix *matrix, const uint8_t *block, int lane, float *values)
{
    struct layout coding = coding_of(matrix->layout);
    size_t step = matrix->panel_bytes / (size_t)(matrix->columns / coding.block);
    for (int first = 0; first < matrix->columns; first += coding.block, block += step) {
        struct unpacked_block unpacked;
        alignas(CACHE_LINE) uint8_t expanded[MAX_EXPANDED_SLAB];
        if (matrix->compact)
            scalar_expand_lanes(&(struct expansion){matrix->compact, compact_shuffled_grid(matrix->compact),
                                                    matrix->layout, block, expanded, 1, block},
                                lane, lane + 1);
        unpack_block(matrix->layout, matrix->compact ? expanded : block, lane, &unpacked);
        for (int i = 0; i < coding.block; i++) {
            uint8_t sub_min = unpacked.sub_mins[i / coding.group];
            values[first + i] = unpacked.scale * (float)unpacked.products[i] - unpacked.min * (float)sub_min;
        }
    }
}

static void float_row(const struct packed_matrix *matrix, const uint8_t *panel, int lane, float *values)
{
    if (matrix->compact) {
        scalar_widen_lane(matrix->compact, panel, matrix->columns, lane, values);
        return;
    }
    const uint16_t *halves = (const uint16_t *)panel;
    for (size_t i = 0, at = (size_t)lane; i < (size_t)matrix->columns; i++, at += PANEL) {
        if (matrix->layout == LAYOUT_F32)
            values[i] = ((const float *)panel)[at];
        else
            values[i] = matrix->layout == LAYOUT_F16 ? f16_to_float(halves[at]) : bf16_to_float(halves[at]);
    }
}

void packed_matrix_row(const struct packed_matrix *matrix, int row, float *values)
{
    const uint8_t *panel = matrix->panels + (size_t)(row / PANEL) * matrix->panel_bytes;
    (layouts[matrix->layout].block ? coded_row : float_row)(matrix, panel, row % PANEL, values);
    for (int i = 0; matrix->row_scales && i < matrix->columns; i++)
        values[i] *= matrix->row_scales[row];
}
