#include "engine/scheduler.h"

#include "base/alloc.h"
#include "base/clock.h"
#include "cache/tokens.h"

enum { MAX_IDLE_PROMPTS = 16 };

void scheduler_init(struct scheduler *scheduler, struct cache *cache, const struct engine_plan *plan)
{
    *scheduler = (struct scheduler){.cache = cache, .plan = plan};
    TAILQ_INIT(&scheduler->sequences);
    TAILQ_INIT(&scheduler->ended);
}

static void release(struct scheduler *scheduler, struct sequence *sequence, bool keep_state)
{
    if (sequence->phase == SEQUENCE_RUNNING && keep_state)
        lease_keep_state(sequence->lease, CHECKPOINT_EXPECTED);
    if (sequence->lease)
        lease_end(sequence->lease);
    sequence->lease = NULL;
    sequence->view = NULL;
    sequence->draft.count = sequence->replay_count = 0;
    sequence->phase = SEQUENCE_WAITING;
    struct sequence *other;
    TAILQ_FOREACH (other, &scheduler->sequences, link)
        if (other->leader == sequence)
            other->leader = NULL;
    scheduler->admission_due = true;
}

static void pause_sequence(struct scheduler *scheduler, struct sequence *sequence)
{
    release(scheduler, sequence, true);
    scheduler->stats.pauses += !sequence_is_idle(sequence);
}

void scheduler_end(struct scheduler *scheduler, struct sequence *sequence, enum generation_end end)
{
    sequence->report.end = end;
    sequence->report.total_seconds = clock_seconds() - sequence->arrival;
    if (!sequence->has_run)
        sequence->report.queue_seconds = sequence->report.total_seconds;
    release(scheduler, sequence, end != GENERATION_FAILED);
    TAILQ_REMOVE(&scheduler->sequences, sequence, link);
    TAILQ_INSERT_TAIL(&scheduler->ended, sequence, link);
}

static int tokens_in_common(const struct sequence *a, const struct sequence *b)
{
    return common_prefix(a->tokens, b->tokens, MIN(sequence_reusable(a), b->length));
}

static struct cache_forecast forecast(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return cache_forecast(scheduler->cache, sequence->tokens, sequence_reusable(sequence));
}

/* Idle prefill is too late once the turn that it was for has come. */
static bool supersedes(const struct scheduler *scheduler, const struct sequence *newcomer, const struct sequence *idle)
{
    int cached = sequence_is_idle(newcomer) ? 0 : forecast(scheduler, idle).position;
    return cached && tokens_in_common(idle, newcomer) >= cached;
}

static void drop_idle_prompts(struct scheduler *scheduler, const struct sequence *newcomer)
{
    int kept = 0;
    for (struct sequence *sequence = TAILQ_LAST(&scheduler->sequences, sequence_list), *earlier; sequence;
         sequence = earlier) {
        earlier = TAILQ_PREV(sequence, sequence_list, link);
        if (sequence_is_idle(sequence) && (supersedes(scheduler, newcomer, sequence) || ++kept > MAX_IDLE_PROMPTS))
            scheduler_end(scheduler, sequence, GENERATION_CANCELLED);
    }
}

void scheduler_add(struct scheduler *scheduler, struct sequence *sequence)
{
    drop_idle_prompts(scheduler, sequence);
    TAILQ_INSERT_TAIL(&scheduler->sequences, sequence, link);
    scheduler->admission_due = true;
    if (!sequence_is_idle(sequence) && sequence->length == sequence->max_length)
        scheduler_end(scheduler, sequence, GENERATION_LENGTH);
}

struct sequence *scheduler_find(struct scheduler *scheduler, uint64_t id)
{
    struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->sequences, link)
        if (sequence->id == id && !sequence_is_idle(sequence))
            return sequence;
    return NULL;
}

void scheduler_hold(struct scheduler *scheduler, struct sequence *sequence, bool held)
{
    sequence->held = held;
    scheduler->admission_due = true;
}

static struct sequence *latest_seated(struct scheduler *scheduler, bool held_only)
{
    struct sequence *latest = NULL;
    struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->sequences, link)
        if (sequence->lease && (sequence->held || !held_only))
            latest = sequence;
    return latest;
}

void scheduler_pause_one(struct scheduler *scheduler)
{
    struct sequence *held = latest_seated(scheduler, true);
    pause_sequence(scheduler, held ? held : latest_seated(scheduler, false));
}

/* Whether it should wait for an earlier sequence to compute the head that they share. */
static bool follows(struct scheduler *scheduler, struct sequence *sequence)
{
    struct sequence *leader = sequence->leader;
    if (leader && !leader->held && sequence_position(leader) < sequence->shared)
        return true;
    sequence->leader = NULL;
    if (!plan_can_keep(scheduler->plan, WORTH_SHARING))
        return false;
    sequence->shared = forecast(scheduler, sequence).position + WORTH_SHARING - 1;
    for (leader = TAILQ_FIRST(&scheduler->sequences); leader != sequence; leader = TAILQ_NEXT(leader, link)) {
        if (leader->held || sequence_is_idle(leader) || sequence_is_streaming(leader))
            continue;
        int shared = tokens_in_common(sequence, leader);
        if (shared > sequence->shared && shared > sequence_position(leader)) {
            sequence->leader = leader;
            sequence->shared = shared;
        }
    }
    if (sequence->leader && scheduler->plan->fallback_spacing)
        wishes_add_fork(&sequence->leader->wishes, sequence->shared);
    return sequence->leader != NULL;
}

