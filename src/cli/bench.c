/* roton bench: prefill and decode speed through the real engine, on made-up prompts. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/json.h"
#include "base/os.h"
#include "base/statistics.h"
#include "cli/commands.h"
#include "engine/speed.h"
#include "hub/hub.h"

enum { MAX_VALUES = 16, MAX_REPEAT = 100, MAX_TOKENS = 1 << 24, MAX_REQUESTS = 256 };
enum {
    WARM_UP_TOKENS = 4,
    WARM_UPS = 2
}; /* the first also teaches the engine what steps cost, which changes their shape */

/* A flag's comma-separated values. */
struct axis {
    const char *text;
    int values[MAX_VALUES];
    int count, largest;
};

struct bench {
    struct axis prompts, requests, depths;
    int generate, repeat;
    bool json, report;
    struct model_flags flags;
    struct model *model;
    struct speed_test *test;
    double load_seconds;
};

static bool parse_axis(struct axis *axis, const char *name, int min, int max, struct error *err)
{
    char *copy = xstrdup(axis->text), *rest = copy;
    bool parsed = true;
    for (char *word; parsed && (word = strsep(&rest, ","));) {
        if (axis->count == MAX_VALUES) {
            parsed = failure_as(err, ERROR_INVALID, "--%s takes at most %d values", name, MAX_VALUES);
            break;
        }
        int *value = &axis->values[axis->count++];
        parsed = flag_set_option(&(struct flag){name, FLAG_TOKENS, value, "N", "", min, max}, word, err);
        axis->largest = MAX(axis->largest, *value);
    }
    free(copy);
    return parsed;
}

static long long peak_resident_bytes(void)
{
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage) == 0 ? usage.ru_maxrss * (long long)MAXRSS_UNIT : 0;
}

static void print_result(const struct bench *bench, struct workload load, struct speed speed)
{
    if (bench->report) {
        printf("| %d | %d | %d | %d | %.1f | %.2f |\n", load.depth, load.prompt, load.generate, load.requests,
               speed.prefill, speed.decode);
        return;
    }
    if (!bench->json) {
        printf("%8d %8d %8d %8d %12.1f %12.2f\n", load.depth, load.prompt, load.generate, load.requests, speed.prefill,
               speed.decode);
        return;
    }
    const struct backend *backend = bench->model->backend;
    struct json_object *device = json_object_new_string(backend->description);
    printf("{\"prefill_tps\": %.2f, \"decode_tps\": %.3f, \"prompt\": %d, \"generate\": %d, \"requests\": %d, "
           "\"depth\": %d, \"repeat\": %d, \"backend\": \"%s\", \"device\": %s, \"weight_bytes\": %zu, "
           "\"load_seconds\": %.3f, \"peak_resident_bytes\": %lld}\n",
           speed.prefill, speed.decode, load.prompt, load.generate, load.requests, load.depth, bench->repeat,
           backend->name, json_object_to_json_string(device), backend->weight_bytes, bench->load_seconds,
           peak_resident_bytes());
    json_object_put(device);
}

/* A GPU prepares each shape of step when it first meets it, so there the warm-up is the whole workload. */
static struct workload warm_up_for(const struct bench *bench, struct workload load)
{
    if (bench->model->backend->can.host_memory) {
        load.prompt = MIN(load.prompt, PAGE_TOKENS / 2 / load.requests + 1);
        load.generate = MIN(load.generate, WARM_UP_TOKENS);
    }
    return load;
}

static bool measure(const struct bench *bench, struct workload load, struct error *err)
{
    struct speed speed;
    for (int i = 0; i < WARM_UPS; i++)
        if (!speed_measure(bench->test, warm_up_for(bench, load), &speed, err))
            return false;
    double prefill[MAX_REPEAT], decode[MAX_REPEAT];
    for (int i = 0; i < bench->repeat; i++) {
        if (!speed_measure(bench->test, load, &speed, err))
            return false;
        prefill[i] = speed.prefill;
        decode[i] = speed.decode;
    }
    print_result(bench, load,
                 (struct speed){quantile(prefill, bench->repeat, 0.5), quantile(decode, bench->repeat, 0.5)});
    fflush(stdout);
    return true;
}

/* It leaves out the model's path, which may name its owner. */
static void print_report_heading(const struct bench *bench)
{
    const struct model *model = bench->model;
    printf("| Roton | " ROTON_VERSION " |\n|---|---|\n| Model | %s, %.1f billion parameters |\n| Runs on | %s |\n"
           "| Weights there | %.1f GiB |\n| Arithmetic | `%s` |\n| Each figure | The median of %d |\n\n",
           model->family, 1e-9 * (double)model->parameters, model->backend->description,
           (double)model->backend->weight_bytes / (1 << 30), model->backend->arithmetic, bench->repeat);
    printf("| Depth | Prompt | Generated | Requests | Prefill, tokens/s | Decode, tokens/s |\n"
           "|---|---|---|---|---|---|\n");
}

