#version 450
// Sorts the pairs of a row and an expert by expert, and lists them in tiles. Their order within an expert varies from
// run to run, and changes no result.
#include "common.glsl"

ARGUMENTS(sort_args);

OUTPUTS(Tiles, ivec4, 16); // the expert, the first place and the count

shared int counts[MAX_EXPERTS], places[MAX_EXPERTS], listed_tiles;

void main()
{
    for (int expert = THREAD; expert < args.experts; expert += THREADS)
        counts[expert] = 0;
    barrier();
    for (int pair = THREAD; pair < args.pairs; pair += THREADS)
        atomicAdd(counts[Ints(args.choices).at[pair]], 1);
    barrier();
    for (int expert = THREAD; expert < args.experts; expert += THREADS) {
        int place = 0, tile = 0;
        for (int earlier = 0; earlier < expert; earlier++)
            place += counts[earlier], tile += (counts[earlier] + TILE_ROWS - 1) / TILE_ROWS;
        places[expert] = place;
        for (int first = 0; first < counts[expert]; first += TILE_ROWS)
            Tiles(args.tiles).at[tile++] = ivec4(expert, place + first, min(counts[expert] - first, TILE_ROWS), 0);
        if (expert == args.experts - 1)
            listed_tiles = tile;
    }
    barrier();
    for (int tile = listed_tiles + THREAD; tile < args.tile_count; tile += THREADS)
        Tiles(args.tiles).at[tile] = ivec4(0);
    for (int pair = THREAD; pair < args.pairs; pair += THREADS)
        OutInts(args.order).at[atomicAdd(places[Ints(args.choices).at[pair]], 1)] = pair;
}
