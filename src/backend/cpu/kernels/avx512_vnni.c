#include "backend/cpu/kernels/vector_x86.h"

#include "backend/cpu/kernels/coded_product.h"

void avx512_vnni_multiply(const struct coded_product *product)
{
    multiply_coded(product);
}
