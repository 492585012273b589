/* 32 codes are four words of eight. Under 8 bits, they become two words of low nibbles, and then their high bits. */
#include "weights/row_record.h"

#include <assert.h>

#include "weights/block_bits.h"

enum { RUN = 32 };
static const uint64_t each_byte = 0x0101010101010101u;

static size_t sub_count(const struct layout *layout, int columns)
{
    return layout->group < layout->block ? (size_t)(columns / layout->group) : 0;
}

size_t row_record_bytes(enum layout_id id, int columns)
{
    const struct layout *layout = &layouts[id];
    assert(layout->bits >= 4 && layout->scale_bits == 16);
    return (2 * (size_t)(columns / layout->block) + sub_count(layout, columns)) * (1 + layout->has_min) +
           (size_t)(columns / 8 * layout->bits);
}

static void write_run(const uint8_t *codes, int high_bits, uint8_t *bytes)
{
    uint64_t words[4], packed[3] = {0}, low = 15 * each_byte, high = ((1u << high_bits) - 1) * each_byte;
    memcpy(words, codes, sizeof words);
    for (int i = 0; i < 4; i++) {
        packed[i / 2] |= (words[i] & low) << i % 2 * 4;
        packed[2] |= (words[i] >> 4 & high) << i * high_bits;
    }
    if (high_bits == 1) /* each byte is half empty, so the word folds in two */
        packed[2] |= packed[2] >> 28;
    memcpy(bytes, packed, 16 + 4 * (size_t)high_bits);
}

static inline void read_runs(const uint8_t *bytes, int high_bits, int columns, uint8_t *codes)
{
    uint64_t low = 15 * each_byte, high = ((1u << high_bits) - 1) * each_byte;
    for (int first = 0; first < columns; first += RUN, bytes += 16 + 4 * high_bits) {
        uint64_t words[4], packed[3] = {0};
        memcpy(packed, bytes, 16 + 4 * (size_t)high_bits);
        if (high_bits == 1)
            packed[2] |= packed[2] << 28;
        for (int i = 0; i < 4; i++)
            words[i] = (packed[i / 2] >> i % 2 * 4 & low) | (packed[2] >> i * high_bits & high) << 4;
        memcpy(codes + first, words, sizeof words);
    }
}

void row_record_write(const struct matrix_row *row, enum layout_id id, int columns, uint8_t *record)
{
    const struct layout *layout = &layouts[id];
    for (int mins = 0; mins <= layout->has_min; mins++) {
        for (int block = 0; block < columns / layout->block; block++, record += 2)
            memcpy(record, &(uint16_t){float_to_f16((mins ? row->mins : row->scales)[block])}, 2);
        memcpy(record, mins ? row->sub_mins : (uint8_t *)row->sub_scales, sub_count(layout, columns));
        record += sub_count(layout, columns);
    }
    if (layout->bits == 8)
        memcpy(record, row->codes, (size_t)columns);
    for (int first = 0; layout->bits < 8 && first < columns; first += RUN)
        write_run(row->codes + first, layout->bits - 4, record + first / 8 * layout->bits);
}

void row_record_read(const uint8_t *record, enum layout_id id, int columns, struct matrix_row *row)
{
    const struct layout *layout = &layouts[id];
    for (int mins = 0; mins <= layout->has_min; mins++) {
        uint8_t *subs = mins ? row->sub_mins : (uint8_t *)row->sub_scales;
        for (int block = 0; block < columns / layout->block; block++, record += 2)
            (mins ? row->mins : row->scales)[block] = read_half(record);
        memset(subs, 1, (size_t)(columns / layout->block));
        memcpy(subs, record, sub_count(layout, columns));
        record += sub_count(layout, columns);
    }
    /* Constant widths let the compiler unroll. */
    if (layout->bits == 8)
        memcpy(row->codes, record, (size_t)columns);
    else if (layout->bits == 4)
        read_runs(record, 0, columns, row->codes);
    else if (layout->bits == 5)
        read_runs(record, 1, columns, row->codes);
    else
        read_runs(record, 2, columns, row->codes);
    row->row_scale = 1;
}
