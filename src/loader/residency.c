/* Which models are loaded. One thread loads and unloads, a model at a time, so that each load knows what memory is
 * free. It holds no lock meanwhile, so the loaded models go on serving. */

#include "base/alloc.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/os.h"
#include "base/system.h"
#include "loader/internal.h"
#include "vision/vision.h"

/* After so long a wait for room, busy models take no new requests, which could otherwise keep them busy for ever. */
enum { PATIENCE_SECONDS = 5 };

/* A client may have its whole reply a moment before its request lets go of the model. */
static const double release_seconds = 0.25;

static void answer(struct registry *registry, struct waiter *waiter, const struct error *error)
{
    TAILQ_REMOVE(&registry->waiters, waiter, link);
    waiter->answered = true;
    if (error) {
        *waiter->error = *error;
    } else {
        waiter->service = waiter->entry->service;
        waiter->entry->users++;
    }
    pthread_cond_broadcast(&registry->changed);
}

static void answer_all(struct registry *registry, const struct entry *entry, const struct error *error)
{
    for (struct waiter *waiter, *next = TAILQ_FIRST(&registry->waiters); (waiter = next);) {
        next = TAILQ_NEXT(waiter, link);
        if (waiter->entry == entry)
            answer(registry, waiter, error);
    }
}

int residency_waiting(const struct registry *registry, const struct entry *entry)
{
    int count = 0;
    const struct waiter *waiter;
    TAILQ_FOREACH (waiter, &registry->waiters, link)
        count += waiter->entry == entry;
    return count;
}

struct service *residency_acquire(struct registry *registry, struct entry *entry, const struct registry_wait *wait,
                                  bool may_evict, struct error *err)
{
    if (entry->state == MODEL_LOADED && !entry->draining) {
        entry->users++;
        return entry->service;
    }
    struct waiter waiter = {.entry = entry, .since = clock_seconds(), .may_evict = may_evict, .error = err};
    TAILQ_INSERT_TAIL(&registry->waiters, &waiter, link);
    pthread_cond_signal(&registry->work);
    while (!waiter.answered && !(wait && wait->cancelled))
        pthread_cond_wait(&registry->changed, &registry->lock);
    if (!waiter.answered) {
        entry->weighed = false;
        answer(registry, &waiter, &(struct error){ERROR_INTERRUPTED, "the client has left"});
        pthread_cond_signal(&registry->work);
    }
    return waiter.service;
}

void residency_release(struct registry *registry, struct entry *entry)
{
    entry->last_used = clock_seconds();
    if (!--entry->users && (entry->keep_alive >= 0 || !TAILQ_EMPTY(&registry->waiters)))
        pthread_cond_signal(&registry->work);
}

void residency_dismiss(struct registry *registry, struct entry *entry)
{
    entry->keep_alive = 0;
    pthread_cond_signal(&registry->work);
    double deadline = clock_seconds() + release_seconds;
    for (uint64_t loads = entry->loads; entry->loads == loads;) {
        bool stays = entry->state == MODEL_LOADED && (entry->users || entry->keep_alive);
        if (entry->state < MODEL_LOADED || (stays && clock_seconds() >= deadline))
            return;
        os_wait_until(&registry->changed, &registry->lock, stays ? deadline : clock_seconds() + release_seconds);
    }
}

static void log_plan(const struct service *service)
{
    struct engine_stats stats = engine_stats(service->engine);
    const size_t *budget = stats.cache.budget;
    if (!service->renderer && facts_of_service(service).capabilities & CAN_COMPLETE)
        log_warning("%s can only complete raw text: %s", service->name, service->why_no_chat.message);
    log_info("%s on %s", service->name, service->model->backend->description);
    if (service->vision)
        log_info("Images of up to %d tokens, encoded on %s", service->vision->tower->max_tokens,
                 service->vision->backend->description);
    if (service->model->pooling)
        log_info("Inputs of up to %d tokens", service->context);
    else
        log_info("Context of %d tokens, %d replies at once; cache of %zu MiB in memory and %zu MiB on disk",
                 service->context, stats.parallel, (budget[TIER_DEVICE] + budget[TIER_HOST]) >> 20,
                 budget[TIER_DISK] >> 20);
}

static void fail_to_load(struct registry *registry, struct entry *entry, const struct error *error)
{
    entry->state = MODEL_UNLOADED;
    entry->failed_loads++;
    answer_all(registry, entry, error);
}

/* The files are read afresh, so that a model which has been damaged or removed makes no other leave. */
static void weigh(struct registry *registry, struct entry *entry)
{
    pthread_mutex_unlock(&registry->lock);
    struct error err;
    bool read = registry_read_facts(registry, entry, &err);
    pthread_mutex_lock(&registry->lock);
    entry->weighed = read && room_weigh(registry, entry, &err);
    if (!entry->weighed)
        fail_to_load(registry, entry, &err);
}

