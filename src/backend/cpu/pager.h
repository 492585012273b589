/* Experts that do not all fit in memory. Each has its usual place in an address range that is mostly empty: it is
 * packed from the model's file when a step needs it, and the one unused for longest makes room. */
#pragma once

#include "backend/cpu/packed.h"

struct pager;

/* Makes `*pager` if it is NULL. The source is copied, and what it reads must outlive the pager. */
bool pager_add(struct pager **pager, struct packed_matrix *matrix, const struct matrix_source *source, int stack,
               size_t more_room, struct error *err);

/* Experts that are wanted stay until the next `pager_fetch` has returned, and then until room is needed.
 * Between two of those, no more than two stacks may be asked for. */
void pager_want(struct pager *pager, const struct packed_matrix *matrix, int expert);
void pager_fetch(struct pager *pager, struct pool *pool);

/* The room that it has yet to fill. These two take NULL. */
size_t pager_unused_bytes(const struct pager *pager);
void pager_free(struct pager *pager);
