/* The exactness rule on the whole CPU back end: however rows are cut, batched, drafted or resumed, and whatever the
 * threads and kernels, each row's logits and each sequence's last state have the bits of a plain scalar run. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/cpu.h"
#include "base/alloc.h"
#include "support/random_model.h"

enum {
    VOCABULARY = 45,
    SEQUENCES = 3,
    MAX_LENGTH = 600,
    MAX_DRAFTS = 50,
    MAX_ROWS = 290,
    SEQUENCE_PAGES = MAX_LENGTH / PAGE_TOKENS + 2,
    SEQUENCE_SLOTS = 3,
};

struct model_case {
    struct random_shape shape;
    int lengths[SEQUENCES];
    int odd_taps; /* when not 0, a DeltaNet layer of odd sizes comes first */
};

struct runner {
    struct backend *backend;
    struct layer *layers[RANDOM_MODEL_MAX_LAYERS];
    int layer_count;
    uint64_t random;
    int32_t pages[SEQUENCES][SEQUENCE_PAGES];
    int positions[SEQUENCES], slots[SEQUENCES];
    struct step step;
    struct step_row rows[MAX_ROWS];
    struct step_span spans[SEQUENCES];
    struct step_output outputs[MAX_ROWS];
    float logits[SEQUENCES][MAX_LENGTH + MAX_DRAFTS][VOCABULARY];
    bool has_logits[SEQUENCES][MAX_LENGTH + MAX_DRAFTS];
};

static int below(struct runner *r, int bound)
{
    return (int)((sample_mix(++r->random) >> 32) * (unsigned)bound >> 32);
}

static int32_t token_at(int sequence, int position)
{
    return (int32_t)(sample_uniform(5, position, sequence) * VOCABULARY);
}

static struct layer *load_odd_delta_net(struct backend *backend, int hidden, int taps, struct error *err)
{
    enum { KEY_HEADS = 2, VALUE_HEADS = 6, KEY_SIZE = 9, VALUE_SIZE = 35, VALUES = VALUE_HEADS * VALUE_SIZE };
    enum { CHANNELS = 2 * KEY_HEADS * KEY_SIZE + VALUES };
    static float numbers[CHANNELS * 8], rates[VALUE_HEADS] = {-0.01f, -0.1f, -0.3f, -1, -4, -200};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        numbers[i] = 2 * sample_uniform(9, 0, (int32_t)i) - 1;
    struct layer_spec spec = {.kind = LAYER_DELTA_NET, .hidden = hidden, .norm = numbers, .epsilon = 1e-6f};
    spec.delta_net = (struct delta_net_spec){
        .key_heads = KEY_HEADS,
        .value_heads = VALUE_HEADS,
        .key_size = KEY_SIZE,
        .value_size = VALUE_SIZE,
        .conv_taps = taps,
        .qkv = random_matrix(CHANNELS, hidden, LAYOUT_F16, 1),
        .gate = random_matrix(VALUES, hidden, LAYOUT_F16, 2),
        .beta = random_matrix(VALUE_HEADS, hidden, LAYOUT_F32, 3),
        .alpha = random_matrix(VALUE_HEADS, hidden, LAYOUT_F32, 4),
        .output = random_matrix(hidden, VALUES, LAYOUT_BF16, 5),
        .conv = numbers,
        .decay_rate = rates,
        .alpha_bias = numbers,
        .output_norm = numbers,
    };
    return backend->ops->load_layer(backend, &spec, err);
}

static void fill_with_nan(struct backend *backend, enum slot_kind kind, int count)
{
    void *bytes = memset(xcalloc(backend->slot_bytes[kind] + 1, 1), 0xff, backend->slot_bytes[kind]);
    for (int slot = 0; slot < count; slot++)
        backend->ops->write_slot(backend, kind, slot, bytes);
    free(bytes);
}

