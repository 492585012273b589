/* Activations to int8, for any vector type. */
#pragma once

#include "backend/cpu/kernels/vector.h"
#include "base/half.h"

/* Returns the scale. Magnitudes are compared as integers, so that a NaN reaches it. */
INLINE float quantize_block(const float *x, int count, int8_t *codes)
{
    ivec magnitudes = {0};
    for (int i = 0; i < count; i += LANES)
        magnitudes = ivec_max(magnitudes, vec_bits(vec_load(x + i)) & 0x7fffffff);
    float largest = float_from_bits(ivec_highest(magnitudes));
    vec inverse = vec_splat(largest > 0x1p-100f ? 127 / largest : 0);
    for (int i = 0; i < count; i += LANES)
        ivec_store_low_bytes(codes + i, vec_bits(vec_fma(vec_load(x + i), inverse, vec_splat(ROUNDING_BIAS))));
    return largest / 127;
}

static float to_bytes(int8_t *out, const float *x, int count)
{
    return quantize_block(x, count, out);
}

static void widen_nibbles(uint8_t *out, const uint8_t *bytes, int shift, int count)
{
    for (int i = 0; i < count; i += 4 * LANES) {
        ivec levels = ivec_look_up(code_tables[TABLE_NONLINEAR], ivec_load(bytes + i) >> shift & 0x0f0f0f0f);
        memcpy(out + i, &levels, sizeof levels);
    }
}

/* Of the first two codes of each quad, and of the last two. */
struct half_sums {
    int first, second;
};

INLINE struct half_sums sum_group(const int8_t *codes, int count)
{
    const uint64_t even_bytes = 0x00ff00ff00ff00ff;
    uint64_t pairs = 0;
    UNROLLED (word, count / 8) {
        uint64_t raised; /* each code plus 128, so that no sum borrows from its neighbour */
        memcpy(&raised, codes + word * 8, sizeof raised);
        raised ^= 0x8080808080808080;
        pairs += (raised & even_bytes) + (raised >> 8 & even_bytes);
    }
    pairs += pairs >> 32;
    return (struct half_sums){(int)(pairs & 0xffff) - count * 64, (int)(pairs >> 16 & 0xffff) - count * 64};
}

INLINE int32_t int16_pair(int low, int high)
{
    return (int32_t)(((uint32_t)low & 0xffff) | (uint32_t)high << 16);
}

INLINE void sum_groups(struct layout coding, bool narrow_sums, int count, struct input_slab *slab)
{
    int totals[MAX_GROUPS] = {0};
    /* Narrow sums take 8-bit codes a nibble at a time, and the zero belongs to the high one. */
    int narrow_zero = coding.zero == 128 ? 8 : coding.zero;
    int size = coding.has_min ? coding.group : MIN(coding.group, RUN); /* each run makes up for its own zero */
    for (int group = 0; group < count / size; group++) {
        struct half_sums sums = sum_group(slab->codes + group * size, size);
        totals[group] = sums.first + sums.second;
        if (coding.has_min)
            slab->parts[group].sum = totals[group];
        else if (narrow_sums)
            slab->parts[group].sum = int16_pair(-narrow_zero * sums.first, -narrow_zero * sums.second);
        else
            slab->parts[group].sum = -coding.zero * totals[group];
    }
    if (coding.has_min && coding.block == SLAB)
        for (int pair = 0; pair < SLAB / coding.group / 2; pair++)
            slab->parts[pair].sum = int16_pair(totals[pair / 2 * 4 + pair % 2], totals[pair / 2 * 4 + pair % 2 + 2]);
}

INLINE void quantize_row(struct layout coding, bool narrow_sums, const float *x, int count, struct input_slab *out,
                         size_t out_stride)
{
    for (int first = 0; first < count; first += SLAB, out += out_stride) {
        int columns = MIN(SLAB, count - first);
        for (int i = 0; i < columns; i += coding.block)
            out->parts[i / coding.block].scale = quantize_block(x + first + i, coding.block, out->codes + i);
        sum_groups(coding, narrow_sums, columns, out);
    }
}

static void quantize(enum layout_id layout, bool narrow_sums, const float *x, int count, struct input_slab *out,
                     size_t out_stride)
{
#define QUANTIZE_CASE(id, ...)                                                                                         \
    if (layout == (id))                                                                                                \
        quantize_row(coding_of(id), narrow_sums, x, count, out, out_stride);
    CODED_LAYOUTS(QUANTIZE_CASE)
}
