/* The CPU sampler against the rules of backend/sampling.h, written out with a full sort. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/sampler.h"
#include "base/alloc.h"

enum { MAX_VOCABULARY = 66001, EDITS = 5, TRIALS = 300 };

struct trial {
    int vocabulary, position;
    float logits[MAX_VOCABULARY];
    uint32_t allowed[MAX_VOCABULARY / 32 + 1];
    struct logit_edit edits[EDITS];
    struct sample_request request;
};

struct ranked {
    int32_t token;
    float score;
};

static int by_rank(const void *left, const void *right)
{
    const struct ranked *a = left, *b = right;
    return a->score != b->score ? (a->score < b->score) - (a->score > b->score) : a->token - b->token;
}

static const struct ranked *rank(const struct trial *t, bool edited)
{
    static struct ranked ranks[MAX_VOCABULARY];
    for (int32_t i = 0; i < t->vocabulary; i++) {
        float score = t->logits[i];
        for (int e = 0; edited && e < t->request.edit_count; e++)
            if (t->edits[e].token == i)
                score = (score > 0 ? score / t->edits[e].repetition : score * t->edits[e].repetition) + t->edits[e].add;
        bool banned = edited && t->request.allowed && !(t->allowed[i / 32] >> i % 32 & 1);
        ranks[i] = (struct ranked){i, banned || isnan(score) ? -INFINITY : score};
    }
    qsort(ranks, (size_t)t->vocabulary, sizeof *ranks, by_rank);
    return ranks;
}

static int kept_by_top_k(const struct trial *t, const struct ranked *ranks)
{
    int k = t->request.sampling.top_k, kept = 0;
    while (kept < t->vocabulary && (!k || kept < k || ranks[kept].score == ranks[k - 1].score))
        kept++;
    return kept;
}

static double noise(const struct trial *t, int32_t token)
{
    return -log(-log((double)sample_uniform(t->request.sampling.seed, t->position, token)));
}

static int32_t expected_token(const struct trial *t)
{
    const struct ranked *ranks = rank(t, true);
    struct sampling s = t->request.sampling;
    if (s.temperature == 0)
        return ranks[0].token;
    int kept = kept_by_top_k(t, ranks);
    double total = 0, higher = 0, passed = 0, best = -INFINITY;
    for (int i = 0; i < kept; i++)
        total += exp((double)(ranks[i].score - ranks[0].score) / s.temperature);
    int32_t winner = ranks[0].token;
    for (int i = 0; i < kept; i++) {
        double scaled = (ranks[i].score - ranks[0].score) / s.temperature;
        if (i && ranks[i].score != ranks[i - 1].score)
            higher = passed;
        passed += exp(scaled);
        if ((higher > 0 && s.top_p < 1 && higher >= s.top_p * total) || exp(scaled) < s.min_p)
            break;
        double noisy = scaled + noise(t, ranks[i].token);
        if (noisy > best) {
            best = noisy;
            winner = ranks[i].token;
        }
    }
    return winner;
}

static void expect_logprobs(const struct trial *t, const struct sample_result *result)
{
    const struct ranked *ranks = rank(t, false);
    double total = 0;
    for (int i = 0; i < t->vocabulary; i++)
        total += exp((double)ranks[i].score - ranks[0].score);
    double shift = ranks[0].score + log(total);
    assert_true(fabs(result->chosen.logprob - (t->logits[result->chosen.token] - shift)) < 1e-5);
    for (int i = 0; i < t->request.top_logprobs; i++) {
        assert_int_equal(result->top[i].token, ranks[i].token);
        assert_true(fabs(result->top[i].logprob - (ranks[i].score - shift)) < 1e-5);
    }
}

static void expect_runners_up(const struct trial *t, const struct sample_result *result)
{
    static struct ranked others[MAX_VOCABULARY];
    const struct ranked *ranks = rank(t, true);
    float temperature = t->request.sampling.temperature;
    int count = 0, kept = temperature ? kept_by_top_k(t, ranks) : t->vocabulary;
    for (int i = 0; i < kept; i++) {
        float score = ranks[i].score - ranks[0].score;
        if (ranks[i].token != result->chosen.token && (temperature ? score >= -28 * temperature : isfinite(score)))
            others[count++] = (struct ranked){
                ranks[i].token, temperature ? score / temperature + (float)noise(t, ranks[i].token) : score};
    }
    qsort(others, (size_t)count, sizeof *others, by_rank);
    for (int i = 0; i < t->request.runners_up; i++)
        assert_int_equal(result->top[i].token, i < count ? others[i].token : result->chosen.token);
}

#define PICK(...) ((const float[]){__VA_ARGS__})[sample_mix(++*random) % COUNT_OF(((const float[]){__VA_ARGS__}))]

static void make_trial(struct trial *t, uint64_t *random, bool large)
{
    t->vocabulary = (int)(large ? PICK(20011, MAX_VOCABULARY) : PICK(33, 256, 700, 6007));
    t->position = (int)(*random % 1000);
    float spread = PICK(0.5f, 8, 40), grain = PICK(0x1p-20f, 0.25f), centre = PICK(0, 0.5f, 1.5f);
    for (int i = 0; i < t->vocabulary; i++)
        t->logits[i] = rintf((sample_uniform(*random, 0, i) - centre) * spread / grain) * grain;
    t->logits[3] = NAN;
    t->logits[4] = -INFINITY;
    for (size_t i = 0; i < COUNT_OF(t->allowed); i++)
        t->allowed[i] = (uint32_t)sample_mix(*random + i) | 1;
    for (int e = 0; e < EDITS; e++)
        t->edits[e] = (struct logit_edit){t->vocabulary - 1 - 2 * e, PICK(1, 1.3f), PICK(0, -2, 0.6f * spread)};
    t->request = (struct sample_request){.edits = t->edits, .logprobs = true, .sampling.seed = *random};
    t->request.sampling.temperature = PICK(0, 0.3f, 1, 2.5f);
    t->request.sampling.top_k = (int)PICK(0, 0, 1, 3, 20, 100, 9000);
    t->request.sampling.top_p = PICK(1, 1, 0.951f, 0.303f, 0);
    t->request.sampling.min_p = PICK(0, 0, 0.05f, 0.7f);
    t->request.edit_count = (int)PICK(0, EDITS);
    t->request.allowed = PICK(0, 1) ? t->allowed : NULL;
    t->request.top_logprobs = (int)PICK(0, 2, MAX_TOP_LOGPROBS);
}

static struct sample_result run(const struct trial *t, int set)
{
    void *scratch = xcalloc(sampler_bytes(t->vocabulary), 1);
    struct sample_result result =
        sample(kernel_set_at(set)->floats, t->logits, t->vocabulary, &t->request, t->position, scratch);
    free(scratch);
    return result;
}

static void random_requests_follow_the_rules(void **state)
{
    (void)state;
    static struct trial t;
    uint64_t random = 1;
    for (int i = 0; i < TRIALS; i++) {
        make_trial(&t, &random, i % 20 == 0);
        struct sample_result want = run(&t, 0);
        if (want.chosen.token != expected_token(&t))
            fail_msg("trial %d gave token %d, not %d", i, want.chosen.token, expected_token(&t));
        expect_logprobs(&t, &want);
        for (int set = 1; kernel_set_at(set); set++) {
            struct sample_result got = run(&t, set);
            assert_memory_equal(&got, &want, sizeof want);
        }
        t.request.logprobs = false, t.request.top_logprobs = 0, t.request.runners_up = 1 + i % MAX_RUNNERS_UP;
        struct sample_result ranked = run(&t, 0);
        assert_int_equal(ranked.chosen.token, want.chosen.token);
        expect_runners_up(&t, &ranked);
    }
}

static void degenerate_scores_still_give_a_token(void **state)
{
    (void)state;
    static struct trial t = {.vocabulary = 300, .request = {.logprobs = true, .top_logprobs = 5}};
    t.request.sampling = (struct sampling){.temperature = 1, .top_k = 4, .top_p = 0.5f};
    for (int i = 0; i < t.vocabulary; i++)
        t.logits[i] = NAN;
    assert_int_equal(run(&t, 0).chosen.token, 0);
    t.logits[280] = -1e30f;
    assert_int_equal(run(&t, 0).chosen.token, 280);
    t.request.sampling.temperature = 3e38f;
    assert_int_equal(run(&t, 0).chosen.token, 280);
    t.logits[290] = INFINITY;
    assert_int_equal(run(&t, 0).chosen.token, 290);
    t.request.allowed = t.allowed;
    assert_int_equal(run(&t, 0).chosen.token, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_requests_follow_the_rules),
        cmocka_unit_test(degenerate_scores_still_give_a_token),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
