// Which panel and which rows a warp multiplies, and where its sums go.
#pragma once

#include "backend/cuda/panel_expand.cuh"

constexpr int PART_PANELS = PART_ROWS / PANEL;

struct panel_task {
    const panel_part *part;
    int first_row, end_row, expert = 0;
    int panel; // within its matrix. One past the matrix's last gives zeros

    // `index` counts the padded panels of all parts. False if the tile is not to be computed.
    DEVICE bool find(const panel_product_args &args, int tile, int index)
    {
        part = args.parts;
        for (int i = 1; i < args.part_count && index >= ROUND_UP(part->stack.panel_count, PART_PANELS); i++)
            index -= ROUND_UP(part++->stack.panel_count, PART_PANELS);
        panel = index;
        first_row = tile * args.tile_rows, end_row = args.rows;
        if (args.tiles) { // read all at once, though the tile may lie past the list's end
            auto *own = &args.tiles->tiles[tile];
            first_row = load_settled(&own->first_row), end_row = load_settled(&own->end_row);
            expert = load_settled(&own->expert);
        }
        return !args.tiles || (tile < load_settled(&args.tiles->count) && expert != NO_SLOT);
    }

    DEVICE bool is_padding() const
    {
        return panel >= part->stack.panel_count;
    }

    DEVICE size_t stack_index() const
    {
        return size_t(expert) * part->stack.panel_count + panel;
    }

    DEVICE const uint8_t *weights() const
    {
        return part->stack.panels + (is_padding() ? 0 : stack_index() * part->stack.panel_bytes);
    }

    // For a row of the tile. Those past its end repeat the last.
    DEVICE int input_row(const panel_product_args &args, int row) const
    {
        row = min(first_row + row, end_row - 1);
        return args.shared_input ? row - first_row : args.sources ? args.sources[row] : row;
    }

    DEVICE float *output(const panel_product_args &args, int row) const
    {
        return args.output + size_t(first_row + row) * args.stride + part->first_column + panel * PANEL;
    }

    // Without scales or biases it applies one and minus zero, which change no bit.
    template <int OCTETS>
    DEVICE void store(const panel_product_args &args, int first_octet, const octet_sums<float> (&sums)[OCTETS]) const
    {
        const int lane = lane_index() / 4 * 4, first = 8 * first_octet + lane_index() % 4;
        auto load = [&](const float *lanes, float absent) {
            return lanes && !is_padding() ? at<float4>(lanes + stack_index() * PANEL + lane)
                                          : float4{absent, absent, absent, absent};
        };
        const float4 scales = load(part->stack.row_scales, 1), biases = load(part->stack.biases, -0.0f);
        float *to = output(args, first) + lane;
#pragma unroll
        for (int i = 0; i < 2 * OCTETS; i++, to += 4 * args.stride)
            if (const float *own = sums[i / 2].of + i % 2; first_row + first + 4 * i < end_row)
                at<float4>(to) = float4{own[0], own[2], own[4], own[6]} * scales + biases;
    }
};

inline int padded_panels(const panel_product_args &args)
{
    int panels = 0;
    for (int i = 0; i < args.part_count; i++)
        panels += ROUND_UP(args.parts[i].stack.panel_count, PART_PANELS);
    return panels;
}

inline int row_tiles(const panel_product_args &args)
{
    return args.tiles ? args.tile_count : DIVIDE_UP(args.rows, args.tile_rows);
}

PACKING_INLINE bool is_expanded(const panel_form &form)
{
    return form.index != NOT_COMPACT && !form.grid;
}

// Of a chunk as it is multiplied.
inline int stage_bytes(const panel_part &part)
{
    return ROUND_UP(part.form.grid ? part.form.chunk_bytes : panel_chunk_bytes(layouts[part.stack.layout]), LINE_BYTES);
}

inline traced_kernel traced_product(const panel_product_args &args)
{
    traced_kernel traced = {args.name};
    traced.stacked = args.tiles;
    for (const panel_part *part = args.parts; part < args.parts + args.part_count; part++) {
        traced.weight_bytes += part->stack.panel_count * double(part->stack.panel_bytes);
        traced.flops += 2.0 * args.rows * part->stack.panel_count * PANEL * args.columns;
    }
    return traced;
}
