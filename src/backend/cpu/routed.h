/* The routed experts of a layer. Pairs of a row and an expert are sorted by expert, so that each expert's weights are
 * read once, and all experts run in one parallel loop. */
#pragma once

#include "backend/cpu/feed_forward.h"

struct routed {
    int count, used;
    struct network stacks;
};

struct routed_job {
    int *choices; /* [row][rank] */
    int *starts;  /* of each expert's pairs */
    struct routing routing;
    struct rows inner, out; /* for each pair */
};

/* With `in_host_memory`, no two stacks share a page, so each can be pinned. */
bool routed_load(struct cpu *cpu, struct routed *routed, const struct experts_spec *spec, struct error *err);

/* No array grows faster than the rows, so the room for one row bounds them all. */
struct routed_job routed_carve(const struct routed *routed, int rows, struct carver *carver);

/* From scratch.normed and the choices, to `out` and the routing's places. */
void routed_run(struct cpu *cpu, const struct routed *routed, struct routed_job *job);
