// A chunk in a compact form with a grid (backend/compact_format.h), multiplied as it is stored.
//
// Lane 4g + t has the eight columns from 8t on of each run, so it looks up whole points, which the grid holds as bytes.
// The tensor cores do not mind which columns a lane has, as long as it takes the same ones of the input.
#pragma once

#include "backend/cuda/panel_chunk.cuh"

extern "C" {
#include "backend/compact_format.h"
}

// Without its grid, which is the host's.
PACKING_INLINE compact compact_traits(compact_id wanted)
{
#define FORM_CASE(id, size_bits, offset, grid, ...)                                                                    \
    if (wanted == (id))                                                                                                \
        return {size_bits, offset, nullptr, __VA_ARGS__};
    COMPACT_FORMS(FORM_CASE)
#undef FORM_CASE
    return {};
}

PACKING_INLINE layout_id layout_of_form(compact_id form)
{
    int layout = 0;
    while (!fits_form(layout_id(layout), compact_traits(form)))
        layout++;
    return layout_id(layout);
}

PACKING_INLINE int grid_block_bytes(compact form)
{
    return HALVES_BYTES + compact_words(&form) * LINE_BYTES;
}

template <compact_id ID>
class grid_chunk : public panel_chunk<layout_of_form(ID), grid_block_bytes(compact_traits(ID))>
{
    static constexpr compact FORM = compact_traits(ID);
    static constexpr int POINT_COLUMNS = FORM.point_columns, SUBS = FORM.run_subs;
    static constexpr sign_form SIGNS = FORM.signs;
    static constexpr int SIGNS_AT = compact_index_words(&FORM), SUBS_AT = SIGNS_AT + compact_sign_words(&FORM);

    DEVICE uint32_t word(int line, int output, int lane_lines = 0) const
    {
        return this->line(HALVES_BYTES + line * LINE_BYTES, lane_lines).of[output];
    }

    // Of the run's point `point`.
    DEVICE uint32_t index(int run, int point, int output) const
    {
        constexpr compact form = compact_traits(ID);
        const int first = run * RUN / POINT_COLUMNS / 2, pair = point / 2, half = point % 2;
        uint32_t bits =
            __byte_perm(word(first / 2, output, POINT_COLUMNS == 8 ? 0 : pair / 2), 0, 0x4440 + 2 * half + pair % 2);
#pragma unroll
        for (int bit = 0; bit < form.index_bits - 8; bit++) {
            const uint32_t line = word(high_index_line(&form, bit, first), output);
            const int shift = high_index_shift(first) + high_index_shift(pair) + 16 * half;
            bits = mask_or(move_field(line, shift, 8 + bit), 256u << bit, bits);
        }
        return bits;
    }

    // The weights of a run's eight columns from 8t on, as signed bytes.
    DEVICE uint2 values(int run, int t, int output) const
    {
        uint2 bytes;
        if constexpr (POINT_COLUMNS == 8)
            bytes = __ldg(reinterpret_cast<const uint2 *>(grid) + index(run, t, output));
        else
            bytes = {__ldg(grid + index(run, 2 * t, output)), __ldg(grid + index(run, 2 * t + 1, output))};
        if constexpr (SIGNS == SIGNS_BY_POINT || SIGNS == SIGNS_BY_RUN) {
            // In TABLE_IQ2, negating one of these codes lowers its value by 2. The offset keeps a borrow in its byte.
            const uint32_t negated = word(SIGNS_AT, output) >> (4 * run + (SIGNS == SIGNS_BY_RUN ? 3 : t)) & 1;
            auto apply = [&](uint32_t quad) {
                return ((quad ^ 128 * EACH_BYTE) - negated * (2 * EACH_BYTE)) ^ 128 * EACH_BYTE;
            };
            return {apply(bytes.x), apply(bytes.y)};
        } else {
            uint32_t signs = word(SIGNS_AT + run, output) >> t;
            if constexpr (SIGNS == SIGNS_EVEN) { // the product's top nibble counts the seven that are stored
                signs &= EACH_NIBBLE >> 4;
                signs = mask_or(signs * EACH_NIBBLE, 1 << 28, signs);
            }
            auto apply = [](uint32_t quad, uint32_t negated) { return (quad ^ negated * 255) + negated; }; // none is 0
            return {apply(bytes.x, signs & EACH_BYTE), apply(bytes.y, signs >> 4 & EACH_BYTE)};
        }
    }

