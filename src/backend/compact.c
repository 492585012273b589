#include "backend/compact_format.h"

#define COMPACT_ENTRY(id, ...) [id] = {__VA_ARGS__},
const struct compact compacts[COMPACT_COUNT] = {COMPACT_FORMS(COMPACT_ENTRY)};

const struct compact fp8_compacts[FP8_FORMS] = {
    [FP8_PLAIN] = {.size_bits = 8, .name = "FP8"},
    [FP8_BLOCKS] = {.size_bits = 8, .name = "FP8 in blocks"},
    [FP8_MX] = {.size_bits = 8, .name = "MXFP8"},
};

size_t compact_bytes(const struct matrix_source *source)
{
    const struct compact *form = source->compact;
    size_t weights = (size_t)source->rows * (size_t)source->columns;
    if (fp8_form_of(source))
        return weights + (form == &fp8_compacts[FP8_PLAIN] ? 0 : weights / MX_BLOCK);
    if (form && form->grid)
        return weights / 256 * (size_t)(2 + 4 * compact_words(form));
    return layout_bytes(source->layout, weights) - (form ? weights / 8 * (size_t)(4 - form->size_bits) : 0);
}
