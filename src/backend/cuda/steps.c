#include "backend/cuda/steps.h"

#include <stdlib.h>
#include <xxhash.h>

#include "backend/cuda/layers.h"

void steps_forget_graphs(struct device *device)
{
    while (device->graph_count)
        cudaGraphExecDestroy(device->graphs[--device->graph_count].executable);
}

static const struct device_layer *find_layer(const struct pending_step *step, enum layer_kind kind)
{
    for (int i = 0; i < step->layer_count; i++)
        if (step->layers[i]->kind == kind)
            return (const struct device_layer *)step->layers[i];
    return NULL;
}

static void encode_batch(struct device *device)
{
    const struct device_layer *layer = find_layer(&device->encoded, LAYER_ATTENTION);
    device->sizes.group = layer ? layer->attention.heads / layer->attention.kv_heads : 0;
    device->sizes.max_splits = layer ? layer->attention.max_splits : 0;
    /* After features, a block drafter's layers only write their keys. */
    device->sizes.blocks = layer && layer->context_norm && !find_layer(&device->encoded, LAYER_FEATURE_MIX);
    device->batch.address = device->batch_memory;
    batch_encode(&device->batch, device->encoded.step, &device->sizes);
}

void steps_encode(struct backend *backend, struct step *step, struct layer *const *layers, int layer_count)
{
    struct device *device = (struct device *)backend;
    device->encoded = (struct pending_step){step, layers, layer_count};
    encode_batch(device);
}

/* Penalties and masks have no useful bound, so this is the one allocation that a step can cause. */
static bool grow_batch_memory(struct device *device, struct error *err)
{
    enum { USUAL_BYTES = 4 << 20 };
    steps_forget_graphs(device);
    cudaFree(device->batch_memory);
    device->memory_used -= device->batch_capacity;
    size_t capacity = MAX(2 * device->batch.bytes.length, USUAL_BYTES);
    device->batch_memory = device_allocate(device, capacity, "a step's masks and penalties", err);
    device->batch_capacity = device->batch_memory ? capacity : 0;
    device->launch.batch = device->batch_memory;
    encode_batch(device);
    return device->batch_memory;
}

static cudaGraphExec_t capture_graph(struct device *device)
{
    cudaGraph_t graph = NULL;
    cudaGraphExec_t executable = NULL;
    if (!device_note(device, cudaStreamBeginCapture(device->launch.stream, cudaStreamCaptureModeRelaxed)))
        return NULL;
    layers_launch(device, device->running.layers, device->running.layer_count);
    device_note(device, cudaGetLastError());
    if (device_note(device, cudaStreamEndCapture(device->launch.stream, &graph))) {
        device_note(device, cudaGraphInstantiateWithFlags(&executable, graph, 0));
        cudaGraphDestroy(graph);
    }
    return executable;
}

static cudaGraphExec_t find_graph(struct device *device)
{
    const struct batch_shape *shape = &device->launch.shape;
    uint64_t hash = XXH3_64bits(device->running.layers, (size_t)device->running.layer_count * sizeof(struct layer *));
    for (int i = 0; i < device->graph_count; i++)
        if (device->graphs[i].layers_hash == hash && !memcmp(&device->graphs[i].shape, shape, sizeof *shape))
            return device->graphs[i].executable;
    if (device->graph_count == MAX_GRAPHS)
        steps_forget_graphs(device);
    cudaGraphExec_t executable = capture_graph(device);
    if (executable)
        device->graphs[device->graph_count++] = (struct step_graph){*shape, hash, executable};
    return executable;
}

static void copy_residual(struct device *device, bool inwards)
{
    const struct step *step = device->running.step;
    size_t outer = (size_t)device->sizes.hidden * sizeof(float), own = (size_t)device->widths.residual * sizeof(float);
    if (step->residual && inwards)
        device_note(device, cudaMemcpy2DAsync(device->scratch.residual, own, step->residual, outer, outer,
                                              (size_t)step->row_count, cudaMemcpyHostToDevice, device->launch.stream));
    else if (step->residual)
        device_note(device, cudaMemcpy2DAsync(step->residual, outer, device->scratch.residual, own, outer,
                                              (size_t)step->row_count, cudaMemcpyDeviceToHost, device->launch.stream));
}

