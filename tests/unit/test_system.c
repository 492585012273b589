/* The probe of system limits, on made-up /proc and /sys trees. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <unistd.h>

#include <cmocka.h>
#include <ftw.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/alloc.h"
#include "base/numa.h"
#include "base/system.h"

static void put(const char *root, const char *name, const char *text)
{
    char *path = xformat("%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
    free(path);
}

static int threads_on_16_cores(const char *root)
{
    struct system_limits limits = system_probe(root);
    limits.cores = 16;
    return system_threads_for(&limits);
}

static void version_2_limits_count_with_their_parents(void **state)
{
    const char *root = *state;
    put(root, "proc/self/cgroup", "0::/outer/inner\n");
    put(root, "proc/self/mountinfo", "30 1 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
    put(root, "sys/fs/cgroup/outer/inner/cpu.max", "max 100000\n");
    put(root, "sys/fs/cgroup/outer/inner/memory.max", "max\n");
    assert_int_equal(threads_on_16_cores(root), 16);
    assert_int_equal(system_probe(root).available_memory, 6000 * 1024);
    put(root, "sys/fs/cgroup/outer/cpu.max", "250000 100000\n");
    assert_int_equal(threads_on_16_cores(root), 2);
    put(root, "sys/fs/cgroup/outer/inner/cpu.max", "30000 100000\n");
    assert_int_equal(threads_on_16_cores(root), 1);
    put(root, "sys/fs/cgroup/outer/memory.max", "5000\n");
    put(root, "sys/fs/cgroup/outer/memory.current", "4000\n");
    put(root, "sys/fs/cgroup/outer/memory.stat", "anon 3700\ninactive_file 100\nactive_file 200\n");
    assert_int_equal(system_probe(root).available_memory, 1300);
    assert_int_equal(system_probe(root).total_memory, 5000);
}

static void version_1_limits_count_inside_a_container(void **state)
{
    const char *root = *state;
    put(root, "proc/self/cgroup", "5:cpuset:/\n4:memory:/box/7\n3:cpu,cpuacct:/box/7/job\n");
    put(root, "proc/self/mountinfo",
        "29 1 0:25 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n"
        "30 1 0:26 /box/7 /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
        "31 1 0:27 /box/7 /cg/memory rw - cgroup cgroup rw,memory\n");
    put(root, "cg/cpu/cpu.cfs_quota_us", "-1\n");
    put(root, "cg/cpu/cpu.cfs_period_us", "100000\n");
    put(root, "cg/cpu/job/cpu.cfs_quota_us", "190000\n");
    put(root, "cg/cpu/job/cpu.cfs_period_us", "50000\n");
    put(root, "cg/memory/memory.limit_in_bytes", "9223372036854771712\n");
    assert_int_equal(threads_on_16_cores(root), 3);
    assert_int_equal(system_probe(root).total_memory, 8000 * 1024);
    put(root, "cg/memory/memory.limit_in_bytes", "5000\n");
    put(root, "cg/memory/memory.usage_in_bytes", "5200\n");
    assert_int_equal(system_probe(root).available_memory, 0);
}

static void ulimit_and_strict_overcommit_count(void **state)
{
    const char *root = *state;
    put(root, "proc/self/status", "VmSize:\t 1000 kB\nVmData:\t 500 kB\n");
    put(root, "proc/self/limits", "Max data size  unlimited  unlimited  bytes\n");
    assert_int_equal(system_probe(root).mappable_memory, SIZE_MAX);
    put(root, "proc/self/limits", "Max data size  unlimited  unlimited\nMax address space  4096000  unlimited\n");
    assert_int_equal(system_probe(root).mappable_memory, 3000 * 1024);
    assert_int_equal(system_probe(root).available_memory, 3000 * 1024);
    put(root, "proc/self/limits", "Max data size  1024000  2048000\nMax address space  4096000  unlimited\n");
    assert_int_equal(system_probe(root).available_memory, 500 * 1024);
    put(root, "proc/meminfo",
        "MemTotal: 8000 kB\nMemAvailable: 6000 kB\nCommitLimit: 4000 kB\nCommitted_AS: 3900 kB\n");
    put(root, "proc/sys/vm/overcommit_memory", "0\n");
    assert_int_equal(system_probe(root).available_memory, 500 * 1024);
    put(root, "proc/sys/vm/overcommit_memory", "2\n");
    assert_int_equal(system_probe(root).available_memory, 100 * 1024);
}

static void cores_follow_the_affinity_mask_and_count_siblings_once(void **state)
{
#ifdef ROTON_POSIX
    skip(); /* it has no affinity mask */
