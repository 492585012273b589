/* Every kernel set against the scalar one, bit for bit; and the scalar one against double precision. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <math.h>
#include <stdlib.h>

#include "backend/compact.h"
#include "backend/cpu/internal.h"
#include "backend/cpu/maths.h"
#include "base/half.h"
#include "support/random_model.h"

enum { MAX_ROWS = 50, MAX_COLUMNS = 3 * SLAB, PANELS = 11, LENGTH = 300 };

#define FOR_EACH_SET(set) for (int set##_index = 0; ((set) = kernel_set_at(set##_index)); set##_index++)

static void fill(float *values, int count, int seed, float bound)
{
    for (int i = 0; i < count; i++)
        values[i] = (2 * sample_uniform(7, seed, i) - 1) * bound;
}

static void expect_near(double got, double want, double tolerance)
{
    if (!(fabs(got - want) <= tolerance))
        fail_msg("%.12g is not within %.3g of %.12g", got, tolerance, want);
}

/* Rows of the lowest and highest codes under the largest sub-scales, where a narrow sum would overflow first. */
static void read_extreme_row(const struct matrix_source *source, int row, struct matrix_row *out)
{
    const struct layout *layout = &layouts[source->layout];
    struct matrix_source random = random_matrix(source->rows, source->columns, source->layout, 3);
    random.read_row(&random, row, out);
    if (!layout->block || row >= 4)
        return;
    int other_extreme = layout->table == TABLE_FP4 ? 7 : 0; /* the FP4 table is not in order */
    memset(out->codes, row % 2 ? (1 << layout->bits) - 1 : other_extreme, (size_t)source->columns);
    if (layout->group == layout->block)
        return;
    int lowest = layout->has_min ? 0 : -(1 << (layout->sub_bits - 1)), top_min = (1 << layout->sub_bits) - 1;
    int top = layout->has_min ? top_min : -lowest - 1;
    memset(out->sub_scales, row / 2 ? top : lowest, (size_t)(source->columns / layout->group));
    memset(out->sub_mins, top_min, (size_t)(source->columns / layout->group));
}

struct product_case {
    struct arena arena;
    struct packed_matrix matrix;
    float weights[PANELS * PANEL][MAX_COLUMNS], input[MAX_ROWS][MAX_COLUMNS];
};

static struct product_case *product_case_new(enum layout_id layout, int columns)
{
    struct error err;
    struct product_case *c = xcalloc(1, sizeof *c);
    struct pool *pool = pool_new(1, &err);
    struct matrix_source source = {
        .rows = PANELS * PANEL - 1, .columns = columns, .layout = layout, .read_row = read_extreme_row};
    assert_true(packed_matrix_load(&c->matrix, &source, 1, &c->arena, pool, &err));
    struct matrix_row row = matrix_row_new(columns);
    for (int i = 0; i < source.rows; i++) {
        source.read_row(&source, i, &row);
        matrix_row_values(&row, layout, columns, c->weights[i]);
    }
    matrix_row_free(&row);
    pool_free(pool);
    for (int i = 0; i < MAX_ROWS; i++)
        fill(c->input[i], columns, i, 2);
    for (int i = 0; i < columns; i++) {
        c->input[1][i] = 1;
        c->input[2][i] = -1;
        c->input[5][i] = 0;
    }
    c->input[3][columns / 2] = 2000;
    return c;
}

/* sums[panel][row][lane] */
static void multiply(const struct kernel_set *set, const struct product_case *c, const struct packed_matrix *m,
                     int rows, enum read_pattern pattern, float *sums)
{
    static struct input_slab slabs[MAX_COLUMNS / SLAB * MAX_ROWS + SPARE_ROWS];
    memset(sums, 0xff, sizeof(float) * PANELS * PANEL * MAX_ROWS);
    if (!layouts[m->layout].block) {
        set->floats->multiply(&(struct float_product){m->layout, m->panels, m->columns, rows, c->input[0], MAX_COLUMNS,
                                                      sums, PANEL, false, c->input[0], MAX_COLUMNS, m->compact,
                                                      .more_panels = PANELS - 1, .pattern = pattern});
        return;
    }
    memset(slabs, 0xff, sizeof slabs);
    for (int row = 0; row < rows; row++)
        set->floats->quantize(m->layout, set->narrow_sums, c->input[row], m->columns, slabs + row, (size_t)rows);
    set->multiply_coded(&(struct coded_product){
        m->layout, m->panels, PANELS, m->columns, rows, slabs, (size_t)rows, sums, c->input[0], MAX_COLUMNS, m->compact,
        m->compact ? compact_shuffled_grid(m->compact) : NULL, set->expand, .pattern = pattern});
}