    DEVICE int sub_scale(int run, int which, int output) const
    {
        const bool in_signs = SIGNS == SIGNS_EVEN && !which;
        const uint32_t line = word(in_signs ? SIGNS_AT + run : SUBS_AT + which - (SIGNS == SIGNS_EVEN), output);
        return int(mask_or(move_field(line, in_signs ? 28 : 4 * run, 1), SIGNS == SIGNS_BY_RUN ? 14 : 30, 1));
    }

  public:
    const uint32_t *grid;

    // As panel_chunk's.
    template <int OCTETS, typename Use>
    DEVICE void multiply(const octet_rows &rows, Use use) const
    {
        const int t = lane_index() % 4;
        octet_sums<int> totals[OCTETS] = {};
#pragma unroll
        for (int run = 0; run < GRID_BLOCK / RUN; run++) {
            const uint2 codes[4] = {values(run, t, 0), values(run, t, 1), values(run, t, 2), values(run, t, 3)};
#pragma unroll
            for (int n = 0; n < OCTETS; n++) {
                const uint8_t *quads =
                    rows.operand + 8 * n * this->ROW_BYTES + run / 2 * 64 + run % 2 * 8 + t % 2 * 32 + t / 2 * 4;
                const uint32_t low = at<uint32_t>(quads), high = at<uint32_t>(quads + 16);
#pragma unroll
                for (int i = 0; i < 2 * SUBS; i++) {
                    const int pair = i % 2 * 2, which = i / 2;
                    const bool counts = SUBS == 1 || t / 2 == which; // with two sub-scales, half of the lanes sit out
                    int dots[4] = {};
                    mma_bytes<false>(dots, {codes[pair].x, codes[pair + 1].x, codes[pair].y, codes[pair + 1].y},
                                     counts ? low : 0, counts ? high : 0);
#pragma unroll
                    for (int j = 0; j < 4; j++)
                        totals[n].of[2 * pair + j] += dots[j] * sub_scale(run, which, pair + j / 2);
                }
            }
        }
#pragma unroll
        for (int n = 0; n < OCTETS; n++)
            use(0, n, this->terms_of(totals[n], 0, rows, 0));
    }

    DEVICE float4 weights(int piece, int output) const
    {
        const int t = lane_index() % 4, sub = sub_scale(piece / 2, piece % SUBS, output);
        const uint2 codes = values(piece / 2, piece % 2 * 2 + t / 2, output);
        const float scale = this->halves(0, 0).of[output];
        auto weight = [&](int i) { return scale * float(sub * int8_t((t % 2 ? codes.y : codes.x) >> 8 * i)); };
        return {weight(0), weight(1), weight(2), weight(3)};
    }
};

// Calls `use` with the kind of chunk that the part's products read, which has no memory yet.
template <int FORM = 0, typename Use>
DEVICE void with_chunk(const panel_part &part, Use use)
{
    if constexpr (FORM == 0)
        if (!part.form.grid)
            return with_ordinary_chunk(part.stack.layout, use);
    if constexpr (FORM < COMPACT_COUNT) {
        if constexpr (compact_traits(compact_id(FORM)).point_columns > 0) {
            if (part.form.index == FORM) {
                grid_chunk<compact_id(FORM)> chunk;
                chunk.grid = part.form.grid;
                return use(chunk);
            }
        }
        with_chunk<FORM + 1>(part, use);
    }
}
