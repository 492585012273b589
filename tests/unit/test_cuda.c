/* The CUDA back end against the CPU's float arithmetic, against itself bit for bit, and against the golden digests.
 * Skipped where there is no GPU. An argument names the tests to run, as a pattern, and a second those to leave out. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "backend/compact_format.h"
#include "backend/cpu/offload.h"
#include "backend/cuda/cuda.h"
#include "backend/cuda/trace.h"
#include "base/alloc.h"
#include "base/system.h"
#include "runtime/devices.h"
#include "support/golden.h"
#include "support/random_model.h"

/* The emulator is far slower, so it gets the least that still takes every path. */
#ifdef EMULATED
#define SIZE(emulated, real) (emulated)
#else
#define SIZE(emulated, real) (real)
#endif

enum { MAX_TOKENS = 1300, MAX_SCORED = 100 };
enum { SAMPLED_VOCABULARY = SIZE(9001, 70001), SAMPLED_ROWS = SIZE(32, 96) };

struct gpu_case {
    const char *name;
    /* On any row's distance from the reference, relative to the reference's length. It is about 1.3 times what the
     * emulator gives, or an H100, which runs wider layers and more rows. */
    double bound;
    struct random_shape shape;
};

/* What a group of cases runs on the emulator. A real GPU gets longer sequences, and more of them. */
struct emulated_work {
    int lengths[3];
    int scored_rows;   /* of the first sequence, since sampling is slow there; 0 is MAX_SCORED */
    bool random_spans; /* in place of the fixed cuttings */
};

static struct test_model *open_model(const struct random_shape *shape, const char *backend, const char *kernels)
{
    struct error err;
    struct backend_options options = {
        .name = backend, .kernels = kernels, .threads = SIZE(1, 0), .kv_bits = shape->kv_bits};
    struct device *device = device_open(&options, &err), *last = device;
    for (int i = 0; last && shape->card_layers && (i + 1) * shape->card_layers < (int)strlen(shape->layers); i++)
        last = last->next_card = device_open(&options, &err);
    struct test_model *model = last ? random_model_load(device, shape, &err) : NULL;
    if (!model) {
        fail_msg("%s", err.message);
        abort();
    }
    return model;
}

/* With coded weights the CPU would round activations to 8 bits, which would hide the GPU's smaller errors. */
static struct test_model *open_reference(struct random_shape shape, int stop_at_router)
{
    shape.dequantised = true;
    shape.paged_experts = false, shape.card_layers = 0;
    shape.kv_bits = shape.kv_bits == 4 ? 0 : shape.kv_bits;
    shape.stop_at_router = stop_at_router;
    return open_model(&shape, "cpu", NULL);
}

/* Marks the rows at which an error within the bound could tip some router, whose logits have a deviation near 1.
 * These models have no mixer, so the other rows are not affected. */
static void find_near_ties(const struct gpu_case *c, const struct workload *workload, bool *near_ties)
{
    const struct random_shape *shape = &c->shape;
    for (int i = 0; shape->layers[i]; i++) {
        if (!strchr("xn", shape->layers[i]) || shape->experts_used == shape->experts)
            continue;
        assert_true(!strpbrk(shape->layers, "adwm") && !shape->drafter);
        struct test_model *model = open_reference(*shape, i + 1);
        struct outcome *inputs = run_in_cuts(model, workload, NULL);
        for (int row = 0; row < inputs->row_count; row++)
            near_ties[row] |= random_model_routing_margin(model, inputs->rows[row].hidden) < 3 * c->bound;
        outcome_free(inputs);
        model->close(model);
    }
}

static bool agrees_with_cpu(const struct gpu_case *c, const struct workload *workload, const struct outcome *got)
{
    struct test_model *cpu = open_reference(c->shape, 0);
    struct outcome *want = run_in_cuts(cpu, workload, NULL);
    cpu->close(cpu);
    bool *near_ties = xcalloc((size_t)want->row_count, sizeof *near_ties);
    find_near_ties(c, workload, near_ties);

    /* An indexer's ties are not known here, so a tenth of the rows may choose other keys. */
    int other_routes = 0, most_other_keys = strchr(c->shape.layers, 's') ? want->row_count / 10 : 0;
    double worst = 0;
    for (int i = 0; i < want->row_count; i++) {
        double error = fmax(relative_error(got->rows[i].logits, want->rows[i].logits, want->vocabulary),
                            relative_error(got->rows[i].hidden, want->rows[i].hidden, want->hidden));
        if (error > c->bound && isfinite(error) && (near_ties[i] || most_other_keys-- > 0))
            other_routes++;
        else
            worst = fmax(worst, error);
    }
    bool agrees = worst <= c->bound;
    print_message("%-28s is within %.2e of the CPU; the bound is %.1e%s\n", c->name, worst, c->bound,
                  agrees ? "" : ": TOO FAR");
    if (other_routes)
        print_message("  but for %d of %d rows, whose router or indexer is nearly tied\n", other_routes,
                      want->row_count);
    free(near_ties);
    outcome_free(want);
    return agrees;
}

/* Between them, every width of matrix product and attention tile, and both forms of DeltaNet. */
static const int *const cuttings[] = {
    NULL,
#ifdef EMULATED
    (const int[]){1, 2, 9, 17, 33, 65, 1, 5, 250, 0},
#else
    (const int[]){1, 1, 1, 2, 3, 5, 8, 1, 1, 4, 0},
    (const int[]){9, 16, 17, 31, 33, 64, 0},
    (const int[]){65, 128, 129, 256, 513, 70, 0},
#endif
};

static struct workload workload_for(struct emulated_work work)
{
    if (SIZE(false, true))
        return (struct workload){{MAX_TOKENS, 400, 130, 65, 20, 3}, MAX_TOKENS, DIVIDE_UP(MAX_TOKENS, MAX_SCORED)};
    int score_every = DIVIDE_UP(work.lengths[0], work.scored_rows ? work.scored_rows : MAX_SCORED);
    return (struct workload){{work.lengths[0], work.lengths[1], work.lengths[2]}, work.lengths[0], score_every};
}

