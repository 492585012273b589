/* The rate of each CPU matrix kernel, beside the machine's measured read bandwidth and int8 peak.
 * The weights are far larger than any cache, so they stream from memory as they do in a model. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "backend/cpu/internal.h"
#include "base/clock.h"
#include "base/system.h"
#include "cli/command.h"
#include "cpu_bandwidth.h"
#include "cpu_peak.h"
#include "support/random_model.h"

enum { MAX_ROWS = 256, TRIES = 3 };

struct options {
    int threads, columns, rows;
    const char *kernels, *layout;
};

struct bench {
    struct pool *pool;
    uint8_t *memory;
    float *sums; /* for each thread */
    const struct kernel_set *set;
    struct packed_matrix panel; /* which `memory` repeats */
    struct rows input;
    struct input_slab *quantized;
    int rows;
    size_t next_panel;
};

static const size_t sums_floats = (MAX_ROWS + SPARE_ROWS) * PANEL;

static double best_seconds(struct bench *b, int tasks, pool_run *run)
{
    double best = 1e9;
    for (int i = 0; i < TRIES; i++, b->next_panel += (size_t)tasks) {
        double start = clock_seconds();
        pool_for_runs(b->pool, tasks, run, b);
        double seconds = clock_seconds() - start;
        best = MIN(best, seconds);
    }
    return best;
}

static void fill_task(void *context, int task, int thread)
{
    (void)thread;
    const struct bench *b = context;
    memcpy(b->memory + (size_t)task * b->panel.panel_bytes, b->panel.panels, b->panel.panel_bytes);
}

static double best_bandwidth(struct bench *b)
{
    struct bandwidth_probe probe = bandwidth_probe_for(b->pool, b->memory);
    double best = 0;
    for (int i = 0; i < TRIES; i++)
        best = fmax(best, bandwidth_measure(&probe));
    return best;
}

static double best_peak(struct bench *b)
{
    double best = 0;
    for (int i = 0; i < TRIES; i++)
        best = fmax(best, int8_peak_measure(b->pool, b->set->name));
    return best;
}

static size_t panel_count(const struct bench *b)
{
    return BANDWIDTH_BYTES / b->panel.panel_bytes;
}

/* A task is a panel. As in a model, a coded product takes several while its rows are few. */
static void multiply_run(void *context, int task, int end, int thread)
{
    const struct bench *b = context;
    const struct packed_matrix *m = &b->panel;
    float *sums = b->sums + (size_t)thread * sums_floats;
    int most = layouts[m->layout].block ? MAX_ROWS / b->rows : 1;
    for (int panels; task < end; task += panels) {
        size_t index = (b->next_panel + (size_t)task) % panel_count(b);
        const uint8_t *panel = b->memory + index * m->panel_bytes;
        panels = MIN(MIN(end - task, most), (int)(panel_count(b) - index));
        if (layouts[m->layout].block)
            b->set->multiply_coded(&(struct coded_product){m->layout, panel, panels, m->columns, b->rows, b->quantized,
                                                           (size_t)b->rows, sums,
                                                           .pattern = cpu_read_pattern(b->rows)});
        else
            b->set->floats->multiply(&(struct float_product){m->layout, panel, m->columns, b->rows, b->input.values,
                                                             b->input.stride, sums, PANEL, .resume = false});
    }
}

static void print_rate(struct bench *b, int rows, double bandwidth, double peak)
{
    const struct packed_matrix *m = &b->panel;
    bool coded = layouts[m->layout].block;
    b->rows = rows;
    for (int row = 0; coded && row < rows; row++)
        b->set->floats->quantize(m->layout, b->set->narrow_sums, row_at(b->input, row), m->columns, b->quantized + row,
                                 (size_t)rows);
    double panel_work = (double)PANEL * m->columns * rows;
    int tasks = pool_threads(b->pool) * (int)DIVIDE_UP((coded ? 1e9 : 2e8) / (rows + 16), PANEL * m->columns);
    tasks = MAX(tasks, (int)panel_count(b) / (rows * rows)); /* as long a stream as the bandwidth was measured on */
    double seconds = best_seconds(b, tasks, multiply_run);
    double bytes = tasks * (double)m->panel_bytes / seconds, work = tasks * panel_work / seconds;
    printf("%-12s %-12s %4d %7.1f %4.0f%% %8.0f", b->set->name, layouts[m->layout].name, rows, bytes / 1e9,
           100 * bytes / bandwidth, work / 1e9);
    if (coded && peak > 0)
        printf(" %4.0f%%", 100 * work / peak);
    putchar('\n');
}

