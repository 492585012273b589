/* The exact GELU, for any vector type. */
#pragma once

#include "backend/cpu/kernels/vector.h"

/* x * P(x), with P the normal distribution, is max(x, 0) - |x| * P(-|x|). The series is a minimax fit to the logarithm
 * of P(-|x|) up to 6, and leaves the result within 1e-7 before rounding. */
INLINE void exact_gelu_each(vec *x, int count)
{
    static const float series[] = {2.01351092e-05f, -0.000507637353f, 0.00551321493f, -0.0368790438f,
                                   -0.318109351f,   -0.797912875f,    -0.693146555f};
    vec sizes[BATCH], tails[BATCH];
    UNROLLED (i, count)
        sizes[i] = vec_min(vec_splat(6), vec_max(x[i], -x[i]));
    polynomial_each(tails, sizes, count, series, COUNT_OF(series));
    exp_each(tails, count);
    UNROLLED (i, count)
        x[i] = vec_fma(-sizes[i], tails[i], vec_max(x[i], vec_splat(0)));
}
