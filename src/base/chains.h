/* A parallel loop over chains of tasks. A chain's links run in order and one at a time, but each on any thread. So a
 * few long jobs keep every thread busy to the end, however many there are and however their speeds differ. */
#pragma once

#include <stdatomic.h>

#include "base/pool.h"

struct chain {
    atomic_int due; /* links that are running or may start */
    int next_link;
};

typedef void chain_link(void *context, int chain, int link, int thread);

/* `chains` is room for `count`, each of which has as many links. */
void chains_run(struct pool *pool, struct chain *chains, int count, int links, chain_link *run, void *context);
