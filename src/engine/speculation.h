/* Drafts for the streams of a step: asks the drafters, lets the controller choose, and finds log rows for recurrent
 * layers to replay from. Engine thread only. */
#pragma once

#include "engine/scheduler.h"

struct speculation;

struct speculation *speculation_new(struct model *model, const struct scheduler *scheduler);
void speculation_free(struct speculation *speculation);

/* Sets each stream's `draft` but for its tokens. A plain step of these streams takes `plain_seconds`, and drafts may
 * add `max_cost` times that; 0 asks for none. Returns the seconds that they should add to the step itself. */
double speculation_plan(struct speculation *speculation, struct sequence *const *streams, int count,
                        double plain_seconds, double max_cost);

/* Has the drafters fill in the tokens. */
bool speculation_draft(struct speculation *speculation, struct sequence *const *streams, int count, struct error *err);

/* A step of streams alone, with this many draft rows, took `cost` plain steps. */
void speculation_learn(struct speculation *speculation, int streams, int rows, double cost);
