/* The calls in which operating systems differ. os_linux.c has Linux's own, and os_posix.c their counterparts. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

enum { MAX_CPUS = 1024 };

/* The bytes in which getrusage counts resident memory. */
#ifdef __APPLE__
enum { MAXRSS_UNIT = 1 };
#else
enum { MAXRSS_UNIT = 1024 };
#endif

/* As pthread_create, with a stack as large as a main thread's. */
int os_start_thread(pthread_t *thread, void *(*run)(void *), void *context);

/* Sleeps while the word is `seen`. Whoever changes it must then wake the sleepers. */
void os_sleep_while(atomic_uint *word, unsigned seen);
void os_wake_all(atomic_uint *word);

/* pthread_cond_wait, until a finite deadline in `clock_seconds`. False once it has passed. */
bool os_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, double deadline);

/* Marks the processors that this process should compute on. */
void os_usable_cpus(bool usable[MAX_CPUS]);
/* Keeps a thread on these, where the system can. */
void os_bind_thread(pthread_t thread, const bool cpus[MAX_CPUS]);

/* For a system without /proc/meminfo. */
size_t os_available_memory(void);

/* These take whole pages of anonymous memory. The first is a hint, and after the second they hold zeros. */
void os_use_huge_pages(void *memory, size_t size, bool huge);
void os_discard(void *memory, size_t size);

/* Hints to malloc: keep to one arena, and give the kernel what is free, as after a model has left. */
void os_use_one_arena(void);
void os_trim_heap(void);