static void round_to_int8(const float *x, int columns, int block, double *rounded)
{
    for (int first = 0; first < columns; first += block) {
        float largest = 0;
        for (int i = first; i < first + block; i++)
            largest = fmaxf(largest, fabsf(x[i]));
        for (int i = first; i < first + block; i++)
            rounded[i] = largest ? rint(x[i] * (double)(127 / largest)) * largest / 127 : 0;
    }
}

static void expect_true_products(const struct product_case *c, const float *sums)
{
    int columns = c->matrix.columns, block = layouts[c->matrix.layout].block;
    for (int row = 0; row < MAX_ROWS; row++) {
        double x[MAX_COLUMNS];
        for (int i = 0; i < columns; i++)
            x[i] = c->input[row][i];
        if (block)
            round_to_int8(c->input[row], columns, block, x);
        for (int output = 0; output < PANELS * PANEL; output++) {
            double sum = 0, size = 0;
            for (int i = 0; i < columns; i++) {
                sum += x[i] * c->weights[output][i];
                size += fabs(x[i]) * (fabsf(c->weights[output][i]) + 0.05);
            }
            expect_near(sums[(output / PANEL * MAX_ROWS + row) * PANEL + output % PANEL], sum, 2e-6 * size);
        }
    }
}

static void check_products(enum layout_id layout, int columns)
{
    static const int row_counts[] = {1, 2, 3, 4, 5, 7, 8, 9, 11, 12, 13, 15, 16, 17, 23, 32, 33, MAX_ROWS};
    static float want[(PANELS * MAX_ROWS + SPARE_ROWS) * PANEL], got[COUNT_OF(want)];
    struct product_case *c = product_case_new(layout, columns);
    for (int row = 0; row < c->matrix.rows; row++) {
        packed_matrix_row(&c->matrix, row, got);
        for (int i = 0; i < columns; i++)
            expect_near(got[i], c->weights[row][i], 0);
    }
    multiply(kernel_set_at(0), c, &c->matrix, MAX_ROWS, READ_STREAMS, want);
    expect_true_products(c, want);
    const struct kernel_set *set;
    FOR_EACH_SET (set) {
        for (size_t i = 0; i < COUNT_OF(row_counts) * READ_PATTERNS; i++) {
            int rows = row_counts[i / READ_PATTERNS];
            enum read_pattern pattern = i % READ_PATTERNS;
            if (rows > 5 && pattern != READ_STREAMS) /* the others matter only for few */
                continue;
            multiply(set, c, &c->matrix, rows, pattern, got);
            for (int panel = 0; panel < PANELS; panel++)
                if (memcmp((void *)(got + panel * rows * PANEL), (void *)(want + panel * MAX_ROWS * PANEL),
                           sizeof(float) * PANEL * (size_t)rows) != 0)
                    fail_msg("%s differs on %s, %d rows by %d", set->name, layouts[layout].name, rows, columns);
        }
    }
    arena_free(&c->arena);
    free(c);
}

static void products_are_exact_in_every_layout(void **state)
{
    (void)state;
    for (enum layout_id layout = 0; layout < LAYOUT_COUNT; layout++) {
        int step = MAX(layouts[layout].block, 1);
        check_products(layout, step);
        check_products(layout, ROUND_UP(SLAB + 67, step));
        check_products(layout, MAX_COLUMNS);
    }
}

