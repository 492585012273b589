#version 450
// Norms and turns one head of a row, and puts it in its place: a query in the workspace, a key or a value in its page.
// MODE is the first head of the grid, which counts the queries', then the keys' and the values'.
#include "common.glsl"
#include "heads.glsl"
#include "nibbles.glsl"
#include "pages.glsl"

ARGUMENTS(place_args);

void store_query(vec4 x, row_entry row, int head)
{
    int periods = args.growth_period != 0 ? row.position / args.growth_period : 0;
    float growth = periods != 0 ? 1.0 + args.growth_rate * log(float(1 + periods)) : 1.0;
    if (HEAD_COLUMN < KEY_SIZE)
        put(args.queries, (GROUP_ID.y * HEADS + head) * KEY_SIZE + HEAD_COLUMN, x * (args.scale * growth));
}

void store_in_page(vec4 x, row_entry row, int head, bool is_value)
{
    int token = row.position % PAGE_TOKENS;
    bool inside = HEAD_COLUMN < KEY_SIZE;
    uint64_t page = page_head(args.keys, row, row.position / PAGE_TOKENS, head);
    uint64_t place = plus(page, is_value ? value_offset(token, HEAD_COLUMN) : key_offset(token, HEAD_COLUMN));
    if (KV_BITS == 16) {
        if (inside)
            OutWords2(place).at[0] = to_halves(x);
        return;
    }
    ivec4 codes;
    float scale;
    if (KV_BITS == 4) {
        scale = to_nibbles(x, inside, codes);
        codes |= subgroupShuffleXor(codes, 1) << 4;
    } else {
        scale = workgroup_highest(highest_of(abs(x))) / 127.0;
        codes = ivec4(roundEven(x * (scale > 1e-30 ? 1.0 / scale : 0.0)));
    }
    if (inside && (KV_BITS == 8 || THREAD % 2 == 0))
        OutInts(place).at[0] = int(pack_bytes(codes));
    if (THREAD == 0)
        OutFloats(plus(page, scale_offset(token, is_value))).at[0] = scale;
}

void main()
{
    row_entry row = Rows(args.keys.rows).at[GROUP_ID.y];
    if (row.left == 0)
        return;
    load_levels();
    int head = MODE + GROUP_ID.x, norm_count;
    bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
    uint64_t source, norm;
    if (is_query) {
        int first = head * KEY_SIZE * (args.gated != 0 ? 2 : 1);
        source = plus(args.queries_in.at, (GROUP_ID.y * args.queries_in.stride + first) * 4);
        norm = args.query_norm, norm_count = norm != 0 ? KEY_SIZE : 0;
    } else {
        head = (head - HEADS) % KV_HEADS;
        source = plus(is_value ? args.values_in : args.keys_in, (GROUP_ID.y * args.keys_stride + head * KEY_SIZE) * 4);
        norm = is_value ? 0 : args.key_norm;
        norm_count = !is_value ? args.key_norm_count : args.norms_values != 0 ? KEY_SIZE : 0;
    }
    vec4 x = norm_head(load_head(source), norm, norm_count, args.epsilon);
    vec4 turned = turn_head(x, rope_positions(row), args.frequencies, args.rope_scale);
    x = is_value ? x : turned;
    if (KV_BITS == 4)
        x = spread_outliers(x);
    if (is_query)
        store_query(x, row, head);
    else
        store_in_page(x, row, head, is_value);
}
