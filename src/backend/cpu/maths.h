/* Elementary functions from plain double arithmetic, so that no bit depends on the C library.
 * Each is good to about 1e-11, well past the float32 that its result becomes. */
#pragma once

double exact_exp(double x);
double exact_log(double x); /* of a positive, normal number */
void exact_sin_cos(double angle, double *sine, double *cosine);
double exact_softplus(double x);
double exact_sigmoid(double x);
