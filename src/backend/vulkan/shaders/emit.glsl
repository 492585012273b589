// The end of a kernel in which each thread makes four columns of a row. It stores them, and quantises them for the
// product that reads them, as the CPU does (docs/cpu.md).

#define ROW (GROUP_ID.y)
#define COLUMN (4 * int(gl_GlobalInvocationID.x))

// a / b rounded to nearest, for positive, normal operands and results. Vulkan's own may be 2.5 units off, so the
// quotient of the significands is mended from its integer remainder.
float divide_exactly(float a, float b)
{
    int above = floatBitsToInt(a) & 0x7fffff | 0x800000, below = floatBitsToInt(b) & 0x7fffff | 0x800000;
    int raised = above < below ? 1 : 0;
    int exponent = (floatBitsToInt(a) >> 23) - (floatBitsToInt(b) >> 23) - raised + 126;
    above <<= raised;
    int quotient = int(float(above) / float(below) * 8388608.0);
    quotient += int(floor(float((above << 23) - quotient * below) / float(below)));
    quotient += 2 * ((above << 23) - quotient * below) > below ? 1 : 0;
    return intBitsToFloat((exponent << 23) + quotient);
}

shared int team_peaks[ROW_THREADS / TEAM];

// Magnitudes are compared as integers, so that a NaN reaches the scale.
float block_peak(vec4 x)
{
    ivec4 sizes = floatBitsToInt(x) & 0x7fffffff;
    int peak = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
    peak = max(peak, subgroupShuffleXor(peak, 1));
    peak = max(peak, subgroupShuffleXor(peak, 2));
    if (EMITTED_BLOCK > 16)
        peak = max(peak, subgroupShuffleXor(peak, 4));
    if (EMITTED_BLOCK > 32) {
        const int TEAMS = EMITTED_BLOCK > 32 ? EMITTED_BLOCK / 32 : 1;
        if (LANE == 0)
            team_peaks[THREAD / TEAM] = peak;
        barrier();
        [[unroll]] for (int i = 0; i < TEAMS; i++)
            peak = max(peak, team_peaks[THREAD / TEAM / TEAMS * TEAMS + i]);
    }
    return intBitsToFloat(peak);
}

// Every thread of the workgroup calls this, also past the row's end.
void emit(target to, vec4 x)
{
    bool inside = COLUMN < to.floats.width;
    if (inside && to.floats.at != 0)
        put(to.floats, ROW, COLUMN, x);
    if (EMITTED_BLOCK == 0)
        return;
    float peak = block_peak(x);
    bool usual = floatBitsToInt(peak) > (27 << 23) && floatBitsToInt(peak) < (255 << 23); // above 2^-100, and finite
    vec4 biased = fma(x, vec4(usual ? divide_exactly(127.0, peak) : 0.0), vec4(12582912.0));
    ivec4 codes = floatBitsToInt(biased) << 24 >> 24;
    int sum = codes.x + codes.y + codes.z + codes.w;
    sum += subgroupShuffleXor(sum, 1);
    sum += subgroupShuffleXor(sum, 2);
    if (!inside)
        return;
    OutInts record = OutInts(plus(to.codes, (ROW * ((to.floats.width + 31) / 32) + COLUMN / 32) * RUN_RECORD_BYTES));
    record.at[LANE] = int(pack_bytes(codes));
    if (LANE % 4 == 0) {
        record.at[8 + LANE / 4] = sum;
        record.at[10 + LANE / 4] = floatBitsToInt(usual ? divide_exactly(peak, 127.0) : peak / 127.0);
    }
}