/* Every code, under scales that reach the subnormal numbers of each layout. */
static void read_fp8_row(const struct matrix_source *source, int row, struct matrix_row *out)
{
    enum fp8_form form = (enum fp8_form)((const struct compact *)source->context - fp8_compacts);
    for (int i = 0; i < source->columns; i++) {
        int block = i / (form == FP8_MX ? MX_BLOCK : FP8_BLOCK), exponent = (row + 37 * block) % 230;
        out->fp8[i] = (uint8_t)(7 * row + i);
        out->scales[block] = form == FP8_MX ? ldexpf(1, exponent - 127)
                                            : ldexpf(2 * sample_uniform(3, row, block) - 1, -(exponent % 24));
        float magnitude =
            ldexpf((float)(out->fp8[i] & 7) + (out->fp8[i] & 0x78 ? 8.0f : 0), MAX(out->fp8[i] >> 3 & 15, 1) - 10);
        float value =
            (out->fp8[i] & 0x80 ? -magnitude : magnitude) * (form == FP8_PLAIN ? 1.0f / 256 : out->scales[block]);
        ((uint16_t *)out->codes)[i] = form == FP8_MX ? float_to_bf16(value) : float_to_f16(value);
    }
}

static void expect_same_expansion(const struct kernel_set *set, const struct packed_matrix *plain,
                                  const struct packed_matrix *compact)
{
    alignas(CACHE_LINE) static uint8_t expanded[MAX_COLUMNS / SLAB * MAX_EXPANDED_SLAB];
    for (size_t i = 0; i < (size_t)plain->panel_count; i++) {
        const uint8_t *panel = compact->panels + i * compact->panel_bytes;
        set->expand(&(struct expansion){compact->compact, compact_shuffled_grid(compact->compact), plain->layout, panel,
                                        expanded, plain->columns / layouts[plain->layout].block, panel});
        if (memcmp(expanded, plain->panels + i * plain->panel_bytes, plain->panel_bytes) != 0)
            fail_msg("%s expands %s wrongly", set->name, compact->compact->name);
    }
}

static void check_compact(const struct compact *form, enum layout_id layout, int columns)
{
    static const int row_counts[] = {1, 2, 3, 4, MAX_COMPACT_ROWS, 9, 23};
    static float want[(PANELS * MAX_ROWS + SPARE_ROWS) * PANEL], got[COUNT_OF(want)];
    struct error err;
    struct product_case *c = product_case_new(LAYOUT_F32, columns);
    struct pool *pool = pool_new(1, &err);
    bool coded = layouts[layout].block;
    struct matrix_source source =
        coded ? random_compact_matrix(PANELS * PANEL, columns, layout, form, 5)
              : (struct matrix_source){PANELS * PANEL, columns, layout, read_fp8_row, .context = form};
    source.compact = NULL;
    struct packed_matrix plain, compact;
    assert_true(packed_matrix_load(&plain, &source, 1, &c->arena, pool, &err));
    source.compact = form;
    assert_true(packed_matrix_load(&compact, &source, 1, &c->arena, pool, &err));
    assert_true(compact.panel_bytes < plain.panel_bytes);
    if (coded || columns % FP8_BLOCK == 0)
        assert_int_equal(PANELS * compact.panel_bytes, compact_bytes(&source));

    const struct kernel_set *set;
    FOR_EACH_SET (set) {
        if (coded)
            expect_same_expansion(set, &plain, &compact);
        for (size_t i = 0; i < COUNT_OF(row_counts) && (!coded || row_counts[i] <= MAX_COMPACT_ROWS); i++) {
            multiply(set, c, &plain, row_counts[i], READ_STREAMS, want);
            multiply(set, c, &compact, row_counts[i], cpu_read_pattern(row_counts[i]), got);
            if (memcmp((void *)got, (void *)want, sizeof(float) * PANELS * PANEL * (size_t)row_counts[i]) != 0)
                fail_msg("%s differs on %s, %d rows by %d", set->name, form->name, row_counts[i], columns);
        }
    }
    for (int row = 0; row < source.rows; row++) {
        packed_matrix_row(&plain, row, want);
        packed_matrix_row(&compact, row, got);
        assert_memory_equal(got, want, (size_t)columns * sizeof(float));
    }
    arena_free(&c->arena);
    free(c);
    pool_free(pool);
}