static struct runner *runner_new(const struct model_case *c, const char *kernels, int threads)
{
    struct error err;
    struct runner *r = xcalloc(1, sizeof *r);
    r->backend = cpu_open(
        &(struct backend_options){.kernels = kernels, .threads = threads, .kv_bytes = c->shape.kv_bytes}, &err);
    r->layer_count = random_model_load(r->backend, &c->shape, r->layers + !!c->odd_taps, &err) + !!c->odd_taps;
    if (c->odd_taps) {
        r->layers[0] = r->layers[1];
        r->layers[1] = load_odd_delta_net(r->backend, c->shape.hidden, c->odd_taps, &err);
    }
    struct memory_plan plan = {
        MAX_ROWS, SEQUENCES, MAX_ROWS, MAX_LENGTH + MAX_DRAFTS, SEQUENCES * SEQUENCE_PAGES, SEQUENCES * SEQUENCE_SLOTS,
        0};
    assert_true(r->backend->ops->reserve(r->backend, &plan, &err));
    fill_with_nan(r->backend, SLOT_PAGE, plan.pages);
    fill_with_nan(r->backend, SLOT_STATE, plan.states);
    for (int s = 0; s < SEQUENCES; s++) {
        r->slots[s] = NO_STATE;
        for (int i = 0; i < SEQUENCE_PAGES; i++)
            r->pages[s][i] = (s * SEQUENCE_PAGES + i + threads) * 7 % plan.pages;
    }
    r->step = (struct step){.rows = r->rows, .spans = r->spans, .outputs = r->outputs};
    return r;
}

static void runner_free(struct runner *r)
{
    r->backend->ops->close(r->backend);
    free(r);
}

static void add_row(struct runner *r, int s, int position, enum row_role role, bool wanted)
{
    if (wanted) {
        r->outputs[r->step.output_count++] =
            (struct step_output){.row = r->step.row_count, .logits = r->logits[s][position]};
        r->has_logits[s][position] = true;
    }
    r->rows[r->step.row_count++] = (struct step_row){token_at(s, position), role, NO_STATE};
}

static void add_span(struct runner *r, int s, int rows, int drafts, int state_out)
{
    r->spans[r->step.span_count++] = (struct step_span){.row_count = rows + drafts,
                                                        .position = r->positions[s],
                                                        .pages = r->pages[s],
                                                        .state_in = r->slots[s],
                                                        .state_out = state_out};
    r->positions[s] += rows;
    r->slots[s] = state_out;
}

static void run_step(struct runner *r)
{
    struct error err;
    r->backend->ops->encode(r->backend, &r->step, r->layers, r->layer_count);
    assert_true(r->backend->ops->submit(r->backend, &err) && r->backend->ops->await(r->backend, &err));
    r->step.row_count = r->step.span_count = r->step.output_count = 0;
}

static void run_plainly(struct runner *r, const struct model_case *c)
{
    for (int s = 0; s < SEQUENCES; s++) {
        while (r->positions[s] < c->lengths[s]) {
            int rows = MIN(MAX_ROWS, c->lengths[s] - r->positions[s]);
            for (int i = 0; i < rows; i++)
                add_row(r, s, r->positions[s] + i, ROW_PROMPT, true);
            add_span(r, s, rows, 0, s);
            run_step(r);
        }
    }
}

/* Some spans end in drafts, right or wrong, and after some the sequence goes on from a checkpoint among the rows. */
static void add_random_span(struct runner *r, int s, int length)
{
    int first = r->step.row_count, start = r->positions[s];
    int room = MAX_ROWS - first - (SEQUENCES - 1 - s) * (MAX_DRAFTS + 3) - MAX_DRAFTS;
    int rows = 1 + below(r, below(r, 3) ? 3 : 1 + below(r, room));
    int drafts = below(r, 2) ? below(r, rows > 3 ? MAX_DRAFTS + 1 : 4) : 0, turn = below(r, SEQUENCE_SLOTS);
    bool drafts_are_wrong = below(r, 2);
    rows = MIN(rows, length - start);
    for (int i = 0; i < rows + drafts; i++) {
        bool wrong = i >= rows && drafts_are_wrong;
        add_row(r, s, start + i, i < rows ? ROW_PROMPT : ROW_DRAFT, !wrong && below(r, 3));
        r->rows[first + i].token = (r->rows[first + i].token + wrong) % VOCABULARY;
    }
    add_span(r, s, rows, drafts, s * SEQUENCE_SLOTS + turn);
    int checkpoint_row =
        below(r, 3) ? below(r, drafts_are_wrong ? rows : MIN(rows + drafts, length - start)) : rows - 1;
    int checkpoint = s * SEQUENCE_SLOTS + (turn + 1) % SEQUENCE_SLOTS;
    if (below(r, 2))
        return;
    r->rows[first + checkpoint_row].checkpoint = checkpoint;
    if (below(r, 2)) {
        r->positions[s] = start + checkpoint_row + 1;
        r->slots[s] = checkpoint;
    }
}

