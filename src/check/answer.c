#include "check/answer.h"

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
    struct answer *answer = context;
    pthread_mutex_lock(&answer->mutex);
    answer->times[answer->count] = clock_seconds();
    answer->tokens[answer->count++] = *token;
    if (answer->count == answer->hold_at)
        engine_hold(answer->engine, answer->id, true);
    pthread_cond_broadcast(&answer->changed);
    pthread_mutex_unlock(&answer->mutex);
    return true;
}

static void on_end(void *context, const struct generation_report *report)
{
    struct answer *answer = context;
    pthread_mutex_lock(&answer->mutex);
    answer->report = *report;
    answer->ended = true;
    pthread_cond_broadcast(&answer->changed);
    pthread_mutex_unlock(&answer->mutex);
}

struct answer *answer_start(struct engine *engine, struct generation_request request, int hold_at, struct error *err)
{
    static const struct generation_callbacks callbacks = {.on_token = on_token, .on_end = on_end};
    struct answer *answer = xcalloc(1, sizeof *answer);
    *answer = (struct answer){.engine = engine, .hold_at = hold_at};
    answer->tokens = xcalloc(request.max_tokens, sizeof *answer->tokens);
    answer->times = xcalloc(request.max_tokens, sizeof *answer->times);
    pthread_mutex_init(&answer->mutex, NULL);
    pthread_cond_init(&answer->changed, NULL);
    request.callbacks = &callbacks;
    request.context = answer;
    pthread_mutex_lock(&answer->mutex);
    uint64_t id = answer->id = engine_submit(engine, &request, err);
    answer->ended = !id;
    pthread_mutex_unlock(&answer->mutex);
    if (id)
        return answer;
    answer_free(answer);
    return NULL;
}

static bool await(struct answer *answer, int count)
{
    pthread_mutex_lock(&answer->mutex);
    while (answer->count < count && !answer->ended)
        pthread_cond_wait(&answer->changed, &answer->mutex);
    bool ended = answer->ended;
    pthread_mutex_unlock(&answer->mutex);
    return ended;
}

void answer_await_tokens(struct answer *answer, int count)
{
    await(answer, count);
}

bool answer_await(struct answer *answer, struct error *err)
{
    await(answer, INT_MAX);
    if (answer->report.end == GENERATION_FAILED)
        *err = answer->report.error;
    return answer->report.end != GENERATION_FAILED;
}

void answer_free(struct answer *answer)
{
    if (!await(answer, 0)) {
        engine_cancel(answer->engine, answer->id);
        await(answer, INT_MAX);
    }
    pthread_mutex_destroy(&answer->mutex);
    pthread_cond_destroy(&answer->changed);
    free(answer->tokens);
    free(answer->times);
    free(answer);
}

static bool is_at_rest(struct engine_stats stats)
{
    return !stats.running && !stats.waiting && !stats.idle_prompts && !stats.cache.writing;
}

void engine_await_rest(struct engine *engine)
{
    while (!is_at_rest(engine_stats(engine)))
        nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
}
