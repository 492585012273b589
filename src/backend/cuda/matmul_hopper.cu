// The matrix product with bulk copies and wgmma.
#include "backend/cuda/matmul.cuh"

void start_matmul_hopper(const struct launch *launch, const matmul_args *args, const matmul_plan *plan)
{
    if (knob("MMA", 0) >= plan->width) {
        start_matmul_if_planned<8, false, true, false>(launch, *args, *plan);
        start_matmul_if_planned<16, false, true, false>(launch, *args, *plan);
        return;
    }
    start_matmul_if_planned<8, false, true, true>(launch, *args, *plan);
    start_matmul_if_planned<16, false, true, true>(launch, *args, *plan);
    start_matmul_if_planned<32, false, true, true>(launch, *args, *plan);
    start_matmul_if_planned<64, false, true, true>(launch, *args, *plan);
    start_matmul_if_planned<128, false, true, true>(launch, *args, *plan);
    start_matmul_if_planned<128, true, true, true>(launch, *args, *plan);
    start_matmul_if_planned<256, false, true, true>(launch, *args, *plan);
}
