/* Float panels in a form of FP8 (backend/compact.h). kernels/fp8.h widens them.
 *
 * A panel is [column][32] bytes. In a form with scales, a line stands before every 128 columns. An output's word there
 * is a float, or the four exponents. */
#pragma once

#include "backend/compact.h"
#include "backend/cpu/packed.h"
#include "base/alloc.h"

enum { FP8_SLAB = FP8_BLOCK };

INLINE size_t fp8_scale_bytes(const struct compact *form)
{
    return form == &fp8_compacts[FP8_PLAIN] ? 0 : LINE_BYTES;
}

INLINE size_t fp8_panel_bytes(const struct compact *form, int columns)
{
    return (size_t)columns * PANEL + (size_t)DIVIDE_UP(columns, FP8_SLAB) * fp8_scale_bytes(form);
}

void fp8_pack_row(const struct compact *form, const struct matrix_row *row, int columns, uint8_t *panel, int lane);
