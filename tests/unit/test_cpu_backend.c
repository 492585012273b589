/* The exactness rule on the whole CPU back end: however rows are cut, batched, drafted or resumed, and whatever the
 * threads and kernels, logits, KV pages and states have the bits of a plain scalar run, and those are the golden ones.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/cpu.h"
#include "base/alloc.h"
#include "support/golden.h"
#include "support/random_model.h"

enum { VOCABULARY = 45, MAX_ROWS = 290 };

#define ODD_DELTA_NET .key_heads = 2, .value_heads = 6, .key_size = 9, .value_size = 35

struct model_case {
    const char *name;
    int lengths[MAX_SEQUENCES];
    struct random_shape shape;
    int seeds;    /* more random runs on the fastest kernels */
    int unscored; /* rows between two outputs */
};

static struct test_model *open_model(const struct random_shape *shape, const char *kernels, int threads)
{
    struct error err;
    struct backend_options options = {.kernels = kernels, .threads = threads, .kv_bits = shape->kv_bits};
    struct test_model *model = random_model_load(cpu_open(&options, &err), shape, &err);
    if (!model) {
        fail_msg("%s", err.message);
        abort();
    }
    return model;
}

/* Returns how many checks failed, so that one run shows them all. */
static int check_case(const struct model_case *c)
{
    struct workload workload = {.max_rows = MAX_ROWS, .score_every = 1 + c->unscored};
    memcpy(workload.lengths, c->lengths, sizeof c->lengths);
    struct random_shape resident = c->shape;
    resident.paged_experts = false;
    struct test_model *model = open_model(&resident, "scalar", 1);
    struct outcome *want = run_in_cuts(model, &workload, NULL);
    assert_true(outcome_is_finite(want));
    int failures = !matches_golden(c->name, model->backend, want);
    model->close(model);

    const char *names[16];
    for (int i = 0, count = cpu_kernel_names(names, 16); i < count + c->seeds; i++) {
        int seed = 100 * (int)c->shape.layout + i;
        model = open_model(&c->shape, names[MIN(i, count - 1)], i < count ? 1 + seed % 3 * 2 : 3);
        struct outcome *got = run_randomly(model, &workload, (uint64_t)seed);
        failures += outcome_differs(got, want, "%s, seed %d, %s", c->name, seed, model->backend->description);
        model->close(model);
    }
    outcome_free(want);
    return failures;
}

static void check_cases(const struct model_case *cases, size_t count)
{
    int failures = 0;
    for (size_t i = 0; i < count; i++)
        failures += check_case(&cases[i]);
    assert_int_equal(failures, 0);
}

static void odd_sizes_and_long_contexts(void **state)
{
    (void)state;
    struct model_case cases[] = {
        {"odd-hybrid",
         {600, 257, 9},
         .shape = {"daf", LAYOUT_F32, LAYOUT_F16, VOCABULARY, .hidden = 27, .ffn = 37, .heads = 6, .kv_heads = 2,
                   .head_size = 10, ODD_DELTA_NET, .delta_taps = 7}},
        {"odd-hybrid",
         {600, 257, 9},
         .shape = {"daf", LAYOUT_F32, LAYOUT_F16, VOCABULARY, .hidden = 27, .ffn = 37, .heads = 6, .kv_heads = 2,
                   .head_size = 10, ODD_DELTA_NET, .delta_taps = 7, .heads_tiled = true, .kv_bits = 8}},
        {"odd-llama",
         {300, 257, 9},
         .shape = {"daa", LAYOUT_BF16, LAYOUT_F32, VOCABULARY, .hidden = 19, .heads = 2, .kv_heads = 2, .head_size = 34,
                   .plain_attention = true, ODD_DELTA_NET, .delta_taps = 1, .tied = true}},
    };
    check_cases(cases, COUNT_OF(cases));
}

