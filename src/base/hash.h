/* XXH3 at 128 bits: for keys and checksums, not for secrets. The values are the same on every machine. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct hash {
    uint64_t low, high;
};

struct hash hash_bytes(const void *data, size_t size);

/* Depends on `before` and on the bytes. */
struct hash hash_chain(struct hash before, const void *data, size_t size);

static inline bool hash_equal(struct hash a, struct hash b)
{
    return a.low == b.low && a.high == b.high;
}
