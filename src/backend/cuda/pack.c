#include "backend/cuda/pack.h"

#include <math.h>

#include "backend/compact.h"
#include "base/alloc.h"
#include "base/half.h"

enum { LANES = 32, PAIR_LANES = 4, STRIP_PAIRS = STRIP_ROWS / 2, TILE_STRIPS = TILE_ROWS / STRIP_ROWS };

/* One chunk of one row pair. */
struct piece {
    struct format format;
    uint32_t *words; /* the chunk */
    int pair;        /* within the strip */
    int column;      /* the chunk's first */
    const struct matrix_row *rows;
    const struct compact *fp8; /* or NULL */
    float scale_factors[2], min_factors[2];
};

int fragment_form_of(const struct matrix_source *source)
{
    if (!fp8_form_of(source))
        return source->layout;
    return source->compact == &fp8_compacts[FP8_MX] ? FRAGMENTS_MXFP8 : FRAGMENTS_FP8;
}

size_t tile_bytes(int form, int padded_columns)
{
    struct format f = format_of(form);
    return (size_t)(padded_columns / chunk_columns(f)) * TILE_STRIPS * (size_t)chunk_bytes(f);
}

/* The power of two that brings `largest` to just under 2^15. */
static float normalising_factor(float largest)
{
    int exponent = 15;
    if (largest > 0 && isfinite(largest))
        frexpf(largest, &exponent);
    return ldexpf(1, MIN(15 - exponent, 100));
}

static float float_value(const struct matrix_row *row, enum layout_id layout, int column)
{
    if (layout == LAYOUT_F32)
        return ((const float *)row->codes)[column];
    return bf16_to_float(((const uint16_t *)row->codes)[column]);
}

/* Float16 holds every bfloat16 weight down to 2^-31 of its row's largest. Float32 weights are rounded.
 * Returns the factor that it applied. */
static float narrow_row(struct matrix_row *row, enum layout_id layout, int columns)
{
    if (layout == LAYOUT_F16)
        return 1;
    uint32_t largest = 0;
    for (int i = 0; i < columns; i++)
        largest = MAX(largest, float_bits(float_value(row, layout, i)) & 0x7fffffff);
    float factor = normalising_factor(float_from_bits(largest));
    for (int i = 0; i < columns; i++) {
        uint16_t half = float_to_f16(float_value(row, layout, i) * factor);
        memcpy(row->codes + sizeof half * (size_t)i, &half, sizeof half);
    }
    return factor;
}

/* Sets the factors of one row, and returns the row scale that undoes them. */
static float normalise_scales(struct piece *p, int side, const struct layout *layout, int columns)
{
    float code_unit = p->format.table == TABLE_FP4 ? 0x1p-15f : side && odd_row_raised(p->format) ? 0x1p-20f : 0x1p-24f;
    float sub_range = p->format.scale_form == SCALES_SIX_BIT ? 64 : p->format.scale_form == SCALES_BYTES ? 128 : 1;
    float largest = 0;
    for (int block = 0; block < columns / layout->block; block++) {
        largest = MAX(largest, fabsf(p->rows[side].scales[block]));
        if (layout->has_min)
            largest = MAX(largest, fabsf(p->rows[side].mins[block]) * code_unit);
    }
    float factor = normalising_factor(largest * sub_range);
    p->scale_factors[side] = p->format.scale_form == SCALES_SIX_BIT ? factor * 64 : factor;
    p->min_factors[side] = p->scale_factors[side] * code_unit;
    return 1 / (factor * code_unit);
}

/* A lane's words lie in runs of `run`, so that a warp reads each run of all its lanes with one load. */
static uint32_t *lane_word(uint32_t *plane, int lane, int word, int run)
{
    return &plane[(word / run * LANES + lane) * run + word % run];
}

/* The codes of columns c and c + 1, one in each half. */
static uint32_t code_pair(const uint8_t *codes)
{
    return codes[0] | (uint32_t)codes[1] << 16;
}

static uint32_t fp4_pair(const uint8_t *codes, int n)
{
    return (code_pair(codes) & 0x70007) << fp4_size_position(n) | (code_pair(codes) >> 3 & 0x10001)
                                                                      << fp4_sign_position(n);
}

