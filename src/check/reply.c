#include "check/reply.h"

#include <limits.h>
#include <stdlib.h>
#include <time.h>

#include "base/alloc.h"
#include "base/clock.h"

struct generation_request plain_request(const int32_t *tokens, int token_count, int max_tokens)
{
    return (struct generation_request){.tokens = tokens,
                                       .token_count = token_count,
                                       .max_tokens = max_tokens,
                                       .sampling.top_p = 1,
                                       .penalties.repetition = 1};
}

static bool on_token(void *context, const struct sample_result *token)
{
    struct reply *reply = context;
    pthread_mutex_lock(&reply->mutex);
    reply->times[reply->count] = clock_seconds();
    reply->tokens[reply->count++] = *token;
    if (reply->count == reply->hold_at)
        engine_hold(reply->engine, reply->id, true);
    pthread_cond_broadcast(&reply->changed);
    pthread_mutex_unlock(&reply->mutex);
    return true;
}

static void on_end(void *context, const struct generation_report *report)
{
    struct reply *reply = context;
    pthread_mutex_lock(&reply->mutex);
    reply->report = *report;
    reply->ended = true;
    pthread_cond_broadcast(&reply->changed);
    pthread_mutex_unlock(&reply->mutex);
}

struct reply *reply_start(struct engine *engine, struct generation_request request, int hold_at, struct error *err)
{
    static const struct generation_callbacks callbacks = {.on_token = on_token, .on_end = on_end};
    struct reply *reply = xcalloc(1, sizeof *reply);
    *reply = (struct reply){.engine = engine, .hold_at = hold_at};
    reply->tokens = xcalloc(request.max_tokens, sizeof *reply->tokens);
    reply->times = xcalloc(request.max_tokens, sizeof *reply->times);
    pthread_mutex_init(&reply->mutex, NULL);
    pthread_cond_init(&reply->changed, NULL);
    request.callbacks = &callbacks;
    request.context = reply;
    pthread_mutex_lock(&reply->mutex);
    uint64_t id = reply->id = engine_submit(engine, &request, err);
    reply->ended = !id;
    pthread_mutex_unlock(&reply->mutex);
    if (id)
        return reply;
    reply_free(reply);
    return NULL;
}

static bool await(struct reply *reply, int count)
{
    pthread_mutex_lock(&reply->mutex);
    while (reply->count < count && !reply->ended)
        pthread_cond_wait(&reply->changed, &reply->mutex);
    bool ended = reply->ended;
    pthread_mutex_unlock(&reply->mutex);
    return ended;
}

void reply_await_tokens(struct reply *reply, int count)
{
    await(reply, count);
}

bool reply_await(struct reply *reply, struct error *err)
{
    await(reply, INT_MAX);
    if (reply->report.end == GENERATION_FAILED)
        *err = reply->report.error;
    return reply->report.end != GENERATION_FAILED;
}

void reply_free(struct reply *reply)
{
    if (!await(reply, 0)) {
        engine_cancel(reply->engine, reply->id);
        await(reply, INT_MAX);
    }
    pthread_mutex_destroy(&reply->mutex);
    pthread_cond_destroy(&reply->changed);
    free(reply->tokens);
    free(reply->times);
    free(reply);
}

void engine_await_rest(struct engine *engine)
{
    for (struct engine_stats stats; stats = engine_stats(engine), stats.idle_prompts || stats.cache.writing;)
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
}
