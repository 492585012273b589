/* Panels: weights in the order that the CPU's kernels and a GPU's integer kernels both read. docs/cpu.md draws it.
 *
 * A panel is 32 outputs. A float panel is [column][32]. A coded panel is a list of blocks: 32 float16 scales, 32 mins
 * if the layout has them, lines of sub-scales, then `bits` lines for each run of 32 columns. A line is one 32-bit word
 * for each output, and a word's four bytes are four neighbouring columns: a quad. */
#pragma once

#include "backend/layout.h"

#ifdef __cplusplus
#define PANEL_INLINE __host__ __device__ static constexpr
#else
#define PANEL_INLINE static inline __attribute__((always_inline))
#endif

enum {
    PANEL = 32,
    LINE_BYTES = PANEL * 4,
    HALVES_BYTES = PANEL * 2,
    RUN = 32,
};

/* Then a block's scales are the bytes that hold bits 7 to 14 of their float16s. */
PANEL_INLINE bool has_short_scales(struct layout coding)
{
    return coding.scale_bits == 8;
}

/* Whether a sub-scale is the low nibble of a byte, and its sub-min the high one. */
PANEL_INLINE bool has_nibble_subs(struct layout coding)
{
    return coding.has_min && coding.sub_bits == 4;
}

PANEL_INLINE bool has_six_bit_subs(struct layout coding)
{
    return coding.has_min && coding.sub_bits == 6;
}

/* Sub-scales are a byte each. But sixteen 6-bit sub-scales and sub-mins share three lines: the last four are spread
 * over the top two bits of the other twelve. */
PANEL_INLINE int sub_scale_lines(struct layout coding)
{
    if (coding.group == coding.block)
        return 0;
    return has_six_bit_subs(coding) ? 3 : coding.block / coding.group / 4;
}

PANEL_INLINE int sub_scales_offset(struct layout coding)
{
    return coding.has_min ? 2 * HALVES_BYTES : has_short_scales(coding) ? PANEL : HALVES_BYTES;
}

PANEL_INLINE int codes_offset(struct layout coding)
{
    return sub_scales_offset(coding) + sub_scale_lines(coding) * LINE_BYTES;
}

PANEL_INLINE int run_columns(struct layout coding)
{
    return coding.block < RUN ? coding.block : RUN;
}

PANEL_INLINE int block_runs(struct layout coding)
{
    return coding.block < RUN ? 1 : coding.block / RUN;
}

/* Of a run's lines, with 8 bits each holds a quad, and with 2 four. Otherwise the first four hold the low nibbles of
 * two quads each, and the rest hold the quads' high bits side by side. */
PANEL_INLINE int run_bytes(struct layout coding)
{
    return coding.bits * run_columns(coding) * PANEL / 8;
}

PANEL_INLINE int block_bytes(struct layout coding)
{
    return codes_offset(coding) + block_runs(coding) * run_bytes(coding);
}
