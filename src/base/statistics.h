#pragma once

/* The value below which `fraction` of the values lie, interpolated; 0 when there are none. Sorts them. */
double quantile(double *values, int count, double fraction);
