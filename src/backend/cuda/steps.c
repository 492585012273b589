#include "backend/cuda/steps.h"

#include <assert.h>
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

void steps_open(struct gpu *gpu)
{
    gpu_note(gpu, cudaStreamCreateWithFlags(&gpu->sample_stream, cudaStreamNonBlocking));
    for (size_t i = 0; i < COUNT_OF(gpu->queue.marks); i++)
        gpu_note(gpu, cudaEventCreateWithFlags(&gpu->queue.marks[i], cudaEventDefault));
}

static void free_staged(struct staged_batch *batch)
{
    cudaFree(batch->memory);
    buffer_free(&batch->encoded.bytes);
}

void steps_close(struct gpu *gpu)
{
    free_staged(&gpu->batch);
    free_staged(&gpu->late_samples);
    if (gpu->sample_stream)
        cudaStreamDestroy(gpu->sample_stream);
    for (size_t i = 0; i < COUNT_OF(gpu->queue.marks); i++)
        if (gpu->queue.marks[i])
            cudaEventDestroy(gpu->queue.marks[i]);
}

static void encode_batch(struct gpu *gpu)
{
    gpu->sizes.used_tilings = gpu->ops[gpu->encoded.program.first].used_tilings;
    gpu->sizes.uses_windows = gpu->ops[gpu->encoded.program.first].uses_windows;
    gpu->sizes.uses_embeddings = gpu->ops[gpu->encoded.program.first].uses_embeddings;
    batch_encode(&gpu->batch.encoded, gpu->encoded.step, &gpu->queue.submitted, &gpu->sizes);
}

void steps_encode(struct device *device, struct step *step, struct program program)
{
    gpu_of(device)->encoded = (struct pending_step){step, program};
    encode_batch(gpu_of(device));
}

static bool fits(const struct staged_batch *batch)
{
    return batch->encoded.bytes.length <= batch->capacity;
}

/* Penalties, masks and embeddings have no useful bound, so this is the one allocation that a step can cause. The batch
 * must then be encoded again. */
static bool grow(struct gpu *gpu, struct staged_batch *batch, struct error *err)
{
    enum { USUAL_BYTES = 4 << 20 };
    gpu_note(gpu, cudaStreamSynchronize(gpu->launch.stream));
    cudaFree(batch->memory);
    gpu->memory_used -= batch->capacity;
    size_t capacity = MAX(2 * batch->encoded.bytes.length, USUAL_BYTES);
    batch->encoded.address = batch->memory = gpu_allocate(gpu, capacity, "a step's masks, penalties and images", err);
    batch->capacity = batch->memory ? capacity : 0;
    return batch->memory;
}

/* The source is not pinned, so it has been read by the time this returns, and the next encode may reuse it. */
static void upload(struct gpu *gpu, const struct staged_batch *batch, cudaStream_t stream)
{
    gpu_note(gpu, cudaMemcpyAsync(batch->memory, batch->encoded.bytes.data, batch->encoded.filled,
                                  cudaMemcpyHostToDevice, stream));
}

static void empty_queue(struct gpu *gpu)
{
    gpu->queue.submitted.count = gpu->queue.awaited = 0;
}