/* With a page to spare, for the reply or for a copy. */
static int pages_wanted(const struct sequence *sequence)
{
    return DIVIDE_UP(sequence->length, PAGE_TOKENS) + 1;
}

static bool has_pages_for(struct scheduler *scheduler, const struct sequence *newcomer)
{
    struct cache_usage usage = cache_usage(scheduler->cache);
    int room = usage.pages - usage.pages_in_use, seated = 0;
    struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->sequences, link) {
        if (sequence->lease) {
            room -= MAX(pages_wanted(sequence) - sequence->view->page_count, 0);
            seated++;
        }
    }
    if (!seated || room >= pages_wanted(newcomer) - forecast(scheduler, newcomer).pages_in_use)
        return true;
    scheduler->pages_when_refused = usage.pages_in_use;
    return false;
}

static int seats_taken(struct scheduler *scheduler)
{
    int seats = 0;
    struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->sequences, link)
        seats += sequence->lease || (sequence->leader && !sequence->held);
    return seats;
}

static void seat(struct scheduler *scheduler, struct sequence *sequence)
{
    sequence->lease =
        lease_begin(scheduler->cache, sequence->tokens, sequence_reusable(sequence), sequence->max_length);
    sequence->view = lease_view(sequence->lease);
    sequence->phase = SEQUENCE_LOADING;
}

/* False when it must wait, and so must all that came after it. A reader that has stopped keeps nobody waiting. */
static bool admit_request(struct scheduler *scheduler, struct sequence *sequence)
{
    for (;;) {
        bool has_seat = seats_taken(scheduler) - (sequence->leader != NULL) < scheduler->plan->parallel;
        if (has_seat && follows(scheduler, sequence))
            return true;
        if (has_seat && has_pages_for(scheduler, sequence)) {
            seat(scheduler, sequence);
            return true;
        }
        struct sequence *held = latest_seated(scheduler, true);
        if (!held)
            return false;
        pause_sequence(scheduler, held);
    }
}

static void admit_idle(struct scheduler *scheduler, bool requests_want_rows)
{
    struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->sequences, link) {
        if (!sequence_is_idle(sequence))
            continue;
        if (requests_want_rows && sequence->lease)
            pause_sequence(scheduler, sequence);
        else if (!requests_want_rows && !sequence->lease && seats_taken(scheduler) < scheduler->plan->parallel &&
                 has_pages_for(scheduler, sequence))
            seat(scheduler, sequence);
        return;
    }
}

static void admit(struct scheduler *scheduler)
{
    scheduler->pages_when_refused = 0;
    bool requests_want_rows = false;
    struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->sequences, link) {
        requests_want_rows |= !sequence_is_idle(sequence) && !sequence->held;
        if (sequence->held)
            sequence->leader = NULL;
    }
    admit_idle(scheduler, requests_want_rows);
    TAILQ_FOREACH (sequence, &scheduler->sequences, link)
        if (!sequence->lease && !sequence->held && !sequence_is_idle(sequence) && !admit_request(scheduler, sequence))
            break;
    scheduler->admission_due = false;
}

static void count_first_run(struct scheduler *scheduler, struct sequence *sequence)
{
    sequence->report.cached_tokens = sequence->view->position;
    sequence->report.queue_seconds = clock_seconds() - sequence->arrival;
    scheduler->stats.prompt_tokens += (uint64_t)sequence->report.prompt_tokens;
    scheduler->stats.cached_tokens += (uint64_t)sequence->report.cached_tokens;
}

static void begin_running(struct scheduler *scheduler, struct sequence *sequence)
{
    const struct lease_view *view = sequence->view;
    struct wishes *wishes = &sequence->wishes;
    sequence->phase = SEQUENCE_RUNNING;
    if (!sequence->has_run && !sequence_is_idle(sequence))
        count_first_run(scheduler, sequence);
    sequence->has_run = true;
    if (view->matched >= view->position + WORTH_SHARING && view->matched < sequence->report.prompt_tokens)
        wishes_add_fork(wishes, view->matched);
    size_t next = wishes_from(wishes, view->position);
    if (next < wishes->count && wishes->items[next].position == view->position)
        lease_keep_state(sequence->lease, wishes->items[next].flags);
    scheduler->admission_due = true; /* for its followers */
    if (!sequence_rows_left(sequence))
        scheduler_end(scheduler, sequence, GENERATION_LENGTH);
}

bool scheduler_admission_due(const struct scheduler *scheduler)
{
    return scheduler->admission_due || cache_usage(scheduler->cache).pages_in_use < scheduler->pages_when_refused;
}

bool scheduler_advance(struct scheduler *scheduler, double deadline)
{
    if (scheduler_admission_due(scheduler))
        admit(scheduler);
    bool unfinished = false;
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->sequences), *next; sequence; sequence = next) {
        next = TAILQ_NEXT(sequence, link);
        if (sequence->phase != SEQUENCE_LOADING)
            continue;
        enum lease_status status = lease_load(sequence->lease, deadline);
        if (status == LEASE_READY)
            begin_running(scheduler, sequence);
        if (status == LEASE_NO_ROOM)
            scheduler_pause_one(scheduler);
        unfinished |= status != LEASE_WAITING;
    }
    return unfinished;
}

struct engine_stats scheduler_stats(const struct scheduler *scheduler)
{
    struct engine_stats stats = scheduler->stats;
    stats.parallel = scheduler->plan->parallel;
    stats.cache = cache_usage(scheduler->cache);
    struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->sequences, link)
        stats.running += sequence->lease && !sequence_is_idle(sequence);
    return stats;
}
