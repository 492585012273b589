/* exp and log from IEEE 754 arithmetic alone. The C library's differ in the last bit between machines, and what a
 * loader derives with them must not. Both are accurate to about 1e-14. */
#pragma once

#include <math.h>

static inline double portable_exp(double x)
{
    x = fmax(-700, fmin(x, 700));
    double doublings = floor(x / M_LN2 + 0.5), rest = x - doublings * M_LN2, sum = 1;
    for (int term = 16; term > 0; term--)
        sum = 1 + sum * rest / term;
    return ldexp(sum, (int)doublings);
}

/* x is positive and finite. */
static inline double portable_log(double x)
{
    int exponent;
    double fraction = frexp(x, &exponent), ratio = (fraction - 1) / (fraction + 1), sum = 0;
    for (int term = 41; term > 0; term -= 2)
        sum = sum * ratio * ratio + 1.0 / term;
    return 2 * ratio * sum + exponent * M_LN2;
}
