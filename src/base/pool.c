#include "base/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/numa.h"
#include "base/shared_pool.h"
#include "base/system.h"

enum { LINE = 64, LINE_PAIR = 2 * LINE }; /* cache lines are fetched in pairs */

/* Runs shrink with what is left of a share, so that all threads end together. With many threads a loop is short,
 * and one that is slow in a long run keeps all the others waiting. */
enum { RUNS_IN_REST = 2, RUNS_IN_REST_OF_MANY = 4, MANY_THREADS = 8 };

/* In a share: its tasks are claimed in runs. */
#define IN_RUNS ((uint64_t)1 << 63)

/* Long enough to bridge the gaps within and between steps, since a wake-up costs tens of microseconds. */
static const double spin_seconds = 100e-6, yield_seconds = 1e-3;

struct event {
    alignas(LINE_PAIR) atomic_uint count;
    atomic_int sleepers;
};

struct worker {
    alignas(LINE_PAIR) _Atomic uint64_t share; /* its unclaimed tasks: the first in the low half, the end in the high */
    alignas(LINE_PAIR) struct read_ahead ahead; /* its own */
    struct crew *crew;
    pthread_t thread;
};

/* One of the functions is NULL. */
struct loop {
    pool_task *task;
    pool_run *run;
    void *context;
};

/* The threads of one pool, or of all shared pools of their size. */
struct crew {
    struct event started, finished;
    alignas(LINE_PAIR) atomic_int unfinished;
    /* Read only after claiming a task, which keeps the loop from ending. */
    alignas(LINE_PAIR) struct loop loop;
    alignas(LINE_PAIR) atomic_bool stopping;
    int threads;
    int sharers; /* these two are under the sharing lock */
    struct crew *next;
    struct worker workers[];
};

struct pool {
    struct crew *crew;
    struct tenant *tenant; /* NULL unless it is shared */
    uint64_t shares[];     /* what is left of a loop that has paused */
};

/* Long enough that refilling the caches costs little. */
static struct turns cores = TURNS_WITH_QUANTUM(0.02);

static pthread_mutex_t sharing_lock = PTHREAD_MUTEX_INITIALIZER;
static struct crew *shared_crews;

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* False when there is nothing left to fetch. */
static bool read_ahead_a_step(struct worker *worker)
{
    const uint8_t *bytes = read_ahead_take(&worker->ahead);
    for (size_t i = 0; bytes && i < READ_AHEAD_STEP; i += LINE)
        __builtin_prefetch(bytes + i, 0, 2);
    return bytes;
}

/* A thread with no task of its own would at once take one that its owner has read ahead, and is about to claim. */
static void let_owners_start(struct worker *worker)
{
    enum { BYTES = 24 << 10 }; /* a few microseconds */
    for (int fetched = 0; fetched < BYTES && read_ahead_a_step(worker);)
        fetched += READ_AHEAD_STEP;
}

static bool happens_soon(struct event *event, unsigned seen)
{
    for (double start = 0;;) {
        for (int i = 0; i < 64; i++) {
            if (atomic_load(&event->count) != seen)
                return true;
            relax();
        }
        double now = clock_seconds();
        if (start == 0)
            start = now;
        if (now - start > yield_seconds)
            return false;
        if (now - start > spin_seconds)
            sched_yield();
    }
}

static void event_wait(struct worker *worker, struct event *event, unsigned seen)
{
    while (atomic_load(&event->count) == seen && read_ahead_a_step(worker))
        continue;
    if (happens_soon(event, seen))
        return;
    atomic_fetch_add(&event->sleepers, 1);
    os_sleep_while(&event->count, seen);
    atomic_fetch_sub(&event->sleepers, 1);
}

static void event_signal(struct event *event)
{
    atomic_fetch_add(&event->count, 1);
    if (atomic_load(&event->sleepers))
        os_wake_all(&event->count);
}

struct run {
    int first, end;
};

static struct run tasks_of(uint64_t share)
{
    return (struct run){(int)(uint32_t)share, (int)((share & ~IN_RUNS) >> 32)};
}

/* Empty when the share is used up. Helpers take from the end, so that the owner's reads stay sequential. */
static struct run claim(struct worker *worker, bool own, int runs_in_rest)
{
    uint64_t share = atomic_load_explicit(&worker->share, memory_order_relaxed);
    for (;;) {
        int first = tasks_of(share).first, end = tasks_of(share).end;
        if (first == end)
            return (struct run){0};
        int count = 1;
        while (share & IN_RUNS && count < POOL_MAX_RUN && 2 * count * runs_in_rest <= end - first)
            count *= 2;
        if (atomic_compare_exchange_weak(&worker->share, &share,
                                         own ? share + (uint64_t)count : share - ((uint64_t)count << 32)))
            return own ? (struct run){first, first + count} : (struct run){end - count, end};
    }
}

