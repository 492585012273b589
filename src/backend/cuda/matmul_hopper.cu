// The matrix product with bulk copies, and with wgmma from 32 rows on. Below that, mma.sync is a little faster.
#include "backend/cuda/matmul.cuh"

void start_matmul_hopper(const struct launch *launch, const matmul_args *args, const matmul_plan *plan)
{
    start_matmul_if_planned<8, false, true, false>(launch, *args, *plan);
    start_matmul_if_planned<8, false, true, false, false, true>(launch, *args, *plan);
    start_matmul_if_planned<8, false, true, false, true, false>(launch, *args, *plan);
    start_matmul_if_planned<8, false, true, false, true, true>(launch, *args, *plan);
    start_matmul_if_planned<16, false, true, false>(launch, *args, *plan);
    start_matmul_if_planned<32, false, true, true>(launch, *args, *plan);
    start_matmul_if_planned<64, false, true, true>(launch, *args, *plan);
    start_matmul_if_planned<128, false, true, true>(launch, *args, *plan);
    start_matmul_if_planned<128, true, true, true>(launch, *args, *plan);
    start_matmul_if_planned<256, false, true, true>(launch, *args, *plan);
}
