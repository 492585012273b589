/* Unpredictable values, for ids and for seeds that a request leaves open. */
#pragma once

#include <stdint.h>

struct random_id {
    char text[25]; /* 96 bits, in hexadecimal */
};

uint64_t entropy_bits(void);
struct random_id random_id(void);
