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
        page_table_keep_state(sequence->page_table, CHECKPOINT_EXPECTED);
    if (sequence->page_table)
        page_table_free(sequence->page_table);
    images_release(&sequence->images);
    sequence->page_table = NULL;
    sequence->view = NULL;
    sequence->draft = (struct draft){0};
    sequence->replay_count = 0;
    sequence->phase = SEQUENCE_WAITING;
    struct sequence *other;
    TAILQ_FOREACH (other, &scheduler->sequences, link)
        if (other->leader == sequence)
            other->leader = NULL;
    scheduler->admission_due = true;
}

static void preempt(struct scheduler *scheduler, struct sequence *sequence)
{
    release(scheduler, sequence, true);
    scheduler->stats.preemptions += !sequence_is_idle(sequence);
}

void scheduler_end(struct scheduler *scheduler, struct sequence *sequence, enum generation_end end)
{
    sequence->report.end = end;
    sequence->report.total_seconds = clock_seconds() - sequence->arrival;
    if (!sequence->has_run)
        sequence->report.queue_seconds = sequence->report.total_seconds;
    release(scheduler, sequence, end != GENERATION_FAILED);
    score_memory_add(&scheduler->score_memory, &sequence->scores);
    TAILQ_REMOVE(&scheduler->sequences, sequence, link);
    TAILQ_INSERT_TAIL(&scheduler->ended, sequence, link);
}

/* The tokens of `a` that it could take from the cache once `b` has run. */
static int tokens_in_common(const struct sequence *a, const struct sequence *b)
{
    int scored = scores_in_common(&a->scores, &b->scores);
    return common_prefix(a->keys, b->keys, MIN(MAX(sequence_reusable(a), scored - 1), b->length));
}

static void recall_scores(const struct scheduler *scheduler, struct sequence *sequence)
{
    if (!scores_are_pending(&sequence->scores))
        return;
    score_memory_recall(&scheduler->score_memory, &sequence->scores);
    const struct sequence *other;
    TAILQ_FOREACH (other, &scheduler->sequences, link)
        scores_copy(&sequence->scores, &other->scores);
}

static struct cache_peek peek(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return cache_peek(scheduler->cache, sequence->keys, sequence_reusable(sequence));
}

/* An idle prefill is pointless once the request that it was meant for has arrived. */
static bool supersedes(const struct scheduler *scheduler, const struct sequence *newcomer, const struct sequence *idle)
{
    int cached = sequence_is_idle(newcomer) ? 0 : peek(scheduler, idle).position;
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
    if (!sequence_is_idle(sequence) && sequence->length == sequence->max_length && !sequence->scores.count)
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

static struct sequence *latest_admitted(struct scheduler *scheduler, bool held_only)
{
    struct sequence *latest = NULL;
    struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->sequences, link)
        if (sequence->page_table && (sequence->held || !held_only))
            latest = sequence;
    return latest;
}

void scheduler_preempt_one(struct scheduler *scheduler)
{
    struct sequence *held = latest_admitted(scheduler, true);
    preempt(scheduler, held ? held : latest_admitted(scheduler, false));
}

/* Whether it should wait for an earlier sequence, its leader, to prefill the prefix that they share. */
static bool waits_for_leader(struct scheduler *scheduler, struct sequence *sequence)
{
    struct sequence *leader = sequence->leader;
    if (leader && !leader->held && sequence_position(leader) < sequence->shared)
        return true;
    sequence->leader = NULL;
    if (!plan_can_cache(scheduler->plan, MIN_SHARED_TOKENS))
        return false;
    sequence->shared = peek(scheduler, sequence).position + MIN_SHARED_TOKENS - 1;
    for (leader = TAILQ_FIRST(&scheduler->sequences); leader != sequence; leader = TAILQ_NEXT(leader, link)) {
        if (leader->held || sequence_is_idle(leader) || sequence_is_decoding(leader))
            continue;
        int shared = tokens_in_common(sequence, leader);
        if (shared > sequence->shared && shared > sequence_position(leader)) {
            sequence->leader = leader;
            sequence->shared = shared;
        }
    }
    if (sequence->leader && scheduler->plan->checkpoint_interval)
        checkpoint_plan_add_fork(&sequence->leader->checkpoints, sequence->shared);
    return sequence->leader != NULL;
}

/* One more than its tokens fill: for the reply, or for the copy of a partly shared page. */
static int pages_wanted(const struct sequence *sequence)
{
    return DIVIDE_UP(sequence->length, PAGE_TOKENS) + 1;
}

static bool has_pages_for(struct scheduler *scheduler, const struct sequence *newcomer)
{
    struct cache_usage usage = cache_usage(scheduler->cache);
    int room = usage.pages - usage.pages_in_use, admitted = 0;
    struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->sequences, link) {
        if (sequence->page_table) {
            room -= MAX(pages_wanted(sequence) - sequence->view->page_count, 0);
            admitted++;
        }
    }
    if (!admitted || room >= pages_wanted(newcomer) - peek(scheduler, newcomer).pages_in_use)
        return true;
    scheduler->pages_when_refused = usage.pages_in_use;
    return false;
}

