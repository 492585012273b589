/* gpu_step [OPTIONS] MODEL STEP...
 *
 * Times single steps on the GPU, and shows each kernel's share beside its limit. A STEP is SPANSxROWS@DEPTH: 1x1@0
 * decodes one request, 8x1@0 eight, and 1x2048@0 is a prompt. Pages hold zeros at depth, which the time of
 * reading them does not depend on. */
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <string.h>

#include "backend/cuda/trace.h"
#include "base/alloc.h"
#include "base/clock.h"
#include "timed_step.h"

static double bandwidth;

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

static void print_shares(const struct kernel_trace *trace)
{
    struct traced_kernel kinds[TRACE_CAPACITY] = {0};
    int calls[TRACE_CAPACITY] = {0}, kind_count = 0;
    double total = 0;
    for (const struct traced_kernel *k = trace->kernels; k < trace->kernels + trace->count; k++) {
        int kind = 0;
        while (kind < kind_count && strcmp(kinds[kind].name, k->name) != 0)
            kind++;
        kind_count = MAX(kind_count, kind + 1);
        kinds[kind].name = k->name, kinds[kind].seconds += k->seconds;
        kinds[kind].weight_bytes += k->weight_bytes, kinds[kind].flops += k->flops;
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

static void print_guesses(const struct kernel_trace *trace)
{
    int guesses = 0, right = 0;
    for (const struct traced_kernel *k = trace->kernels; k < trace->kernels + trace->count; k++)
        guesses += k->guesses, right += k->right_guesses;
    if (guesses)
        printf("  %d experts were guessed, %.0f%% of them rightly\n", guesses, 100.0 * right / guesses);
}

static void describe(void)
{
    bandwidth = copy_bandwidth();
    printf("; copies at %.0f GB/s", 1e-9 * bandwidth);
}

static bool report(struct model *model, struct step *step, struct error *err)
{
    double seconds = timed_step_seconds(model, step, err), weight_bytes = 0;
    const struct kernel_trace *trace = cuda_start_trace(model->backend->device);
    bool ok = seconds > 0 && trace && model_run(model, step, err) && model_run(model, step, err);
    if (ok) {
        for (int i = 0; i < trace->count; i++)
            weight_bytes += trace->kernels[i].weight_bytes;
        printf("%.3f ms, %.1f tokens/s, %.3f GB of weights read at %.0f%% of the copy bandwidth\n", 1e3 * seconds,
               step->row_count / seconds, 1e-9 * weight_bytes, 100 * weight_bytes / seconds / bandwidth);
        print_shares(trace);
        print_guesses(trace);
    }
    cuda_stop_trace(model->backend->device);
    return ok;
}

int main(int argc, char **argv)
{
    return timed_step_main(&(struct step_bench){"gpu_step", "cuda", report, describe}, argc, argv);
}
