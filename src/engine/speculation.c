#include "engine/speculation.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "engine/block_drafter.h"
#include "engine/controller.h"
#include "engine/mtp.h"

enum { MAX_DRAFTERS = 3 };

struct speculation {
    const struct scheduler *scheduler;
    const struct engine_plan *plan;
    struct drafter *drafters[MAX_DRAFTERS];
    int drafter_count;
    struct controller controller;
    struct offer *offers;        /* by stream */
    struct sequence **customers; /* of one drafter */
    bool *log_rows_taken;
};

struct speculation *speculation_new(struct model *model, const struct scheduler *scheduler)
{
    const struct engine_plan *plan = scheduler->plan;
    struct speculation *s = xcalloc(1, sizeof *s);
    *s = (struct speculation){
        .scheduler = scheduler,
        .plan = plan,
        .controller = controller_for(!model->backend->host_memory),
        .offers = xcalloc(plan->parallel, sizeof *s->offers),
        .customers = xcalloc(plan->parallel, sizeof *s->customers),
        .log_rows_taken = xcalloc(plan->memory.log_rows, sizeof(bool)),
    };
    if (plan->drafts.lookup)
        s->drafters[s->drafter_count++] = lookup_drafter();
    if (plan->drafts.mtp)
        s->drafters[s->drafter_count++] = mtp_drafter_new(model, plan->parallel);
    if (plan->drafts.blocks)
        s->drafters[s->drafter_count++] = block_drafter_new(model);
    if (plan->drafts.other)
        s->drafters[s->drafter_count++] = plan->drafts.other;
    return s;
}

void speculation_free(struct speculation *s)
{
    for (int i = 0; i < s->drafter_count; i++)
        if (s->drafters[i]->close)
            s->drafters[i]->close(s->drafters[i]);
    free(s->offers);
    free(s->customers);
    free(s->log_rows_taken);
    free(s);
}

static struct offer best_offer(const struct speculation *s, struct sequence *stream, int streams, double plain_seconds)
{
    struct offer best = {0};
    double best_worth = 0;
    for (int i = 0; i < s->drafter_count; i++) {
        struct drafter *drafter = s->drafters[i];
        struct offer offer = {.drafter = drafter,
                              .guess_cost = drafter->seconds_per_guess / plain_seconds,
                              .block_cost = drafter->seconds_per_block / plain_seconds};
        int count = drafter->offer(drafter, stream, offer.chances);
        offer.count = MIN(count, stream->max_length - stream->length - 1);
        double worth = s->drafter_count > 1 ? controller_worth(&s->controller, &offer, streams) : 1;
        if (worth > best_worth) {
            best = offer;
            best_worth = worth;
        }
    }
    return best;
}

static void take_fixed_depth(struct speculation *s, int streams)
{
    int left = s->plan->drafts.max_rows;
    for (struct offer *offer = s->offers; offer < s->offers + streams; left -= offer++->taken)
        offer->taken = MIN(MIN(offer->count, s->plan->drafts.depth), left);
}

/* A held sequence keeps its rows for as long as it has its seat. */
static void mark_log_rows_to_replay(struct speculation *s)
{
    memset(s->log_rows_taken, 0, s->plan->memory.log_rows * sizeof(bool));
    const struct sequence *sequence;
    TAILQ_FOREACH (sequence, &s->scheduler->sequences, link)
        memset(s->log_rows_taken + sequence->replay, true, sequence->replay_count * sizeof(bool));
}

/* Takes the first run of free rows that is long enough, or else shortens the draft to the longest. */
static void take_log_rows(struct speculation *s, struct draft *draft)
{
    int longest = 0;
    for (int row = 0, run = 0; row < s->plan->memory.log_rows && longest < draft->count; row++) {
        run = s->log_rows_taken[row] ? 0 : run + 1;
        if (run > longest) {
            longest = run;
            draft->record = row + 1 - run;
        }
    }
    draft->count = longest;
    memset(s->log_rows_taken + draft->record, true, longest * sizeof(bool));
}

double speculation_plan(struct speculation *s, struct sequence *const *streams, int count, double plain_seconds,
                        double max_cost)
{
    for (int i = 0; i < count; i++)
        streams[i]->draft = (struct draft){0};
    if (!s->drafter_count || !count || max_cost <= 0)
        return 0;
    for (int i = 0; i < count; i++)
        s->offers[i] = best_offer(s, streams[i], count, plain_seconds);
    double cost = 0;
    if (s->plan->drafts.depth)
        take_fixed_depth(s, count);
    else
        cost = controller_choose(&s->controller, s->offers, count, s->plan->drafts.max_rows, max_cost);
    mark_log_rows_to_replay(s);
    for (int i = 0; i < count; i++) {
        streams[i]->draft = (struct draft){.drafter = s->offers[i].drafter, .count = s->offers[i].taken};
        if (s->plan->memory.log_rows)
            take_log_rows(s, &streams[i]->draft);
    }
    return cost * plain_seconds;
}

bool speculation_draft(struct speculation *s, struct sequence *const *streams, int count, struct error *err)
{
    for (int d = 0; d < s->drafter_count; d++) {
        struct drafter *drafter = s->drafters[d];
        int customers = 0;
        for (int i = 0; i < count; i++)
            if (streams[i]->draft.count && streams[i]->draft.drafter == drafter)
                s->customers[customers++] = streams[i];
        if (customers && !drafter->draft(drafter, s->customers, customers, err))
            return false;
    }
    return true;
}

void speculation_learn(struct speculation *s, int streams, int rows, double cost)
{
    controller_learn(&s->controller, streams, rows, cost);
}