static void perform(const struct loop *loop, struct run run, int thread)
{
    if (loop->run)
        loop->run(loop->context, run.first, run.end, thread);
    for (int task = run.first; loop->task && task < run.end; task++)
        loop->task(loop->context, task, thread);
}

/* Takes back all tasks that no thread has claimed, and returns how many. */
static int withdraw(struct pool *pool)
{
    int count = 0;
    for (int i = 0; i < pool->crew->threads; i++) {
        pool->shares[i] = atomic_exchange(&pool->crew->workers[i].share, 0);
        count += tasks_of(pool->shares[i]).end - tasks_of(pool->shares[i]).first;
    }
    return count;
}

/* The calling thread gives its `pool`, so that it can pause the loop for another's turn. Returns the tasks left then.
 */
static int work(struct crew *crew, int thread, struct pool *pool)
{
    int done = 0, left = 0, runs_in_rest = crew->threads < MANY_THREADS ? RUNS_IN_REST : RUNS_IN_REST_OF_MANY;
    __builtin_prefetch(&crew->loop); /* to arrive while the first claim waits for its own line */
    for (int i = 0; i < crew->threads; i++) {
        struct worker *owner = &crew->workers[(thread + i) % crew->threads];
        for (struct run run; (run = claim(owner, i == 0, runs_in_rest)).end; done += run.end - run.first) {
            perform(&crew->loop, run, thread);
            if (pool && pool->tenant && tenant_is_wanted(pool->tenant))
                left = withdraw(pool);
        }
        if (i == 0 && !done && atomic_load_explicit(&crew->unfinished, memory_order_relaxed))
            let_owners_start(owner);
    }
    if (done && atomic_fetch_sub(&crew->unfinished, done + left) == done + left)
        event_signal(&crew->finished);
    return left;
}

static void *worker_main(void *argument)
{
    struct worker *worker = argument;
    struct crew *crew = worker->crew;
    for (;;) {
        unsigned seen = atomic_load(&crew->started.count);
        if (atomic_load(&crew->stopping))
            return NULL;
        work(crew, (int)(worker - crew->workers), NULL);
        event_wait(worker, &crew->started, seen);
    }
}

static int even_start(const struct pool *pool, int count, int thread)
{
    return (int)(((int64_t)thread * count + pool->crew->threads - 1) / pool->crew->threads);
}

struct read_ahead *pool_read_ahead(struct pool *pool, int thread)
{
    return &pool->crew->workers[thread].ahead;
}

static void run_alone(struct pool *pool, int count, struct loop loop)
{
    int most = loop.run ? POOL_MAX_RUN : 1;
    for (int first = 0; first < count; first += most) {
        perform(&loop, (struct run){first, MIN(first + most, count)}, 0);
        if (pool->tenant && tenant_is_wanted(pool->tenant))
            tenant_yield(pool->tenant);
    }
}

static void run_together(struct pool *pool, int count, const int *starts, struct loop loop)
{
    struct crew *crew = pool->crew;
    uint64_t first = 0;
    for (int i = 0; i < crew->threads; i++) {
        uint64_t end = (uint64_t)(starts ? starts[i + 1] : even_start(pool, count, i + 1));
        pool->shares[i] = first | end << 32 | (loop.run ? IN_RUNS : 0);
        first = end;
    }
    for (int left = count; left;) {
        unsigned seen = atomic_load(&crew->finished.count);
        crew->loop = loop;
        atomic_store_explicit(&crew->unfinished, left, memory_order_relaxed);
        for (int i = 0; i < crew->threads; i++)
            atomic_store_explicit(&crew->workers[i].share, pool->shares[i], memory_order_release);
        event_signal(&crew->started);
        left = work(crew, 0, pool);
        event_wait(&crew->workers[0], &crew->finished, seen);
        if (left)
            tenant_yield(pool->tenant);
    }
}

static void run_loop(struct pool *pool, int count, const int *starts, struct loop loop)
{
    tenant_enter(pool->tenant);
    if (count <= 1 || pool->crew->threads == 1)
        run_alone(pool, count, loop);
    else
        run_together(pool, count, starts, loop);
    tenant_leave(pool->tenant);
}

