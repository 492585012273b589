/* Coded products on the AMX tile unit.
 *
 * Reading a tile's sums out costs as much as making them, so a large block must be summed in one go. Its sub-scales
 * are therefore multiplied into the codes. Those products need two bytes, and go through the unit as two planes. */
#include "backend/cpu/kernels/vector_x86.h"

#include "backend/cpu/kernels/coded_slab.h"

enum {
    TILE_ROWS = 16,
    TILES_FROM_ROWS = 12, /* with fewer, VNNI keeps up with memory */
    STEPS = 4,            /* of 64 columns in a large block */
};

/* Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights. */
static void configure_tiles(int columns)
{
    struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {.palette = 1};
    _Static_assert(sizeof config == 64, "the layout that ldtilecfg reads");
    for (int tile = 0; tile < 8; tile++) {
        config.row_bytes[tile] = (uint16_t)(tile / 2 == 2 ? columns : LANES * 4);
        config.rows[tile] = (uint8_t)(tile / 2 == 3 ? columns / 4 : TILE_ROWS);
    }
    __asm__ volatile("ldtilecfg %0" : : "m"(config));
}

struct slab {
    struct slab_scales scales;
    ivec planes[2][PANEL_VECTORS][SLAB_QUADS]; /* low, then high */
    uint8_t table[16];
};

/* One round of the four sum tiles: 16 rows by one large block, or by two small ones. */
struct round {
    const struct input_slab *input;
    float *sums;
    int first_block, blocks;
    ivec (*results)[PANEL_VECTORS][TILE_ROWS]; /* by plane, or by small block */
};

/* With mins, codes and sub-scales are small and unsigned, and each octal digit of the sub-scale makes a plane. */
INLINE int high_plane_shift(struct coding coding)
{
    return coding.has_min ? 3 : 8;
}

INLINE void split_products(struct coding coding, ivec codes, ivec sub_scale, ivec *low, ivec *high)
{
    if (coding.has_min) {
        *low = (ivec)_mm512_mullo_epi16((__m512i)codes, (__m512i)(sub_scale & 0x00070007));
        *high = (ivec)_mm512_mullo_epi16((__m512i)codes, (__m512i)(sub_scale >> 3 & 0x00070007));
        return;
    }
    const __mmask64 odd_bytes = 0xaaaaaaaaaaaaaaaa;
    __m512i offset = _mm512_mullo_epi16((__m512i)sub_scale, _mm512_set1_epi16((short)coding.zero));
    __m512i even = _mm512_sub_epi16(_mm512_maddubs_epi16((__m512i)codes, (__m512i)(sub_scale & 0x00ff00ff)), offset);
    __m512i odd =
        _mm512_sub_epi16(_mm512_maddubs_epi16((__m512i)codes, _mm512_slli_epi16((__m512i)sub_scale, 8)), offset);
    __m512i swap = REPEAT_128(_mm_setr_epi32(0x02030001, 0x06070405, 0x0a0b0809, 0x0e0f0c0d));
    *low = (ivec)_mm512_mask_shuffle_epi8(even, odd_bytes, odd, swap);
    *high = (ivec)_mm512_mask_shuffle_epi8(odd, ~odd_bytes, even, swap);
}

INLINE void expand(struct coding coding, const uint8_t *bytes, int runs, struct slab *slab)
{
    for (int run = 0; run < runs; run++) {
        UNROLLED (v, PANEL_VECTORS) {
            UNROLLED (half, run_columns(coding) / 16) {
                ivec sub_scale = {0};
                if (coding.block == SLAB)
                    sub_scale =
                        slab->scales.sub_scales[run * (RUN / coding.group) + half * (RUN / coding.group - 1)][v];
                UNROLLED (i, 4) {
                    int quad = half * 4 + i, at = run * (run_columns(coding) / 4) + quad;
                    ivec codes = read_quad(coding, slab->table, run_lines(coding, bytes, run), quad, v);
                    if (coding.block == SLAB)
                        split_products(coding, codes, sub_scale, &slab->planes[0][v][at], &slab->planes[1][v][at]);
                    else
                        slab->planes[0][v][at] =
                            (ivec)_mm512_sub_epi8((__m512i)codes, _mm512_set1_epi8((char)coding.zero));
                }
            }
        }
    }
    __asm__ volatile("" : : "r"(slab) : "memory"); /* GCC's tile loads do not say that they read memory */
}

/* Tile numbers must be literals, hence the macros. */
#define MULTIPLY(sums, inputs, weights, quads, is_signed)                                                              \
    do {                                                                                                               \
        _tile_loadd(weights, quads, sizeof(ivec));                                                                     \
        if (is_signed)                                                                                                 \
            _tile_dpbssd(sums, inputs, weights);                                                                       \
        else                                                                                                           \
            _tile_dpbsud(sums, inputs, weights);                                                                       \
    } while (0)