static void load(struct registry *registry, struct entry *entry)
{
    struct loader_options options = room_grant(registry, entry);
    entry->state = MODEL_LOADING;
    entry->keep_alive = entry->usual_keep_alive;
    entry->weighed = false;
    pthread_mutex_unlock(&registry->lock);
    struct error err;
    struct service *service = registry->options.open(entry->settings.source, &options, &err);
    struct model_facts facts = service ? facts_of_service(service) : (struct model_facts){0};
    if (service && service->engine)
        log_plan(service);
    pthread_mutex_lock(&registry->lock);

    if (!service) {
        fail_to_load(registry, entry, &err);
        return;
    }
    facts.demand = entry->facts.demand;
    entry->facts = facts;
    room_settle(entry);
    entry->state = MODEL_LOADED;
    entry->service = service;
    entry->loads++;
    answer_all(registry, entry, NULL);
    entry->last_used = clock_seconds();
    if (service->engine && facts.capabilities & CAN_COMPLETE) {
        pthread_mutex_unlock(&registry->lock);
        service_token_index(service); /* built now, so that the first request with tools need not wait */
        pthread_mutex_lock(&registry->lock);
    }
}

/* `why` may be NULL. */
static void unload(struct registry *registry, struct entry *entry, const char *why)
{
    struct service *service = entry->service;
    entry->state = MODEL_UNLOADING;
    entry->service = NULL;
    entry->draining = false;
    if (service->engine && engine_failed(service->engine, &registry->failure))
        registry->failed = true;
    while (registry->visitors)
        pthread_cond_wait(&registry->work, &registry->lock);
    pthread_mutex_unlock(&registry->lock);
    if (why)
        log_info("Unloading %s: %s", entry->settings.name, why);
    registry->options.close(service);
    os_trim_heap();
    pthread_mutex_lock(&registry->lock);
    entry->state = MODEL_UNLOADED;
    pthread_cond_broadcast(&registry->changed);
}

/* Returns false if none is due, and lowers `next` to when one will be. */
static bool unload_expired(struct registry *registry, double *next)
{
    struct entry *entry;
    TAILQ_FOREACH (entry, &registry->entries, link) {
        if (entry->state != MODEL_LOADED || entry->users || entry->keep_alive < 0)
            continue;
        *next = MIN(*next, entry->last_used + entry->keep_alive);
        if (*next <= clock_seconds()) {
            unload(registry, entry, entry->keep_alive ? "it is idle" : "it was asked to leave");
            return true;
        }
    }
    return false;
}

/* With `on`, of those that are leaving. All others take the requests that were held back. */
static void set_draining(struct registry *registry, bool on)
{
    struct entry *entry;
    TAILQ_FOREACH (entry, &registry->entries, link) {
        entry->draining = on && entry->leaving;
        if (entry->state == MODEL_LOADED && !entry->draining)
            answer_all(registry, entry, NULL);
    }
}

/* Takes one step for the oldest request that can be helped. Returns false if there is none, and lowers `next` to when
 * one will run out of patience. */
static bool serve_waiters(struct registry *registry, double *next)
{
    struct waiter *waiter;
    TAILQ_FOREACH (waiter, &registry->waiters, link) {
        struct entry *entry = waiter->entry;
        if (entry->state != MODEL_UNLOADED)
            continue;
        if (!entry->weighed && registry_shares(registry)) {
            weigh(registry, entry);
            return true;
        }
        bool blocked;
        struct entry *leaver = room_choose_leavers(registry, entry, &blocked);
        if (!leaver) {
            set_draining(registry, false);
            load(registry, entry);
        } else if (!waiter->may_evict) {
            entry->weighed = false;
            answer(registry, waiter, &(struct error){ERROR_BUSY, "there is no room beside the others"});
        } else if (!blocked) {
            unload(registry, leaver, "another model needs its room");
        } else if (clock_seconds() < waiter->since + PATIENCE_SECONDS) {
            *next = MIN(*next, waiter->since + PATIENCE_SECONDS);
            continue;
        } else {
            set_draining(registry, true);
            return false;
        }
        return true;
    }
    set_draining(registry, false);
    return false;
}

void *residency_keep(void *argument)
{
    enum { LONGEST_SLEEP_SECONDS = 3600 };
    struct registry *registry = argument;
    pthread_mutex_lock(&registry->lock);
    while (!registry->stopping) {
        double next = clock_seconds() + LONGEST_SLEEP_SECONDS;
        if (!unload_expired(registry, &next) && !serve_waiters(registry, &next))
            os_wait_until(&registry->work, &registry->lock, next);
    }
    struct entry *entry;
    TAILQ_FOREACH (entry, &registry->entries, link)
        if (entry->state == MODEL_LOADED)
            unload(registry, entry, NULL);
    pthread_mutex_unlock(&registry->lock);
    return NULL;
}
