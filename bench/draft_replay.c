/* Decodes fixed replies through the real engine, with drafts and without, and prints a JSON object for each workload.
 *
 * Every decode step runs in full, and then its tokens are replaced by the script's. So a model of noise costs what a
 * real one does, and drafts fare as they would on a real reply. Prompts are not computed, since nothing depends on
 * them. A model's own drafter is scripted too, so that it is always right: that measures its cost, and not its gain.
 * Or a script has `ranks`, from draft_trees.py, and the drafter is right where the recorded one was.
 *
 * The two engines take turns, the one that is behind going next. So both meet the same changes in a machine's speed. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/json.h"
#include "base/statistics.h"
#include "check/answer.h"
#include "cli/command.h"

enum { MAX_REQUESTS = 8, CONTEXT = 16384 };
enum { PLAIN, DRAFTING, PLAYERS };

#define SHORTEST_TURN 0.1 /* seconds; the other's threads take a millisecond to fall asleep */

struct script {
    int32_t tokens[CONTEXT];
    int prompt, length;
    uint8_t ranks[CONTEXT]
                 [MAX_QUEUED_STEPS]; /* of the right token, by the position where a draft starts and its depth */
};

/* One playing of a workload. */
struct run {
    struct engine *engine;
    uint64_t ids[MAX_REQUESTS];
    int started, ended, tokens, timed_tokens;
    double seconds, last_token, turn_start;
    double cycles[CONTEXT], last_cycle; /* from the end of one step of the model to the next, with any drafting */
    int cycle_count;
};

struct player {
    struct backend_ops ops; /* first, so that a back end leads to its player */
    struct model *model;
    struct draft_options drafts;
    struct step *steps[MAX_QUEUED_STEPS + 1]; /* those that have been encoded together */
    int encoded, awaited;
    bool skipping, drafting;
    int depth; /* of the next drafting step */
    struct run run;
};

struct bench {
    int requests, first, generate, untimed;
    bool against_chains;
    struct player players[PLAYERS], *turn;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    bool failed;
    struct error error;
};

struct reply {
    struct bench *bench;
    struct player *player, *other;
    int index;
    bool started;
};

static struct script scripts[MAX_REQUESTS]; /* a request's seed is its index */
static struct backend_ops real_ops;

static struct player *player_of(const struct backend *backend)
{
    return (struct player *)backend->ops;
}

static void scripted_encode(struct backend *backend, struct step *step, enum program_id program)
{
    struct player *player = player_of(backend);
    player->steps[player->encoded++] = step;
    player->drafting = program == PROGRAM_DRAFT;
    player->skipping = step->rows[step->row_count - 1].role == ROW_PROMPT;
    if (!player->skipping)
        real_ops.encode(backend, step, program);
}

static bool scripted_submit(struct backend *backend, struct error *err)
{
    return player_of(backend)->skipping || real_ops.submit(backend, err);
}

static void end_cycle(struct run *run)
{
    double now = clock_seconds();
    if (run->last_cycle && run->cycle_count < CONTEXT)
        run->cycles[run->cycle_count++] = now - run->last_cycle;
    run->last_cycle = now;
}

static void follow_script(struct step_output *output, int position, int depth)
{
    const struct script *script = &scripts[output->sample.sampling.seed];
    int32_t right = script->tokens[position + 1];
    int rank = depth < 0 ? 0 : script->ranks[position - depth][depth];
    output->result.chosen.token = rank ? !right : right;
    for (int i = 0; i < output->sample.runners_up; i++)
        output->result.top[i].token = rank == 1 + i ? right : !right;
}

