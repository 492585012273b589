/* FP8 panels (fp8_panel.h) to the floats that their layouts would hold, for any vector type. */
#pragma once

#include "backend/cpu/fp8_panel.h"
#include "backend/cpu/kernels/vector.h"

INLINE vec vec_round_to_bf16(vec x)
{
    ivec bits = vec_bits(x);
    return vec_from_bits((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

INLINE vec fp8_scale(enum fp8_form form, const uint8_t *slab, int column, int v)
{
    if (form == FP8_PLAIN)
        return vec_splat(1);
    ivec word = load_line(slab, 0, v);
    if (form == FP8_BLOCKS)
        return vec_from_bits(word) * 256.0f;
    /* The exponent 0 stands for a subnormal float. */
    return vec_from_bits(ivec_max((word >> column / MX_BLOCK * 8 & 255) << 23, vec_bits(vec_splat(0x1p-127f))));
}

INLINE vec fp8_weights(enum fp8_form form, const uint8_t *codes, vec scale)
{
    vec value = vec_load_e4m3(codes);
    if (form == FP8_PLAIN)
        return value;
    return form == FP8_BLOCKS ? vec_round_to_f16(value * scale) : vec_round_to_bf16(value * 256.0f * scale);
}

INLINE void widen_form(enum fp8_form form, const uint8_t *slab, int columns, float *out)
{
    const uint8_t *codes = slab + fp8_scale_bytes(&fp8_compacts[form]);
    for (int first = 0; first < columns; first += MX_BLOCK) {
        vec scales[PANEL_VECTORS];
        for (int v = 0; v < PANEL_VECTORS; v++)
            scales[v] = fp8_scale(form, slab, first, v);
        for (int i = first; i < MIN(first + MX_BLOCK, columns); i++, codes += PANEL, out += PANEL) {
            prefetch(codes + PREFETCH_DISTANCE, PANEL);
            UNROLLED (v, PANEL_VECTORS)
                vec_store(out + v * LANES, fp8_weights(form, codes + v * LANES, scales[v]));
        }
    }
}

/* out is [column][PANEL] */
static void widen_fp8(const struct compact *form, const uint8_t *slab, int columns, float *out)
{
    UNROLLED (constant, FP8_FORMS)
        if (form == &fp8_compacts[constant])
            widen_form((enum fp8_form)constant, slab, columns, out);
}
