#include "engine/verify.h"

#include <string.h>

#include "base/clock.h"

static const uint32_t *allowed_now(const struct sequence *sequence)
{
    return sequence->callbacks->allowed ? sequence->callbacks->allowed(sequence->context) : NULL;
}

size_t verify_edit_room(const struct sequence *sequence)
{
    size_t drafts = (size_t)draft_row_count(&sequence->draft);
    return edits_follow_reply(&sequence->edits) ? drafts * ((size_t)sequence->edits.count + drafts) : 0;
}

/* A draft row's grammar mask depends on the tokens before it, so it is not known yet. We assume one, and check it after
 * the step. Greedy sampling uses no mask: if the best of all tokens is allowed, it is also the best allowed one. Other
 * sampling assumes the first row's mask, which stays the same throughout free text or a JSON string. */
static const uint32_t *assumed_mask(struct sequence *sequence, const struct sample_request *first)
{
    if (!first->allowed || first->sampling.temperature == 0)
        return NULL;
    return memcpy(sequence->draft_mask, first->allowed, sequence->mask_bytes);
}

static bool assumed_mask_was_right(const struct sequence *sequence, const struct step_output *output)
{
    const uint32_t *allowed = allowed_now(sequence), *used = output->sample.allowed;
    int32_t token = output->result.chosen.token;
    if (!allowed)
        return !used;
    if (output->sample.sampling.temperature == 0)
        return allowed[token / 32] >> token % 32 & 1;
    return used && !memcmp(used, allowed, sequence->mask_bytes);
}

/* For the row that follows these tokens. Moves `edit_room` on. */
static struct sample_request request_after(const struct sequence *sequence, struct sample_request sample,
                                           const int32_t *tokens, int count, struct logit_edit **edit_room)
{
    if (edits_follow_reply(&sequence->edits)) {
        sample.edits = *edit_room;
        sample.edit_count = edits_after(&sequence->edits, tokens, count, *edit_room);
        *edit_room += sample.edit_count;
    }
    return sample;
}

void verify_prepare(struct sequence *sequence, struct sampled_outputs outputs, struct logit_edit *edit_room)
{
    const struct draft *draft = &sequence->draft;
    struct sample_request sample = sequence->sample;
    sample.edits = sequence->edits.items;
    sample.edit_count = sequence->edits.count;
    sample.allowed = allowed_now(sequence);
    outputs.trunk[0].sample = sample;
    if (draft->count)
        sample.allowed = assumed_mask(sequence, &sample);
    for (int i = 1; i <= draft->count; i++)
        outputs.trunk[i].sample = request_after(sequence, sample, draft->tokens, i, &edit_room);
    for (int leaf = 0; leaf < draft->leaf_count; leaf++) {
        int32_t path[MAX_DRAFTS];
        int depth = draft->leaves[leaf].depth;
        memcpy(path, draft->tokens, sizeof path);
        path[depth] = draft_leaf_token(draft, leaf);
        outputs.leaves[leaf].sample = request_after(sequence, sample, path, depth + 1, &edit_room);
    }
}

static bool accept(struct sequence *sequence, const struct sample_result *result)
{
    struct generation_report *report = &sequence->report;
    if (!report->generated_tokens++)
        report->first_token_seconds = clock_seconds() - sequence->arrival;
    sequence->keys[sequence->length] = result->chosen.token;
    sequence->tokens[sequence->length++] = result->chosen.token;
    edits_add_reply_token(&sequence->edits, result->chosen.token);
    bool wanted = sequence->callbacks->on_token(sequence->context, result);
    report->end = wanted ? GENERATION_LENGTH : GENERATION_STOPPED;
    return wanted && sequence->length < sequence->max_length;
}

/* The trunk was wrong at this depth. Returns the leaf that has the right token, if any does. */
static int find_leaf(struct sequence *sequence, int depth, int32_t token)
{
    const struct draft *draft = &sequence->draft;
    for (int rank = 0; draft->ranked && rank < MAX_RUNNERS_UP; rank++)
        acceptance_add(&sequence->runners_up[rank], draft->runners_up[depth][rank] == token);
    for (int leaf = 0; leaf < draft->leaf_count; leaf++)
        if (draft->leaves[leaf].depth == depth && draft_leaf_token(draft, leaf) == token)
            return leaf;
    return NO_LEAF;
}

struct verdict verify_accept(struct sequence *sequence, struct sampled_outputs outputs)
{
    struct draft *draft = &sequence->draft;
    struct verdict v = {.leaf = NO_LEAF};
    bool rejected = false;
    for (; (v.goes_on = accept(sequence, &outputs.trunk[v.kept].result)) && v.kept < draft->count; v.kept++) {
        rejected = outputs.trunk[v.kept].result.chosen.token != draft->tokens[v.kept];
        if (rejected || !assumed_mask_was_right(sequence, &outputs.trunk[v.kept + 1]))
            break;
    }
    if (draft->count && draft->drafter->learn)
        draft->drafter->learn(draft->drafter, sequence, v.kept, rejected);
    int leaf = rejected ? find_leaf(sequence, v.kept, outputs.trunk[v.kept].result.chosen.token) : NO_LEAF;
    if (leaf != NO_LEAF && assumed_mask_was_right(sequence, &outputs.leaves[leaf]))
        v = (struct verdict){v.kept + 1, leaf, accept(sequence, &outputs.leaves[leaf].result)};
    sequence->report.drafted_tokens += draft_row_count(draft);
    sequence->report.accepted_tokens += v.kept;
    return v;
}
