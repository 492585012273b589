/* The time that the engine spends between two decode steps, in which a GPU would stand still. */
#include <stdio.h>

#include "base/clock.h"
#include "base/random.h"
#include "base/statistics.h"
#include "check/answer.h"
#include "support/fake_model.h"

enum { MAX_STREAMS = 16, PROMPT = 100, TOKENS = 2000 };

static struct backend_ops fake_ops;
static double awaited, gaps[2 * TOKENS];
static int gap_count;

static bool timed_submit(struct backend *backend, struct error *err)
{
    if (awaited && gap_count < 2 * TOKENS)
        gaps[gap_count++] = clock_seconds() - awaited;
    return fake_ops.submit(backend, err);
}

static bool timed_await(struct backend *backend, struct error *err)
{
    bool ran = fake_ops.await(backend, err);
    awaited = clock_seconds();
    return ran;
}

static bool keep_going(void *context, const struct sample_result *token)
{
    (void)context;
    (void)token;
    return true;
}

static void ignore_end(void *context, const struct generation_report *report)
{
    (void)context;
    (void)report;
}

static bool measure(struct model *model, int streams, struct error *err)
{
    struct engine_options options = {.context = PROMPT + TOKENS, .cache_memory = 16 << 20};
    struct engine *engine = engine_start(model, &options, err);
    if (!engine)
        return false;
    awaited = gap_count = 0;
    int32_t tokens[PROMPT];
    struct generation_request request = plain_request(tokens, PROMPT, TOKENS);
    request.callbacks = &(struct generation_callbacks){.on_token = keep_going, .on_end = ignore_end};
    bool submitted = true;
    for (int i = 0; i < streams && submitted; i++) {
        random_fill(&(struct random){(uint64_t)i}, tokens, PROMPT, FAKE_VOCABULARY);
        submitted = engine_submit(engine, &request, err) != 0;
    }
    engine_await_rest(engine);
    engine_stop(engine);
    printf("{\"streams\": %d, \"median_us\": %.2f, \"p99_us\": %.2f}\n", streams, 1e6 * quantile(gaps, gap_count, 0.5),
           1e6 * quantile(gaps, gap_count, 0.99));
    return submitted;
}

int main(void)
{
    struct model *model = fake_model_new((struct fake_options){.device = true});
    struct backend_ops timed_ops = fake_ops = *model->backend->ops;
    timed_ops.submit = timed_submit;
    timed_ops.await = timed_await;
    model->backend->ops = &timed_ops;
    struct error err;
    bool measured = measure(model, 1, &err) && measure(model, MAX_STREAMS, &err);
    if (!measured)
        fprintf(stderr, "%s\n", err.message);
    fake_model_free(model);
    return !measured;
}