/* Returns how many checks failed, so that one run on a GPU shows them all. */
static int check_case(const struct gpu_case *c, struct emulated_work work)
{
    struct workload workload = workload_for(work);
    const char *paths[4];
    struct outcome *want = NULL;
    int failures = 0, cutting_count = SIZE(work.random_spans, false) ? 0 : (int)COUNT_OF(cuttings);
    for (int path = 0, path_count = cuda_kernel_names(paths, 4); path < path_count; path++) {
        if (strstr(paths[path], "integer"))
            continue;
        struct test_model *gpu = open_model(&c->shape, "cuda", paths[path]);
        if (path == 0) {
            want = run_in_cuts(gpu, &workload, cuttings[0]);
            failures += !agrees_with_cpu(c, &workload, want) + !matches_golden(c->name, gpu->backend, want);
        }
        for (int i = path == 0; i < cutting_count; i++)
            failures += outcome_differs(run_in_cuts(gpu, &workload, cuttings[i]), want, "%s, %s path, cutting %d",
                                        c->name, paths[path], i);
        for (int i = 0; i < SIZE(work.random_spans, 3); i++) {
            int seed = 100 * (int)strlen(c->name) + 10 * path + i;
            failures += outcome_differs(run_randomly(gpu, &workload, (uint64_t)seed), want, "%s, %s path, seed %d",
                                        c->name, paths[path], seed);
        }
        gpu->close(gpu);
    }
    if (want)
        outcome_free(want);
    return failures;
}

static void check_each(int (*check)(const struct gpu_case *, struct emulated_work), const struct gpu_case *cases,
                       size_t count, struct emulated_work work)
{
    int failures = 0;
    for (size_t i = 0; i < count; i++)
        failures += check(&cases[i], work);
    assert_int_equal(failures, 0);
}

static void check_cases(const struct gpu_case *cases, size_t count, struct emulated_work work)
{
    check_each(check_case, cases, count, work);
}

/* The CPU computes the short cuts of a model that is in main memory, so that shows the arithmetic to be the CPU's. */
static int check_placements(const struct gpu_case *c, struct emulated_work work)
{
    struct workload workload = workload_for(work);
    struct random_shape shapes[] = {c->shape, c->shape, c->shape};
    shapes[0].card_layers = shapes[1].card_layers = 0, shapes[1].host_products = true;
    struct test_model *gpu = open_model(shapes, "cuda", "integer");
    struct outcome *want = run_in_cuts(gpu, &workload, NULL);
    int failures = !agrees_with_cpu(c, &workload, want) + !matches_golden(c->name, gpu->backend, want);
    char *arithmetic = xstrdup(gpu->backend->arithmetic);
    gpu->close(gpu);

    static const char *const places[] = {"resident", "in main memory", "on cards"};
    const char *paths[4];
    int path_count = cuda_kernel_names(paths, 4);
    for (int place = 0; place < 2 + (c->shape.card_layers > 0); place++) {
        gpu = open_model(&shapes[place], "cuda", place ? "integer" : paths[path_count - 1]);
        if (place < 2 || !gpu->backend->has_windows)
            assert_string_equal(gpu->backend->arithmetic, arithmetic);
        for (int i = SIZE(place < 2, 0); i < SIZE(2 - (place == 2), (int)COUNT_OF(cuttings)); i++)
            failures += outcome_differs(run_in_cuts(gpu, &workload, cuttings[i]), want, "%s, %s path, cutting %d",
                                        c->name, places[place], i);
        for (int seed = 0; seed < SIZE(work.random_spans && place, 2); seed++)
            failures += outcome_differs(run_randomly(gpu, &workload, (uint64_t)seed), want, "%s, %s path, seed %d",
                                        c->name, places[place], seed);
        gpu->close(gpu);
    }
    free(arithmetic);
    outcome_free(want);
    return failures;
}

/* Bounds on the integer path are for activations of 8 bits, which the reference does not round. */
static void integer_layouts_multiply(void **state)
{
    (void)state;
    struct gpu_case cases[LAYOUT_COUNT];
    char names[LAYOUT_COUNT][64];
    size_t count = 0;
    for (enum layout_id layout = LAYOUT_BF16 + 1; layout < LAYOUT_COUNT; layout++, count++) {
        int unit = MAX(layouts[layout].block, 32);
        snprintf(names[count], sizeof *names, "layouts/%s", layouts[layout].name);
        cases[count] = (struct gpu_case){names[count], layouts[layout].block == 256 ? 0.043 : 0.024,
                                         .shape = {"f", layout, layout, 103, ROUND_UP(SIZE(130, 2400), unit),
                                                   ROUND_UP(SIZE(270, 4700), unit), .tied = layout % 2,
                                                   .row_scales = layout % 3 == 0, .biases = layout % 4 == 0}};
    }
    check_each(check_placements, cases, count, (struct emulated_work){.lengths = {49}, .scored_rows = 7});
}

static void integer_models_agree(void **state)
{
    (void)state;
    const struct gpu_case cases[] = {
        {"hybrid-mtp", SIZE(0.078, 0.097),
         .shape = {"dfau", LAYOUT_4_ZERO_32, LAYOUT_4_MIN_64, 300, 64, 64, 2, 1, 64, .key_heads = 1, .value_heads = 2,
                   .tied = true, .card_layers = 2, .drafter = "iaf", .draft_vocabulary = 256}},
        {"experts", 0.02,
         .shape = {"x", LAYOUT_4_MIN_32, LAYOUT_4_FP4_16, 100, SIZE(96, 2080), SIZE(32, 544), .experts = SIZE(6, 64),
                   .experts_used = SIZE(2, 8), .shared_ffn = 64}},
        {"gemma", SIZE(0.04, 0.14),
         .shape = {"wxtf", LAYOUT_8_ZERO_32, LAYOUT_8_ZERO_32, 100, 64, 32, .experts = 2, .experts_used = 2,
                   .shared_ffn = 32, .window = 20, .window_heads = 2, .window_kv_heads = 1, .window_head_size = 64,
                   .token_input = 32, .as_gemma = true, .images = true}},
        {"gpt-oss", 0.017,
         .shape = {"ax", LAYOUT_4_FP4_32, LAYOUT_8_ZERO_32, 100, 64, 32, 2, 1, 64, .plain_attention = true,
                   .experts = 2, .experts_used = 2, .as_gpt_oss = true, .biases = true}},
        {"latents", SIZE(0.059, 0.1),
         .shape = {"ln", LAYOUT_4_ZERO_32, LAYOUT_8_ZERO_32, 100, 64, 32, 2, .head_size = 32, .experts = 2,
                   .experts_used = 2, .latent = 512, .expert_latent = 32}},
        {"convolution-streams", SIZE(0.034, 0.059),
         .shape = {"vf", LAYOUT_5_ZERO_32, LAYOUT_5_ZERO_32, 100, 64, 32, .streams = 2}},
    };
    check_each(check_placements, cases, COUNT_OF(cases),
               (struct emulated_work){{70, 9}, .scored_rows = 14, .random_spans = true});
}