/* Inputs are read once for a panel, and the streaming load leaves the L1 cache to the weights. */
#define LARGE_STEP(inputs)                                                                                             \
    do {                                                                                                               \
        _tile_stream_loadd(inputs, round->input->codes + step * 64, sizeof *round->input);                             \
        MULTIPLY(0, inputs, 6, &slab->planes[0][0][step * 16], false);                                                 \
        MULTIPLY(1, inputs, 7, &slab->planes[0][1][step * 16], false);                                                 \
        MULTIPLY(2, inputs, 6, &slab->planes[1][0][step * 16], coding.zero);                                           \
        MULTIPLY(3, inputs, 7, &slab->planes[1][1][step * 16], coding.zero);                                           \
    } while (0)

#define SMALL_STEP(sums, inputs, weights)                                                                              \
    do {                                                                                                               \
        int column = (round->first_block + step / 2) * coding.block;                                                   \
        if (step % 2 == 0)                                                                                             \
            _tile_loadd(inputs, round->input->codes + column, sizeof *round->input);                                   \
        MULTIPLY(sums, inputs, weights, &slab->planes[0][step % 2][column / 4], coding.zero);                          \
    } while (0)

INLINE void multiply_step(struct coding coding, const struct slab *slab, const struct round *round, int step)
{
    if (coding.block == SLAB && step % 2 == 0)
        LARGE_STEP(4);
    else if (coding.block == SLAB)
        LARGE_STEP(5);
    else if (step == 0)
        SMALL_STEP(0, 4, 6);
    else if (step == 1)
        SMALL_STEP(1, 4, 7);
    else if (step == 2)
        SMALL_STEP(2, 5, 6);
    else
        SMALL_STEP(3, 5, 7);
}

/* A quarter of a finished round's rows, from integers to floats. */
INLINE void finish_step(struct coding coding, const struct slab *restrict slab, const struct round *round, int step)
{
    UNROLLED (i, TILE_ROWS / STEPS) {
        int row = step * (TILE_ROWS / STEPS) + i;
        const struct input_slab *input = round->input + row;
        UNROLLED (v, PANEL_VECTORS) {
            float *sums = round->sums + row * PANEL + v * LANES;
            ivec first = round->results[0][v][row], second = round->results[1][v][row];
            if (coding.block == SLAB)
                first += second << high_plane_shift(coding);
            vec sum = add_block(coding, &slab->scales, round->first_block, v, first, input, vec_load(sums));
            if (coding.block < SLAB && round->blocks == 2)
                sum = add_block(coding, &slab->scales, round->first_block + 1, v, second, input, sum);
            vec_store(sums, sum);
        }
    }
}

/* The vector units finish one round while the tile unit works on the next. */
INLINE void run_round(struct coding coding, const struct slab *slab, const struct round *round,
                      const struct round *last)
{
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    UNROLLED (step, STEPS) {
        multiply_step(coding, slab, round, step);
        if (last->blocks)
            finish_step(coding, slab, last, step);
    }
    _tile_stored(0, round->results[0][0], sizeof(ivec));
    _tile_stored(1, round->results[0][1], sizeof(ivec));
    _tile_stored(2, round->results[1][0], sizeof(ivec));
    _tile_stored(3, round->results[1][1], sizeof(ivec));
}

INLINE void multiply_slab(struct coding coding, const struct slab *slab, int blocks, const struct input_slab *input,
                          int rows, float *sums, const uint8_t *ahead)
{
    ivec results[2][2][PANEL_VECTORS][TILE_ROWS];
    int rounds = MAX(DIVIDE_UP(rows, TILE_ROWS) * DIVIDE_UP(blocks, 2), 1), turn = 0;
    int ahead_lines = DIVIDE_UP(slab_bytes(coding) / CACHE_LINE, rounds);
    struct round last = {0};
    for (int row = 0; row < rows; row += TILE_ROWS) {
        for (int block = 0; block < blocks; block += 2, turn ^= 1) {
            struct round round = {input + row, sums + row * PANEL, block, MIN(blocks - block, 2), results[turn]};
            for (int line = 0; line < ahead_lines; line++, ahead += CACHE_LINE)
                prefetch(ahead, CACHE_LINE);
            run_round(coding, slab, &round, &last);
            last = round;
        }
    }
    for (int step = 0; step < STEPS && last.blocks; step++)
        finish_step(coding, slab, &last, step);
}

INLINE void multiply_panel(enum layout_id layout, const struct coded_product *p)
{
    struct coding coding = coding_of(layout);
    struct slab slab;
    read_table(layout, slab.table);
    memset(p->sums, 0, (size_t)ROUND_UP(p->rows, TILE_ROWS) * PANEL * sizeof(float));
    configure_tiles(coding.block == SLAB ? SLAB / STEPS : coding.block);
    const uint8_t *bytes = p->panel;
    for (int i = 0; i * SLAB < p->columns; i++, bytes += slab_bytes(coding)) {
        int blocks = coding.block == SLAB ? 1 : MIN(SLAB, p->columns - i * SLAB) / coding.block;
        read_scales(coding, true, bytes, blocks, &slab.scales);
        expand(coding, bytes, blocks * block_runs(coding), &slab);
        multiply_slab(coding, &slab, blocks, p->input + (size_t)i * p->input_stride, p->rows, p->sums,
                      bytes + slab_bytes(coding));
    }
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
