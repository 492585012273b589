#version 450
// The ops in which each result needs only a few values. backend/graph.h defines them.
#include "common.glsl"
#include "emit.glsl"

ARGUMENTS(elements_args);

// As in backend/activation.h
const int SWIGLU = 1, SQUARED_RELU = 2, TANH_GELU = 3, GEGLU = 4, CLAMPED_SWIGLU = 5, EXACT_GELU = 7;

// The CPU's fit to the logarithm of the normal distribution's tail (backend/cpu/kernels/gelu.h).
vec4 exact_gelu(vec4 x)
{
    const float series[] = {-0.000507637353, 0.00551321493, -0.0368790438, -0.318109351, -0.797912875, -0.693146555};
    vec4 size = min(abs(x), 6.0), tail = vec4(2.01351092e-05);
    [[unroll]] for (int i = 0; i < series.length(); i++)
        tail = fma(tail, size, vec4(series[i]));
    return fma(-size, exp(tail), max(x, 0.0));
}

vec4 activate(vec4 gate, vec4 up)
{
    if (ACTIVATION == SQUARED_RELU)
        return max(gate, 0.0) * max(gate, 0.0);
    if (ACTIVATION == TANH_GELU || ACTIVATION == GEGLU)
        return gate * sigmoid(gate * (1.59576912 + 0.044715 * 1.59576912 * gate * gate)) * up;
    if (ACTIVATION == CLAMPED_SWIGLU)
        return min(gate, 7.0) * sigmoid(1.702 * min(gate, 7.0)) * (clamp(up, -7.0, 7.0) + 1.0);
    return ACTIVATION == EXACT_GELU ? exact_gelu(gate) : silu(gate) * up;
}

vec4 second_or_ones()
{
    return args.second.at != 0 ? get(args.second, ROW, COLUMN) : vec4(1);
}

vec4 combine(vec4 x)
{
    Floats weights = Floats(plus(args.vector, ROW * (args.count + 1) * 4));
    for (int rank = 0; rank < args.count; rank++)
        x = fma(get(args.first, ROW * args.count + rank, COLUMN), vec4(weights.at[rank]), x);
    return args.second.at != 0 ? fma(get(args.second, ROW, COLUMN), vec4(weights.at[args.count]), x) : x;
}

vec4 mix_streams()
{
    vec4 x = vec4(0);
    for (int column = COLUMN; column < args.first.width; column += args.to.floats.width)
        x = fma(sigmoid(get(args.first, ROW, column)), get(args.second, ROW, column), x);
    return x;
}

vec4 add_to_streams(vec4 x)
{
    float gate = args.second.at != 0 ? 2.0 * sigmoid(get_one(args.second, ROW, COLUMN / args.first.width)) : 1.0;
    return fma(get(args.first, ROW, COLUMN % args.first.width), vec4(gate), x);
}

vec4 span_conv(vec4 x)
{
    int width = args.first.width, taps = min(args.count, Rows(args.rows).at[ROW].before + 1);
    for (int tap = 0; tap < taps; tap++) {
        float coefficient = get_one(args.second, ROW, (tap * width + COLUMN) / args.group);
        x = fma(get(args.vector, tap * width + COLUMN) + coefficient, get(args.first, ROW - tap, COLUMN), x);
    }
    return x;
}

// `first` is the table of token types, and `second` that of positions.
vec4 add_positions(vec4 x)
{
    row_entry row = Rows(args.rows).at[ROW];
    if (args.first.at != 0)
        x += get(args.first, row.token_type, COLUMN);
    return args.second.at != 0 ? x + get(args.second, row.position, COLUMN) : x;
}

// The table is stretched over the image, as backend/patch_grid.h says.
vec4 add_grid_positions(vec4 x)
{
    row_entry row = Rows(args.rows).at[ROW], last_row = Rows(args.rows).at[ROW + max(row.left - 1, 0)];
    ivec2 scaled = ivec2(row.rope[0], row.rope[1]) * (args.count - 1);
    ivec2 last = max(ivec2(last_row.rope[0], last_row.rope[1]), 1), rest = scaled % last;
    [[unroll]] for (int corner = 0; corner < 4; corner++) {
        ivec2 beyond = ivec2(corner & 1, corner >> 1), entry = scaled / last + min(beyond, rest);
        vec2 shares = vec2(beyond * rest + (1 - beyond) * (last - rest)) / vec2(last);
        x = fma(get(args.second, entry.x * args.count + entry.y, COLUMN), vec4(shares.x * shares.y), x);
    }
    return x;
}

vec4 add_axis_positions(vec4 x)
{
    row_entry row = Rows(args.rows).at[ROW];
    return x + get(args.second, row.rope[1], COLUMN) + get(args.second, args.count + row.rope[0], COLUMN);
}

vec4 patch_pixels()
{
    uint64_t pixels = Rows(args.rows).at[ROW].embedding;
    return pixels != 0 ? get(pixels, COLUMN) : vec4(0);
}

vec4 join()
{
    int first = max(Outputs(args.outputs).at[ROW].row + 1 - args.count, 0);
    if (MODE == ELEMENTS_JOIN)
        return get(args.first, first + COLUMN / args.first.width, COLUMN % args.first.width);
    vec4 sum = vec4(0);
    for (int row = first; row < first + args.count; row++)
        sum += get(args.first, row, COLUMN);
    return sum * get(args.vector, COLUMN) + get(args.second, 0, COLUMN);
}

// With a `count`, the mean of the output's span up to its row.
vec4 pool()
{
    int last = Outputs(args.outputs).at[ROW].row,
        first = args.count != 0 ? last - Rows(args.rows).at[last].before : last;
    vec4 sum = get(args.first, first, COLUMN);
    for (int row = first + 1; row <= last; row++)
        sum += get(args.first, row, COLUMN);
    return sum * (1.0 / float(last + 1 - first));
}

vec4 element()
{
    vec4 residual = args.residual.at != 0 ? get(args.residual, ROW, COLUMN) : vec4(0);
    switch (MODE) {
    case ELEMENTS_PICK:
        return get(args.first, Outputs(args.outputs).at[ROW].row, COLUMN);
    case ELEMENTS_ADD:
        return residual + get(args.first, ROW, COLUMN);
    case ELEMENTS_SCALE:
        return get(args.first, ROW, COLUMN) * args.factor * second_or_ones();
    case ELEMENTS_ACTIVATE:
        return activate(get(args.first, ROW, COLUMN), second_or_ones());
    case ELEMENTS_COMBINE:
        return combine(residual);
    case ELEMENTS_MIX_STREAMS:
        return mix_streams();
    case ELEMENTS_ADD_TO_STREAMS:
        return add_to_streams(residual);
    case ELEMENTS_SPAN_CONV:
        return span_conv(residual);
    case ELEMENTS_POSITIONS:
        return add_positions(residual);
    case ELEMENTS_POOL:
        return pool();
    case ELEMENTS_PATCHES:
        return patch_pixels();
    case ELEMENTS_GRID_POSITIONS:
        return add_grid_positions(residual);
    case ELEMENTS_AXIS_POSITIONS:
        return add_axis_positions(residual);
    case ELEMENTS_JOIN:
    case ELEMENTS_JOIN_SUM:
        return join();
    case ELEMENTS_CLAMP:
        return clamp(get(args.first, ROW, COLUMN), args.least, args.most);
    }
    return get(args.first, ROW, COLUMN);
}

void main()
{
    emit(args.to, COLUMN < args.to.floats.width ? element() : vec4(0));
}