/* The step is long enough to be cut into parts, with which three cards overlap. */
static void integer_cards_overlap(void **state)
{
    (void)state;
    const struct gpu_case cases[] = {
        {"three-cards", SIZE(0.051, 0.06),
         .shape = {"vaf", LAYOUT_4_ZERO_32, LAYOUT_4_ZERO_32, 100, 32, 32, 1, 1, 64, .card_layers = 1}},
        {"two-cards-windows", SIZE(0.045, 0.073),
         .shape = {"wwa", LAYOUT_4_ZERO_32, LAYOUT_4_ZERO_32, 100, 32, 32, 1, 1, 64, .window = 70, .window_heads = 1,
                   .window_kv_heads = 1, .window_head_size = 64, .card_layers = 2}},
    };
    check_each(check_placements, cases, COUNT_OF(cases), (struct emulated_work){.lengths = {520}, .scored_rows = 10});
}

/* The reference has the same weights in their layout. Coded ones also run from main memory. */
static int check_form(const struct gpu_case *c, struct emulated_work work)
{
    struct workload workload = workload_for(work);
    bool coded = layouts[c->shape.layout].block;
    struct random_shape shape = c->shape;
    shape.expanded = true;
    struct test_model *gpu = open_model(&shape, "cuda", coded ? "integer" : NULL);
    struct outcome *want = run_in_cuts(gpu, &workload, NULL);
    size_t expanded_bytes = gpu->backend->weight_bytes;
    gpu->close(gpu);
    int failures = !isfinite(relative_error(want->rows->logits, want->rows->logits, want->vocabulary));
    for (int place = 0; place <= coded; place++) {
        shape.expanded = false, shape.host_products = place;
        gpu = open_model(&shape, "cuda", coded ? "integer" : NULL);
        assert_true(place || gpu->backend->weight_bytes < expanded_bytes);
        for (int i = 0; i < SIZE(shape.host_experts ? 1 : 2, (int)COUNT_OF(cuttings)); i++)
            failures += outcome_differs(run_in_cuts(gpu, &workload, cuttings[i]), want, "%s, %s path, cutting %d",
                                        c->name, place ? "main memory's" : "resident", i);
        gpu->close(gpu);
    }
    outcome_free(want);
    return failures;
}

static void compact_forms_change_no_bit(void **state)
{
    (void)state;
    struct gpu_case cases[2 * COMPACT_COUNT];
    size_t count = 0;
    for (const struct compact *form = compacts; form < compacts + COMPACT_COUNT; form++) {
        for (enum layout_id layout = 0; layout < LAYOUT_COUNT; layout++) {
            int unit = layouts[layout].block;
            bool mixed = layout == LAYOUT_4_MIN_32; /* a product then has an ordinary part too */
            if (fits_form(layout, *form))
                cases[count++] = (struct gpu_case){
                    form->name,
                    .shape = {form == &compacts[COMPACT_IQ2_XS] ? "x"
                              : mixed                           ? "f"
                                                                : "u",
                              layout, mixed ? LAYOUT_4_ZERO_32 : layout, 103, ROUND_UP(SIZE(130, 2400), unit),
                              ROUND_UP(SIZE(form->index_bits == 9 ? 270 : 130, 700), unit), .experts = 4,
                              .experts_used = 2, .tied = true, .form = form}};
        }
    }
    check_each(check_form, cases, count, (struct emulated_work){.lengths = {49}, .scored_rows = 7});
}

static void fp8_changes_no_bit(void **state)
{
    (void)state;
    for (const struct compact *form = fp8_compacts; form < fp8_compacts + FP8_FORMS; form++) {
        enum layout_id layout = form == &fp8_compacts[FP8_MX] ? LAYOUT_BF16 : LAYOUT_F16;
        struct gpu_case resident = {form->name, .shape = {"fa", layout, LAYOUT_F16, 103, 160, SIZE(288, 2080), 1, 1, 64,
                                                          .tied = true, .form = form, .row_scales = true}};
        check_each(check_form, &resident, 1, (struct emulated_work){.lengths = {20}, .scored_rows = 10});
        struct gpu_case streamed = {form->name, .shape = {"x", layout, layout, 100, 160, 32, .experts = 2,
                                                          .experts_used = 1, .form = form, .host_experts = true}};
        check_each(check_form, &streamed, 1, (struct emulated_work){{MAX_OFFLOADED_ROWS + 1}, .scored_rows = 10});
    }
}

static void every_layout_multiplies(void **state)
{
    (void)state;
    struct gpu_case cases[LAYOUT_COUNT];
    char names[LAYOUT_COUNT][64];
    for (enum layout_id layout = 0; layout < LAYOUT_COUNT; layout++) {
        /* Sizes are no multiple of a tile wherever the layout allows it. */
        int unit = layouts[layout].block ? MAX(layouts[layout].block, 32) : 1;
        double bound = layouts[layout].group < layouts[layout].block ? 0.003 : 0.0013; /* sub-scales round once more */
        snprintf(names[layout], sizeof *names, "layouts/%s", layouts[layout].name);
        cases[layout] =
            (struct gpu_case){names[layout], bound,
                              .shape = {"f", layout, layout, 103, ROUND_UP(130, unit), ROUND_UP(SIZE(270, 2070), unit),
                                        .tied = layout % 2, .row_scales = layout % 3 == 0}};
    }
    check_cases(cases, LAYOUT_COUNT, (struct emulated_work){.lengths = {12}});
}

static void feed_forward_agrees(void **state)
{
    (void)state;
    const struct gpu_case cases[] = {
        {"ungated-ffn", SIZE(0.0011, 0.0014),
         .shape = {"u", LAYOUT_4_MIN_32, LAYOUT_4_MIN_32, 100, 96, 1056, .row_scales = true}},
        {"mixed-ffn", 0.0014,
         .shape = {"f", LAYOUT_5_ZERO_32, LAYOUT_8_ZERO_32, SIZE(100, 9000), 96, SIZE(96, 4352), .tied = true}},
    };
    check_cases(cases, COUNT_OF(cases), (struct emulated_work){.lengths = {520}});
}

