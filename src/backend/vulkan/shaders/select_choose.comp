#version 450
// OP_SELECT_KEYS: lists a row's best groups in ascending order. Ties go to the earlier.
#include "common.glsl"
#include "key_groups.glsl"

shared int counts[THREADS]; // for each value of a byte
shared ivec2 found, owned[THREADS];

// Scores are never negative, so their bits are in their order.
uint bits_of(int group)
{
    return floatBitsToUint(get_one(args.scores, GROUP_ID.x, group));
}

// Finds the lowest score that is kept, a byte at a time. `wanted` ends as how many of those that equal it are.
uint lowest_kept(int candidates, inout int wanted)
{
    uint lowest = 0, known = 0;
    for (int shift = 24; shift >= 0; known |= 255u << shift, shift -= 8) {
        counts[THREAD] = 0;
        barrier();
        for (int group = THREAD; group < candidates; group += THREADS)
            if ((bits_of(group) & known) == lowest)
                atomicAdd(counts[bits_of(group) >> shift & 255u], 1);
        barrier();
        int higher = 0;
        for (int digit = THREAD + 1; digit < THREADS; digit++)
            higher += counts[digit];
        if (higher < wanted && wanted <= higher + counts[THREAD])
            found = ivec2(THREAD, wanted - higher);
        barrier();
        lowest |= uint(found.x) << shift, wanted = found.y;
    }
    return lowest;
}

void main()
{
    int index = args.first_row + GROUP_ID.x, candidates = candidates_of(Rows(args.keys.rows).at[index]);
    if (candidates == 0)
        return;
    int ties = CHOSEN_GROUPS, share = (candidates + THREADS - 1) / THREADS;
    uint lowest = lowest_kept(candidates, ties);
    int first = THREAD * share, end = min(first + share, candidates);
    ivec2 own = ivec2(0), before = ivec2(0); // groups above the lowest, and those that equal it
    for (int group = first; group < end; group++)
        own += ivec2(bits_of(group) > lowest, bits_of(group) == lowest);
    owned[THREAD] = own;
    barrier();
    for (int thread = 0; first < end && thread < THREAD; thread++)
        before += owned[thread];
    int place = index * args.chosen.stride + before.x + min(before.y, ties);
    for (int group = first; group < end; group++)
        if (bits_of(group) > lowest || (bits_of(group) == lowest && before.y++ < ties))
            OutInts(args.chosen.at).at[place++] = group;
}
