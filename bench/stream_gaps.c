/* How a long prompt and a stream that share the engine slow each other down. Prints one JSON object. */
#include <stdio.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/random.h"
#include "base/statistics.h"
#include "cache/disk_folder.h"
#include "check/answer.h"
#include "cli/command.h"

enum { STREAM_PROMPT = 32, SOLO_TOKENS = 48, STREAM_TOKENS = 8000 };

struct bench {
    struct engine *engine;
    struct random random;
    int vocabulary;
    struct error *err;
};

struct gaps {
    int count;
    double median, p99, longest;
};

static struct answer *start(struct bench *bench, int length, int max_tokens)
{
    int32_t *tokens = xcalloc(length, sizeof *tokens);
    random_fill(&bench->random, tokens, length, bench->vocabulary);
    struct answer *reply = answer_start(bench->engine, plain_request(tokens, length, max_tokens), 0, bench->err);
    free(tokens);
    return reply;
}

/* Of the gaps that overlap the time from `begin` to `end`. */
static struct gaps gaps_of(const struct answer *stream, double begin, double end)
{
    double *values = xcalloc(stream->count, sizeof *values);
    int count = 0;
    for (int i = 1; i < stream->count; i++)
        if (stream->times[i] > begin && stream->times[i - 1] < end)
            values[count++] = stream->times[i] - stream->times[i - 1];
    struct gaps gaps = {count, quantile(values, count, 0.5), quantile(values, count, 0.99), quantile(values, count, 1)};
    free(values);
    return gaps;
}

struct reading {
    double begin, end;
};

static bool read_prompt(struct bench *bench, int length, struct reading *reading)
{
    struct answer *reply = start(bench, length, 1);
    if (!reply)
        return false;
    bool read = answer_await(reply, bench->err);
    *reading = (struct reading){reply->times[0] - reply->report.first_token_seconds, reply->times[0]};
    answer_free(reply);
    return read;
}

static bool read_beside_stream(struct bench *bench, int length, struct reading *reading, struct gaps *solo,
                               struct gaps *shared)
{
    struct answer *stream = start(bench, STREAM_PROMPT, STREAM_TOKENS);
    if (!stream)
        return false;
    answer_await_tokens(stream, SOLO_TOKENS);
    bool read = read_prompt(bench, length, reading);
    engine_cancel(bench->engine, stream->id);
    read = answer_await(stream, bench->err) && read;
    if (read && stream->count == STREAM_TOKENS)
        read = failure(bench->err, "the stream ended before the prompt was read");
    if (read) {
        *solo = gaps_of(stream, 0, stream->times[SOLO_TOKENS - 1]);
        *shared = gaps_of(stream, reading->begin, reading->end);
    }
    answer_free(stream);
    engine_await_rest(bench->engine);
    return read;
}

static bool measure(struct bench *bench, int length)
{
    struct reading alone, beside;
    struct gaps solo, shared;
    if (!read_beside_stream(bench, length / 8 + 1, &beside, &solo, &shared) || !read_prompt(bench, length, &alone))
        return false;
    engine_await_rest(bench->engine);
    if (!read_beside_stream(bench, length, &beside, &solo, &shared))
        return false;
    double alone_tps = length / (alone.end - alone.begin), beside_tps = length / (beside.end - beside.begin);
    printf("{\"prompt\": %d, \"solo_prompt_tps\": %.1f, \"shared_prompt_tps\": %.1f, \"prompt_keeps\": %.3f, "
           "\"solo_gap_ms\": %.2f, \"gaps\": %d, \"median_gap_ms\": %.2f, \"p99_gap_ms\": %.2f, "
           "\"longest_gap_ms\": %.2f, \"p99_over_solo\": %.2f}\n",
           length, alone_tps, beside_tps, beside_tps / alone_tps, 1e3 * solo.median, shared.count, 1e3 * shared.median,
           1e3 * shared.p99, 1e3 * shared.longest, shared.p99 / solo.median);
    return true;
}

/* With the cache as a server has it, so that checkpoints and writes to disk are part of the cost. */
static bool measure_model(struct model *model, int length, struct error *err)
{
    char *folder = folder_make_temporary(err);
    if (!folder)
        return false;
    struct engine_options options = {.context = MAX(length + 1, STREAM_PROMPT + STREAM_TOKENS),
                                     .cache_memory = ENGINE_SIZE_AUTO,
                                     .cache_disk = ENGINE_SIZE_AUTO,
                                     .cache_dir = folder,
                                     .drafts.method = DRAFT_OFF};
    struct bench bench = {engine_start(model, &options, err), {1}, model->vocabulary, err};
    bool measured = bench.engine && measure(&bench, length);
    if (bench.engine)
        engine_stop(bench.engine);
    folder_delete(folder);
    free(folder);
    return measured;
}

int main(int argc, char **argv)
{
    static const struct command command = {"stream_gaps", "MODEL", "Time a stream beside a long prompt", NULL};
    int length = 2000;
    const struct flag flags[] = {{"prompt", FLAG_INT, &length, "N", "the long prompt's tokens", 1, 1 << 20}, {0}};
    struct model_flags model_flags = {0};
    struct arguments arguments = {.flags = flags, .model = &model_flags, .min_operands = 1, .max_operands = 1};
    struct error err = {0};
    struct model *model = NULL;
    if (arguments_parse(&arguments, &command, argc - 1, argv + 1, &err))
        model = model_load(arguments.operands[0], &model_flags.options, &err);
    bool measured = model && measure_model(model, length, &err);
    if (model)
        model_free(model);
    if (!measured)
        fprintf(stderr, "%s\n", err.message);
    return !measured;
}