static void keys_and_values_of_four_bits(void **state)
{
    (void)state;
    struct model_case cases[] = {
        {"odd-heads",
         {300, 70, 9},
         .shape = {"aw", LAYOUT_F32, LAYOUT_F16, VOCABULARY, .hidden = 27, .heads = 2, .kv_heads = 2, .head_size = 10,
                   .window = 65, .window_heads = 2, .window_kv_heads = 1, .window_head_size = 72, .kv_bits = 4}},
        {"latent",
         {100, 70, 9},
         .shape = {"l", LAYOUT_F32, LAYOUT_F32, VOCABULARY, .hidden = 19, .heads = 2, .head_size = 32, .latent = 64,
                   .kv_bits = 4}},
    };
    check_cases(cases, COUNT_OF(cases));
}

/* Threads take turns at a head, so checkpoints and drafts must fall on every side of those cuts. */
static void long_spans_are_cut_anywhere(void **state)
{
    (void)state;
    struct model_case c = {
        "long-recurrence",
        {600, 600, 600},
        {"df", LAYOUT_F32, LAYOUT_F32, VOCABULARY, .hidden = 8, .ffn = 8, ODD_DELTA_NET},
        .seeds = 6,
    };
    check_cases(&c, 1);
}

static void every_coded_layout(void **state)
{
    (void)state;
    int failures = 0;
    for (enum layout_id layout = LAYOUT_4_ZERO_32, other; layout < LAYOUT_COUNT; layout = other + 1) {
        other = layout == LAYOUT_4_ODD_256 ? layout : MIN(layout + 1, LAYOUT_COUNT - 1); /* as its digest was taken */
        int block = MAX(MAX(layouts[layout].block, layouts[other].block), 32), hidden = block < 256 ? 3 * block : block;
        char name[64];
        snprintf(name, sizeof name, "layouts/%s+%s", layouts[layout].name, layouts[other].name);
        failures += check_case(&(struct model_case){
            name,
            {40, 17, 3},
            .shape = {"daf", layout, other, VOCABULARY, hidden, .ffn = 2 * block, .heads = 4, .kv_heads = 1,
                      .head_size = 64, .key_heads = 1, .value_heads = 2, .tied = layout % 4 == 1},
        });
    }
    assert_int_equal(failures, 0);
}

static void experts_and_mamba(void **state)
{
    (void)state;
    struct model_case cases[] = {
        {"nemotron",
         {MAX_ROWS, 17, 3},
         .shape = {"mnaux", LAYOUT_F16, LAYOUT_4_ZERO_32, VOCABULARY, .hidden = 32, .ffn = 21, .heads = 2,
                   .kv_heads = 1, .head_size = 16, .experts = 3, .experts_used = 3, .shared_ffn = 40, .mamba_heads = 4,
                   .mamba_head_size = 8, .mamba_groups = 2, .no_rope = true, .row_scales = true}},
        {"paged-experts",
         {40, 17, 3},
         .shape = {"xn", LAYOUT_4_MIN_256, LAYOUT_6_ZERO_256, VOCABULARY, .hidden = 512, .ffn = 256, .experts = 5,
                   .experts_used = 2, .paged_experts = true}},
        /* Enough of them for a task to take several panels, in a number that does not divide a matrix. */
        {"many-experts",
         {40, 3, 2},
         .shape = {"xaxa", LAYOUT_4_MIN_32, LAYOUT_BF16, VOCABULARY, .hidden = 11 * 32, .ffn = 7 * 32, .heads = 1,
                   .kv_heads = 1, .head_size = 32, .experts = 64, .experts_used = 6, .row_scales = true}},
    };
    check_cases(cases, COUNT_OF(cases));
}

static void convolutions_and_latent_experts(void **state)
{
    (void)state;
    struct model_case c = {
        "convolutions-latent",
        {140, 30, 2},
        {"vnvf", LAYOUT_F16, LAYOUT_F32, VOCABULARY, .hidden = 27, .ffn = 21, .experts = 5, .experts_used = 2,
         .shared_ffn = 40, .expert_latent = 11},
        .seeds = 3,
    };
    check_cases(&c, 1);
}