static void run_randomly(struct runner *r, const struct model_case *c)
{
    for (bool more = true; more;) {
        more = false;
        for (int s = 0; s < SEQUENCES; s++) {
            more |= r->positions[s] < c->lengths[s];
            if (r->positions[s] < c->lengths[s] && below(r, 4))
                add_random_span(r, s, c->lengths[s]);
        }
        if (r->step.span_count)
            run_step(r);
    }
}

static uint64_t digest(uint64_t hash, const void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        hash = sample_mix(hash + ((const uint8_t *)bytes)[i] + 1);
    return hash;
}

static uint64_t digest_states(const struct runner *r)
{
    size_t size = r->backend->slot_bytes[SLOT_STATE];
    void *bytes = xcalloc(size + 1, 1);
    uint64_t hash = 0;
    for (int s = 0; s < SEQUENCES; s++) {
        r->backend->ops->read_slot(r->backend, SLOT_STATE, r->slots[s], bytes);
        hash = digest(hash, bytes, size);
    }
    free(bytes);
    return hash;
}

static void expect_same(const struct model_case *c, const struct runner *got, const struct runner *want)
{
    for (int s = 0; s < SEQUENCES; s++) {
        for (int i = 0; i < c->lengths[s]; i++) {
            assert_true(isfinite(want->logits[s][i][0]));
            if (got->has_logits[s][i] &&
                memcmp((void *)got->logits[s][i], (void *)want->logits[s][i], sizeof want->logits[s][i]) != 0)
                fail_msg("%s: sequence %d differs at position %d", got->backend->description, s, i);
        }
    }
    assert_true(digest_states(got) == digest_states(want));
}

static void check_case(const struct model_case *c)
{
    struct model_case resident = *c;
    resident.shape.paged_experts = false;
    struct runner *want = runner_new(&resident, "scalar", 1);
    run_plainly(want, c);
    /* scripts/test-arm compares these lines between machines. */
    print_message("digest %s: %016" PRIx64 "\n", layouts[c->shape.layout].name,
                  digest(digest_states(want), want->logits, sizeof want->logits));
    const char *names[16];
    for (int i = 0, count = cpu_kernel_names(names, 16); i < count; i++) {
        struct runner *got = runner_new(c, names[i], 1 + (i + (int)c->shape.layout) % 3 * 2);
        got->random = (uint64_t)(i + 1) << 32 | (uint64_t)c->shape.layout << 24;
        run_randomly(got, c);
        expect_same(c, got, want);
        runner_free(got);
    }
    runner_free(want);
}

static void odd_sizes_and_long_contexts(void **state)
{
    (void)state;
    struct model_case c = {
        .shape = {"af", LAYOUT_F32, LAYOUT_F16, VOCABULARY, .hidden = 27, .ffn = 37, .heads = 6, .kv_heads = 2,
                  .head_size = 10},
        .lengths = {MAX_LENGTH, 257, 9},
        .odd_taps = 7,
    };
    check_case(&c);
    c.shape.kv_bytes = true;
    check_case(&c);
    c.shape = (struct random_shape){.layers = "aa",
                                    .layout = LAYOUT_BF16,
                                    .other_layout = LAYOUT_F32,
                                    .vocabulary = VOCABULARY,
                                    .hidden = 19,
                                    .heads = 2,
                                    .kv_heads = 2,
                                    .head_size = 34,
                                    .plain_attention = true,
                                    .tied = true};
    c.lengths[0] = 300;
    c.odd_taps = 1;
    check_case(&c);
}

