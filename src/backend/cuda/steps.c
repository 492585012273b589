#include "backend/cuda/steps.h"

#include <stdlib.h>

#include "backend/cuda/offload.h"

static void free_graph(struct step_graph *graph)
{
    for (size_t i = 0; i < graph->segment_count; i++)
        if (graph->segments[i].executable)
            cudaGraphExecDestroy(graph->segments[i].executable);
    free(graph->segments);
}

void steps_forget_graphs(struct gpu *gpu)
{
    while (gpu->graph_count)
        free_graph(&gpu->graphs[--gpu->graph_count]);
}

static void encode_batch(struct gpu *gpu)
{
    gpu->sizes.used_tilings = gpu->ops[gpu->encoded.program.first].used_tilings;
    gpu->sizes.uses_windows = gpu->ops[gpu->encoded.program.first].uses_windows;
    gpu->sizes.uses_embeddings = gpu->ops[gpu->encoded.program.first].uses_embeddings;
    gpu->batch.address = gpu->batch_memory;
    batch_encode(&gpu->batch, gpu->encoded.step, &gpu->sizes);
}

void steps_encode(struct device *device, struct step *step, struct program program)
{
    gpu_of(device)->encoded = (struct pending_step){step, program};
    encode_batch(gpu_of(device));
}

/* Penalties, masks and embeddings have no useful bound, so this is the one allocation that a step can cause. */
static bool grow_batch_memory(struct gpu *gpu, struct error *err)
{
    enum { USUAL_BYTES = 4 << 20 };
    steps_forget_graphs(gpu);
    cudaFree(gpu->batch_memory);
    gpu->memory_used -= gpu->batch_capacity;
    size_t capacity = MAX(2 * gpu->batch.bytes.length, USUAL_BYTES);
    gpu->batch_memory = gpu_allocate(gpu, capacity, "a step's masks, penalties and images", err);
    gpu->batch_capacity = gpu->batch_memory ? capacity : 0;
    gpu->launch.batch = gpu->batch_memory;
    encode_batch(gpu);
    return gpu->batch_memory;
}

static void begin_segment(struct gpu *gpu)
{
    gpu_note(gpu, cudaStreamBeginCapture(gpu->launch.stream, cudaStreamCaptureModeRelaxed));
}

static void end_segment(struct gpu *gpu, const struct op *hosted)
{
    struct step_graph *whole = gpu->capturing;
    struct graph_segment segment = {.hosted = hosted};
    cudaGraph_t graph = NULL;
    gpu_note(gpu, cudaGetLastError());
    if (gpu_note(gpu, cudaStreamEndCapture(gpu->launch.stream, &graph))) {
        gpu_note(gpu, cudaGraphInstantiateWithFlags(&segment.executable, graph, 0));
        cudaGraphDestroy(graph);
    }
    whole->segments = xgrow(whole->segments, &whole->segment_capacity, whole->segment_count + 1, sizeof segment);
    whole->segments[whole->segment_count++] = segment;
}

void steps_host_turn(struct gpu *gpu, const struct op *op)
{
    if (gpu->capturing) {
        end_segment(gpu, op);
        begin_segment(gpu);
    } else {
        offload_compute(gpu, op);
    }
}

/* NULL after a fault. */
static const struct step_graph *find_graph(struct gpu *gpu)
{
    const struct batch_shape *shape = &gpu->launch.shape;
    int first_op = gpu->running.program.first;
    for (int i = 0; i < gpu->graph_count; i++)
        if (gpu->graphs[i].first_op == first_op && !memcmp(&gpu->graphs[i].shape, shape, sizeof *shape))
            return &gpu->graphs[i];
    if (gpu->graph_count == MAX_GRAPHS)
        steps_forget_graphs(gpu);
    struct step_graph *graph = gpu->capturing = &gpu->graphs[gpu->graph_count];
    *graph = (struct step_graph){*shape, .first_op = first_op};
    begin_segment(gpu);
    program_launch(gpu, gpu->running.program);
    end_segment(gpu, NULL);
    gpu->capturing = NULL;
    if (gpu->fault == cudaSuccess)
        return &gpu->graphs[gpu->graph_count++];
    free_graph(graph);
    return NULL;
}

static void replay(struct gpu *gpu, const struct step_graph *graph)
{
    for (size_t i = 0; graph && i < graph->segment_count && gpu->fault == cudaSuccess; i++)
        if (gpu_note(gpu, cudaGraphLaunch(graph->segments[i].executable, gpu->launch.stream)) &&
            graph->segments[i].hosted)
            offload_compute(gpu, graph->segments[i].hosted);
}

