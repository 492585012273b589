/* A bounded computation on untrusted input: its memory, its work and its depth. Everything it allocates is freed
 * together, so a failure at any depth can jump straight back to arena_run. One thread at a time. */
#pragma once

#include <setjmp.h>
#include <stddef.h>

#include "base/buffer.h"
#include "base/error.h"

/* Set the two limits; the rest starts as zero. */
struct arena {
    size_t memory_limit, work_limit;
    size_t memory, work;
    int depth;
    struct arena_block *blocks;
    char *next;
    size_t room;
    struct buffer scratch; /* for passing use; it is here so that a failure cannot leak it */
    jmp_buf *escape;
    struct error *err;
};

/* Returns false, with ERROR_INVALID, if `task` failed or passed a limit. */
bool arena_run(struct arena *arena, void (*task)(struct arena *arena, void *context), void *context, struct error *err);
void arena_free(struct arena *arena);

/* The rest may be called only inside arena_run. */
__attribute__((noreturn)) PRINTF_LIKE(2) void arena_fail(struct arena *arena, const char *format, ...);

/* Zeroed. */
__attribute__((returns_nonnull)) void *arena_alloc(struct arena *arena, size_t count, size_t size);
/* Returns `items`, or a larger copy, with room for one more than `count`. */
__attribute__((returns_nonnull)) void *arena_grow(struct arena *arena, void *items, size_t count, size_t *capacity,
                                                  size_t size);
struct str arena_copy(struct arena *arena, struct str text);

/* A unit of work is some tens of nanoseconds. */
void arena_charge(struct arena *arena, size_t work);

/* Around each recursive call, which also costs a unit of work. */
void arena_enter(struct arena *arena);
void arena_leave(struct arena *arena);
