/* Decodes fixed replies through the real engine, with drafts and without, and prints a JSON object for each workload.
 *
 * Every decode step runs in full, and then its tokens are replaced by the script's. So a model of noise costs what a
 * real one does, and drafts fare as they would on a real reply. Prompts are not computed, since nothing depends on
 * them. A model's own drafter is scripted too, so that it is always right: that measures its cost, and not its gain. */
#include <stdio.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/json.h"
#include "check/answer.h"
#include "cli/command.h"

enum { MAX_REQUESTS = 8, UNTIMED = 3, CONTEXT = 16384 }; /* the first tokens pay for touching fresh memory */

struct script {
    int32_t tokens[CONTEXT];
    int prompt, length;
};

struct bench {
    struct model *model;
    struct draft_options drafts;
    int requests, first, generate, plain_tokens;
};

struct run {
    double seconds;
    uint64_t tokens, steps, drafted, accepted;
};

static struct script scripts[MAX_REQUESTS]; /* a request's seed is its index */
static struct backend_ops real_ops;
static struct step *current;
static bool skipping;

static void scripted_encode(struct backend *backend, struct step *step, struct layer *const *layers, int count)
{
    current = step;
    skipping = step->rows[step->row_count - 1].role == ROW_PROMPT;
    if (!skipping)
        real_ops.encode(backend, step, layers, count);
}

static bool scripted_submit(struct backend *backend, struct error *err)
{
    return skipping || real_ops.submit(backend, err);
}

static bool scripted_await(struct backend *backend, struct error *err)
{
    if (!skipping && !real_ops.await(backend, err))
        return false;
    const struct step_span *span = current->spans;
    int first_row = 0;
    for (struct step_output *output = current->outputs; output < current->outputs + current->output_count; output++) {
        while (output->row >= first_row + span->row_count)
            first_row += span++->row_count;
        int position = span->position + output->row - first_row;
        output->result.chosen.token = scripts[output->sample.sampling.seed].tokens[position + 1];
    }
    return true;
}

static void append_ids(struct script *script, struct json_object *ids, size_t most)
{
    size_t count = json_object_is_type(ids, json_type_array) ? MIN(json_object_array_length(ids), most) : 0;
    for (size_t i = 0; i < count && script->length < CONTEXT; i++)
        script->tokens[script->length++] = json_object_get_int(json_object_array_get_idx(ids, i));
}

static bool read_scripts(const struct bench *bench, struct json_object *list, struct error *err)
{
    size_t count = json_object_is_type(list, json_type_array) ? json_object_array_length(list) : 0;
    for (int i = 0; i < bench->requests; i++) {
        struct json_object *item = count ? json_object_array_get_idx(list, (size_t)(bench->first + i) % count) : NULL;
        scripts[i].length = 0;
        append_ids(&scripts[i], json_get(item, "prompt"), CONTEXT);
        scripts[i].prompt = scripts[i].length;
        append_ids(&scripts[i], json_get(item, "reply"), (size_t)bench->generate + UNTIMED);
        if (scripts[i].length <= scripts[i].prompt + UNTIMED)
            return failure(err, "a script is missing, or its reply is too short");
    }
    return true;
}

static bool time_answers(struct engine *engine, struct answer **answers, int count, struct run *run, struct error *err)
{
    for (int i = 0; i < count; i++) {
        answer_await_tokens(answers[i], 1);
        engine_hold(engine, answers[i]->id, false);
    }
    answer_await_tokens(answers[count - 1], UNTIMED);
    struct engine_stats before = engine_stats(engine);
    for (int i = 0; i < count; i++)
        if (!answer_await(answers[i], err))
            return false;
    struct engine_stats after = engine_stats(engine);
    *run = (struct run){after.busy_seconds - before.busy_seconds, after.generated_tokens - before.generated_tokens,
                        after.steps - before.steps, after.drafted_tokens - before.drafted_tokens,
                        after.accepted_tokens - before.accepted_tokens};
    return true;
}

