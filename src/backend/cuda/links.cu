#include "backend/cuda/common.cuh"

extern "C" {
#include "backend/cuda/links.h"
}

constexpr int THREADS = 256;

__global__ void __launch_bounds__(THREADS) link_kernel(context ctx, const struct batch_link *links)
{
    await_inputs(ctx);
    const struct batch_link own = links[blockIdx.x];
    if (int i = blockIdx.y * THREADS + threadIdx.x; i < own.count)
        own.to[i] = min(own.from[i], own.most);
}

void launch_links(const struct launch *launch, struct batch_links links)
{
    start_kernel<link_kernel>(launch, {"links"}, dim3(links.count, DIVIDE_UP(links.longest, THREADS)), THREADS, 0,
                              links.items);
}
