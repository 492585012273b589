/* Sampling inputs with and without drafts, the lookup drafter, and the controller. */
#include <limits.h>
#include <math.h>
#include <semaphore.h>
#include <string.h>

#include "base/alloc.h"
#include "engine/controller.h"
#include "engine/sequence.h"
#include "support/harness.h"

enum { PROMPT = 20, LENGTH = 400, BIASED_TOKEN = 6, MASK_WORDS = FAKE_VOCABULARY / 32 };

static const struct fake_options hybrid = {0};
static const struct penalties penalties = {.presence = 0.25f, .frequency = 0.125f, .repetition = 1.5f};

/* A reply that is worked out here from the definitions of penalties, a bias and masks, and a drafter that knows it. */
struct expected {
    struct drafter drafter;
    struct sampling sampling;
    int32_t tokens[LENGTH + MAX_DRAFTS];
    int length, mismatches, cycles;
    uint32_t mask[MASK_WORDS]; /* reused, as a constraint's is */
    struct generation_report report;
    sem_t ended;
};

/* Runs of no mask, of even tokens and of odd ones. */
static const uint32_t *mask_at(int length, uint32_t *mask)
{
    int run = length / 11 % 3;
    return run ? memset(mask, run == 1 ? 0x55 : 0xaa, MASK_WORDS * sizeof *mask) : NULL;
}

static int32_t token_after(const struct expected *e, int length)
{
    struct logit_edit edits[FAKE_VOCABULARY];
    for (int token = 0; token < FAKE_VOCABULARY; token++) {
        int anywhere = 0, in_reply = 0;
        for (int i = 0; i < length; i++) {
            anywhere += e->tokens[i] == token;
            in_reply += e->tokens[i] == token && i >= PROMPT;
        }
        float add = (token == BIASED_TOKEN ? 3.0f : 0) - (in_reply ? penalties.presence : 0) -
                    penalties.frequency * (float)in_reply;
        edits[token] = (struct logit_edit){token, anywhere ? penalties.repetition : 1, add};
    }
    float logits[FAKE_VOCABULARY];
    uint32_t mask[MASK_WORDS];
    fake_model_logits(&hybrid, e->tokens, length, logits);
    struct sample_request request = {e->sampling, edits, FAKE_VOCABULARY, .allowed = mask_at(length, mask)};
    return fake_sample(logits, &request, length - 1).chosen.token;
}

static const uint32_t *allowed(void *context)
{
    struct expected *e = context;
    return mask_at(e->length, e->mask);
}

static bool on_token(void *context, const struct sample_result *result)
{
    struct expected *e = context;
    e->mismatches += e->tokens[e->length++] != result->chosen.token;
    return e->length < LENGTH;
}

static void on_end(void *context, const struct generation_report *report)
{
    struct expected *e = context;
    e->report = *report;
    sem_post(&e->ended);
}

static int estimate(struct drafter *drafter, struct sequence *sequence, float chances[MAX_DRAFTS])
{
    (void)drafter, (void)sequence;
    for (int i = 0; i < MAX_DRAFTS; i++)
        chances[i] = 0.9f;
    return MAX_DRAFTS;
}

static bool draft(struct drafter *drafter, struct sequence *const *sequences, int count, struct error *err)
{
    (void)count, (void)err;
    struct expected *e = (struct expected *)drafter;
    struct draft *drafts = &sequences[0]->draft;
    int wrong = e->cycles++ % (2 * drafts->count);
    for (int i = 0; i < drafts->count; i++) {
        int32_t right = e->tokens[sequences[0]->length + i];
        drafts->tokens[i] = (right + (i == wrong)) % FAKE_VOCABULARY;
        for (int rank = 0; rank < MAX_RUNNERS_UP; rank++) /* one time in five, none is right */
            drafts->runners_up[i][rank] = (right + (rank + e->cycles) % 5) % FAKE_VOCABULARY;
    }
    return true;
}

/* Returns the drafts accepted. */
static int expect_reply(float temperature, int depth, int leaves, bool device)
{
    struct expected e = {{.estimate = estimate, .draft = draft, .ranks = true},
                         {.temperature = temperature, .top_p = 1, .seed = 9},
                         .length = PROMPT};
    sem_init(&e.ended, 0, 0);
    for (int i = 0; i < LENGTH + MAX_DRAFTS; i++)
        e.tokens[i] = i < PROMPT ? i * 3 : token_after(&e, i);
    struct draft_options drafts = {DRAFT_OFF, depth, depth ? &e.drafter : NULL, leaves};
    struct harness *h = harness_start((struct fake_options){.device = device},
                                      (struct engine_options){.cache_memory = 1 << 20, .drafts = drafts});
    struct generation_request request = plain_request(e.tokens, PROMPT, INT_MAX);
    request.sampling = e.sampling;
    request.penalties = penalties;
    request.biases = &(struct logit_bias){BIASED_TOKEN, 3};
    request.bias_count = 1;
    request.callbacks = &(struct generation_callbacks){allowed, on_token, on_end, NULL};
    request.context = &e;
    assert_true(engine_submit(h->engine, &request, &(struct error){0}));
    sem_wait(&e.ended);
    assert_int_equal(e.report.end, GENERATION_STOPPED);
    assert_int_equal(e.length, LENGTH);
    assert_int_equal(e.mismatches, 0);
    assert_true(depth ? e.report.accepted_tokens > LENGTH / 6 : !e.report.drafted_tokens);

    /* The stop may come among accepted drafts, which the state has not taken in. */
    static struct text next;
    next.length = LENGTH + 1;
    memcpy(next.tokens, e.tokens, next.length * sizeof(int32_t));
    assert_true(harness_finish(h, &next, harness_submit(h, &next, 2, 0)).cached_tokens >= LENGTH - 1 - depth);
    harness_stop(h);
    return e.report.accepted_tokens;
}

