#include "base/numa.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "base/alloc.h"

enum { LEAST_THREADS_OF_NODE = 2 };

/* Reads a list such as "0-3,8" from the kernel's folder of nodes. */
static void read_list(const char *root, const char *name, bool listed[MAX_CPUS])
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/sys/devices/system/node/%s", root, name);
    memset(listed, 0, MAX_CPUS * sizeof *listed);
    FILE *file = fopen(path, "re");
    for (int first, last, found; file && (found = fscanf(file, "%4d-%4d", &first, &last)) > 0; fgetc(file))
        for (int i = MAX(first, 0); i <= (found == 2 ? last : first) && i < MAX_CPUS; i++)
            listed[i] = true;
    if (file)
        fclose(file);
}

/* Marks the node's processors among `cpus`, and returns how many. */
static int cpus_of_node(const char *root, int node, const bool cpus[MAX_CPUS], bool own[MAX_CPUS])
{
    char name[32];
    snprintf(name, sizeof name, "node%d/cpulist", node);
    read_list(root, name, own);
    int count = 0;
    for (int cpu = 0; cpu < MAX_CPUS; cpu++)
        count += own[cpu] &= cpus[cpu];
    return count;
}

bool numa_narrow(const char *root, int thread, int threads, bool cpus[MAX_CPUS])
{
    bool nodes[MAX_CPUS], own[MAX_CPUS];
    int counts[MAX_CPUS], total = 0, used = 0;
    read_list(root, "has_cpu", nodes);
    for (int node = 0; node < MAX_CPUS; node++) {
        counts[node] = nodes[node] ? cpus_of_node(root, node, cpus, own) : 0;
        total += counts[node], used += counts[node] > 0;
    }
    if (used < 2 || threads < used * LEAST_THREADS_OF_NODE)
        return false;
    int node = 0;
    for (int place = (2 * thread + 1) * total / (2 * threads); place >= counts[node]; node++)
        place -= counts[node];
    cpus_of_node(root, node, cpus, own);
    memcpy(cpus, own, sizeof own);
    return true;
}
