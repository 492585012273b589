#version 450
// The product for many rows that product_staged.comp does not suit. A thread keeps the sums of four outputs and a tile
// of rows through all the blocks. Nearby teams share their rows, and the workgroup its weights, through the cache.
#include "product.glsl"

void main()
{
    load_tables(args.grid);
    int team = THREAD / TEAM;
    ivec2 place = place_in_bands(TILED_TILES * TILE_ROWS);
    int panel = place.y * TILED_PANELS + team % TILED_PANELS, index = place.x * TILED_TILES + team / TILED_PANELS;
    if (panel >= args.panel_count || index >= args.tile_count)
        return;
    tile own = tile_at(index);
    if (own.rows <= 0)
        return;
    find_inputs(own);
    vec4 sums[THREAD_ROWS];
    [[unroll]] for (int i = 0; i < THREAD_ROWS; i++)
        sums[i] = vec4(0);
    for (int block = 0; block < block_count(); block++) {
        make_terms(panel_at(own, panel), block);
        [[unroll]] for (int i = 0; i < THREAD_ROWS; i++)
            sums[i] = fma(terms[i], vec4(term_scales[i]), sums[i]);
    }
    [[unroll]] for (int i = 0; i < THREAD_ROWS; i++)
        deliver(own, panel, i, sums[i]);
}
