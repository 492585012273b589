/* Speculative decoding for one step: asks each drafter for an estimate, lets the controller choose draft lengths, and
 * assigns the log rows from which recurrent layers replay accepted tokens. Engine thread only. */
#pragma once

#include "engine/scheduler.h"

struct speculation;

struct speculation *speculation_new(struct model *model, const struct scheduler *scheduler);
void speculation_free(struct speculation *speculation);

/* Sets each sequence's `draft`, except for its tokens. A step without drafts takes `plain_seconds`, and drafts may add
 * `max_cost` times that; 0 asks for none. Returns the seconds that verifying them is expected to add. */
double speculation_plan(struct speculation *speculation, struct sequence *const *decodes, int count,
                        double plain_seconds, double max_cost);

/* Has the drafters fill in the tokens, or queue the steps that guess them. */
bool speculation_draft(struct speculation *speculation, struct sequence *const *decodes, int count, struct error *err);
/* Once the step that verifies them is submitted: awaits those steps, and adds their time to `seconds`. */
bool speculation_collect(struct speculation *speculation, double *seconds, struct error *err);

/* Their step had no prefill, and took `cost` times as long as a plain one: one with neither drafts nor accepted tokens
 * to replay. Returns the part of that cost which is put down to replaying. */
double speculation_learn(struct speculation *speculation, struct sequence *const *decodes, int count, double cost);
