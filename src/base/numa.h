/* Shares a pool's threads out over NUMA nodes. A page lies on the node that first touches it, and a thread packs the
 * weights that it later reads. So they stay near it, as long as it stays on its node. */
#pragma once

#include "base/os.h"

/* Neighbouring threads share a node, and each node has them in proportion to its processors among `cpus`. Narrows
 * `cpus` to this thread's node. False, with `cpus` unchanged, if they are all on one node or the threads are too few to
 * matter. `root` is put before /sys. */
bool numa_narrow(const char *root, int thread, int threads, bool cpus[MAX_CPUS]);
