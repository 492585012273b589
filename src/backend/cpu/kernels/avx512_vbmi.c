#include "backend/cpu/kernels/byte_permutes.h"

#include "backend/cpu/kernels/expand.h"

void avx512_vbmi_expand(const struct expansion *expansion)
{
    expand_vectors(expansion, 0, PANEL_VECTORS);
}
