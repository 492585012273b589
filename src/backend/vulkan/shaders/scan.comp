#version 450
// The recurrence, turn by turn in prompts too, so that any state can be cached. A team keeps the state of one value
// column in registers. A state is [head][value column][key column].
#include "common.glsl"

ARGUMENTS(scan_args);

const int QUADS = KEY_SIZE / (4 * TEAM), COLUMNS = THREADS / TEAM;
const int BATCH = 2048 / KEY_SIZE; // turns that are fetched together, so that memory's latency is paid once for them
const int TURN_QUADS = 2 * KEY_SIZE / 4;

shared vec4 keys_and_queries[BATCH * TURN_QUADS];
shared vec3 values_decays_steps[BATCH * COLUMNS];

// The workgroup's columns are all of one head.
void fetch_turns(int first, int count, int first_column)
{
    const int OWN_QUADS = (BATCH * TURN_QUADS + THREADS - 1) / THREADS, OWN_VALUES = (BATCH + TEAM - 1) / TEAM;
    int head = first_column / VALUE_SIZE;
    int key = (args.heads_tiled != 0 ? head % KV_HEADS : head / (HEADS / KV_HEADS)) * KEY_SIZE;
    vec4 quads[OWN_QUADS];
    vec3 rest[OWN_VALUES];
    [[unroll]] for (int i = 0; i < OWN_QUADS; i++) {
        int at = THREAD + i * THREADS, column = at % TURN_QUADS * 4;
        column += key + (column < KEY_SIZE ? args.key_channel : args.query_channel - KEY_SIZE);
        quads[i] = get(args.prepared, first + min(at / TURN_QUADS, count - 1), column);
    }
    [[unroll]] for (int i = 0; i < OWN_VALUES; i++) {
        int turn = first + min(i * TEAM + THREAD / COLUMNS, count - 1), rates = args.channels + 2 * head;
        rest[i] = vec3(get_one(args.prepared, turn, args.value_channel + first_column + THREAD % COLUMNS),
                       get_one(args.prepared, turn, rates), get_one(args.prepared, turn, rates + 1));
    }
    barrier();
    [[unroll]] for (int i = 0; i < OWN_QUADS; i++)
        if (THREAD + i * THREADS < count * TURN_QUADS)
            keys_and_queries[THREAD + i * THREADS] = quads[i];
    [[unroll]] for (int i = 0; i < OWN_VALUES; i++)
        if (THREAD + i * THREADS < count * COLUMNS)
            values_decays_steps[THREAD + i * THREADS] = rest[i];
    barrier();
}

vec4 state[QUADS];

// Returns the column's result.
float take_turn(int index, float skip)
{
    vec3 own = values_decays_steps[index * COLUMNS + THREAD / TEAM];
    vec4 keys[QUADS], recalled = vec4(0), result = vec4(0);
    [[unroll]] for (int i = 0; i < QUADS; i++) {
        keys[i] = keys_and_queries[index * TURN_QUADS + i * TEAM + LANE];
        state[i] *= own.y;
        recalled = fma(state[i], keys[i], recalled);
    }
    float delta = (MODE == RULE_DELTA ? own.x - team_sum(sum_of(recalled)) : own.x) * own.z;
    [[unroll]] for (int i = 0; i < QUADS; i++) {
        state[i] = fma(keys[i], vec4(delta), state[i]);
        result = fma(state[i], keys_and_queries[index * TURN_QUADS + (QUADS + i) * TEAM + LANE], result);
    }
    float total = team_sum(sum_of(result));
    return MODE == RULE_MAMBA ? fma(skip, own.x, total) : total;
}

// Without a branch between them, one turn's result is summed while the next turn starts. Each lane stores one.
void take_turns(span_entry span, int first, int count, int first_row, float skip)
{
    float own = 0.0;
    [[unroll]] for (int i = 0; i < count; i++) {
        float result = take_turn(first + i, skip);
        own = LANE == i ? result : own;
    }
    int row = first_row + LANE, column = int(gl_GlobalInvocationID.x) / TEAM;
    if (LANE < count && row >= 0)
        OutFloats(args.scanned.at).at[(span.first_row + row) * args.scanned.stride + column] = own;
}

void main()
{
    span_entry span = Spans(args.spans).at[GROUP_ID.y];
    int column = int(gl_GlobalInvocationID.x) / TEAM, own = args.state_offset + (column * KEY_SIZE + 4 * LANE) * 4;
    if (span.turns == 0)
        return;
    [[unroll]] for (int i = 0; i < QUADS; i++)
        state[i] = span.state_in != 0 ? OutVec4s(plus(span.state_in, own)).at[i * TEAM] : vec4(0);
    float skip = MODE == RULE_MAMBA ? Floats(args.skip).at[column / VALUE_SIZE] : 0.0;
    for (int s = 0, turn = span.first_turn; s <= span.save_count; s++) {
        save_entry save = save_entry(0, span.first_turn + span.turns - 1, 0);
        if (s < span.save_count)
            save = Saves(span.saves).at[s];
        while (turn <= save.turn) {
            int count = min(save.turn + 1 - turn, BATCH);
            fetch_turns(turn, count, GROUP_ID.x * COLUMNS);
            int row = turn - span.first_turn - span.replayed, done = 0;
            [[dont_unroll]] for (; UNROLL > 1 && done + UNROLL <= count; done += UNROLL)
                take_turns(span, done, UNROLL, row + done, skip);
            [[dont_unroll]] for (; done < count; done++)
                take_turns(span, done, 1, row + done, skip);
            turn += count;
        }
        if (save.state != 0)
            [[unroll]] for (int i = 0; i < QUADS; i++)
                OutVec4s(plus(save.state, own)).at[i * TEAM] = state[i];
    }
}
