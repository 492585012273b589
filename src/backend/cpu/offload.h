/* Weights that the CPU holds for a GPU's products. It computes them for a few rows, and for many it shows their panels,
 * so that the GPU can repeat its arithmetic. */
#pragma once

#include "backend/cpu/panel_stack.h"
#include "backend/device.h"

/* About where a desktop CPU takes as long over a layer as the bus does. Each expert meets only some of the rows. */
enum { MAX_OFFLOADED_ROWS = 256, MAX_OFFLOADED_DENSE_ROWS = 32 };

static inline int most_offloaded_rows(bool experts)
{
    return experts ? MAX_OFFLOADED_ROWS : MAX_OFFLOADED_DENSE_ROWS;
}

struct panel_stack offload_stack(const struct weights *weights, int matrix);

/* Makes a paged stack whole, until the CPU's next work. */
void offload_fetch(struct device *cpu, const struct weights *weights, int matrix);

/* Runs a product, and if it has an activation also the product after it. The parts of a result each start at a multiple
 * of 32, as must both strides.
 *
 * With a routing, each of the [rows][CHOICE_STRIDE] choices goes in as an expert, and comes out as the row of `output`
 * that has its result. Negative ones are left alone. */
void offload_run(struct device *cpu, const struct op *op, int rows, struct rows input, int32_t *choices,
                 struct rows output);

/* The scratch that this takes, for any of the graph's ops. */
size_t offload_bytes(const struct device *cpu);
