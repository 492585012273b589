/* The Vulkan back end against the CPU, and against itself bit for bit. Without a GPU it runs on lavapipe, under the
 * validation layers. One argument names the tests to run, as a pattern, and a second the path for products. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "backend/vulkan/internal.h"
#include "runtime/devices.h"
#include "runtime/runtime.h"
#include "support/random_model.h"
#include "support/spans.h"

static bool on_gpu;
static const char *paths[4];
static int path_count;
static const char *asked_path;

/* A software driver is slow, so it gets the least that still takes every path. */
#define SIZE(software, gpu) (on_gpu ? (gpu) : (software))

static void require(bool ok, const struct error *err)
{
    if (!ok) {
        fail_msg("%s", err->message);
        abort();
    }
}

static struct device *open_vulkan(const char *path, int kv_bits, struct vulkan_options limits)
{
    struct error err;
    limits.allows_software = limits.validates = !on_gpu;
    struct device *device = vulkan_open(
        &(struct backend_options){.kernels = path, .threads = SIZE(1, 0), .kv_bits = kv_bits}, &limits, &err);
    require(device, &err);
    return device;
}

static struct device *open_cpu(int kv_bits)
{
    struct error err;
    struct device *device =
        device_open(&(struct backend_options){"cpu", .threads = SIZE(1, 0), .kv_bits = kv_bits}, &err);
    require(device, &err);
    return device;
}

static struct test_model *load(struct device *device, const struct random_shape *shape)
{
    struct error err;
    struct test_model *model = random_model_load(device, shape, &err);
    require(model, &err);
    return model;
}

/* Products and sampling, in a graph that is only an embedding and a head. */

enum { TABLE_ROWS = 70 };

static struct backend *load_head(struct device *device, struct matrix_source table, struct matrix_source head, int rows)
{
    struct graph graph = {.layer_count = 1, .programs = {{0, 3}, {3, 3}}};
    int embedded = graph_add_value(&graph, (struct graph_value){.width = head.columns});
    int picked = graph_add_value(&graph, (struct graph_value){head.columns, .outputs_only = true});
    graph_add_op(&graph, (struct op){OP_EMBED, "embed", .out = embedded,
                                     .weights = graph_add_weights(&graph, (struct weights){{table}, .count = 1})});
    graph_add_op(&graph, (struct op){OP_COPY, "pick", .in = embedded, .out = picked});
    graph_add_op(&graph, (struct op){OP_SAMPLE, "head", .in = picked, .second = picked,
                                     .weights = graph_add_weights(&graph, (struct weights){{head}, .count = 1}),
                                     .sample.vocabulary = head.rows});
    struct error err;
    struct backend *backend = runtime_open(device, &graph, &(struct backend_options){0}, &err);
    require(backend && backend->ops->reserve(backend, &(struct memory_plan){rows, 1, rows, .context = rows}, &err),
            &err);
    return backend;
}

static void run_head(struct backend *backend, struct step_row *rows, struct step_output *outputs, int count)
{
    struct step_span span = {.row_count = count, .state_in = NO_STATE, .state_out = NO_STATE};
    struct step step = {rows, &span, outputs, count, 1, .output_count = count};
    struct error err;
    backend->ops->encode(backend, &step, PROGRAM_STEP);
    require(backend->ops->submit(backend, &err) && backend->ops->await(backend, &err), &err);
}

static float multiply_add(float a, float b, float c, bool fused)
{
    return fused ? fmaf(a, b, c) : a * b + c;
}

/* The formula of docs/cpu.md, also as a driver computes it that rounds twice in an fma. */
static float coded_product(const struct matrix_row *row, struct layout coding, const float *x, int columns, bool fused)
{
    float sum = 0;
    for (int first = 0; first < columns; first += coding.block) {
        float largest = 0;
        for (int i = first; i < first + coding.block; i++)
            largest = fmaxf(largest, fabsf(x[i]));
        int total = 0, min_total = 0;
        for (int i = first; i < first + coding.block; i++) {
            int code = (int)(multiply_add(x[i], largest > 0x1p-100f ? 127 / largest : 0, 0x1.8p23f, fused) - 0x1.8p23f);
            int value = coding.table ? code_tables[coding.table][row->codes[i]] : row->codes[i] - coding.zero;
            total += row->sub_scales[i / coding.group] * value * code;
            min_total += row->sub_mins[i / coding.group] * code;
        }
        float term = row->scales[first / coding.block] * (float)total;
        if (coding.has_min)
            term = multiply_add(-row->mins[first / coding.block], (float)min_total, term, fused);
        sum = multiply_add(term, largest / 127, sum, fused);
    }
    return sum * row->row_scale;
}