static bool scripted_await(struct backend *backend, struct error *err)
{
    struct player *player = player_of(backend);
    if (!player->skipping && !real_ops.await(backend, err))
        return false;
    const struct step *step = player->steps[player->awaited++];
    if (!step->queued)
        player->encoded = player->awaited = 0;
    if (!step->queued && !player->drafting && !player->skipping)
        end_cycle(&player->run);
    bool guesses = step->queued || player->drafting;
    const struct step_span *span = step->spans;
    int first_row = 0;
    for (struct step_output *output = step->outputs; output < step->outputs + step->output_count; output++) {
        while (output->row >= first_row + span->row_count)
            first_row += span++->row_count;
        follow_script(output, span->position + output->row - first_row, guesses ? player->depth : -1);
    }
    player->depth = guesses ? player->depth + 1 : 0;
    return true;
}

static void append_ids(struct script *script, struct json_object *ids, size_t most)
{
    size_t count = json_object_is_type(ids, json_type_array) ? MIN(json_object_array_length(ids), most) : 0;
    for (size_t i = 0; i < count && script->length < CONTEXT; i++)
        script->tokens[script->length++] = json_object_get_int(json_object_array_get_idx(ids, i));
}

static void read_ranks(struct script *script, struct json_object *paths)
{
    memset(script->ranks, 0, sizeof script->ranks);
    size_t count = json_object_is_type(paths, json_type_array) ? json_object_array_length(paths) : 0;
    for (size_t i = 0; i < MIN(count, (size_t)(script->length - script->prompt)); i++) {
        struct json_object *path = json_object_array_get_idx(paths, i);
        size_t known = json_object_is_type(path, json_type_array) ? json_object_array_length(path) : 0;
        for (size_t depth = 0; depth < MAX_QUEUED_STEPS; depth++)
            script->ranks[(size_t)script->prompt + i][depth] =
                depth < known ? (uint8_t)MIN(json_object_get_int(json_object_array_get_idx(path, depth)), UINT8_MAX)
                              : UINT8_MAX;
    }
}

static bool read_scripts(const struct bench *bench, struct json_object *list, struct error *err)
{
    size_t count = json_object_is_type(list, json_type_array) ? json_object_array_length(list) : 0;
    for (int i = 0; i < bench->requests; i++) {
        struct json_object *item = count ? json_object_array_get_idx(list, (size_t)(bench->first + i) % count) : NULL;
        scripts[i].length = 0;
        append_ids(&scripts[i], json_get(item, "prompt"), CONTEXT);
        scripts[i].prompt = scripts[i].length;
        append_ids(&scripts[i], json_get(item, "reply"), (size_t)bench->generate + (size_t)bench->untimed + 1);
        if (scripts[i].length <= scripts[i].prompt + bench->untimed + 1)
            return failure(err, "a script is missing, or its reply is too short");
        read_ranks(&scripts[i], json_get(item, "ranks"));
    }
    return true;
}

static void give_turn(struct bench *bench, struct player *player)
{
    bench->turn = player;
    pthread_cond_broadcast(&bench->changed);
}

static void await_turn(struct bench *bench, struct player *player)
{
    while (bench->turn != player && !bench->failed)
        pthread_cond_wait(&bench->changed, &bench->mutex);
    player->run.turn_start = player->run.last_token = clock_seconds();
}

/* All prompts are read before any reply goes on. */
static void start_reply(struct reply *reply)
{
    struct run *run = &reply->player->run;
    reply->started = true;
    engine_hold(run->engine, run->ids[reply->index], true);
    if (++run->started < reply->bench->requests)
        return;
    for (int i = 0; i < run->started; i++)
        engine_hold(run->engine, run->ids[i], false);
    await_turn(reply->bench, reply->player);
}

static void count_token(struct reply *reply)
{
    struct bench *bench = reply->bench;
    struct run *run = &reply->player->run, *other = &reply->other->run;
    double now = clock_seconds();
    if (run->tokens++ >= bench->untimed * bench->requests) {
        run->timed_tokens++;
        run->seconds += now - run->last_token;
    }
    run->last_token = now;
    if (run->tokens > other->tokens && other->ended < bench->requests && now - run->turn_start > SHORTEST_TURN) {
        give_turn(bench, reply->other);
        await_turn(bench, reply->player);
    }
}

