/* For macOS. Linux can run it too, which is how it is tested. */
#include "base/os.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __APPLE__
#include <mach/mach.h>
#include <sys/sysctl.h>
#endif

#include "base/clock.h"

enum { STACK_BYTES = 8 << 20 }; /* macOS gives 512 KiB, which deep templates and schemas would overrun */

int os_start_thread(pthread_t *thread, void *(*run)(void *), void *context)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int status = pthread_create(thread, &attributes, run, context);
    pthread_attr_destroy(&attributes);
    return status;
}

/* All words share these. Threads sleep only when idle, so waking another word's costs little. */
static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t word_changed = PTHREAD_COND_INITIALIZER;

void os_sleep_while(atomic_uint *word, unsigned seen)
{
    pthread_mutex_lock(&sleep_lock);
    while (atomic_load(word) == seen)
        pthread_cond_wait(&word_changed, &sleep_lock);
    pthread_mutex_unlock(&sleep_lock);
}

void os_wake_all(atomic_uint *word) // NOLINT(readability-non-const-parameter)
{
    (void)word;
    pthread_mutex_lock(&sleep_lock);
    pthread_cond_broadcast(&word_changed);
    pthread_mutex_unlock(&sleep_lock);
}

/* Conditions follow the calendar's clock here. If that steps forward, callers see an early wake-up, and wait again. */
bool os_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, double deadline)
{
    struct timespec today;
    clock_gettime(CLOCK_REALTIME, &today);
    struct timespec until = timespec_of(seconds_of(today) + (deadline - clock_seconds()));
    return pthread_cond_timedwait(condition, mutex, &until) == 0 || clock_seconds() < deadline;
}

/* Apple's efficiency cores are left out, since every loop would wait for them. */
void os_usable_cpus(bool usable[MAX_CPUS])
{
    int count = (int)sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __APPLE__
    sysctlbyname("hw.perflevel0.physicalcpu", &count, &(size_t){sizeof count}, NULL, 0);
#endif
    for (int cpu = 0; cpu < MAX_CPUS; cpu++)
        usable[cpu] = cpu < count;
}

void os_bind_thread(pthread_t thread, const bool cpus[MAX_CPUS])
{
    (void)thread, (void)cpus;
}

/* POSIX can say only how much there is. macOS also counts the cached files that it could drop. */
size_t os_available_memory(void)
{
    size_t pages = (size_t)sysconf(_SC_PHYS_PAGES) / 2;
#ifdef __APPLE__
    vm_statistics64_data_t counts;
    mach_msg_type_number_t size = HOST_VM_INFO64_COUNT;
    if (host_statistics64(mach_host_self(), HOST_VM_INFO64, (host_info64_t)&counts, &size) == KERN_SUCCESS)
        pages =
            (size_t)counts.free_count - counts.speculative_count + counts.external_page_count + counts.purgeable_count;
#endif
    return pages * (size_t)sysconf(_SC_PAGESIZE);
}

void os_use_huge_pages(void *memory, size_t size, bool huge)
{
    (void)memory, (void)size, (void)huge;
}

/* Only on Linux does MADV_DONTNEED give zeros. */
void os_discard(void *memory, size_t size)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    if (size && mmap(memory, size, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED)
        abort(); /* the old pages may be gone too */
}

void os_use_one_arena(void)
{
}

void os_trim_heap(void)
{
}
