/* A layer leaves what it adds to the residual stream in `update`, and the next layer's norm adds it in. */
#include "backend/cuda/layers.h"

static size_t update_stride(const struct device *device)
{
    return (size_t)device->launch.shape.rows * (size_t)device->widths.residual;
}

static void normalise(struct device *device, const struct device_layer *layer, int updates)
{
    struct norm_args args = {
        .residual = device->scratch.residual,
        .update = device->scratch.update,
        .update_stride = update_stride(device),
        .updates = updates,
        .hidden = device->hidden,
        .width = device->widths.residual,
        .weight = layer->norm,
        .epsilon = layer->epsilon,
        .normed = layer->normed->rows,
        .output_hidden = layer->base.kind == LAYER_HEAD ? device->scratch.hidden : NULL,
    };
    launch_norm(&device->launch, &args);
}

static struct matmul_args input_product(const struct device *device, const struct device_layer *layer, const char *name)
{
    return (struct matmul_args){
        .matrix = layer->input,
        .input = layer->normed->rows,
        .output = device->scratch.projected,
        .gain = 1,
        .rows = device->launch.shape.rows,
        .name = name,
    };
}

/* Returns how many segments the update has. */
static int project_output(struct device *device, const struct device_layer *layer, float gain, const char *name)
{
    struct matmul_args args = {
        .matrix = layer->output,
        .input = layer->inner->rows,
        .output = device->scratch.update,
        .segment_stride = update_stride(device),
        .gain = gain,
        .rows = device->launch.shape.rows,
        .name = name,
    };
    return launch_matmul(&device->launch, &args);
}

static int run_attention(struct device *device, const struct device_layer *layer)
{
    struct matmul_args product = input_product(device, layer, "attention: in");
    launch_matmul(&device->launch, &product);
    struct attention_args args = layer->attention;
    args.projected = device->scratch.projected;
    args.queries = device->scratch.queries;
    args.pages = device->slots[SLOT_PAGE] + layer->slot_offset;
    args.page_bytes = device->base.slot_bytes[SLOT_PAGE];
    args.partials = device->scratch.partials;
    args.output = layer->inner->rows;
    launch_attention(&device->launch, &args);
    return project_output(device, layer, 1, "attention: out");
}

static int run_delta_net(struct device *device, const struct device_layer *layer)
{
    struct matmul_args product = input_product(device, layer, "delta net: in");
    launch_matmul(&device->launch, &product);
    struct delta_net_args args = layer->delta_net;
    args.projected = device->scratch.projected;
    args.states = (float *)(device->slots[SLOT_STATE] + layer->slot_offset);
    args.state_floats = device->base.slot_bytes[SLOT_STATE] / sizeof(float);
    args.prepared = device->scratch.prepared;
    args.scanned = device->scratch.scanned;
    args.output = layer->inner->rows;
    launch_delta_net(&device->launch, &args);
    return project_output(device, layer, 1, "delta net: out");
}

static int run_gated_ffn(struct device *device, const struct device_layer *layer)
{
    struct matmul_args product = input_product(device, layer, "ffn: gate and up");
    if (!layer->up_offset)
        product.gated = layer->inner->rows;
    launch_matmul(&device->launch, &product);
    if (layer->up_offset)
        launch_swiglu(&device->launch, product.output, layer->input.rows, layer->up_offset, layer->inner->width,
                      layer->inner->rows);
    return project_output(device, layer, 1 / FFN_SHRINK, "ffn: down");
}

static void run_head(struct device *device, const struct device_layer *layer)
{
    struct matmul_args product = input_product(device, layer, "head");
    product.output = device->scratch.logits;
    product.rows = device->launch.shape.outputs;
    launch_matmul(&device->launch, &product);
    struct sample_args args = {
        .logits = device->scratch.logits,
        .scores = device->scratch.scores,
        .maxima = device->scratch.maxima,
        .vocabulary = device->vocabulary,
        .stride = layer->input.rows,
        .results = device->results,
    };
    launch_sample(&device->launch, &args);
}

static int run_layer(struct device *device, const struct device_layer *layer, int updates)
{
    enum layer_kind kind = layer->base.kind;
    if (kind == LAYER_HEAD && !device->launch.shape.outputs)
        return 0;
    if (kind != LAYER_EMBEDDING)
        normalise(device, layer, updates);
    switch (kind) {
    case LAYER_EMBEDDING:
        launch_embed(&device->launch, &layer->input, device->scratch.residual, device->widths.residual);
        break;
    case LAYER_ATTENTION:
        return run_attention(device, layer);
    case LAYER_DELTA_NET:
        return run_delta_net(device, layer);
    case LAYER_GATED_FFN:
        return run_gated_ffn(device, layer);
    case LAYER_HEAD:
        run_head(device, layer);
        break;
    case LAYER_DRAFT_INPUT:
    case LAYER_EXPERTS:
    case LAYER_MAMBA:
        break;
    }
    return 0;
}

void layers_launch(struct device *device, struct layer *const *layers, int count)
{
    for (int i = 0, updates = 0; i < count; i++)
        updates = run_layer(device, (const struct device_layer *)layers[i], updates);
    if (device->launch.trace)
        launch_end_of_trace(&device->launch);
}