/* All prompts are read before any reply goes on. */
static bool play(const struct bench *bench, struct draft_options drafts, int limit, struct run *run, struct error *err)
{
    struct engine_options options = {
        .context = MIN(CONTEXT, bench->model->max_context), .parallel = bench->requests, .drafts = drafts};
    struct engine *engine = engine_start(bench->model, &options, err);
    if (!engine)
        return false;
    struct answer *answers[MAX_REQUESTS] = {0};
    int count = 0;
    for (; count < bench->requests; count++) {
        const struct script *script = &scripts[count];
        struct generation_request request =
            plain_request(script->tokens, script->prompt, MIN(script->length - script->prompt, limit + UNTIMED));
        request.sampling.seed = (uint64_t)count;
        if (!(answers[count] = answer_start(engine, request, 1, err)))
            break;
        answer_await_tokens(answers[count], 1);
    }
    bool played = count == bench->requests && time_answers(engine, answers, count, run, err);
    for (int i = 0; i < count; i++)
        answer_free(answers[i]);
    engine_stop(engine);
    return played;
}

/* Plain decoding is timed before and after, and is as fast on any text. */
static bool compare(const struct bench *bench, const char *name, struct error *err)
{
    struct draft_options off = {.method = DRAFT_OFF};
    struct run before, drafted, after;
    if (!play(bench, off, bench->plain_tokens, &before, err) ||
        !play(bench, bench->drafts, bench->generate, &drafted, err) ||
        !play(bench, off, bench->plain_tokens, &after, err))
        return false;
    double plain_seconds = before.seconds + after.seconds, tps = (double)drafted.tokens / drafted.seconds;
    double plain_tps = (double)(before.tokens + after.tokens) / plain_seconds;
    double plain_step = plain_seconds / (double)(before.steps + after.steps);
    printf(
        "{\"workload\": \"%s\", \"requests\": %d, \"tokens\": %d, \"drafted\": %d, \"accepted\": %d, "
        "\"tokens_a_step\": %.2f, \"step_over_plain\": %.3f, \"plain_tps\": %.2f, \"tps\": %.2f, \"speed_up\": %.3f}\n",
        name, bench->requests, (int)drafted.tokens, (int)drafted.drafted, (int)drafted.accepted,
        (double)drafted.tokens / (double)(drafted.tokens - drafted.accepted),
        drafted.seconds / (double)drafted.steps / plain_step, plain_tps, tps, tps / plain_tps);
    fflush(stdout);
    return true;
}

static bool compare_all(struct bench *bench, struct json_object *workloads, const char *only, struct error *err)
{
    static struct backend_ops scripted_ops;
    scripted_ops = real_ops = *bench->model->backend->ops;
    scripted_ops.encode = scripted_encode;
    scripted_ops.submit = scripted_submit;
    scripted_ops.await = scripted_await;
    bench->model->backend->ops = &scripted_ops;
    if (only)
        return read_scripts(bench, json_get(workloads, only), err) && compare(bench, only, err);
    json_object_object_foreach(workloads, name, list)
    {
        if (!read_scripts(bench, list, err) || !compare(bench, name, err))
            return false;
    }
    return true;
}

int main(int argc, char **argv)
{
    static const struct command command = {"draft_replay", "MODEL SCRIPTS", "Time drafts on fixed replies", NULL};
    struct bench bench = {.requests = 1, .generate = 256, .plain_tokens = 16};
    const char *only = NULL;
    const struct flag flags[] = {
        {"workload", FLAG_TEXT, &only, "NAME", "play this one alone", 0, 0},
        {"requests", FLAG_INT, &bench.requests, "N", "scripts played at once", 1, MAX_REQUESTS},
        {"first", FLAG_INT, &bench.first, "N", "the first script to play", 0, MAX_REQUESTS},
        {"generate", FLAG_INT, &bench.generate, "N", "the most tokens of a reply", 2, CONTEXT},
        {"plain-tokens", FLAG_INT, &bench.plain_tokens, "N", "tokens to time without drafts, twice", 2, CONTEXT},
        {0},
    };
    struct model_flags model = {.drafts.method = DRAFT_LOOKUP};
    struct arguments arguments = {.flags = flags, .model = &model, .min_operands = 2, .max_operands = 2};
    struct error err = {0};
    struct json_object *workloads = NULL;
    if (arguments_parse(&arguments, &command, argc - 1, argv + 1, &err))
        workloads = json_read_file(arguments.operands[1], &err);
    model.options.mtp = drafts_want_mtp(model.drafts);
    bench.drafts = model.drafts;
    bench.model = workloads ? model_load(arguments.operands[0], &model.options, &err) : NULL;
    bool measured = bench.model && compare_all(&bench, workloads, only, &err);
    model_free(bench.model);
    json_object_put(workloads);
    if (!measured)
        fprintf(stderr, "%s\n", err.message);
    return !measured;
}