/* Threads take turns at a head, so checkpoints and drafts must fall on every side of those cuts. */
static void long_spans_are_cut_anywhere(void **state)
{
    (void)state;
    struct model_case c = {
        .shape = {"f", LAYOUT_F32, LAYOUT_F32, VOCABULARY, .hidden = 8, .ffn = 8},
        .lengths = {MAX_LENGTH, MAX_LENGTH, MAX_LENGTH},
        .odd_taps = 4,
    };
    struct runner *want = runner_new(&c, NULL, 1);
    run_plainly(want, &c);
    for (uint64_t seed = 1; seed <= 8; seed++) {
        struct runner *got = runner_new(&c, NULL, 3);
        got->random = seed << 32;
        run_randomly(got, &c);
        expect_same(&c, got, want);
        runner_free(got);
    }
    runner_free(want);
}

static void every_coded_layout(void **state)
{
    (void)state;
    for (enum layout_id layout = LAYOUT_4_ZERO_32; layout < LAYOUT_COUNT; layout += 2) {
        enum layout_id other = MIN(layout + 1, LAYOUT_COUNT - 1);
        int block = MAX(MAX(layouts[layout].block, layouts[other].block), 32), hidden = block < 256 ? 3 * block : block;
        struct model_case c = {
            .shape = {"daf", layout, other, VOCABULARY, hidden, .ffn = 2 * block, .heads = 4, .kv_heads = 1,
                      .head_size = 64, .key_heads = 1, .value_heads = 2, .tied = layout % 4 == 1},
            .lengths = {40, 17, 3},
        };
        check_case(&c);
    }
}

static void experts_and_mamba(void **state)
{
    (void)state;
    struct model_case c = {
        .shape =
            {
                .layers = "mnaux",
                .layout = LAYOUT_F16,
                .other_layout = LAYOUT_4_ZERO_32,
                .vocabulary = VOCABULARY,
                .hidden = 32,
                .ffn = 21,
                .heads = 2,
                .kv_heads = 1,
                .head_size = 16,
                .experts = 3,
                .experts_used = 3,
                .shared_ffn = 40,
                .mamba_heads = 4,
                .mamba_head_size = 8,
                .mamba_groups = 2,
                .no_rope = true,
                .row_scales = true,
            },
        .lengths = {MAX_ROWS, 17, 3},
    };
    check_case(&c);
    c.shape = (struct random_shape){
        .layers = "xn",
        .layout = LAYOUT_4_MIN_256,
        .other_layout = LAYOUT_6_ZERO_256,
        .vocabulary = VOCABULARY,
        .hidden = 512,
        .ffn = 256,
        .experts = 5,
        .experts_used = 2,
        .paged_experts = true,
    };
    c.lengths[0] = 40;
    check_case(&c);
}

/* Enough of them for a task to take several panels, in a number that does not divide a matrix. */
static void many_experts(void **state)
{
    (void)state;
    struct model_case c = {
        .shape =
            {
                .layers = "xaxa",
                .layout = LAYOUT_4_MIN_32,
                .other_layout = LAYOUT_BF16,
                .vocabulary = VOCABULARY,
                .hidden = 11 * 32,
                .ffn = 7 * 32,
                .heads = 1,
                .kv_heads = 1,
                .head_size = 32,
                .experts = 64,
                .experts_used = 6,
                .row_scales = true,
            },
        .lengths = {40, 3, 2},
    };
    check_case(&c);
}

static void impossible_requests_are_refused(void **state)
{
    (void)state;
    struct error err;
    assert_true(!cpu_open(&(struct backend_options){.kernels = "sse9"}, &err) && err.kind == ERROR_INVALID);
    assert_true(strstr(err.message, "sse9") && strstr(err.message, "scalar"));
    struct backend *backend = cpu_open(&(struct backend_options){.kernels = "Scalar", .threads = 1}, &err);
    struct layer_spec vast = {.kind = LAYER_EMBEDDING, .hidden = 1 << 20};
    vast.embedding.table = random_matrix(1 << 30, vast.hidden, LAYOUT_F32, 1);
    assert_true(!backend->ops->load_layer(backend, &vast, &err) && strstr(err.message, "not enough memory"));
    backend->ops->close(backend);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(odd_sizes_and_long_contexts),
        cmocka_unit_test(long_spans_are_cut_anywhere),
        cmocka_unit_test(every_coded_layout),
        cmocka_unit_test(experts_and_mamba),
        cmocka_unit_test(many_experts),
        cmocka_unit_test(impossible_requests_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