static bool on_token(void *context, const struct sample_result *token)
{
    (void)token;
    struct reply *reply = context;
    pthread_mutex_lock(&reply->bench->mutex);
    if (reply->started)
        count_token(reply);
    else
        start_reply(reply);
    pthread_mutex_unlock(&reply->bench->mutex);
    return true;
}

static void give_up(struct bench *bench, const struct error *err)
{
    bench->failed = true;
    bench->error = *err;
    pthread_cond_broadcast(&bench->changed);
}

static void on_end(void *context, const struct generation_report *report)
{
    struct reply *reply = context;
    struct bench *bench = reply->bench;
    pthread_mutex_lock(&bench->mutex);
    if (report->end == GENERATION_FAILED)
        give_up(bench, &report->error);
    if (++reply->player->run.ended == bench->requests)
        give_turn(bench, reply->other);
    pthread_mutex_unlock(&bench->mutex);
}

static void start_run(struct bench *bench, struct player *player, struct player *other, struct reply *replies)
{
    static const struct generation_callbacks callbacks = {.on_token = on_token, .on_end = on_end};
    struct engine_options options = {
        .context = MIN(CONTEXT, player->model->max_context), .parallel = bench->requests, .drafts = player->drafts};
    struct error err;
    bool started = (player->run.engine = engine_start(player->model, &options, &err)) != NULL;
    for (int i = 0; started && i < bench->requests; i++) {
        const struct script *script = &scripts[i];
        struct generation_request request =
            plain_request(script->tokens, script->prompt, script->length - script->prompt);
        replies[i] = (struct reply){bench, player, other, i, false};
        request.sampling.seed = (uint64_t)i;
        request.callbacks = &callbacks;
        request.context = &replies[i];
        started = (player->run.ids[i] = engine_submit(player->run.engine, &request, &err)) != 0;
    }
    if (!started)
        give_up(bench, &err);
}

static void print_result(struct bench *bench, const char *name)
{
    struct run *plain = &bench->players[PLAIN].run, *drafting = &bench->players[DRAFTING].run;
    engine_await_rest(plain->engine);
    engine_await_rest(drafting->engine);
    uint64_t plain_accepted = engine_stats(plain->engine).accepted_tokens;
    struct engine_stats stats = engine_stats(drafting->engine);
    double tps = drafting->timed_tokens / drafting->seconds, plain_tps = plain->timed_tokens / plain->seconds;
    double tokens_a_step = drafting->tokens / (double)((uint64_t)drafting->tokens - stats.accepted_tokens);
    double median =
        quantile(drafting->cycles, drafting->cycle_count, 0.5) / quantile(plain->cycles, plain->cycle_count, 0.5);
    double plain_tokens_a_step = plain->tokens / (double)((uint64_t)plain->tokens - plain_accepted);
    printf("{\"workload\": \"%s\", \"requests\": %d, \"tokens\": %d, \"drafted\": %d, \"accepted\": %d, "
           "\"tokens_a_step\": %.2f, \"step_over_plain\": %.3f, \"median_step_over_plain\": %.3f, "
           "\"plain_tps\": %.2f, \"tps\": %.2f, \"speed_up\": %.3f}\n",
           name, bench->requests, drafting->tokens, (int)stats.drafted_tokens, (int)stats.accepted_tokens,
           tokens_a_step, tokens_a_step / plain_tokens_a_step * plain_tps / tps, median, plain_tps, tps,
           tps / plain_tps);
    fflush(stdout);
}

static bool compare(struct bench *bench, const char *name, struct error *err)
{
    struct player *plain = &bench->players[PLAIN], *drafting = &bench->players[DRAFTING];
    struct reply replies[PLAYERS][MAX_REQUESTS];
    plain->run = drafting->run = (struct run){0};
    pthread_mutex_lock(&bench->mutex);
    bench->turn = plain;
    start_run(bench, plain, drafting, replies[PLAIN]);
    start_run(bench, drafting, plain, replies[DRAFTING]);
    while (!bench->failed && plain->run.ended + drafting->run.ended < PLAYERS * bench->requests)
        pthread_cond_wait(&bench->changed, &bench->mutex);
    bool played = !bench->failed;
    *err = bench->error;
    pthread_mutex_unlock(&bench->mutex);
    if (played)
        print_result(bench, name);
    for (int i = 0; i < PLAYERS; i++)
        if (bench->players[i].run.engine)
            engine_stop(bench->players[i].run.engine);
    return played;
}