static bool wanted(const char *option, const char *name)
{
    return option ? !strcmp(option, name) : strcmp(name, "scalar") != 0;
}

static bool bench_layout(struct bench *b, const struct options *options, enum layout_id layout, double bandwidth,
                         double peak, struct error *err)
{
    static const int usual_rows[] = {1, 8, 16, MAX_ROWS};
    struct arena arena = {0};
    struct matrix_source source = random_matrix(PANEL, options->columns, layout, 1);
    if (!packed_matrix_load(&b->panel, &source, 1, &arena, b->pool, err))
        return false;
    pool_for(b->pool, (int)panel_count(b), fill_task, b);
    for (size_t i = 0; i < (options->rows ? 1 : COUNT_OF(usual_rows)); i++)
        print_rate(b, options->rows ? options->rows : usual_rows[i], bandwidth, peak);
    arena_free(&arena);
    return true;
}

static bool bench_sets(struct bench *b, const struct options *options, struct error *err)
{
    int threads = pool_threads(b->pool);
    double bandwidth = best_bandwidth(b);
    printf("%d threads read %.1f GB/s\n", threads, bandwidth / 1e9);
    for (int i = 0; (b->set = kernel_set_at(i)); i++) {
        if (!wanted(options->kernels, b->set->name))
            continue;
        double peak = best_peak(b);
        printf("%-12s %-12s rows    GB/s   (%%)  GMAC/s   (%% of an int8 peak of %.0f)\n", "kernels", "layout",
               peak / 1e9);
        for (enum layout_id layout = 0; layout < LAYOUT_COUNT; layout++)
            if (wanted(options->layout, layouts[layout].name) &&
                !bench_layout(b, options, layout, bandwidth, peak, err))
                return false;
    }
    return true;
}

static void carve_bench(struct bench *b, int columns, struct carver *carver)
{
    b->memory = carve(carver, BANDWIDTH_BYTES, 1);
    b->sums = carve(carver, (size_t)pool_threads(b->pool) * sums_floats, sizeof(float));
    b->input = carve_rows(carver, MAX_ROWS, columns);
    b->quantized = carve(carver, MAX_ROWS * (size_t)columns / SLAB + SPARE_ROWS, sizeof *b->quantized);
}

static bool run(const struct options *options, struct error *err)
{
    struct bench b = {.pool = pool_new(options->threads, err)};
    if (!b.pool)
        return false;
    struct carver measure = {0};
    carve_bench(&b, options->columns, &measure);
    char *memory = system_allocate(measure.used, "the benchmark", err);
    bool ok = memory;
    if (ok) {
        carve_bench(&b, options->columns, &(struct carver){.base = memory});
        for (size_t i = 0; i < MAX_ROWS * b.input.stride; i++)
            b.input.values[i] = sample_uniform(1, 0, (int32_t)i) - 0.5f;
        ok = bench_sets(&b, options, err);
    }
    system_free(memory, measure.used);
    pool_free(b.pool);
    return ok;
}

int main(int argc, char **argv)
{
    static const struct command command = {"cpu_kernels", "", "Time the CPU's matrix kernels", NULL};
    struct options options = {.columns = 2560};
    const struct flag flags[] = {
        {"threads", FLAG_INT, &options.threads, "N", "default: all cores", 1, POOL_MAX_THREADS},
        {"kernels", FLAG_TEXT, &options.kernels, "NAME", "one kernel set; default: all but scalar", 0, 0},
        {"layout", FLAG_TEXT, &options.layout, "NAME", "one layout, such as 4-min-256", 0, 0},
        {"columns", FLAG_INT, &options.columns, "N", "rounded up to a multiple of 256", 1, 1 << 16},
        {"rows", FLAG_INT, &options.rows, "N", "default: 1, 8, 16 and 256", 1, MAX_ROWS},
        {0},
    };
    struct error err = {0};
    bool ok = arguments_parse(&(struct arguments){.flags = flags}, &command, argc - 1, argv + 1, &err);
    options.columns = ROUND_UP(options.columns, SLAB);
    if (ok && run(&options, &err))
        return 0;
    fprintf(stderr, "%s\n", err.message);
    return 1;
}
