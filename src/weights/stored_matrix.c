#include "weights/stored_matrix.h"

#include <stdatomic.h>
#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/alloc.h"

struct stored_matrix {
    const struct tensor_type *type;
    const uint8_t *data;
    size_t row_bytes;
    int rows, columns, paired_head;
    _Atomic uint64_t *row_hashes; /* by stored row; 0 until it is read */
};

struct stored_matrix *stored_matrix_new(const struct tensor *tensor, int first_row, int rows, int paired_head)
{
    int columns = (int)tensor->shape[tensor->dimensions - 1];
    size_t row_bytes = (size_t)(columns / tensor->type->block_values) * (size_t)tensor->type->block_bytes;
    struct stored_matrix matrix = {
        .type = tensor->type,
        .data = tensor->data + (size_t)first_row * row_bytes,
        .row_bytes = row_bytes,
        .rows = rows,
        .columns = columns,
        .paired_head = paired_head,
        .row_hashes = xcalloc((size_t)rows, sizeof(uint64_t)),
    };
    return xmemdup(&matrix, 1, sizeof matrix);
}

void stored_matrix_free(struct stored_matrix *matrix)
{
    if (matrix)
        free((void *)matrix->row_hashes);
    free(matrix);
}

static const uint8_t *visit_row(const struct stored_matrix *matrix, int stored_row)
{
    const uint8_t *bytes = matrix->data + (size_t)stored_row * matrix->row_bytes;
    atomic_store_explicit(&matrix->row_hashes[stored_row], XXH3_64bits(bytes, matrix->row_bytes), memory_order_relaxed);
    return bytes;
}

static void read_row(const struct matrix_source *source, int row, struct matrix_row *out)
{
    const struct stored_matrix *matrix = source->context;
    if (matrix->paired_head) {
        int half = matrix->paired_head / 2, within = row % matrix->paired_head;
        row += 2 * (within % half) + within / half - within;
    }
    matrix->type->unpack(visit_row(matrix, row), matrix->columns, out);
}

/* With paired heads this may drop a page that is still needed, which costs one more fault and nothing else. */
static void release_rows(const struct matrix_source *source, int first, int count)
{
    const struct stored_matrix *matrix = source->context;
    file_release_pages(matrix->data + (size_t)first * matrix->row_bytes, (size_t)count * matrix->row_bytes);
}

struct matrix_source stored_matrix_source(const struct stored_matrix *matrix)
{
    return (struct matrix_source){
        .rows = matrix->rows,
        .columns = matrix->columns,
        .layout = matrix->type->layout,
        .read_row = read_row,
        .release_rows = release_rows,
        .context = matrix,
    };
}

uint64_t stored_matrix_finish(const struct stored_matrix *matrix)
{
    for (int row = 0; row < matrix->rows; row++)
        if (!matrix->row_hashes[row])
            visit_row(matrix, row);
    file_release_pages(matrix->data, (size_t)matrix->rows * matrix->row_bytes);
    return XXH3_64bits_withSeed((const void *)matrix->row_hashes, (size_t)matrix->rows * sizeof(uint64_t),
                                XXH3_64bits(matrix->type->name, strlen(matrix->type->name)));
}
