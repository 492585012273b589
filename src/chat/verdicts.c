#include "chat/verdicts.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/alloc.h"

enum { YES, NO, ANSWERS };

struct tally {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    int ended;
};

struct verdict {
    const int32_t *answers;
    float logprobs[ANSWERS]; /* NaN until known */
    bool failed;
    struct error error;
    struct tally *tally;
};

bool service_gives_verdicts(const struct service *service)
{
    return !service->model->pooling && !strcmp(service->model->family, "qwen3") &&
           (strcasestr(service->path, "qwen3-reranker") || strcasestr(service->name, "qwen3-reranker"));
}

static bool on_token(void *context, const struct sample_result *token)
{
    struct verdict *verdict = context;
    for (int rank = -1; rank < MAX_TOP_LOGPROBS; rank++) {
        struct token_logprob entry = rank < 0 ? token->chosen : token->top[rank];
        for (int answer = 0; answer < ANSWERS; answer++)
            if (entry.token == verdict->answers[answer])
                verdict->logprobs[answer] = entry.logprob;
    }
    return false;
}

static void on_end(void *context, const struct generation_report *report)
{
    struct verdict *verdict = context;
    verdict->failed = report->end == GENERATION_FAILED;
    verdict->error = report->error;
    struct tally *tally = verdict->tally;
    pthread_mutex_lock(&tally->lock);
    tally->ended++;
    pthread_cond_signal(&tally->changed);
    pthread_mutex_unlock(&tally->lock);
}

/* Forces this answer on each input that lacks its log-probability. The other is nearly always among the likeliest. */
static bool ask(struct engine *engine, const struct pooled_input *inputs, struct verdict *verdicts, size_t count,
                int answer, struct error *err)
{
    static const struct generation_callbacks callbacks = {.on_token = on_token, .on_end = on_end};
    struct tally tally = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, .ended = 0};
    bool ok = true;
    int running = 0;
    for (size_t i = 0; ok && i < count; i++) {
        struct generation_request request = {
            .tokens = inputs[i].tokens,
            .token_count = inputs[i].token_count,
            .max_tokens = 1,
            .sampling.top_p = 1,
            .penalties.repetition = 1,
            .biases = &(struct logit_bias){verdicts[i].answers[answer], 1e6f},
            .bias_count = 1,
            .logprobs = true,
            .top_logprobs = MAX_TOP_LOGPROBS,
            .callbacks = &callbacks,
            .context = &verdicts[i],
        };
        verdicts[i].tally = &tally;
        if (isnan(verdicts[i].logprobs[answer]))
            running += ok = engine_submit(engine, &request, err);
    }
    pthread_mutex_lock(&tally.lock);
    while (tally.ended < running)
        pthread_cond_wait(&tally.changed, &tally.lock);
    pthread_mutex_unlock(&tally.lock);
    pthread_cond_destroy(&tally.changed);
    pthread_mutex_destroy(&tally.lock);
    for (size_t i = 0; ok && i < count; i++)
        if (!(ok = !verdicts[i].failed))
            *err = verdicts[i].error;
    return ok;
}

static bool find_answer(const struct tokenizer *tokenizer, struct str word, int32_t *id, struct error *err)
{
    struct token_list tokens = {0};
    bool ok = tokenizer_encode(tokenizer, word, &tokens, err) &&
              (tokens.count == 1 || failure(err, "this reranker has no token for \"%s\"", word.data));
    *id = ok ? tokens.ids[0] : NO_TOKEN;
    free(tokens.ids);
    return ok;
}

bool run_verdicts(struct service *service, const struct pooled_input *inputs, size_t count, float *results,
                  const atomic_bool *cancelled, struct error *err)
{
    int32_t answers[ANSWERS];
    bool ok = find_answer(service->text->tokenizer, STR("yes"), &answers[YES], err) &&
              find_answer(service->text->tokenizer, STR("no"), &answers[NO], err);
    size_t parallel = (size_t)engine_stats(service->engine).parallel;
    struct verdict *verdicts = xcalloc(parallel, sizeof *verdicts);
    for (size_t first = 0; ok && first < count; first += parallel) {
        size_t asked = MIN(parallel, count - first);
        for (size_t i = 0; i < asked; i++)
            verdicts[i] = (struct verdict){answers, .logprobs = {NAN, NAN}};
        ok = (!(cancelled && *cancelled) || failure_as(err, ERROR_INTERRUPTED, "cancelled")) &&
             ask(service->engine, inputs + first, verdicts, asked, YES, err) &&
             ask(service->engine, inputs + first, verdicts, asked, NO, err);
        for (size_t i = 0; i < asked; i++)
            results[first + i] = verdicts[i].logprobs[YES] - verdicts[i].logprobs[NO];
    }
    free(verdicts);
    return ok;
}
