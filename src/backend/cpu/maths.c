#include "backend/cpu/maths.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "base/alloc.h"

enum { EXPONENT_BIAS = 1023, FRACTION_BITS = 52 };

static const double ln2 = 0.69314718055994530942;

static double nearest_integer(double x)
{
    return x + 0x1.8p52 - 0x1.8p52;
}

static double power_of_two(int exponent)
{
    uint64_t bits = (uint64_t)(exponent + EXPONENT_BIAS) << FRACTION_BITS;
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The lowest power first. */
static inline double polynomial(const double *coefficients, size_t count, double x)
{
    double sum = coefficients[count - 1];
    for (size_t i = count - 1; i-- > 0;)
        sum = sum * x + coefficients[i];
    return sum;
}

double exact_exp(double x)
{
    static const double series[] = {1,         1,         1.0 / 2,    1.0 / 6,     1.0 / 24,
                                    1.0 / 120, 1.0 / 720, 1.0 / 5040, 1.0 / 40320, 1.0 / 362880};
    if (!(fabs(x) < 700))
        return x < 0 ? 0 : x * INFINITY;
    double exponent = nearest_integer(x * (1 / ln2));
    return polynomial(series, COUNT_OF(series), x - exponent * ln2) * power_of_two((int)exponent);
}

/* log((1 + s) / (1 - s)), for s up to 0.18 */
static double log_of_ratio(double s)
{
    static const double series[] = {2, 2.0 / 3, 2.0 / 5, 2.0 / 7, 2.0 / 9, 2.0 / 11, 2.0 / 13};
    return s * polynomial(series, COUNT_OF(series), s * s);
}

double exact_log(double x)
{
    double raised = x * 1.41421356237309504880; /* so that the fraction lies around 1 */
    uint64_t bits;
    memcpy(&bits, &raised, sizeof bits);
    int exponent = (int)(bits >> FRACTION_BITS) - EXPONENT_BIAS;
    double fraction = x * power_of_two(-exponent);
    return exponent * ln2 + log_of_ratio((fraction - 1) / (fraction + 1));
}

void exact_sin_cos(double angle, double *sine, double *cosine)
{
    static const double sine_series[] = {1, -1.0 / 6, 1.0 / 120, -1.0 / 5040, 1.0 / 362880, -1.0 / 39916800};
    static const double cosine_series[] = {1,           -1.0 / 2,       1.0 / 24,       -1.0 / 720,
                                           1.0 / 40320, -1.0 / 3628800, 1.0 / 479001600};
    /* A quarter turn in two parts, of which the first is short enough to multiply exactly. */
    static const double quarter_high = 0x1.921fb5p0, quarter_low = 1.5893254773528196e-8;
    double quarters = nearest_integer(angle * 0.63661977236758134308);
    double rest = angle - quarters * quarter_high - quarters * quarter_low;
    double s = rest * polynomial(sine_series, COUNT_OF(sine_series), rest * rest);
    double c = polynomial(cosine_series, COUNT_OF(cosine_series), rest * rest);
    const double cycle[4] = {s, c, -s, -c};
    uint64_t quadrant = fabs(quarters) < 0x1p51 ? (uint64_t)(int64_t)quarters : 0;
    *sine = cycle[quadrant % 4];
    *cosine = cycle[(quadrant + 1) % 4];
}

double exact_softplus(double x)
{
    double small = exact_exp(-fabs(x));
    return (x > 0 ? x : 0) + (small > 0.25 ? exact_log(1 + small) : log_of_ratio(small / (2 + small)));
}

double exact_sigmoid(double x)
{
    return 1 / (1 + exact_exp(-x));
}
