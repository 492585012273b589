#version 450
// Sorts the pairs of a row and an expert by expert, and lists them in tiles. Their order within an expert varies from
// run to run, and changes no result.
#include "common.glsl"

ARGUMENTS(sort_args);

OUTPUTS(Tiles, ivec4, 16); // the expert, the first place and the count

shared int counts[MAX_EXPERTS], places[MAX_EXPERTS], listed_tiles;

void list_tiles(Tiles tiles, int rows, int room)
{
    int shift = findLSB(rows);
    for (int expert = THREAD; expert < args.experts; expert += THREADS) {
        int place = 0, tile = 0;
        for (int earlier = 0; earlier < expert; earlier++)
            place += counts[earlier], tile += (counts[earlier] + rows - 1) >> shift;
        places[expert] = place;
        for (int first = 0; first < counts[expert]; first += rows)
            tiles.at[tile++] = ivec4(expert, place + first, min(counts[expert] - first, rows), 0);
        if (expert == args.experts - 1)
            listed_tiles = tile;
    }
    barrier();
    for (int tile = listed_tiles + THREAD; tile < room; tile += THREADS)
        tiles.at[tile] = ivec4(0);
    barrier();
}

void main()
{
    for (int expert = THREAD; expert < args.experts; expert += THREADS)
        counts[expert] = 0;
    barrier();
    for (int pair = THREAD; pair < args.pairs; pair += THREADS)
        atomicAdd(counts[Ints(args.choices).at[pair]], 1);
    barrier();
    list_tiles(Tiles(args.tiles[0]), args.tile_rows[0], args.tile_counts[0]);
    list_tiles(Tiles(args.tiles[1]), args.tile_rows[1], args.tile_counts[1]);
    for (int pair = THREAD; pair < args.pairs; pair += THREADS)
        OutInts(args.order).at[atomicAdd(places[Ints(args.choices).at[pair]], 1)] = pair;
}