bool steps_submit(struct device *device, struct error *err)
{
    struct gpu *gpu = gpu_of(device);
    struct launch *launch = &gpu->launch;
    if (gpu->batch.bytes.length > gpu->batch_capacity && !grow_batch_memory(gpu, err))
        return false;
    gpu->running = gpu->encoded;
    launch->shape = gpu->batch.shape;
    /* The source is not pinned, so it has been read by the time this returns, and the next encode may reuse it. */
    gpu_note(gpu, cudaMemcpyAsync(gpu->batch_memory, gpu->batch.bytes.data, gpu->batch.bytes.length,
                                  cudaMemcpyHostToDevice, launch->stream));
    if (launch->trace) {
        launch->trace->count = 0;
        steps_forget_graphs(gpu); /* only a fresh capture lists its kernels */
    }
    if (launch->shape.rows > MAX_GRAPH_ROWS || offload_streams_any(gpu))
        program_launch(gpu, gpu->running.program);
    else
        replay(gpu, find_graph(gpu));
    return gpu_check(gpu, "starting a step", err);
}

static void read_floats(struct gpu *gpu, float *to, const float *rows, int row, int stride, int count)
{
    if (to)
        gpu_note(gpu, cudaMemcpyAsync(to, rows + (size_t)row * (size_t)stride, (size_t)count * sizeof *to,
                                      cudaMemcpyDeviceToHost, gpu->launch.stream));
}

/* Results that lie together on the host come in one copy. */
static void read_pooled(struct gpu *gpu, const struct op *pool, const struct step *step)
{
    size_t width = (size_t)value_of(gpu, pool->in)->width, stride = (size_t)gpu->values[pool->in].stride;
    for (size_t first = 0, end = 0; first < (size_t)step->output_count; first = end) {
        float *to = step->outputs[first].hidden;
        while (end < (size_t)step->output_count && step->outputs[end].hidden == to + (end - first) * width)
            end++;
        gpu_note(gpu, cudaMemcpy2DAsync(to, width * sizeof *to, (const float *)pool->workspace + first * stride,
                                        stride * sizeof *to, width * sizeof *to, end - first, cudaMemcpyDeviceToHost,
                                        gpu->launch.stream));
    }
}

static void read_trace(struct gpu *gpu, struct kernel_trace *trace)
{
    uint64_t stamps[TRACE_CAPACITY];
    if (!gpu_note(gpu, cudaMemcpy(stamps, trace->stamps, sizeof stamps, cudaMemcpyDeviceToHost)))
        return;
    trace->count--; /* the last only marks the end */
    for (int i = 0; i < trace->count; i++)
        trace->kernels[i].seconds = 1e-9 * (double)(int64_t)(stamps[i + 1] - stamps[i]);
}

bool steps_await(struct device *device, struct error *err)
{
    struct gpu *gpu = gpu_of(device);
    struct step *step = gpu->running.step;
    const struct op *last = &device->graph->ops[gpu->running.program.end - 1];
    int outputs = last->kind == OP_SAMPLE ? step->output_count : 0;
    for (int i = 0; i < outputs; i++) {
        const struct gpu_value *hidden = &gpu->values[last->second];
        struct sample_args logits = sample_args_of(gpu, last, &device->plan, &(struct carver){.base = last->workspace});
        read_floats(gpu, step->outputs[i].logits, logits.logits, i, logits.stride, logits.vocabulary);
        read_floats(gpu, step->outputs[i].hidden, hidden->floats, i, hidden->stride,
                    device->graph->values[last->second].width);
    }
    if (last->kind == OP_POOL)
        read_pooled(gpu, last, step);
    gpu_note(gpu, cudaStreamSynchronize(gpu->launch.stream));
    for (int i = 0; i < outputs; i++) {
        struct step_output *output = &step->outputs[i];
        size_t top_count = output->sample.logprobs ? (size_t)output->sample.top_logprobs : 0;
        output->result = (struct sample_result){.chosen = gpu->results[i].chosen};
        memcpy(output->result.top, gpu->results[i].top, top_count * sizeof *output->result.top);
    }
    if (gpu->launch.trace)
        read_trace(gpu, gpu->launch.trace);
    return gpu_check(gpu, "running a step", err);
}

const struct kernel_trace *cuda_start_trace(struct device *device)
{
    if (strcmp(device->name, "cuda") != 0)
        return NULL;
    struct gpu *gpu = gpu_of(device);
    uint64_t *stamps;
    cuda_stop_trace(device);
    if (cudaMalloc((void **)&stamps, TRACE_CAPACITY * sizeof *stamps) != cudaSuccess)
        return NULL;
    gpu->launch.trace = xcalloc(1, sizeof *gpu->launch.trace);
    gpu->launch.trace->stamps = stamps;
    return gpu->launch.trace;
}

void cuda_stop_trace(struct device *device)
{
    struct gpu *gpu = strcmp(device->name, "cuda") ? NULL : gpu_of(device);
    if (!gpu || !gpu->launch.trace)
        return;
    steps_forget_graphs(gpu);
    cudaFree(gpu->launch.trace->stamps);
    free(gpu->launch.trace);
    gpu->launch.trace = NULL;
}

struct expert_counts cuda_expert_counts(struct device *device)
{
    return gpu_of(device)->expert_counts;
}