static void penalties_masks_and_stops_hold_at_every_depth(void **state)
{
    (void)state;
    for (int depth = 0; depth <= MAX_DRAFTS; depth++) {
        expect_reply(0, depth, 0, depth % 2); /* a device samples late */
        expect_reply(1, depth, 0, depth % 2 == 0);
    }
}

static void they_hold_for_leaves_which_save_steps(void **state)
{
    (void)state;
    for (int depth = 1; depth <= MAX_DRAFTS; depth++) {
        for (int sampled = 0; sampled < 2; sampled++) {
            int chain = expect_reply((float)sampled, depth, 0, false);
            int tree = expect_reply((float)sampled, depth, MAX_STEP_LEAVES, (depth + sampled) % 2);
            assert_true(depth > 3 || tree > chain);
        }
    }
}

/* Returns the chance of the first draft token. */
static float look_up(struct text *text, int prompt, int32_t *drafts)
{
    struct sequence sequence = {.tokens = text->tokens, .length = text->length, .draft.count = MAX_DRAFTS};
    lookup_init(&sequence.lookup, text->tokens, prompt, text->length);
    struct drafter *lookup = lookup_drafter();
    float chances[MAX_DRAFTS] = {0};
    if (lookup->estimate(lookup, &sequence, chances))
        assert_true(lookup->draft(lookup, (struct sequence *[]){&sequence}, 1, NULL));
    memcpy(drafts, sequence.draft.tokens, sizeof sequence.draft.tokens);
    lookup_free(&sequence.lookup);
    return chances[0];
}

static void lookup_copies_the_longest_match_and_trusts_it_more(void **state)
{
    (void)state;
    int32_t drafts[MAX_DRAFTS];
    struct text text = {0};
    text_add(&text, 1, 100);
    for (int decoy = 2; decoy < 40; decoy++) { /* later and shorter matches */
        memcpy(text.tokens + text.length, text.tokens + 47, 3 * sizeof(int32_t));
        text.length += 3;
        text_add(&text, decoy, 10);
    }
    int prompt = text.length;
    text_add(&text, 1, 8);
    float short_chance = look_up(&text, prompt, drafts);
    assert_memory_equal(drafts, text.tokens + 8, sizeof drafts);
    text.length = prompt;
    text_add(&text, 1, 50);
    assert_true(look_up(&text, prompt, drafts) > short_chance);
    assert_memory_equal(drafts, text.tokens + 50, sizeof drafts);

    text = (struct text){.tokens = {1, 2, 3, 1, 2, 3, 1}, .length = 7};
    assert_true(look_up(&text, 3, drafts) > 0);
    for (int i = 0; i < MAX_DRAFTS; i++)
        assert_int_equal(drafts[i], 1 + (i + 1) % 3);
    text.length = 3;
    assert_true(look_up(&text, 1, drafts) == 0);
}

/* The drafts that the first sequence settles on, where a row costs `row_cost` and every token has this chance. */
static int settle(int sequences, float chance, double row_cost, double token_cost)
{
    struct controller controller = controller_for(false);
    struct draft_estimate estimates[16];
    for (int step = 0; step < 100; step++) {
        for (int s = 0; s < sequences; s++) {
            estimates[s] = (struct draft_estimate){.count = MAX_DRAFTS, .token_cost = token_cost};
            for (int i = 0; i < MAX_DRAFTS; i++)
                estimates[s].chances[i] = chance;
        }
        controller_choose(&controller, estimates, sequences, MAX_STEP_DRAFTS, INFINITY);
        int rows = 0;
        for (int s = 0; s < sequences; s++)
            rows += estimates[s].taken;
        assert_true(rows <= MAX_STEP_DRAFTS);
        controller_learn(&controller, sequences, 0, rows, 1 + rows * row_cost);
    }
    return estimates[0].taken;
}

static void the_controller_drafts_as_far_as_pays(void **state)
{
    (void)state;
    assert_int_equal(settle(1, 0.98f, 0.05, 0), MAX_DRAFTS);
    assert_in_range(settle(1, 0.7f, 0.1, 0), 3, 5);
    assert_int_equal(settle(1, 0.2f, 0.3, 0), 0);       /* text that it cannot guess */
    assert_int_equal(settle(1, 0.7f, 0.1, 0.8), 0);     /* a slow drafter */
    assert_int_equal(settle(16, 0.8f, 1.0 / 16, 0), 0); /* under load, where a draft costs as much as a decode */
    assert_int_equal(settle(16, 0.8f, 0.002, 0), 4);
}

