/* Coded products on the AMX tile unit. */
#include "backend/cpu/kernels/amx_few_rows.h"
#include "backend/cpu/kernels/amx_many_rows.h"
#include "backend/cpu/kernels/amx_small_blocks.h"

/* With fewer, VNNI keeps up with memory as well as tiles do. */
enum { LARGE_BLOCKS_FROM_ROWS = 7, SMALL_BLOCKS_FROM_ROWS = 12 };
_Static_assert((int)MAX_COMPACT_ROWS < (int)LARGE_BLOCKS_FROM_ROWS, "tiles read only ordinary panels");

INLINE void multiply_panels(enum layout_id layout, const struct coded_product *p)
{
    struct layout coding = coding_of(layout);
    if (coding.block == SLAB && p->rows <= TILE_ROWS) {
        multiply_few_rows(layout, 1, p);
    } else if (coding.block == SLAB && p->rows <= ROUND_ROWS) {
        multiply_few_rows(layout, 2, p);
    } else {
        for (int i = 0; i < p->panels; i++) {
            struct coded_product one = one_panel(coding, *p, i);
            if (coding.block == SLAB)
                multiply_many_rows(layout, &one);
            else
                multiply_small_blocks(layout, &one);
        }
    }
    _tile_release();
}

#include "backend/cpu/kernels/by_layout.h"

void amx_multiply(const struct coded_product *product)
{
    if (product->rows < (layouts[product->layout].block == SLAB ? LARGE_BLOCKS_FROM_ROWS : SMALL_BLOCKS_FROM_ROWS))
        avx512_vnni_multiply(product);
    else
        multiply_coded(product);
}