static int count_admitted(struct scheduler *scheduler)
{
    int admitted = 0;
    struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->sequences, link)
        admitted += sequence->page_table || (sequence->leader && !sequence->held);
    return admitted;
}

static void start_loading(struct scheduler *scheduler, struct sequence *sequence)
{
    sequence->page_table =
        page_table_new(scheduler->cache, sequence->keys, sequence_reusable(sequence), sequence->max_length);
    sequence->view = page_table_view(sequence->page_table);
    sequence->phase = SEQUENCE_LOADING;
}

/* False when it must wait, and then later requests wait too. Held sequences are preempted to make room for it. */
static bool admit_request(struct scheduler *scheduler, struct sequence *sequence)
{
    recall_scores(scheduler, sequence);
    for (;;) {
        bool below_limit = count_admitted(scheduler) - (sequence->leader != NULL) < scheduler->plan->parallel;
        if (below_limit && waits_for_leader(scheduler, sequence))
            return true;
        if (below_limit && has_pages_for(scheduler, sequence)) {
            start_loading(scheduler, sequence);
            return true;
        }
        struct sequence *held = latest_admitted(scheduler, true);
        if (!held)
            return false;
        preempt(scheduler, held);
    }
}

static void admit_idle(struct scheduler *scheduler, bool requests_want_rows)
{
    struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->sequences, link) {
        if (!sequence_is_idle(sequence))
            continue;
        if (requests_want_rows && sequence->page_table)
            preempt(scheduler, sequence);
        else if (!requests_want_rows && !sequence->page_table &&
                 count_admitted(scheduler) < scheduler->plan->parallel && has_pages_for(scheduler, sequence))
            start_loading(scheduler, sequence);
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
        if (!sequence->page_table && !sequence->held && !sequence_is_idle(sequence) &&
            !admit_request(scheduler, sequence))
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
    const struct page_table_view *view = sequence->view;
    struct checkpoint_plan *checkpoints = &sequence->checkpoints;
    sequence->phase = SEQUENCE_RUNNING;
    if (!sequence->has_run && !sequence_is_idle(sequence))
        count_first_run(scheduler, sequence);
    sequence->has_run = true;
    if (view->matched >= view->position + MIN_SHARED_TOKENS && view->matched < sequence->report.prompt_tokens)
        checkpoint_plan_add_fork(checkpoints, view->matched);
    size_t next = checkpoint_plan_find(checkpoints, view->position);
    if (next < checkpoints->count && checkpoints->items[next].position == view->position)
        page_table_keep_state(sequence->page_table, checkpoints->items[next].flags);
    scheduler->admission_due = true; /* others may be waiting for this prefix */
    if (!sequence_rows_left(sequence))
        scheduler_end(scheduler, sequence, GENERATION_LENGTH);
}

static void follow_images(struct scheduler *scheduler, struct sequence *sequence)
{
    enum images_status status =
        images_advance(&sequence->images, scheduler->encodings, sequence_position(sequence), &sequence->report.error);
    if (status == IMAGES_FAILED) {
        scheduler_end(scheduler, sequence, GENERATION_FAILED);
    } else if (status == IMAGES_SOUND && !sequence->images_sound) {
        sequence->images_sound = true;
        if (sequence->callbacks && sequence->callbacks->on_images_sound)
            sequence->callbacks->on_images_sound(sequence->context);
    }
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
        enum load_status status = page_table_load(sequence->page_table, deadline);
        if (status == LOAD_DONE)
            begin_running(scheduler, sequence);
        if (status == LOAD_NO_PAGES)
            scheduler_preempt_one(scheduler);
        unfinished |= status != LOAD_AWAITS_DISK;
    }
    for (struct sequence *sequence = TAILQ_FIRST(&scheduler->sequences), *next; sequence; sequence = next) {
        next = TAILQ_NEXT(sequence, link);
        if (sequence->phase == SEQUENCE_RUNNING && sequence->images.count)
            follow_images(scheduler, sequence);
    }
    return unfinished;
}

struct engine_stats scheduler_stats(const struct scheduler *scheduler)
{
    struct engine_stats stats = scheduler->stats;
    stats.parallel = scheduler->plan->parallel;
    stats.cache = cache_usage(scheduler->cache);
    if (scheduler->encodings) {
        struct encoding_counts images = encodings_counts(scheduler->encodings);
        stats.decoded_images = images.decoded, stats.encoded_images = images.encoded;
    }
    struct sequence *sequence;
    TAILQ_FOREACH (sequence, &scheduler->sequences, link)
        stats.running += sequence->page_table && !sequence_is_idle(sequence);
    return stats;
}
