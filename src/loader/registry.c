#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/duration.h"
#include "base/log.h"
#include "base/os.h"
#include "hub/hub.h"
#include "hub/ollama.h"
#include "loader/internal.h"
#include "loader/model_name.h"
#include "runtime/devices.h"

enum {
    FOUND_KEEP_ALIVE_SECONDS = 300,
    SHOWN_NAME = 100, /* bytes of a client's name for a model that a message repeats */
    LISTED_NAMES_BYTES = 700,
};

struct registry *registry_new(const struct registry_options *options)
{
    struct registry *registry = xcalloc(1, sizeof *registry);
    registry->options = *options;
    registry->options.read = options->read ? options->read : facts_read;
    registry->options.open = options->open ? options->open : loader_open;
    registry->options.close = options->close ? options->close : loader_close;
    pthread_mutex_init(&registry->scan_lock, NULL);
    pthread_mutex_init(&registry->lock, NULL);
    pthread_cond_init(&registry->work, NULL);
    pthread_cond_init(&registry->changed, NULL);
    TAILQ_INIT(&registry->entries);
    TAILQ_INIT(&registry->waiters);
    return registry;
}

static void entry_free(struct entry *entry)
{
    free((char *)entry->settings.name);
    free((char *)entry->settings.source);
    free(entry);
}

void registry_free(struct registry *registry)
{
    pthread_mutex_lock(&registry->lock);
    registry->stopping = true;
    pthread_cond_signal(&registry->work);
    pthread_mutex_unlock(&registry->lock);
    if (registry->started)
        pthread_join(registry->keeper, NULL);
    for (struct entry *entry, *next = TAILQ_FIRST(&registry->entries); (entry = next);) {
        next = TAILQ_NEXT(entry, link);
        entry_free(entry);
    }
    pthread_mutex_destroy(&registry->scan_lock);
    pthread_mutex_destroy(&registry->lock);
    pthread_cond_destroy(&registry->work);
    pthread_cond_destroy(&registry->changed);
    free(registry);
}

bool registry_is_sole(const struct registry *registry)
{
    return registry->added == 1 && !registry->options.find_downloaded;
}

bool registry_allows_pull(const struct registry *registry)
{
    return registry->options.allow_pull;
}

static enum name_match match_names(const struct model_settings *model, struct str name)
{
    enum name_match best = model_name_match(name, model->name);
    for (int i = 0; i < model->alias_count; i++) {
        enum name_match match = model_name_match(name, model->aliases[i]);
        best = MAX(best, match);
    }
    return best;
}

/* A found model that Roton cannot run is not offered, though a request for it learns why. */
static bool is_listed(const struct entry *entry)
{
    return entry->state != MODEL_UNLOADED || entry->origin == ORIGIN_ADDED || (entry->facts.family && !entry->removed);
}

/* A name counts for more than a source, which several entries may share. A name that lacks its tag must fit one. */
static struct entry *find_entry(const struct registry *registry, struct str name)
{
    struct entry *entry, *best = NULL;
    int best_rank = 0, equals = 0;
    TAILQ_FOREACH (entry, &registry->entries, link) {
        enum name_match by_name = match_names(&entry->settings, name);
        enum name_match by_source = model_name_match(name, entry->settings.source);
        int rank = MAX(2 * (int)by_name, by_source == NAME_LACKS_TAG ? 2 : by_source ? 3 : 0);
        if ((entry->removed && entry->state == MODEL_UNLOADED) || rank < best_rank)
            continue;
        equals = rank == best_rank ? equals + 1 : 1;
        best = rank > best_rank ? entry : best;
        best_rank = rank;
    }
    return best_rank == 2 * NAME_LACKS_TAG && equals > 1 ? NULL : best;
}

static struct entry *entry_new(const struct model_settings *model, enum origin origin, struct error *err)
{
    double keep_alive = origin == ORIGIN_ADDED ? -1 : FOUND_KEEP_ALIVE_SECONDS;
    if (model->keep_alive && !duration_parse(str_from(model->keep_alive), &keep_alive, err))
        return NULL;
    struct entry *entry = xcalloc(1, sizeof *entry);
    *entry = (struct entry){.settings = *model, .usual_keep_alive = keep_alive, .origin = origin};
    entry->settings.source = xstrdup(model->source);
    entry->settings.name = model->name ? xstrdup(model->name) : model_name_of(model->source);
    entry->settings.options.name = entry->settings.name;
    entry->settings.options.offline = true;
    return entry;
}