static bool measure_all(const struct bench *bench, struct error *err)
{
    if (bench->report)
        print_report_heading(bench);
    else if (!bench->json)
        printf("%s on %s, loaded in %.2f s\n%8s %8s %8s %8s %12s %12s\n", bench->model->family,
               bench->model->backend->description, bench->load_seconds, "depth", "prompt", "generate", "requests",
               "prefill t/s", "decode t/s");
    /* Untimed, since memory is slow the first time that it is touched. */
    int rows = MIN(bench->prompts.largest, bench->model->backend->can.step_rows / bench->requests.largest);
    if (!speed_measure(bench->test, (struct workload){0, rows, MIN(bench->generate, 2), bench->requests.largest},
                       &(struct speed){0}, err))
        return false;
    for (int d = 0; d < bench->depths.count; d++) {
        for (int p = 0; p < bench->prompts.count; p++) {
            for (int r = 0; r < bench->requests.count; r++) {
                struct workload load = {bench->depths.values[d], bench->prompts.values[p], bench->generate,
                                        bench->requests.values[r]};
                if (!measure(bench, load, err))
                    return false;
            }
        }
    }
    return true;
}

static bool load_and_measure(struct bench *bench, const char *path, struct error *err)
{
    double start = clock_seconds();
    bench->flags.options.mtp = drafts_want_mtp(bench->flags.drafts);
    bench->flags.options.keep_quantized = true;
    bench->model = model_load(path, &bench->flags.options, err);
    if (!bench->model)
        return false;
    struct workload largest = {bench->depths.largest, bench->prompts.largest, bench->generate, bench->requests.largest};
    bench->test = speed_test_new(bench->model, largest, bench->flags.context, bench->flags.drafts, err);
    bench->load_seconds = clock_seconds() - start;
    bool measured = bench->test && measure_all(bench, err);
    if (bench->test)
        speed_test_free(bench->test);
    model_free(bench->model);
    return measured;
}

static bool choose_defaults(struct bench *bench, struct error *err)
{
    if (!bench->prompts.text)
        bench->prompts.text = bench->report ? "512,2048" : "512";
    if (!bench->requests.text)
        bench->requests.text = bench->report ? "1,4" : "1";
    if (!bench->repeat)
        bench->repeat = bench->report ? 3 : 1;
    return !(bench->json && bench->report) || failure_as(err, ERROR_INVALID, "choose --json or --report, not both");
}

static bool run(const struct command *command, int argc, char **argv, struct error *err)
{
    struct bench bench = {.depths.text = "0", .generate = 128, .flags.drafts.method = DRAFT_OFF};
    const struct flag flags[] = {
        {"prompt", FLAG_TEXT, &bench.prompts.text, "N,...", "prompt tokens of each request (default: 512)", 0, 0},
        {"generate", FLAG_TOKENS, &bench.generate, "N", "tokens that each decodes (default: 128)", 0, MAX_TOKENS},
        {"requests", FLAG_TEXT, &bench.requests.text, "N,...", "requests at once (default: 1)", 0, 0},
        {"depth", FLAG_TEXT, &bench.depths.text, "N,...", "tokens in each context beforehand (default: 0)", 0, 0},
        {"repeat", FLAG_INT, &bench.repeat, "N", "measure this often, and give the median", 1, MAX_REPEAT},
        {"json", FLAG_SWITCH, &bench.json, NULL, "print a line with one JSON object for each result", 0, 0},
        {"report", FLAG_SWITCH, &bench.report, NULL, "measure the usual cases, as a table to paste into an issue", 0,
         0},
        {0},
    };
    struct arguments arguments = {.flags = flags, .model = &bench.flags, .min_operands = 1, .max_operands = 1};
    if (!arguments_parse(&arguments, command, argc, argv, err) || !choose_defaults(&bench, err) ||
        !parse_axis(&bench.prompts, "prompt", 0, MAX_TOKENS, err) ||
        !parse_axis(&bench.requests, "requests", 1, MAX_REQUESTS, err) ||
        !parse_axis(&bench.depths, "depth", 0, MAX_TOKENS, err))
        return false;
    char *path = hub_resolve(arguments.operands[0], err);
    bool measured = path && load_and_measure(&bench, path, err);
    free(path);
    return measured;
}

const struct command bench_command = {"bench", "MODEL", "Measure prefill and decode speed", run};
