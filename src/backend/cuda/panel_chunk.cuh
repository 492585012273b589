// One warp's product of a *chunk* of a coded panel, in shared memory, with *octets* of eight coded rows.
//
// Weights are the tensor cores' A operand. Lane 4g + t has outputs 4g to 4g + 3, and of each *piece* of 16 columns the
// quad t. Its results are for rows t and t + 4 of each octet.
#pragma once

#include "backend/cuda/code_tables.cuh"
#include "backend/cuda/coded_rows.cuh"
#include "backend/panel_format.h"

extern "C" {
#include "backend/cuda/panel_kernels.h"
}

PACKING_INLINE layout coded_layout(layout_id wanted)
{
#define LAYOUT_CASE(id, ...)                                                                                           \
    if (wanted == (id))                                                                                                \
        return {__VA_ARGS__};
    CODED_LAYOUTS(LAYOUT_CASE)
#undef LAYOUT_CASE
    return {};
}

PACKING_INLINE int panel_chunk_bytes(layout coding)
{
    return coded_columns(coding.block) / coding.block * block_bytes(coding);
}

// Lanes read the same outputs of up to four lines at once, which would share their banks.
DEVICE int swizzled(int offset)
{
    return offset ^ (offset >> 2 & 0x60);
}

// The row of an octet that the lane gives to the tensor cores. In shared memory, rows four apart share no bank.
DEVICE int operand_row_index()
{
    return lane_index() / 4 % 2 * 4 + lane_index() / 8;
}

// A lane's place in the first octet's chunks.
struct octet_rows {
    const uint8_t *operand;
    const uint8_t *results[2];
};

// A lane's numbers for one octet, as the tensor cores leave them: by output, then by row.
template <typename T>
struct octet_sums {
    T of[8];
};

struct four_words {
    uint32_t of[4];
};

DEVICE four_words load_words(const uint8_t *from)
{
    const uint4 words = at<uint4>(from);
    return {words.x, words.y, words.z, words.w};
}

// In either direction. What crosses between bytes must be masked away.
DEVICE uint32_t move_field(uint32_t word, int from, int to)
{
    return __funnelshift_r(word, word, from + 32 - to);
}

template <layout_id LAYOUT, int BLOCK_BYTES = block_bytes(coded_layout(LAYOUT))>
class panel_chunk
{
    static constexpr int BITS = coded_layout(LAYOUT).bits, GROUP = coded_layout(LAYOUT).group,
                         ZERO = coded_layout(LAYOUT).zero, SUB_BITS = coded_layout(LAYOUT).sub_bits;
    static constexpr int RUN_BYTES = run_bytes(coded_layout(LAYOUT)), SUBS_AT = sub_scales_offset(coded_layout(LAYOUT)),
                         CODES_AT = codes_offset(coded_layout(LAYOUT));
    static constexpr bool HAS_MIN = coded_layout(LAYOUT).has_min, SHORT = has_short_scales(coded_layout(LAYOUT));
    static constexpr code_table TABLE = coded_layout(LAYOUT).table;
    // Where zero is the middle code, a code in a byte's top bits is signed once the highest is flipped.
    static constexpr bool CENTRED = !HAS_MIN && TABLE == NO_TABLE && 2 * ZERO == 1 << BITS;
    static constexpr int RAISED = CENTRED ? 8 - BITS : 0;

  public:
    static constexpr layout_id LAYOUT_ID = LAYOUT;
    static constexpr int BLOCK = coded_layout(LAYOUT).block, COLUMNS = coded_columns(BLOCK), BLOCKS = COLUMNS / BLOCK;
    static constexpr int BYTES = BLOCKS * BLOCK_BYTES, STAGE_BYTES = ROUND_UP(BYTES, LINE_BYTES);
    static constexpr int ROW_BYTES = coded_row_bytes(BLOCK);

    uint8_t *memory;

