/* Stands in for the CUDA back end in a build without nvcc. */
#include "backend/cuda/cuda.h"
#include "backend/cuda/trace.h"

bool cuda_usable(struct error *err)
{
    return failure(err, "this build has no CUDA back end, because nvcc was not found. Install the CUDA toolkit "
                        "(12.2 or later), put nvcc on PATH, delete the build folder and build again");
}

int cuda_cards(int ordinals[MAX_CARDS]) // NOLINT(readability-non-const-parameter)
{
    (void)ordinals;
    return 0;
}

struct device *cuda_open(const struct backend_options *options, int index, struct error *err)
{
    (void)options;
    (void)index;
    cuda_usable(err);
    return NULL;
}

int cuda_kernel_names(const char **names, int capacity)
{
    (void)names;
    (void)capacity;
    return 0;
}

const struct kernel_trace *cuda_start_trace(struct device *device)
{
    (void)device;
    return NULL;
}

void cuda_stop_trace(struct device *device)
{
    (void)device;
}