static void compact_panels_give_the_bits_of_ordinary_ones(void **state)
{
    (void)state;
    for (const struct compact *form = compacts; form < compacts + COMPACT_COUNT; form++) {
        enum layout_id plain = form->offset ? LAYOUT_4_ZERO_256 : LAYOUT_4_MIN_32;
        check_compact(form,
                      !form->grid                ? plain
                      : form->point_columns == 8 ? LAYOUT_4_IQ2_256
                                                 : LAYOUT_4_IQ3_256,
                      MAX_COLUMNS);
    }
    check_compact(&compacts[COMPACT_2], LAYOUT_4_MIN_32, SLAB + 32);
    check_compact(&compacts[COMPACT_3], LAYOUT_4_MIN_64, SLAB + 64);
    for (enum fp8_form form = 0; form < FP8_FORMS; form++) {
        check_compact(&fp8_compacts[form], form == FP8_MX ? LAYOUT_BF16 : LAYOUT_F16, SLAB);
        check_compact(&fp8_compacts[form], form == FP8_MX ? LAYOUT_BF16 : LAYOUT_F16,
                      FP8_BLOCK + (form == FP8_MX ? 64 : 67));
    }
}

struct row_results {
    float squares, highest, total;
    float scaled[LENGTH], blended[LENGTH], powers[LENGTH], sigmoids[LENGTH], silus[LENGTH], convolved[LENGTH];
    float delivered[DELIVERIES][3 * PANEL], biased[3 * PANEL], capped[LENGTH], normed[LENGTH];
    uint16_t halves[LENGTH];
};

static void run_row_kernels(const struct float_kernels *k, const float *x, const float *y, int count,
                            struct row_results *r)
{
    memset(r, 0, sizeof *r);
    r->squares = k->dot(x, x, count);
    r->highest = k->highest(x, count);
    r->total = k->exponentiate(r->powers, x, r->highest, 2, count);
    k->scale(r->scaled, x, 900, y, count);
    memcpy(r->blended, y, (size_t)count * sizeof *y);
    k->blend(r->blended, 0.3f, x, 0.7f, count);
    k->times_sigmoid(r->sigmoids, y, x, count);
    k->times_silu(r->silus, y, x, count);
    k->convolve(r->convolved, y, (const float *[]){x, x + 1, x + 2}, y, 1, 3, count);
    k->soft_cap(memcpy(r->capped, x, (size_t)count * sizeof *x), 30, count);
    k->layer_norm(r->normed, y, x, y, 1e-3f, count);
    k->to_halves(r->halves, r->scaled, count);
    for (enum delivery how = DELIVER_STORE; how < DELIVERIES; how++) {
        memcpy(r->delivered[how], y + 1, sizeof r->delivered[how]);
        k->deliver(how, x, y, 3, r->delivered[how], PANEL);
    }
    k->scale_and_bias(memcpy(r->biased, x, sizeof r->biased), 3, y, y + 1);
}

static double sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

static void expect_true_rows(const float *x, const float *y, int count, const struct row_results *r)
{
    double squares = 0, highest = -INFINITY, total = 0;
    for (int i = 0; i < count; i++) {
        double power = exp((x[i] - r->highest) / 2.0), conv = y[i];
        for (int tap = 0; tap < 3; tap++)
            conv += (double)x[i + tap] * y[i + tap];
        squares += (double)x[i] * x[i];
        highest = fmax(highest, x[i]);
        total += power;
        expect_near(r->powers[i], power, 2e-7 * power + 1e-27);
        expect_near(r->scaled[i], 900.0 * x[i] * y[i], 0.05);
        expect_near(r->blended[i], 0.3 * y[i] + 0.7 * x[i], 1e-5);
        expect_near(r->sigmoids[i], y[i] * sigmoid(x[i]), 1e-6);
        expect_near(r->silus[i], y[i] * x[i] * sigmoid(x[i]), 1e-4);
        expect_near(r->convolved[i], conv * sigmoid(conv), 1e-4);
        expect_near(r->capped[i], 30 * tanh(x[i] / 30.0), 1e-5);
        assert_int_equal(r->halves[i], float_to_f16(fmaxf(fminf(r->scaled[i], 65504), -65504)));
    }
    expect_near(r->squares, squares, 1e-6 * squares);
    expect_near(r->highest, highest, 0);
    expect_near(r->total, total, 1e-6 * total);
    for (int i = 0; i < 3 * PANEL; i++) {
        expect_near(r->biased[i], x[i] * y[i % PANEL] + y[i % PANEL + 1], 0);
        expect_near(r->delivered[DELIVER_STORE][i], x[i], 0);
        expect_near(r->delivered[DELIVER_ADD][i], x[i] + y[i + 1], 0);
        expect_near(r->delivered[DELIVER_RELU_SQUARED][i], x[i] > 0 ? x[i] * x[i] : 0, 0);
        expect_near(r->delivered[DELIVER_GATED][i], x[i] * sigmoid(x[i]) * y[i], 1e-4);
        double gelu = x[i] / 2.0 * (1 + tanh(sqrt(2 / M_PI) * (x[i] + 0.044715 * pow(x[i], 3)))), gate = fmin(x[i], 7);
        expect_near(r->delivered[DELIVER_EXACT_GELU][i], x[i] / 2.0 * (1 + erf(x[i] / sqrt(2))), 5e-7);
        expect_near(r->delivered[DELIVER_TANH_GELU][i], gelu, 1e-4);
        expect_near(r->delivered[DELIVER_GEGLU][i], gelu * y[i], 1e-4);
        expect_near(r->delivered[DELIVER_CLAMPED_SWIGLU][i], gate * sigmoid(1.702 * gate) * (y[i] + 1), 1e-4);
    }
}

