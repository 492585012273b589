#version 450
// Merges a row's splits in ascending order, divides by the total, and applies any gate.
#include "common.glsl"
#include "emit.glsl"
#include "nibbles.glsl"
#include "pages.glsl"

ARGUMENTS(attend_finish_args);

const int LOADS = MODE == ATTEND_SPLIT ? 8 : 1; // in flight together

partial load_partial(int head, int split)
{
    uint64_t place = partial_at(args.partials, ROW, head, split);
    vec4 header = get(place, 0);
    return partial(header.x, header.y, get(place, PARTIAL_HEADER + COLUMN % VALUE_SIZE));
}

vec4 attended(row_entry row, int head)
{
    int count = MODE == ATTEND_SPLIT ? splits_of(args.keys, row).count : 1;
    partial sum = load_partial(head, 0);
    for (int split = 1; split < count; split += LOADS) {
        partial next[LOADS];
        [[unroll]] for (int k = 0; k < LOADS; k++)
            next[k] = load_partial(head, min(split + k, count - 1));
        [[unroll]] for (int k = 0; k < LOADS; k++)
            if (split + k < count)
                sum = merge(sum, next[k]);
    }
    if (args.sinks != 0)
        sum.total += exp(clamp(Floats(args.sinks).at[head] - sum.highest, -80.0, 64.0));
    return sum.values * (1.0 / sum.total);
}

void main()
{
    row_entry row = attending_row(args.keys, ROW);
    bool inside = row.left != 0 && COLUMN < args.to.floats.width;
    int head = COLUMN / VALUE_SIZE;
    vec4 x = inside ? attended(row, head) : vec4(0);
    if (KV_BITS == 4)
        x = spread_outliers(x);
    if (inside && args.gates.at != 0)
        x *= sigmoid(get(args.gates, ROW, COLUMN + (head + 1) * VALUE_SIZE));
    emit(args.to, x);
}
