/* A persistent pool of compute threads. One thread at a time may call it, and that thread works too.
 *
 * A loop waits for its tasks, never for threads: a thread that has lost its core to another program simply takes no
 * tasks. So the end of a loop is the only barrier, and tasks must not wait for one another. */
#pragma once

#include <stddef.h>

#include "base/error.h"
#include "base/read_ahead.h"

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

/* The same for tasks of unequal sizes. Thread i's share is from starts[i] to starts[i + 1], and starts[0] is 0. */
void pool_for_shares(struct pool *pool, const int *starts, pool_run *run, void *context);

/* For a task: what its thread reads ahead. Whenever the thread waits for others, it fetches more of that. */
struct read_ahead *pool_read_ahead(struct pool *pool, int thread);