/* Returns each row's logits, and then its input. Two rows in three are given ones, of sizes from 2^-20 to 2^20. */
static float *multiply_rows(struct backend *backend, const struct matrix_source *head, int count)
{
    int width = head->rows + head->columns;
    float *results = xcalloc((size_t)count * (size_t)width, sizeof *results);
    struct step_row *rows = xcalloc((size_t)count, sizeof *rows);
    struct step_output *outputs = xcalloc((size_t)count, sizeof *outputs);
    for (int i = 0; i < count; i++) {
        float *input = results + i * width + head->rows;
        for (int k = 0; k < head->columns; k++) /* the second row starts with zeros */
            input[k] = i == 1 && k < 256 ? 0 : ldexpf(sample_uniform(1, i, k) - 0.5f, (i * 7 + k / 300) % 41 - 20);
        rows[i] = (struct step_row){(i * 23 + 5) % TABLE_ROWS, ROW_PROMPT, NO_STATE, .embedding = i % 3 ? input : NULL};
        outputs[i] = (struct step_output){i, .logits = results + i * width, .hidden = input};
    }
    run_head(backend, rows, outputs, count);
    free(rows);
    free(outputs);
    return results;
}

static void expect_products(float *results, const struct matrix_source *head, int count, bool fused)
{
    struct matrix_row row = matrix_row_new(head->columns);
    for (int output = 0; output < head->rows; output++) {
        head->read_row(head, output, &row);
        for (float *own = results; own < results + count * (head->rows + head->columns);
             own += head->rows + head->columns)
            own[output] = coded_product(&row, layouts[head->layout], own + head->rows, head->columns, fused);
    }
    matrix_row_free(&row);
}

static struct matrix_source matrix_of(int rows, int columns, enum layout_id layout, const struct compact *form,
                                      uint32_t seed)
{
    return form ? random_compact_matrix(rows, columns, layout, form, seed) : random_matrix(rows, columns, layout, seed);
}

/* Where the driver fuses, the wanted bits are the CPU back end's own. */
static int check_layout(enum layout_id layout, const struct compact *form, const char *path, const int *row_counts,
                        int count)
{
    int most = row_counts[count - 1], failures = 0;
    int columns = ROUND_UP(SIZE(layouts[layout].block == 256 ? 512 : 830, 9000), MAX(layouts[layout].block, 32));
    struct matrix_source table = matrix_of(TABLE_ROWS, columns, layout, form, 1);
    struct matrix_source head = matrix_of(SIZE(135, 300), columns, layout, form, 2);
    table.row_scales = head.row_scales = layout % 3 == 0;
    size_t row_bytes = (size_t)(head.rows + columns) * sizeof(float);

    struct backend *cpu = load_head(open_cpu(0), table, head, most);
    float *from_cpu = multiply_rows(cpu, &head, most), *want = xmemdup(from_cpu, (size_t)most, row_bytes);
    cpu->ops->close(cpu);
    struct backend *gpu = load_head(open_vulkan(path, 0, (struct vulkan_options){.tiled_from = 1}), table, head, most);
    if (strstr(gpu->arithmetic, "-unfused-")) {
        expect_products(want, &head, most, true);
        assert_memory_equal(want, from_cpu, (size_t)most * row_bytes);
        expect_products(want, &head, most, false);
    }
    for (int i = 0; i < count; i++) {
        float *got = multiply_rows(gpu, &head, row_counts[i]);
        if (memcmp((void *)got, (void *)want, (size_t)row_counts[i] * row_bytes) != 0)
            failures++, print_message("%s on %s: other bits in %d rows\n", layouts[layout].name, gpu->description,
                                      row_counts[i]);
        free(got);
    }
    gpu->ops->close(gpu);
    free(from_cpu);
    free(want);
    return failures;
}

/* A software driver takes seconds to compile each kernel. So there most layouts meet only the best path, in one shape.
 */
