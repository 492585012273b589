#include "backend/cpu/kernels/vector_neon.h"

#include "backend/cpu/kernels/coded_product.h"

void i8mm_multiply(const struct coded_product *product)
{
    multiply_coded(product);
}