static bool check_name(const struct registry *registry, const char *name, const char *source, struct error *err)
{
    if (strlen(name) > MAX_MODEL_NAME)
        return failure_as(err, ERROR_INVALID, "a model's name may have %d bytes at most", MAX_MODEL_NAME);
    const struct entry *other;
    TAILQ_FOREACH (other, &registry->entries, link)
        if (match_names(&other->settings, str_from(name)) >= NAME_RESPELLED)
            return failure_as(err, ERROR_INVALID, "both %s and %s would be named '%s'; give one another name",
                              other->settings.source, source, name);
    return true;
}

bool registry_add(struct registry *registry, const struct model_settings *model, struct error *err)
{
    struct entry *entry = entry_new(model, ORIGIN_ADDED, err);
    if (!entry)
        return false;
    bool unique = check_name(registry, entry->settings.name, model->source, err);
    for (int i = 0; unique && i < model->alias_count; i++)
        unique = check_name(registry, model->aliases[i], model->source, err);
    if (!unique) {
        entry_free(entry);
        return false;
    }
    TAILQ_INSERT_TAIL(&registry->entries, entry, link);
    registry->added++;
    return true;
}

bool registry_read_facts(struct registry *registry, struct entry *entry, struct error *err)
{
    const struct loader_options *options = &entry->settings.options;
    struct model_facts facts;
    if (!registry->options.read(entry->settings.source, options, &facts, err))
        return false;
    bool on_gpu = device_is_gpu(&options->model.backend);
    pthread_mutex_lock(&registry->lock);
    if (entry->state == MODEL_UNLOADED) {
        entry->facts = facts;
        entry->place = on_gpu ? PLACE_GPU : PLACE_HOST;
    }
    pthread_mutex_unlock(&registry->lock);
    return true;
}

/* The next two need the scan lock, which is enough to read the list of entries, since only its holder adds any. */

static struct entry *entry_from(const struct registry *registry, const char *source)
{
    struct entry *entry;
    TAILQ_FOREACH (entry, &registry->entries, link)
        if (model_name_match(str_from(source), entry->settings.source) >= NAME_RESPELLED ||
            match_names(&entry->settings, str_from(source)) >= NAME_RESPELLED)
            break;
    return entry;
}

static bool add_downloaded(struct registry *registry, const char *source, enum origin origin, struct error *err)
{
    const struct model_settings *defaults = &registry->options.defaults;
    struct model_settings settings = {.source = source,
                                      .name = ollama_name_in(source) ? ollama_name_in(source) : source,
                                      .options = defaults->options,
                                      .keep_alive = defaults->keep_alive};
    struct entry *entry = entry_new(&settings, origin, err);
    if (!entry)
        return false;
    bool usable = registry_read_facts(registry, entry, err);
    pthread_mutex_lock(&registry->lock);
    TAILQ_INSERT_TAIL(&registry->entries, entry, link);
    pthread_mutex_unlock(&registry->lock);
    return usable;
}

/* Another process may pull or remove models at any time. */
static void scan_downloads(struct registry *registry)
{
    if (!registry->options.find_downloaded)
        return;
    pthread_mutex_lock(&registry->scan_lock);
    size_t count;
    struct hub_model *models = hub_list(&count);
    struct error err;
    for (const struct hub_model *model = models; model < models + count; model++)
        if (!model->partial && !entry_from(registry, model->name) &&
            !add_downloaded(registry, model->name, ORIGIN_FOUND, &err))
            log_info("Not offering %s: %s", model->name, err.message);
    pthread_mutex_lock(&registry->lock);
    struct entry *entry;
    TAILQ_FOREACH (entry, &registry->entries, link) {
        entry->removed = entry->origin == ORIGIN_FOUND;
        for (size_t i = 0; i < count && entry->removed; i++)
            entry->removed = models[i].partial || strcmp(models[i].name, entry->settings.source) != 0;
    }
    pthread_mutex_unlock(&registry->lock);
    hub_list_free(models, count);
    pthread_mutex_unlock(&registry->scan_lock);
}

static void fail_as_unknown(const struct registry *registry, struct str name, struct error *err)
{
    struct buffer known = {0};
    size_t more = 0;
    const struct entry *entry;
    TAILQ_FOREACH (entry, &registry->entries, link) {
        if (is_listed(entry) && known.length + strlen(entry->settings.name) > LISTED_NAMES_BYTES)
            more++;
        else if (is_listed(entry))
            buffer_printf(&known, "%s%s", known.length ? ", " : "", entry->settings.name);
    }
    if (more)
        buffer_printf(&known, " and %zu more that /v1/models lists", more);
    const char *names = known.length ? known.data : "no models; 'roton pull' downloads one";
    if (name.length)
        error_set(err, ERROR_NOT_FOUND, "model '%.*s' not found; this server has %s", (int)MIN(name.length, SHOWN_NAME),
                  name.data, names);
    else
        error_set(err, ERROR_INVALID, "model is required; this server has %s", names);
    buffer_free(&known);
}

