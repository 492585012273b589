/* What the machine, the affinity mask, the cgroups (v1 and v2, parents too) and ulimit leave to this process. */
#pragma once

#include <stddef.h>

#include "base/error.h"

struct system_limits {
    int cores;        /* physical cores in the affinity mask: SMT siblings share their vector units and count once */
    double cpu_quota; /* in cores; infinity when there is none */
    size_t total_memory, available_memory; /* file cache that can be dropped counts as available */
    size_t mappable_memory;                /* what `ulimit -v`, `ulimit -d` and strict overcommit leave, or SIZE_MAX */
};

/* `root` is put before /proc and /sys: "" for this machine. */
struct system_limits system_probe(const char *root);

/* The cores, capped by the quota rounded down; at least 1. */
int system_threads_for(const struct system_limits *limits);

int system_default_threads(void);
size_t system_available_memory(void);

/* `mappable_memory`, less the stacks of this many more threads. They get half of it at most. */
size_t system_mappable_beside_threads(int threads);

/* For `main`, before any thread starts. Under `ulimit -v` it keeps malloc to one arena, since each further one would
 * reserve 64 MiB of addresses. */
void system_spare_addresses(void);

/* That size, rounded up to one or more of the system's pages. */
size_t system_whole_pages(size_t size);

/* Zeroed, page-aligned memory that becomes resident as it is touched, in huge pages where the kernel has them.
 * `purpose` completes "cannot allocate 2 GiB for ...". */
void *system_allocate(size_t size, const char *purpose, struct error *err);
void system_free(void *memory, size_t size);

/* Likewise, for a range that may be larger than the machine's memory, because parts are given back as others fill. */
void *system_reserve(size_t size, const char *purpose, struct error *err);
void system_discard(void *memory, size_t size); /* the whole pages within become zeros */
