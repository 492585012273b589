/* expert_locality [OPTIONS] MODEL CORRELATION...
 *
 * Times decoding when some experts are in main memory. A random router has no locality, so each token comes as an
 * embedding that drifts: it is correlated with the last by so much, and is large enough to decide every router.
 * At 0.86, keeping the 64 most recent of 512 experts holds 67% of the 10 chosen, as has been published for a real model
 * (llama.cpp's pull request 27861). At 0 it holds its share, an eighth. No expert is favoured in the long run. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/trace.h"
#include "base/alloc.h"
#include "base/clock.h"
#include "cli/command.h"

enum { WARMING_STEPS = 64, TIMED_STEPS = 192, PAGES = (WARMING_STEPS + TIMED_STEPS) / PAGE_TOKENS };

static double uniform(uint64_t *state)
{
    return ((double)(sample_mix(++*state) >> 11) + 0.5) * 0x1p-53;
}

static void drift(float *embedding, int width, double correlation, uint64_t *state)
{
    for (int i = 0; i < width; i++) {
        double radius = sqrt(-2 * log(uniform(state))), normal = radius * cos(2 * M_PI * uniform(state));
        embedding[i] = (float)(correlation * embedding[i] + sqrt(1 - correlation * correlation) * 1e4 * normal);
    }
}

static bool measure(struct model *model, const char *text, struct error *err)
{
    char *end;
    double correlation = strtod(text, &end), seconds = 0;
    if (*end || !(correlation >= 0 && correlation < 1))
        return failure(err, "'%s' is not a correlation from 0 to under 1", text);
    float *embedding = xcalloc((size_t)model->embedding_width, sizeof *embedding);
    const int32_t pages[PAGES] = {0, 1, 2, 3};
    struct expert_counts before = {0};
    uint64_t state = 0;
    bool ok = true;
    for (int position = 0; ok && position < WARMING_STEPS + TIMED_STEPS; position++) {
        if (position == WARMING_STEPS)
            before = cuda_expert_counts(model->backend->device), seconds = 0;
        drift(embedding, model->embedding_width, correlation, &state);
        struct step_row row = {0, ROW_DECODE, NO_STATE, .embedding = embedding};
        struct step_span span = {1, position, pages, .state_in = position ? 0 : NO_STATE};
        struct step_output output = {.sample.sampling = {0.7f, 20, 0.95f, 0, 1}};
        double start = clock_seconds();
        ok = model_run(model, &(struct step){&row, &span, &output, 1, 1, .output_count = 1}, err);
        seconds += clock_seconds() - start;
    }
    free(embedding);
    struct expert_counts after = cuda_expert_counts(model->backend->device);
    if (ok)
        printf("correlation %.2f: %.1f tokens/s, %.0f%% of the offloaded experts found on the GPU\n", correlation,
               TIMED_STEPS / seconds,
               100.0 * (double)(after.hits - before.hits) / (double)MAX(after.uses - before.uses, 1));
    return ok;
}

int main(int argc, char **argv)
{
    static const struct command command = {"expert_locality", "MODEL CORRELATION...", "Time offloaded experts", NULL};
    struct model_flags flags = {.options.backend.name = "cuda"};
    struct arguments arguments = {.model = &flags, .min_operands = 2, .max_operands = argc};
    struct error err;
    bool parsed = arguments_parse(&arguments, &command, argc - 1, argv + 1, &err);
    struct model *model = parsed ? model_load(arguments.operands[0], &flags.options, &err) : NULL;
    struct memory_plan plan = {1, 1, 1, PAGES * PAGE_TOKENS, PAGES, .states = 1};
    bool ok = model && model->backend->ops->reserve(model->backend, &plan, &err);
    for (int i = 1; ok && i < arguments.operand_count; i++)
        ok = measure(model, arguments.operands[i], &err);
    if (model)
        model_free(model);
    if (!ok)
        fprintf(stderr, "expert_locality: %s\n", err.message);
    return !ok;
}
