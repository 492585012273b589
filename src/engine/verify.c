#include "engine/verify.h"

#include <string.h>

#include "base/clock.h"

static const uint32_t *allowed_now(const struct sequence *sequence)
{
    return sequence->callbacks->allowed ? sequence->callbacks->allowed(sequence->context) : NULL;
}

size_t verify_edit_room(const struct sequence *sequence)
{
    size_t drafts = (size_t)sequence->draft.count;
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

void verify_prepare(struct sequence *sequence, struct step_output *outputs, struct logit_edit *edit_room)
{
    const struct edits *edits = &sequence->edits;
    struct sample_request sample = sequence->sample;
    sample.edits = edits->items;
    sample.edit_count = edits->count;
    sample.allowed = allowed_now(sequence);
    outputs[0].sample = sample;
    if (sequence->draft.count)
        sample.allowed = assumed_mask(sequence, &sample);
    for (int i = 1; i <= sequence->draft.count; i++) {
        if (edits_follow_reply(edits)) {
            sample.edits = edit_room;
            sample.edit_count = edits_after(edits, sequence->draft.tokens, i, edit_room);
            edit_room += sample.edit_count;
        }
        outputs[i].sample = sample;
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

bool verify_accept(struct sequence *sequence, const struct step_output *outputs, int *kept)
{
    struct draft *draft = &sequence->draft;
    bool goes_on, rejected = false;
    for (*kept = 0; (goes_on = accept(sequence, &outputs[*kept].result)) && *kept < draft->count; ++*kept) {
        rejected = outputs[*kept].result.chosen.token != draft->tokens[*kept];
        if (rejected || !assumed_mask_was_right(sequence, &outputs[*kept + 1]))
            break;
    }
    if (draft->count && draft->drafter->learn)
        draft->drafter->learn(draft->drafter, sequence, *kept, rejected);
    sequence->report.drafted_tokens += draft->count;
    sequence->report.accepted_tokens += *kept;
    return goes_on;
}
