/* A bounded computation on untrusted input: its memory, its work and its depth. Everything it allocates is freed
 * together, so a failure at any depth can jump straight back to sandbox_run. One thread at a time. */
#pragma once

#include <setjmp.h>
#include <stddef.h>

#include "base/buffer.h"
#include "base/error.h"

/* Set the two limits; the rest starts as zero. */
struct sandbox {
    size_t memory_limit, work_limit;
    size_t memory, work;
    int depth;
    struct sandbox_block *blocks;
    char *next;
    size_t room;
    struct buffer scratch; /* for passing use; it is here so that a failure cannot leak it */
    jmp_buf escape;
    struct error *err;
};

typedef void sandbox_task(struct sandbox *sandbox, void *context);

/* Returns false, with ERROR_INVALID, if `task` failed or passed a limit. It runs in the C locale, so that numbers read
 * and print the same in any program that links the library. */
bool sandbox_run(struct sandbox *sandbox, sandbox_task *task, void *context, struct error *err);
void sandbox_free(struct sandbox *sandbox);

/* The rest may be called only inside sandbox_run. */
__attribute__((noreturn)) PRINTF_LIKE(2) void sandbox_fail(struct sandbox *sandbox, const char *format, ...);

/* Zeroed. */
__attribute__((returns_nonnull)) void *sandbox_alloc(struct sandbox *sandbox, size_t count, size_t size);
/* Returns `items`, or a larger copy, with room for one more than `count`. */
__attribute__((returns_nonnull)) void *sandbox_grow(struct sandbox *sandbox, void *items, size_t count,
                                                    size_t *capacity, size_t size);
struct str sandbox_copy(struct sandbox *sandbox, struct str text);

/* A unit of work is some tens of nanoseconds. */
void sandbox_charge(struct sandbox *sandbox, size_t work);

/* Around each recursive call, which also costs a unit of work. */
void sandbox_enter(struct sandbox *sandbox);
void sandbox_leave(struct sandbox *sandbox);