/* Budgets below and above a panel and a page, with sequences on both sides of them. */
static void streams_ngrams_and_sparse_attention(void **state)
{
    (void)state;
    struct model_case cases[] = {
        {"flash-next",
         {330, 70, 9},
         {"dxgdfsx", LAYOUT_F32, LAYOUT_F16, VOCABULARY, .hidden = 19, .ffn = 8, .heads = 4, .kv_heads = 2,
          .head_size = 40, ODD_DELTA_NET, .experts = 3, .experts_used = 2, .shared_ffn = 8, .streams = 4,
          .key_group = 4, .budget = 140, .drafter = "isx"},
         .seeds = 3},
        {"sparse-images",
         {200, 30},
         {"sfs", LAYOUT_8_ZERO_32, LAYOUT_4_ZERO_32, VOCABULARY, .hidden = 32, .ffn = 32, .heads = 1, .kv_heads = 1,
          .head_size = 96, .images = true, .kv_bits = 8, .streams = 2, .key_group = 4, .budget = 12},
         .seeds = 2},
        {"sparse-pairs",
         {150, 3},
         .shape = {"s", LAYOUT_F32, LAYOUT_F32, VOCABULARY, .hidden = 8, .heads = 2, .kv_heads = 1, .head_size = 16,
                   .key_group = 2, .budget = 2}},
    };
    check_cases(cases, COUNT_OF(cases));
}

static void drafters(void **state)
{
    (void)state;
    struct model_case cases[] = {
        {"mtp",
         {140, 70, 30, 9},
         {"dfaf", LAYOUT_F32, LAYOUT_F16, 300, .hidden = 27, .ffn = 37, .heads = 4, .kv_heads = 2, .head_size = 16,
          ODD_DELTA_NET, .drafter = "iaf", .draft_vocabulary = 256},
         .seeds = 4},
        {"mtp-experts",
         {70, 30, 9},
         .shape = {"ax", LAYOUT_4_MIN_32, LAYOUT_8_ZERO_32, VOCABULARY, .hidden = 64, .ffn = 32, .heads = 2,
                   .kv_heads = 1, .head_size = 32, .tied = true, .experts = 5, .experts_used = 2, .shared_ffn = 32,
                   .kv_bits = 8, .drafter = "iax"}},
        {"dflash",
         {140, 70, 30, 9},
         {"dfFafF", LAYOUT_F16, LAYOUT_F32, VOCABULARY, .hidden = 27, .ffn = 37, .heads = 4, .kv_heads = 2,
          .head_size = 16, ODD_DELTA_NET, .drafter = "Mbcbc", .block_rows = 17, .whole_span = true},
         .seeds = 2},
        {"dflash-causal-window",
         {200, 30},
         .shape = {"aFf", LAYOUT_F16, LAYOUT_F16, VOCABULARY, .hidden = 32, .ffn = 16, .heads = 2, .kv_heads = 2,
                   .head_size = 16, .kv_bits = 8, .drafter = "Mbcbc", .block_rows = 16, .window = 20}},
        {"dflash2",
         {200, 70, 30},
         .shape = {"afFfF", LAYOUT_8_ZERO_32, LAYOUT_4_ZERO_32, VOCABULARY, .hidden = 64, .ffn = 32, .heads = 2,
                   .kv_heads = 1, .head_size = 32, .tied = true, .drafter = "Mbcbc", .block_rows = 8, .window = 70,
                   .conv_taps = 2, .summary = 24, .whole_span = true}},
    };
    check_cases(cases, COUNT_OF(cases));
}

