/* The stored types, and how each unpacks into a layout. The byte loops have fixed lengths, so that they vectorise. */
#include "weights/tensor.h"

#include "backend/compact.h"
#include "base/alloc.h"
#include "weights/block_bits.h"
#include "weights/grid_types.h"
#include "weights/scaled_codes.h"

enum {
    Q4_0_BYTES = 18,
    Q4_1_BYTES = 20,
    Q5_0_BYTES = 22,
    Q5_1_BYTES = 24,
    Q8_0_BYTES = 34,
    Q2_K_BYTES = 84,
    Q3_K_BYTES = 110,
    Q4_K_BYTES = 144,
    Q5_K_BYTES = 176,
    Q6_K_BYTES = 210,
    IQ4_XS_BYTES = 136,
    MXFP4_BYTES = 17,
    NVFP4_BYTES = 36,
    Q1_0_BYTES = 18,
    Q2_0_BYTES = 18,
    TQ1_0_BYTES = 54,
    TQ2_0_BYTES = 66,
};

/* The low nibbles of `count` bytes, then their high nibbles. */
static inline void split_nibbles(const uint8_t *restrict bytes, int count, uint8_t *restrict codes)
{
    for (int i = 0; i < count; i++) {
        codes[i] = bytes[i] & 15;
        codes[count + i] = bytes[i] >> 4;
    }
}

/* Bit i of the four bytes becomes the fifth bit of code i. */
static inline void add_fifth_bits(const uint8_t *restrict bytes, uint8_t *restrict codes)
{
    for (int i = 0; i < 4; i++) {
        uint64_t eight;
        memcpy(&eight, codes + 8 * i, 8);
        eight |= bits_to_bytes(bytes[i]) << 4;
        memcpy(codes + 8 * i, &eight, 8);
    }
}

static void unpack_32_bit(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    memcpy(out->codes, bytes, (size_t)columns * 4);
}

static void unpack_16_bit(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    memcpy(out->codes, bytes, (size_t)columns * 2);
}

static void unpack_q4_0(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    for (int block = 0; block < columns / 32; block++, bytes += Q4_0_BYTES) {
        out->scales[block] = read_half(bytes);
        split_nibbles(bytes + 2, 16, out->codes + 32 * block);
    }
    memset(out->sub_scales, 1, (size_t)columns / 32);
}

static void unpack_q5_0(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    for (int block = 0; block < columns / 32; block++, bytes += Q5_0_BYTES) {
        out->scales[block] = read_half(bytes);
        split_nibbles(bytes + 6, 16, out->codes + 32 * block);
        add_fifth_bits(bytes + 2, out->codes + 32 * block);
    }
    memset(out->sub_scales, 1, (size_t)columns / 32);
}

static void unpack_q5_1(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    for (int block = 0; block < columns / 32; block++, bytes += Q5_1_BYTES) {
        out->scales[block] = read_half(bytes);
        out->mins[block] = -read_half(bytes + 2);
        split_nibbles(bytes + 8, 16, out->codes + 32 * block);
        add_fifth_bits(bytes + 4, out->codes + 32 * block);
    }
    memset(out->sub_scales, 1, (size_t)columns / 32);
    memset(out->sub_mins, 1, (size_t)columns / 32);
}

static inline void offset_signed_bytes(const uint8_t *restrict bytes, uint8_t *restrict codes)
{
    for (int i = 0; i < 32; i++)
        codes[i] = bytes[i] ^ 128;
}

static void unpack_q8_0(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    for (int block = 0; block < columns / 32; block++, bytes += Q8_0_BYTES) {
        out->scales[block] = read_half(bytes);
        offset_signed_bytes(bytes + 2, out->codes + 32 * block);
    }
    memset(out->sub_scales, 1, (size_t)columns / 32);
}

