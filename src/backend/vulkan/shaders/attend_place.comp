#version 450
// Norms and turns one head of a row, and puts it in its place: a query in the workspace, a key or a value in its page.
// MODE is the first head of the grid, which counts the queries', then the keys' and the values'.
#include "common.glsl"
#include "pages.glsl"

ARGUMENTS(place_args);

// Vulkan's sine is rough, and only defined near 0. So whole turns are dropped in fixed point, with no loss.
vec2 cosine_and_sine(float angle)
{
    int bits = floatBitsToInt(angle), shift = 150 - (bits >> 23 & 255);
    uint64_t turns = uint64_t(bits & 0x7fffff | 0x800000) * (0x28be60db9391054aul >> clamp(shift, 0, 63));
    uint fraction = bits < 0 ? -uint(turns >> 32) : uint(turns >> 32), quarter = (fraction + (1u << 29)) >> 30;
    float x = float(int(fraction - (quarter << 30))) * (6.283185307179586 / 4294967296.0), s = x * x;
    float sine = x + x * s * (-1.0 / 6 + s * (1.0 / 120 + s * (-1.0 / 5040 + s * (1.0 / 362880))));
    float cosine = 1.0 + s * (-0.5 + s * (1.0 / 24 + s * (-1.0 / 720 + s * (1.0 / 40320))));
    vec2 turned = (quarter & 1u) != 0 ? vec2(-sine, cosine) : vec2(cosine, sine);
    return quarter >= 2 ? -turned : turned;
}

// Drivers differ in how they round to float16, so that is done first.
uvec2 to_halves(vec4 x)
{
    uvec4 bits = floatBitsToUint(clamp(x, -65504.0, 65504.0));
    x = uintBitsToFloat((bits + 0xfffu + (bits >> 13 & 1u)) & ~0x1fffu);
    return uvec2(packHalf2x16(x.xy), packHalf2x16(x.zw));
}

uint64_t source, norm;
int norm_count;
float inverse;

float normed(int column)
{
    float x = Floats(source).at[column];
    return column >= norm_count ? x : norm != 0 ? x * inverse * Floats(norm).at[column] : x * inverse;
}

float turned(row_entry row, int column)
{
    int own = column - args.rope_first;
    if (own < 0 || own >= 2 * args.pairs)
        return normed(column);
    bool adjacent = (args.flags & PLACE_ADJACENT) != 0, is_second = adjacent ? (own & 1) != 0 : own >= args.pairs;
    int pair = adjacent ? own >> 1 : is_second ? own - args.pairs : own, gap = adjacent ? 1 : args.pairs;
    Floats frequencies = Floats(plus(args.frequencies, pair * 4));
    float angle = float(row.rope[0]) * frequencies.at[0];
    if ((args.flags & PLACE_THREE_STREAMS) != 0)
        angle = angle + float(row.rope[1]) * frequencies.at[args.pairs] +
                float(row.rope[2]) * frequencies.at[2 * args.pairs];
    vec2 turn = cosine_and_sine(angle) * args.rope_scale;
    return normed(column) * turn.x + (is_second ? normed(column - gap) : -normed(column + gap)) * turn.y;
}

void main()
{
    row_entry row = Rows(args.keys.rows).at[GROUP_ID.y];
    if (row.left == 0)
        return;
    int head = MODE + GROUP_ID.x, column = min(4 * THREAD, KEY_SIZE - 4);
    bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS, inside = 4 * THREAD < KEY_SIZE;
    if (is_query) {
        int first = head * KEY_SIZE * ((args.flags & PLACE_GATED) != 0 ? 2 : 1);
        source = plus(args.queries_in.at, (GROUP_ID.y * args.queries_in.stride + first) * 4);
        norm = args.query_norm, norm_count = norm != 0 ? KEY_SIZE : 0;
    } else {
        head = (head - HEADS) % KV_HEADS;
        source = plus(is_value ? args.values_in : args.keys_in, (GROUP_ID.y * args.keys_stride + head * KEY_SIZE) * 4);
        norm = is_value ? 0 : args.key_norm;
        norm_count = !is_value ? args.key_norm_count : (args.flags & PLACE_NORMS_VALUES) != 0 ? KEY_SIZE : 0;
    }
    vec4 x = get(source, column);
    inverse =
        inverse_rms(workgroup_sum(4 * THREAD < norm_count ? sum_of(x * x) : 0.0), max(norm_count, 1), args.epsilon);
    [[unroll]] for (int i = 0; i < 4; i++)
        x[i] = is_value ? normed(column + i) : turned(row, column + i);

    float scale = KV_BITS == 8 ? workgroup_highest(highest_of(abs(x))) / 127.0 : 1.0;
    if (!inside)
        return;
    if (is_query) {
        int periods = args.growth_period != 0 ? row.position / args.growth_period : 0;
        float growth = periods != 0 ? 1.0 + args.growth_rate * log(float(1 + periods)) : 1.0;
        put(args.queries, (GROUP_ID.y * HEADS + head) * KEY_SIZE + column, x * (args.scale * growth));
        return;
    }
    int token = row.position % PAGE_TOKENS;
    uint64_t page = page_head(args.keys, row, row.position / PAGE_TOKENS, head);
    uint64_t place = plus(page, is_value ? value_offset(token, column) : key_offset(token, column));
    if (KV_BITS == 16) {
        OutWords2(place).at[0] = to_halves(x);
        return;
    }
    OutInts(place).at[0] = int(pack_bytes(ivec4(roundEven(x * (scale > 1e-30 ? 1.0 / scale : 0.0)))));
    if (THREAD == 0)
        OutFloats(plus(page, scale_offset(token, is_value))).at[0] = scale;
}
