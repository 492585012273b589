// Turns a packed chunk (packing.h) into tensor-core fragments, in registers.
#pragma once

#include "backend/cuda/code_tables.cuh"

// Moves bit `from` of each half to bit `to`. What crosses between the halves must be masked away.
DEVICE uint32_t move_bits(uint32_t bits, int from, int to)
{
    return from > to ? bits >> (from - to) : bits << (to - from);
}

// Where size and sign must move by different amounts, one multiplication does both, and nothing collides.
DEVICE uint32_t fp4_halves(uint32_t word, int n)
{
    const int size = fp4_size_position(n), sign = fp4_sign_position(n);
    const uint32_t moved = 9 - size == 15 - sign
                               ? word << (9 - size)
                               : (word & both_halves(7 << size | 1 << sign)) * (1 << (9 - size) | 1 << (15 - sign));
    return moved & both_halves(0x8e00);
}

template <layout_id LAYOUT>
class chunk_decoder
{
    static constexpr int BITS = format_of(LAYOUT).bits, GROUP = format_of(LAYOUT).group, ZERO = format_of(LAYOUT).zero;
    static constexpr scale_form FORM = format_of(LAYOUT).scale_form;
    static constexpr int SCALE_WORDS = scale_words(format_of(LAYOUT));
    static constexpr code_table TABLE = format_of(LAYOUT).table;

    const uint8_t *chunk;
    uint32_t scales[SCALE_WORDS + 1];

    // weight = code * scale + offset; the low halves are the even row's.
    struct affine {
        __half2 scale, offset;
    };

    // whole * field / 64. In the mantissa the field reads as 1 + field / 64.
    DEVICE __half2 six_bit_share(int field, __half2 whole) const
    {
        int word = 2 + field * 6 / 16, bit = field * 6 % 16, here = MIN(6, 16 - bit);
        uint32_t here_mask = ((1u << here) - 1) << 4;
        uint32_t bits = mask_or(move_bits(scales[word], bit, 4), both_halves(here_mask), both_halves(0x3c00));
        if (here < 6)
            bits = mask_or(scales[word + 1] << (4 + here), both_halves(0x3f0 ^ here_mask), bits);
        return __hfma2(as_half2(bits), whole, __hneg2(whole));
    }

    DEVICE affine group_affine(int group) const
    {
        if constexpr (FORM == SCALES_SIX_BIT)
            return {six_bit_share(2 * group, as_half2(scales[0])),
                    __hneg2(six_bit_share(2 * group + 1, as_half2(scales[1])))};
        else if constexpr (FORM == SCALES_SHORT)
            return {as_half2(move_bits(scales[group / 2], group % 2 * 8, 7) & both_halves(0x7f80)), as_half2(0)};
        else if constexpr (TABLE == TABLE_FP4)
            return {as_half2(scales[group]), as_half2(0)};
        else if constexpr (FORM == SCALES_WITH_MIN)
            return {as_half2(scales[2 * group]), __hneg2(as_half2(scales[2 * group + 1]))};
        else {
            __half2 scale = as_half2(scales[FORM == SCALES_BYTES ? SCALE_WORDS : group]);
            if constexpr (FORM == SCALES_BYTES) { // under the byte 0x64, a byte reads as 1024 + itself
                uint32_t biased = __byte_perm(scales[group / 2], 0x64, group % 2 ? 0x4342 : 0x4140);
                scale = __hmul2_rn(scale, __hsub2_rn(as_half2(biased), as_half2(both_halves(0x6480))));
            }
            constexpr uint32_t zero_codes = ZERO | ZERO << (odd_row_raised(format_of(LAYOUT)) ? 20 : 16);
            return {scale, __hmul2_rn(scale, as_half2(zero_codes | both_halves(0x8000)))};
        }
    }

    template <typename T>
    DEVICE T lane_words(int plane_offset, int run) const
    {
        return at<T>(chunk + plane_offset + (run * 32 + lane_index()) * sizeof(T));
    }

    DEVICE void load_nibbles(int slice, fragment (&codes)[4]) const
    {
        uint4 low = lane_words<uint4>(0, slice);
        const uint32_t words[4] = {low.x, low.y, low.z, low.w};
#pragma unroll
        for (int n = 0; n < 8; n++) {
            uint32_t *pair = &codes[n / 2].halves[n % 2 * 2];
            if constexpr (TABLE == TABLE_FP4) {
                pair[0] = fp4_halves(words[n / 2], n % 2 * 2);
                pair[1] = fp4_halves(words[n / 2], n % 2 * 2 + 1);
            } else if constexpr (TABLE != NO_TABLE) {
                uint32_t values = look_up<TABLE>(words[n / 2] >> n % 2 * 16);
                pair[0] = __byte_perm(values, 0, 0x4140);
                pair[1] = __byte_perm(values, 0, 0x4342);
            } else {
                pair[0] = words[n / 2] >> n % 2 * 8 & both_halves(0x0f);
                pair[1] = words[n / 2] >> n % 2 * 8 & both_halves(0xf0);
            }
        }
    }

    DEVICE void load_two_bits(int slice, fragment (&codes)[4]) const
    {
        uint2 words = lane_words<uint2>(0, slice);
#pragma unroll
        for (int n = 0; n < 8; n++) {
            uint32_t *pair = &codes[n / 2].halves[n % 2 * 2],
                     bits = (n < 4 ? words.x : words.y) >> (n % 2 * 8 + n / 2 % 2 * 2);
            pair[0] = bits & both_halves(0x03);
            pair[1] = bits & both_halves(0x30);
        }
    }