static bool compare_all(struct bench *bench, struct json_object *workloads, const char *only, struct error *err)
{
    if (only)
        return read_scripts(bench, json_get(workloads, only), err) && compare(bench, only, err);
    json_object_object_foreach(workloads, name, list)
    {
        if (!read_scripts(bench, list, err) || !compare(bench, name, err))
            return false;
    }
    return true;
}

static bool load_player(struct player *player, const char *path, struct model_options options,
                        struct draft_options drafts, struct error *err)
{
    options.mtp = drafts_want_mtp(drafts);
    player->drafts = drafts;
    if (!(player->model = model_load(path, &options, err)))
        return false;
    player->ops = real_ops = *player->model->backend->ops;
    player->ops.encode = scripted_encode;
    player->ops.submit = scripted_submit;
    player->ops.await = scripted_await;
    player->model->backend->ops = &player->ops;
    return true;
}

static bool load_players(struct bench *bench, const char *path, struct model_flags flags, struct error *err)
{
    if (!load_player(&bench->players[DRAFTING], path, flags.options, flags.drafts, err))
        return false;
    flags.drafts.leaves = 0;
    if (!bench->against_chains)
        flags.options.drafter = NULL, flags.drafts = (struct draft_options){.method = DRAFT_OFF};
    if (!load_player(&bench->players[PLAIN], path, flags.options, flags.drafts, err))
        return false;
    bench->players[PLAIN].model->backend->can.leaves = false;
    return true;
}

int main(int argc, char **argv)
{
    static const struct command command = {"draft_replay", "MODEL SCRIPTS", "Time drafts on fixed replies", NULL};
    static struct bench bench = {.requests = 1,
                                 .generate = 256,
                                 .untimed = 3,
                                 .mutex = PTHREAD_MUTEX_INITIALIZER,
                                 .changed = PTHREAD_COND_INITIALIZER};
    const char *only = NULL;
    int unused;
    const struct flag flags[] = {
        {"workload", FLAG_TEXT, &only, "NAME", "play this one alone", 0, 0},
        {"requests", FLAG_INT, &bench.requests, "N", "scripts played at once", 1, MAX_REQUESTS},
        {"first", FLAG_INT, &bench.first, "N", "the first script to play", 0, MAX_REQUESTS},
        {"generate", FLAG_INT, &bench.generate, "N", "the most tokens of a reply", 2, CONTEXT},
        {"untimed", FLAG_INT, &bench.untimed, "N", "the first tokens, which pay for fresh memory and graphs", 1,
         CONTEXT},
        {"against-chains", FLAG_SWITCH, &bench.against_chains, NULL, "the plain engine drafts too, without leaves", 0,
         0},
        {"plain-tokens", FLAG_INT, &unused, "N", "has no effect: plain decoding is timed in full", 2, CONTEXT},
        {0},
    };
    struct model_flags model = {.drafts.method = DRAFT_LOOKUP};
    struct arguments arguments = {.flags = flags, .model = &model, .min_operands = 2, .max_operands = 2};
    struct error err = {0};
    struct json_object *workloads = NULL;
    if (arguments_parse(&arguments, &command, argc - 1, argv + 1, &err))
        workloads = json_read_file(arguments.operands[1], &err);
    bool measured = workloads && load_players(&bench, arguments.operands[0], model, &err) &&
                    compare_all(&bench, workloads, only, &err);
    for (int i = 0; i < PLAYERS; i++)
        model_free(bench.players[i].model);
    json_object_put(workloads);
    if (!measured)
        fprintf(stderr, "%s\n", err.message);
    return !measured;
}
