/* Records how near a model's drafter comes to each token of a reply, for bench/draft_trees.py.
 *
 * It reads a prompt's ids as int32, and answers it twice. The second time, the drafter is fed the reply's own tokens
 * and its guesses are spoiled, so that a draft starts at every position. It prints a line for each step: the
 * rank that the right token had at each depth, where 0 is the drafter's own guess. Now and then the engine times a
 * plain step, whose line is empty. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "check/answer.h"
#include "cli/command.h"

enum { LONGEST = 2048 }; /* prompt, or reply */

static int32_t text[2 * LONGEST];
static int length, depth;
static float *logits;

/* The linker sends the engine's calls to the wrappers. */
bool __real_model_run(struct model *model, struct step *step, struct error *err);
bool __wrap_model_run(struct model *model, struct step *step, struct error *err);
bool __real_model_run_drafter(struct model *model, struct step *step, struct error *err);
bool __wrap_model_run_drafter(struct model *model, struct step *step, struct error *err);

bool __wrap_model_run(struct model *model, struct step *step, struct error *err)
{
    if (logits && step->rows->role != ROW_PROMPT)
        printf("\n");
    return __real_model_run(model, step, err);
}

/* As backend/sampling.h has it, with the random numbers that the model will draw. */
static double score_of(struct sampling sampling, int position, int32_t token)
{
    if (sampling.temperature == 0)
        return logits[token];
    return logits[token] / sampling.temperature - log(-log((double)sample_uniform(sampling.seed, position, token)));
}

bool __wrap_model_run_drafter(struct model *model, struct step *step, struct error *err)
{
    for (int i = 0; i < step->row_count; i++)
        step->rows[i].token = text[step->spans->position + i];
    for (int token = 0; token < model->vocabulary; token++)
        logits[token] = -INFINITY;
    step->outputs->logits = logits;
    if (!__real_model_run_drafter(model, step, err))
        return false;
    struct sampling sampling = step->outputs->sample.sampling;
    int position = step->spans->position + step->row_count - 1, right = text[position + 1], rank = 0;
    double needed = score_of(sampling, position, right);
    for (int token = 0; token < model->vocabulary; token++)
        rank += score_of(sampling, position, token) > needed;
    printf("%d ", rank);
    step->outputs->result.chosen.token = !right;
    return true;
}

/* The reply follows the prompt in `text`, up to any `stop`. */
static bool reply(struct model *model, struct draft_options drafts, struct generation_request request, int stop,
                  struct error *err)
{
    struct engine_options options = {
        .context = request.token_count + request.max_tokens, .parallel = 1, .drafts = drafts};
    struct engine *engine = engine_start(model, &options, err);
    struct answer *answer = engine ? answer_start(engine, request, 0, err) : NULL;
    bool answered = answer && answer_await(answer, err);
    for (length = request.token_count; answered && length - request.token_count < answer->count;) {
        text[length] = answer->tokens[length - request.token_count].chosen.token;
        if (text[length++] == stop)
            break;
    }
    if (answer)
        answer_free(answer);
    if (engine)
        engine_stop(engine);
    return answered;
}

static bool record(struct model *model, struct sampling sampling, int generate, int stop, struct error *err)
{
    int count = (int)fread(text, sizeof *text, LONGEST, stdin);
    struct generation_request request = plain_request(text, count, generate);
    request.sampling = sampling;
    if (!reply(model, (struct draft_options){.method = DRAFT_OFF}, request, stop, err))
        return false;
    request.max_tokens = length - count;
    logits = xcalloc(2 * (size_t)model->vocabulary, sizeof *logits); /* a draft model may have more padding ids */
    bool recorded = reply(model, (struct draft_options){DRAFT_MTP, .depth = depth}, request, stop, err);
    free(logits);
    return recorded;
}

int main(int argc, char **argv)
{
    static const struct command command = {"draft_ranks", "MODEL", "Record the ranks of a drafter's guesses", NULL};
    int generate = 128, stop = -1, tenths = 0, seed = 0;
    const struct flag flags[] = {
        {"generate", FLAG_INT, &generate, "N", "the most tokens of the reply", 2, LONGEST},
        {"stop", FLAG_INT, &stop, "ID", "the token that ends it", 0, INT32_MAX},
        {"tenths", FLAG_INT, &tenths, "N", "the temperature, times 10", 0, 20},
        {"seed", FLAG_INT, &seed, "N", "of the sampling", 0, INT32_MAX},
        {0},
    };
    struct model_flags model_flags = {.options.mtp = true};
    struct arguments arguments = {.flags = flags, .model = &model_flags, .min_operands = 1, .max_operands = 1};
    struct error err = {0};
    struct model *model = NULL;
    if (arguments_parse(&arguments, &command, argc - 1, argv + 1, &err))
        model = model_load(arguments.operands[0], &model_flags.options, &err);
    if (model)
        model->backend->can.overlaps = false; /* the wrappers need each guess on the host */
    depth = MAX(model_flags.drafts.depth, 1);
    struct sampling sampling = {(float)tenths / 10, .top_p = 1, .seed = (uint64_t)seed};
    bool recorded = model && record(model, sampling, generate, stop, &err);
    if (!recorded)
        fprintf(stderr, "%s\n", err.message);
    model_free(model);
    return !recorded;
}
