/* AMX products for blocks of up to 64 columns, each of which is one tile multiply. The vector units finish one round
 * while the tile unit works on the next. */
#pragma once

#include "backend/cpu/kernels/amx_tiles.h"

enum { SUM_TILES = 4 };

struct slab {
    struct slab_scales scales;
    ivec codes[PANEL_VECTORS][SLAB_QUADS];
    uint8_t table[16];
};

/* 16 rows by two blocks. */
struct round {
    const struct input_slab *input;
    float *sums;
    int first_block, blocks;
    ivec (*results)[PANEL_VECTORS][TILE_ROWS]; /* by block */
};

INLINE void expand(struct layout coding, const uint8_t *bytes, int runs, struct slab *slab)
{
    for (int run = 0; run < runs; run++) {
        UNROLLED (v, PANEL_VECTORS) {
            UNROLLED (quad, run_columns(coding) / 4) {
                ivec codes = read_quad(coding, slab->table, run_lines(coding, bytes, run), quad, v);
                slab->codes[v][run * (run_columns(coding) / 4) + quad] =
                    (ivec)_mm512_sub_epi8((__m512i)codes, _mm512_set1_epi8((char)coding.zero));
            }
        }
    }
    share_with_tiles(slab);
}

#define MULTIPLY_BLOCK(sums, inputs, weights)                                                                          \
    do {                                                                                                               \
        int column = (round->first_block + tile / 2) * coding.block;                                                   \
        if (tile % 2 == 0)                                                                                             \
            _tile_loadd(inputs, round->input->codes + column, sizeof *round->input);                                   \
        _tile_loadd(weights, &slab->codes[tile % 2][column / 4], sizeof(ivec));                                        \
        MULTIPLY_TILES(sums, inputs, weights, coding.zero);                                                            \
    } while (0)

INLINE void fill_tile(struct layout coding, const struct slab *slab, const struct round *round, int tile)
{
    if (tile == 0)
        MULTIPLY_BLOCK(0, 4, 6);
    else if (tile == 1)
        MULTIPLY_BLOCK(1, 4, 7);
    else if (tile == 2)
        MULTIPLY_BLOCK(2, 5, 6);
    else
        MULTIPLY_BLOCK(3, 5, 7);
}

/* A quarter of a finished round's rows, from integers to floats. */
INLINE void finish_quarter(struct layout coding, const struct slab *restrict slab, const struct round *round,
                           int quarter)
{
    UNROLLED (i, TILE_ROWS / SUM_TILES) {
        int row = quarter * (TILE_ROWS / SUM_TILES) + i;
        const struct input_slab *input = round->input + row;
        UNROLLED (v, PANEL_VECTORS) {
            float *sums = round->sums + row * PANEL + v * LANES;
            vec sum = add_block(coding, &slab->scales, round->first_block, v, round->results[0][v][row], input,
                                vec_load(sums));
            if (round->blocks == 2)
                sum =
                    add_block(coding, &slab->scales, round->first_block + 1, v, round->results[1][v][row], input, sum);
            vec_store(sums, sum);
        }
    }
}

INLINE void run_round(struct layout coding, const struct slab *slab, const struct round *round,
                      const struct round *last)
{
    zero_sum_tiles();
    UNROLLED (tile, SUM_TILES) {
        fill_tile(coding, slab, round, tile);
        if (last->blocks)
            finish_quarter(coding, slab, last, tile);
    }
    _tile_stored(0, round->results[0][0], sizeof(ivec));
    _tile_stored(1, round->results[0][1], sizeof(ivec));
    _tile_stored(2, round->results[1][0], sizeof(ivec));
    _tile_stored(3, round->results[1][1], sizeof(ivec));
}

INLINE void multiply_slab(struct layout coding, const struct slab *slab, int blocks, const struct coded_product *p,
                          int index, const uint8_t *ahead)
{
    const struct input_slab *input = p->input + (size_t)index * p->input_stride;
    const float *destination = index ? NULL : p->destination;
    int rows = p->rows, round_rows = DIVIDE_UP(TILE_ROWS, MAX(DIVIDE_UP(blocks, 2), 1));
    ivec results[2][2][PANEL_VECTORS][TILE_ROWS];
    int rounds = MAX(DIVIDE_UP(rows, TILE_ROWS) * DIVIDE_UP(blocks, 2), 1), turn = 0;
    int ahead_lines = DIVIDE_UP(slab_bytes(coding) / CACHE_LINE, rounds);
    struct round last = {0};
    for (int row = 0; row < rows; row += TILE_ROWS) {
        for (int block = 0; block < blocks; block += 2, turn ^= 1) {
            struct round round = {input + row, p->sums + row * PANEL, block, MIN(blocks - block, 2), results[turn]};
            for (int line = 0; line < ahead_lines; line++, ahead += CACHE_LINE)
                prefetch(ahead, CACHE_LINE);
            for (int i = 0; destination && i < round_rows; i++)
                prefetch(destination + (size_t)(row + block / 2 * round_rows + i) * p->destination_stride, LINE_BYTES);
            run_round(coding, slab, &round, &last);
            last = round;
        }
    }
    for (int quarter = 0; quarter < SUM_TILES && last.blocks; quarter++)
        finish_quarter(coding, slab, &last, quarter);
}

INLINE void multiply_small_blocks(enum layout_id layout, const struct coded_product *p)
{
    struct layout coding = coding_of(layout);
    struct slab slab;
    read_table(layout, slab.table);
    memset(p->sums, 0, (size_t)ROUND_UP(p->rows, TILE_ROWS) * PANEL * sizeof(float));
    configure_tiles(coding.block, TILE_ROWS, TILE_ROWS);
    const uint8_t *bytes = p->panel;
    for (int i = 0; i * SLAB < p->columns; i++, bytes += slab_bytes(coding)) {
        int blocks = MIN(SLAB, p->columns - i * SLAB) / coding.block;
        read_scales(coding, true, bytes, blocks, &slab.scales);
        expand(coding, bytes, blocks * block_runs(coding), &slab);
        multiply_slab(coding, &slab, blocks, p, i, bytes + slab_bytes(coding));
    }
}
