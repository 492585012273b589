// What every kernel starts with: memory by address, sums in a fixed order, and a few functions.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_shader_subgroup_shuffle : require

#include "interface.h"

layout(local_size_x_id = 0) in;

#define THREAD int(gl_LocalInvocationIndex)
#define LANE (THREAD % TEAM)
#define GROUP_ID ivec3(gl_WorkGroupID)
#define ARGUMENTS(type) layout(push_constant) uniform Arguments { type args; }

// Inputs(address).at[i] reads what no thread of this kernel has written.
#define INPUTS(name, type, alignment) \
    layout(buffer_reference, buffer_reference_align = alignment) restrict readonly buffer name { type at[]; }
#define OUTPUTS(name, type, alignment) \
    layout(buffer_reference, buffer_reference_align = alignment) buffer name { type at[]; }

INPUTS(Floats, float, 4);
INPUTS(Ints, int, 4);
INPUTS(Vec4s, vec4, 16);
INPUTS(Words2, uvec2, 8);
INPUTS(Words4, uvec4, 16);
INPUTS(Addresses, uint64_t, 8);
INPUTS(Rows, row_entry, 8);
INPUTS(Turns, turn_entry, 8);
INPUTS(Saves, save_entry, 8);
INPUTS(Spans, span_entry, 8);
INPUTS(Outputs, output_entry, 8);
OUTPUTS(OutFloats, float, 4);
OUTPUTS(OutInts, int, 4);
OUTPUTS(OutVec4s, vec4, 16);
OUTPUTS(OutWords2, uvec2, 8);

const int PAGE_TOKENS = 64;
const int PANEL = 32;
#define INFINITY uintBitsToFloat(0x7f800000u)

uint64_t plus(uint64_t address, int bytes)
{
    return address + uint(bytes);
}

// Columns are multiples of 4 wherever four floats move together.
vec4 get(uint64_t floats, int column)
{
    return Vec4s(floats).at[column >> 2];
}

vec4 get(view rows, int row, int column)
{
    return get(rows.at, row * rows.stride + column);
}

float get_one(view rows, int row, int column)
{
    return Floats(rows.at).at[row * rows.stride + column];
}

void put(uint64_t floats, int column, vec4 x)
{
    OutVec4s(floats).at[column >> 2] = x;
}

void put(view rows, int row, int column, vec4 x)
{
    put(rows.at, row * rows.stride + column, x);
}

float sum_of(vec4 x)
{
    return (x.x + x.y) + (x.z + x.w);
}

float highest_of(vec4 x)
{
    return max(max(x.x, x.y), max(x.z, x.w));
}

// All of a team's lanes call these, and all get the same bits. No sum depends on the size of a subgroup.
float team_sum(float x)
{
    x += subgroupShuffleXor(x, 1);
    x += subgroupShuffleXor(x, 2);
    return x + subgroupShuffleXor(x, 4);
}

float team_highest(float x)
{
    x = max(x, subgroupShuffleXor(x, 1));
    x = max(x, subgroupShuffleXor(x, 2));
    return max(x, subgroupShuffleXor(x, 4));
}

shared float team_results[THREADS / TEAM];

// Likewise for a whole workgroup, whose threads are a multiple of 64.
float workgroup_reduce(float x, bool sums)
{
    x = sums ? team_sum(x) : team_highest(x);
    barrier();
    if (LANE == 0)
        team_results[THREAD / TEAM] = x;
    barrier();
    x = team_results[LANE];
    [[unroll]] for (int i = TEAM; i < THREADS / TEAM; i += TEAM)
        x = sums ? x + team_results[i + LANE] : max(x, team_results[i + LANE]);
    return sums ? team_sum(x) : team_highest(x);
}

float workgroup_sum(float x)
{
    return workgroup_reduce(x, true);
}

float workgroup_highest(float x)
{
    return workgroup_reduce(x, false);
}

float inverse_rms(float squares, int count, float epsilon)
{
    return inversesqrt(squares / float(count) + epsilon);
}

// Vulkan promises no infinities, so the power is bounded.
vec4 sigmoid(vec4 x)
{
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

float sigmoid(float x)
{
    return sigmoid(vec4(x)).x;
}

vec4 silu(vec4 x)
{
    return x * sigmoid(x);
}

// log(1 + x). Vulkan bounds only the absolute error of a logarithm near 1.
float log_one_plus(float x)
{
    float s = x / (2.0 + x), square = s * s;
    return abs(x) > 0.25 ? log(1.0 + x) : s * (2.0 + square * (2.0 / 3.0 + square * (0.4 + square * (2.0 / 7.0))));
}

vec4 widen_halves(uvec2 halves)
{
    return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y));
}

ivec4 signed_bytes(uint word)
{
    return ivec4(uvec4(word) << uvec4(24, 16, 8, 0)) >> 24;
}

uint pack_bytes(ivec4 x)
{
    uvec4 placed = (uvec4(x) & 0xffu) << uvec4(0, 8, 16, 24);
    return placed.x | placed.y | placed.z | placed.w;
}

int table_entry(int code)
{
    int word = code < 4 ? CODE_TABLE_0 : code < 8 ? CODE_TABLE_1 : code < 12 ? CODE_TABLE_2 : CODE_TABLE_3;
    return word << 24 - code % 4 * 8 >> 24;
}

// Falls as the float rises, and orders NaNs too. The two zeros are equal.
uint rank_key(float x)
{
    uint bits = floatBitsToUint(x) == 0x80000000u ? 0u : floatBitsToUint(x);
    return bits ^ (((bits >> 31) - 1u) >> 1);
}
