#include "weights/mlx.h"

#include "base/half.h"

enum { BLOCK = 32, WORD_BITS = 32, MAX_BITS = 5 };

static bool is_matrix(const struct tensor *tensor, int rows)
{
    return tensor->dimensions == 2 && tensor->shape[0] == rows && tensor->shape[1] > 0;
}

static bool is_float_matrix(const struct tensor *tensor, int rows)
{
    return tensor && is_matrix(tensor, rows) && tensor->type->unpack;
}

bool mlx_measure(struct mlx_format *format, const struct tensor *codes, int rows, int columns, struct error *err)
{
    if (!format->biases)
        return failure(err,
                       "tensor %s is in one of MLX's float modes, which Roton cannot run; use a 4-bit affine folder",
                       codes->name);
    bool fits = !strcmp(codes->type->name, "U32") && is_matrix(codes, rows) && is_float_matrix(format->scales, rows) &&
                is_float_matrix(format->biases, rows) && format->scales->shape[1] == format->biases->shape[1] &&
                columns % (format->scales->shape[1] * BLOCK) == 0 && codes->shape[1] * WORD_BITS % columns == 0;
    if (!fits)
        return failure(err, "tensor %s, its scales and its biases do not make the %d by %d that the settings call for",
                       codes->name, rows, columns);
    int64_t bits = codes->shape[1] * WORD_BITS / columns;
    if (bits > MAX_BITS)
        return failure(err,
                       "tensor %s has %lld-bit MLX codes, and Roton runs up to %d; use the 4-bit folder, or the "
                       "BF16 one with --quantize q8",
                       codes->name, (long long)bits, MAX_BITS);
    format->bits = (int)bits;
    format->group = columns / (int)format->scales->shape[1];
    return true;
}

static float read_as_f16(const struct tensor *tensor, const uint8_t *row, int index)
{
    uint32_t bits = 0;
    size_t size = (size_t)tensor->type->block_bytes;
    memcpy(&bits, row + (size_t)index * size, size);
    if (tensor->type->layout == LAYOUT_F16)
        return f16_to_float((uint16_t)bits);
    return f16_to_float(float_to_f16(size == 2 ? bf16_to_float((uint16_t)bits) : float_from_bits(bits)));
}

static inline void split_pairs(const uint8_t *restrict bytes, uint8_t *restrict codes)
{
    for (int i = 0; i < BLOCK / 2; i++) {
        codes[2 * i] = bytes[i] & 15;
        codes[2 * i + 1] = bytes[i] >> 4;
    }
}

/* Eight codes fill a whole number of bytes. */
static void split_stream(const uint8_t *bytes, int bits, uint8_t *codes)
{
    for (int first = 0; first < BLOCK; first += 8) {
        uint64_t stream = 0;
        for (int i = 0; i < bits; i++)
            stream |= (uint64_t)*bytes++ << 8 * i;
        for (int i = 0; i < 8; i++)
            codes[first + i] = (uint8_t)(stream >> bits * i & ((1u << bits) - 1));
    }
}

void mlx_unpack(const struct mlx_format *format, const uint8_t *codes, const uint8_t *scales, const uint8_t *biases,
                int columns, struct matrix_row *out)
{
    for (int group = 0, block = 0; group < columns / format->group; group++) {
        float scale = read_as_f16(format->scales, scales, group), min = -read_as_f16(format->biases, biases, group);
        for (int i = 0; i < format->group; i += BLOCK, block++, codes += BLOCK / 8 * format->bits) {
            out->scales[block] = scale;
            out->mins[block] = min;
            if (format->bits == 4)
                split_pairs(codes, out->codes + BLOCK * block);
            else
                split_stream(codes, format->bits, out->codes + BLOCK * block);
        }
    }
    memset(out->sub_scales, 1, (size_t)columns / BLOCK);
    memset(out->sub_mins, 1, (size_t)columns / BLOCK);
}
