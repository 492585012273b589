/* The grammar of JSON numbers within a range. */
#pragma once

#include "constraint/grammar.h"

/* An absent bound is infinite. A long double holds any 64-bit integer exactly. */
struct number_range {
    long double min, max;
    bool min_excluded, max_excluded;
};

bool number_in_range(struct number_range range, long double number);

/* A bounded number has no exponent, and up to 18 digits, or 15 with a fraction, so that it is still within its
 * bounds once it is read as a double. */
label grammar_number(struct grammar *g, struct number_range range, bool integer, label next);