/* Windows on every side of a page's and a segment's length, in sequences that go round their rings several times. */
static void windows(void **state)
{
    (void)state;
    int failures = 0;
    for (const int *window = (const int[]){1, 20, 64, 65, 129, 300, 0}; *window; window++) {
        char name[32];
        snprintf(name, sizeof name, "window-%d", *window);
        failures += check_case(&(struct model_case){
            name,
            {*window + 500, 257, 9},
            {*window % 2 ? "waw" : "dwf", LAYOUT_F32, LAYOUT_F16, VOCABULARY, .hidden = 16, .ffn = 8, .heads = 2,
             .kv_heads = 2, .head_size = 8, ODD_DELTA_NET, .window = *window, .window_heads = 3, .window_kv_heads = 1,
             .window_head_size = 16, .kv_bits = *window == 65 ? 8 : 0},
            .seeds = 2,
        });
    }
    assert_int_equal(failures, 0);
}

static void biases_and_images(void **state)
{
    (void)state;
    struct model_case c = {
        "biases-images",
        {140, 70, 9},
        .shape = {"afux", LAYOUT_4_MIN_32, LAYOUT_F16, VOCABULARY, .hidden = 64, .ffn = 96, .heads = 2, .kv_heads = 1,
                  .head_size = 32, .plain_attention = true, .experts = 5, .experts_used = 2, .shared_ffn = 32,
                  .row_scales = true, .biases = true, .images = true, .drafter = "iaf"},
    };
    check_cases(&c, 1);
}

/* Layers that share keys run on the outputs' rows alone. */
static void kinds_of_attention(void **state)
{
    (void)state;
    struct model_case cases[] = {
        {"gemma",
         {300, 70, 9},
         {"wxtaftWxtAft", LAYOUT_8_ZERO_32, LAYOUT_F16, VOCABULARY, .hidden = 32, .ffn = 32, .heads = 2, .kv_heads = 1,
          .head_size = 32, .experts = 5, .experts_used = 2, .shared_ffn = 64, .window = 70, .window_heads = 4,
          .window_kv_heads = 2, .window_head_size = 16, .token_input = 32, .as_gemma = true, .images = true},
         .seeds = 2},
        {"shared-keys",
         {600, 70, 9},
         {"waWfA", LAYOUT_F32, LAYOUT_F16, VOCABULARY, .hidden = 16, .ffn = 8, .heads = 2, .kv_heads = 1,
          .head_size = 8, .window = 20, .window_heads = 2, .window_kv_heads = 2, .window_head_size = 16, .kv_bits = 8},
         .unscored = 6},
        {"gpt-oss-growth",
         {300, 70, 9},
         .shape = {"wxax",
                   LAYOUT_4_FP4_32,
                   LAYOUT_4_FP4_32,
                   VOCABULARY,
                   .hidden = 32,
                   .ffn = 32,
                   .heads = 2,
                   .kv_heads = 1,
                   .head_size = 16,
                   .plain_attention = true,
                   .experts = 5,
                   .experts_used = 2,
                   .window = 20,
                   .window_heads = 2,
                   .window_kv_heads = 1,
                   .window_head_size = 16,
                   .as_gpt_oss = true,
                   .growth_period = 50,
                   .biases = true,
                   .row_scales = true}},
        {"latent",
         {300, 70, 9},
         .shape = {"lfl", LAYOUT_4_ZERO_32, LAYOUT_F16, VOCABULARY, .hidden = 32, .ffn = 32, .heads = 3,
                   .head_size = 12, .latent = 64, .drafter = "ilf"}},
        {"latent",
         {100, 70, 9},
         .shape = {"ll", LAYOUT_F32, LAYOUT_8_ZERO_32, VOCABULARY, .hidden = 19, .heads = 2, .head_size = 32,
                   .latent = 32, .kv_bits = 8}},
    };
    check_cases(cases, COUNT_OF(cases));
}

enum { ROWS = 12, HIDDEN = 24 };