static void products_have_the_cpus_bits(void **state)
{
    enum layout_id layout = (enum layout_id)((const struct layout *)*state - layouts);
    bool is_long = layout == LAYOUT_4_MIN_256 || layout == LAYOUT_2_ZERO_64 || layout == LAYOUT_4_FP4_16;
    int failures = 0;
    for (int path = 0; on_gpu && path < path_count; path++)
        failures += check_layout(layout, NULL, paths[path], (const int[]){1, 2, 3, 7, 13, 40, 140}, 7);
    if (!on_gpu && asked_path)
        failures += check_layout(layout, NULL, asked_path, (const int[]){7, 19, 35}, 3);
    else if (!on_gpu)
        failures += check_layout(layout, NULL, NULL, (const int[]){is_long ? 35 : 1}, 1);
    if (!on_gpu && layout == LAYOUT_4_MIN_256)
        failures += check_layout(layout, NULL, paths[0], (const int[]){2}, 1);
    assert_int_equal(failures, 0);
}

static void compact_forms_have_the_cpus_bits(void **state)
{
    const struct compact *form = *state;
    int failures = 0, layout_count = 0;
    for (enum layout_id layout = 0; layout < LAYOUT_COUNT; layout++) {
        if (!fits_form(layout, *form) || (layout_count++ && !on_gpu))
            continue;
        for (int path = 0; on_gpu && path < path_count; path++)
            failures += check_layout(layout, form, paths[path], (const int[]){1, 3, 13, 140}, 4);
        if (!on_gpu)
            failures += check_layout(layout, form, asked_path, (const int[]){asked_path ? 35 : 1}, 1);
    }
    assert_int_equal(failures + !layout_count, 0);
}

/* The reference has the same weights in 16 bits. */
static void fp8_changes_no_bit(void **state)
{
    (void)state;
    for (const struct compact *form = fp8_compacts; form < fp8_compacts + FP8_FORMS; form++) {
        enum layout_id layout = form == &fp8_compacts[FP8_MX] ? LAYOUT_BF16 : LAYOUT_F16;
        struct matrix_source table = random_compact_matrix(TABLE_ROWS, 288, layout, form, 1);
        struct matrix_source head = random_compact_matrix(40, 288, layout, form, 2);
        float *results[2];
        size_t bytes[2];
        int rows = SIZE(2, 140);
        for (int i = 0; i < 2; i++, table.compact = head.compact = NULL) {
            struct backend *gpu =
                load_head(open_vulkan(NULL, 0, (struct vulkan_options){.tiled_from = 1}), table, head, rows);
            results[i] = multiply_rows(gpu, &head, rows), bytes[i] = gpu->weight_bytes;
            gpu->ops->close(gpu);
        }
        assert_true(bytes[0] < bytes[1] / 5 * 3);
        for (int i = 0; i < rows * (head.rows + head.columns); i++)
            assert_true(results[0][i] == results[1][i]); /* a zero may lose its sign */
        free(results[0]);
        free(results[1]);
    }
}

enum { SAMPLED_ROWS = 64, MOST_SAMPLED = 250001 };

static void read_exact_row(const struct matrix_source *source, int row, struct matrix_row *out)
{
    (void)source;
    float *values = (float *)out->codes;
    for (int i = 0; i < 4; i++) /* few enough values that some tie */
        values[i] = floorf(1024 * powf(sample_uniform(7, i, row), 4)) / 64;
}

static void sample_rows(struct device *device, int vocabulary, struct step_output *outputs)
{
    static const struct sampling rules[] = {
        {0, 0, 1, 0, 0},       {1, 0, 1, 0, 0},       {0.6f, 20, 0.95f, 0, 0}, {1, 0, 0.5f, 0, 0},
        {1.5f, 5000, 1, 0, 0}, {0.8f, 0, 1, 0.3f, 0}, {1, 1, 1, 0, 0},         {2, 900000, 0, 0, 0},
    };
    static const float inputs[4][4] = {{1, 0, 0, 0}, {0, -1, 0.5f, 0}, {0.25f, 0.25f, 0.25f, 0.25f}, {0, 0, 0, 8}};
    static struct logit_edit edits[MOST_SAMPLED / 3];
    static uint32_t masks[2][DIVIDE_UP(MOST_SAMPLED, 32)]; /* the second allows nothing */
    for (int i = 0; i < vocabulary / 3; i++)
        edits[i] = (struct logit_edit){3 * i, (float)(1 << i % 2), i % 50 == 7 ? NAN : (float)(i % 5) - 2};
    for (size_t i = 0; i < COUNT_OF(masks[0]); i++)
        masks[0][i] = (uint32_t)(sample_mix(i) & sample_mix(i + 77777));
    struct step_row rows[SAMPLED_ROWS];
    for (int i = 0; i < SAMPLED_ROWS; i++) {
        rows[i] = (struct step_row){0, ROW_PROMPT, NO_STATE, .embedding = inputs[i % 5 % 4]};
        struct sample_request request = {rules[i % 8], .logprobs = i % 3 != 0,
                                         .top_logprobs = i % 3 == 1 ? 1 + i % 20 : 0};
        request.sampling.seed = sample_mix((uint64_t)i);
        if (i / 8 % 2)
            request.edits = edits, request.edit_count = vocabulary / 3;
        request.allowed = i / 16 % 2 ? masks[i > 60] : NULL;
        outputs[i] = (struct step_output){i, .sample = request};
    }
    struct matrix_source head = {vocabulary, 4, LAYOUT_F32, .read_row = read_exact_row};
    struct backend *backend = load_head(device, random_matrix(1, 4, LAYOUT_F32, 1), head, SAMPLED_ROWS);
    run_head(backend, rows, outputs, SAMPLED_ROWS);
    backend->ops->close(backend);
}

