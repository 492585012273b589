/* What a product of few rows needs in every step: the threads' shares, and what each reads ahead afterwards. It is
 * worked out in the product's first such step, since all the other threads wait for the one that does it. */
#pragma once

#include "backend/cpu/shares.h"

struct loop_plan {
    int threads;
    const int *starts;      /* not for experts, whose count varies */
    struct projection down; /* has no matrix unless the chosen experts' second product is the next */
    struct read_ahead ahead[];
};

size_t loop_plan_bytes(int threads);

const struct loop_plan *loop_plan_of(const struct cpu *cpu, const struct op *op);

/* For a task. Its thread will read ahead in its shares of the products that follow this one. */
const struct read_ahead *loop_plan_take_up(const struct loop_plan *plan, const struct routing *routing,
                                           struct pool *pool, int thread);
