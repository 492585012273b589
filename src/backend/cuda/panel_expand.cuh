// One warp's expansion of a compact chunk without a grid (backend/compact_format.h) to an ordinary one in shared
// memory. A lane takes one output. It reads all of its words before it writes any, so that the loads are in flight
// together.
#pragma once

#include "backend/cuda/panel_grid.cuh"

PACKING_INLINE bool is_expanded_to(layout_id layout, compact_id form)
{
    return !compact_traits(form).point_columns && fits_form(layout, compact_traits(form));
}

PACKING_INLINE bool may_need_expanding(layout_id id)
{
    bool any = false;
    for (int form = 0; form < COMPACT_COUNT; form++)
        any |= is_expanded_to(id, compact_id(form));
    return any;
}

// The lane's word of the line that starts at `offset`.
DEVICE void store_line(uint8_t *chunk, int offset, uint32_t word)
{
    at<uint32_t>(chunk + (offset & ~511) + swizzled((offset & 511) + 4 * lane_index())) = word;
}

template <typename Chunk, compact_id ID>
DEVICE void expand_sizes(const uint8_t *from, int available, uint8_t *to)
{
    constexpr layout CODING = coded_layout(Chunk::LAYOUT_ID);
    constexpr int BITS = compact_traits(ID).size_bits, HEADER = codes_offset(CODING), RUNS = block_runs(CODING);
    constexpr int HEADER_LINES = DIVIDE_UP(HEADER, LINE_BYTES), STORED = HEADER + RUNS * BITS * LINE_BYTES;
    constexpr int ORDINARY = block_bytes(CODING);
    constexpr uint32_t OFFSETS = compact_traits(ID).offset * uint32_t(EACH_NIBBLE);
    auto in_header = [](int line) { return line * LINE_BYTES + 4 * lane_index() < HEADER; };
    uint32_t headers[Chunk::BLOCKS][HEADER_LINES], lines[Chunk::BLOCKS][RUNS * BITS];
#pragma unroll
    for (int block = 0; block < Chunk::BLOCKS; block++) {
        const uint8_t *own = from + block * STORED + 4 * lane_index();
        const bool present = !block || block * STORED < available;
#pragma unroll
        for (int i = 0; i < HEADER_LINES; i++)
            headers[block][i] = present && in_header(i) ? at<uint32_t>(own + i * LINE_BYTES) : 0;
#pragma unroll
        for (int i = 0; i < RUNS * BITS; i++)
            lines[block][i] = present ? at<uint32_t>(own + HEADER + i * LINE_BYTES) : 0;
    }
#pragma unroll
    for (int block = 0; block < Chunk::BLOCKS; block++) {
#pragma unroll
        for (int i = 0; i < HEADER_LINES; i++)
            if (in_header(i))
                store_line(to, block * ORDINARY + i * LINE_BYTES, headers[block][i]);
#pragma unroll
        for (int line = 0; line < 4 * RUNS; line++) {
            const uint32_t *run = &lines[block][line / 4 * BITS];
            uint32_t sizes = 0;
            if (BITS == 2)
                sizes = run[line % 4 / 2] >> line % 2 * 2 & 3 * EACH_NIBBLE;
            else if (line % 4 < BITS)
                sizes = run[line % 4] & 7 * EACH_NIBBLE;
#pragma unroll
            for (int bit = 0; bit < (BITS == 3 && line % 4 == 3 ? 3 : 0); bit++)
                sizes = mask_or(run[bit] >> (3 - bit), uint32_t(EACH_NIBBLE) << bit, sizes);
            store_line(to, block * ORDINARY + HEADER + line * LINE_BYTES, sizes + OFFSETS);
        }
    }
}

template <typename Chunk>
DEVICE bool needs_expanding(const panel_form &form)
{
    constexpr bool possible = may_need_expanding(Chunk::LAYOUT_ID);
    return possible && form.index != NOT_COMPACT;
}

// `from` may be in any memory. Blocks past the bytes that are `available` become zeros.
template <typename Chunk, int FORM = 0>
DEVICE void expand_chunk(const panel_form &form, const uint8_t *from, int available, uint8_t *to)
{
    if constexpr (FORM < COMPACT_COUNT) {
        if constexpr (is_expanded_to(Chunk::LAYOUT_ID, compact_id(FORM)))
            if (form.index == FORM)
                return expand_sizes<Chunk, compact_id(FORM)>(from, available, to);
        expand_chunk<Chunk, FORM + 1>(form, from, available, to);
    }
}
