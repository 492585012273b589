/* The CUDA back end against the CPU's, and against itself bit for bit. Skipped where there is no GPU.
 * An argument names the tests to run, as a pattern. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "backend/cuda/cuda.h"
#include "base/alloc.h"
#include "support/random_model.h"

#ifdef EMULATED /* far slower, so it gets the least that still takes every path */
enum { TOKENS = 546, FFN = 1030, FULL_SIZES = false };
#else
enum { TOKENS = 1300, FFN = 2070, FULL_SIZES = true };
#endif
enum { SCORED_EVERY = 13, SCORED = TOKENS / SCORED_EVERY, PAGES = DIVIDE_UP(TOKENS, PAGE_TOKENS) };
enum { SAMPLED_VOCABULARY = 70001, SAMPLED_ROWS = 96 };

struct subject {
    struct backend *backend;
    struct layer *layers[RANDOM_MODEL_MAX_LAYERS];
    int layer_count, vocabulary;
};

static struct subject open_subject(const struct random_shape *shape, const char *backend, const char *kernels)
{
    struct error err;
    struct subject s = {.vocabulary = shape->vocabulary};
    struct memory_plan plan = {.max_rows = TOKENS,
                               .max_spans = 1,
                               .max_outputs = MAX(SCORED, SAMPLED_ROWS),
                               .context = TOKENS,
                               .pages = PAGES,
                               .states = 1};
    s.backend = backend_open(&(struct backend_options){.name = backend, .kernels = kernels}, &err);
    if (!s.backend || !(s.layer_count = random_model_load(s.backend, shape, s.layers, &err)) ||
        !s.backend->ops->reserve(s.backend, &plan, &err)) {
        fail_msg("%s", err.message);
        abort();
    }
    return s;
}

static void run_step(struct subject *s, struct step *step)
{
    struct error err;
    s->backend->ops->encode(s->backend, step, s->layers, s->layer_count);
    if (!s->backend->ops->submit(s->backend, &err) || !s->backend->ops->await(s->backend, &err))
        fail_msg("%s", err.message);
}

static struct step_row row_at(const struct subject *s, int position)
{
    return (struct step_row){(int32_t)(sample_mix((uint64_t)position + 1) % (unsigned)s->vocabulary), ROW_PROMPT,
                             NO_STATE};
}

/* Unwritten keys and values must have no effect, even when they are not numbers. */
static void poison_pages(struct backend *backend)
{
    size_t bytes = backend->slot_bytes[SLOT_PAGE];
    void *poison = memset(xcalloc(bytes, 1), 0xff, bytes);
    for (int page = 0; bytes && page < PAGES; page++)
        backend->ops->write_slot(backend, SLOT_PAGE, page, poison);
    free(poison);
}

/* The logits of some rows of one sequence, cut into steps of these sizes in turn. The list ends with 0. */
static float *score(struct subject *s, const int *cuts)
{
    static struct step_row rows[TOKENS];
    static struct step_output outputs[SCORED];
    int32_t pages[PAGES];
    for (int i = 0; i < PAGES; i++)
        pages[i] = PAGES - 1 - i;
    poison_pages(s->backend);
    float *logits = xcalloc((size_t)SCORED * (size_t)s->vocabulary, sizeof *logits);
    for (int position = 0, cut = 0; position < TOKENS; cut = cuts[cut + 1] ? cut + 1 : 0) {
        struct step_span span = {.row_count = MIN(cuts[cut], TOKENS - position),
                                 .position = position,
                                 .pages = pages,
                                 .state_in = position ? 0 : NO_STATE};
        struct step step = {rows, &span, outputs, span.row_count, 1, 0};
        for (int row = 0; row < span.row_count; row++, position++) {
            rows[row] = row_at(s, position);
            if (position % SCORED_EVERY == 0)
                outputs[step.output_count++] =
                    (struct step_output){.row = row, .logits = logits + position / SCORED_EVERY * s->vocabulary};
        }
        run_step(s, &step);
    }
    return logits;
}

static double relative_error(const float *got, const float *want, size_t count)
{
    double error = 0, size = 0;
    for (size_t i = 0; i < count; i++) {
        error += ((double)got[i] - want[i]) * ((double)got[i] - want[i]);
        size += (double)want[i] * want[i];
    }
    return sqrt(error / size);
}