static void attention_agrees(void **state)
{
    (void)state;
    const struct gpu_case cases[] = {
        {"attention-256", 0.0018,
         .shape = {"a", LAYOUT_F16, LAYOUT_F16, 100, 64, .heads = SIZE(2, 12), .kv_heads = SIZE(1, 2),
                   .head_size = 256}},
        {"attention-128", SIZE(0.002, 0.0014),
         .shape = {"a", LAYOUT_F16, LAYOUT_BF16, 100, 64, .heads = SIZE(2, 16), .kv_heads = SIZE(2, 8),
                   .head_size = 128, .no_rope = true}},
        {"attention-64", 0.0012,
         .shape = {"aa", LAYOUT_F16, LAYOUT_F16, 100, 100, .heads = 6, .kv_heads = 2, .head_size = 64,
                   .plain_attention = true}},
    };
    check_cases(cases, COUNT_OF(cases), (struct emulated_work){.lengths = {150}});
}

static void attention_over_bytes_agrees(void **state)
{
    (void)state;
    const struct gpu_case cases[] = {
        {"kv8-attention-256", 0.035,
         .shape = {"a", LAYOUT_F16, LAYOUT_F16, 100, 64, .heads = SIZE(2, 12), .kv_heads = SIZE(1, 2), .head_size = 256,
                   .kv_bits = 8}},
        {"kv8-attention-64", 0.008,
         .shape = {"a", LAYOUT_F16, LAYOUT_F16, 100, 100, .heads = 6, .kv_heads = 2, .head_size = 64, .kv_bits = 8}},
    };
    check_cases(cases, COUNT_OF(cases), (struct emulated_work){.lengths = {150}});
}

/* The CPU's scales are for whole heads, so its errors are others, and the reference keeps 16 bits. */
static void attention_over_nibbles_agrees(void **state)
{
    (void)state;
    const struct gpu_case cases[] = {
        {"kv4-attention-256", 0.25,
         .shape = {"a", LAYOUT_F16, LAYOUT_F16, 100, 64, .heads = SIZE(2, 12), .kv_heads = SIZE(1, 2), .head_size = 256,
                   .kv_bits = 4}},
        {"kv4-attention-64", 0.19,
         .shape = {"a", LAYOUT_F16, LAYOUT_F16, 100, 100, .heads = 6, .kv_heads = 2, .head_size = 64,
                   .plain_attention = true, .kv_bits = 4}},
        {"kv4-latent", 0.28,
         .shape = {"l", LAYOUT_F16, LAYOUT_F16, 100, 64, .heads = 1, .head_size = 32, .latent = 512, .kv_bits = 4}},
    };
    check_cases(cases, COUNT_OF(cases), (struct emulated_work){{100}, .scored_rows = 20, .random_spans = true});
}

static void recurrence_agrees(void **state)
{
    (void)state;
    const struct gpu_case cases[] = {
        {"delta-net", SIZE(0.001, 0.0014),
         .shape = {"d", LAYOUT_F16, LAYOUT_F16, 100, 64, .key_heads = 2, .value_heads = SIZE(4, 6)}},
        {"tiled-delta-net", 0.0016,
         .shape = {"dd", LAYOUT_F16, LAYOUT_BF16, 100, 64, .key_heads = 2, .value_heads = 4, .heads_tiled = true}},
        {"mamba", SIZE(0.0017, 0.0011),
         .shape = {"mm", LAYOUT_F16, LAYOUT_F16, 100, 64, .mamba_heads = SIZE(4, 24), .mamba_head_size = 80,
                   .mamba_groups = 2}},
    };
    check_cases(cases, COUNT_OF(cases), (struct emulated_work){.lengths = {50}});
}

static void experts_agree(void **state)
{
    (void)state;
    const struct gpu_case cases[] = {
        {"shared-expert", SIZE(0.0008, 0.00082),
         .shape = {"x", LAYOUT_F16, LAYOUT_F16, 100, 100, 70, .experts = SIZE(12, 256), .experts_used = SIZE(3, 8),
                   .shared_ffn = 90}},
        {"ten-experts", SIZE(0.0007, 0.00084),
         .shape = {"x", LAYOUT_F16, LAYOUT_BF16, 100, SIZE(64, 2100), 40, .experts = SIZE(11, 300),
                   .experts_used = 10}},
        {"sigmoid-experts", SIZE(0.0009, 0.0011),
         .shape = {"nn", LAYOUT_F16, LAYOUT_F16, 100, 64, 136, .experts = SIZE(6, 40), .experts_used = 2,
                   .shared_ffn = 1100}},
    };
    check_cases(cases, COUNT_OF(cases), (struct emulated_work){.lengths = {40}});
}

/* Returns the failures. Some guesses must be wrong, and clearly more must be right than chance would give. */
static int check_guesses(const struct random_shape *shape)
{
    const struct workload few = {{8}, 8, 1}, workload = workload_for((struct emulated_work){.lengths = {17}});
    struct test_model *gpu = open_model(shape, "cuda", "portable");
    struct outcome *want = run_in_cuts(gpu, &workload, NULL);
    gpu->close(gpu);
    gpu = open_model(shape, "cuda", "hopper");
    int failures = outcome_differs(run_in_cuts(gpu, &workload, (const int[]){8, 2, 3, 4, 7, 1, 5, 0}), want,
                                   "%s, guessed", shape->layers);
    const struct kernel_trace *trace = cuda_start_trace(gpu->backend->device);
    outcome_free(run_in_cuts(gpu, &few, NULL));
    int layers = 0, guesses = 0, right = 0;
    for (const struct traced_kernel *k = trace->kernels; k < trace->kernels + trace->count; k++)
        layers += k->guesses > 0, guesses += k->guesses, right += k->right_guesses;
    cuda_stop_trace(gpu->backend->device);
    gpu->close(gpu);
    outcome_free(want);
    print_message("%s: %d of %d guesses are right\n", shape->layers, right, guesses);
    assert_int_equal(layers, strlen(shape->layers) - 1);
    double by_chance = guesses * (1 - pow(1 - (double)shape->experts_used / shape->experts, few.max_rows));
    assert_in_range(right, (int)ceil(1.25 * by_chance), guesses - 1);
    return failures;
}

