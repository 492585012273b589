/* The engine thread's loop, and the message queue through which other threads reach it. */
#include "engine/engine.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/os.h"
#include "engine/batch.h"
#include "engine/embedder.h"
#include "engine/invariants.h"

/* Copying cached pages between steps delays decoding, so it gets only a share of the time. */
#define LOAD_SHARE 0.25 /* of the last step's time, to load a new request's prefix */
#define WRITE_SHARE 0.1 /* of the steps' time, to copy pages and states out for the disk */
#define MIN_COPY_SECONDS 0.002

struct message {
    enum message_kind { MESSAGE_ARRIVE, MESSAGE_CANCEL, MESSAGE_HOLD, MESSAGE_RELEASE } kind;
    uint64_t id;
    struct sequence *sequence;
};

struct messages {
    struct message *items;
    size_t count, capacity;
};

struct engine {
    struct model *model;
    struct embedder *embedder; /* for a model that pools. It takes the place of all that follows */
    struct engine_plan plan;
    bool check_invariants;
    pthread_t thread;

    /* The engine thread's alone. */
    struct scheduler scheduler;
    struct batch *batch;
    struct messages taken;
    double write_credit; /* seconds */

    atomic_bool failed;
    struct error failure; /* written once, before `failed` */

    pthread_mutex_t mutex;
    pthread_cond_t woken;
    struct messages inbox;
    bool has_work, stopping;
    uint64_t last_id;
    int generations, idle_prompts; /* submitted and not ended */
    struct engine_stats stats;
};

static void signal_work(struct engine *engine)
{
    engine->has_work = true;
    pthread_cond_signal(&engine->woken);
}

static void wake(void *context)
{
    struct engine *engine = context;
    pthread_mutex_lock(&engine->mutex);
    signal_work(engine);
    pthread_mutex_unlock(&engine->mutex);
}

static void post_locked(struct engine *engine, struct message message)
{
    struct messages *inbox = &engine->inbox;
    inbox->items = xgrow(inbox->items, &inbox->capacity, inbox->count + 1, sizeof message);
    inbox->items[inbox->count++] = message;
    signal_work(engine);
}

static void post(struct engine *engine, struct message message)
{
    pthread_mutex_lock(&engine->mutex);
    post_locked(engine, message);
    pthread_mutex_unlock(&engine->mutex);
}

static void handle_message(struct scheduler *scheduler, struct message message)
{
    if (message.kind == MESSAGE_ARRIVE) {
        scheduler_add(scheduler, message.sequence);
        return;
    }
    struct sequence *sequence = scheduler_find(scheduler, message.id);
    if (sequence && message.kind == MESSAGE_CANCEL)
        scheduler_end(scheduler, sequence, GENERATION_CANCELLED);
    else if (sequence)
        scheduler_hold(scheduler, sequence, message.kind == MESSAGE_HOLD);
}

/* Returns false when the engine is to stop. */
static bool read_messages(struct engine *engine, bool wait)
{
    pthread_mutex_lock(&engine->mutex);
    while (wait && !engine->has_work)
        pthread_cond_wait(&engine->woken, &engine->mutex);
    struct messages taken = engine->inbox;
    engine->inbox = engine->taken;
    engine->has_work = false;
    bool stopping = engine->stopping;
    pthread_mutex_unlock(&engine->mutex);

    for (size_t i = 0; i < taken.count; i++)
        handle_message(&engine->scheduler, taken.items[i]);
    taken.count = 0;
    engine->taken = taken;
    return !stopping;
}

static void check_invariants(const struct engine *engine)
{
#ifdef ROTON_INVARIANTS
    const char *broken = engine->check_invariants ? scheduler_broken_invariant(&engine->scheduler) : NULL;
    if (broken) {
        fprintf(stderr, "invariant %s of docs/%s.md is broken\n", broken, *broken == 'S' ? "scheduler" : "cache");
        abort();
    }
#else
    (void)engine;
#endif
}

