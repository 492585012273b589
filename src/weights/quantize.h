/* Quantising float weights as they are read. The codes are the same on every machine. */
#pragma once

#include "backend/layout.h"

/* A source that gives `original`'s rows in a coded layout without a table, whose block divides the columns.
 * `original` outlives it. */
struct matrix_source quantized_source(const struct matrix_source *original, enum layout_id layout);