static void guessed_experts_change_no_bit(void **state)
{
    (void)state;
    const char *paths[4];
    if (cuda_kernel_names(paths, 4) < 2 || strcmp(paths[1], "hopper") != 0) {
        print_message("Only the hopper path guesses experts\n");
        skip();
    }
    const struct random_shape shapes[] = {
        {"xxxx", LAYOUT_4_ZERO_32, LAYOUT_4_ZERO_32, 100, SIZE(96, 2048), SIZE(32, 512), .experts = SIZE(70, 200),
         .experts_used = SIZE(4, 8), .shared_ffn = SIZE(0, 512)},
        {"xxx", LAYOUT_F16, LAYOUT_F16, 100, SIZE(288, 1100), 40, .experts = SIZE(40, 128), .experts_used = SIZE(2, 6)},
        {"nnn", LAYOUT_F16, LAYOUT_F16, 100, 64, 40, .experts = 64, .experts_used = 4, .shared_ffn = SIZE(32, 1100)},
    };
    int failures = 0;
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        failures += check_guesses(&shapes[i]);
    assert_int_equal(failures, 0);
}

/* Of a prompt whose only output is its last row. */
static int layers_that_attend_for_all_rows(struct random_shape shape)
{
    enum { ROWS = 60 };
    struct test_model *gpu = open_model(&shape, "cuda", "portable");
    const struct kernel_trace *trace = cuda_start_trace(gpu->backend->device);
    struct step_row rows[ROWS];
    for (int i = 0; i < ROWS; i++)
        rows[i] = (struct step_row){i, ROW_PROMPT, .checkpoint = NO_STATE};
    struct step_span span = {.row_count = ROWS, .pages = (int32_t[]){0}, .state_in = NO_STATE, .state_out = 0};
    struct step_output output = {.row = ROWS - 1, .sample.sampling.top_p = 1};
    struct step step = {
        .rows = rows, .spans = &span, .outputs = &output, .row_count = ROWS, .span_count = 1, .output_count = 1};
    struct memory_plan plan = {
        .max_rows = ROWS, .max_spans = 1, .max_outputs = 1, .context = ROWS, .pages = 1, .states = 1};
    struct error err;
    assert_true(gpu->backend->ops->reserve(gpu->backend, &plan, &err));
    assert_true(gpu->run(gpu, &step, false, &err));
    int layers = 0;
    for (int i = 0; i < trace->count; i++)
        layers += !strcmp(trace->kernels[i].name, "attention: wide");
    cuda_stop_trace(gpu->backend->device);
    gpu->close(gpu);
    return layers;
}

static void the_last_layer_attends_only_for_outputs(void **state)
{
    (void)state;
    struct random_shape shape = {"afaf", LAYOUT_F16, LAYOUT_F16, 100, 64, 32, 1, 1, .head_size = 64};
    assert_int_equal(layers_that_attend_for_all_rows(shape), 1);
    shape.drafter = "iaf"; /* MTP's keys follow from every row */
    assert_int_equal(layers_that_attend_for_all_rows(shape), 2);
    shape.drafter = NULL, shape.layers = "afav"; /* and so does a later layer's state */
    assert_int_equal(layers_that_attend_for_all_rows(shape), 2);
}

static double traced_expert_bytes(struct test_model *gpu, int rows)
{
    const struct kernel_trace *trace = cuda_start_trace(gpu->backend->device);
    outcome_free(run_in_cuts(gpu, &(struct workload){{rows}, rows, rows}, NULL));
    double bytes = 0;
    for (int i = 0; i < trace->count; i++)
        bytes += trace->kernels[i].stacked ? trace->kernels[i].weight_bytes : 0;
    cuda_stop_trace(gpu->backend->device);
    return bytes;
}

/* Eight rows could choose all sixteen experts, but some choose alike. Many rows take several tiles of each. */
static void traces_count_the_experts_read(void **state)
{
    (void)state;
    const struct random_shape shape = {"x", LAYOUT_4_ZERO_32, LAYOUT_4_ZERO_32, 100, 32,
                                       32,  .experts = 16,    .experts_used = 2};
    for (int integer = 0; integer < 2; integer++) {
        struct test_model *gpu = open_model(&shape, "cuda", integer ? "integer" : "portable");
        double one = traced_expert_bytes(gpu, 1) / shape.experts_used, eight = traced_expert_bytes(gpu, 8) / one;
        assert_true(eight > shape.experts_used && eight < shape.experts && eight == floor(eight));
        assert_true(traced_expert_bytes(gpu, 100) == shape.experts * one);
        gpu->close(gpu);
    }
}

static void only_the_step_that_records_a_graph_is_cold(void **state)
{
    (void)state;
    struct test_model *gpu =
        open_model(&(struct random_shape){"", LAYOUT_F16, LAYOUT_F16, 64, 64, .tied = false}, "cuda", NULL);
    struct error err;
    assert_true(gpu->backend->ops->reserve(gpu->backend, &(struct memory_plan){1, 1, 1, 1, 1, .states = 1}, &err));
    for (int i = 0; i < 2; i++) {
        struct step step = {&(struct step_row){.checkpoint = NO_STATE},
                            &(struct step_span){1, 0, (const int32_t[]){0}, NO_STATE, .state_out = NO_STATE},
                            &(struct step_output){.row = 0},
                            1,
                            1,
                            .output_count = 1};
        assert_true(gpu->run(gpu, &step, false, &err));
        assert_int_equal(step.cold, i == 0);
    }
    gpu->close(gpu);
}

/* The whole prompt is streamed to the device, and its small cuts are computed by the CPU. */
static void experts_in_main_memory_agree(void **state)
{
    (void)state;
    struct gpu_case cases[LAYOUT_COUNT];
    char names[LAYOUT_COUNT][64];
    for (enum layout_id layout = 0; layout < LAYOUT_COUNT; layout++) {
        enum layout_id other = layout % 4 ? layout : LAYOUT_4_ZERO_32;
        int unit = MAX(layouts[layout].block, 32);
        const char *layers = layout % 5 == 1 ? "nn" : layout % 5 == 0 ? SIZE("x", "xx") : "x";
        /* These experts round their input to 8 bits, which magnifies any difference in it. From a float16 embedding,
         * the first layer's input has almost none. */
        double bound = SIZE(0.0013, layers[1] ? 0.013 : 0.0024);
        snprintf(names[layout], sizeof *names, "host-experts/%s", layouts[layout].name);
        cases[layout] = (struct gpu_case){names[layout], bound,
                                          .shape = {layers, layout, other, 100, ROUND_UP(SIZE(32, 600), unit),
                                                    ROUND_UP(SIZE(32, 300), unit), .experts = SIZE(2, 24),
                                                    .experts_used = SIZE(1, 4), .shared_ffn = SIZE(0, 256),
                                                    .row_scales = layout % 3 == 0, .host_experts = true,
                                                    .paged_experts = layout % 5 == 0, .float_embedding = true}};
    }
    check_cases(cases, LAYOUT_COUNT, (struct emulated_work){.lengths = {MAX_OFFLOADED_ROWS + 1}, .scored_rows = 33});
}