/* These two return with the lock held, whether or not there is one. */
static struct entry *lock_and_match(struct registry *registry, struct str name)
{
    pthread_mutex_lock(&registry->lock);
    struct entry *entry = name.length       ? find_entry(registry, name)
                          : registry->added ? TAILQ_FIRST(&registry->entries)
                                            : NULL;
    if (entry || !registry->options.find_downloaded)
        return entry;
    pthread_mutex_unlock(&registry->lock);
    scan_downloads(registry);
    pthread_mutex_lock(&registry->lock);
    return name.length ? find_entry(registry, name) : NULL;
}

static struct entry *lock_and_find(struct registry *registry, struct str name, struct error *err)
{
    struct entry *entry = lock_and_match(registry, name);
    if (!entry && registry_is_sole(registry))
        return TAILQ_FIRST(&registry->entries);
    if (!entry)
        fail_as_unknown(registry, name, err);
    return entry;
}

const char *registry_source_of(struct registry *registry, struct str name)
{
    const struct entry *entry = lock_and_match(registry, name);
    pthread_mutex_unlock(&registry->lock);
    return entry ? entry->settings.source : NULL;
}

bool registry_add_pulled(struct registry *registry, const char *source, struct error *err)
{
    struct entry *known = lock_and_match(registry, str_from(source));
    pthread_mutex_unlock(&registry->lock);
    pthread_mutex_lock(&registry->scan_lock);
    known = known ? known : entry_from(registry, source);
    bool usable =
        known ? registry_read_facts(registry, known, err) : add_downloaded(registry, source, ORIGIN_PULLED, err);
    pthread_mutex_unlock(&registry->scan_lock);
    scan_downloads(registry);
    return usable;
}

struct service *registry_acquire(struct registry *registry, struct str name, struct registry_wait *wait,
                                 struct error *err)
{
    struct entry *entry = lock_and_find(registry, name, err);
    if (registry_is_sole(registry) && name.length && !registry->told_of_other_name && !find_entry(registry, name)) {
        registry->told_of_other_name = true;
        log_info("A request names the model '%.*s'. This server answers to every name with %s",
                 (int)MIN(name.length, SHOWN_NAME), name.data, entry->settings.name);
    }
    struct service *service = entry ? residency_acquire(registry, entry, wait, true, err) : NULL;
    pthread_mutex_unlock(&registry->lock);
    if (entry && !service && err->kind != ERROR_INTERRUPTED) {
        error_prefix(err, "cannot load %s", entry->settings.name);
        err->kind = ERROR_FAILED; /* the request is not at fault */
    }
    return service;
}

void registry_cancel(void *argument)
{
    struct registry_wait *wait = argument;
    pthread_mutex_lock(&wait->registry->lock);
    wait->cancelled = true;
    pthread_cond_broadcast(&wait->registry->changed);
    pthread_mutex_unlock(&wait->registry->lock);
}

static struct entry *lock_entry_of(struct registry *registry, const struct service *service)
{
    pthread_mutex_lock(&registry->lock);
    struct entry *entry = TAILQ_FIRST(&registry->entries);
    while (entry->service != service)
        entry = TAILQ_NEXT(entry, link);
    return entry;
}

void registry_release(struct registry *registry, struct service *service)
{
    residency_release(registry, lock_entry_of(registry, service));
    pthread_mutex_unlock(&registry->lock);
}

void registry_keep_alive(struct registry *registry, struct service *service, double seconds)
{
    lock_entry_of(registry, service)->keep_alive = seconds;
    pthread_mutex_unlock(&registry->lock);
}

static bool fetch(struct registry *registry, struct entry *entry, struct error *err)
{
    char *path = hub_resolve(entry->settings.source, err);
    bool fetched =
        path && ((!registry_shares(registry) && entry->settings.preload) || registry_read_facts(registry, entry, err));
    free(path);
    return fetched;
}

static bool preload(struct registry *registry, struct entry *entry, struct error *err)
{
    pthread_mutex_lock(&registry->lock);
    bool loaded = residency_acquire(registry, entry, NULL, false, err);
    if (loaded)
        residency_release(registry, entry);
    pthread_mutex_unlock(&registry->lock);
    if (!loaded && err->kind == ERROR_BUSY)
        log_info("%s will be loaded when it is asked for: %s", entry->settings.name, err->message);
    return loaded || err->kind == ERROR_BUSY;
}