/* After a failure, so that nothing still runs when the caller goes on. */
static bool drop_queue(struct gpu *gpu)
{
    cudaStreamSynchronize(gpu->launch.stream);
    empty_queue(gpu);
    return false;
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
    bool late = gpu->running.step->samples_late;
    for (const struct step_graph *graph = gpu->graphs; graph < gpu->graphs + gpu->graph_count; graph++)
        if (graph->first_op == first_op && graph->samples_late == late && !memcmp(&graph->shape, shape, sizeof *shape))
            return graph;
    gpu->running.step->cold = true;
    if (gpu->graph_count == MAX_GRAPHS)
        steps_forget_graphs(gpu);
    struct step_graph *graph = gpu->capturing = &gpu->graphs[gpu->graph_count];
    *graph = (struct step_graph){*shape, .first_op = first_op, .samples_late = late};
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

static const struct op *last_op(const struct gpu *gpu)
{
    return &gpu->device.graph->ops[gpu->running.program.end - 1];
}

static void add_to_queue(struct gpu *gpu)
{
    struct queued_steps *queued = &gpu->queue.submitted;
    const struct gpu_value *hidden = &gpu->values[last_op(gpu)->second];
    assert(queued->count < MAX_QUEUED_STEPS);
    queued->steps[queued->count++] = gpu->running.step;
    queued->hidden = hidden->floats, queued->hidden_stride = hidden->stride;
}

bool steps_submit(struct device *device, struct error *err)
{
    struct gpu *gpu = gpu_of(device);
    struct launch *launch = &gpu->launch;
    if (!fits(&gpu->batch)) {
        if (!grow(gpu, &gpu->batch, err))
            return drop_queue(gpu);
        steps_forget_graphs(gpu);
        encode_batch(gpu);
    }
    gpu->running = gpu->encoded;
    memcpy(&gpu->running_header, gpu->batch.encoded.bytes.data, sizeof gpu->running_header);
    launch->batch = gpu->batch.memory, launch->shape = gpu->batch.encoded.shape;
    upload(gpu, &gpu->batch, launch->stream);
    if (gpu->batch.encoded.links.count)
        launch_links(launch, gpu->batch.encoded.links);
    if (gpu->running.step->queued || gpu->queue.submitted.count)
        gpu_note(gpu, cudaEventRecord(gpu->queue.marks[gpu->queue.submitted.count], launch->stream));
    if (launch->trace) {
        launch->trace->count = 0;
        steps_forget_graphs(gpu); /* only a fresh capture lists its kernels */
    }
    if (launch->shape.rows > MAX_GRAPH_ROWS || offload_streams_any(gpu))
        program_launch(gpu, gpu->running.program);
    else
        replay(gpu, find_graph(gpu));
    if (gpu->running.step->queued)
        add_to_queue(gpu);
    return gpu_check(gpu, "starting a step", err) || drop_queue(gpu);
}

static struct sample_args logits_of(const struct gpu *gpu, const struct op *head)
{
    return sample_args_of(gpu, head, &gpu->device.plan, &(struct carver){.base = head->workspace});
}

/* The step is usually still running, so its sampling follows with no gap. */
static bool sample_late(struct gpu *gpu, const struct op *head, struct error *err)
{
    struct staged_batch *batch = &gpu->late_samples;
    batch_encode_samples(&batch->encoded, gpu->running.step, &gpu->running_header, &gpu->sizes);
    if (!fits(batch)) {
        if (!grow(gpu, batch, err))
            return false;
        batch_encode_samples(&batch->encoded, gpu->running.step, &gpu->running_header, &gpu->sizes);
    }
    upload(gpu, batch, gpu->sample_stream);
    gpu_note(gpu, cudaStreamSynchronize(gpu->sample_stream));
    struct launch launch = gpu->launch;
    struct sample_args logits = logits_of(gpu, head);
    launch.batch = batch->memory, launch.trace = NULL;
    launch_sample(&launch, &logits);
    return true;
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
    struct kernel_stamp stamps[TRACE_CAPACITY];
    if (!gpu_note(gpu, cudaMemcpy(stamps, trace->stamps, sizeof stamps, cudaMemcpyDeviceToHost)))
        return;
    trace->count--; /* the last only marks the end */
    for (int i = 0; i < trace->count; i++) {
        trace->kernels[i].seconds = 1e-9 * (double)(int64_t)(stamps[i + 1].nanoseconds - stamps[i].nanoseconds);
        trace->kernels[i].weight_bytes *= trace->kernels[i].stacked ? stamps[i].experts : 1;
        if (trace->kernels[i].guesses) {
            trace->kernels[i].guesses = stamps[i].guesses;
            trace->kernels[i].right_guesses = stamps[i].experts - stamps[i].misses;
        }
    }
}

static bool await_queued(struct gpu *gpu, struct error *err)
{
    struct step_queue *queue = &gpu->queue;
    int place = queue->awaited++;
    struct step *step = queue->submitted.steps[place];
    float milliseconds = 0;
    gpu_note(gpu, cudaEventSynchronize(queue->marks[place + 1]));
    gpu_note(gpu, cudaEventElapsedTime(&milliseconds, queue->marks[place], queue->marks[place + 1]));
    step->seconds = 1e-3 * milliseconds;
    for (int i = 0; i < step->output_count; i++)
        memcpy(&step->outputs[i].result, queue->submitted.tokens[i][place],
               (1 + (size_t)step->outputs[i].sample.runners_up) * sizeof(struct token_logprob));
    return gpu_check(gpu, "running a step", err) || drop_queue(gpu);
}

bool steps_await(struct device *device, struct error *err)
{
    struct gpu *gpu = gpu_of(device);
    if (gpu->queue.awaited < gpu->queue.submitted.count)
        return await_queued(gpu, err);
    empty_queue(gpu);
    struct step *step = gpu->running.step;
    const struct op *last = last_op(gpu);
    int outputs = last->kind == OP_SAMPLE ? step->output_count : 0;
    if (outputs && step->samples_late && !sample_late(gpu, last, err))
        return drop_queue(gpu);
    for (int i = 0; i < outputs; i++) {
        const struct gpu_value *hidden = &gpu->values[last->second];
        struct sample_args logits = logits_of(gpu, last);
        read_floats(gpu, step->outputs[i].logits, logits.logits, i, logits.stride, logits.vocabulary);
        read_floats(gpu, step->outputs[i].hidden, hidden->floats, i, hidden->stride,
                    device->graph->values[last->second].width);
    }
    if (last->kind == OP_POOL)
        read_pooled(gpu, last, step);
    gpu_note(gpu, cudaStreamSynchronize(gpu->launch.stream));
    for (int i = 0; i < outputs; i++) {
        struct step_output *output = &step->outputs[i];
        size_t top_count = (size_t)(output->sample.logprobs ? output->sample.top_logprobs : output->sample.runners_up);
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
    struct kernel_stamp *stamps;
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