/* These logits are exact on any device, so the tokens must be the CPU's. */
static void sampling_agrees(void **state)
{
    (void)state;
    static struct step_output cpu[SAMPLED_ROWS], gpu[SAMPLED_ROWS];
    sample_rows(open_cpu(0), SIZE(6001, MOST_SAMPLED), cpu);
    sample_rows(open_vulkan(NULL, 0, (struct vulkan_options){0}), SIZE(6001, MOST_SAMPLED), gpu);
    for (int i = 0; i < SAMPLED_ROWS; i++) {
        const struct sample_result *want = &cpu[i].result, *got = &gpu[i].result;
        if (got->chosen.token != want->chosen.token)
            fail_msg("case %d picks %d, and the CPU %d", i, got->chosen.token, want->chosen.token);
        assert_true(fabsf(got->chosen.logprob - want->chosen.logprob) < 1e-4f);
        for (int rank = 0; rank < MAX_TOP_LOGPROBS; rank++) {
            assert_int_equal(got->top[rank].token, want->top[rank].token);
            assert_true(fabsf(got->top[rank].logprob - want->top[rank].logprob) < 1e-4f);
        }
    }
}

/* Whole models, on the shared harness. */

struct model_case {
    const char *name;
    double bound; /* on any row's distance from the CPU's, relative to that row's length */
    struct random_shape shape;
};

/* With float weights and no KV cache, only the order of sums differs from the CPU's. A key or a value that lies near a
 * tie may round the other way, by 2^-11 of itself, or by 1/127 of its head's largest in 8 bits and a tenth in 4. So may
 * an activation, and every later block then rounds afresh. */
#define FLOATS 2e-5
#define HALVES 5e-4
#define BYTES 1e-2
#define CODES 5e-2
#define NIBBLES 3e-2

static bool agrees_with_cpu(const struct model_case *c, const struct workload *workload, const struct outcome *got)
{
    struct test_model *cpu = load(open_cpu(c->shape.kv_bits), &c->shape);
    struct outcome *want = run_in_cuts(cpu, workload, NULL);
    cpu->close(cpu);
    double worst = 0;
    for (int i = 0; i < want->row_count; i++)
        worst = fmax(worst, fmax(relative_error(got->rows[i].logits, want->rows[i].logits, want->vocabulary),
                                 relative_error(got->rows[i].hidden, want->rows[i].hidden, want->hidden)));
    print_message("%-20s is within %.1e of the CPU; the bound is %.0e%s\n", c->name, worst, c->bound,
                  worst <= c->bound ? "" : ": TOO FAR");
    outcome_free(want);
    return worst <= c->bound;
}

