/* vulkan_step [OPTIONS] MODEL STEP...
 *
 * As gpu_step, on Vulkan. Launches between two barriers are timed together, under the name of the last. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/vulkan/trace.h"
#include "timed_step.h"

static void print_shares(struct trace *trace)
{
    double total = 0;
    for (int i = 0; i < trace->count; i++)
        total += trace->marks[i].seconds;
    printf("  %-24s %-18s %5s %8s %6s\n", "op", "kernel", "calls", "us each", "share");
    for (struct mark *first = trace->marks, *end = first + trace->count; first < end; first++) {
        struct mark kind = {first->op, .shader = first->shader};
        int calls = 0;
        for (struct mark *mark = first; kind.op && mark < end; mark++)
            if (mark->op && !strcmp(mark->op, kind.op) && mark->shader == kind.shader)
                calls++, kind.seconds += mark->seconds, mark->op = NULL;
        if (calls)
            printf("  %-24s %-18s %5d %8.1f %5.1f%%\n", kind.op, kind.shader, calls, 1e6 * kind.seconds / calls,
                   100 * kind.seconds / total);
    }
}

static bool report(struct model *model, struct step *step, struct error *err)
{
    double seconds = timed_step_seconds(model, step, err);
    if (seconds == 0)
        return false;
    printf("%.3f ms, %.1f tokens/s\n", 1e3 * seconds, step->row_count / seconds);
    if (strcmp(model->backend->device->name, "vulkan") != 0)
        return failure(err, "only Vulkan's kernels can be traced");
    vulkan_trace_start(model->backend->device);
    bool ran = model_run(model, step, err);
    struct trace *trace = vulkan_trace_stop(model->backend->device);
    if (ran)
        print_shares(trace);
    free(trace);
    return ran;
}

int main(int argc, char **argv)
{
    return timed_step_main(&(struct step_bench){"vulkan_step", "vulkan", .report = report}, argc, argv);
}
