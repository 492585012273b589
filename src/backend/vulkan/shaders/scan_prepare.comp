#version 450
// What a scan can do for all turns at once: the convolution, the norms of queries and keys, and each head's decay.
// A workgroup takes KEY_SIZE channels of a turn, one a thread.
#include "common.glsl"
#include "history.glsl"

ARGUMENTS(scan_prepare_args);

const int TAPS = 4;

void prepare_head(uint64_t row, int head)
{
    float alpha = Floats(row).at[args.alphas + head] + Floats(args.alpha_bias).at[head];
    float step = max(alpha, 0.0) + log_one_plus(exp(-abs(alpha)));
    if (MODE == RULE_MAMBA)
        step = min(max(step, args.step_min), args.step_max);
    float power = Floats(args.decay_rate).at[head] * step;
    OutFloats to = OutFloats(
        plus(args.prepared.at, (GROUP_ID.y * args.prepared.stride + args.channels.rows.width + 2 * head) * 4));
    to.at[0] = power < -64.0 ? 0.0 : exp(power);
    to.at[1] = MODE == RULE_MAMBA ? step : sigmoid(Floats(row).at[args.betas + head]);
}

void main()
{
    int turn = GROUP_ID.y, index = Turns(args.channels.turns).at[turn].span, width = args.channels.rows.width;
    if (index < 0)
        return;
    span_entry span = Spans(args.channels.spans).at[index];
    int first = GROUP_ID.x * KEY_SIZE, channel = min(first + THREAD, width - 1);
    vec4 weights = get(args.conv, TAPS * channel);
    float x = args.conv_bias != 0 ? Floats(args.conv_bias).at[channel] : 0.0;
    [[unroll]] for (int tap = 0; tap < TAPS; tap++) {
        uint64_t row = history_row(args.channels, span, turn + 1 - TAPS + tap);
        x = fma(row != 0 ? Floats(row).at[channel] : 0.0, weights[tap], x);
    }
    x *= sigmoid(x);
    bool is_query = uint(first - args.query_channel) < KV_HEADS * KEY_SIZE,
         is_key = uint(first - args.key_channel) < KV_HEADS * KEY_SIZE;
    if (MODE == RULE_DELTA && (is_query || is_key))
        x *= inversesqrt(workgroup_sum(x * x) + 1e-6) * (is_query ? inversesqrt(float(KEY_SIZE)) : 1.0);
    if (first + THREAD < width)
        OutFloats(args.prepared.at).at[turn * args.prepared.stride + channel] = x;
    int head = int(gl_NumWorkGroups.x) * KEY_SIZE - 1 - (first + THREAD); // the last workgroups have no norm to do
    if (head < HEADS)
        prepare_head(history_row(args.channels, span, turn), head);
}
