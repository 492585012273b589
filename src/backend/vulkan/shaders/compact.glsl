// Reads the compact forms, for panels.glsl. backend/compact_format.h and backend/cpu/fp8_panel.h give their bytes.

const bool IS_COMPACT = FORM_SIZE_BITS != 0, HAS_GRID = FORM_POINT_COLUMNS != 0;
const int SIGNS_EVEN = 2, SIGNS_BY_POINT = 3, SIGNS_BY_RUN = 4, FP8_BLOCKS = 2, FP8_MX = 3;
const uint EACH_NIBBLE = 0x11111111u, EACH_BYTE = 0x01010101u;

// Without a grid: one of a run's four lines, as an ordinary panel has it.
uvec4 expanded_line(uint64_t block, int run, int line, int part)
{
    int first = run * FORM_SIZE_BITS;
    uvec4 sizes = uvec4(0);
    if (FORM_SIZE_BITS == 2)
        sizes = line_at(block, CODES_OFFSET, first + line / 2, part) >> line % 2 * 2 & 3 * EACH_NIBBLE;
    else if (line < 3)
        sizes = line_at(block, CODES_OFFSET, first + line, part) & 7 * EACH_NIBBLE;
    else
        [[unroll]] for (int bit = 0; bit < 3; bit++)
            sizes |= (line_at(block, CODES_OFFSET, first + bit, part) >> 3 & EACH_NIBBLE) << bit;
    return sizes + FORM_OFFSET * EACH_NIBBLE;
}

const int POINT_QUADS = FORM_POINT_COLUMNS == 8 ? 2 : 1, POINT_PAIRS = 32 / POINT_QUADS;
const int SIGNS_LINE = POINT_PAIRS * FORM_INDEX_BITS / 16;
const int SUBS_LINE = SIGNS_LINE + (FORM_SIGNS == SIGNS_BY_RUN ? 0 : FORM_SIGNS == SIGNS_BY_POINT ? 1 : 8);

uvec4 grid_line(uint64_t block, int line, int part)
{
    return line_at(block, 2 * PANEL, line, part);
}

uvec4 point_indices(uint64_t block, int point, int part)
{
    int pair = point >> 1, shift = (point & 1) * 16 + (pair & 1) * 8;
    uvec4 indices = grid_line(block, pair >> 1, part) >> shift & 255u;
    [[unroll]] for (int bit = 0; bit < FORM_INDEX_BITS - 8; bit++) {
        uvec4 high = grid_line(block, POINT_PAIRS / 2 + bit * (POINT_PAIRS / 16) + (pair >> 4), part);
        indices |= (high >> shift + (pair >> 1 & 7) & 1u) << 8 + bit;
    }
    return indices;
}

// A byte of ones for each negated column.
uvec4 negated_columns(uint64_t block, int run, int quad, int part)
{
    if (FORM_SIGNS == SIGNS_BY_RUN)
        return 0u - (grid_line(block, SUBS_LINE, part) >> 4 * run + 3 & 1u);
    if (FORM_SIGNS == SIGNS_BY_POINT)
        return 0u - (grid_line(block, SIGNS_LINE, part) >> 4 * run + quad / 2 & 1u);
    uvec4 signs = grid_line(block, SIGNS_LINE + run, part) >> quad / 2;
    if (FORM_SIGNS == SIGNS_EVEN && quad % 2 != 0)
        signs = signs & 0x01111111u | uvec4(bitCount(signs & 0x01111111u)) << 28;
    return (signs >> quad % 2 * 4 & EACH_BYTE) * 255u;
}

// For each quad of each point, the grid has its four signed bytes, and then those of its negated codes.
uvec4 grid_quad(uint64_t block, int run, int quad, int part)
{
    uvec4 indices = point_indices(block, run * (8 / POINT_QUADS) + quad / POINT_QUADS, part);
    uvec4 negated = negated_columns(block, run, quad, part), bytes;
    [[unroll]] for (int i = 0; i < 4; i++) {
        uvec2 both = Words2(grid).at[indices[i] * POINT_QUADS + quad % POINT_QUADS];
        bytes[i] = both.x & ~negated[i] | both.y & negated[i];
    }
    return bytes;
}

uvec4 grid_sub_scales(uint64_t block, int group, int part)
{
    int run = group * GROUP / 32, own = FORM_RUN_SUBS == 2 ? group & 1 : 0;
    uvec4 halved;
    if (FORM_SIGNS == SIGNS_EVEN && own == 0)
        halved = grid_line(block, SIGNS_LINE + run, part) >> 28;
    else
        halved = grid_line(block, SUBS_LINE + own - (FORM_SIGNS == SIGNS_EVEN ? 1 : 0), part) >> 4 * run;
    return (halved & (FORM_SIGNS == SIGNS_BY_RUN ? 7u : 15u)) * 2u + 1u;
}

// Adding a number 2^13 times as large leaves float16's bits, and rounds to even.
vec4 round_to_halves(vec4 x)
{
    vec4 large = uintBitsToFloat(max(floatBitsToUint(x) & 0x7f800000u, 113u << 23) + (13u << 23 | 1u << 22));
    return x + large - large;
}

vec4 fp8_column(uint64_t panel, int first, int column, int part)
{
    const int SCALE_BYTES = FP8_FORM >= FP8_BLOCKS ? 4 * PANEL : 0;
    uint64_t slab = plus(panel, (first >> 7) * (128 * PANEL + SCALE_BYTES));
    uint word = Ints(plus(slab, SCALE_BYTES + (first & 127) * PANEL + part * 4)).at[column * TEAM];
    uvec2 pairs = uvec2(word, word >> 8) & 0x00ff00ffu;
    vec4 values = widen_halves((pairs & 0x00800080u) << 8 | (pairs & 0x007f007fu) << 7).xzyw; // the codes / 256
    if (FP8_FORM < FP8_BLOCKS)
        return values;
    uvec4 scales = line_at(slab, 0, 0, part);
    if (FP8_FORM == FP8_BLOCKS)
        return round_to_halves(values * (uintBitsToFloat(scales) * 256.0));
    // Vulkan need not keep float32's subnormal numbers, so the scale 2^-127 is read as 0.
    return values * 256.0 * uintBitsToFloat((scales >> (first >> 5 & 3) * 8 & 255u) << 23);
}
