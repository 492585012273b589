/* Compiles the `multiply_panels` before this once for each layout, and defines `multiply_coded` to pick among them. */
#pragma once

#define DEFINE_MULTIPLY(id, ...)                                                                                       \
    static void multiply_##id(const struct coded_product *product)                                                     \
    {                                                                                                                  \
        multiply_panels(id, product);                                                                                  \
    }
CODED_LAYOUTS(DEFINE_MULTIPLY)

INLINE void multiply_coded(const struct coded_product *product)
{
#define MULTIPLY_ENTRY(id, ...) [id] = multiply_##id,
    static void (*const by_layout[LAYOUT_COUNT])(const struct coded_product *) = {CODED_LAYOUTS(MULTIPLY_ENTRY)};
    by_layout[product->layout](product);
}