/* Every expert is chosen here, since a near tie in one row would reach all the later ones. */
static void whole_models_agree(void **state)
{
    (void)state;
    const struct gpu_case cases[] = {
        {"hybrid-mtp", SIZE(0.0015, 0.0021),
         .shape = {"daf", LAYOUT_F16, LAYOUT_BF16, 300, 64, 64, SIZE(2, 8), SIZE(1, 2), 64, .key_heads = 1,
                   .value_heads = 2, .drafter = "iaf", .draft_vocabulary = 256}},
        {"kv8-experts-mtp", SIZE(0.018, 0.051),
         .shape = {"ax", LAYOUT_4_MIN_32, LAYOUT_8_ZERO_32, 100, 64, 32, 2, 1, SIZE(64, 256), .tied = true,
                   .experts = 2, .experts_used = 2, .shared_ffn = 32, .kv_bits = 8, .drafter = "iax"}},
        {"mamba-host-experts", SIZE(0.0017, 0.0024),
         .shape = {"mn", LAYOUT_F16, LAYOUT_F16, 100, 64, 32, .experts = 2, .experts_used = 2, .mamba_heads = 2,
                   .mamba_head_size = 64, .mamba_groups = 1, .host_experts = true}},
        {"split-mtp", SIZE(0.0014, 0.0015),
         .shape = {"afdfa", LAYOUT_F16, LAYOUT_F16, 100, 100, 64, 2, 1, 64, .key_heads = 1, .value_heads = 2,
                   .tied = true, .cpu_layers = 1 | 4, .drafter = "iaf"}},
    };
    check_cases(cases, COUNT_OF(cases), (struct emulated_work){{70, 20, 6}, .scored_rows = 35, .random_spans = true});
}

static void convolutions_and_streams_agree(void **state)
{
    (void)state;
    const struct gpu_case cases[] = {
        {"short-conv", SIZE(0.0017, 0.0013),
         .shape = {"vv", LAYOUT_F16, LAYOUT_F16, 100, SIZE(100, 1100), .tied = true}},
        {"streams", SIZE(0.0012, 0.003),
         .shape = {"dx", LAYOUT_F16, LAYOUT_BF16, 100, SIZE(36, 2560), 32, .key_heads = 1, .value_heads = 2,
                   .experts = 2, .experts_used = 2, .shared_ffn = 32, .streams = 4}},
        /* Wide enough that the sums of the streams' gates are cut. */
        {"wide-streams", 0.001, .shape = {"f", LAYOUT_F16, LAYOUT_F16, 100, 260, 32, .streams = 4}},
        {"split-streams", 0.001,
         .shape = {"fgsx", LAYOUT_F16, LAYOUT_F16, 100, 64, 32, 2, 1, 64, .experts = 2, .experts_used = 2, .streams = 2,
                   .key_group = 4, .budget = 2048, .host_experts = true, .cpu_layers = 2 | 4}},
    };
    check_cases(cases, COUNT_OF(cases), (struct emulated_work){{40, 9}, .scored_rows = 20, .random_spans = true});
}

static void sparse_and_latent_attention_agree(void **state)
{
    (void)state;
    const struct gpu_case cases[] = {
        {"sparse", 0.0014,
         .shape = {"gs", LAYOUT_F16, LAYOUT_F16, 100, 36, 0, 2, 1, 64, .streams = 2, .key_group = 4, .budget = 24,
                   .images = true}},
        {"sparse-pairs", 0.0013,
         .shape = {"s", LAYOUT_F16, LAYOUT_F16, 100, 64, 0, SIZE(1, 24), SIZE(1, 2), SIZE(64, 256), .key_group = 2,
                   .budget = SIZE(70, 10)}},
        /* Its budget is past its length, since a near tie would reach the drafter's later rows. */
        {"streams-mtp", 0.0013,
         .shape = {"f", LAYOUT_F16, LAYOUT_F16, 100, 36, 32, 1, 1, 64, .streams = 2, .key_group = 4, .budget = 2048,
                   .drafter = "isf"}},
        {"latent-mtp", 0.0024,
         .shape = {"l", LAYOUT_F16, LAYOUT_BF16, 100, 64, 32, SIZE(2, 20), .head_size = SIZE(32, 192), .latent = 512,
                   .drafter = "ilf"}},
        {"kv8-latent", 0.044,
         .shape = {"l", LAYOUT_F16, LAYOUT_F16, 100, 64, .heads = 1, .head_size = 32, .latent = 512, .kv_bits = 8}},
        {"latent-experts", 0.0012,
         .shape = {"n", LAYOUT_F16, LAYOUT_F16, 100, SIZE(100, 1100), 40, .experts = 2, .experts_used = 2,
                   .shared_ffn = 32, .expert_latent = 36}},
    };
    check_cases(cases, COUNT_OF(cases), (struct emulated_work){{140, 9}, .scored_rows = 20, .random_spans = true});
}

static void block_drafters_agree(void **state)
{
    (void)state;
    const struct gpu_case cases[] = {
        {"dflash2", SIZE(0.0075, 0.0052),
         .shape = {"FfF", LAYOUT_F16, LAYOUT_F16, 100, 64, 96, 4, 2, 64, .drafter = "Mbc", .block_rows = 8,
                   .window = 70, .conv_taps = 2, .summary = 40, .whole_span = true}},
        {"dflash", SIZE(0.0038, 0.0044),
         .shape = {"aF", LAYOUT_F16, LAYOUT_F16, 100, 100, 32, SIZE(2, 32), SIZE(1, 8), 128, .drafter = "Mbc",
                   .block_rows = 17, .whole_span = true}},
        {"split-causal-dflash", SIZE(0.0057, 0.0058),
         .shape = {"fFfF", LAYOUT_F16, LAYOUT_F16, 100, 64, 32, 2, 2, 64, .cpu_layers = 1 | 4,
                   .drafter = SIZE("Mbc", "Mbcbc"), .block_rows = 16, .window = SIZE(20, 300)}},
    };
    check_cases(cases, COUNT_OF(cases), (struct emulated_work){{150, 24}, .scored_rows = 10, .random_spans = true});
}

