#version 450
// A scan's output norm and gate. DeltaNet gates after the norm, and Mamba-2 before it.
#include "common.glsl"
#include "emit.glsl"

ARGUMENTS(scan_finish_args);

vec4 before_norm(int column)
{
    vec4 x = get(args.scanned, ROW, column);
    return MODE == RULE_MAMBA ? x * silu(get(args.gates, ROW, column)) : x;
}

void main()
{
    int column = min(COLUMN, args.to.floats.width - 4), first = column / NORMED_COLUMNS * NORMED_COLUMNS;
    vec4 gate = get(args.gates, ROW, column), squares = vec4(0);
    vec4 weight = get(args.weight, MODE == RULE_MAMBA ? column : column - first);
    for (int i = 0; i < NORMED_COLUMNS; i += 4 * TEAM) {
        vec4 other = before_norm(first + i + 4 * LANE);
        squares = fma(other, other, squares);
    }
    vec4 x = before_norm(column) * inverse_rms(team_sum(sum_of(squares)), NORMED_COLUMNS, args.epsilon) * weight;
    emit(args.to, MODE == RULE_MAMBA ? x : x * (args.sigmoid_gate != 0 ? sigmoid(gate) : silu(gate)));
}
