#include "backend/cpu/kernels/vector_x86.h"

#include "backend/cpu/kernels/coded_product.h"
#include "backend/cpu/kernels/expand.h"
#include "backend/cpu/kernels/float_kernels.h"

const struct float_kernels avx2_floats = FLOAT_KERNELS;

void avx2_multiply(const struct coded_product *product)
{
    multiply_coded(product);
}

void avx2_expand(const struct expansion *expansion)
{
    expand_vectors(expansion, 0, PANEL_VECTORS);
}