/* Between them, every width of matrix product and attention tile, and both forms of DeltaNet. */
static const int whole[] = {TOKENS, 0};
static const int *const cuttings[] = {
    whole,
    (const int[]){1, 1, 1, 2, 3, 5, 8, 1, 1, 4, 0},
    (const int[]){9, 16, 17, 31, 33, 64, 0},
    (const int[]){65, 128, 129, 256, 513, 70, 0},
};

/* Returns how many checks failed, so that one run on a GPU shows them all. */
static int compare_shape(const struct random_shape *shape)
{
    /* The CPU's own 8-bit activations are most of the difference for coded weights. */
    double tolerance = layouts[shape->layout].block || layouts[shape->other_layout].block ? 0.05 : 0.005;
    size_t count = (size_t)SCORED * (size_t)shape->vocabulary;
    struct subject cpu = open_subject(shape, "cpu", NULL);
    float *reference = score(&cpu, whole), *first = NULL;
    cpu.backend->ops->close(cpu.backend);

    const char *paths[4];
    int failures = 0;
    for (int path = 0, path_count = cuda_kernel_names(paths, 4); path < path_count; path++) {
        struct subject gpu = open_subject(shape, "cuda", paths[path]);
        for (size_t i = 0; i < COUNT_OF(cuttings); i++) {
            float *logits = score(&gpu, cuttings[i]);
            double error = relative_error(logits, reference, count);
            bool same = !first || !memcmp((const void *)logits, (const void *)first, count * sizeof *logits);
            if (!first || !same || !(error < tolerance))
                print_message("%-12s '%s', %s, cutting %zu: %.2g from the CPU, %.2g from the first\n",
                              layouts[shape->layout].name, shape->layers, paths[path], i, error,
                              first ? relative_error(logits, first, count) : 0);
            failures += !same || !(error < tolerance);
            if (first)
                free(logits);
            else
                first = logits;
        }
        gpu.backend->ops->close(gpu.backend);
    }
    free(first);
    free(reference);
    return failures;
}

static void every_layout_multiplies(void **state)
{
    (void)state;
    int failures = 0;
    for (enum layout_id layout = 0; layout < LAYOUT_COUNT; layout++) {
        /* Sizes are no multiple of a tile wherever the layout allows it. */
        int unit = MAX(layouts[layout].block, 1);
        failures += compare_shape(&(struct random_shape){"f", layout, layout, 203, ROUND_UP(230, unit),
                                                         ROUND_UP(FFN, unit), .tied = layout % 2});
    }
    failures += compare_shape(&(struct random_shape){"f", LAYOUT_4_MIN_256, LAYOUT_8_ZERO_32, FULL_SIZES ? 9000 : 100,
                                                     256, 2 * ROUND_UP(FFN, 256), .tied = true});
    assert_int_equal(failures, 0);
}

static void attention_agrees(void **state)
{
    (void)state;
    const struct random_shape shapes[] = {
        {"a", LAYOUT_F16, LAYOUT_F16, 500, 256, .heads = 12, .kv_heads = 2, .head_size = 256},
        {"aa", LAYOUT_F16, LAYOUT_BF16, 500, 256, .heads = 16, .kv_heads = 8, .head_size = 128},
        {"a", LAYOUT_F16, LAYOUT_F16, 500, 200, .heads = 9, .kv_heads = 3, .head_size = 64, .plain_attention = true},
    };
    int failures = 0;
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        failures += compare_shape(&shapes[i]);
    assert_int_equal(failures, 0);
}

static void delta_net_agrees(void **state)
{
    (void)state;
    const struct random_shape shapes[] = {
        {"d", LAYOUT_F16, LAYOUT_F16, 500, 256, .key_heads = 2, .value_heads = 6},
        {"dd", LAYOUT_F16, LAYOUT_BF16, 500, 256, .key_heads = 3, .value_heads = 6, .heads_tiled = true},
    };
    int failures = 0;
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        failures += compare_shape(&shapes[i]);
    assert_int_equal(failures, 0);
}