#endif
    cpu_set_t allowed;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    assert_int_equal(system_probe(*state).cores, CPU_COUNT(&allowed));
    bool one[MAX_CPUS] = {0};
    one[sched_getcpu()] = true;
    os_bind_thread(pthread_self(), one);
    assert_int_equal(system_default_threads(), 1);
    assert_int_equal(sched_setaffinity(0, sizeof allowed, &allowed), 0);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        char *name = xformat("sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
        if (CPU_ISSET(cpu, &allowed))
            put(*state, name, "0-1023\n");
        free(name);
    }
    assert_int_equal(system_probe(*state).cores, 1);
}

/* As bits. Returns 0 for a thread that is not bound. */
static unsigned cpus_for(const char *root, int thread, int threads, unsigned usable)
{
    bool cpus[MAX_CPUS] = {0};
    for (int cpu = 0; cpu < 32; cpu++)
        cpus[cpu] = usable >> cpu & 1;
    unsigned bound = numa_narrow(root, thread, threads, cpus), own = 0;
    for (int cpu = 0; cpu < 32; cpu++)
        own |= (unsigned)cpus[cpu] << cpu;
    assert_true(bound || own == usable);
    return bound ? own : 0;
}

static void threads_follow_their_nodes_shares(void **state)
{
    assert_int_equal(cpus_for(*state, 1, 8, 0xffff), 0);
    put(*state, "sys/devices/system/node/has_cpu", "0,2\n");
    put(*state, "sys/devices/system/node/node0/cpulist", "0-3,8-11\n");
    put(*state, "sys/devices/system/node/node2/cpulist", "4,5-7,12-15\n");
    for (int thread = 0; thread < 8; thread++) {
        assert_int_equal(cpus_for(*state, thread, 8, 0xffff), thread < 4 ? 0x0f0f : 0xf0f0);
        assert_int_equal(cpus_for(*state, thread, 8, 0x033f), thread < 6 ? 0x030f : 0x0030);
        assert_int_equal(cpus_for(*state, thread, 8, 0x0f0f), 0);
    }
    assert_int_equal(cpus_for(*state, 1, 3, 0xffff), 0);
}

static void large_allocations_are_aligned_or_fail_by_name(void **state)
{
    (void)state;
    struct error err;
    size_t size = (5 << 20) + 1;
    char *memory = system_allocate(size, "a test", &err);
    assert_non_null(memory);
    assert_int_equal((uintptr_t)memory % (2 << 20), 0);
    assert_int_equal(memory[size - 1], 0);
    system_free(memory, size);
    assert_null(system_allocate((size_t)1 << 60, "a test", &err));
    assert_non_null(strstr(err.message, "MiB for a test"));
}

static void only_whole_pages_are_discarded(void **state)
{
    (void)state;
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *memory = system_reserve(3 * page, "a test", &(struct error){0});
    assert_non_null(memory);
    system_discard((char *)memset(memory, 1, 3 * page) + 1, 3 * page - 2);
    system_discard(memory + 1, page);
    assert_true(memory[page - 1] && !memory[page] && !memory[2 * page - 1] && memory[2 * page]);
    system_free(memory, 3 * page);
}

static int make_root(void **state)
{
    *state = mkdtemp(xstrdup("/tmp/roton-system-XXXXXX"));
    put(*state, "proc/meminfo", "MemTotal:  8000 kB\nMemFree:  10 kB\nMemAvailable:  6000 kB\n");
    return 0;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static int remove_root(void **state)
{
    int status = nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return status;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(version_2_limits_count_with_their_parents, make_root, remove_root),
        cmocka_unit_test_setup_teardown(version_1_limits_count_inside_a_container, make_root, remove_root),
        cmocka_unit_test_setup_teardown(ulimit_and_strict_overcommit_count, make_root, remove_root),
        cmocka_unit_test_setup_teardown(cores_follow_the_affinity_mask_and_count_siblings_once, make_root, remove_root),
        cmocka_unit_test_setup_teardown(threads_follow_their_nodes_shares, make_root, remove_root),
        cmocka_unit_test(large_allocations_are_aligned_or_fail_by_name),
        cmocka_unit_test(only_whole_pages_are_discarded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