    // By so many threads, of which this is one. Bytes past `available` become zeros, and so add nothing.
    template <int THREADS>
    DEVICE void fetch(const uint8_t *from, int available, int thread) const
    {
        uint8_t *to = memory + swizzled(16 * thread);
        from += 16 * thread, available -= 16 * thread;
#pragma unroll
        for (int offset = 0; offset < BYTES; offset += 16 * THREADS)
            if (offset + 16 * THREADS <= BYTES || offset + 16 * thread < BYTES)
                copy_async(to + offset, from + offset, offset < available);
    }

    // Calls use(block, octet, terms) for each block in order. The CPU's sum is the chain of fma(term, row's scale,
    // sum).
    template <int OCTETS, typename Use>
    DEVICE void multiply(const octet_rows &rows, Use use) const
    {
        constexpr int STEP = GROUP == 16 ? 1 : 2, BLOCK_PIECES = BLOCK / 16;
        four_words inputs[OCTETS];
        octet_sums<int> totals[OCTETS];
#pragma unroll
        for (int piece = 0; piece < COLUMNS / 16; piece += STEP) {
            const int block = piece / BLOCK_PIECES, own = piece % BLOCK_PIECES;
            const four_words low = values(block, own), high = values(block, own + STEP - 1);
#pragma unroll
            for (int n = 0; n < OCTETS; n++) {
                if (piece % 4 == 0)
                    inputs[n] = load_words(rows.operand + 8 * n * ROW_BYTES + 16 * piece + lane_index() % 4 * 16);
                add_step(totals[n], own, low, high, &inputs[n].of[piece % 4]);
            }
            if (own + STEP < BLOCK_PIECES)
                continue;
#pragma unroll
            for (int n = 0; n < OCTETS; n++)
                use(block, n, terms_of(totals[n], block, rows, 8 * n * ROW_BYTES));
        }
    }

    // Of the lane's two rows.
    static DEVICE float2 row_scales(const octet_rows &rows, int block, int octet)
    {
        const int offset = 8 * octet * ROW_BYTES + coded_scales_offset(BLOCK);
        return {block_float(rows.results[0] + offset, block), block_float(rows.results[1] + offset, block)};
    }

    // The weights of the lane's quad in one piece, for one of its outputs.
    DEVICE float4 weights(int piece, int output) const
    {
        const int block = piece * 16 / BLOCK, own = piece % (BLOCK / 16);
        const uint32_t codes = values(block, own).of[output];
        const int sub = SUB_BITS ? sub_scale(own * 16 / GROUP, output) : 1;
        const float scale = halves(block, 0).of[output] * (1.0f / (1 << RAISED));
        const float min = HAS_MIN ? halves(block, 1).of[output] * float(sub_min(own * 16 / GROUP, output)) : 0;
        auto weight = [&](int i) {
            return scale * float(sub * (HAS_MIN ? int(uint8_t(codes >> 8 * i)) : int8_t(codes >> 8 * i))) - min;
        };
        return {weight(0), weight(1), weight(2), weight(3)};
    }

  protected:
    // One load serves up to four blocks.
    static DEVICE float block_float(const uint8_t *floats, int block)
    {
        if constexpr (BLOCKS < 4)
            return at<float>(floats + 4 * block);
        return __uint_as_float(load_words(floats + block / 4 * 16).of[block % 4]);
    }

    // `offset` is known at compile time, and the swizzle repeats after four lines.
    DEVICE const uint8_t *place(int offset, int lane_offset) const
    {
        return memory + (offset & ~511) + swizzled((offset & 511) + lane_offset);
    }

    DEVICE four_words line(int offset, int lane_lines = 0) const
    {
        return load_words(place(offset, lane_lines * LINE_BYTES + lane_index() / 4 * 16));
    }

