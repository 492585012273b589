/* How a product's panels are numbered as the tasks of one loop, and shared out among the threads. */
#pragma once

#include "backend/cpu/product.h"

/* One matrix, or a gate and its up projection, and where the sums go. */
struct projection {
    const struct packed_matrix *matrix, *second;
    int panels;
    struct rows out;
    enum delivery delivery;
};

/* Where a part starts in a product's `out`. The one after the last matrix's is the dot product. */
int part_start(const struct weights *weights, int part);

/* Returns the panels of them all, which a loop numbers in one run. */
int list_projections(const struct product *product, struct projection *list);

/* Turns a loop's number for a panel into its owner's. */
static inline const struct projection *panel_owner(const struct projection *projections, int *panel)
{
    for (; *panel >= projections->panels; projections++)
        *panel -= projections->panels;
    return projections;
}

/* Cuts a loop over all panels, `chunks` times, into shares with equal bytes of weights, for pool_for_shares. */
void cut_shares(const struct projection *projections, int panels, int chunks, int threads, int *starts);
/* One of those starts. */
int share_start(const struct projection *projections, int panels, int chunks, int thread, int threads);
