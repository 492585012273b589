#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "base/chains.h"

enum { THREADS = 5, MAX_TASKS = 70 };

struct tally {
    int runs[MAX_TASKS];
    atomic_int in_use[THREADS], clashes, done;
};

static void count_task(void *context, int task, int thread)
{
    struct tally *tally = context;
    tally->clashes += atomic_exchange(&tally->in_use[thread], 1);
    tally->runs[task]++;
    tally->in_use[thread] = 0;
}

static void count_run(void *context, int first, int end, int thread)
{
    struct tally *tally = context;
    tally->clashes += first >= end || end - first > POOL_MAX_RUN;
    for (int task = first; task < end; task++)
        count_task(context, task, thread);
}

/* Stands for a thread that has lost its core: the rest of its share must be done by the others. */
static void stalling_task(void *context, int task, int thread)
{
    (void)thread;
    struct tally *tally = context;
    for (int i = 0; task == 0 && tally->done < MAX_TASKS - 1 && i < 20000; i++)
        usleep(1000);
    tally->runs[task] = ++tally->done;
}

static void each_task_runs_once(void **state)
{
    for (int round = 0; round < 20000; round++) {
        struct tally tally = {0};
        int count = round % MAX_TASKS;
        const int uneven[THREADS + 1] = {0, 0, count / 7, count / 7, count - count / 9, count};
        if (round % 3 == 0)
            pool_for(*state, count, count_task, &tally);
        else if (round % 3 == 1)
            pool_for_runs(*state, count, count_run, &tally);
        else
            pool_for_shares(*state, uneven, count_run, &tally);
        for (int task = 0; task < MAX_TASKS; task++)
            assert_int_equal(tally.runs[task], task < count);
        assert_int_equal(tally.clashes, 0);
    }
}

static void count_link(void *context, int chain, int link, int thread)
{
    struct tally *tally = context;
    tally->clashes += tally->runs[chain] != link;
    count_task(context, chain, thread);
}

static void links_of_a_chain_run_in_order(void **state)
{
    struct chain chains[MAX_TASKS];
    for (int round = 0; round < 5000; round++) {
        struct tally tally = {0};
        int count = round % 11, links = 1 + round % 7;
        chains_run(*state, chains, count, links, count_link, &tally);
        for (int chain = 0; chain < MAX_TASKS; chain++)
            assert_int_equal(tally.runs[chain], chain < count ? links : 0);
        assert_int_equal(tally.clashes, 0);
    }
}

static void sleeping_threads_wake_and_take_a_stalled_share(void **state)
{
    struct tally tally = {0};
    usleep(20000);
    pool_for(*state, MAX_TASKS, stalling_task, &tally);
    assert_int_equal(tally.runs[0], MAX_TASKS);
}

static void an_idle_pool_uses_no_time(void **state)
{
    pool_for(*state, MAX_TASKS, count_task, &(struct tally){0});
    usleep(50000);
    clock_t before = clock();
    usleep(200000);
    assert_true(clock() - before < CLOCKS_PER_SEC / 100);
}

static void a_bad_thread_count_is_refused(void **state)
{
    (void)state;
    struct error err;
    assert_null(pool_new(POOL_MAX_THREADS + 1, &err));
    assert_int_equal(err.kind, ERROR_INVALID);
}

static int start(void **state)
{
    struct error err;
    *state = pool_new(THREADS, &err);
    return !*state;
}

static int stop(void **state)
{
    pool_free(*state);
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_task_runs_once),
        cmocka_unit_test(links_of_a_chain_run_in_order),
        cmocka_unit_test(sleeping_threads_wake_and_take_a_stalled_share),
        cmocka_unit_test(an_idle_pool_uses_no_time),
        cmocka_unit_test(a_bad_thread_count_is_refused),
    };
    return cmocka_run_group_tests(tests, start, stop);
}
