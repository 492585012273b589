/* What all AMX products share. */
#pragma once

#include "backend/cpu/kernels/vector_x86.h"

#include "backend/cpu/kernels/coded_slab.h"

enum { TILE_ROWS = 16 };

/* Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights. Of the first six, the even and the odd ones each have a
 * number of rows. */
INLINE void configure_tiles(int columns, int even_rows, int odd_rows)
{
    struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {.palette = 1};
    _Static_assert(sizeof config == 64, "the layout that ldtilecfg reads");
    for (int tile = 0; tile < 8; tile++) {
        config.row_bytes[tile] = (uint16_t)(tile / 2 == 2 ? columns : LANES * 4);
        config.rows[tile] = (uint8_t)(tile / 2 == 3 ? columns / 4 : tile % 2 ? odd_rows : even_rows);
    }
    __asm__ volatile("ldtilecfg %0" : : "m"(config));
}

INLINE void zero_sum_tiles(void)
{
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
}

/* GCC's tile loads and stores do not say that they touch memory. */
INLINE void share_with_tiles(const void *memory)
{
    __asm__ volatile("" : : "r"(memory) : "memory");
}

/* Tile numbers must be literals, hence a macro. */
#define MULTIPLY_TILES(sums, inputs, weights, is_signed)                                                               \
    do {                                                                                                               \
        if (is_signed)                                                                                                 \
            _tile_dpbssd(sums, inputs, weights);                                                                       \
        else                                                                                                           \
            _tile_dpbsud(sums, inputs, weights);                                                                       \
    } while (0)
