#include "base/statistics.h"

#include <stdlib.h>

static int ascending(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

double quantile(double *values, int count, double fraction)
{
    if (!count)
        return 0;
    qsort(values, count, sizeof *values, ascending);
    double rank = fraction * (count - 1);
    int below = (int)rank, above = below + 1 < count ? below + 1 : below;
    return values[below] + (rank - below) * (values[above] - values[below]);
}
