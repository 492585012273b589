/* Runs a CUDA grid on one host thread: thread blocks in turn, and a block's threads as coroutines. */
#pragma once

#include <stdint.h>
#include <vector_types.h>

enum { EMULATED_SHARED_BYTES = 227 << 10, LANE_MESSAGE_BYTES = 32 };

/* Those of the thread that is running. */
extern uint3 threadIdx, blockIdx, blockDim, gridDim;
extern uint8_t emulated_shared[EMULATED_SHARED_BYTES];

struct emulated_kernel {
    uint3 grid;
    int threads, shared_bytes;
    void (*run)(const void *arguments);
    uint8_t arguments[2048];
};

/* Aborts when the threads of a block wait for each other for ever. */
void emulate_kernel(const struct emulated_kernel *kernel);

/* Runs the kernel, or adds it to the graph that is being captured. */
void emulated_launch(const struct emulated_kernel *kernel);

/* Lets the other threads run. Call it in a loop that waits for them. */
void thread_wait(void);
void thread_block_barrier(void);

/* Waits for the warp, and returns every lane's message, LANE_MESSAGE_BYTES apart, until the next call. */
const uint8_t *thread_exchange(const void *message, int bytes);

/* cp.async. The bytes land only when they are waited for, so that a missing wait shows. */
void thread_copy_later(void *to, const void *from);
void thread_commit_copies(void);
void thread_finish_copies(int pending_groups);
