#version 450
// Asks the driver what Vulkan leaves open. The operands are arguments, so that its compiler cannot fold them.
#include "common.glsl"

ARGUMENTS(probe_args);

void main()
{
    OutVec4s(args.results).at[THREAD] =
        vec4(fma(args.factor, args.factor, args.addend), args.factor * args.factor + args.addend,
             unpackHalf2x16(uint(args.half_bits)).x, subgroupShuffleXor(team_sum(float(THREAD)), args.reach));
}