bool steps_submit(struct backend *backend, struct error *err)
{
    struct device *device = (struct device *)backend;
    struct launch *launch = &device->launch;
    if (device->batch.bytes.length > device->batch_capacity && !grow_batch_memory(device, err))
        return false;
    device->running = device->encoded;
    launch->shape = device->batch.shape;
    /* The source is not pinned, so it has been read by the time this returns, and the next encode may reuse it. */
    device_note(device, cudaMemcpyAsync(device->batch_memory, device->batch.bytes.data, device->batch.bytes.length,
                                        cudaMemcpyHostToDevice, launch->stream));
    if (device->running.layers[0]->kind != LAYER_EMBEDDING)
        copy_residual(device, true);
    if (launch->trace) {
        launch->trace->count = 0;
        steps_forget_graphs(device); /* only a fresh capture lists its kernels */
    }
    if (launch->shape.rows > MAX_GRAPH_ROWS || device->host_experts) {
        layers_launch(device, device->running.layers, device->running.layer_count);
    } else {
        cudaGraphExec_t graph = find_graph(device);
        if (graph)
            device_note(device, cudaGraphLaunch(graph, launch->stream));
    }
    return device_check(device, "starting a step", err);
}

static void read_floats(struct device *device, float *to, const float *rows, int row, int stride, int count)
{
    if (to)
        device_note(device, cudaMemcpyAsync(to, rows + (size_t)row * (size_t)stride, (size_t)count * sizeof *to,
                                            cudaMemcpyDeviceToHost, device->launch.stream));
}

static void read_trace(struct device *device, struct kernel_trace *trace)
{
    uint64_t stamps[TRACE_CAPACITY];
    if (!device_note(device, cudaMemcpy(stamps, trace->stamps, sizeof stamps, cudaMemcpyDeviceToHost)))
        return;
    trace->count--; /* the last only marks the end */
    for (int i = 0; i < trace->count; i++)
        trace->kernels[i].seconds = 1e-9 * (double)(int64_t)(stamps[i + 1] - stamps[i]);
}

bool steps_await(struct backend *backend, struct error *err)
{
    struct device *device = (struct device *)backend;
    struct step *step = device->running.step;
    const struct device_layer *head = find_layer(&device->running, LAYER_HEAD);
    if (!head)
        copy_residual(device, false);
    for (int i = 0; head && i < step->output_count; i++) {
        struct step_output *output = &step->outputs[i];
        read_floats(device, output->logits, device->scratch.logits, i, device->widths.logits, device->sizes.vocabulary);
        read_floats(device, output->hidden, device->scratch.hidden, i, device->widths.residual, head->head.hidden_size);
    }
    device_note(device, cudaStreamSynchronize(device->launch.stream));
    for (int i = 0; i < step->output_count; i++) {
        struct step_output *output = &step->outputs[i];
        size_t top_count = output->sample.logprobs ? (size_t)output->sample.top_logprobs : 0;
        output->result = (struct sample_result){.chosen = device->results[i].chosen};
        memcpy(output->result.top, device->results[i].top, top_count * sizeof *output->result.top);
    }
    if (device->launch.trace)
        read_trace(device, device->launch.trace);
    return device_check(device, "running a step", err);
}

const struct kernel_trace *cuda_start_trace(struct backend *backend)
{
    struct device *device = (struct device *)backend;
    uint64_t *stamps;
    if (strcmp(backend->name, "cuda") != 0)
        return NULL;
    cuda_stop_trace(backend);
    if (cudaMalloc((void **)&stamps, TRACE_CAPACITY * sizeof *stamps) != cudaSuccess)
        return NULL;
    device->launch.trace = xcalloc(1, sizeof *device->launch.trace);
    device->launch.trace->stamps = stamps;
    return device->launch.trace;
}

void cuda_stop_trace(struct backend *backend)
{
    struct device *device = (struct device *)backend;
    if (strcmp(backend->name, "cuda") != 0 || !device->launch.trace)
        return;
    steps_forget_graphs(device);
    cudaFree(device->launch.trace->stamps);
    free(device->launch.trace);
    device->launch.trace = NULL;
}