void pool_for(struct pool *pool, int count, pool_task *task, void *context)
{
    run_loop(pool, count, NULL, (struct loop){.task = task, .context = context});
}

void pool_for_runs(struct pool *pool, int count, pool_run *run, void *context)
{
    run_loop(pool, count, NULL, (struct loop){.run = run, .context = context});
}

void pool_for_shares(struct pool *pool, const int *starts, pool_run *run, void *context)
{
    run_loop(pool, starts[pool->crew->threads], starts, (struct loop){.run = run, .context = context});
}

static void stop(struct crew *crew, int started)
{
    atomic_store(&crew->stopping, true);
    event_signal(&crew->started);
    for (int i = 1; i < started; i++)
        pthread_join(crew->workers[i].thread, NULL);
    free(crew);
}

/* Signals are for the program's own threads, so workers start with all of them blocked. */
static int start_worker(struct worker *worker)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int status = os_start_thread(&worker->thread, worker_main, worker);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return status;
}

/* Either all workers get a node or none does, so a machine with one node is asked once. */
static void bind_to_nodes(const struct crew *crew)
{
    for (int i = 1; i < crew->threads; i++) {
        bool cpus[MAX_CPUS];
        os_usable_cpus(cpus);
        if (!numa_narrow("", i, crew->threads, cpus))
            return;
        os_bind_thread(crew->workers[i].thread, cpus);
    }
}

static struct crew *crew_new(int threads, struct error *err)
{
    size_t size = sizeof(struct crew) + (size_t)threads * sizeof(struct worker);
    struct crew *crew = aligned_alloc(LINE_PAIR, size);
    if (!crew) {
        error_set(err, ERROR_FAILED, "out of memory for %d threads", threads);
        return NULL;
    }
    memset(crew, 0, size);
    crew->threads = threads;
    for (int i = 1; i < threads; i++) {
        crew->workers[i].crew = crew;
        int status = start_worker(&crew->workers[i]);
        if (status) {
            error_set(err, ERROR_FAILED, "cannot start thread %d of %d: %s", i + 1, threads, strerror(status));
            stop(crew, i);
            return NULL;
        }
    }
    bind_to_nodes(crew);
    return crew;
}

static struct crew *crew_share(int threads, struct error *err)
{
    pthread_mutex_lock(&sharing_lock);
    struct crew *crew = shared_crews;
    while (crew && crew->threads != threads)
        crew = crew->next;
    if (!crew && (crew = crew_new(threads, err))) {
        crew->next = shared_crews;
        shared_crews = crew;
    }
    if (crew)
        crew->sharers++;
    pthread_mutex_unlock(&sharing_lock);
    return crew;
}

/* Returns whether that was its last sharer. */
static bool crew_unshare(struct crew *crew)
{
    pthread_mutex_lock(&sharing_lock);
    bool last = !--crew->sharers;
    for (struct crew **link = &shared_crews; last && *link; link = &(*link)->next) {
        if (*link == crew) {
            *link = crew->next;
            break;
        }
    }
    pthread_mutex_unlock(&sharing_lock);
    return last;
}

static struct pool *open_pool(int threads, bool shared, struct error *err)
{
    if (threads < 0 || threads > POOL_MAX_THREADS) {
        error_set(err, ERROR_INVALID, "the thread count must be from 1 to %d, not %d", POOL_MAX_THREADS, threads);
        return NULL;
    }
    if (!threads)
        threads = system_default_threads();
    struct crew *crew = shared ? crew_share(threads, err) : crew_new(threads, err);
    if (!crew)
        return NULL;
    struct pool *pool = xcalloc(1, sizeof *pool + (size_t)threads * sizeof *pool->shares);
    pool->crew = crew;
    pool->tenant = shared ? tenant_new(&cores) : NULL;
    return pool;
}

struct pool *pool_new(int threads, struct error *err)
{
    return open_pool(threads, false, err);
}

struct pool *pool_new_shared(int threads, struct error *err)
{
    return open_pool(threads, true, err);
}

void pool_free(struct pool *pool)
{
    if (!pool)
        return;
    if (!pool->tenant || crew_unshare(pool->crew))
        stop(pool->crew, pool->crew->threads);
    tenant_free(pool->tenant);
    free(pool);
}

int pool_threads(const struct pool *pool)
{
    return pool->crew->threads;
}

struct tenant *pool_tenant(const struct pool *pool)
{
    return pool->tenant;
}
