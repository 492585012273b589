/* Coded products on the AMX tile unit. */
#include "backend/cpu/kernels/amx_large_blocks.h"
#include "backend/cpu/kernels/amx_small_blocks.h"

enum { TILES_FROM_ROWS = 12 }; /* with fewer, VNNI keeps up with memory */

INLINE void multiply_panel(enum layout_id layout, const struct coded_product *p)
{
    if (coding_of(layout).block == SLAB)
        multiply_large_blocks(layout, p);
    else
        multiply_small_blocks(layout, p);
    _tile_release();
}

#include "backend/cpu/kernels/by_layout.h"

void amx_multiply(const struct coded_product *product)
{
    if (product->rows < TILES_FROM_ROWS)
        avx512_vnni_multiply(product);
    else
        multiply_coded(product);
}
