/* Small allocations, whose size the caller has already bounded. They abort rather than return NULL.
 * Weights, caches and anything else that memory is planned for must report failure instead. */
#pragma once

#include <stddef.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIVIDE_UP(n, step) (((n) + (step)-1) / (step))
#define ROUND_UP(n, step) (DIVIDE_UP(n, step) * (step))

__attribute__((returns_nonnull)) void *xcalloc(size_t count, size_t size);
__attribute__((returns_nonnull)) void *xrealloc(void *items, size_t count, size_t size);
__attribute__((returns_nonnull)) void *xmemdup(const void *items, size_t count, size_t size);
__attribute__((returns_nonnull)) char *xstrdup(const char *text);
__attribute__((returns_nonnull, format(printf, 1, 2))) char *xformat(const char *format, ...);

/* Returns `items` with room for at least `needed`, doubling `*capacity` as it must. */
__attribute__((returns_nonnull)) void *xgrow(void *items, size_t *capacity, size_t needed, size_t size);
