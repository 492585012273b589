#include "base/entropy.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

uint64_t entropy_bits(void)
{
    uint64_t bits;
    if (getentropy(&bits, sizeof bits))
        abort(); /* only a kernel older than any we run on lacks it */
    return bits;
}

struct random_id random_id(void)
{
    struct random_id id;
    snprintf(id.text, sizeof id.text, "%016" PRIx64 "%08" PRIx32, entropy_bits(), (uint32_t)entropy_bits());
    return id;
}