/* Windows shorter than a page, of whole pages, and of more splits than one, beside full layers of another shape. */
static void windows_agree(void **state)
{
    (void)state;
    const struct gpu_case cases[] = {
        {"window-20", SIZE(0.002, 0.003),
         .shape = {"wa", LAYOUT_F16, LAYOUT_F16, 100, 64, .heads = 2, .kv_heads = 2, .head_size = 64, .window = 20,
                   .window_heads = 6, .window_kv_heads = 2, .window_head_size = SIZE(64, 256)}},
        {"window-128", SIZE(0.001, 0.0013),
         .shape = {"wdw", LAYOUT_F16, LAYOUT_F16, 100, 64, .key_heads = 1, .value_heads = 1, .window = SIZE(128, 512),
                   .window_heads = 2, .window_kv_heads = 1, .window_head_size = 128, .cpu_layers = 1}},
        {"kv8-window", SIZE(0.008, 0.0083),
         .shape = {"w", LAYOUT_F16, LAYOUT_F16, 100, 64, .window = SIZE(70, 333), .window_heads = 4,
                   .window_kv_heads = 1, .window_head_size = 64, .kv_bits = 8}},
    };
    check_cases(cases, COUNT_OF(cases), (struct emulated_work){{270, 24}, .scored_rows = 30, .random_spans = true});
}

static void biases_and_images_agree(void **state)
{
    (void)state;
    const struct gpu_case cases[] = {
        {"biases", SIZE(0.0024, 0.0025),
         .shape = {"afux", LAYOUT_F16, LAYOUT_F16, 100, 100, SIZE(70, 1100), 2, 1, 64, .experts = 2, .experts_used = 2,
                   .shared_ffn = 32, .biases = true}},
        {"images", SIZE(0.0025, 0.0017),
         .shape = {"af", LAYOUT_F16, LAYOUT_BF16, 100, 100, 64, 2, 1, 64, .plain_attention = true, .biases = true,
                   .images = true, .drafter = "iaf"}},
    };
    check_cases(cases, COUNT_OF(cases), (struct emulated_work){{60, 9}, .scored_rows = 30, .random_spans = true});
}

static void kinds_of_attention_agree(void **state)
{
    (void)state;
    const struct gpu_case cases[] = {
        {"gemma", SIZE(0.0026, 0.005),
         .shape = {"wxtatWAf",
                   LAYOUT_F16,
                   LAYOUT_F16,
                   100,
                   100,
                   40,
                   2,
                   1,
                   64,
                   .experts = 2,
                   .experts_used = 2,
                   .shared_ffn = 70,
                   .window = 20,
                   .window_heads = 2,
                   .window_kv_heads = 1,
                   .window_head_size = 64,
                   .token_input = 36,
                   .as_gemma = true,
                   .images = true,
                   .cpu_layers = 2 | 4}},
        {"attention-512", SIZE(0.0006, 0.0007),
         .shape = {"a", LAYOUT_F16, LAYOUT_F16, 100, 64, .heads = SIZE(1, 16), .kv_heads = SIZE(1, 2), .head_size = 512,
                   .plain_attention = true, .as_gemma = true}},
        {"kv8-attention-512", SIZE(0.021, 0.023),
         .shape = {"a", LAYOUT_F16, LAYOUT_F16, 100, 64, .heads = 1, .kv_heads = 1, .head_size = 512,
                   .plain_attention = true, .kv_bits = 8}},
        {"gpt-oss-growth", SIZE(0.0009, 0.0018),
         .shape = {"wax", LAYOUT_F16, LAYOUT_F16, 100, 64, 32, 2, 1, 64, .plain_attention = true, .experts = 2,
                   .experts_used = 2, .window = 20, .window_heads = 2, .window_kv_heads = 1, .window_head_size = 64,
                   .as_gpt_oss = true, .growth_period = 50, .biases = true}},
    };
    check_cases(cases, COUNT_OF(cases), (struct emulated_work){{150, 9}, .scored_rows = 15, .random_spans = true});
}

static void other_activations_agree(void **state)
{
    (void)state;
    const struct gpu_case streamed[] = {
        {"host-experts/geglu", 0.00046,
         .shape = {"x", LAYOUT_F16, LAYOUT_F16, 100, 32, 32, .experts = 2, .experts_used = 2, .shared_ffn = 32,
                   .as_gemma = true, .host_experts = true}},
        {"host-experts/clamped", 0.00073,
         .shape = {"x", LAYOUT_4_FP4_32, LAYOUT_4_FP4_32, 100, 32, 32, .experts = 2, .experts_used = 2,
                   .as_gpt_oss = true, .row_scales = true, .biases = true, .host_experts = true,
                   .float_embedding = true}},
    };
    check_cases(streamed, COUNT_OF(streamed), (struct emulated_work){{MAX_OFFLOADED_ROWS + 1}, .scored_rows = 33});
    const struct gpu_case wide = {
        "wide-token-inputs", SIZE(0.0004, 0.0008),
        .shape = {"tt", LAYOUT_F16, LAYOUT_F16, 100, 32, .token_input = 4100, .as_gemma = true}};
    check_cases(&wide, 1, (struct emulated_work){.lengths = {3}});
}

static void a_full_width_block_agrees(void **state)
{
    (void)state;
    if (SIZE(true, false))
        skip(); /* it would take hours */
    /* Many small products share a multiprocessor in the second, which is where a race in the rings shows. */
    const struct gpu_case cases[] = {
        {"full-width-block", 0.0056,
         .shape = {"dfaf", LAYOUT_4_MIN_256, LAYOUT_4_MIN_256, 4000, 5120, 17408, 24, 4, 256, .key_heads = 16,
                   .value_heads = 48}},
        {"full-width-experts", 0.0031,
         .shape = {"x", LAYOUT_4_MIN_256, LAYOUT_4_MIN_256, 1000, 2048, 512, .experts = 128, .experts_used = 8,
                   .shared_ffn = 512}},
    };
    check_cases(cases, COUNT_OF(cases), (struct emulated_work){0});
}