/* One sequence on a GPU, where half of the guesses are right and a row costs a hundredth of a step. */
static struct draft_estimate settle_tree(double leaf_cost, int tree_rows, double max_cost)
{
    struct controller controller = controller_for(true);
    controller.max_leaves = MAX_STEP_LEAVES;
    struct draft_estimate estimate = {.count = MAX_DRAFTS,
                                      .token_cost = 0.07,
                                      .tree_rows = tree_rows,
                                      .runners_up = {0.3f, 0.15f, 0.08f},
                                      .leaf_cost = leaf_cost};
    for (int i = 0; i < MAX_DRAFTS; i++)
        estimate.chances[i] = 0.5f;
    for (int step = 0; step < 100; step++) {
        controller_choose(&controller, &estimate, 1, MAX_STEP_DRAFTS, max_cost);
        int rows = estimate.taken + estimate.leaves;
        controller_learn(&controller, 1, 0, rows, 1 + 0.01 * rows);
    }
    return estimate;
}

static void the_controller_adds_the_leaves_that_pay(void **state)
{
    (void)state;
    struct draft_estimate tree = settle_tree(0, MAX_TREE_ROWS - 1, INFINITY);
    assert_int_equal(tree.taken + tree.leaves, 7);
    assert_true(tree.taken >= 2 && tree.widths[0] > tree.widths[1] && tree.widths[1]);
    assert_int_equal(settle_tree(0.2, MAX_TREE_ROWS - 1, INFINITY).leaves, 0); /* deep in a context */
    assert_int_equal(settle_tree(0, MAX_TREE_ROWS - 1, 0.5).leaves, 0);        /* beside a prompt */
    tree = settle_tree(0, 4, INFINITY);
    assert_true(tree.leaves && tree.taken + tree.leaves == 4);
}

static void slow_steps_do_not_keep_a_gpu_from_its_best_length(void **state)
{
    (void)state;
    struct controller controller = controller_for(true);
    struct draft_estimate estimate = {.count = 7, .token_cost = 0.03};
    for (int i = 0; i < estimate.count; i++)
        estimate.chances[i] = 0.8f;
    controller_learn(&controller, 1, 0, 3, 1.03);
    for (int step = 0; step < 8; step++)
        controller_learn(&controller, 1, 0, 7, 3);
    for (int step = 0; step < 1000; step++) {
        controller_choose(&controller, &estimate, 1, MAX_STEP_DRAFTS, INFINITY);
        assert_true(step || estimate.taken == 3);
        controller_learn(&controller, 1, 0, estimate.taken, 1 + 0.01 * estimate.taken);
    }
    assert_int_equal(estimate.taken, 7);
}

/* Eight decodes fill the cores, so a draft costs as much as a decode. One step shows that for drafts of any length. */
static void one_costly_step_stops_unlikely_drafts(void **state)
{
    (void)state;
    enum { DECODES = 8, TRIED = 16 };
    struct controller controller = controller_for(false);
    struct draft_estimate estimates[DECODES] = {{.chances = {0.8f}, .count = 1}};
    assert_true(controller_choose(&controller, estimates, DECODES, MAX_STEP_DRAFTS, INFINITY) > 0);
    controller_learn(&controller, DECODES, 0, TRIED, 1 + (double)TRIED / DECODES);
    assert_true(controller_choose(&controller, estimates, DECODES, MAX_STEP_DRAFTS, INFINITY) == 0);
}

/* A row costs 0.6 and is accepted 7 times in 10. That pays, until steps show that each replay costs 0.25 more. */
static void replays_count_against_drafts(void **state)
{
    (void)state;
    struct controller controller = controller_for(false);
    struct draft_estimate estimate = {.chances = {0.7f}, .count = 1};
    for (int step = 0; step < 20; step++)
        controller_learn(&controller, 1, 0, 1, 1.6);
    assert_true(controller_choose(&controller, &estimate, 1, MAX_STEP_DRAFTS, INFINITY) > 0);
    for (int step = 0; step < 20; step++)
        controller_learn(&controller, 1, 1, step % 2, 1.25 + step % 2 * 0.6);
    assert_true(fabs(controller_replay_cost(&controller, 1, 1) - 0.25) < 0.02);
    assert_true(controller_choose(&controller, &estimate, 1, MAX_STEP_DRAFTS, INFINITY) == 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(penalties_masks_and_stops_hold_at_every_depth),
        cmocka_unit_test(they_hold_for_leaves_which_save_steps),
        cmocka_unit_test(lookup_copies_the_longest_match_and_trusts_it_more),
        cmocka_unit_test(the_controller_drafts_as_far_as_pays),
        cmocka_unit_test(the_controller_adds_the_leaves_that_pay),
        cmocka_unit_test(slow_steps_do_not_keep_a_gpu_from_its_best_length),
        cmocka_unit_test(one_costly_step_stops_unlikely_drafts),
        cmocka_unit_test(replays_count_against_drafts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