/* The first 16 bytes of Q4_K and Q5_K: a scale, a min, and eight 6-bit pairs. Groups 0 to 3 have a byte each for
 * scale and min, whose two spare bits complete the nibbles of groups 4 to 7. */
static void unpack_k_scales(const uint8_t *bytes, int block, struct matrix_row *out)
{
    out->scales[block] = read_half(bytes);
    out->mins[block] = read_half(bytes + 2);
    uint32_t words[3];
    memcpy(words, bytes + 4, sizeof words);
    uint32_t scales[2] = {words[0] & 0x3f3f3f3f, (words[2] & 0x0f0f0f0f) | (words[0] >> 2 & 0x30303030)};
    uint32_t mins[2] = {words[1] & 0x3f3f3f3f, (words[2] >> 4 & 0x0f0f0f0f) | (words[1] >> 2 & 0x30303030)};
    memcpy(out->sub_scales + 8 * block, scales, 8);
    memcpy(out->sub_mins + 8 * block, mins, 8);
}

static void unpack_q4_k(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    for (int block = 0; block < columns / 256; block++, bytes += Q4_K_BYTES) {
        unpack_k_scales(bytes, block, out);
        for (int part = 0; part < 4; part++)
            split_nibbles(bytes + 16 + 32 * part, 32, out->codes + 256 * block + 64 * part);
    }
}

/* A plane is 32 bytes that hold the high bits of several runs of 32 codes; `shift` and `mask` pick one run's. */
static inline void add_high_bits(const uint8_t *restrict plane, int shift, uint64_t mask, uint8_t *restrict codes)
{
    uint64_t high[4], low[4];
    memcpy(high, plane, 32);
    memcpy(low, codes, 32);
    for (int i = 0; i < 4; i++)
        low[i] |= (high[i] >> shift & mask * 0x0101010101010101u) << 4;
    memcpy(codes, low, 32);
}

static void unpack_q5_k(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    for (int block = 0; block < columns / 256; block++, bytes += Q5_K_BYTES) {
        uint8_t *codes = out->codes + 256 * block;
        unpack_k_scales(bytes, block, out);
        for (int part = 0; part < 4; part++)
            split_nibbles(bytes + 48 + 32 * part, 32, codes + 64 * part);
        for (int run = 0; run < 8; run++)
            add_high_bits(bytes + 16, run, 1, codes + 32 * run);
    }
}

static void unpack_q6_k(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    for (int block = 0; block < columns / 256; block++, bytes += Q6_K_BYTES) {
        for (int half = 0; half < 2; half++) {
            uint8_t *codes = out->codes + 256 * block + 128 * half;
            split_nibbles(bytes + 64 * half, 64, codes);
            for (int run = 0; run < 4; run++)
                add_high_bits(bytes + 128 + 32 * half, 2 * run, 3, codes + 32 * run);
        }
        memcpy(out->sub_scales + 16 * block, bytes + 192, 16);
        out->scales[block] = read_half(bytes + 208);
    }
}

static void unpack_iq4_xs(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    for (int block = 0; block < columns / 256; block++, bytes += IQ4_XS_BYTES) {
        out->scales[block] = read_half(bytes);
        for (int group = 0; group < 8; group++) {
            int high = bytes[2 + group / 4] >> 2 * (group % 4) & 3;
            int low = bytes[4 + group / 2] >> 4 * (group % 2) & 15;
            out->sub_scales[8 * block + group] = (int8_t)((high << 4 | low) - 32);
            split_nibbles(bytes + 8 + 16 * group, 16, out->codes + 256 * block + 32 * group);
        }
    }
}

static void unpack_q4_1(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    for (int block = 0; block < columns / 32; block++, bytes += Q4_1_BYTES) {
        out->scales[block] = read_half(bytes);
        out->mins[block] = -read_half(bytes + 2);
        split_nibbles(bytes + 4, 16, out->codes + 32 * block);
    }
    memset(out->sub_scales, 1, (size_t)columns / 32);
    memset(out->sub_mins, 1, (size_t)columns / 32);
}

