// One head of one row, in a workgroup whose threads each have four of its columns. Those past its end have zeros.
// All threads call these functions together.

#define HEAD_COLUMN (4 * THREAD)

vec4 load_head(uint64_t floats)
{
    return HEAD_COLUMN < KEY_SIZE ? get(floats, HEAD_COLUMN) : vec4(0);
}

// An RMS norm of the first `count` values, with any weights.
vec4 norm_head(vec4 x, uint64_t weights, int count, float epsilon)
{
    bool is_normed = HEAD_COLUMN < count;
    float inverse = inverse_rms(workgroup_sum(is_normed ? sum_of(x * x) : 0.0), max(count, 1), epsilon);
    return !is_normed ? x : weights != 0 ? x * inverse * get(weights, HEAD_COLUMN) : x * inverse;
}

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

shared vec4 unturned[THREADS];

vec4 turn_head(vec4 x, ivec3 positions, uint64_t frequencies, float scale)
{
    unturned[THREAD] = x;
    barrier();
    [[unroll]] for (int i = 0; i < 4; i++) {
        int own = HEAD_COLUMN + i - ROPE_FIRST;
        if (own < 0 || own >= 2 * ROPE_PAIRS)
            continue;
        bool is_second = own / ROPE_RUN % 2 != 0;
        int pair = own / (2 * ROPE_RUN) * ROPE_RUN + own % ROPE_RUN;
        float angle = 0.0;
        [[unroll]] for (int stream = 0; stream < ROPE_STREAM_COUNT; stream++)
            angle += float(positions[stream]) * Floats(frequencies).at[stream * ROPE_PAIRS + pair];
        vec2 turn = cosine_and_sine(angle) * scale;
        int other = HEAD_COLUMN + i + (is_second ? -ROPE_RUN : ROPE_RUN);
        x[i] = x[i] * turn.x + unturned[other / 4][other % 4] * (is_second ? turn.y : -turn.y);
    }
    return x;
}

ivec3 rope_positions(row_entry row)
{
    return ivec3(row.rope[0], row.rope[1], row.rope[2]);
}

// Drivers differ in how they round to float16, so that is done first.
uvec2 to_halves(vec4 x)
{
    uvec4 bits = floatBitsToUint(clamp(x, -65504.0, 65504.0));
    x = uintBitsToFloat((bits + 0xfffu + (bits >> 13 & 1u)) & ~0x1fffu);
    return uvec2(packHalf2x16(x.xy), packHalf2x16(x.zw));
}