static void pack_low_nibbles(const struct piece *p, int t)
{
    const uint8_t *even = p->rows[0].codes + p->column + 2 * t, *odd = p->rows[1].codes + p->column + 2 * t;
    for (int step = 0; step < BLOCK_COLUMNS / 16; step++, even += 16, odd += 16) {
        uint32_t word;
        if (p->format.table == TABLE_FP4)
            word = fp4_pair(even, 0) | fp4_pair(odd, 1) | fp4_pair(even + 8, 2) | fp4_pair(odd + 8, 3);
        else if (p->format.table) /* nibbles select bytes, so they lie in the order of the values */
            word = even[0] | even[1] << 4 | odd[0] << 8 | odd[1] << 12 | even[8] << 16 | even[9] << 20 | odd[8] << 24 |
                   (uint32_t)odd[9] << 28;
        else
            word = (code_pair(even) & 0xf000f) | (code_pair(odd) & 0xf000f) << 4 |
                   (code_pair(even + 8) & 0xf000f) << 8 | (code_pair(odd + 8) & 0xf000f) << 12;
        *lane_word(p->words, PAIR_LANES * p->pair + t, step, 4) = word;
    }
}

static void pack_two_bits(const struct piece *p, int t)
{
    const uint8_t *even = p->rows[0].codes + p->column + 2 * t, *odd = p->rows[1].codes + p->column + 2 * t;
    for (int w = 0; w < BLOCK_COLUMNS / 32; w++) {
        uint32_t word = 0;
        for (int n = 0; n < 4; n++, even += 8, odd += 8)
            word |= (code_pair(even) | code_pair(odd) << 4) << (n % 2 * 8 + n / 2 * 2);
        *lane_word(p->words, PAIR_LANES * p->pair + t, w, 2) = word;
    }
}

static inline void pack_high_bits(const struct piece *p, int t, struct format f)
{
    const uint8_t *even = p->rows[0].codes + p->column + 2 * t, *odd = p->rows[1].codes + p->column + 2 * t;
    uint32_t *plane = p->words + low_plane_bytes(f) / 4;
    int high_bits = f.bits - 4;
    for (int w = 0; w < 4 * high_bits; w++) {
        uint32_t word = 0;
        for (int n = 0; n < 8 / high_bits; n++, even += 8, odd += 8)
            word |= ((code_pair(even) & 0xf000f0) >> 4 | (code_pair(odd) & 0xf000f0)) << high_bit_position(f, n);
        *lane_word(plane, PAIR_LANES * p->pair + t, w, high_bits) = word;
    }
}

static void pack_bytes(const struct piece *p, int t)
{
    const uint8_t *even = (p->fp8 ? p->rows[0].fp8 : p->rows[0].codes) + p->column + 2 * t;
    const uint8_t *odd = (p->fp8 ? p->rows[1].fp8 : p->rows[1].codes) + p->column + 2 * t;
    for (int n = 0; n < chunk_columns(p->format) / 8; n++, even += 8, odd += 8)
        *lane_word(p->words, PAIR_LANES * p->pair + t, n, 4) = code_pair(even) | code_pair(odd) << 8;
}

static void pack_halves(const struct piece *p, int t)
{
    for (int w = 0; w < chunk_columns(p->format) / 4; w++) {
        int column = p->column + w / 2 * 8 + 2 * t;
        memcpy(lane_word(p->words, PAIR_LANES * p->pair + t, w, 4), p->rows[w % 2].codes + 2 * (size_t)column, 4);
    }
}

static void pack_codes(const struct piece *p)
{
    for (int t = 0; t < PAIR_LANES; t++) {
        if (p->format.bits == 16)
            pack_halves(p, t);
        else if (p->format.bits == 8)
            pack_bytes(p, t);
        else if (p->format.bits == 2)
            pack_two_bits(p, t);
        else
            pack_low_nibbles(p, t);
        /* Constant widths let the compiler unroll. */
        if (p->format.bits == 5)
            pack_high_bits(p, t, format_of(LAYOUT_5_MIN_256));
        if (p->format.bits == 6)
            pack_high_bits(p, t, format_of(LAYOUT_6_ZERO_256));
    }
}

static uint32_t half_pair(float even, float odd)
{
    return float_to_f16(even) | (uint32_t)float_to_f16(odd) << 16;
}

static uint32_t scale_pair(const struct piece *p, int block)
{
    return half_pair(p->rows[0].scales[block] * p->scale_factors[0], p->rows[1].scales[block] * p->scale_factors[1]);
}

