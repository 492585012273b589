#include "base/system.h"

#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/os.h"

enum { HUGE_PAGE = 2 << 20, LINE_SIZE = 4096 };

static FILE *open_in(const char *folder, const char *name)
{
    char *path = xformat("%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    free(path);
    return file;
}

/* The number in the given column after `key`, on the first line that starts so. NaN when there is none. */
static double read_number(const char *folder, const char *name, const char *key, int column)
{
    FILE *file = open_in(folder, name);
    if (!file)
        return NAN;
    double number = NAN;
    for (char line[LINE_SIZE]; fgets(line, sizeof line, file);) {
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        char *text = line + strlen(key), *end = text;
        for (int i = 0; i <= column; i++)
            number = strtod(text = end, &end);
        if (end == text)
            number = NAN;
        break;
    }
    fclose(file);
    return number;
}

static bool list_has(const char *list, const char *word)
{
    char *padded_list = xformat(",%s,", list), *padded_word = xformat(",%s,", word);
    bool found = strstr(padded_list, padded_word) != NULL;
    free(padded_list);
    free(padded_word);
    return found;
}

/* This process's group under a v1 controller, or under v2 for "". */
static bool find_group(const char *root, const char *controller, char group[LINE_SIZE])
{
    FILE *file = open_in(root, "proc/self/cgroup");
    bool found = false;
    for (char line[LINE_SIZE]; file && !found && fgets(line, sizeof line, file);) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        found = rest && list_has(controllers, controller);
        if (found)
            snprintf(group, LINE_SIZE, "%s", strsep(&rest, "\n"));
    }
    if (file)
        fclose(file);
    return found;
}

/* The group's folder, which the caller frees, and the length of the mount point that it starts with. */
static char *find_group_folder(const char *root, const char *controller, size_t *mount_length)
{
    char group[LINE_SIZE], line[LINE_SIZE], top[LINE_SIZE], mount[LINE_SIZE], type[32], options[256], *folder = NULL;
    FILE *file = find_group(root, controller, group) ? open_in(root, "proc/self/mountinfo") : NULL;
    while (file && !folder && fgets(line, sizeof line, file)) {
        const char *tail = strstr(line, " - ");
        if (!tail || sscanf(line, "%*s %*s %*s %4095s %4095s", top, mount) != 2 ||
            sscanf(tail, " - %31s %*s %255s", type, options) != 2)
            continue;
        if (*controller ? strcmp(type, "cgroup") != 0 || !list_has(options, controller) : strcmp(type, "cgroup2") != 0)
            continue;
        /* A container's mount starts part of the way down the hierarchy. */
        size_t hidden = strcmp(top, "/") ? strlen(top) : 0;
        folder = xformat("%s%s%s", root, mount, strncmp(group, top, hidden) ? "" : group + hidden);
        *mount_length = strlen(root) + strlen(mount);
    }
    if (file)
        fclose(file);
    return folder;
}

static void limit_cpu(struct system_limits *limits, double quota, double period)
{
    if (quota > 0 && period > 0)
        limits->cpu_quota = fmin(limits->cpu_quota, quota / period);
}

static void limit_memory(struct system_limits *limits, double limit, double usage, double file_cache)
{
    if (!(limit >= 0 && limit < 0x1p62))
        return;
    double room = fmax(limit - fmax(fmax(usage, 0) - fmax(file_cache, 0), 0), 0);
    limits->total_memory = MIN(limits->total_memory, (size_t)limit);
    limits->available_memory = MIN(limits->available_memory, (size_t)room);
}

static void apply_v2(struct system_limits *limits, const char *folder)
{
    limit_cpu(limits, read_number(folder, "cpu.max", "", 0), read_number(folder, "cpu.max", "", 1));
    limit_memory(limits, fmin(read_number(folder, "memory.max", "", 0), read_number(folder, "memory.high", "", 0)),
                 read_number(folder, "memory.current", "", 0),
                 read_number(folder, "memory.stat", "active_file ", 0) +
                     read_number(folder, "memory.stat", "inactive_file ", 0));
}

static void apply_v1_cpu(struct system_limits *limits, const char *folder)
{
    limit_cpu(limits, read_number(folder, "cpu.cfs_quota_us", "", 0), read_number(folder, "cpu.cfs_period_us", "", 0));
}

static void apply_v1_memory(struct system_limits *limits, const char *folder)
{
    limit_memory(limits, read_number(folder, "memory.limit_in_bytes", "", 0),
                 read_number(folder, "memory.usage_in_bytes", "", 0),
                 read_number(folder, "memory.stat", "total_active_file ", 0) +
                     read_number(folder, "memory.stat", "total_inactive_file ", 0));
}

static void apply_group_and_parents(struct system_limits *limits, const char *root, const char *controller,
                                    void (*apply)(struct system_limits *, const char *))
{
    size_t mount_length;
    char *folder = find_group_folder(root, controller, &mount_length);
    if (!folder)
        return;
    for (char *end = strchr(folder, '\0'); end; end = strrchr(folder + mount_length, '/')) {
        *end = '\0';
        apply(limits, folder);
    }
    free(folder);
}

