#include "base/hash.h"

#include <xxhash.h>

struct hash hash_bytes(const void *data, size_t size)
{
    XXH128_hash_t hash = XXH3_128bits(data, size);
    return (struct hash){hash.low64, hash.high64};
}

struct hash hash_chain(struct hash before, const void *data, size_t size)
{
    struct hash pair[2] = {before, hash_bytes(data, size)};
    return hash_bytes(pair, sizeof pair);
}
