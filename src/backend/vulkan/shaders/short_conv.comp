#version 450
// OP_SHORT_CONV, once any gate has been applied to its input.
#include "common.glsl"
#include "emit.glsl"
#include "history.glsl"

ARGUMENTS(short_conv_args);

void main()
{
    row_entry row = Rows(args.rows).at[ROW];
    int width = args.to.floats.width;
    vec4 x = vec4(0);
    if (row.left != 0 && COLUMN < width) {
        span_entry span = Spans(args.from.spans).at[row.span];
        for (int tap = 0; tap < args.taps; tap++) {
            uint64_t earlier = history_row(args.from, span, row.turn - (args.taps - 1 - tap) * args.dilation);
            x = fma(get_or_zeros(earlier, COLUMN), get(args.weights, tap * width + COLUMN), x);
        }
        x = args.gates.at != 0 ? x * get(args.gates, ROW, COLUMN) : silu(x);
    }
    emit(args.to, x);
}