static void row_kernels_are_exact_at_any_length(void **state)
{
    (void)state;
    for (int count = 1; count <= LENGTH; count += count < 40 ? 1 : 37) {
        float x[LENGTH + 2], y[LENGTH + 2];
        fill(x, LENGTH + 2, count, count % 2 ? 90 : 4);
        fill(y, LENGTH + 2, -count, 2);
        struct row_results want, got;
        run_row_kernels(kernel_set_at(0)->floats, x, y, count, &want);
        expect_true_rows(x, y, count, &want);
        const struct kernel_set *set;
        FOR_EACH_SET (set) {
            run_row_kernels(set->floats, x, y, count, &got);
            assert_memory_equal(&got, &want, sizeof want);
        }
    }
}

enum { SOFTMAX_KEYS = 23, SOFTMAX_COLUMNS = 3 };

struct softmax_case {
    struct running_softmax running;
    float weights[SOFTMAX_KEYS + SOFTMAX_KEY_STEP][PANEL], sums[SOFTMAX_COLUMNS][PANEL];
};

/* The keys before the cut, and then the rest. */
static struct softmax_case softmax_in_two(const struct float_kernels *k, const float *scores, int cut)
{
    struct softmax_case c = {0};
    for (int lane = 0; lane < PANEL; lane++)
        c.running.tops[lane] = -INFINITY;
    for (int first = 0, end = cut; first < SOFTMAX_KEYS; first = end, end = SOFTMAX_KEYS) {
        memcpy(c.weights[first], scores + first * PANEL, (size_t)(end - first) * sizeof *c.weights);
        for (int i = 0; i < SOFTMAX_COLUMNS; i++)
            memcpy(c.sums[i], c.weights[0], sizeof *c.sums);
        k->lane_softmax(&c.running, c.weights[first], end - first, c.sums[0], first ? SOFTMAX_COLUMNS : 0);
    }
    return c;
}

static void a_softmax_goes_on_from_any_cut(void **state)
{
    (void)state;
    for (int cut = 1; cut < SOFTMAX_KEYS; cut++) {
        float scores[SOFTMAX_KEYS * PANEL];
        fill(scores, SOFTMAX_KEYS * PANEL, cut, cut % 2 ? 200 : 3);
        struct softmax_case want = softmax_in_two(kernel_set_at(0)->floats, scores, cut);
        for (int lane = 0; lane < PANEL; lane++) {
            double top = -INFINITY, total = 0;
            for (int key = 0; key < SOFTMAX_KEYS; key++)
                top = fmax(top, scores[key * PANEL + lane]);
            for (int key = 0; key < SOFTMAX_KEYS; key++) {
                double weight = exp(scores[key * PANEL + lane] - top);
                total += weight;
                if (key == 0 || key >= cut) /* the first key's weight is in the sums */
                    expect_near(key ? want.weights[key][lane] : want.sums[SOFTMAX_COLUMNS - 1][lane], weight, 1e-6);
            }
            expect_near(want.running.totals[lane], total, 1e-6 * total);
        }
        const struct kernel_set *set;
        FOR_EACH_SET (set) {
            struct softmax_case got = softmax_in_two(set->floats, scores, cut);
            assert_memory_equal(&got, &want, sizeof want);
        }
    }
}

enum { KEY_SIZE = 21, VALUE_SIZE = 2 * PANEL, SCAN_ROWS = 9 };