/* Steps are cut into many submissions, and long ones are tiled. Returns how many checks failed. */
static int check_model(const struct model_case *c, int length)
{
    struct workload workload = {{length, 20, 6}, length, .score_every = DIVIDE_UP(length, 10)};
    if (on_gpu)
        workload = (struct workload){{MAX(length, 400), 130, 65, 20, 3}, 400, .score_every = 7};
    struct vulkan_options limits = {.submission_work = 1e6, .tiled_from = 1};
    struct random_shape resident = c->shape;
    resident.host_experts = false;
    struct test_model *gpu = load(open_vulkan(asked_path, c->shape.kv_bits, limits), &resident);
    struct outcome *want = run_in_cuts(gpu, &workload, NULL);
    int failures = !agrees_with_cpu(c, &workload, want);
    if (c->shape.host_experts) { /* the other runs have them in main memory */
        char *arithmetic = xstrdup(gpu->backend->arithmetic);
        size_t weight_bytes = gpu->backend->weight_bytes;
        gpu->close(gpu);
        gpu = load(open_vulkan(asked_path, c->shape.kv_bits, limits), &c->shape);
        assert_string_equal(gpu->backend->arithmetic, arithmetic);
        assert_true(gpu->backend->weight_bytes < weight_bytes);
        free(arithmetic);
    }
    for (int seed = 0; seed < SIZE(1, 3); seed++)
        failures += outcome_differs(run_randomly(gpu, &workload, 10 * strlen(c->name) + (uint64_t)seed), want,
                                    "%s, at random", c->name);
    if (on_gpu)
        failures += outcome_differs(run_in_cuts(gpu, &workload, (const int[]){1, 2, 3, 8, 9, 17, 33, 65, 250, 0}), want,
                                    "%s, in cuts", c->name);
    gpu->close(gpu);
    outcome_free(want);
    return failures;
}

static void check_models(const struct model_case *cases, size_t count, int length)
{
    int failures = 0;
    for (size_t i = 0; i < count; i++)
        failures += check_model(&cases[i], length);
    assert_int_equal(failures, 0);
}

static void attention_agrees(void **state)
{
    (void)state;
    const struct model_case cases[] = {
        {"gated-256", HALVES,
         .shape = {"a", LAYOUT_F16, LAYOUT_F16, 100, 64, 0, SIZE(3, 12), SIZE(1, 2), 256, .images = true}},
        {"kv8-80", BYTES,
         .shape = {"a", LAYOUT_F16, LAYOUT_F16, 100, 64, 0, 4, 2, 80, .plain_attention = true, .kv_bits = 8}},
        {"gpt-oss", HALVES,
         .shape = {"wx", LAYOUT_F16, LAYOUT_F16, 100, 64, 32, .plain_attention = true, .experts = 2, .experts_used = 2,
                   .window = 70, .window_heads = 2, .window_kv_heads = 1, .window_head_size = 64, .as_gpt_oss = true,
                   .growth_period = 50, .biases = true}},
        {"latent", HALVES, .shape = {"l", LAYOUT_F16, LAYOUT_F16, 100, 64, .heads = 2, .head_size = 32, .latent = 512}},
    };
    check_models(cases, COUNT_OF(cases), 140);
}

static void four_bit_keys_agree(void **state)
{
    (void)state;
    const struct model_case cases[] = {
        {"kv4-gated", NIBBLES, .shape = {"a", LAYOUT_F16, LAYOUT_F16, 100, 64, 0, 2, 1, SIZE(96, 256), .kv_bits = 4}},
        {"kv4-latent", NIBBLES,
         .shape = {"l", LAYOUT_F16, LAYOUT_F16, 100, 64, .heads = 1, .head_size = 32, .latent = 512, .kv_bits = 4}},
    };
    check_models(cases, SIZE(1, 2), 70);
}

/* The first budget ends within the second page of gathered keys. The second case has more groups than a workgroup
 * scores. */
static void sparse_attention_agrees(void **state)
{
    (void)state;
    const struct model_case cases[] = {
        {"sparse", HALVES,
         .shape = {"gs", LAYOUT_F16, LAYOUT_F16, 100, 36, 0, 2, 1, 64, .streams = 2, .key_group = 4, .budget = 72,
                   .images = true}},
        {"sparse-pairs-kv8", BYTES,
         .shape = {"s", LAYOUT_F16, LAYOUT_F16, 100, 64, 0, SIZE(1, 24), SIZE(1, 2), SIZE(16, 256), .key_group = 2,
                   .budget = 10, .kv_bits = 8}},
    };
    check_models(cases, 1, 140);
    check_models(cases + 1, 1, 2 * SCORED_GROUPS + 40);
}

/* Past 64 pages, a split has several. */
static void deep_attention_agrees(void **state)
{
    (void)state;
    const struct model_case deep = {
        "deep", HALVES, .shape = {"a", LAYOUT_F16, LAYOUT_F16, 100, 64, 0, 1, 1, 8, .plain_attention = true}};
    if (!on_gpu)
        skip(); /* it takes minutes */
    check_models(&deep, 1, 9000);
}

