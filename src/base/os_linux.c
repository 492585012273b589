#include "base/os.h"

#include <limits.h>
#include <linux/futex.h>
#include <malloc.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

int os_start_thread(pthread_t *thread, void *(*run)(void *), void *context)
{
    return pthread_create(thread, NULL, run, context);
}

void os_sleep_while(atomic_uint *word, unsigned seen)
{
    while (atomic_load(word) == seen)
        syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
}

void os_wake_all(atomic_uint *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

bool os_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, double deadline)
{
    struct timespec until = timespec_of(deadline);
    return pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, &until) == 0;
}

void os_usable_cpus(bool usable[MAX_CPUS])
{
    cpu_set_t allowed;
    long online = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? 0 : sysconf(_SC_NPROCESSORS_ONLN);
    for (int cpu = 0; cpu < MAX_CPUS; cpu++)
        usable[cpu] = online ? cpu < online : CPU_ISSET(cpu, &allowed);
}

void os_bind_thread(pthread_t thread, const bool cpus[MAX_CPUS])
{
    cpu_set_t allowed;
    CPU_ZERO(&allowed);
    for (int cpu = 0; cpu < MAX_CPUS; cpu++)
        if (cpus[cpu])
            CPU_SET(cpu, &allowed);
    pthread_setaffinity_np(thread, sizeof allowed, &allowed);
}

size_t os_available_memory(void)
{
    return (size_t)sysconf(_SC_AVPHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
}

void os_use_huge_pages(void *memory, size_t size, bool huge)
{
    madvise(memory, size, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

void os_discard(void *memory, size_t size)
{
    madvise(memory, size, MADV_DONTNEED);
}

void os_use_one_arena(void)
{
    mallopt(M_ARENA_MAX, 1);
}

void os_trim_heap(void)
{
    malloc_trim(0);
}
