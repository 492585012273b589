/* Times the CPU's heavier kernels while a model runs, by standing in for them. One back end at a time. */
#pragma once

#include "backend/cpu/internal.h"

/* Totals over all threads. */
struct kernel_cost {
    double seconds, bytes_read, multiply_adds;
};

enum { ROW_CLASSES = 3 };

struct trace {
    struct kernel_cost products[LAYOUT_COUNT][ROW_CLASSES]; /* attention's are among the float ones */
    struct kernel_cost scan, quantize, deliver;
};

extern const char *const row_class_names[ROW_CLASSES];

/* Call both while no step runs. */
void trace_start(struct cpu *cpu);
struct trace trace_stop(struct cpu *cpu);
