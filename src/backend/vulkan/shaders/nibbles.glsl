// Keys and values in 4 bits, as backend/cpu/kv_nibbles.h defines them. The levels are the kernel's code table.

// The largest power of two up to 256 that divides both sizes.
const int ROTATED = (KEY_SIZE | VALUE_SIZE | 256) & -(KEY_SIZE | VALUE_SIZE | 256);

shared float levels[16];
shared vec4 butterflies[KV_BITS == 4 ? THREADS : 1];

void load_levels()
{
    if (KV_BITS != 4)
        return;
    if (THREAD < 16)
        levels[THREAD] = float(table_entry(THREAD));
    barrier();
}

// Hadamard's transform of each run of ROTATED columns, of which a thread has four. It is its own inverse.
vec4 spread_outliers(vec4 x)
{
    x = vec4(x.x + x.y, x.x - x.y, x.z + x.w, x.z - x.w);
    x = vec4(x.xy + x.zw, x.xy - x.zw);
    for (int distance = 1; distance < ROTATED / 4; distance *= 2) {
        barrier();
        butterflies[THREAD] = x;
        barrier();
        x = butterflies[THREAD ^ distance] + ((THREAD & distance) != 0 ? -x : x);
    }
    return x * inversesqrt(float(ROTATED));
}

// A word holds eight columns: the first four in the low nibbles of its bytes.
vec4 widen_nibbles(uint word, int column)
{
    uvec4 codes = uvec4(word >> (column & 4)) >> uvec4(0, 8, 16, 24) & 15u;
    return vec4(levels[codes.x], levels[codes.y], levels[codes.z], levels[codes.w]);
}

// Codes a head that a workgroup holds, and returns its scale.
float to_nibbles(vec4 x, bool inside, out ivec4 codes)
{
    float highest = workgroup_highest(highest_of(x)), lowest = -workgroup_highest(highest_of(-x));
    float scale = (highest > -lowest ? highest : lowest) / levels[0];
    for (int fit = 0; fit < 2; fit++) {
        vec4 doubled = x * (abs(scale) > 1e-30 ? 2.0 / scale : 0.0), chosen;
        [[unroll]] for (int i = 0; i < 4; i++) {
            int code = 0;
            [[unroll]] for (int step = 8; step != 0; step /= 2)
                code += doubled[i] > levels[code + step - 1] + levels[code + step] ? step : 0;
            codes[i] = code, chosen[i] = inside ? levels[code] : 0.0;
        }
        scale = workgroup_sum(sum_of(x * chosen)) / workgroup_sum(sum_of(chosen * chosen));
    }
    return scale;
}
