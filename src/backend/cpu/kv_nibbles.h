/* Keys and values of 4 bits: GGUF's IQ4 levels under a scale for each head, after a rotation. */
#pragma once

#include <stdint.h>

/* A Hadamard rotation of each run of `size` values, which is a power of 2. It is its own inverse, and keeps the product
 * of a query and a key. It spreads outliers, which 4 bits could not hold beside the other values. */
void spread_outliers(float *x, int count, int size);

/* Leaves a code in each byte, and returns their scale. */
float to_nibbles(uint8_t *codes, const float *x, int count);
