/* Rows of a tensor, as a source that a back end can pack. */
#pragma once

#include "weights/mlx.h"

/* A tensor that has been checked to hold [rows, columns] weights which unpack. */
struct stored_weights {
    const struct tensor *tensor;
    int rows, columns;
    struct mlx_format mlx; /* has no scales unless the tensor is MLX's codes */
};

struct stored_matrix;

/* The tensors outlive the result.
 * When `paired_head` is not 0, the file interleaves the two halves of every run of so many rows; this undoes it. */
struct stored_matrix *stored_matrix_new(const struct stored_weights *weights, int first_row, int rows, int paired_head);
void stored_matrix_free(struct stored_matrix *matrix);

struct matrix_source stored_matrix_source(const struct stored_matrix *matrix);

/* Returns a hash of every stored byte, and takes them out of resident memory. Rows are hashed as they are read, while
 * they are in the processor's cache, so this costs little once a back end has read them all. */
uint64_t stored_matrix_finish(const struct stored_matrix *matrix);
