/* How one matrix product is spread over the device. No choice here changes a bit of the result. */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "backend/cuda/kernels.h"

enum { SLICE_BYTES = 2 * SLICE_COLUMNS, MAX_STAGES = 8 };

/* The start of each of a later product's runs of weights, to be brought into the L2 cache. */
struct warming {
    const uint8_t *start;
    size_t stride;
    int runs, bytes;
};

struct part_share {
    int first_group, tiles;
    int chunk_bytes, block_chunks; /* of a tile */
};

struct matmul_plan {
    int width;   /* batch rows that a thread block takes at a time */
    int tiles;   /* weight tiles, likewise: a *group* */
    bool fold;   /* one thread block adds up the matrix's segments */
    bool common; /* it takes the kernel that has only the common forms */
    int row_tiles, groups, segments, items;
    struct part_share parts[MAX_PARTS];
    bool read_once; /* no other item needs the same weights */
    int blocks;
    int input_stages, weight_stages, weight_stage_bytes, shared_bytes;
    int stages_in_flight; /* of weights, with bulk copies */
    struct warming warm;
    struct traced_kernel traced;
};

PACKING_INLINE int input_stage_slices(int width)
{
    return width <= 16 ? 4 : width == 32 ? 2 : 1;
}

/* Registers move between whole groups of four warps, so wide wgmma kernels have two idle warps to give theirs up. */
PACKING_INLINE int matmul_threads(int width, int tiles, bool wgmma)
{
    return 128 * tiles + (wgmma && width >= 128 ? 128 : 64);
}

/* Of a thread block that has all of a multiprocessor's registers. */
PACKING_INLINE int most_tiles(int width, bool wgmma)
{
    return width <= 16 ? 7 : width == 32 && wgmma ? 5 : width <= (wgmma ? 64 : 32) ? 4 : 2;
}

enum { MAX_STRIP_WARPS = 16 };

PACKING_INLINE int strip_warps(const struct packed_matrix *matrix)
{
    return DIVIDE_UP(matrix->blocks, matrix->segments);
}

void start_matmul_strips(const struct launch *launch, const struct matmul_args *args, const struct matmul_plan *plan);
void start_matmul_hopper(const struct launch *launch, const struct matmul_args *args, const struct matmul_plan *plan);
void start_matmul_portable(const struct launch *launch, const struct matmul_args *args, const struct matmul_plan *plan);

#ifdef __cplusplus
}
#endif