static void unpack_mxfp4(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    for (int block = 0; block < columns / 32; block++, bytes += MXFP4_BYTES) {
        out->scales[block] = bytes[0];
        split_nibbles(bytes + 1, 16, out->codes + 32 * block);
    }
    memset(out->sub_scales, 1, (size_t)columns / 32);
    settle_mxfp4_scales(columns / 32, out);
}

/* Q3_K has no layout of its own size. A code is a high bit over two low ones, and its zero of 4 moves to the
 * layout's 8. */
static inline void join_three_bits(const uint8_t *restrict high, const uint8_t *restrict low, int run,
                                   uint8_t *restrict codes)
{
    for (int i = 0; i < 32; i++)
        codes[i] = (uint8_t)(((high[i] >> run & 1) << 2 | (low[i] >> 2 * (run % 4) & 3)) + 8 - 4);
}

static void unpack_q3_k(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    for (int block = 0; block < columns / 256; block++, bytes += Q3_K_BYTES) {
        for (int run = 0; run < 8; run++)
            join_three_bits(bytes, bytes + 32 + 32 * (run / 4), run, out->codes + 256 * block + 32 * run);
        for (int group = 0; group < 16; group++) {
            int low = bytes[96 + group % 8] >> 4 * (group / 8) & 15;
            int high = bytes[104 + group % 4] >> 2 * (group / 4) & 3;
            out->sub_scales[16 * block + group] = (int8_t)((high << 4 | low) - 32);
        }
        out->scales[block] = read_half(bytes + 108);
    }
}

static inline void take_two_bits(const uint8_t *restrict bytes, int shift, uint8_t *restrict codes)
{
    for (int i = 0; i < 32; i++)
        codes[i] = bytes[i] >> shift & 3;
}

static void unpack_q2_k(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    for (int block = 0; block < columns / 256; block++, bytes += Q2_K_BYTES) {
        for (int group = 0; group < 16; group++) {
            out->sub_scales[16 * block + group] = (int8_t)(bytes[group] & 15);
            out->sub_mins[16 * block + group] = bytes[group] >> 4;
        }
        for (int run = 0; run < 8; run++)
            take_two_bits(bytes + 16 + 32 * (run / 4), 2 * (run % 4), out->codes + 256 * block + 32 * run);
        out->scales[block] = read_half(bytes + 80);
        out->mins[block] = read_half(bytes + 82);
    }
}

static void unpack_nvfp4(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    for (int block = 0; block < columns / 16; block++) {
        const uint8_t *four = bytes + block / 4 * NVFP4_BYTES;
        int scale = four[block % 4] & 0x7f;
        out->scales[block] = scale == 0x7f ? 0 : e4m3_to_float((uint8_t)scale) / 2; /* the table is doubled */
        split_nibbles(four + 4 + 8 * (block % 4), 8, out->codes + 16 * block);
    }
    memset(out->sub_scales, 1, (size_t)columns / 16);
}

static void unpack_e4m3(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    for (int i = 0; i < columns; i++)
        ((uint16_t *)out->codes)[i] = e4m3_over_256(bytes[i]);
    memcpy(out->fp8, bytes, (size_t)columns);
    out->row_scale = 256;
}

/* The next four types all become blocks of 64 codes, where code 1 means 0. */
static void spread_scale(const uint8_t *half, int first_column, int columns, struct matrix_row *out)
{
    for (int block = first_column / 64; block < (first_column + columns) / 64; block++) {
        out->scales[block] = read_half(half);
        out->sub_scales[block] = 1;
    }
}

static void unpack_q2_0(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    for (int first = 0; first < columns; first += 64, bytes += Q2_0_BYTES) {
        spread_scale(bytes, first, 64, out);
        for (int i = 0; i < 16; i++) {
            uint32_t four = (bytes[2 + i] | (uint32_t)bytes[2 + i] << 12);
            four = (four | four << 6) & 0x03030303;
            memcpy(out->codes + first + 4 * i, &four, sizeof four);
        }
    }
}

