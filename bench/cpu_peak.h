/* The most int8 multiply-adds that an instruction set can do, from registers, with nothing else to do. */
#pragma once

#include "base/pool.h"

/* Multiply-adds a second on all the pool's threads, over one short run; 0 when that kernel set has no probe. */
double int8_peak_measure(struct pool *pool, const char *kernels);
