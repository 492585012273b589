/* The shaders' counterpart of -ffp-contract=off. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Returns a copy of a module, for the caller to free, in which a driver may neither fuse nor reorder any float
 * operation. Otherwise two kernels with the same formula could round it differently. Updates the size. */
uint32_t *spirv_forbid_contraction(const uint32_t *words, size_t *bytes);
