// The arithmetic of recurrent layers: token by token, with the state in registers, for decoding and prompts alike.
// recurrent.cu and delta_scan.cu spread the same functions over the device in two ways, and give the same bits.
//
// Mamba-2 is Gated DeltaNet's recurrence without the recall: C is the query, B the key, x the value and dt is beta.
#pragma once

#include "backend/cuda/common.cuh"

constexpr int WINDOW_ROWS = CONV_TAPS - 1, WARP_COLUMNS = 8;

DEVICE bool saves_any(const int (&slots)[2])
{
    return (slots[0] & slots[1]) != NO_STATE;
}

// What a row does to a head's state, beside its key and value.
struct alignas(16) row_gates {
    float decay, beta;
    int saves[2];

    DEVICE bool saves_state() const
    {
        return saves_any(saves);
    }
};

// A head's channels are its query, its key and its value.
DEVICE int head_channels(const recurrent_args &args)
{
    return 2 * KEY_SIZE + args.value_size;
}

// Where a head's channel is in a row of inputs.
DEVICE int input_column(const recurrent_args &args, int head, int channel)
{
    if (channel >= 2 * KEY_SIZE)
        return args.value_offset + head * args.value_size + channel - 2 * KEY_SIZE;
    int key_head = args.heads_tiled ? head % args.key_heads : head / (args.heads / args.key_heads);
    return (channel < KEY_SIZE ? args.query_offset : args.key_offset) + key_head * KEY_SIZE + channel % KEY_SIZE;
}

DEVICE float *log_row(const recurrent_args &args, int index)
{
    return args.memory.log + index * args.memory.log_floats;
}

DEVICE const float *input_row(const recurrent_args &args, int source)
{
    return source < 0 ? log_row(args, ~source) : args.inputs + size_t(source) * args.stride;
}

DEVICE float *head_slot(const recurrent_args &args, int slot, int head)
{
    return args.memory.states + slot * args.memory.state_floats + head * head_state_floats(args.value_size);
}

DEVICE float *window_row(const recurrent_args &args, int slot, int head, int row)
{
    return head_slot(args, slot, head) + KEY_SIZE * args.value_size + row * head_channels(args);
}

DEVICE float convolve(float4 taps, float bias, float4 inputs)
{
    return silu(add_dot(bias, taps, inputs));
}

// A warp's 128 queries or keys, to unit length.
DEVICE float4 normalise(float4 x, bool is_query)
{
    float factor = rsqrtf(warp_sum(add_dot(0, x, x)) + 1e-6f);
    return x * (is_query ? factor * 0.08838834764f : factor);
}

struct gate_maker {
    float alpha_bias, decay_rate;
    int head;

    DEVICE gate_maker(const recurrent_args &args, int head)
        : alpha_bias(args.alpha_bias[head]), decay_rate(args.decay_rate[head]), head(head)
    {
    }

    // Also logs a draft row's two inputs.
    DEVICE row_gates operator()(const recurrent_args &args, const recurrent_row &row) const
    {
        const float *inputs = input_row(args, row.source);
        float alpha = inputs[args.alpha_offset + head], beta = inputs[args.beta_offset + head];
        if (row.record >= 0) {
            log_row(args, row.record)[args.alpha_offset + head] = alpha;
            log_row(args, row.record)[args.beta_offset + head] = beta;
        }
        float x = alpha + alpha_bias, softplus = x > 20 ? x : log1pf(expf(x));
        float step = args.mamba ? fminf(fmaxf(softplus, args.step_min), args.step_max) : softplus;
        return {expf(decay_rate * step), args.mamba ? step : sigmoid(beta), {row.saves[0], row.saves[1]}};
    }
};

DEVICE float4 load_output_gate(const recurrent_args &args, int row, int column)
{
    return at<float4>(args.gates + size_t(row) * args.stride + column);
}

// A warp norms and gates one DeltaNet head of one row.
template <bool SIGMOID>
DEVICE void finish_head(const recurrent_args &args, int row, int head, float4 x, float4 gate, float4 weight)
{
    float factor = rms_factor(warp_sum(add_dot(0, x, x)), KEY_SIZE, args.epsilon);
    store_activations(args.output, row, head * KEY_SIZE + 4 * lane_index(),
                      to_halves(x * factor * weight * (SIGMOID ? sigmoid(gate) : silu(gate))));
}

// A lane's part of a state: 16 keys of 2 value columns. Eight lanes make up the columns, and a warp has eight.
// In a slot, lanes lie by column. With BY_KEYS, neighbouring lanes have the same keys instead: then shared memory
// serves a warp in half the time, but slots are read and written in small pieces.
template <bool BY_KEYS>
struct state_part {
    static constexpr int KEY_DISTANCE = BY_KEYS ? 4 : 1;      // between the lanes of a column
    static constexpr int QUADS = WARP_COLUMNS * KEY_SIZE / 4; // of a warp
    float4 values[2][4];

    static DEVICE int pair_index()
    {
        return BY_KEYS ? lane_index() % 4 : lane_index() / 8;
    }

    static DEVICE int key_index()
    {
        return lane_index() / KEY_DISTANCE % 8;
    }

    static DEVICE int column(int warp)
    {
        return warp * WARP_COLUMNS + 2 * pair_index();
    }