static void unpack_q1_0(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    for (int first = 0; first < columns; first += 128, bytes += Q1_0_BYTES) {
        spread_scale(bytes, first, 128, out);
        for (int i = 0; i < 16; i++) {
            uint64_t eight = bits_to_bytes(bytes[2 + i]) * 2;
            memcpy(out->codes + first + 8 * i, &eight, sizeof eight);
        }
    }
}

static void unpack_tq2_0(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    for (int first = 0; first < columns; first += 256, bytes += TQ2_0_BYTES) {
        spread_scale(bytes + 64, first, 256, out);
        for (int run = 0; run < 8; run++)
            take_two_bits(bytes + 32 * (run / 4), 2 * (run % 4), out->codes + first + 32 * run);
    }
}

/* A byte is a fraction, whose first digits in base 3 are codes `count` columns apart. Returns where the codes end. */
static inline uint8_t *take_ternary(const uint8_t *restrict bytes, int count, int digits, uint8_t *restrict codes)
{
    for (int digit = 0, power = 1; digit < digits; digit++, power *= 3)
        for (int i = 0; i < count; i++)
            *codes++ = (uint8_t)((bytes[i] * power & 255) * 3 >> 8);
    return codes;
}

static void unpack_tq1_0(const uint8_t *bytes, int columns, struct matrix_row *out)
{
    for (int first = 0; first < columns; first += 256, bytes += TQ1_0_BYTES) {
        spread_scale(bytes + 52, first, 256, out);
        uint8_t *codes = take_ternary(bytes, 32, 5, out->codes + first);
        codes = take_ternary(bytes + 32, 16, 5, codes);
        take_ternary(bytes + 48, 4, 4, codes);
    }
}

