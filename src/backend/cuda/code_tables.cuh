// layout.c's tables, in registers.
#pragma once

#include "backend/cuda/common.cuh"

constexpr uint32_t EACH_BYTE = 0x01010101;

// Four entries, each + RAISED (0 or 128), picked by the low four nibbles of `codes`.
template <code_table TABLE, uint32_t RAISED = 128>
DEVICE uint32_t look_up(uint32_t codes)
{
    constexpr uint4 entries = TABLE == TABLE_ODD   ? uint4{0x77757371, 0x7f7d7b79, 0x87858381, 0x8f8d8b89}
                              : TABLE == TABLE_IQ2 ? uint4{0x777f8780, 0x78675580, 0x80ab9988, 0x80898179}
                              : TABLE == TABLE_IQ3 ? uint4{0x6e6a6661, 0x7e7a7672, 0x8e8a8682, 0x9f9a9692}
                              : TABLE == TABLE_FP4 ? uint4{0x83828180, 0x8c888684, 0x7d7e7f80, 0x74787a7c}
                                                   : uint4{0x3f2d1801, 0x766a5d4f, 0xa6998d81, 0xf1d9c5b5};
    constexpr uint32_t flip = (128 - RAISED) * EACH_BYTE;
    uint32_t low = __byte_perm(entries.x ^ flip, entries.y ^ flip, codes & 0x7777);
    uint32_t high = __byte_perm(entries.z ^ flip, entries.w ^ flip, codes & 0x7777);
    return __byte_perm(low, high, 0x3210 | (codes & 0x8888) >> 1);
}

// The E4M3 numbers in the high byte of each half, over 256.
DEVICE __half2 e4m3_halves(uint32_t codes)
{
    return as_half2(mask_or(codes, both_halves(0x8000), codes >> 1 & both_halves(0x3f80)));
}
