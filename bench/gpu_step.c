/* gpu_step [OPTIONS] MODEL STEP...
 *
 * Times single steps on the GPU, and shows each kernel's share beside its limit. A STEP is SPANSxROWS@DEPTH: 1x1@0
 * decodes one request, 8x1@0 eight, and 1x2048@0 is a prompt. Pages hold zeros at depth, which the time of
 * reading them does not depend on. */
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/trace.h"
#include "base/alloc.h"
#include "base/clock.h"
#include "cli/command.h"

struct step_size {
    int spans, rows, depth;
};

/* Bytes read and written a second by a large copy within the card. */
static double copy_bandwidth(void)
{
    enum { BYTES = 512 << 20, COPIES = 20 };
    char *memory;
    if (cudaMalloc((void **)&memory, 2 * (size_t)BYTES) != cudaSuccess)
        return 0;
    double start = 0;
    for (int i = -2; i < COPIES; i++) {
        if (i == 0) {
            cudaDeviceSynchronize();
            start = clock_seconds();
        }
        cudaMemcpyAsync(memory, memory + BYTES, BYTES, cudaMemcpyDeviceToDevice, NULL);
    }
    cudaDeviceSynchronize();
    double seconds = clock_seconds() - start;
    cudaFree(memory);
    return 2.0 * BYTES * COPIES / seconds;
}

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

/* The median of up to half a second of runs, or 0 on failure. */
static double time_step(struct model *model, struct step *step, struct error *err)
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

static void print_shares(const struct kernel_trace *trace, double bandwidth)
{
    struct traced_kernel kinds[TRACE_CAPACITY] = {0};
    int calls[TRACE_CAPACITY] = {0}, kind_count = 0;
    double total = 0;
    for (const struct traced_kernel *k = trace->kernels; k < trace->kernels + trace->count; k++) {
        int kind = 0;
        while (kind < kind_count && strcmp(kinds[kind].name, k->name) != 0)
            kind++;
        kind_count = MAX(kind_count, kind + 1);
        kinds[kind] = (struct traced_kernel){k->name, kinds[kind].weight_bytes + k->weight_bytes,
                                             kinds[kind].flops + k->flops, kinds[kind].seconds + k->seconds};
        calls[kind]++;
        total += k->seconds;
    }
    printf("  %-20s %5s %8s %6s %10s %8s\n", "kernel", "calls", "us each", "share", "us to read", "TFLOP/s");
    for (int i = 0; i < kind_count; i++) {
        const struct traced_kernel *k = &kinds[i];
        printf("  %-20s %5d %8.1f %5.1f%%", k->name, calls[i], 1e6 * k->seconds / calls[i], 100 * k->seconds / total);
        if (k->weight_bytes > 0)
            printf(" %10.1f %8.0f", 1e6 * k->weight_bytes / bandwidth / calls[i], 1e-12 * k->flops / k->seconds);
        printf("\n");
    }
}

static bool report(struct model *model, struct step *step, double bandwidth, struct error *err)
{
    double seconds = time_step(model, step, err), weight_bytes = 0;
    const struct kernel_trace *trace = cuda_start_trace(model->backend->device);
    bool ok = seconds > 0 && trace && model_run(model, step, err) && model_run(model, step, err);
    if (ok) {
        for (int i = 0; i < trace->count; i++)
            weight_bytes += trace->kernels[i].weight_bytes;
        printf("%.3f ms, %.1f tokens/s, %.3f GB of weights read at %.0f%% of the copy bandwidth\n", 1e3 * seconds,
               step->row_count / seconds, 1e-9 * weight_bytes, 100 * weight_bytes / seconds / bandwidth);
        print_shares(trace, bandwidth);
    }
    cuda_stop_trace(model->backend->device);
    return ok;
}

static bool measure(struct model *model, const char *text, double bandwidth, struct error *err)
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
    bool ok = report(model, &step, bandwidth, err);
    free(step.rows);
    free(step.spans);
    free(step.outputs);
    free(pages);
    return ok;
}

int main(int argc, char **argv)
{
    static const struct command command = {"gpu_step", "MODEL SPANSxROWS@DEPTH...", "Time steps on the GPU", NULL};
    struct model_flags flags = {.options.backend.name = "cuda"};
    struct arguments arguments = {.model = &flags, .min_operands = 2, .max_operands = argc};
    struct error err = {.message = "the steps could not be traced"};
    bool parsed = arguments_parse(&arguments, &command, argc - 1, argv + 1, &err);
    double start = clock_seconds();
    struct model *model = parsed ? model_load(arguments.operands[0], &flags.options, &err) : NULL;
    bool ok = model;
    if (ok) {
        double loading = clock_seconds() - start, bandwidth = copy_bandwidth();
        printf("%s: %s; copies at %.0f GB/s; loaded in %.1f s\n", arguments.operands[0], model->backend->description,
               1e-9 * bandwidth, loading);
        for (int i = 1; ok && i < arguments.operand_count; i++)
            ok = measure(model, arguments.operands[i], bandwidth, &err);
        model_free(model);
    }
    if (!ok)
        fprintf(stderr, "gpu_step: %s\n", err.message);
    return !ok;
}