static void a_full_width_block_agrees(void **state)
{
    (void)state;
    if (!FULL_SIZES)
        skip();
    struct random_shape shape = {"dfaf", LAYOUT_4_MIN_256, LAYOUT_4_MIN_256, 4000, 5120, 17408, 24, 4,
                                 256,    .key_heads = 16,  .value_heads = 48};
    assert_int_equal(compare_shape(&shape), 0);
}

static struct sample_request sample_case(int i, const struct logit_edit *edits, const uint32_t *mask)
{
    static const struct sampling rules[] = {
        {0, 0, 1, 0, 0},       {1, 0, 1, 0, 0},       {0.6f, 20, 0.95f, 0, 0}, {1, 0, 0.5f, 0, 0},
        {1.5f, 5000, 1, 0, 0}, {0.8f, 0, 1, 0.3f, 0}, {1, 1, 1, 0, 0},         {2, 90000, 0, 0, 0},
    };
    struct sample_request request = {rules[i % 8], .logprobs = i % 3 != 0,
                                     .top_logprobs = i % 3 == 1 ? MAX_TOP_LOGPROBS : 0};
    request.sampling.seed = (uint64_t)i;
    if (i / 8 % 2)
        request.edits = edits, request.edit_count = SAMPLED_VOCABULARY / 3;
    if (i / 16 % 2)
        request.allowed = mask;
    return request;
}

static void sample_rows(const char *backend, struct step_output *outputs)
{
    static struct logit_edit edits[SAMPLED_VOCABULARY / 3];
    static uint32_t mask[DIVIDE_UP(SAMPLED_VOCABULARY, 32)];
    for (int i = 0; i < SAMPLED_VOCABULARY / 3; i++)
        edits[i] = (struct logit_edit){3 * i, 1 + (float)(i % 3) / 4, (float)(i % 5) - 2};
    for (size_t i = 0; i < COUNT_OF(mask); i++)
        mask[i] = (uint32_t)(sample_mix(i) & sample_mix(i + 77777));

    struct random_shape shape = {"", LAYOUT_F16, LAYOUT_F16, SAMPLED_VOCABULARY, 64, .tied = false};
    struct subject s = open_subject(&shape, backend, NULL);
    struct step_row rows[SAMPLED_ROWS];
    for (int i = 0; i < SAMPLED_ROWS; i++) {
        rows[i] = row_at(&s, i);
        outputs[i] = (struct step_output){.row = i, .sample = sample_case(i, edits, mask)};
    }
    struct step_span span = {
        .row_count = SAMPLED_ROWS, .pages = (const int32_t[]){0, 1}, .state_in = NO_STATE, .state_out = NO_STATE};
    run_step(&s, &(struct step){rows, &span, outputs, SAMPLED_ROWS, 1, SAMPLED_ROWS});
    s.backend->ops->close(s.backend);
}

static void sampling_agrees(void **state)
{
    (void)state;
    static struct step_output cpu[SAMPLED_ROWS], gpu[SAMPLED_ROWS];
    sample_rows("cpu", cpu);
    sample_rows("cuda", gpu);
    /* The logits differ in their last bits, which may decide a close race. */
    int other_tokens = 0;
    for (int i = 0; i < SAMPLED_ROWS; i++) {
        const struct sample_result *want = &cpu[i].result, *got = &gpu[i].result;
        if (got->chosen.token != want->chosen.token) {
            print_message("case %d picks %d, and the CPU %d\n", i, got->chosen.token, want->chosen.token);
            other_tokens++;
            continue;
        }
        assert_true(fabsf(got->chosen.logprob - want->chosen.logprob) < 0.01f);
        for (int rank = 0; rank < cpu[i].sample.top_logprobs; rank++)
            assert_true(fabsf(got->top[rank].logprob - want->top[rank].logprob) < 0.01f);
    }
    assert_in_range(other_tokens, 0, 1);
}

int main(int argc, char **argv)
{
    struct error why_not;
    if (!cuda_usable(&why_not)) {
        printf("skipped: %s\n", why_not.message);
        return 77;
    }
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_layout_multiplies), cmocka_unit_test(attention_agrees),
        cmocka_unit_test(delta_net_agrees),        cmocka_unit_test(a_full_width_block_agrees),
        cmocka_unit_test(sampling_agrees),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
