#include "weights/stored_matrix.h"

#include <stdatomic.h>
#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/alloc.h"

enum { CODES, SCALES, BIASES, MAX_PARTS };

/* One tensor's share of the rows. */
struct part {
    const uint8_t *data;
    size_t row_bytes;
};

struct stored_matrix {
    struct stored_weights weights;
    struct part parts[MAX_PARTS];
    int part_count, rows, paired_head;
    _Atomic uint64_t *row_hashes; /* by stored row; 0 until it is read */
};

struct stored_matrix *stored_matrix_new(const struct stored_weights *weights, int first_row, int rows, int paired_head)
{
    struct stored_matrix matrix = {
        .weights = *weights,
        .part_count = weights->mlx.scales ? MAX_PARTS : 1,
        .rows = rows,
        .paired_head = paired_head,
        .row_hashes = xcalloc((size_t)rows, sizeof(uint64_t)),
    };
    const struct tensor *tensors[MAX_PARTS] = {weights->tensor, weights->mlx.scales, weights->mlx.biases};
    for (int i = 0; i < matrix.part_count; i++) {
        size_t row_bytes = tensors[i]->size / (size_t)weights->rows;
        matrix.parts[i] = (struct part){tensors[i]->data + (size_t)first_row * row_bytes, row_bytes};
    }
    return xmemdup(&matrix, 1, sizeof matrix);
}

void stored_matrix_free(struct stored_matrix *matrix)
{
    if (matrix)
        free((void *)matrix->row_hashes);
    free(matrix);
}

static const uint8_t *row_in(const struct stored_matrix *matrix, int part, int row)
{
    return matrix->parts[part].data + (size_t)row * matrix->parts[part].row_bytes;
}

static void hash_row(const struct stored_matrix *matrix, int row)
{
    uint64_t hash = 0;
    for (int part = 0; part < matrix->part_count; part++)
        hash = 31 * hash + XXH3_64bits(row_in(matrix, part, row), matrix->parts[part].row_bytes);
    atomic_store_explicit(&matrix->row_hashes[row], hash, memory_order_relaxed);
}

static void read_row(const struct matrix_source *source, int row, struct matrix_row *out)
{
    const struct stored_matrix *matrix = source->context;
    if (matrix->paired_head) {
        int half = matrix->paired_head / 2, within = row % matrix->paired_head;
        row += 2 * (within % half) + within / half - within;
    }
    hash_row(matrix, row);
    out->row_scale = 1;
    if (matrix->weights.mlx.scales)
        mlx_unpack(&matrix->weights.mlx, row_in(matrix, CODES, row), row_in(matrix, SCALES, row),
                   row_in(matrix, BIASES, row), source->columns, out);
    else
        matrix->weights.tensor->type->unpack(row_in(matrix, CODES, row), source->columns, out);
}

static void release(const struct stored_matrix *matrix, int first, int count)
{
    for (int part = 0; part < matrix->part_count; part++)
        file_release_pages(row_in(matrix, part, first), (size_t)count * matrix->parts[part].row_bytes);
}

/* With paired heads this may drop a page that is still needed, which costs one more fault and nothing else. */
static void release_rows(const struct matrix_source *source, int first, int count)
{
    release(source->context, first, count);
}

struct matrix_source stored_matrix_source(const struct stored_matrix *matrix)
{
    return (struct matrix_source){
        .rows = matrix->rows,
        .columns = matrix->weights.columns,
        .layout = matrix->weights.mlx.scales ? MLX_LAYOUT : matrix->weights.tensor->type->layout,
        .read_row = read_row,
        .release_rows = release_rows,
        .context = matrix,
    };
}

uint64_t stored_matrix_finish(const struct stored_matrix *matrix)
{
    for (int row = 0; row < matrix->rows; row++)
        if (!matrix->row_hashes[row])
            hash_row(matrix, row);
    release(matrix, 0, matrix->rows);
    const char *type = matrix->weights.tensor->type->name;
    return XXH3_64bits_withSeed((const void *)matrix->row_hashes, (size_t)matrix->rows * sizeof(uint64_t),
                                XXH3_64bits(type, strlen(type)));
}
