#version 450
// OP_SELECT_KEYS: scores some of a row's groups, a team for each.
#include "common.glsl"
#include "key_groups.glsl"

shared vec4 queries[HEADS * KEY_SIZE / 4];

float score(uint64_t key)
{
    vec4 sums[HEADS];
    [[unroll]] for (int head = 0; head < HEADS; head++)
        sums[head] = vec4(0);
    for (int eighth = LANE; eighth < KEY_SIZE / 8; eighth += TEAM) {
        uvec4 words = Words4(key).at[eighth];
        vec4 low = widen_halves(words.xy), high = widen_halves(words.zw);
        [[unroll]] for (int head = 0; head < HEADS; head++) {
            int at = head * (KEY_SIZE / 4) + 2 * eighth;
            sums[head] = fma(queries[at + 1], high, fma(queries[at], low, sums[head]));
        }
    }
    float total = 0.0;
    [[unroll]] for (int head = 0; head < HEADS; head++)
        total += max(team_sum(sum_of(sums[head])), 0.0);
    return total;
}

void main()
{
    int index = args.first_row + GROUP_ID.y;
    row_entry row = Rows(args.keys.rows).at[index];
    int first = GROUP_ID.x * SCORED_GROUPS, end = min(first + SCORED_GROUPS, candidates_of(row));
    if (first >= end)
        return;
    for (int i = THREAD; i < HEADS * KEY_SIZE / 4; i += THREADS)
        queries[i] = get(args.queries, index * HEADS * KEY_SIZE + 4 * i);
    barrier();
    for (; first < end; first += THREADS / TEAM) {
        int group = first + THREAD / TEAM;
        float own = score(key_at(row, (min(group, end - 1) + 1) * KEY_GROUP - 1));
        if (LANE == 0 && group < end)
            OutFloats(args.scores.at).at[GROUP_ID.y * args.scores.stride + group] = own;
    }
}