struct scan_case {
    float state[VALUE_SIZE / PANEL][KEY_SIZE][PANEL], values[SCAN_ROWS][VALUE_SIZE];
    float queries[SCAN_ROWS][KEY_SIZE], keys[SCAN_ROWS][KEY_SIZE], decays[SCAN_ROWS], betas[SCAN_ROWS];
};

static void scan_in_steps(const struct float_kernels *k, struct scan_case *c, bool corrects, int step)
{
    for (int row = 0; row < SCAN_ROWS; row += step)
        k->scan(&(struct state_scan){c->state[0][0], c->state[0][0], KEY_SIZE, VALUE_SIZE, MIN(step, SCAN_ROWS - row),
                                     c->queries[row], c->keys[row], c->values[row], c->decays + row, c->betas + row,
                                     corrects, &(struct wanted_rows){c->keys[row], KEY_SIZE, KEY_SIZE}, 1});
}

static void expect_true_column(const struct scan_case *before, const struct scan_case *after, bool corrects, int column)
{
    double state[KEY_SIZE];
    for (int k = 0; k < KEY_SIZE; k++)
        state[k] = before->state[column / PANEL][k][column % PANEL];
    for (int row = 0; row < SCAN_ROWS; row++) {
        double recalled = 0, output = 0;
        for (int k = 0; k < KEY_SIZE; k++)
            recalled += (state[k] *= before->decays[row]) * before->keys[row][k];
        double delta = before->betas[row] * (before->values[row][column] - corrects * recalled);
        for (int k = 0; k < KEY_SIZE; k++)
            output += (state[k] += before->keys[row][k] * delta) * before->queries[row][k];
        expect_near(after->values[row][column], output, 1e-6);
    }
    for (int k = 0; k < KEY_SIZE; k++)
        expect_near(after->state[column / PANEL][k][column % PANEL], state[k], 1e-6);
}

static void check_scan(bool corrects)
{
    struct scan_case start;
    fill((float *)&start, sizeof start / sizeof(float), 1, 0.6f);
    for (int row = 0; row < SCAN_ROWS; row++)
        start.decays[row] = 1 - fabsf(start.decays[row]) / 4;
    struct scan_case want = start;
    scan_in_steps(kernel_set_at(0)->floats, &want, corrects, SCAN_ROWS);
    for (int column = 0; column < VALUE_SIZE; column++)
        expect_true_column(&start, &want, corrects, column);
    const struct kernel_set *set;
    FOR_EACH_SET (set) {
        for (int step = 1; step <= SCAN_ROWS; step += 4) {
            struct scan_case got = start;
            scan_in_steps(set->floats, &got, corrects, step);
            assert_memory_equal(&got, &want, sizeof want);
        }
    }
}

static void scans_are_exact_for_any_cut(void **state)
{
    (void)state;
    check_scan(true);
    check_scan(false);
}

static void elementary_functions_agree_with_libm(void **state)
{
    (void)state;
    for (int i = 0; i < 20000; i++) {
        double x = (sample_uniform(2, 0, i) - 0.5) * (i % 2 ? 200 : 6), angle = (float)(x * 1e4), sine, cosine;
        expect_near(exact_exp(x), exp(x), 2e-11 * exp(x));
        expect_near(exact_log(exp(x)), x, 2e-11);
        expect_near(exact_softplus(x), log1p(exp(x)), 1e-10 * log1p(exp(x)));
        expect_near(exact_sigmoid(x), sigmoid(x), 2e-11);
        exact_sin_cos(angle, &sine, &cosine);
        expect_near(sine, sin(angle), 2e-11);
        expect_near(cosine, cos(angle), 2e-11);
    }
    assert_true(exact_exp(-INFINITY) == 0 && exact_exp(1e9) == INFINITY && isnan(exact_exp(NAN)));
}

int main(void)
{
    const struct kernel_set *set;
    FOR_EACH_SET (set)
        print_message("kernels: %s\n", set->name);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(products_are_exact_in_every_layout),
        cmocka_unit_test(compact_panels_give_the_bits_of_ordinary_ones),
        cmocka_unit_test(row_kernels_are_exact_at_any_length),
        cmocka_unit_test(a_softmax_goes_on_from_any_cut),
        cmocka_unit_test(scans_are_exact_for_any_cut),
        cmocka_unit_test(elementary_functions_agree_with_libm),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
