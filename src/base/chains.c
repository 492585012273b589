#include "base/chains.h"

#include <string.h>

struct job {
    struct chain *chains;
    int count;
    chain_link *run;
    void *context;
    atomic_int turns;
};

static void run_only_link(void *context, int task, int thread)
{
    const struct job *job = context;
    job->run(job->context, task, 0, thread);
}

/* Chains take turns. Tasks may not wait for one another, so the turn of a busy chain is left to the thread in it. */
static void take_turn(void *context, int task, int thread)
{
    (void)task;
    struct job *job = context;
    int index = atomic_fetch_add(&job->turns, 1) % job->count;
    struct chain *chain = &job->chains[index];
    if (atomic_fetch_add(&chain->due, 1))
        return;
    do
        job->run(job->context, index, chain->next_link++, thread);
    while (atomic_fetch_sub(&chain->due, 1) > 1);
}

void chains_run(struct pool *pool, struct chain *chains, int count, int links, chain_link *run, void *context)
{
    struct job job = {.chains = chains, .count = count, .run = run, .context = context};
    if (links > 1)
        memset(chains, 0, (size_t)count * sizeof *chains);
    pool_for(pool, count * links, links > 1 ? take_turn : run_only_link, &job);
}
