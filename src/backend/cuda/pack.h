/* Packs rows into the order that packing.h describes. Host code; any thread. */
#pragma once

#include "backend/cuda/packing.h"

int fragment_form_of(const struct matrix_source *source);

/* The bytes of one tile with this many padded columns. */
size_t tile_bytes(int form, int padded_columns);

/* Writes rows 2 * pair and 2 * pair + 1 of a tile, and their two row scales. The rows are zero beyond their own
 * columns, scales included; a row of zero scales or values is padding. Float rows are overwritten. */
void pack_row_pair(uint8_t *tile, int pair, const struct matrix_source *like, int padded_columns,
                   struct matrix_row rows[2], float row_scales[2]);
