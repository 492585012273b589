/* Packs rows into the order that packing.h describes. Host code; any thread. */
#pragma once

#include "backend/cuda/packing.h"

/* The bytes of one tile with this many padded columns. */
size_t tile_bytes(enum layout_id layout, int padded_columns);

/* Writes rows 2 * pair and 2 * pair + 1 of a tile, and their two row scales. The rows are zero beyond their own
 * columns, scales included; a row of zero scales or values is padding. Float rows are overwritten. */
void pack_row_pair(uint8_t *tile, int pair, enum layout_id layout, int padded_columns, struct matrix_row rows[2],
                   float row_scales[2]);
