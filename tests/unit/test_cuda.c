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
#include "backend/cuda/host_experts.h"
#include "backend/split.h"
#include "base/alloc.h"
#include "support/random_model.h"

/* The emulator is far slower, so it gets the least that still takes every path. */
#ifdef EMULATED
#define SIZE(emulated, real) (emulated)
#else
#define SIZE(emulated, real) (real)
#endif

enum { MAX_TOKENS = 1300, MAX_SCORED = 100, PAGES = DIVIDE_UP(MAX_TOKENS, PAGE_TOKENS) };
enum { SAMPLED_VOCABULARY = SIZE(9001, 70001), SAMPLED_ROWS = SIZE(32, 96) };

struct subject {
    struct backend *backend;
    struct layer *layers[RANDOM_MODEL_MAX_LAYERS];
    int layer_count, vocabulary;
    bool summary; /* takes the place of the first logits */
};

static struct subject open_subject(const struct random_shape *shape, const char *backend, const char *kernels)
{
    struct error err;
    struct subject s = {.vocabulary = shape->vocabulary, .summary = shape->summary};
    struct memory_plan plan = {.max_rows = MAX_TOKENS,
                               .max_spans = 1,
                               .max_outputs = MAX_SCORED,
                               .context = MAX_TOKENS,
                               .pages = PAGES,
                               .states = 1};
    struct backend_options options = {.name = backend, .kernels = kernels, .kv_bytes = shape->kv_bytes};
    s.backend = backend_open(&options, &err);
    if (s.backend && !s.backend->host_memory && shape->cpu_layers)
        s.backend = split_open(s.backend, &options, &err);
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

/* One row in so many is scored. */
static int scored_every(int tokens)
{
    return DIVIDE_UP(tokens, MAX_SCORED);
}

/* The logits of some rows of one sequence, cut into steps of these sizes in turn. The list ends with 0. */
static float *score(struct subject *s, int tokens, const int *cuts)
{
    static struct step_row rows[MAX_TOKENS];
    static struct step_output outputs[MAX_SCORED];
    int32_t pages[PAGES];
    for (int i = 0; i < PAGES; i++)
        pages[i] = PAGES - 1 - i;
    poison_pages(s->backend);
    float *logits = xcalloc(MAX_SCORED * (size_t)s->vocabulary, sizeof *logits), *next = logits;
    for (int position = 0, cut = 0; position < tokens; cut = cuts[cut + 1] ? cut + 1 : 0) {
        struct step_span span = {MIN(cuts[cut], tokens - position), position, pages,
                                 .state_in = position ? 0 : NO_STATE};
        struct step step = {rows, &span, outputs, span.row_count, 1, 0, NULL};
        for (int row = 0; row < span.row_count; row++, position++) {
            rows[row] = row_at(s, position);
            if (position % scored_every(tokens))
                continue;
            outputs[step.output_count++] =
                (struct step_output){.row = row, .logits = next, .hidden = s->summary ? next : NULL};
            next += s->vocabulary;
        }
        run_step(s, &step);
    }
    return logits;
}

static double relative_error(const float *got, const float *want, int count)
{
    double error = 0, size = 0;
    for (int i = 0; i < count; i++) {
        error += ((double)got[i] - want[i]) * ((double)got[i] - want[i]);
        size += (double)want[i] * want[i];
    }
    return sqrt(error / size);
}

static bool agrees_with_cpu(const struct random_shape *shape, int tokens, const float *got, const float *want)
{
    /* The CPU's own 8-bit activations are most of the difference for coded weights. */
    bool coded = layouts[shape->layout].block || layouts[shape->other_layout].block;
    double tolerance = coded || shape->kv_bytes ? 0.06 : shape->conv_taps ? 0.02 : 0.005, worst = 0;
    int rows = DIVIDE_UP(tokens, scored_every(tokens)), far_rows = 0;
    for (int row = 0; row < rows; row++) {
        double error = relative_error(got + row * shape->vocabulary, want + row * shape->vocabulary, shape->vocabulary);
        far_rows += !(error < tolerance);
        worst = MAX(worst, error);
    }
    print_message("%-12s %-5s %d of %d rows are far from the CPU's; the worst is %.2g\n", layouts[shape->layout].name,
                  shape->layers, far_rows, rows, worst);
    return far_rows <= (shape->experts ? rows / 10 : 0); /* a close choice of experts may go either way */
}

/* Between them, every width of matrix product and attention tile, and both forms of DeltaNet. */
static const int whole[] = {MAX_TOKENS, 0};
static const int *const cuttings[] = {
    whole,
#ifdef EMULATED
    (const int[]){1, 2, 9, 17, 33, 65, 1, 5, 250, 0},
#else
    (const int[]){1, 1, 1, 2, 3, 5, 8, 1, 1, 4, 0},
    (const int[]){9, 16, 17, 31, 33, 64, 0},
    (const int[]){65, 128, 129, 256, 513, 70, 0},
#endif
};

/* Returns how many checks failed, so that one run on a GPU shows them all. */
static int compare_shape(const struct random_shape *shape, int tokens)
{
    struct subject cpu = open_subject(shape, "cpu", NULL);
    float *reference = score(&cpu, tokens, whole), *first = NULL;
    cpu.backend->ops->close(cpu.backend);

    const char *paths[4];
    int failures = 0;
    for (int path = 0, path_count = cuda_kernel_names(paths, 4); path < path_count; path++) {
        struct subject gpu = open_subject(shape, "cuda", paths[path]);
        for (size_t i = 0; i < COUNT_OF(cuttings); i++) {
            float *logits = score(&gpu, tokens, cuttings[i]);
            if (!first) {
                failures += !agrees_with_cpu(shape, tokens, first = logits, reference);
                continue;
            }
            if (memcmp((void *)logits, (void *)first, MAX_SCORED * (size_t)shape->vocabulary * sizeof *logits) != 0) {
                print_message("  but cutting %zu on the %s path gives other bits\n", i, paths[path]);
                failures++;
            }
            free(logits);
        }
        gpu.backend->ops->close(gpu.backend);
    }
    free(first);
    free(reference);
    return failures;
}

static void compare_shapes(const struct random_shape *shapes, size_t count, int tokens)
{
    int failures = 0;
    for (size_t i = 0; i < count; i++)
        failures += compare_shape(&shapes[i], tokens);
    assert_int_equal(failures, 0);
}

static void every_layout_multiplies(void **state)
{
    (void)state;
    struct random_shape shapes[LAYOUT_COUNT];
    for (enum layout_id layout = 0; layout < LAYOUT_COUNT; layout++) {
        /* Sizes are no multiple of a tile wherever the layout allows it. */
        int unit = layouts[layout].block ? MAX(layouts[layout].block, 32) : 1;
        shapes[layout] = (struct random_shape){"f",
                                               layout,
                                               layout,
                                               103,
                                               ROUND_UP(130, unit),
                                               ROUND_UP(SIZE(270, 2070), unit),
                                               .tied = layout % 2,
                                               .row_scales = layout % 3 == 0};
    }
    compare_shapes(shapes, LAYOUT_COUNT, SIZE(12, MAX_TOKENS));
}

static void feed_forward_agrees(void **state)
{
    (void)state;
    const struct random_shape shapes[] = {
        {"u", LAYOUT_4_MIN_32, LAYOUT_4_MIN_32, 100, 96, 1056, .row_scales = true},
        {"f", LAYOUT_5_ZERO_32, LAYOUT_8_ZERO_32, SIZE(100, 9000), 96, SIZE(96, 4352), .tied = true},
    };
    compare_shapes(shapes, COUNT_OF(shapes), SIZE(520, MAX_TOKENS));
}

static void attention_agrees(void **state)
{
    (void)state;
    const struct random_shape shapes[] = {
        {"a", LAYOUT_F16, LAYOUT_F16, 100, 64, .heads = SIZE(2, 12), .kv_heads = SIZE(1, 2), .head_size = 256},
        {"a", LAYOUT_F16, LAYOUT_BF16, 100, 64, .heads = SIZE(2, 16), .kv_heads = SIZE(2, 8), .head_size = 128,
         .no_rope = true},
        {"aa", LAYOUT_F16, LAYOUT_F16, 100, 100, .heads = 6, .kv_heads = 2, .head_size = 64, .plain_attention = true},
    };
    compare_shapes(shapes, COUNT_OF(shapes), SIZE(150, MAX_TOKENS));
}

static void attention_over_bytes_agrees(void **state)
{
    (void)state;
    const struct random_shape shapes[] = {
        {"a", LAYOUT_F16, LAYOUT_F16, 100, 64, .heads = SIZE(2, 12), .kv_heads = SIZE(1, 2), .head_size = 256,
         .kv_bytes = true},
        {"a", LAYOUT_F16, LAYOUT_F16, 100, 100, .heads = 6, .kv_heads = 2, .head_size = 64, .kv_bytes = true},
    };
    compare_shapes(shapes, COUNT_OF(shapes), SIZE(150, MAX_TOKENS));
}

/* A drafter's rows depend on their block, so both back ends get the same blocks. */
static void block_drafters_agree(void **state)
{
    (void)state;
    const struct random_shape shapes[] = {
        {"bc", LAYOUT_F16, LAYOUT_F16, 100, 64, 96, 4, 2, 64, .window = 70, .conv_taps = 2, .summary = 40,
         .sees_ahead = true},
        {"b", LAYOUT_F16, LAYOUT_F16, 100, 64, 0, SIZE(2, 32), SIZE(1, 8), 128, .sees_ahead = true},
        {"b", LAYOUT_F16, LAYOUT_F16, 100, 64, 0, 2, 2, 64, .window = SIZE(20, 300)},
        {"FfFM", LAYOUT_F16, LAYOUT_F16, 100, 100, .ffn = 96},
    };
    const int blocks[] = {MAX_BLOCK_ROWS, 8, 2, 16, 0}, tokens = SIZE(220, MAX_TOKENS);
    for (const struct random_shape *shape = shapes; shape < shapes + COUNT_OF(shapes); shape++) {
        float *logits[2];
        for (int i = 0; i < 2; i++) {
            struct subject subject = open_subject(shape, i ? "cuda" : "cpu", NULL);
            logits[i] = score(&subject, tokens, blocks);
            subject.backend->ops->close(subject.backend);
        }
        assert_true(agrees_with_cpu(shape, tokens, logits[1], logits[0]));
        free(logits[0]);
        free(logits[1]);
    }
}

static void recurrence_agrees(void **state)
{
    (void)state;
    const struct random_shape shapes[] = {
        {"d", LAYOUT_F16, LAYOUT_F16, 100, 64, .key_heads = 2, .value_heads = SIZE(4, 6)},
        {"dd", LAYOUT_F16, LAYOUT_BF16, 100, 64, .key_heads = 2, .value_heads = 4, .heads_tiled = true},
        {"mm", LAYOUT_F16, LAYOUT_F16, 100, 64, .mamba_heads = SIZE(4, 24), .mamba_head_size = 80, .mamba_groups = 2},
    };
    compare_shapes(shapes, COUNT_OF(shapes), SIZE(50, MAX_TOKENS));
}

static void experts_agree(void **state)
{
    (void)state;
    const struct random_shape shapes[] = {
        {"x", LAYOUT_F16, LAYOUT_F16, 100, 100, 70, .experts = SIZE(12, 256), .experts_used = SIZE(3, 8),
         .shared_ffn = 90},
        {"x", LAYOUT_F16, LAYOUT_BF16, 100, SIZE(64, 2100), 40, .experts = SIZE(11, 300), .experts_used = 10},
        {"nn", LAYOUT_F16, LAYOUT_F16, 100, 64, 136, .experts = SIZE(6, 40), .experts_used = 2, .shared_ffn = 1100},
    };
    compare_shapes(shapes, COUNT_OF(shapes), SIZE(40, MAX_TOKENS));
}

/* The whole prompt is streamed to the device, and its small cuts are computed by the CPU. */
static void experts_in_main_memory_agree(void **state)
{
    (void)state;
    struct random_shape shapes[LAYOUT_COUNT];
    for (enum layout_id layout = 0; layout < LAYOUT_COUNT; layout++) {
        enum layout_id other = layout % 4 ? layout : LAYOUT_4_ZERO_32;
        int unit = MAX(layouts[layout].block, 32);
        shapes[layout] = (struct random_shape){layout % 5 == 1 ? "nn" : SIZE("x", "xx"),
                                               layout,
                                               other,
                                               100,
                                               ROUND_UP(SIZE(32, 600), unit),
                                               ROUND_UP(SIZE(32, 300), unit),
                                               .experts = SIZE(2, 24),
                                               .experts_used = SIZE(1, 4),
                                               .shared_ffn = SIZE(0, 256),
                                               .row_scales = layout % 3 == 0,
                                               .host_experts = true,
                                               .paged_experts = layout % 5 == 0};
    }
    compare_shapes(shapes, LAYOUT_COUNT, MAX_CPU_EXPERT_ROWS + SIZE(1, 100));
}

static void layers_split_with_the_cpu_agree(void **state)
{
    (void)state;
    struct random_shape shape = {
        "afdfa",          LAYOUT_F16,   LAYOUT_F16,         100, 100, 64, 2, 1, 64, .key_heads = 1,
        .value_heads = 2, .tied = true, .cpu_layers = 1 | 4};
    compare_shapes(&shape, 1, SIZE(70, MAX_TOKENS));
}

static void a_full_width_block_agrees(void **state)
{
    (void)state;
    if (SIZE(true, false))
        skip(); /* it would take hours */
    /* Many small products share a multiprocessor in the second, which is where a race in the rings shows. */
    const struct random_shape shapes[] = {
        {"dfaf", LAYOUT_4_MIN_256, LAYOUT_4_MIN_256, 4000, 5120, 17408, 24, 4, 256, .key_heads = 16, .value_heads = 48},
        {"x", LAYOUT_4_MIN_256, LAYOUT_4_MIN_256, 1000, 2048, 512, .experts = 128, .experts_used = 8,
         .shared_ffn = 512},
    };
    compare_shapes(shapes, COUNT_OF(shapes), MAX_TOKENS);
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
    run_step(&s, &(struct step){rows, &span, outputs, SAMPLED_ROWS, 1, SAMPLED_ROWS, NULL});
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
        cmocka_unit_test(every_layout_multiplies),
        cmocka_unit_test(attention_agrees),
        cmocka_unit_test(recurrence_agrees),
        cmocka_unit_test(feed_forward_agrees),
        cmocka_unit_test(experts_agree),
        cmocka_unit_test(a_full_width_block_agrees),
        cmocka_unit_test(sampling_agrees),
        cmocka_unit_test(attention_over_bytes_agrees),
        cmocka_unit_test(block_drafters_agree),
        cmocka_unit_test(experts_in_main_memory_agree),
        cmocka_unit_test(layers_split_with_the_cpu_agree),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