static void states_agree(void **state)
{
    (void)state;
    const struct model_case cases[] = {
        {"delta-net", FLOATS,
         .shape = {"d", LAYOUT_F16, LAYOUT_F16, 100, 64, .key_heads = 2, .value_heads = 6, .key_size = SIZE(64, 0),
                   .value_size = SIZE(32, 0), .heads_tiled = true}},
        {"mamba-convolution", FLOATS,
         .shape = {"mv", LAYOUT_F16, LAYOUT_F16, 100, 64, .mamba_heads = SIZE(4, 24), .mamba_head_size = SIZE(16, 80),
                   .mamba_groups = 2}},
    };
    check_models(cases, COUNT_OF(cases), 40);
}

static void experts_agree(void **state)
{
    (void)state;
    const struct model_case cases[] = {
        {"experts", FLOATS,
         .shape = {"xn", LAYOUT_F16, LAYOUT_F16, 100, SIZE(100, 1100), 36, .experts = SIZE(11, 300),
                   .experts_used = SIZE(3, 10), .shared_ffn = 40, .row_scales = true, .host_experts = true}},
    };
    check_models(cases, COUNT_OF(cases), 40);
}

static void families_agree(void **state)
{
    (void)state;
    const struct model_case cases[] = {
        {"gemma", HALVES,
         .shape = {"wtaWAf", LAYOUT_F16, LAYOUT_F16, 100, 64, 32, 2, 1, 64, .window = 20, .window_heads = 2,
                   .window_kv_heads = 1, .window_head_size = 64, .token_input = 32, .as_gemma = true}},
        {"streams-mtp", HALVES,
         .shape = {"f", LAYOUT_F16, LAYOUT_F16, 100, 64, 32, 2, 1, 64, .streams = 2, .drafter = "iaf"}},
        {"dflash", HALVES,
         .shape = {"FfF", LAYOUT_F16, LAYOUT_F16, 100, 64, 32, 2, 1, 64, .cpu_layers = 2, .drafter = "Mbc",
                   .block_rows = 8, .window = 30, .conv_taps = 2, .summary = 40, .whole_span = true}},
    };
    check_models(cases, COUNT_OF(cases), 70);
}

/* Qwen3.5 with experts and its drafter. Every expert is chosen, since another rounding could tip a router. */
static void a_coded_hybrid_agrees(void **state)
{
    (void)state;
    const struct model_case hybrid = {"coded-hybrid", CODES,
                                      .shape = {"dax", LAYOUT_4_ZERO_32, LAYOUT_4_MIN_64, 300, 64, 64, 2, 1, 64,
                                                .key_heads = 1, .value_heads = 2, .tied = true, .experts = 2,
                                                .experts_used = 2, .shared_ffn = 64, .drafter = "iax",
                                                .draft_vocabulary = 256}};
    assert_int_equal(check_model(&hybrid, 40), 0);
}

/* An image of 30 rows, which crosses into the next page, between two pieces of text. */
static void see_image(struct device *device, float logits[][100])
{
    enum { ROWS = 90, IMAGE = 50, IMAGE_END = 80 };
    const struct random_shape shape = {"w",
                                       LAYOUT_F16,
                                       LAYOUT_F16,
                                       100,
                                       64,
                                       .window = 20,
                                       .window_heads = 2,
                                       .window_kv_heads = 1,
                                       .window_head_size = 64};
    struct test_model *model = load(device, &shape);
    struct step_row rows[ROWS];
    struct step_output outputs[ROWS];
    for (int i = 0; i < ROWS; i++) {
        rows[i] =
            (struct step_row){i, ROW_PROMPT, NO_STATE, .ahead = i >= IMAGE && i < IMAGE_END ? IMAGE_END - 1 - i : 0};
        outputs[i] = (struct step_output){i, .logits = logits[i]};
    }
    struct step_span span = {.row_count = ROWS, .state_in = NO_STATE, .state_out = 0};
    struct memory_plan plan = {ROWS, 1, ROWS, .context = ROWS, .states = 1};
    struct error err;
    require(model->backend->ops->reserve(model->backend, &plan, &err) &&
                model->run(model, &(struct step){rows, &span, outputs, ROWS, 1, .output_count = ROWS}, false, &err),
            &err);
    model->close(model);
}