    static DEVICE float4 *own_values(const recurrent_args &args, int slot, int head, int warp)
    {
        return reinterpret_cast<float4 *>(head_slot(args, slot, head)) + warp * QUADS + 8 * pair_index() + key_index();
    }

    DEVICE void load(const recurrent_args &args, int slot, int head, int warp)
    {
        const float4 *from = own_values(args, slot, head, warp);
#pragma unroll
        for (int i = 0; i < 8; i++)
            values[i / 4][i % 4] = slot == NO_STATE ? float4{} : from[32 * i];
    }

    // The same in two moves, by way of shared memory. Each lane takes what it fetched itself.
    static DEVICE void fetch(float4 *shared, const recurrent_args &args, int slot, int head, int warp)
    {
        const float4 *from = own_values(args, max(slot, 0), head, warp);
#pragma unroll
        for (int i = 0; i < 8; i++)
            copy_async(shared + 32 * i + lane_index(), from + 32 * i, slot != NO_STATE);
    }

    DEVICE void take(const float4 *shared)
    {
#pragma unroll
        for (int i = 0; i < 8; i++)
            values[i / 4][i % 4] = shared[32 * i + lane_index()];
    }

    DEVICE void save(const recurrent_args &args, int slot, int head, int warp) const
    {
        float4 *to = own_values(args, slot, head, warp);
#pragma unroll
        for (int i = 0; i < 8; i++)
            to[32 * i] = values[i / 4][i % 4];
    }

    static DEVICE void load_keys(float4 (&to)[4], const float *from)
    {
#pragma unroll
        for (int i = 0; i < 4; i++)
            to[i] = at<float4>(from + 32 * i + 4 * key_index());
    }

    DEVICE float lane_dot(int c, const float4 (&keys)[4]) const
    {
        return add_dot(add_dot(0, values[c][0], keys[0]), values[c][1], keys[1]) +
               add_dot(add_dot(0, values[c][2], keys[2]), values[c][3], keys[3]);
    }

    static DEVICE float2 sum_lanes(float2 x)
    {
#pragma unroll
        for (int distance = 4 * KEY_DISTANCE; distance >= KEY_DISTANCE; distance /= 2)
            x = {x.x + __shfl_xor_sync(ALL_LANES, x.x, distance), x.y + __shfl_xor_sync(ALL_LANES, x.y, distance)};
        return x;
    }

    DEVICE float2 lane_dots(const float4 (&keys)[4]) const
    {
        return {lane_dot(0, keys), lane_dot(1, keys)};
    }

    DEVICE void decay(float by)
    {
#pragma unroll
        for (int i = 0; i < 8; i++)
            values[i / 4][i % 4] = values[i / 4][i % 4] * by;
    }

    // What the state, before its decay, had not yet learnt of a value.
    static DEVICE float2 surprise(float2 value, float2 recalled, float decay)
    {
        return {fmaf(-decay, recalled.x, value.x), fmaf(-decay, recalled.y, value.y)};
    }

    DEVICE void learn(const float4 (&key)[4], float2 value, float beta)
    {
        const float change[2] = {beta * value.x, beta * value.y};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float4 &s = values[i / 4][i % 4], by = key[i % 4];
            float d = change[i / 4];
            s = {fmaf(by.x, d, s.x), fmaf(by.y, d, s.y), fmaf(by.z, d, s.z), fmaf(by.w, d, s.w)};
        }
    }

    // Takes one row.
    template <bool RECALL>
    DEVICE void step(const float *key, float2 value, const row_gates &gates)
    {
        float4 k[4];
        load_keys(k, key);
        if constexpr (RECALL)
            value = surprise(value, sum_lanes(lane_dots(k)), gates.decay);
        decay(gates.decay);
        learn(k, value, gates.beta);
    }

    // This lane's share of a row's two outputs, for sum_lanes.
    DEVICE float2 answer(const float *query) const
    {
        float4 q[4];
        load_keys(q, query);
        return lane_dots(q);
    }
};

// The last inputs of one channel's convolution, oldest first.
struct window {
    float rows[WINDOW_ROWS];

    DEVICE void load(const recurrent_args &args, int slot, int head, int channel)
    {
#pragma unroll
        for (int i = 0; i < WINDOW_ROWS; i++)
            rows[i] = slot == NO_STATE ? 0 : window_row(args, slot, head, i)[channel];
    }

    DEVICE void save(const recurrent_args &args, int slot, int head, int channel) const
    {
#pragma unroll
        for (int i = 0; i < WINDOW_ROWS; i++)
            window_row(args, slot, head, i)[channel] = rows[i];
    }

    DEVICE float4 push(float input)
    {
        float4 inputs = {rows[0], rows[1], rows[2], input};
        *this = {rows[1], rows[2], input};
        return inputs;
    }
};

template <typename Part>
DEVICE void save_to_slots(const Part &part, const recurrent_args &args, const int *saves, int head, int index)
{
#pragma unroll 1
    for (int i = 0; i < 2; i++)
        if (int slot = saves[i]; slot != NO_STATE)
            part.save(args, slot, head, index);
}

void start_delta_scan(const struct launch *launch, const recurrent_args &args);
