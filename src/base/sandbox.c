#include "base/sandbox.h"

#include <locale.h>
#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/alloc.h"

enum { BLOCK_SIZE = 32 << 10, MAX_DEPTH = 600 };

struct sandbox_block {
    struct sandbox_block *next;
    max_align_t data[];
};

static bool attempt(struct sandbox *sandbox, sandbox_task *task, void *context)
{
    if (setjmp(sandbox->escape))
        return false;
    task(sandbox, context);
    return true;
}

bool sandbox_run(struct sandbox *sandbox, sandbox_task *task, void *context, struct error *err)
{
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return failure(err, "out of memory");
    locale_t outer = uselocale(plain);
    sandbox->err = err;
    sandbox->depth = 0;
    bool ok = attempt(sandbox, task, context);
    uselocale(outer);
    freelocale(plain);
    return ok;
}

void sandbox_free(struct sandbox *sandbox)
{
    for (struct sandbox_block *block = sandbox->blocks, *next; block; block = next) {
        next = block->next;
        free(block);
    }
    buffer_free(&sandbox->scratch);
    *sandbox = (struct sandbox){0};
}

void sandbox_fail(struct sandbox *sandbox, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(sandbox->err->message, sizeof sandbox->err->message, format, args);
    va_end(args);
    sandbox->err->kind = ERROR_INVALID;
    longjmp(sandbox->escape, 1);
}

static char *add_block(struct sandbox *sandbox, size_t size)
{
    struct sandbox_block *block = xcalloc(1, sizeof *block + size);
    block->next = sandbox->blocks;
    sandbox->blocks = block;
    return (char *)block->data;
}

void *sandbox_alloc(struct sandbox *sandbox, size_t count, size_t size)
{
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > sandbox->memory_limit ||
        sandbox->memory + bytes > sandbox->memory_limit)
        sandbox_fail(sandbox, "it needs more than %zu MiB of memory", sandbox->memory_limit >> 20);
    bytes = ROUND_UP(MAX(bytes, 1), alignof(max_align_t));
    sandbox->memory += bytes;
    if (bytes > BLOCK_SIZE / 4)
        return add_block(sandbox, bytes);
    if (bytes > sandbox->room) {
        sandbox->next = add_block(sandbox, BLOCK_SIZE);
        sandbox->room = BLOCK_SIZE;
    }
    sandbox->room -= bytes;
    sandbox->next += bytes;
    return sandbox->next - bytes;
}

void *sandbox_grow(struct sandbox *sandbox, void *items, size_t count, size_t *capacity, size_t size)
{
    if (count < *capacity)
        return items;
    *capacity = MAX(2 * count, 4);
    void *grown = sandbox_alloc(sandbox, *capacity, size);
    if (count)
        memcpy(grown, items, count * size);
    return grown;
}

struct str sandbox_copy(struct sandbox *sandbox, struct str text)
{
    char *copy = sandbox_alloc(sandbox, text.length, 1);
    if (text.length)
        memcpy(copy, text.data, text.length);
    return (struct str){copy, text.length};
}

void sandbox_charge(struct sandbox *sandbox, size_t work)
{
    if (work > sandbox->work_limit - sandbox->work)
        sandbox_fail(sandbox, "it takes more than %zu steps", sandbox->work_limit);
    sandbox->work += work;
}

void sandbox_enter(struct sandbox *sandbox)
{
    sandbox_charge(sandbox, 1);
    if (++sandbox->depth > MAX_DEPTH)
        sandbox_fail(sandbox, "it is nested too deeply");
}

void sandbox_leave(struct sandbox *sandbox)
{
    sandbox->depth--;
}