static uint32_t min_pair(const struct piece *p, int block)
{
    return half_pair(p->rows[0].mins[block] * p->min_factors[0], p->rows[1].mins[block] * p->min_factors[1]);
}

static void pack_six_bit_fields(const struct piece *p, int first_group, uint32_t *words)
{
    memset(words, 0, (size_t)(scale_words(p->format) - 2) * sizeof *words);
    for (int side = 0; side < 2; side++) {
        const struct matrix_row *row = &p->rows[side];
        uint32_t stream = 0;
        for (int group = first_group, bits = 0, w = 0; group < first_group + chunk_groups(p->format); group++) {
            stream |= ((uint32_t)(uint8_t)row->sub_scales[group] | (uint32_t)row->sub_mins[group] << 6) << bits;
            bits += 12;
            if (bits >= 16) {
                words[w++] |= (stream & 0xffff) << 16 * side;
                stream >>= 16;
                bits -= 16;
            }
        }
    }
}

static uint32_t fp8_scale_word(const struct piece *p, int side)
{
    const float *scales = p->rows[side].scales;
    if (p->fp8 != &fp8_compacts[FP8_MX])
        return float_bits(p->fp8 == &fp8_compacts[FP8_PLAIN] ? 1 : scales[p->column / FP8_BLOCK] * 256);
    /* A block of zeros may have any scale, which must stay finite. */
    uint32_t exponents = 0;
    for (int i = 0; i < FP8_BLOCK / MX_BLOCK; i++) {
        float scale = scales[p->column / MX_BLOCK + i] * (256 * p->scale_factors[side]);
        exponents |= MIN(float_bits(scale) >> 23, 254) << 8 * i;
    }
    return exponents;
}

static void pack_scales(const struct piece *p)
{
    struct format f = p->format;
    uint32_t *all = p->words + code_bytes(f) / 4, *words = all + p->pair * scale_words(f);
    int first_group = p->column / f.group, block = p->column / BLOCK_COLUMNS;
    if (is_fp8(f)) {
        words[0] = fp8_scale_word(p, 0), words[1] = fp8_scale_word(p, 1);
    } else if (f.scale_form == SCALES_SIX_BIT) {
        words[0] = scale_pair(p, block);
        words[1] = min_pair(p, block);
        pack_six_bit_fields(p, first_group, words + 2);
    } else if (f.scale_form == SCALES_BYTES) {
        all[STRIP_PAIRS * scale_words(f) + p->pair] = scale_pair(p, block);
        for (int i = 0; i < 2 * chunk_groups(f); i++)
            ((uint8_t *)words)[i] = (uint8_t)(p->rows[i % 2].sub_scales[first_group + i / 2] + 128);
    } else if (f.scale_form == SCALES_SHORT) {
        for (int group = first_group; group < first_group + chunk_groups(f); group += 2)
            *words++ = (scale_pair(p, group) & 0x7f807f80) >> 7 | (scale_pair(p, group + 1) & 0x7f807f80) << 1;
    } else if (f.scale_form != SCALES_NONE) {
        for (int group = first_group; group < first_group + chunk_groups(f); group++) {
            *words++ = scale_pair(p, group);
            if (f.scale_form == SCALES_WITH_MIN)
                *words++ = min_pair(p, group);
        }
    }
}

void pack_row_pair(uint8_t *tile, int pair, const struct matrix_source *like, int padded_columns,
                   struct matrix_row rows[2], float row_scales[2])
{
    enum layout_id layout = like->layout;
    struct piece p = {format_of(fragment_form_of(like)), .pair = pair % STRIP_PAIRS, .rows = rows,
                      .fp8 = fp8_form_of(like)};
    for (int side = 0; side < 2; side++)
        row_scales[side] =
            rows[side].row_scale *
            (layouts[layout].block ? normalise_scales(&p, side, &layouts[layout], padded_columns)
                                   : 1 / (p.scale_factors[side] = narrow_row(&rows[side], layout, padded_columns)));
    size_t bytes = (size_t)chunk_bytes(p.format);
    uint8_t *chunk = tile + (size_t)(pair / STRIP_PAIRS) * bytes;
    for (; p.column < padded_columns; p.column += chunk_columns(p.format), chunk += TILE_STRIPS * bytes) {
        p.words = (uint32_t *)chunk;
        pack_codes(&p);
        pack_scales(&p);
    }
}
