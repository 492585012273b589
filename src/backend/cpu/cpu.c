#include "backend/cpu/cpu.h"

struct backend *cpu_open(const struct backend_options *options, struct error *err)
{
    (void)options;
    error_set(err, ERROR_FAILED, "this build has no CPU back end");
    return NULL;
}

int cpu_kernel_names(const char **names, int capacity)
{
    (void)names, (void)capacity;
    return 0;
}
