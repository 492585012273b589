#include "base/arena.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/alloc.h"

enum { BLOCK_SIZE = 32 << 10, MAX_DEPTH = 600 };

struct arena_block {
    struct arena_block *next;
    max_align_t data[];
};

bool arena_run(struct arena *arena, void (*task)(struct arena *arena, void *context), void *context, struct error *err)
{
    jmp_buf escape;
    arena->escape = &escape;
    arena->err = err;
    arena->depth = 0;
    if (setjmp(escape)) {
        arena->escape = NULL;
        return false;
    }
    task(arena, context);
    arena->escape = NULL;
    return true;
}

void arena_free(struct arena *arena)
{
    for (struct arena_block *block = arena->blocks, *next; block; block = next) {
        next = block->next;
        free(block);
    }
    buffer_free(&arena->scratch);
    *arena = (struct arena){0};
}

void arena_fail(struct arena *arena, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(arena->err->message, sizeof arena->err->message, format, args);
    va_end(args);
    arena->err->kind = ERROR_INVALID;
    longjmp(*arena->escape, 1);
}

static char *add_block(struct arena *arena, size_t size)
{
    struct arena_block *block = xcalloc(1, sizeof *block + size);
    block->next = arena->blocks;
    arena->blocks = block;
    return (char *)block->data;
}

void *arena_alloc(struct arena *arena, size_t count, size_t size)
{
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > arena->memory_limit ||
        arena->memory + bytes > arena->memory_limit)
        arena_fail(arena, "it needs more than %zu MiB of memory", arena->memory_limit >> 20);
    bytes = ROUND_UP(MAX(bytes, 1), alignof(max_align_t));
    arena->memory += bytes;
    if (bytes > BLOCK_SIZE / 4)
        return add_block(arena, bytes);
    if (bytes > arena->room) {
        arena->next = add_block(arena, BLOCK_SIZE);
        arena->room = BLOCK_SIZE;
    }
    arena->room -= bytes;
    arena->next += bytes;
    return arena->next - bytes;
}

void *arena_grow(struct arena *arena, void *items, size_t count, size_t *capacity, size_t size)
{
    if (count < *capacity)
        return items;
    *capacity = MAX(2 * count, 4);
    void *grown = arena_alloc(arena, *capacity, size);
    if (count)
        memcpy(grown, items, count * size);
    return grown;
}

struct str arena_copy(struct arena *arena, struct str text)
{
    char *copy = arena_alloc(arena, text.length, 1);
    if (text.length)
        memcpy(copy, text.data, text.length);
    return (struct str){copy, text.length};
}

void arena_charge(struct arena *arena, size_t work)
{
    if (work > arena->work_limit - arena->work)
        arena_fail(arena, "it takes more than %zu steps", arena->work_limit);
    arena->work += work;
}

void arena_enter(struct arena *arena)
{
    arena_charge(arena, 1);
    if (++arena->depth > MAX_DEPTH)
        arena_fail(arena, "it is nested too deeply");
}

void arena_leave(struct arena *arena)
{
    arena->depth--;
}
