/* The kernels that define the arithmetic, and that run on any CPU. */
#include "backend/cpu/kernels/vector_scalar.h"

#include "backend/cpu/kernels/expand.h"
#include "backend/cpu/kernels/float_kernels.h"

const struct float_kernels scalar_floats = FLOAT_KERNELS;

void scalar_expand_lanes(const struct expansion *expansion, int first, int end)
{
    expand_vectors(expansion, first, end);
}

void scalar_expand(const struct expansion *expansion)
{
    scalar_expand_lanes(expansion, 0, PANEL);
}

void scalar_widen_lane(const struct compact *compact, const uint8_t *panel, int columns, int lane, float *values)
{
    enum fp8_form form = (enum fp8_form)(compact - fp8_compacts);
    for (int i = 0; i < columns; i++) {
        const uint8_t *slab = panel + fp8_panel_bytes(compact, i - i % FP8_SLAB);
        values[i] = fp8_weights(form, slab + fp8_scale_bytes(compact) + i % FP8_SLAB * PANEL + lane,
                                fp8_scale(form, slab, i % FP8_SLAB, lane));
    }
}

static float block_term(struct layout coding, const struct unpacked_block *block, const int8_t *codes)
{
    int32_t total = 0, min_total = 0;
    for (int first = 0; first < coding.block; first += RUN / 2) {
        int32_t code_total = 0;
        for (int i = first; i < first + RUN / 2; i++) {
            total += block->products[i] * codes[i];
            code_total += codes[i];
        }
        min_total += block->sub_mins[first / coding.group] * code_total;
    }
    float term = block->scale * (float)total;
    return coding.has_min ? vec_fma(-block->min, (float)min_total, term) : term;
}

static void multiply_panel(struct layout coding, const struct coded_product *product)
{
    memset(product->sums, 0, (size_t)product->rows * PANEL * sizeof(float));
    const uint8_t *stored = product->panel;
    for (int column = 0; column < product->columns;
         column += coding.block, stored += stored_block_bytes(product->compact, coding)) {
        alignas(CACHE_LINE) uint8_t expanded[MAX_EXPANDED_SLAB];
        const uint8_t *bytes = ordinary_blocks(product, stored, 1, stored, expanded);
        const struct input_slab *input = product->input + (size_t)(column / SLAB) * product->input_stride;
        int first = column % SLAB;
        for (int lane = 0; lane < PANEL; lane++) {
            struct unpacked_block block;
            unpack_block(product->layout, bytes, lane, &block);
            for (int row = 0; row < product->rows; row++) {
                float *sum = &product->sums[row * PANEL + lane];
                float term = block_term(coding, &block, input[row].codes + first);
                *sum = vec_fma(term, input[row].parts[first / coding.block].scale, *sum);
            }
        }
    }
}

void scalar_multiply(const struct coded_product *product)
{
    struct layout coding = coding_of(product->layout);
    for (int i = 0; i < product->panels; i++) {
        struct coded_product one = one_panel(coding, *product, i);
        multiply_panel(coding, &one);
    }
}
