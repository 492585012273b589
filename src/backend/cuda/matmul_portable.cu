// The matrix product with cp.async and mma.sync, which every card from sm_80 on has.
#include "backend/cuda/matmul.cuh"

void start_matmul_portable(const struct launch *launch, const matmul_args *args, const matmul_plan *plan)
{
    start_matmul_if_planned<8, false, false, false>(launch, *args, *plan);
    start_matmul_if_planned<16, false, false, false>(launch, *args, *plan);
    start_matmul_if_planned<32, false, false, false>(launch, *args, *plan);
    start_matmul_if_planned<64, false, false, false>(launch, *args, *plan);
    start_matmul_if_planned<128, false, false, false>(launch, *args, *plan);
    start_matmul_if_planned<128, true, false, false>(launch, *args, *plan);
}
