/* A persistent pool of compute threads. One thread at a time may call it, and that thread works too.
 *
 * A loop waits for its tasks, never for threads: a thread that has lost its core to another program simply takes no
 * tasks. So the end of a loop is the only barrier, and tasks must not wait for one another. */
#pragma once

#include <stddef.h>

#include "base/error.h"

enum { POOL_MAX_THREADS = 1024, POOL_MAX_RUN = 32 };

struct pool;

/* `thread` is below pool_threads, and no two running tasks share it: it picks scratch memory. */
typedef void pool_task(void *context, int task, int thread);
typedef void pool_run(void *context, int first_task, int end_task, int thread);

/* `threads` counts the caller. 0 is system_default_threads. */
struct pool *pool_new(int threads, struct error *err);
void pool_free(struct pool *pool);

int pool_threads(const struct pool *pool);

/* Runs tasks 0 to count - 1, and returns when all are done. Each thread starts on a consecutive share, in ascending
 * order, and then helps with the ends of the others. */
void pool_for(struct pool *pool, int count, pool_task *task, void *context);

/* The same for small tasks, which are taken in runs of a power of two, up to POOL_MAX_RUN. */
void pool_for_runs(struct pool *pool, int count, pool_run *run, void *context);

/* Where a thread's own share of a loop begins. It ends where the next thread's begins. */
int pool_first_task(const struct pool *pool, int count, int thread);

/* Names memory that a thread will read soon: `size` bytes at `first`, and at `second` unless that is NULL. Whenever the
 * thread waits for others, it fetches more of them into its cache. They need not stay valid. */
void pool_foresee(struct pool *pool, int thread, const void *first, const void *second, size_t size);
