/* The checked longjmp refuses to go from one stack to another. */
#undef _FORTIFY_SOURCE

#include "emulator/threads.h"

#include <assert.h>
#include <setjmp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "base/alloc.h"

enum { MAX_THREADS = 1024, STACK_BYTES = 64 << 10, MAX_COPIES = 64, COPY_BYTES = 16, WARP = 32 };

uint3 threadIdx, blockIdx, blockDim, gridDim;
_Alignas(1024) uint8_t emulated_shared[EMULATED_SHARED_BYTES];

struct meeting {
    int arrived;
    unsigned round;
};

static struct thread {
    jmp_buf place;
    void *stack;
    bool done;
    struct copy {
        void *to;
        const void *from;
        int group;
    } copies[MAX_COPIES];
    int copy_count, group;
} threads[MAX_THREADS], *current;

static struct warp {
    struct meeting meeting;
    uint8_t messages[2][WARP][LANE_MESSAGE_BYTES];
} warps[MAX_THREADS / WARP];

static const struct emulated_kernel *running;
static jmp_buf scheduler;
static struct meeting block_meeting;
static int live_threads;
static unsigned long progress;

void thread_wait(void)
{
    if (!_setjmp(current->place))
        _longjmp(scheduler, 1);
}

static void meet(struct meeting *meeting, const int *expected)
{
    unsigned round = meeting->round;
    meeting->arrived++;
    while (meeting->round == round && meeting->arrived < *expected)
        thread_wait();
    if (meeting->round == round)
        *meeting = (struct meeting){0, round + 1};
    progress++;
}

void thread_block_barrier(void)
{
    meet(&block_meeting, &live_threads);
}

const uint8_t *thread_exchange(const void *message, int bytes)
{
    struct warp *warp = &warps[threadIdx.x / WARP];
    uint8_t(*messages)[LANE_MESSAGE_BYTES] = warp->messages[warp->meeting.round % 2];
    memcpy(messages[threadIdx.x % WARP], message, (size_t)bytes);
    meet(&warp->meeting, &(int){WARP});
    return messages[0];
}

void thread_copy_later(void *to, const void *from)
{
    if (current->copy_count == MAX_COPIES) {
        thread_commit_copies();
        thread_finish_copies(0);
    }
    memset(to, 0xff, COPY_BYTES);
    current->copies[current->copy_count++] = (struct copy){to, from, current->group};
}

void thread_commit_copies(void)
{
    current->group++;
}

void thread_finish_copies(int pending_groups)
{
    int kept = 0;
    for (const struct copy *copy = current->copies; copy < current->copies + current->copy_count; copy++) {
        if (copy->group < current->group - pending_groups)
            memcpy(copy->to, copy->from, COPY_BYTES);
        else
            current->copies[kept++] = *copy;
    }
    current->copy_count = kept;
    progress++;
}

/* A coroutine lives for ever, and runs one thread of every block. */
static void thread_main(void)
{
    for (;;) {
        running->run(running->arguments);
        assert(current->copy_count == 0);
        current->done = true;
        live_threads--;
        progress++;
        thread_wait();
    }
}

static void resume(struct thread *thread)
{
    static ucontext_t start;
    current = thread;
    threadIdx.x = (unsigned)(thread - threads);
    if (_setjmp(scheduler))
        return;
    if (current->stack)
        _longjmp(current->place, 1);
    getcontext(&start);
    start.uc_stack = (stack_t){.ss_sp = current->stack = xcalloc(STACK_BYTES, 1), .ss_size = STACK_BYTES};
    makecontext(&start, thread_main, 0);
    setcontext(&start);
}

/* A warp runs for as long as it can, so a missing barrier between warps shows. */
static void run_warp(int first)
{
    unsigned long before;
    do {
        before = progress;
        for (int i = first; i < MIN(first + WARP, running->threads); i++)
            if (!threads[i].done)
                resume(&threads[i]);
    } while (progress != before);
}

static void run_block(void)
{
    memset(emulated_shared, 0xff, (size_t)running->shared_bytes);
    live_threads = running->threads;
    for (int i = 0; i < running->threads; i++)
        threads[i].done = false;
    for (int idle_rounds = 0; live_threads;) {
        unsigned long before = progress;
        for (int first = 0; first < running->threads; first += WARP)
            run_warp(first);
        idle_rounds = progress == before ? idle_rounds + 1 : 0;
        if (idle_rounds > 2) {
            fprintf(stderr, "emulator: %d threads of a block wait for ever\n", live_threads);
            abort();
        }
    }
}

void emulate_kernel(const struct emulated_kernel *kernel)
{
    assert(kernel->threads <= MAX_THREADS && kernel->shared_bytes <= EMULATED_SHARED_BYTES);
    assert(kernel->grid.x > 0 && kernel->grid.y > 0 && kernel->grid.y < 65536 && kernel->grid.z > 0);
    running = kernel;
    gridDim = kernel->grid;
    blockDim = (uint3){(unsigned)kernel->threads, 1, 1};
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
                run_block();
}