static size_t free_bytes_of(const char *card, size_t cap)
{
    setenv("EMULATED_CARD", card, true);
    struct device *device = cuda_open(&(struct backend_options){.gpu_memory = cap}, 0, &(struct error){0});
    unsetenv("EMULATED_CARD");
    assert_non_null(device);
    assert_int_equal(device->can.cpu_products, strcmp(card, "hopper") != 0);
    assert_int_equal(device->can.unified, !strcmp(card, "spark"));
    size_t bytes = device->ops->free_bytes(device);
    device->ops->close(device);
    return bytes;
}

static void other_cards_get_their_kernels_and_leave_room(void **state)
{
    (void)state;
    if (SIZE(false, true))
        skip();                                            /* only the emulator can be another card */
    const size_t gibibyte = 1 << 30, slack = gibibyte / 2; /* other tests take and free memory meanwhile */
    assert_int_equal(free_bytes_of("hopper", 8 * gibibyte) - free_bytes_of("geforce", 0), gibibyte);
    assert_int_equal(free_bytes_of("geforce", 8 * gibibyte), free_bytes_of("hopper", 8 * gibibyte));
    size_t share = system_available_memory() / 8 * 7;
    assert_in_range(free_bytes_of("spark", 0), share - MIN(share, gibibyte / 4 + slack), share - gibibyte / 4 + slack);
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
    request.runners_up = request.logprobs ? 0 : MAX_RUNNERS_UP;
    if (i / 8 % 2)
        request.edits = edits, request.edit_count = SAMPLED_VOCABULARY / 3;
    if (i / 16 % 2)
        request.allowed = mask;
    return request;
}

/* Runs a finished step again, with requests that come only after it has been submitted. */
static void expect_the_same_late(struct backend *backend, struct step step)
{
    enum { EVERY = 5 };
    static struct step_output late[SAMPLED_ROWS];
    const struct step_output *early = step.outputs;
    struct error err;
    step.outputs = late, step.output_count /= EVERY, step.samples_late = true;
    for (int i = 0; i < step.output_count; i++)
        late[i] = (struct step_output){.row = i * EVERY};
    backend->ops->encode(backend, &step, PROGRAM_STEP);
    assert_true(backend->ops->submit(backend, &err));
    for (int i = 0; i < step.output_count; i++)
        late[i].sample = early[late[i].row].sample;
    assert_true(backend->ops->await(backend, &err));
    for (int i = 0; i < step.output_count; i++)
        assert_memory_equal(&late[i].result, &early[late[i].row].result, sizeof late[i].result);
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
    struct test_model *model = open_model(&shape, backend, NULL);
    struct step_row rows[SAMPLED_ROWS];
    for (int i = 0; i < SAMPLED_ROWS; i++) {
        rows[i] = (struct step_row){(int32_t)(sample_mix((uint64_t)i + 1) % SAMPLED_VOCABULARY), ROW_PROMPT,
                                    .checkpoint = NO_STATE};
        outputs[i] = (struct step_output){.row = i, .sample = sample_case(i, edits, mask)};
    }
    struct step_span span = {
        .row_count = SAMPLED_ROWS, .pages = (const int32_t[]){0, 1}, .state_in = NO_STATE, .state_out = NO_STATE};
    struct step step = {rows, &span, outputs, .row_count = SAMPLED_ROWS, .span_count = 1, .output_count = SAMPLED_ROWS};
    struct memory_plan plan = {.max_rows = SAMPLED_ROWS,
                               .max_spans = 1,
                               .max_outputs = SAMPLED_ROWS,
                               .context = SAMPLED_ROWS,
                               .pages = 2,
                               .states = 1};
    struct error err;
    if (!model->backend->ops->reserve(model->backend, &plan, &err) || !model->run(model, &step, false, &err))
        fail_msg("%s", err.message);
    if (!strcmp(backend, "cuda"))
        expect_the_same_late(model->backend, step);
    model->close(model);
}

static void sampling_agrees(void **state)
{
    (void)state;
    static struct step_output cpu[SAMPLED_ROWS], gpu[SAMPLED_ROWS];
    sample_rows("cpu", cpu);
    sample_rows("cuda", gpu);
    /* The logits differ in their last bits, which may decide a close race. */
    int other_tokens = 0, other_runners_up = 0;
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
        bool same = true;
        for (int rank = 0; rank < cpu[i].sample.runners_up; rank++)
            same &= got->top[rank].token == want->top[rank].token;
        other_runners_up += !same;
    }
    assert_in_range(other_tokens, 0, 1);
    assert_in_range(other_runners_up, 0, 1);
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
    if (argc > 2)
        cmocka_set_skip_filter(argv[2]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_layout_multiplies),
        cmocka_unit_test(integer_layouts_multiply),
        cmocka_unit_test(compact_forms_change_no_bit),
        cmocka_unit_test(fp8_changes_no_bit),
        cmocka_unit_test(integer_models_agree),
        cmocka_unit_test(integer_cards_overlap),
        cmocka_unit_test(attention_agrees),
        cmocka_unit_test(recurrence_agrees),
        cmocka_unit_test(feed_forward_agrees),
        cmocka_unit_test(experts_agree),
        cmocka_unit_test(guessed_experts_change_no_bit),
        cmocka_unit_test(the_last_layer_attends_only_for_outputs),
        cmocka_unit_test(traces_count_the_experts_read),
        cmocka_unit_test(only_the_step_that_records_a_graph_is_cold),
        cmocka_unit_test(a_full_width_block_agrees),
        cmocka_unit_test(other_cards_get_their_kernels_and_leave_room),
        cmocka_unit_test(sampling_agrees),
        cmocka_unit_test(attention_over_bytes_agrees),
        cmocka_unit_test(sparse_and_latent_attention_agree),
        cmocka_unit_test(attention_over_nibbles_agrees),
        cmocka_unit_test(block_drafters_agree),
        cmocka_unit_test(convolutions_and_streams_agree),
        cmocka_unit_test(experts_in_main_memory_agree),
        cmocka_unit_test(whole_models_agree),
        cmocka_unit_test(windows_agree),
        cmocka_unit_test(biases_and_images_agree),
        cmocka_unit_test(kinds_of_attention_agree),
        cmocka_unit_test(other_activations_agree),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