/* By GGUF's id. Safetensors calls the float types by the same names. */
static const struct tensor_type types[] = {
    [0] = {"F32", 1, 4, LAYOUT_F32, unpack_32_bit, false, NULL},
    [1] = {"F16", 1, 2, LAYOUT_F16, unpack_16_bit, false, NULL},
    [2] = {"Q4_0", 32, Q4_0_BYTES, LAYOUT_4_ZERO_32, unpack_q4_0, false, NULL},
    [3] = {"Q4_1", 32, Q4_1_BYTES, LAYOUT_4_MIN_32, unpack_q4_1, false, NULL},
    [6] = {"Q5_0", 32, Q5_0_BYTES, LAYOUT_5_ZERO_32, unpack_q5_0, false, NULL},
    [7] = {"Q5_1", 32, Q5_1_BYTES, LAYOUT_5_MIN_32, unpack_q5_1, false, NULL},
    [8] = {"Q8_0", 32, Q8_0_BYTES, LAYOUT_8_ZERO_32, unpack_q8_0, false, NULL},
    [10] = {"Q2_K", 256, Q2_K_BYTES, LAYOUT_2_MIN_256, unpack_q2_k, false, NULL},
    [11] = {"Q3_K", 256, Q3_K_BYTES, LAYOUT_4_ZERO_256, unpack_q3_k, false, &compacts[COMPACT_Q3_K]},
    [12] = {"Q4_K", 256, Q4_K_BYTES, LAYOUT_4_MIN_256, unpack_q4_k, false, NULL},
    [13] = {"Q5_K", 256, Q5_K_BYTES, LAYOUT_5_MIN_256, unpack_q5_k, false, NULL},
    [14] = {"Q6_K", 256, Q6_K_BYTES, LAYOUT_6_ZERO_256, unpack_q6_k, false, NULL},
    [16] = {"IQ2_XXS", 256, IQ2_XXS_BYTES, LAYOUT_4_IQ2_256, unpack_iq2_xxs, true, &compacts[COMPACT_IQ2_XXS]},
    [17] = {"IQ2_XS", 256, IQ2_XS_BYTES, LAYOUT_4_IQ2_256, unpack_iq2_xs, true, &compacts[COMPACT_IQ2_XS]},
    [18] = {"IQ3_XXS", 256, IQ3_XXS_BYTES, LAYOUT_4_IQ3_256, unpack_iq3_xxs, true, &compacts[COMPACT_IQ3_XXS]},
    [19] = {"IQ1_S", 256, IQ1_S_BYTES, LAYOUT_4_IQ2_256, unpack_iq1_s, true, &compacts[COMPACT_IQ1_S]},
    [20] = {"IQ4_NL", 32, Q4_0_BYTES, LAYOUT_4_TABLE_32, unpack_q4_0, false, NULL},
    [21] = {"IQ3_S", 256, IQ3_S_BYTES, LAYOUT_4_ODD_256, unpack_iq3_s, false, &compacts[COMPACT_IQ3_S]},
    [22] = {"IQ2_S", 256, IQ2_S_BYTES, LAYOUT_4_IQ2_256, unpack_iq2_s, true, &compacts[COMPACT_IQ2_S]},
    [23] = {"IQ4_XS", 256, IQ4_XS_BYTES, LAYOUT_4_TABLE_256, unpack_iq4_xs, false, NULL},
    [29] = {"IQ1_M", 256, IQ1_M_BYTES, LAYOUT_4_IQ2_256, unpack_iq1_m, true, &compacts[COMPACT_IQ1_M]},
    [30] = {"BF16", 1, 2, LAYOUT_BF16, unpack_16_bit, false, NULL},
    [34] = {"TQ1_0", 256, TQ1_0_BYTES, LAYOUT_2_ZERO_64, unpack_tq1_0, false, NULL},
    [35] = {"TQ2_0", 256, TQ2_0_BYTES, LAYOUT_2_ZERO_64, unpack_tq2_0, false, NULL},
    [39] = {"MXFP4", 32, MXFP4_BYTES, LAYOUT_4_FP4_32, unpack_mxfp4, true, NULL},
    [40] = {"NVFP4", 64, NVFP4_BYTES, LAYOUT_4_FP4_16, unpack_nvfp4, true, NULL},
    [41] = {"Q1_0", 128, Q1_0_BYTES, LAYOUT_2_ZERO_64, unpack_q1_0, false, NULL},
    [42] = {"Q2_0", 64, Q2_0_BYTES, LAYOUT_2_ZERO_64, unpack_q2_0, false, NULL},
    [43] = {"F8_E4M3", 1, 1, LAYOUT_F16, unpack_e4m3, true, &fp8_compacts[FP8_PLAIN]},
};

static const struct tensor_type unknown_type = {.name = "an unknown type"};

const struct tensor_type *tensor_type_from_gguf(uint32_t id)
{
    return id < COUNT_OF(types) && types[id].name ? &types[id] : &unknown_type;
}

const struct tensor_type *tensor_type_from_safetensors(const char *dtype)
{
    static const struct tensor_type packed[] = {
        {.name = "U8", .block_values = 1, .block_bytes = 1},
        {.name = "F8_E4M3", .block_values = 1, .block_bytes = 1},
        {.name = "U32", .block_values = 1, .block_bytes = 4},
        {.name = "I64", .block_values = 1, .block_bytes = 8},
        {.name = "I8", .block_values = 1, .block_bytes = 1},
        {.name = "I32", .block_values = 1, .block_bytes = 4},
        {.name = "F8_E5M2"},
        {.name = "F64"},
    };
    for (size_t i = 0; i < COUNT_OF(packed); i++)
        if (!strcmp(packed[i].name, dtype))
            return &packed[i];
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (types[i].block_values == 1 && !strcmp(types[i].name, dtype))
            return &types[i];
    return &unknown_type;
}
