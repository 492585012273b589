#include "engine/speculation.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "engine/block_drafter.h"
#include "engine/controller.h"
#include "engine/stepwise_drafter.h"

enum { MAX_DRAFTERS = 3 };

struct speculation {
    const struct scheduler *scheduler;
    const struct engine_plan *plan;
    const struct backend *backend;
    struct drafter *drafters[MAX_DRAFTERS];
    int drafter_count;
    struct controller controller;
    struct draft_estimate *estimates; /* one for each decoding sequence */
    struct sequence **group;          /* the sequences that chose one drafter */
    struct drafter *queued;           /* the one whose steps the device has yet to finish, or NULL */
    bool *log_rows_taken;
};

struct speculation *speculation_new(struct model *model, const struct scheduler *scheduler)
{
    const struct engine_plan *plan = scheduler->plan;
    struct speculation *s = xcalloc(1, sizeof *s);
    *s = (struct speculation){
        .scheduler = scheduler,
        .plan = plan,
        .backend = model->backend,
        .controller = controller_for(!model->backend->can.host_memory),
        .estimates = xcalloc(plan->parallel, sizeof *s->estimates),
        .group = xcalloc(plan->parallel, sizeof *s->group),
        .log_rows_taken = xcalloc(plan->drafts.log_rows, sizeof(bool)),
    };
    s->controller.max_leaves = plan->memory.leaves;
    if (plan->drafts.lookup)
        s->drafters[s->drafter_count++] = lookup_drafter();
    if (plan->drafts.mtp)
        s->drafters[s->drafter_count++] = stepwise_drafter_new(model, plan->parallel);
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
    free(s->estimates);
    free(s->group);
    free(s->log_rows_taken);
    free(s);
}

/* The drafts of a trunk share their reading of the keys and values, and each leaf reads them again. */
static double leaf_cost(const struct speculation *s, const struct sequence *sequence)
{
    double keys = (double)s->backend->slot_bytes[SLOT_PAGE] * sequence->length / PAGE_TOKENS;
    return keys / (keys + (double)s->backend->weight_bytes);
}

static void estimate_leaves(const struct speculation *s, const struct sequence *sequence,
                            struct draft_estimate *estimate)
{
    static const float priors[MAX_RUNNERS_UP] = {0.4f, 0.15f, 0.08f};
    if (!s->plan->memory.leaves || !estimate->drafter || !estimate->drafter->ranks)
        return;
    estimate->tree_rows = MAX_TREE_ROWS - 1 - sequence->replay_count;
    estimate->leaf_cost = leaf_cost(s, sequence);
    for (int rank = 0; rank < MAX_RUNNERS_UP; rank++)
        estimate->runners_up[rank] = acceptance_chance(sequence->runners_up[rank], priors[rank]);
}

static struct draft_estimate best_estimate(const struct speculation *s, struct sequence *sequence, int decodes,
                                           double plain_seconds)
{
    struct draft_estimate best = {0};
    double best_speed_up = 0;
    for (int i = 0; i < s->drafter_count; i++) {
        struct drafter *drafter = s->drafters[i];
        struct draft_estimate estimate = {.drafter = drafter,
                                          .token_cost = drafter->seconds_per_token / plain_seconds,
                                          .block_cost = drafter->seconds_per_block / plain_seconds};
        int count = drafter->estimate(drafter, sequence, estimate.chances);
        estimate.count = MIN(count, sequence->max_length - sequence->length - 1);
        double speed_up = s->drafter_count > 1 ? controller_speed_up(&s->controller, &estimate, decodes) : 1;
        if (speed_up > best_speed_up) {
            best = estimate;
            best_speed_up = speed_up;
        }
    }
    estimate_leaves(s, sequence, &best);
    return best;
}

static void take_fixed_depth(struct speculation *s, int decodes)
{
    int left = s->plan->drafts.max_rows;
    for (struct draft_estimate *estimate = s->estimates; estimate < s->estimates + decodes; left -= estimate++->taken)
        estimate->taken = MIN(MIN(estimate->count, s->plan->drafts.depth), left);
    controller_add_leaves(s->estimates, decodes, MIN(s->plan->memory.leaves, left));
}