static void rows_see_ahead(void **state)
{
    (void)state;
    static float want[90][100], got[90][100];
    see_image(open_cpu(0), want);
    see_image(open_vulkan(NULL, 0, (struct vulkan_options){0}), got);
    for (size_t i = 0; i < COUNT_OF(want); i++)
        assert_true(relative_error(got[i], want[i], COUNT_OF(*want)) < HALVES);
}

static const struct random_shape small_hybrid = {"ddda", LAYOUT_F16,     LAYOUT_F16,      100, 64, 0, 1, 1,
                                                 64,     .key_heads = 1, .value_heads = 2};

/* The plan has 9 states of 402 KiB and 300 log rows, so each kind takes several allocations. */
static void small_allocations_change_no_bit(void **state)
{
    (void)state;
    const struct workload workload = {{30, 20, 6}, 8, .score_every = 3};
    struct test_model *gpu = load(open_vulkan(NULL, 0, (struct vulkan_options){0}), &small_hybrid);
    struct outcome *want = run_in_cuts(gpu, &workload, NULL);
    gpu->close(gpu);
    gpu = load(open_vulkan(NULL, 0, (struct vulkan_options){.allocation_bytes = 1200 << 10}), &small_hybrid);
    assert_false(outcome_differs(run_randomly(gpu, &workload, 1), want, "small allocations, at random"));
    const struct memory *memory = &vulkan_of(gpu->backend->device)->memory;
    assert_true(memory->regions[1 + REGION_STATES].piece_count > 2 && memory->regions[1 + REGION_LOG].piece_count > 1);
    gpu->close(gpu);
    outcome_free(want);
}

/* The prompt is long enough to be cut into parts, which the two cards then work on at once. */
static void two_cards_change_no_bit(void **state)
{
    (void)state;
    struct random_shape shape = {"vfa",       LAYOUT_F16, LAYOUT_F16, 100, 32, 32, 1, 1, 8, .plain_attention = true,
                                 .tied = true};
    const struct workload workload = {{520, 6}, 520, .score_every = 130};
    struct test_model *gpu = load(open_vulkan(NULL, 0, (struct vulkan_options){0}), &shape);
    struct outcome *want = run_in_cuts(gpu, &workload, NULL);
    gpu->close(gpu);
    struct device *device = open_vulkan(NULL, 0, (struct vulkan_options){0});
    device->next_card = open_vulkan(NULL, 0, (struct vulkan_options){0});
    shape.card_layers = 2;
    gpu = load(device, &shape);
    assert_true(device->next_card->weight_bytes > 0);
    assert_false(outcome_differs(run_in_cuts(gpu, &workload, NULL), want, "two cards, in parts"));
    gpu->close(gpu);
    outcome_free(want);
}

static void assert_refused(struct random_shape shape, struct vulkan_options limits, const char *reason)
{
    struct error err;
    assert_null(random_model_load(open_vulkan(NULL, shape.kv_bits, limits), &shape, &err));
    if (!strstr(err.message, reason))
        fail_msg("%s", err.message);
}

static void what_does_not_fit_is_refused(void **state)
{
    (void)state;
    struct random_shape shapes[] = {small_hybrid, small_hybrid};
    shapes[0].hidden = 66, shapes[1].delta_taps = 3;
    const char *reasons[] = {"multiples of 4", "4 convolution taps"};
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        assert_refused(shapes[i], (struct vulkan_options){0}, reasons[i]);
    struct random_shape wide = small_hybrid;
    wide.hidden = 256;
    assert_refused(wide, (struct vulkan_options){.allocation_bytes = 128 << 10}, "one of this GPU's allocations");

    struct test_model *gpu =
        load(open_vulkan(NULL, 0, (struct vulkan_options){.allocation_bytes = 1 << 20}), &small_hybrid);
    struct error err;
    assert_false(gpu->backend->ops->reserve(gpu->backend, &(struct memory_plan){512, 1, 1, 512, 8, .states = 1}, &err));
    assert_non_null(strstr(err.message, "makes none over 1024 KiB"));
    require(gpu->backend->ops->reserve(gpu->backend, &(struct memory_plan){1, 1, 1, 512, 8, .states = 1}, &err), &err);
    gpu->close(gpu);
}

static PFN_vkWaitForFences true_wait;

