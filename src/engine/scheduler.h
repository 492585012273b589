/* Which sequences have a seat and pages: admission, shared heads, pausing and ending. Engine thread only. */
#pragma once

#include "engine/sequence.h"

struct scheduler {
    struct cache *cache;
    const struct engine_plan *plan;
    struct sequence_list sequences; /* in order of arrival */
    struct sequence_list ended;     /* whose callers have yet to be told */
    bool admission_due;
    int pages_when_refused; /* in use when a sequence last found no room, or 0 */
    struct engine_stats stats;
};

void scheduler_init(struct scheduler *scheduler, struct cache *cache, const struct engine_plan *plan);

void scheduler_add(struct scheduler *scheduler, struct sequence *sequence);
/* NULL when it has ended. */
struct sequence *scheduler_find(struct scheduler *scheduler, uint64_t id);
void scheduler_hold(struct scheduler *scheduler, struct sequence *sequence, bool held);

/* Moves it to `ended`. What it computed stays in the cache. */
void scheduler_end(struct scheduler *scheduler, struct sequence *sequence, enum generation_end end);

bool scheduler_admission_due(const struct scheduler *scheduler);
/* Admits what there is room for, and loads it until the deadline. Returns true if it could go on at once. */
bool scheduler_advance(struct scheduler *scheduler, double deadline);

/* Pages have run out: pauses a held sequence, or else the latest. It resumes with the same reply. */
void scheduler_pause_one(struct scheduler *scheduler);

/* All but `waiting` and `idle_prompts`, some of which are still in the mail. */
struct engine_stats scheduler_stats(const struct scheduler *scheduler);