/* Marks the log rows that still wait to be replayed. A held sequence keeps its own until it runs or is preempted. */
static void mark_log_rows_to_replay(struct speculation *s)
{
    memset(s->log_rows_taken, 0, s->plan->drafts.log_rows * sizeof(bool));
    const struct sequence *sequence;
    TAILQ_FOREACH (sequence, &s->scheduler->sequences, link)
        memset(s->log_rows_taken + sequence->replay, true, sequence->replay_count * sizeof(bool));
}

/* Takes the first run of free rows that is long enough, or else shortens the draft to the longest. */
static void take_log_rows(struct speculation *s, struct draft *draft)
{
    int longest = 0;
    for (int row = 0, run = 0; row < s->plan->drafts.log_rows && longest < draft->count; row++) {
        run = s->log_rows_taken[row] ? 0 : run + 1;
        if (run > longest) {
            longest = run;
            draft->record = row + 1 - run;
        }
    }
    draft->count = longest;
    memset(s->log_rows_taken + draft->record, true, longest * sizeof(bool));
}

/* Runners-up are asked for even with no leaves, to learn how often they would be right. */
static void take_leaves(struct draft *draft, const struct draft_estimate *estimate)
{
    draft->ranked = estimate->tree_rows > 0;
    for (int depth = 0; depth < draft->count; depth++)
        for (int rank = 0; rank < estimate->widths[depth]; rank++)
            draft->leaves[draft->leaf_count++] = (struct draft_leaf){depth, rank};
}

double speculation_plan(struct speculation *s, struct sequence *const *decodes, int count, double plain_seconds,
                        double max_cost)
{
    for (int i = 0; i < count; i++)
        decodes[i]->draft = (struct draft){0};
    if (!s->drafter_count || !count || max_cost <= 0)
        return 0;
    for (int i = 0; i < count; i++)
        s->estimates[i] = best_estimate(s, decodes[i], count, plain_seconds);
    double cost = 0;
    if (s->plan->drafts.depth)
        take_fixed_depth(s, count);
    else
        cost = controller_choose(&s->controller, s->estimates, count, s->plan->drafts.max_rows, max_cost);
    mark_log_rows_to_replay(s);
    for (int i = 0; i < count; i++) {
        decodes[i]->draft = (struct draft){.drafter = s->estimates[i].drafter, .count = s->estimates[i].taken};
        if (s->plan->drafts.log_rows)
            take_log_rows(s, &decodes[i]->draft);
        take_leaves(&decodes[i]->draft, &s->estimates[i]);
    }
    return cost * plain_seconds;
}

bool speculation_draft(struct speculation *s, struct sequence *const *decodes, int count, struct error *err)
{
    s->queued = NULL;
    for (int d = 0; d < s->drafter_count; d++) {
        struct drafter *drafter = s->drafters[d];
        int group = 0;
        for (int i = 0; i < count; i++)
            if (decodes[i]->draft.count && decodes[i]->draft.drafter == drafter)
                s->group[group++] = decodes[i];
        if (group && !drafter->draft(drafter, s->group, group, err))
            return false;
        if (group && s->group[0]->draft.guesses[0])
            s->queued = drafter;
    }
    return true;
}

bool speculation_collect(struct speculation *s, double *seconds, struct error *err)
{
    return !s->queued || s->queued->collect(s->queued, seconds, err);
}

double speculation_learn(struct speculation *s, struct sequence *const *decodes, int count, double cost)
{
    int replayed = 0, rows = 0;
    for (int i = 0; i < count; i++) {
        const struct draft *draft = &decodes[i]->draft;
        replayed += decodes[i]->replay_count, rows += draft_row_count(draft);
        cost -= draft->leaf_count * s->estimates[i].leaf_cost;
    }
    double replay_cost = controller_replay_cost(&s->controller, count, replayed);
    controller_learn(&s->controller, count, replayed, rows, cost);
    return replay_cost;
}
