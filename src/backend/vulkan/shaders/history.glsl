// The rows before a turn, wherever they are: in this step, in the log, or in the state that the span started from.

// The address of a turn's row, or 0 for zeros. It may be up to `kept` before the span's first.
uint64_t history_row(history h, span_entry span, int turn)
{
    int own = turn - span.first_turn - span.replayed;
    if (own >= 0)
        return plus(h.rows.at, (span.first_row + own) * h.rows.stride * 4);
    if (turn >= span.first_turn)
        return plus(Turns(h.turns).at[turn].log, h.log_offset);
    int place = turn - span.first_turn + h.kept;
    return span.state_in != 0 ? plus(span.state_in, h.state_offset + place * h.rows.width * 4) : 0;
}

vec4 get_or_zeros(uint64_t row, int column)
{
    return row != 0 ? get(row, column) : vec4(0);
}