    DEVICE void add_high_bits(int slice, fragment (&codes)[4]) const
    {
        constexpr int plane = low_plane_bytes(format_of(LAYOUT));
        constexpr uint32_t mask = both_halves(BITS == 5 ? 0x10 : 0x30);
        uint2 high = BITS == 5 ? uint2{lane_words<uint32_t>(plane, slice)} : lane_words<uint2>(plane, slice);
#pragma unroll
        for (int n = 0; n < 8; n++) {
            uint32_t *pair = &codes[n / 2].halves[n % 2 * 2];
            uint32_t bits =
                move_bits(BITS == 6 && n >= 4 ? high.y : high.x, high_bit_position(format_of(LAYOUT), n), 4);
            pair[0] = mask_or(bits, mask, pair[0]);
            pair[1] = mask_or(bits, mask << 4, pair[1]);
        }
    }

    DEVICE void load_bytes(int slice, fragment (&codes)[4]) const
    {
#pragma unroll
        for (int run = 0; run < 2; run++) {
            uint4 bytes = lane_words<uint4>(0, 2 * slice + run);
            const uint32_t words[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
            for (int n = 0; n < 4; n++) {
                uint32_t *pair = &codes[2 * run + n / 2].halves[n % 2 * 2];
                pair[0] = words[n] & both_halves(0xff);
                pair[1] = __byte_perm(words[n], 0, 0x4341);
            }
        }
    }

  public:
    static constexpr int SLICES = chunk_columns(format_of(LAYOUT)) / SLICE_COLUMNS;
    static constexpr int BYTES = chunk_bytes(format_of(LAYOUT));

    DEVICE void open(const uint8_t *start)
    {
        chunk = start;
        const uint8_t *all = chunk + code_bytes(format_of(LAYOUT));
        int pair = lane_index() / 4;
#pragma unroll
        for (int word = 0; word < SCALE_WORDS; word += 4) {
            uint4 four = at<uint4>(all + (pair * SCALE_WORDS + word) * 4);
            scales[word] = four.x, scales[word + 1] = four.y, scales[word + 2] = four.z, scales[word + 3] = four.w;
        }
        if constexpr (FORM == SCALES_BYTES)
            scales[SCALE_WORDS] = at<uint32_t>(all + (8 * SCALE_WORDS + pair) * 4);
    }

    // `slice` must be known at compile time, or the scales leave their registers.
    DEVICE void decode(int slice, fragment (&weights)[4]) const
    {
        if constexpr (BITS == 16) {
#pragma unroll
            for (int step = 0; step < 4; step++) {
                uint4 halves = lane_words<uint4>(0, step);
                weights[step] = {halves.x, halves.y, halves.z, halves.w};
            }
        } else {
            if constexpr (BITS == 8)
                load_bytes(slice, weights);
            else if constexpr (BITS == 2)
                load_two_bits(slice, weights);
            else
                load_nibbles(slice, weights);
            if constexpr (BITS == 5 || BITS == 6)
                add_high_bits(slice, weights);
#pragma unroll
            for (int step = 0; step < 4; step++) {
                auto [scale, offset] = group_affine((slice * SLICE_COLUMNS + step * 16) / GROUP);
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    uint32_t &halves = weights[step].halves[i];
                    halves = as_bits(i % 2 ? __hfma2(as_half2(halves), __high2half2(scale), __high2half2(offset))
                                           : __hfma2(as_half2(halves), __low2half2(scale), __low2half2(offset)));
                }
            }
        }
    }
};

// Gives the bits that the float16 of each weight would have, in half the bytes.
template <int FORM>
class fp8_decoder
{
    const uint8_t *chunk;
    uint2 scales;

    DEVICE uint32_t widen(uint32_t codes, uint32_t word, int group) const
    {
        const float scale = __uint_as_float(FORM == FRAGMENTS_FP8 ? word : (word >> 8 * group & 255) << 23);
        const float2 values = __half22float2(e4m3_halves(codes));
        return to_halves(values.x * scale, values.y * scale);
    }

  public:
    static constexpr int SLICES = chunk_columns(format_of(FORM)) / SLICE_COLUMNS, BYTES = chunk_bytes(format_of(FORM));

    DEVICE void open(const uint8_t *start)
    {
        constexpr int CODE_BYTES = code_bytes(format_of(FORM));
        chunk = start, scales = at<uint2>(start + CODE_BYTES + lane_index() / 4 * sizeof scales);
    }

    DEVICE void decode(int slice, fragment (&weights)[4]) const
    {
#pragma unroll
        for (int run = 0; run < 2; run++) {
            const uint4 bytes = at<uint4>(chunk + ((2 * slice + run) * 32 + lane_index()) * sizeof(uint4));
            const uint32_t words[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
            for (int n = 0; n < 4; n++) {
                uint32_t *pair = &weights[2 * run + n / 2].halves[n % 2 * 2];
                pair[0] = widen(words[n] << 8, scales.x, 2 * slice + run);
                pair[1] = widen(words[n], scales.y, 2 * slice + run);
            }
        }
    }
};

// Calls `use` with a decoder for the fragment form, which with COMMON must be a common one.
template <bool COMMON = false, typename Use>
DEVICE void with_decoder(int form, Use use)
{
    switch (form) {
#define DECODER_CASE(id, decoder)                                                                                      \
    case id:                                                                                                           \
        if constexpr (!COMMON || is_common_form(id))                                                                   \
            use(decoder<id>());                                                                                        \
        break;
#define CODED_CASE(id, ...) DECODER_CASE(id, chunk_decoder)
        CODED_LAYOUTS(CODED_CASE)
        DECODER_CASE(FRAGMENTS_FP8, fp8_decoder)
        DECODER_CASE(FRAGMENTS_MXFP8, fp8_decoder)
#undef CODED_CASE
#undef DECODER_CASE
    default:
        use(chunk_decoder<LAYOUT_F16>());
    }
}
