#version 450
// Writes a history's log rows and states, after all that reads the old ones. A thread takes four columns of one span.
#include "common.glsl"
#include "history.glsl"

ARGUMENTS(history);

void main()
{
    span_entry span = Spans(args.spans).at[GROUP_ID.y];
    int column = 4 * int(gl_GlobalInvocationID.x), end = span.first_turn + span.turns;
    for (int turn = end - span.recorded; turn < end && column < args.log_width; turn++)
        put(plus(Turns(args.turns).at[turn].log, args.log_offset), column, get(history_row(args, span, turn), column));
    if (column >= args.rows.width || span.save_count == 0)
        return;
    vec4 old[MAX_HISTORY]; // a save may replace the state that these come from
    for (int i = 0; i < args.kept; i++) {
        uint64_t row = history_row(args, span, span.first_turn - args.kept + i);
        old[i] = row != 0 ? OutVec4s(row).at[column / 4] : vec4(0);
    }
    for (int s = 0; s < span.save_count; s++) {
        save_entry save = Saves(span.saves).at[s];
        for (int i = 0, turn = save.turn + 1 - args.kept; i < args.kept; i++, turn++)
            put(plus(save.state, args.state_offset), i * args.rows.width + column,
                turn < span.first_turn ? old[turn - span.first_turn + args.kept]
                                       : get(history_row(args, span, turn), column));
    }
}
