#include "backend/cpu/compact_panel.h"

#include <pthread.h>

enum { MAX_WORDS = 27 };

/* Eight codes as an ordinary line holds them. */
static inline uint32_t nibbles(const uint8_t *codes)
{
    return load_word(codes) | load_word(codes + 4) << 4;
}

static void pack_sizes(const struct compact *form, const uint8_t *codes, uint8_t *lines, int lane)
{
    uint32_t sizes[4];
    for (int i = 0; i < 4; i++)
        sizes[i] = nibbles(codes + 8 * i) - (uint32_t)form->offset * EACH_NIBBLE;
    for (int line = 0; line < form->size_bits; line++)
        put_word(lines, line, lane,
                 form->size_bits == 2 ? sizes[2 * line] | sizes[2 * line + 1] << 2
                                      : sizes[line] | (sizes[3] >> line & EACH_NIBBLE) << 3);
}

static void add_indices(const struct compact *form, const uint16_t *points, uint32_t *words)
{
    for (int pair = 0; pair < point_pairs(form); pair++) {
        uint32_t indices = load_word(points + 2 * pair);
        words[pair / 2] |= (indices & 0x00ff00ff) << pair % 2 * 8;
        for (int bit = 0; bit < form->index_bits - 8; bit++)
            words[high_index_line(form, bit, pair)] |= (indices >> (8 + bit) & 0x00010001) << high_index_shift(pair);
    }
}

/* Every form with signs has an offset of 8 or more, so a code under 8 is negated. */
static void add_signs_and_subs(const struct compact *form, const uint8_t *codes, const int8_t *sub_scales, int group,
                               int run, uint32_t *signs)
{
    uint32_t negated = 0, *subs = signs + compact_sign_words(form);
    for (int i = 0; i < 4; i++)
        negated |= (~nibbles(codes + run * RUN + 8 * i) >> 3 & EACH_NIBBLE) << i;
    if (form->signs == SIGNS_BY_POINT)
        *signs |= (negated & 15) << 4 * run;
    else if (form->signs != SIGNS_BY_RUN)
        signs[run] = negated;
    for (int i = 0; i < form->run_subs; i++) {
        uint32_t sub = (uint32_t)sub_scales[run * RUN / group + i] / 2;
        if (form->signs == SIGNS_EVEN && i == 0)
            signs[run] = (negated & 0x0fffffff) | sub << 28;
        else
            *subs++ |= (sub | (form->signs == SIGNS_BY_RUN ? negated & 8 : 0)) << 4 * run;
    }
}

void compact_pack_block(const struct compact *form, struct layout coding, const struct matrix_row *row, int column,
                        uint8_t *block, int lane)
{
    const uint8_t *codes = row->codes + column;
    if (!form->grid) {
        for (int run = 0; run < block_runs(coding); run++)
            pack_sizes(form, codes + run * RUN, block + codes_offset(coding) + run * form->size_bits * LINE_BYTES,
                       lane);
        return;
    }
    uint32_t words[MAX_WORDS] = {0};
    assert(compact_words(form) <= MAX_WORDS);
    add_indices(form, row->points + column / form->point_columns, words);
    for (int run = 0; run < SLAB / RUN; run++)
        add_signs_and_subs(form, codes, row->sub_scales + column / coding.group, coding.group, run,
                           words + compact_index_words(form));
    for (int line = 0; line < compact_words(form); line++)
        put_word(block + HALVES_BYTES, line, lane, words[line]);
}

static struct shuffled_grid shuffled_grids[COMPACT_COUNT];

static uint16_t shuffle_point(const struct compact *form, int point)
{
    /* The bit to which each column's size goes. */
    static const int of_eight[] = {0, 8, 2, 10, 4, 12, 6, 14}, of_four[] = {0, 8, 4, 12};
    int shuffled = 0;
    for (int i = 0; i < form->point_columns; i++) {
        int size = form->grid[point] >> i * form->size_bits & ((1 << form->size_bits) - 1);
        shuffled |= size << (form->point_columns == 8 ? of_eight[i] : of_four[i % 4]);
    }
    return (uint16_t)shuffled;
}

static void shuffle_grids(void)
{
    for (const struct compact *form = compacts; form < compacts + COMPACT_COUNT; form++) {
        struct shuffled_grid *grid = &shuffled_grids[form - compacts];
        for (int point = 0; form->grid && point < 1 << form->index_bits; point++) {
            grid->points[point] = shuffle_point(form, point);
            grid->bytes[0][point] = (uint8_t)grid->points[point];
            grid->bytes[1][point] = (uint8_t)(grid->points[point] >> 8);
        }
    }
}

const struct shuffled_grid *compact_shuffled_grid(const struct compact *form)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, shuffle_grids);
    return &shuffled_grids[form - compacts];
}
