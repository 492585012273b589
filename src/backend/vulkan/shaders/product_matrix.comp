#version 450
// The product for many rows on cooperative matrices. A workgroup takes THREAD_ROWS rows against a panel in each slot.
#define SLOTS_ARE_BLOCKS false
#include "matrix.glsl"

Sums sums[DOWN * ACROSS];

void end_block(int line)
{
    load_scales(line);
    [[unroll]] for (int down = 0; down < DOWN; down++) {
        Sums row_scale;
        LOAD_BY_ROW(row_scale, row_scales, line);
        make_terms(down, line);
        [[unroll]] for (int across = 0; across < ACROSS; across++)
            [[unroll]] for (int e = 0; e < row_scale.length(); e++)
                sums[down * ACROSS + across][e] = fma(terms[across][e], row_scale[e], sums[down * ACROSS + across][e]);
    }
    clear_totals();
}

void take_chunk(int stretch, int chunk)
{
    stage_and_fetch(stretch, chunk);
    [[unroll]] for (int run = 0; run < RUNS; run++) {
        multiply_run(chunk, run);
        if (BLOCK == 32)
            end_block(run);
    }
}

// Rows of a tile need not lie together, so the sums leave through shared memory.
void deliver_quarter(tile own, int first_panel, int quarter)
{
    const int LINES = ROWS / 4, STRIDE = OUTPUT_COUNT + 4;
    int first = quarter * LINES;
    barrier();
    [[unroll]] for (int i = 0; i < LINES / MATRIX_N * ACROSS; i++) {
        int across = i % ACROSS, down = first % SUBGROUP_ROWS / MATRIX_N + i / ACROSS;
        if (SUBGROUP_ROWS == ROWS || first / SUBGROUP_ROWS * SUBGROUP_ROWS == first_row)
            STORE_PIECE(sums[down * ACROSS + across], i / ACROSS * MATRIX_N * STRIDE + first_output, STRIDE);
    }
    barrier();
    [[dont_unroll]] for (int team = THREAD / TEAM; team < LINES * SLOTS; team += THREADS / TEAM) {
        int line = team / SLOTS, slot = team % SLOTS;
        if (first_panel + slot < args.panel_count)
            deliver(own, first_panel + slot, first + line, stored_outputs(line * STRIDE + slot * PANEL));
    }
}

void main()
{
    ivec2 place = place_in_bands(ROWS);
    tile own = tile_at(place.x);
    if (own.rows <= 0)
        return;
    start_staging(own, place.y * SLOTS);
    first_row = int(gl_SubgroupID / SLOTS) * SUBGROUP_ROWS, first_output = int(gl_SubgroupID % SLOTS) * PANEL;
    clear_totals();
    [[unroll]] for (int piece = 0; piece < DOWN * ACROSS; piece++)
        sums[piece] = Sums(0);
    fetch_chunk(0, 0), fetch_stretch(0);
    for (int stretch = 0; stretch < stretch_count(); stretch++) {
        take_chunks(stretch);
        if (BLOCK > 32)
            end_block(0);
    }
    int first_panel = place.y * SLOTS;
    deliver_quarter(own, first_panel, 0), deliver_quarter(own, first_panel, 1);
    deliver_quarter(own, first_panel, 2), deliver_quarter(own, first_panel, 3);
}
