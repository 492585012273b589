#include "backend/cpu/fp8_panel.h"

#include "base/half.h"

static uint32_t scale_word(const struct compact *form, const float *scales, int first, int end)
{
    if (form == &fp8_compacts[FP8_BLOCKS])
        return float_bits(scales[first / FP8_BLOCK]);
    uint32_t exponents = 0;
    for (int i = first; i < end; i += MX_BLOCK)
        exponents |= float_bits(scales[i / MX_BLOCK]) >> 23 << (i - first) / MX_BLOCK * 8;
    return exponents;
}

void fp8_pack_row(const struct compact *form, const struct matrix_row *row, int columns, uint8_t *panel, int lane)
{
    for (int first = 0; first < columns; first += FP8_SLAB) {
        int end = MIN(first + FP8_SLAB, columns);
        if (fp8_scale_bytes(form))
            put_word(panel, 0, lane, scale_word(form, row->scales, first, end));
        panel += fp8_scale_bytes(form);
        for (int i = first; i < end; i++, panel += PANEL)
            panel[lane] = row->fp8[i];
    }
}
