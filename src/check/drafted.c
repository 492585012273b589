/* A greedy and a sampled reply through the engine: first plainly, then with each drafter, alone and together. */
#include "base/alloc.h"
#include "base/random.h"
#include "check/answer.h"
#include "check/check.h"
#include "engine/sequence.h"

enum { PROMPT = 50, REPLY = 32, TOP = 2, FAVOURITES = 3, FIRST_TEXT = 10, SCRIPTED_DEPTH = 5, TREE_DEPTH = 3 };
enum { GREEDY, SAMPLED, REQUESTS };

/* A drafter that knows the true replies and errs on purpose: at its first token, next time at its second, and so on
 * until a whole draft is right. Each runner-up in turn is the right token. */
struct scripted {
    struct drafter drafter;
    int32_t replies[REQUESTS][REPLY];
    int vocabulary, cycles;
};

struct session {
    struct model *model;
    struct ledger *ledger;
    struct scripted script;
    int32_t prompt[PROMPT];
    struct logit_bias biases[FAVOURITES];
    struct error *err;
};

static int estimate_likely(struct drafter *drafter, struct sequence *sequence, float chances[MAX_DRAFTS])
{
    (void)drafter, (void)sequence;
    for (int i = 0; i < MAX_DRAFTS; i++)
        chances[i] = 0.9f;
    return MAX_DRAFTS;
}

static bool draft_from_script(struct drafter *drafter, struct sequence *const *sequences, int count, struct error *err)
{
    (void)err;
    struct scripted *script = (struct scripted *)drafter;
    int wrong = script->cycles++ % (SCRIPTED_DEPTH + 1);
    for (int s = 0; s < count; s++) {
        const int32_t *rest =
            script->replies[sequences[s]->sample.sampling.seed] + sequences[s]->report.generated_tokens;
        struct draft *draft = &sequences[s]->draft;
        for (int i = 0; i < draft->count; i++) {
            draft->tokens[i] = (rest[i] + (i == wrong)) % script->vocabulary;
            for (int rank = 0; rank < MAX_RUNNERS_UP; rank++)
                draft->runners_up[i][rank] = (rest[i] + (rank + wrong) % MAX_RUNNERS_UP) % script->vocabulary;
        }
    }
    return true;
}

/* A few tokens are favoured, so that even a model of noise repeats itself and lookup has something to find. */
static struct answer *ask(struct session *session, struct engine *engine, int which)
{
    struct generation_request request = plain_request(session->prompt, PROMPT, REPLY);
    request.sampling = (struct sampling){.temperature = which == SAMPLED, .top_p = 1, .seed = (uint64_t)which};
    request.penalties = (struct penalties){.presence = 0.5f, .frequency = 0.25f, .repetition = 1.1f};
    request.biases = session->biases;
    request.bias_count = FAVOURITES;
    request.logprobs = true;
    request.top_logprobs = TOP;
    return answer_start(engine, request, 0, session->err);
}

/* Frees the answer. */
static bool observe(struct session *session, struct answer *answer, int which, bool plain)
{
    if (!answer)
        return false;
    bool ran = answer_await(answer, session->err);
    for (int i = 0; i < answer->count; i++) {
        ledger_observe(session->ledger, FINDING_REPLY, FIRST_TEXT + which, PROMPT + i, &answer->tokens[i],
                       (1 + TOP) * sizeof(struct token_logprob));
        if (plain)
            session->script.replies[which][i] = answer->tokens[i].chosen.token;
    }
    answer_free(answer);
    return ran;
}

static bool ask_both(struct session *session, struct engine *engine, bool together, bool plain)
{
    struct answer *first = ask(session, engine, GREEDY);
    if (!together)
        return observe(session, first, GREEDY, plain) &&
               observe(session, ask(session, engine, SAMPLED), SAMPLED, plain);
    bool second_ran = first && observe(session, ask(session, engine, SAMPLED), SAMPLED, plain);
    return observe(session, first, GREEDY, plain) && second_ran;
}

/* `name` is NULL for the plain replies. */
static bool run(struct session *session, struct draft_options drafts, bool together, const char *name)
{
    struct engine_options options = {.context = PROMPT + REPLY, .parallel = REQUESTS, .drafts = drafts};
    struct engine *engine = engine_start(session->model, &options, session->err);
    if (!engine)
        return false;
    bool ran = ask_both(session, engine, together, !name);
    struct engine_stats stats = engine_stats(engine);
    engine_stop(engine);
    if (!ran || !name)
        return ran;
    if (!stats.drafted_tokens || (drafts.other && !stats.accepted_tokens))
        ledger_fail(session->ledger, "no draft was tried, or none that was right was kept");
    ledger_end_trial(session->ledger, name);
    return true;
}

bool check_drafts(struct model *model, struct ledger *ledger, struct error *err)
{
    if (model->backend->slot_bytes[SLOT_STATE] && !model->backend->log_row_bytes)
        return true; /* the engine never drafts there */
    struct session session = {.model = model, .ledger = ledger, .err = err};
    session.script = (struct scripted){{.estimate = estimate_likely, .draft = draft_from_script, .ranks = true},
                                       .vocabulary = model->vocabulary};
    random_fill(&(struct random){5}, session.prompt, PROMPT, model->vocabulary);
    for (int i = 0; i < FAVOURITES; i++)
        session.biases[i] = (struct logit_bias){session.prompt[i], 100};
    struct draft_options scripted = {DRAFT_OFF, SCRIPTED_DEPTH, .other = &session.script.drafter};
    int leaves = model->backend->can.leaves ? MAX_STEP_LEAVES : 0;
    struct draft_options tree = {DRAFT_OFF, TREE_DEPTH, &session.script.drafter, leaves};
    return run(&session, (struct draft_options){.method = DRAFT_OFF}, false, NULL) &&
           run(&session, scripted, false, "with drafts that go wrong at each place") &&
           run(&session, scripted, true, "the same, beside another request") &&
           (!leaves || run(&session, tree, false, "with a tree of drafts")) &&
           run(&session, (struct draft_options){.method = DRAFT_LOOKUP, .depth = 3}, true, "with drafts by lookup") &&
           (!model_drafts_stepwise(model) ||
            run(&session, (struct draft_options){.method = DRAFT_MTP, .depth = 2, .leaves = leaves / 2}, true,
                model->draft_model ? "with the draft model" : "with the model's own drafts")) &&
           (!model->blocks ||
            run(&session, (struct draft_options){.method = DRAFT_BLOCKS, .depth = 5}, true, "with the block drafter"));
}
