#version 450
// The recurrence, turn by turn in prompts too, so that any state can be cached. A team keeps the state of one value
// column in registers. A state is [head][value column][key column].
#include "common.glsl"

ARGUMENTS(scan_args);

const int QUADS = KEY_SIZE / (4 * TEAM);

struct turn_inputs {
    float value, decay, step;
};

vec4 next_keys[QUADS], next_queries[QUADS];

turn_inputs load_turn(int turn, int column)
{
    int head = column / VALUE_SIZE;
    int first = (args.heads_tiled != 0 ? head % KV_HEADS : head / (HEADS / KV_HEADS)) * KEY_SIZE + 4 * LANE;
    uint64_t row = plus(args.prepared.at, turn * args.prepared.stride * 4);
    [[unroll]] for (int i = 0; i < QUADS; i++) {
        next_keys[i] = Vec4s(plus(row, (args.key_channel + first) * 4)).at[i * TEAM];
        next_queries[i] = Vec4s(plus(row, (args.query_channel + first) * 4)).at[i * TEAM];
    }
    vec2 rates = uintBitsToFloat(Words2(row).at[args.channels / 2 + head]);
    return turn_inputs(Floats(row).at[args.value_channel + column], rates.x, rates.y);
}

void main()
{
    span_entry span = Spans(args.spans).at[GROUP_ID.y];
    int column = int(gl_GlobalInvocationID.x) / TEAM, own = args.state_offset + (column * KEY_SIZE + 4 * LANE) * 4;
    if (span.turns == 0 || column >= HEADS * VALUE_SIZE)
        return;
    vec4 state[QUADS];
    [[unroll]] for (int i = 0; i < QUADS; i++)
        state[i] = span.state_in != 0 ? OutVec4s(plus(span.state_in, own)).at[i * TEAM] : vec4(0);
    float skip = MODE == RULE_MAMBA ? Floats(args.skip).at[column / VALUE_SIZE] : 0.0;
    int turn = span.first_turn, last = turn + span.turns - 1;
    turn_inputs next = load_turn(turn, column);
    for (int s = 0; s <= span.save_count; s++) {
        save_entry save = save_entry(0, last, 0);
        if (s < span.save_count)
            save = Saves(span.saves).at[s];
        for (; turn <= save.turn; turn++) {
            vec4 keys[QUADS], queries[QUADS], recalled = vec4(0), result = vec4(0);
            [[unroll]] for (int i = 0; i < QUADS; i++)
                keys[i] = next_keys[i], queries[i] = next_queries[i];
            turn_inputs now = next;
            next = load_turn(min(turn + 1, last), column);
            [[unroll]] for (int i = 0; i < QUADS; i++) {
                state[i] *= now.decay;
                recalled = fma(state[i], keys[i], recalled);
            }
            float delta = (MODE == RULE_DELTA ? now.value - team_sum(sum_of(recalled)) : now.value) * now.step;
            [[unroll]] for (int i = 0; i < QUADS; i++) {
                state[i] = fma(keys[i], vec4(delta), state[i]);
                result = fma(state[i], queries[i], result);
            }
            float total = team_sum(sum_of(result));
            int row = turn - span.first_turn - span.replayed;
            if (LANE == 0 && row >= 0)
                OutFloats(args.scanned.at).at[(span.first_row + row) * args.scanned.stride + column] =
                    MODE == RULE_MAMBA ? fma(skip, now.value, total) : total;
        }
        if (save.state != 0)
            [[unroll]] for (int i = 0; i < QUADS; i++)
                OutVec4s(plus(save.state, own)).at[i * TEAM] = state[i];
    }
}