static int count_cores(const char *root)
{
    bool usable[MAX_CPUS], counted[MAX_CPUS] = {0};
    os_usable_cpus(usable);
    int cores = 0;
    for (int cpu = 0; cpu < MAX_CPUS; cpu++) {
        if (!usable[cpu])
            continue;
        char name[96];
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
        double first_sibling = read_number(root, name, "", 0);
        int core = first_sibling >= 0 && first_sibling < MAX_CPUS ? (int)first_sibling : cpu;
        cores += !counted[core];
        counted[core] = true;
    }
    return MAX(cores, 1);
}

static size_t read_meminfo(const char *root, const char *key, size_t fallback)
{
    double kibibytes = read_number(root, "proc/meminfo", key, 0);
    return kibibytes >= 0 ? (size_t)kibibytes * 1024 : fallback;
}

static void limit_addresses(struct system_limits *limits, double limit, double used_kibibytes)
{
    if (!(limit >= 0 && limit < 0x1p62))
        return;
    double used = fmax(used_kibibytes, 0) * 1024;
    limit_memory(limits, limit, used, 0);
    limits->mappable_memory = MIN(limits->mappable_memory, (size_t)fmax(limit - used, 0));
}

/* These count memory when it is mapped, whether or not it is ever touched. */
static void apply_address_limits(struct system_limits *limits, const char *root)
{
    enum { STRICT_OVERCOMMIT = 2 };
    limit_addresses(limits, read_number(root, "proc/self/limits", "Max address space", 0),
                    read_number(root, "proc/self/status", "VmSize:", 0));
    limit_addresses(limits, read_number(root, "proc/self/limits", "Max data size", 0),
                    read_number(root, "proc/self/status", "VmData:", 0));
    if (read_number(root, "proc/sys/vm/overcommit_memory", "", 0) == STRICT_OVERCOMMIT)
        limit_addresses(limits, read_number(root, "proc/meminfo", "CommitLimit:", 0) * 1024,
                        read_number(root, "proc/meminfo", "Committed_AS:", 0));
}

struct system_limits system_probe(const char *root)
{
    struct system_limits limits = {
        .cores = count_cores(root),
        .cpu_quota = INFINITY,
        .total_memory =
            read_meminfo(root, "MemTotal:", (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE)),
        .available_memory = read_meminfo(root, "MemAvailable:", os_available_memory()),
        .mappable_memory = SIZE_MAX,
    };
    apply_address_limits(&limits, root);
    apply_group_and_parents(&limits, root, "", apply_v2);
    apply_group_and_parents(&limits, root, "cpu", apply_v1_cpu);
    apply_group_and_parents(&limits, root, "memory", apply_v1_memory);
    return limits;
}

int system_threads_for(const struct system_limits *limits)
{
    return (int)fmax(fmin(limits->cores, floor(limits->cpu_quota)), 1);
}

int system_default_threads(void)
{
    struct system_limits limits = system_probe("");
    return system_threads_for(&limits);
}

size_t system_available_memory(void)
{
    return system_probe("").available_memory;
}

size_t system_mappable_beside_threads(int threads)
{
    size_t room = system_probe("").mappable_memory, stack = 0;
    pthread_attr_t usual;
    if (room != SIZE_MAX && pthread_attr_init(&usual) == 0) {
        pthread_attr_getstacksize(&usual, &stack);
        pthread_attr_destroy(&usual);
    }
    return room - MIN(room / 2, (size_t)threads * stack);
}

void system_spare_addresses(void)
{
    if (read_number("", "proc/self/limits", "Max address space", 0) >= 0)
        os_use_one_arena();
}

size_t system_whole_pages(size_t size)
{
    return ROUND_UP(MAX(size, 1), (size_t)sysconf(_SC_PAGESIZE));
}

void *system_allocate(size_t size, const char *purpose, struct error *err)
{
    size_t length = system_whole_pages(size), slack = size >= HUGE_PAGE ? HUGE_PAGE : 0;
    char *start = MAP_FAILED;
    errno = ENOMEM;
    if (size < SIZE_MAX / 2)
        start = mmap(NULL, length + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) {
        error_set(err, ERROR_FAILED, "cannot allocate %.0f MiB for %s: %s", (double)size / (1 << 20), purpose,
                  strerror(errno));
        return NULL;
    }
    if (!slack)
        return start;
    size_t lead = -(uintptr_t)start % HUGE_PAGE;
    if (lead)
        munmap(start, lead);
    munmap(start + lead + length, slack - lead);
    os_use_huge_pages(start + lead, length, true);
    return start + lead;
}

void *system_reserve(size_t size, const char *purpose, struct error *err)
{
    void *start = mmap(NULL, system_whole_pages(size), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) {
        error_set(err, ERROR_FAILED, "cannot reserve addresses for %s: %s", purpose, strerror(errno));
        return NULL;
    }
    os_use_huge_pages(start, system_whole_pages(size), false);
    return start;
}

void system_discard(void *memory, size_t size)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE), lead = -(uintptr_t)memory % page;
    if (size > lead)
        os_discard((char *)memory + lead, (size - lead) / page * page);
}

void system_free(void *memory, size_t size)
{
    if (memory)
        munmap(memory, system_whole_pages(size));
}