/* The last row's logits. */
static void run_rows(struct test_model *model, struct step_row *rows, const int32_t *rope_positions, float *logits)
{
    struct error err;
    struct memory_plan plan = {ROWS, .max_spans = 1, .max_outputs = 1, .context = ROWS, .pages = 1};
    struct step_span span = {ROWS, 0, (const int32_t[]){0}, NO_STATE, NO_STATE, .rope_positions = rope_positions};
    struct step step = {rows, &span, &(struct step_output){ROWS - 1, .logits = logits}, ROWS, 1, .output_count = 1};
    assert_true(model->backend->ops->reserve(model->backend, &plan, &err) && model->run(model, &step, false, &err));
}

static float largest_difference(const float *a, const float *b)
{
    float largest = 0;
    for (int i = 0; i < VOCABULARY; i++)
        largest = fmaxf(largest, fabsf(a[i] - b[i]));
    return largest;
}

/* RoPE sees only the differences between positions, in each stream apart. And an embedding replaces its row's token. */
static void rows_have_their_own_positions_and_inputs(void **state)
{
    (void)state;
    struct random_shape shape = {"a",           LAYOUT_F32,      LAYOUT_F32,
                                 VOCABULARY,    HIDDEN,          .heads = 1,
                                 .kv_heads = 1, .head_size = 12, .plain_attention = true,
                                 .images = true};
    struct test_model *model = open_model(&shape, NULL, 1);
    struct step_row rows[ROWS];
    int32_t positions[ROWS][ROPE_STREAMS];
    for (int i = 0; i < ROWS; i++)
        rows[i] = (struct step_row){i, ROW_PROMPT, .checkpoint = NO_STATE};
    float plain[VOCABULARY], other[VOCABULARY], embedding[HIDDEN] = {1, -2, 3};
    run_rows(model, rows, NULL, plain);
    for (int stretched = -1; stretched < ROPE_STREAMS; stretched++) {
        for (int i = 0; i < ROWS * ROPE_STREAMS; i++)
            positions[i / ROPE_STREAMS][i % ROPE_STREAMS] =
                i / ROPE_STREAMS * (i % ROPE_STREAMS == stretched ? 2 : 1) + 7 * (i % ROPE_STREAMS + 1);
        run_rows(model, rows, positions[0], other);
        assert_true(stretched < 0 ? largest_difference(plain, other) < 0.002f
                                  : largest_difference(plain, other) > 0.02f);
    }
    rows[3].embedding = embedding;
    run_rows(model, rows, NULL, other);
    assert_true(largest_difference(plain, other) > 0.02f);
    rows[3].token = 40;
    run_rows(model, rows, NULL, plain);
    assert_memory_equal(plain, other, sizeof plain);
    model->close(model);
}

static void impossible_requests_are_refused(void **state)
{
    (void)state;
    struct error err;
    assert_true(!cpu_open(&(struct backend_options){.kernels = "sse9"}, &err) && err.kind == ERROR_INVALID);
    assert_true(strstr(err.message, "sse9") && strstr(err.message, "scalar"));
    struct device *device = cpu_open(&(struct backend_options){.kernels = "Scalar", .threads = 1}, &err);
    struct random_shape vast = {"", LAYOUT_F32, LAYOUT_F32, .vocabulary = 1 << 30, .hidden = 1 << 20};
    assert_true(!random_model_load(device, &vast, &err) && strstr(err.message, "not enough memory"));
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(odd_sizes_and_long_contexts),
        cmocka_unit_test(keys_and_values_of_four_bits),
        cmocka_unit_test(long_spans_are_cut_anywhere),
        cmocka_unit_test(every_coded_layout),
        cmocka_unit_test(experts_and_mamba),
        cmocka_unit_test(convolutions_and_latent_experts),
        cmocka_unit_test(streams_ngrams_and_sparse_attention),
        cmocka_unit_test(drafters),
        cmocka_unit_test(windows),
        cmocka_unit_test(biases_and_images),
        cmocka_unit_test(kinds_of_attention),
        cmocka_unit_test(rows_have_their_own_positions_and_inputs),
        cmocka_unit_test(impossible_requests_are_refused),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