    // As bytes: unsigned with a min, and otherwise signed. They are 2^RAISED times too large.
    DEVICE four_words values(int block, int piece) const
    {
        const int run = block * BLOCK_BYTES + CODES_AT + piece / 2 * RUN_BYTES, half = piece % 2, t = lane_index() % 4;
        four_words words = BITS == 8   ? line(run + 4 * half * LINE_BYTES, t)
                           : BITS == 2 ? line(run + half * LINE_BYTES)
                                       : line(run + 2 * half * LINE_BYTES, t / 2);
        four_words high = {};
        if constexpr (BITS == 5 || BITS == 6)
            high = line(run + (4 + half * (BITS - 5)) * LINE_BYTES);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t &word = words.of[i];
            if constexpr (BITS < 8)
                word = move_field(word, BITS == 2 ? 2 * t : t % 2 * 4, RAISED);
            if constexpr (BITS == 5 || BITS == 6) {
                const uint32_t top = move_field(high.of[i], BITS == 5 ? 4 * half + t : 2 * t, RAISED + 4);
                word = (word & (15u << RAISED) * EACH_BYTE) | (top & ~((15u << RAISED) * EACH_BYTE));
            }
            word &= (((1u << BITS) - 1) << RAISED) * EACH_BYTE;
            if constexpr (TABLE != NO_TABLE)
                word = look_up<TABLE, 0>(__byte_perm(word | word >> 4, 0, 0x4420));
            else if constexpr (!HAS_MIN)
                word = (word + (CENTRED ? 0 : 128 - ZERO) * EACH_BYTE) ^ 128 * EACH_BYTE;
        }
        return words;
    }

    DEVICE int sub_scale(int group, int output) const
    {
        const uint32_t word = line(SUBS_AT + group / 4 * LINE_BYTES).of[output];
        if constexpr (HAS_MIN)
            return __byte_perm(word & ((1 << SUB_BITS) - 1) * EACH_BYTE, 0, 0x4440 + group % 4);
        else
            return signed_byte(word, group % 4);
    }

    // Those of four groups, from the one that is 4 * `index` on.
    DEVICE uint32_t sub_mins(int index, int output) const
    {
        auto word = [&](int which) { return line(SUBS_AT, which).of[output]; };
        if constexpr (SUB_BITS == 4)
            return word(index) >> 4 & 15 * EACH_BYTE;
        const uint32_t last = mask_or(word(2) >> 2, 0x30 * EACH_BYTE,
                                      mask_or(word(1) >> 4, 0x0c * EACH_BYTE, word(0) >> 6 & 3 * EACH_BYTE));
        return index ? last : word(2) & 63 * EACH_BYTE;
    }

    DEVICE int sub_min(int group, int output) const
    {
        return SUB_BITS ? sub_mins(group / 4, output) >> group % 4 * 8 & 0xff : 1;
    }

    struct four_floats {
        float of[4];
    };

    // A block's scales, or its mins.
    DEVICE four_floats halves(int block, int index) const
    {
        if constexpr (SHORT) {
            const uint32_t bytes = at<uint32_t>(place(block * BLOCK_BYTES, lane_index() / 4 * 4));
            auto widen = [&](int i) { return __uint_as_float((bytes >> 8 * i & 0xff) << 20) * 0x1p112f; };
            return {widen(0), widen(1), widen(2), widen(3)};
        }
        const uint2 bits = at<uint2>(place(block * BLOCK_BYTES + index * HALVES_BYTES, lane_index() / 4 * 8));
        const float2 low = __half22float2(as_half2(bits.x)), high = __half22float2(as_half2(bits.y));
        return {low.x, low.y, high.x, high.y};
    }

    // Without sub-scales, totals are small enough to count in the low bits of ROUNDING_BIAS, which saves converting
    // them.
    DEVICE void add_step(octet_sums<int> &totals, int piece, const four_words &low, const four_words &high,
                         const uint32_t *inputs) const
    {
#pragma unroll
        for (int pair = 0; pair < 4; pair += 2) {
            int dots[4], *own = &totals.of[2 * pair];
#pragma unroll
            for (int i = 0; i < 4; i++)
                dots[i] = SUB_BITS ? 0 : piece ? own[i] : int(__float_as_uint(ROUNDING_BIAS));
            if constexpr (GROUP == 16)
                mma_bytes<HAS_MIN>(dots, low.of[pair], low.of[pair + 1], inputs[0]);
            else
                mma_bytes<HAS_MIN>(dots, {low.of[pair], low.of[pair + 1], high.of[pair], high.of[pair + 1]}, inputs[0],
                                   inputs[1]);
#pragma unroll
            for (int i = 0; i < 4; i++)
                own[i] =
                    SUB_BITS ? (piece ? own[i] : 0) + dots[i] * sub_scale(piece * 16 / GROUP, pair + i / 2) : dots[i];
        }
    }

    // The sub-mins of the lane's four pieces, as two pairs of float16.
    DEVICE uint2 piece_mins(int output) const
    {
        const int t = lane_index() % 4;
        const uint32_t bytes = GROUP == 16 ? sub_mins(t, output)
                                           : __byte_perm(sub_mins(0, output), sub_mins(1, output), 0x1100 + 0x2222 * t);
        auto widen = [&](uint32_t picks) { // under the byte 0x64, a byte reads as 1024 + itself
            return as_bits(__hsub2_rn(as_half2(__byte_perm(bytes, 0x64, picks)), as_half2(both_halves(0x6400))));
        };
        return {widen(0x4140), widen(0x4342)};
    }

    // The sum of sub_min * code. With sub-mins it is a float16 product of small integers, and so exact.
    DEVICE octet_sums<float> min_totals(int block, const octet_rows &rows, int octet_offset) const
    {
        const int offset = octet_offset + coded_sums_offset(BLOCK);
        octet_sums<float> totals = {};
        if constexpr (SUB_BITS) {
            const uint2 sums = at<uint2>(rows.operand + offset + lane_index() % 4 * 8);
#pragma unroll
            for (int pair = 0; pair < 4; pair += 2) {
                const uint2 even = piece_mins(pair), odd = piece_mins(pair + 1);
                mma(&totals.of[2 * pair], {even.x, odd.x, even.y, odd.y}, sums.x, sums.y);
            }
        } else {
#pragma unroll
            for (int i = 0; i < 8; i++)
                totals.of[i] = block_float(rows.results[i % 2] + offset, block);
        }
        return totals;
    }

    DEVICE octet_sums<float> terms_of(const octet_sums<int> &totals, int block, const octet_rows &rows,
                                      int octet_offset) const
    {
        const four_floats scales = halves(block, 0);
        octet_sums<float> terms;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float scale = scales.of[i / 2] * (1.0f / (1 << RAISED)); // times the bias, it is exact
            terms.of[i] = SUB_BITS ? scale * float(totals.of[i])
                                   : fmaf(scale, __uint_as_float(totals.of[i]), scale * -ROUNDING_BIAS);
        }
        if constexpr (HAS_MIN) {
            const four_floats mins = halves(block, 1);
            const octet_sums<float> sums = min_totals(block, rows, octet_offset);
#pragma unroll
            for (int i = 0; i < 8; i++)
                terms.of[i] = fmaf(-mins.of[i / 2], sums.of[i], terms.of[i]);
        }
        return terms;
    }
};

DEVICE void add_terms(octet_sums<float> &sums, const octet_sums<float> &terms, float2 row_scales)
{
#pragma unroll
    for (int i = 0; i < 8; i++)
        sums.of[i] = fmaf(terms.of[i], i % 2 ? row_scales.y : row_scales.x, sums.of[i]);
}

// For a lambda that the compiler would find too large to inline. What it captures would then leave the registers.
#define INLINED __attribute__((always_inline))

// Calls `use` with a chunk of the layout, which has no memory yet.
template <typename Use>
DEVICE void with_ordinary_chunk(layout_id layout, Use use)
{
    switch (layout) {
#define CHUNK_CASE(id, ...)                                                                                            \
    case id:                                                                                                           \
        use(panel_chunk<id>());                                                                                        \
        break;
        CODED_LAYOUTS(CHUNK_CASE)
#undef CHUNK_CASE
    default:
        break;
    }
}
