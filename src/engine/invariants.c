#include "engine/invariants.h"

#include <stdlib.h>

#include "cache/invariants.h"
#include "cache/tokens.h"

static bool has_valid_leader(const struct scheduler *scheduler, const struct sequence *sequence)
{
    const struct sequence *leader = TAILQ_FIRST(&scheduler->sequences);
    while (leader != sequence && leader != sequence->leader)
        leader = TAILQ_NEXT(leader, link);
    return leader != sequence && sequence->phase == SEQUENCE_WAITING && !sequence_is_idle(leader) &&
           common_prefix(leader->keys, sequence->keys, sequence->shared) == sequence->shared;
}

static bool has_own_log_rows(const struct scheduler *scheduler, const struct sequence *sequence)
{
    int end = sequence->replay + sequence->replay_count;
    for (const struct sequence *other = sequence; (other = TAILQ_NEXT(other, link));)
        if (other->replay_count && other->replay < end && sequence->replay < other->replay + other->replay_count)
            return false;
    return sequence->phase == SEQUENCE_RUNNING && end <= scheduler->plan->drafts.log_rows;
}

static const char *broken_for_sequence(const struct scheduler *scheduler, const struct sequence *sequence)
{
    const struct sequence *next = TAILQ_NEXT(sequence, link);
    if (next && next->id <= sequence->id)
        return "S1";
    if ((sequence->phase == SEQUENCE_WAITING) != !sequence->page_table)
        return "S2";
    if (sequence->leader && !has_valid_leader(scheduler, sequence))
        return "S4";
    if (sequence->phase == SEQUENCE_RUNNING &&
        (sequence_rows_left(sequence) < 1 || !page_table_holds(sequence->page_table, sequence->keys)))
        return "S5";
    if (sequence->replay_count && !has_own_log_rows(scheduler, sequence))
        return "S6";
    return NULL;
}

static const char *broken_for_admission(const struct scheduler *scheduler)
{
    int admitted = 0, idle_admitted = 0, requests = 0, requests_admitted = 0;
    const struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->sequences, link) {
        bool idle = sequence_is_idle(sequence), wants_rows = !idle && !sequence->held;
        admitted += sequence->page_table || sequence->leader;
        idle_admitted += idle && sequence->page_table;
        requests += wants_rows;
        requests_admitted += wants_rows && sequence->page_table;
    }
    if (admitted > scheduler->plan->parallel)
        return "S3";
    if (idle_admitted > !requests)
        return "S7";
    if (requests && !requests_admitted && !scheduler_admission_due(scheduler))
        return "S8";
    return NULL;
}

static const char *broken_for_cache(const struct scheduler *scheduler)
{
    const struct page_table **tables = xcalloc(scheduler->plan->parallel, sizeof(const struct page_table *));
    int count = 0;
    const struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->sequences, link)
        if (sequence->page_table)
            tables[count++] = sequence->page_table;
    const char *broken = cache_broken_invariant(scheduler->cache, tables, count);
    free(tables);
    return broken;
}

const char *scheduler_broken_invariant(const struct scheduler *scheduler)
{
    const char *broken = NULL;
    for (const struct sequence *sequence = TAILQ_FIRST(&scheduler->sequences); sequence && !broken;
         sequence = TAILQ_NEXT(sequence, link))
        broken = broken_for_sequence(scheduler, sequence);
    if (!broken)
        broken = broken_for_admission(scheduler);
    return broken ? broken : broken_for_cache(scheduler);
}