static void note_failure(const struct registry *registry, const struct entry *entry, const struct error *err)
{
    if (registry->added > 1 || registry->options.find_downloaded)
        log_error("cannot load %s: %s", entry->settings.name, err->message);
}

bool registry_start(struct registry *registry, struct error *err)
{
    const char *keep_alive = registry->options.defaults.keep_alive;
    if (keep_alive && !duration_parse(str_from(keep_alive), &(double){0}, err))
        return false;
    int usable = 0;
    struct entry *entry;
    TAILQ_FOREACH (entry, &registry->entries, link) {
        bool fetched = fetch(registry, entry, err);
        entry->settings.preload &= fetched;
        usable += fetched;
        if (!fetched)
            note_failure(registry, entry, err);
    }
    scan_downloads(registry);
    int status = os_start_thread(&registry->keeper, residency_keep, registry);
    if (status)
        return failure(err, "cannot start a thread: %s", strerror(status));
    registry->started = true;
    TAILQ_FOREACH (entry, &registry->entries, link) {
        if (entry->settings.preload && !preload(registry, entry, err)) {
            note_failure(registry, entry, err);
            usable--;
        }
    }
    if (usable || !registry->added || registry->options.find_downloaded)
        return true;
    return registry->added > 1 && failure(err, "none of the %d models can be loaded", registry->added);
}

static struct model_status status_of(const struct registry *registry, const struct entry *entry)
{
    double idle = entry->users ? 0 : clock_seconds() - entry->last_used;
    return (struct model_status){
        .name = entry->settings.name,
        .settings = &entry->settings,
        .state = entry->state,
        .facts = entry->facts,
        .requests = entry->users + residency_waiting(registry, entry),
        .idle_seconds = entry->keep_alive < 0 ? -1 : MAX(entry->keep_alive - idle, 0),
        .loads = entry->loads,
        .failed_loads = entry->failed_loads,
    };
}

bool registry_unload(struct registry *registry, struct str name, struct model_status *status, struct error *err)
{
    struct entry *entry = lock_and_find(registry, name, err);
    if (entry)
        residency_dismiss(registry, entry);
    if (entry)
        *status = status_of(registry, entry);
    pthread_mutex_unlock(&registry->lock);
    return entry;
}

bool registry_failed(struct registry *registry, struct error *why)
{
    pthread_mutex_lock(&registry->lock);
    const struct entry *entry;
    TAILQ_FOREACH (entry, &registry->entries, link)
        if (entry->service && entry->service->engine && engine_failed(entry->service->engine, &registry->failure))
            registry->failed = true;
    bool failed = registry->failed;
    if (failed && why)
        *why = registry->failure;
    pthread_mutex_unlock(&registry->lock);
    return failed;
}

struct model_status *registry_list(struct registry *registry, size_t *count)
{
    scan_downloads(registry);
    struct model_status *list = xcalloc(1, sizeof *list);
    size_t capacity = 1;
    *count = 0;
    pthread_mutex_lock(&registry->lock);
    const struct entry *entry;
    TAILQ_FOREACH (entry, &registry->entries, link) {
        list = xgrow(list, &capacity, *count + 1, sizeof *list);
        if (is_listed(entry))
            list[(*count)++] = status_of(registry, entry);
    }
    pthread_mutex_unlock(&registry->lock);
    return list;
}

bool registry_find(struct registry *registry, struct str name, struct model_status *status, struct error *err)
{
    const struct entry *entry = lock_and_find(registry, name, err);
    if (entry)
        *status = status_of(registry, entry);
    pthread_mutex_unlock(&registry->lock);
    return entry;
}

void registry_visit(struct registry *registry, void (*visit)(struct service *const *, size_t count, void *context),
                    void *context)
{
    struct service **services = NULL;
    size_t count = 0, capacity = 0;
    pthread_mutex_lock(&registry->lock);
    const struct entry *entry;
    TAILQ_FOREACH (entry, &registry->entries, link) {
        services = xgrow(services, &capacity, count + 1, sizeof(struct service *));
        if (entry->service)
            services[count++] = entry->service;
    }
    registry->visitors++;
    pthread_mutex_unlock(&registry->lock);
    visit(services, count, context);
    free(services);
    pthread_mutex_lock(&registry->lock);
    if (!--registry->visitors)
        pthread_cond_signal(&registry->work);
    pthread_mutex_unlock(&registry->lock);
}