/* Publishes the statistics, and only then calls on_end, so that they include the generations that ended. */
static void report(struct engine *engine)
{
    check_invariants(engine);
    struct sequence_list *ended = &engine->scheduler.ended;
    struct engine_stats stats = scheduler_stats(&engine->scheduler);
    struct sequence *sequence;
    pthread_mutex_lock(&engine->mutex);
    engine->stats = stats;
    TAILQ_FOREACH (sequence, ended, link)
        --*(sequence_is_idle(sequence) ? &engine->idle_prompts : &engine->generations);
    pthread_mutex_unlock(&engine->mutex);

    for (struct sequence *next = TAILQ_FIRST(ended); (sequence = next);) {
        next = TAILQ_NEXT(sequence, link);
        if (!sequence_is_idle(sequence))
            sequence->callbacks->on_end(sequence->context, &sequence->report);
        sequence_free(sequence);
    }
    TAILQ_INIT(ended);
}

/* Spends the disk's share of the time. Copying one state may overrun it, and later steps then pay that back. Returns
 * true if more could be written without waiting. */
static bool write_behind(struct engine *engine, double step_seconds)
{
    double earned = step_seconds * WRITE_SHARE;
    engine->write_credit =
        step_seconds ? MIN(engine->write_credit + earned, MAX(earned, MIN_COPY_SECONDS)) : MIN_COPY_SECONDS;
    double start = clock_seconds();
    bool unfinished = cache_write_behind(engine->scheduler.cache, start + engine->write_credit);
    engine->write_credit -= clock_seconds() - start;
    return unfinished;
}

/* Returns when the engine is to stop, or when the device has failed for good. */
static void serve(struct engine *engine)
{
    struct scheduler *scheduler = &engine->scheduler;
    double step_seconds = 0;
    for (bool busy = false; read_messages(engine, !busy);) {
        busy = scheduler_advance(scheduler, clock_seconds() + MAX(step_seconds * LOAD_SHARE, MIN_COPY_SECONDS));
        report(engine);
        step_seconds = batch_step(engine->batch);
        if (batch_fatal_error(engine->batch))
            return;
        report(engine);
        busy |= write_behind(engine, step_seconds) || step_seconds > 0 || scheduler_admission_due(scheduler);
        if (!busy)
            report(engine);
    }
}

static void end_all(struct engine *engine, enum generation_end end)
{
    for (struct sequence *sequence; (sequence = TAILQ_FIRST(&engine->scheduler.sequences));) {
        sequence->report.error = engine->failure;
        scheduler_end(&engine->scheduler, sequence, end);
    }
    report(engine);
}

static void *run(void *argument)
{
    struct engine *engine = argument;
    serve(engine);
    const struct error *fatal = batch_fatal_error(engine->batch);
    if (fatal) {
        engine->failure = *fatal;
        error_prefix(&engine->failure, "the device no longer works, and Roton must be restarted");
        engine->failed = true;
        do /* a request may have been queued just before */
            end_all(engine, GENERATION_FAILED);
        while (read_messages(engine, true));
    }
    end_all(engine, GENERATION_CANCELLED);
    return NULL;
}

static void free_engine(struct engine *engine)
{
    encodings_free(engine->scheduler.encodings);
    if (engine->batch)
        batch_free(engine->batch);
    if (engine->embedder)
        embedder_free(engine->embedder);
    if (engine->scheduler.cache)
        cache_free(engine->scheduler.cache);
    score_memory_free(&engine->scheduler.score_memory);
    pthread_mutex_destroy(&engine->mutex);
    pthread_cond_destroy(&engine->woken);
    free(engine->inbox.items);
    free(engine->taken.items);
    free(engine);
}

static bool set_up(struct engine *engine, const struct engine_options *options, struct error *err)
{
    struct model *model = engine->model;
    struct backend *backend = model->backend;
    if (!plan_engine(model, options, &engine->plan, err) || !backend->ops->reserve(backend, &engine->plan.memory, err))
        return false;
    struct hash weights = {model->fingerprint[0], model->fingerprint[1]};
    struct cache *cache = cache_new(backend, &engine->plan.cache, weights, wake, engine, err);
    if (!cache)
        return false;
    scheduler_init(&engine->scheduler, cache, &engine->plan);
    if (options->vision && !(engine->scheduler.encodings =
                                 encodings_new(options->vision, engine->plan.embedding_bytes, wake, engine, err)))
        return false;
    engine->batch = batch_new(model, &engine->scheduler);
    engine->stats = scheduler_stats(&engine->scheduler);
    int code = os_start_thread(&engine->thread, run, engine);
    return !code || failure(err, "cannot start the engine's thread: %s", strerror(code));
}

