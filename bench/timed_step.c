#include "timed_step.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "cli/command.h"

struct step_size {
    int spans, rows, depth;
};

static struct step make_step(const struct model *model, struct step_size size, const int32_t *pages, int span_pages)
{
    struct step step = {.row_count = size.spans * size.rows, .span_count = size.spans, .output_count = size.spans};
    step.rows = xcalloc((size_t)step.row_count, sizeof *step.rows);
    step.spans = xcalloc((size_t)size.spans, sizeof *step.spans);
    step.outputs = xcalloc((size_t)size.spans, sizeof *step.outputs);
    for (int i = 0; i < step.row_count; i++)
        step.rows[i] = (struct step_row){(int32_t)(sample_mix((uint64_t)i) % (unsigned)model->vocabulary), ROW_PROMPT,
                                         .checkpoint = NO_STATE};
    for (int i = 0; i < size.spans; i++) {
        step.spans[i] = (struct step_span){.row_count = size.rows,
                                           .position = size.depth,
                                           .pages = pages + i * span_pages,
                                           .state_in = i,
                                           .state_out = i};
        step.outputs[i] =
            (struct step_output){.row = (i + 1) * size.rows - 1, .sample.sampling = {0.7f, 20, 0.95f, 0, 1}};
    }
    return step;
}

static void clear_slots(struct backend *backend, enum slot_kind kind, int count)
{
    void *zeros = xcalloc(backend->slot_bytes[kind], 1);
    backend->ops->write_slot(backend, kind, 0, zeros);
    for (int slot = 1; slot < count; slot++)
        backend->ops->copy_slot(backend, kind, slot, 0);
    free(zeros);
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double timed_step_seconds(struct model *model, struct step *step, struct error *err)
{
    double times[41], total = 0;
    size_t count = 0;
    for (; count < COUNT_OF(times) && (count < 3 || total < 0.5); total += times[count++]) {
        double start = clock_seconds();
        if (!model_run(model, step, err))
            return 0;
        times[count] = clock_seconds() - start;
    }
    qsort(times, count, sizeof *times, by_value);
    return times[count / 2];
}

static bool measure(struct model *model, const char *text, const struct step_bench *bench, struct error *err)
{
    struct step_size size;
    if (sscanf(text, "%5dx%5d@%7d", &size.spans, &size.rows, &size.depth) != 3 || size.spans < 1 || size.rows < 1 ||
        size.depth < 0)
        return failure(err, "'%s' is not SPANSxROWS@DEPTH", text);
    int context = size.depth + size.rows, span_pages = DIVIDE_UP(context, PAGE_TOKENS);
    struct memory_plan plan = {.max_rows = size.spans * size.rows,
                               .max_spans = size.spans,
                               .max_outputs = size.spans,
                               .context = context,
                               .pages = size.spans * span_pages,
                               .states = size.spans};
    if (!model->backend->ops->reserve(model->backend, &plan, err))
        return false;
    clear_slots(model->backend, SLOT_PAGE, plan.pages);
    clear_slots(model->backend, SLOT_STATE, plan.states);
    int32_t *pages = xcalloc((size_t)plan.pages, sizeof *pages);
    for (int i = 0; i < plan.pages; i++)
        pages[i] = i;
    struct step step = make_step(model, size, pages, span_pages);
    printf("%s: ", text);
    bool ok = bench->report(model, &step, err);
    free(step.rows);
    free(step.spans);
    free(step.outputs);
    free(pages);
    return ok;
}

int timed_step_main(const struct step_bench *bench, int argc, char **argv)
{
    const struct command command = {bench->program, "MODEL SPANSxROWS@DEPTH...", "Time steps on the GPU", NULL};
    struct model_flags flags = {.options.backend.name = bench->backend};
    struct arguments arguments = {.model = &flags, .min_operands = 2, .max_operands = argc};
    struct error err = {.message = "the steps could not be traced"};
    bool parsed = arguments_parse(&arguments, &command, argc - 1, argv + 1, &err);
    double start = clock_seconds();
    struct model *model = parsed ? model_load(arguments.operands[0], &flags.options, &err) : NULL;
    bool ok = model;
    if (ok) {
        double loading = clock_seconds() - start;
        printf("%s: %s", arguments.operands[0], model->backend->description);
        if (bench->describe)
            bench->describe();
        printf("; loaded in %.1f s\n", loading);
        for (int i = 1; ok && i < arguments.operand_count; i++)
            ok = measure(model, arguments.operands[i], bench, &err);
        model_free(model);
    }
    if (!ok)
        fprintf(stderr, "%s: %s\n", bench->program, err.message);
    return !ok;
}
