#version 450
// OP_SELECT_KEYS: a row's key and its queries, a workgroup for each; and in a second pass, the keys of whole groups.
#include "common.glsl"
#include "heads.glsl"
#include "key_groups.glsl"

vec4 input_head(uint64_t rows, int head)
{
    return load_head(plus(rows, (GROUP_ID.y * args.queries_in.stride + head * KEY_SIZE) * 4));
}

vec4 norm_and_turn(vec4 x, uint64_t norm, ivec3 positions)
{
    return turn_head(norm_head(x, norm, norm != 0 ? KEY_SIZE : 0, args.epsilon), positions, args.frequencies,
                     args.rope_scale);
}

void store_key(row_entry row, vec4 key)
{
    if (HEAD_COLUMN < KEY_SIZE)
        OutWords2(key_at(row, row.position)).at[THREAD] = to_halves(key);
}

void finish_group(row_entry row)
{
    vec4 key = input_head(args.keys_in, 0);
    for (int position = row.position + 1 - KEY_GROUP; HEAD_COLUMN < KEY_SIZE && position < row.position; position++)
        key += widen_halves(Words2(key_at(row, position)).at[THREAD]);
    ivec3 positions = ivec3(Words4(group_positions_at(row)).at[0]);
    store_key(row, norm_and_turn(key * (1.0 / float(KEY_GROUP)), args.key_norm, positions));
}

void main()
{
    row_entry row = Rows(args.keys.rows).at[GROUP_ID.y];
    bool ends_group = (row.position + 1) % KEY_GROUP == 0;
    if (row.left == 0)
        return;
    if (MODE == SELECT_GROUPS) {
        if (ends_group)
            finish_group(row);
    } else if (GROUP_ID.x == 0) {
        if (!ends_group)
            store_key(row, input_head(args.keys_in, 0));
        if (row.position % KEY_GROUP == 0 && THREAD < 3)
            OutInts(group_positions_at(row)).at[THREAD] = rope_positions(row)[THREAD];
    } else if (candidates_of(row) != 0) {
        int head = GROUP_ID.x - 1;
        vec4 query = norm_and_turn(input_head(args.queries_in.at, head), args.query_norm, rope_positions(row));
        if (HEAD_COLUMN < KEY_SIZE)
            put(args.queries, (GROUP_ID.y * HEADS + head) * KEY_SIZE + HEAD_COLUMN, query);
    }
}