struct engine *engine_start(struct model *model, const struct engine_options *options, struct error *err)
{
    struct engine *engine = xcalloc(1, sizeof *engine);
    engine->model = model;
    engine->check_invariants = options->check_invariants || getenv("ROTON_CHECK_INVARIANTS");
    pthread_mutex_init(&engine->mutex, NULL);
    pthread_cond_init(&engine->woken, NULL);
    if (model->pooling)
        engine->embedder = embedder_new(model, options->context, err);
    if (engine->embedder || (!model->pooling && set_up(engine, options, err)))
        return engine;
    free_engine(engine);
    return NULL;
}

void engine_stop(struct engine *engine)
{
    pthread_mutex_lock(&engine->mutex);
    engine->stopping = true;
    signal_work(engine);
    pthread_mutex_unlock(&engine->mutex);
    if (!engine->embedder)
        pthread_join(engine->thread, NULL);
    free_engine(engine);
}

int engine_context(const struct engine *engine)
{
    return engine->embedder ? embedder_context(engine->embedder) : engine->plan.memory.context;
}

struct embedder *engine_embedder(const struct engine *engine)
{
    return engine->embedder;
}

struct engine_stats engine_stats(struct engine *engine)
{
    if (engine->embedder)
        return embedder_stats(engine->embedder);
    pthread_mutex_lock(&engine->mutex);
    struct engine_stats stats = engine->stats;
    stats.waiting = engine->generations - stats.running;
    stats.idle_prompts = engine->idle_prompts;
    pthread_mutex_unlock(&engine->mutex);
    return stats;
}

bool engine_failed(const struct engine *engine, struct error *why)
{
    if (engine->embedder)
        return embedder_failed(engine->embedder, why);
    bool failed = engine->failed;
    if (failed && why)
        *why = engine->failure;
    return failed;
}

/* Takes over the sequence. Returns its id, or 0. */
static uint64_t enqueue(struct engine *engine, struct sequence *sequence, struct error *err)
{
    uint64_t id = 0;
    bool idle = sequence_is_idle(sequence);
    pthread_mutex_lock(&engine->mutex);
    if (engine->stopping) {
        error_set(err, ERROR_BUSY, "the engine is stopping");
    } else if (engine->failed) {
        error_set(err, ERROR_BUSY, "%s", engine->failure.message);
    } else if (!idle && engine->generations >= engine->plan.parallel + engine->plan.queue) {
        error_set(err, ERROR_BUSY, "%d requests are running or waiting already; try again soon", engine->generations);
    } else {
        id = sequence->id = ++engine->last_id;
        ++*(idle ? &engine->idle_prompts : &engine->generations);
        post_locked(engine, (struct message){MESSAGE_ARRIVE, id, sequence});
    }
    pthread_mutex_unlock(&engine->mutex);
    if (!id)
        sequence_free(sequence);
    return id;
}

uint64_t engine_submit(struct engine *engine, const struct generation_request *request, struct error *err)
{
    if (!task_check(engine->model->task, TASK_GENERATE, err))
        return 0;
    struct sequence *sequence = sequence_new(request, &engine->plan, engine->model->vocabulary, err);
    return sequence ? enqueue(engine, sequence, err) : 0;
}

void engine_cancel(struct engine *engine, uint64_t id)
{
    post(engine, (struct message){.kind = MESSAGE_CANCEL, .id = id});
}

void engine_hold(struct engine *engine, uint64_t id, bool held)
{
    post(engine, (struct message){.kind = held ? MESSAGE_HOLD : MESSAGE_RELEASE, .id = id});
}

void engine_prefill_idle(struct engine *engine, const int32_t *tokens, int token_count, struct image *const *images,
                         int image_count)
{
    struct generation_request request = {tokens, token_count, images, image_count, .penalties.repetition = 1};
    struct error ignored;
    if (!engine->embedder && plan_can_cache(&engine->plan, token_count))
        engine_submit(engine, &request, &ignored);
}
