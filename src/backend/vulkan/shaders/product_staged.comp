#version 450
// The product for many rows by dot products. A workgroup takes THREAD_ROWS rows against a panel in each slot, so codes
// are expanded once for all those rows. A thread keeps the sums of four outputs and a tile of rows.
#define SLOTS_ARE_BLOCKS false
#include "dot.glsl"
#include "panels.glsl"
#include "tiles.glsl"

#include "stage.glsl"

#define FIRST_ROW int(gl_LocalInvocationIndex / (SLOTS * TEAM) * TILE_ROWS)
#define SLOT int(gl_LocalInvocationIndex / TEAM % SLOTS)
#define OUTPUT(k) (SLOT * PANEL + (k)*TEAM + int(gl_LocalInvocationIndex % TEAM))
#define BY_OUTPUT(type, array, line)                                                                                   \
    type(array[(line)*OUTPUT_COUNT + OUTPUT(0)], array[(line)*OUTPUT_COUNT + OUTPUT(1)],                               \
         array[(line)*OUTPUT_COUNT + OUTPUT(2)], array[(line)*OUTPUT_COUNT + OUTPUT(3)])

bool has_rows; // an expert's last tile is seldom full
ivec4 totals[TILE_ROWS];
vec4 sums[TILE_ROWS];
uvec4 weights[2 * 4];

uvec4 load_half(int four_words)
{
    int at = 4 * four_words;
    return uvec4(words[at], words[at + 1], words[at + 2], words[at + 3]);
}

void load_weights(int into, int place)
{
    [[unroll]] for (int k = 0; k < 4; k++)
        weights[4 * into + k] = load_half(OUTPUT(k) * (OUTPUT_STRIDE / 4) + place);
}

ivec4 add_half(ivec4 dots, int loaded, int row, int place)
{
    uvec4 x = load_half(ROWS_AT / 4 + (FIRST_ROW + row) * (ROW_STRIDE / 4) + place);
    [[unroll]] for (int quad = 0; quad < 4; quad++)
        [[unroll]] for (int k = 0; k < 4; k++)
            dots[k] += dot_bytes(weights[4 * loaded + k][quad], x[quad]);
    return dots;
}

// `line` is the run, where each has a scale.
void end_block(int line)
{
    vec4 own_scales = BY_OUTPUT(vec4, scales, line), own_mins = BY_OUTPUT(vec4, mins, line);
    if (HAS_SUB_MINS)
        load_weights(0, HALVES);
    [[unroll]] for (int row = 0; row < TILE_ROWS; row++) {
        int at = line * ROWS + FIRST_ROW + row, place = RUNS * ROW_RUN_WORDS / 4;
        vec4 min_total = HAS_SUB_MINS ? vec4(add_half(add_half(ivec4(0), 0, row, place + 2) * 256, 0, row, place))
                                      : vec4(row_sums[at]);
        vec4 term = vec4(totals[row]);
        if (BYTE_ZERO < 0) // integers under 2^24, so this is exact
            term += min_total * float(-BYTE_ZERO);
        term *= own_scales;
        if (HAS_MIN != 0)
            term = fma(-own_mins, min_total, term);
        sums[row] = fma(term, vec4(row_scales[at]), sums[row]);
        totals[row] = ivec4(0);
    }
}

void take_chunk(int stretch, int chunk)
{
    stage_and_fetch(stretch, chunk);
    if (!has_rows)
        return;
    const int SUMMED = GROUP == 16 ? 1 : 2; // halves under one sub-scale
    ivec4 chunk_subs = BY_OUTPUT(ivec4, subs, chunk);
    [[unroll]] for (int group = 0; group < HALVES / SUMMED; group++) {
        ivec4 factors = chunk_subs << 24 - 8 * group >> 24;
        [[unroll]] for (int h = 0; h < SUMMED; h++)
            load_weights(h, group * SUMMED + h);
        [[unroll]] for (int row = 0; row < TILE_ROWS; row++) {
            ivec4 dots = HAS_SUBS ? ivec4(0) : totals[row];
            [[unroll]] for (int h = 0; h < SUMMED; h++)
                dots = add_half(dots, h, row, row_place(group * SUMMED + h));
            totals[row] = HAS_SUBS ? totals[row] + factors * dots : dots;
        }
        if (BLOCK == 32)
            end_block(group);
    }
}

void main()
{
    ivec2 place = place_in_bands(ROWS);
    tile own = tile_at(place.x);
    if (own.rows <= 0)
        return;
    has_rows = FIRST_ROW < own.rows;
    start_staging(own, place.y * SLOTS);
    [[unroll]] for (int row = 0; row < TILE_ROWS; row++)
        totals[row] = ivec4(0), sums[row] = vec4(0);
    fetch_chunk(0, 0), fetch_stretch(0);
    for (int stretch = 0; stretch < stretch_count(); stretch++) {
        take_chunks(stretch);
        if (BLOCK > 32 && has_rows)
            end_block(0);
    }
    [[unroll]] for (int row = 0; row < TILE_ROWS; row++)
        if (place.y * SLOTS + SLOT < args.panel_count)
            deliver(own, place.y * SLOTS + SLOT, FIRST_ROW + row, sums[row]);
}
