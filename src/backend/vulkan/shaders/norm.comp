#version 450
// RMS norms and LayerNorm. Each workgroup sums the squares of all that its columns need, so a row's workgroups share
// nothing.
#include "common.glsl"
#include "emit.glsl"
#include "history.glsl"

ARGUMENTS(norm_args);

uint64_t previous_row()
{
    row_entry row = Rows(args.rows).at[ROW];
    if (row.left == 0)
        return 0;
    span_entry span = Spans(args.from.spans).at[row.span];
    if (row.before == 0 && span.hidden != 0)
        return plus(span.hidden, args.hidden_first * 4);
    return history_row(args.from, span, row.turn - 1);
}

void main()
{
    uint64_t row =
        MODE == NORM_PREVIOUS_ROW ? previous_row() : plus(args.from.rows.at, ROW * args.from.rows.stride * 4);
    int width = args.to.floats.width, column = min(COLUMN, width - 4);
    vec4 x = get_or_zeros(row, column), weight = get(args.weight, column), squares = vec4(0);
    int sharers = MODE == NORM_ODD_GROUPS ? 1 : MODE == NORM_GROUPS ? TEAM : ROW_THREADS; // of one sum
    int first = sharers < ROW_THREADS ? column / args.group * args.group : 0;
    int step = 4 * sharers, end = row != 0 ? first + args.group : 0;
    float mean = 0.0;
    if (MODE == NORM_LAYER) {
        for (int i = 4 * THREAD; i < end; i += step)
            mean += sum_of(get(row, i));
        mean = workgroup_sum(mean) / float(width);
    }
    for (int i = first + 4 * THREAD % step; i < end; i += 4 * step) {
        vec4 others[4];
        [[unroll]] for (int k = 0; k < 4; k++)
            others[k] = get(row, min(i + k * step, end - 4)) - mean;
        [[unroll]] for (int k = 0; k < 4; k++)
            squares = i + k * step < end ? fma(others[k], others[k], squares) : squares;
    }
    float total = sum_of(squares);
    if (MODE != NORM_ODD_GROUPS)
        total = MODE == NORM_GROUPS ? team_sum(total) : workgroup_sum(total);
    x = (x - mean) * inverse_rms(total, args.group, args.epsilon) * weight;
    emit(args.to, args.bias != 0 ? x + get(args.bias, column) : x);
}
