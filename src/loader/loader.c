#include "loader/loader.h"

#include <stdlib.h>
#include <time.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/log.h"
#include "base/os.h"
#include "chat/model_defaults.h"
#include "hub/hub.h"
#include "loader/model_name.h"
#include "loader/sight.h"

struct text_job {
    struct service *service;
    const char *model;
    const struct text_settings *settings;
    bool done;
    struct error error;
};

static bool apply_modelfile(struct service *service, const char *model, struct error *err)
{
    struct json_object *modelfile;
    if (!hub_read_modelfile(model, &modelfile, err))
        return false;
    model_text_apply_modelfile(service->text, modelfile);
    json_object_put(modelfile);
    return true;
}

/* Another vocabulary would change no reply, but every guess would be wrong. Added tokens may differ. */
static bool check_draft_vocabulary(const struct tokenizer *own, const char *drafter, struct error *err)
{
    struct tokenizer *other = tokenizer_open(drafter, err);
    bool same = other;
    for (int32_t id = 0; same && id < MIN(tokenizer_size(own), tokenizer_size(other)); id++) {
        struct str mine = tokenizer_bytes(own, id), theirs = tokenizer_bytes(other, id);
        if (!str_equal(mine, theirs) && mine.length && theirs.length && tokenizer_find_added(own, mine) == NO_TOKEN)
            same = failure(err, "its token %d is not the model's, but the two must share a vocabulary", id);
    }
    if (other)
        tokenizer_close(other);
    if (!same)
        error_prefix(err, "the drafter %s", drafter);
    return same;
}

static void *open_text(void *argument)
{
    struct text_job *job = argument;
    struct service *service = job->service;
    job->done = service_open_text(service, job->settings->chat_template, &job->error) &&
                apply_modelfile(service, job->model, &job->error);
    if (job->done) {
        model_defaults_override(service->text, job->settings->parameters);
        service->thinking = job->settings->thinking;
        service->effort = job->settings->effort;
    }
    return NULL;
}

struct model_options loader_model_options(const struct loader_options *options)
{
    struct model_options model = options->model;
    model.context = options->engine.context;
    model.may_pool = true;
    model.mtp = drafts_want_mtp(options->engine.drafts);
    model.keep_quantized |= options->engine.cache_disk != 0;
    model.cache_dir = model.backend.cache_dir = options->engine.cache_dir;
    model.backend.keeps_kernels = model.keep_quantized;
    return model;
}

/* A large tokenizer takes as long to parse as small weights take to load, so the two run side by side. */
static bool load(struct service *service, const char *model, const struct loader_options *options, bool sees,
                 struct error *err)
{
    struct model_options model_options = loader_model_options(options);
    model_options.backend.shared |= sees;
    struct text_job job = {.service = service, .model = model, .settings = &options->text};
    pthread_t thread;
    int status = os_start_thread(&thread, open_text, &job);
    if (status)
        return failure(err, "cannot start a thread: %s", strerror(status));
    service->model = model_load(service->path, &model_options, err);
    pthread_join(thread, NULL);
    if (service->model && !job.done)
        *err = job.error;
    return service->model && job.done &&
           (!service->model->draft_model ||
            check_draft_vocabulary(service->text->tokenizer, model_options.drafter, err));
}

static bool load_with_sight(struct service *service, const char *model, const struct loader_options *options,
                            struct error *err)
{
    struct tower *tower;
    if (!sight_read(model, service->path, &options->vision, true, &tower, err))
        return false;
    bool loaded = load(service, model, options, tower, err);
    if (loaded && tower && !service->model->pooling)
        return sight_open(service, tower, options, err);
    tower_free(tower);
    return loaded;
}

/* Settings that fit only without the tower go on working. */
static void start_engine(struct service *service, const struct loader_options *options, struct error *err)
{
    struct engine_options engine = options->engine;
    engine.vision = service->vision;
    service->engine = engine_start(service->model, &engine, err);
    if (service->engine || !service->vision || options->vision.projector)
        return;
    struct error why = *err;
    sight_close(service);
    if ((service->engine = engine_start(service->model, &options->engine, err)))
        log_warning("the model will not see images: with its vision tower, %s", why.message);
}

struct service *loader_open(const char *model, const struct loader_options *options, struct error *err)
{
    struct service *service = service_new();
    service->path = options->offline ? hub_find(model, err) : hub_resolve(model, err);
    if (service->path && load_with_sight(service, model, options, err))
        start_engine(service, options, err);
    if (!service->engine) {
        loader_close(service);
        return NULL;
    }
    service->name = options->name ? xstrdup(options->name) : model_name_of(model);
    if (!task_check(service->model->task, TASK_GENERATE, &service->why_no_chat)) {
        prompt_renderer_free(service->renderer);
        service->renderer = NULL;
    }
    service->opened = time(NULL);
    service->context = engine_context(service->engine);
    tokenizer_set_context(service->text->tokenizer, service->context);
    return service;
}

struct service *loader_open_text(const char *model, const struct loader_options *options, struct error *err)
{
    struct text_job job = {.service = service_new(), .model = model, .settings = &options->text};
    job.service->path = hub_find(model, &job.error);
    if (job.service->path)
        open_text(&job);
    if (job.done)
        return job.service;
    *err = job.error;
    loader_close(job.service);
    return NULL;
}

void loader_close(struct service *service)
{
    if (service->engine)
        engine_stop(service->engine);
    sight_close(service);
    if (service->model)
        model_free(service->model);
    service_free(service);
}
