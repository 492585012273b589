// Reads panels (backend/panel_format.h). A thread takes four neighbouring outputs, so a team takes a line in one load.
// `part` says which four, and each function's vector has one element for each.

const bool CODED = CODE_BLOCK != 0;
const int BLOCK = CODED ? CODE_BLOCK : FLOAT_BLOCK;
const int RUN = BLOCK < 32 ? BLOCK : 32;
const int RUN_LINES = CODE_BITS * RUN / 32;
const int GROUP = CODED ? CODE_GROUP : BLOCK;
// A weight's value is its signed byte less this.
const int BYTE_ZERO = HAS_TABLE != 0 ? 0 : CODE_BITS == 8 ? CODE_ZERO - 128 : CODE_ZERO;

shared uint code_table[16];
uint64_t grid;

void load_tables(uint64_t grid_address)
{
    grid = grid_address;
    if (HAS_TABLE == 0 || FORM_POINT_COLUMNS != 0)
        return;
    if (THREAD < 16)
        code_table[THREAD] = uint(table_entry(THREAD)) & 0xffu;
    barrier();
}

uvec4 line_at(uint64_t block, int offset, int line, int part)
{
    return Words4(plus(block, part * 16)).at[offset / 16 + line * TEAM];
}

#include "compact.glsl"

vec4 block_scales(uint64_t block, int part)
{
    if (SUBS_OFFSET != PANEL)
        return widen_halves(Words2(block).at[part]);
    uvec4 halves = (uvec4(signed_bytes(Ints(block).at[part])) & 0xffu) << 7;
    return widen_halves(halves.xz | halves.yw << 16);
}

vec4 block_mins(uint64_t block, int part)
{
    return widen_halves(Words2(block).at[TEAM + part]);
}

// The lines that hold the sub-scales and sub-mins of a group's run. Loading is apart from decoding, so that it can be
// done early.
struct sub_lines {
    uvec4 first, second, third;
};

const bool SIX_BIT_SUBS = HAS_MIN != 0 && SUB_BITS == 6;

sub_lines load_subs(uint64_t block, int group, int part)
{
    if (GROUP == BLOCK)
        return sub_lines(uvec4(0), uvec4(0), uvec4(0));
    if (HAS_GRID)
        return sub_lines(grid_sub_scales(block, group, part), uvec4(0), uvec4(0));
    if (!SIX_BIT_SUBS)
        return sub_lines(line_at(block, SUBS_OFFSET, group >> 2, part), uvec4(0), uvec4(0));
    return sub_lines(line_at(block, SUBS_OFFSET, 0, part), line_at(block, SUBS_OFFSET, 1, part),
                     line_at(block, SUBS_OFFSET, 2, part));
}

ivec4 sub_scales(sub_lines lines, int group)
{
    int first_bit = (group & 3) * 8;
    if (GROUP == BLOCK)
        return ivec4(1);
    if (HAS_GRID)
        return ivec4(lines.first);
    if (HAS_MIN == 0)
        return ivec4(lines.first << 24 - first_bit) >> 24;
    return ivec4((SIX_BIT_SUBS && group >= 4 ? lines.second : lines.first) >> first_bit & (SIX_BIT_SUBS ? 63u : 15u));
}

ivec4 sub_mins(sub_lines lines, int group)
{
    int first_bit = (group & 3) * 8;
    if (GROUP == BLOCK)
        return ivec4(1);
    if (!SIX_BIT_SUBS)
        return ivec4(lines.first >> first_bit + 4 & 15u);
    uvec4 later = lines.first >> 6 & 0x03030303u | lines.second >> 4 & 0x0c0c0c0cu | lines.third >> 2 & 0x30303030u;
    return ivec4((group < 4 ? lines.third : later) >> first_bit & 63u);
}

// The lines of a run that hold a quad's codes.
int low_line(int quad)
{
    return CODE_BITS == 8 ? quad : CODE_BITS == 2 ? quad / 4 : quad / 2;
}

int high_line(int quad)
{
    return CODE_BITS == 5 || CODE_BITS == 6 ? 4 + quad * (CODE_BITS - 4) / 8 : 0;
}

uint look_up(uint codes)
{
    return code_table[codes & 15u] | code_table[codes >> 8 & 15u] << 8 | code_table[codes >> 16 & 15u] << 16 |
           code_table[codes >> 24] << 24;
}

// Four columns as signed bytes.
uvec4 quad_bytes(uvec4 low, uvec4 high, int quad)
{
    if (CODE_BITS == 8)
        return low ^ 0x80808080u;
    if (CODE_BITS == 2)
        return low >> quad % 4 * 2 & 0x03030303u;
    uvec4 codes = low >> quad % 2 * 4 & 0x0f0f0f0fu;
    if (CODE_BITS == 5 || CODE_BITS == 6)
        codes |= (high >> quad * (CODE_BITS - 4) % 8 & (CODE_BITS == 5 ? 0x01010101u : 0x03030303u)) << 4;
    return HAS_TABLE != 0 ? uvec4(look_up(codes.x), look_up(codes.y), look_up(codes.z), look_up(codes.w)) : codes;
}

// The same, straight from a block in any form.
uvec4 load_quad(uint64_t block, int run, int quad, int part)
{
    if (HAS_GRID)
        return grid_quad(block, run, quad, part);
    if (IS_COMPACT)
        return quad_bytes(expanded_line(block, run, quad / 2, part), uvec4(0), quad);
    return quad_bytes(line_at(block, CODES_OFFSET, run * RUN_LINES + low_line(quad), part),
                      line_at(block, CODES_OFFSET, run * RUN_LINES + high_line(quad), part), quad);
}

// Column `first + column`, where the sum lies in the same run of 32 as `first`.
vec4 float_column(uint64_t panel, int first, int column, int part)
{
    if (FP8_FORM != 0)
        return fp8_column(panel, first, column, part);
    panel = plus(panel, first * CODE_BITS * 4);
    if (CODE_BITS == 32)
        return Vec4s(plus(panel, part * 16)).at[column * TEAM];
    uvec2 words = Words2(plus(panel, part * 8)).at[column * TEAM];
    if (IS_BF16 == 0)
        return widen_halves(words);
    return uintBitsToFloat(uvec4(words.x << 16, words.x & 0xffff0000u, words.y << 16, words.y & 0xffff0000u));
}
