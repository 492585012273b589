/* Keeps memory busy between a step's products. A thread that waits for others fetches the start of its share of the
 * next product's weights. Which product that is, the last step has shown. */
#pragma once

#include "backend/cpu/project.h"

/* The product that followed a matrix's own, the last time. Zero-initialised is none. */
struct sequel {
    struct projection projections[MAX_PROJECTIONS];
    int count;
};

/* Call it just before a product's loop. It must not be one of experts. */
void read_ahead_after(struct cpu *cpu, const struct projection *projections, int count, int rows);