static VKAPI_ATTR VkResult VKAPI_CALL lose_device(VkDevice device, uint32_t count, const VkFence *fences, VkBool32 all,
                                                  uint64_t timeout)
{
    true_wait(device, count, fences, all, timeout);
    return VK_ERROR_DEVICE_LOST;
}

static void a_lost_device_fails_every_later_step(void **state)
{
    (void)state;
    struct test_model *gpu = load(open_vulkan(NULL, 0, (struct vulkan_options){0}), &small_hybrid);
    struct backend *backend = gpu->backend;
    struct error err;
    require(backend->ops->reserve(backend, &(struct memory_plan){1, 1, 1, 64, 2, .states = 1}, &err), &err);
    struct step_span span = {1, .pages = (const int32_t[]){0}, .state_in = NO_STATE};
    struct step step = {
        &(struct step_row){.checkpoint = NO_STATE}, &span, &(struct step_output){0}, 1, 1, .output_count = 1};
    require(gpu->run(gpu, &step, false, &err), &err);
    struct driver *driver = &vulkan_of(backend->device)->driver;
    true_wait = driver->WaitForFences, driver->WaitForFences = lose_device;
    void *page = xcalloc(backend->slot_bytes[SLOT_PAGE], 1);
    for (int i = 0; i < 2; i++, driver->WaitForFences = true_wait) {
        assert_false(gpu->run(gpu, &step, false, &err));
        assert_non_null(strstr(err.message, "the device was lost"));
        backend->ops->copy_slot(backend, SLOT_PAGE, 1, 0);
        backend->ops->read_slot(backend, SLOT_PAGE, 1, page);
    }
    free(page);
    gpu->close(gpu);
}

static void a_full_width_block_agrees(void **state)
{
    (void)state;
    if (!on_gpu)
        skip(); /* it would take hours */
    const struct model_case cases[] = {
        {"full-width-block", CODES,
         .shape = {"daf", LAYOUT_4_MIN_256, LAYOUT_6_ZERO_256, 4000, 5120, 17408, 24, 4, 256, .key_heads = 16,
                   .value_heads = 48}},
        {"full-width-experts", CODES,
         .shape = {"x", LAYOUT_4_MIN_256, LAYOUT_4_MIN_256, 1000, 2048, 512, .experts = 128, .experts_used = 8,
                   .shared_ffn = 512}},
    };
    check_models(cases, COUNT_OF(cases), 0);
}

static int name_device(void **state)
{
    (void)state;
    struct device *device = open_vulkan(asked_path, 0, (struct vulkan_options){0});
    print_message("%s, subgroups of %d or more\n", device->description,
                  vulkan_of(device)->driver.adapter.least_subgroup);
    device->ops->close(device);
    return 0;
}

int main(int argc, char **argv)
{
    struct error why_not;
    on_gpu = vulkan_usable(&why_not);
    if (!(path_count = vulkan_kernel_names(&(struct backend_options){0}, paths, COUNT_OF(paths)))) {
        printf("skipped: %s\n", why_not.message);
        return 77;
    }
    asked_path = argc > 2 ? argv[2] : NULL;
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
#define LAYOUT_TEST(id, ...) {"products/" #id, products_have_the_cpus_bits, .initial_state = (void *)&layouts[id]},
#define FORM_TEST(id, ...) {"products/" #id, compact_forms_have_the_cpus_bits, .initial_state = (void *)&compacts[id]},
        CODED_LAYOUTS(LAYOUT_TEST) COMPACT_FORMS(FORM_TEST) /* and then: */
        cmocka_unit_test(fp8_changes_no_bit),
        cmocka_unit_test(sampling_agrees),
        cmocka_unit_test(attention_agrees),
        cmocka_unit_test(deep_attention_agrees),
        cmocka_unit_test(four_bit_keys_agree),
        cmocka_unit_test(sparse_attention_agrees),
        cmocka_unit_test(states_agree),
        cmocka_unit_test(experts_agree),
        cmocka_unit_test(families_agree),
        cmocka_unit_test(a_coded_hybrid_agrees),
        cmocka_unit_test(two_cards_change_no_bit),
        cmocka_unit_test(rows_see_ahead),
        cmocka_unit_test(small_allocations_change_no_bit),
        cmocka_unit_test(what_does_not_fit_is_refused),
        cmocka_unit_test(a_lost_device_fails_every_later_step),
        cmocka_unit_test(a_full_width_block_agrees),
    };
    return cmocka_run_group_tests(tests, name_device, NULL);
}
