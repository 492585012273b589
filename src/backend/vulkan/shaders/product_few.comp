#version 450
// The product for few rows, which memory bounds. A workgroup takes one panel and one tile of rows. Its teams share out
// the blocks, so that the whole panel is in flight at once, and then one team for each row adds the terms in order.
#include "product.glsl"

shared vec4 round_terms[ROUND_BLOCKS * THREAD_ROWS * TEAM];
shared float round_scales[ROUND_BLOCKS * THREAD_ROWS];

void main()
{
    tile own = tile_at(GROUP_ID.y);
    if (own.rows <= 0)
        return;
    load_tables(args.grid);
    find_inputs(own);
    uint64_t panel = panel_at(own, GROUP_ID.x);
    int team = THREAD / TEAM;
    vec4 sums = vec4(0);
    for (int first = 0; first < block_count(); first += ROUND_BLOCKS) {
        int count = min(ROUND_BLOCKS, block_count() - first);
        if (first != 0)
            barrier();
        for (int slot = team / SLICES; slot < count; slot += THREADS / TEAM / SLICES) {
            make_terms(panel, first + slot);
            if (team % SLICES != 0)
                continue;
            [[unroll]] for (int i = 0; i < THREAD_ROWS; i++) {
                round_terms[(slot * THREAD_ROWS + i) * TEAM + LANE] = terms[i];
                if (LANE == 0)
                    round_scales[slot * THREAD_ROWS + i] = term_scales[i];
            }
        }
        barrier();
        for (int at = team; team < THREAD_ROWS && at < count * THREAD_ROWS; at += THREAD_ROWS)
            sums = fma(round_terms[at * TEAM + LANE], vec4(round_scales[at]), sums);
    }
    deliver(own, GROUP_ID.x, team, sums);
}
