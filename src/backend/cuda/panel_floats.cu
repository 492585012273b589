// Panels as floats: embeddings from coded ones, and products of float ones, which need only keep up with the bus.
#include "backend/cuda/panel_task.cuh"

// A warp takes a chunk of the token's panel, and the four lanes that hold its row keep their values.
__global__ void panel_embed_kernel(context ctx, const __grid_constant__ panel_stack table, int columns, float *output,
                                   int stride, float scale, bool by_token)
{
    release_next_kernel();
    const int row = blockIdx.x;
    await_inputs(ctx);
    if (row >= ctx.batch->row_count)
        return;
    const float *given = by_token ? nullptr : ctx.batch->rows[row].embedding;
    const int token = given ? 0 : ctx.batch->rows[row].token;
    scale *= table.row_scales ? table.row_scales[token] : 1;
    with_chunk(table.layout, [&](auto chunk) {
        const int skipped = blockIdx.y * chunk.BYTES;
        chunk.memory = dynamic_shared_memory();
        chunk.template fetch<32>(table.panels + token / PANEL * table.panel_bytes + skipped,
                                 int(table.panel_bytes) - skipped, lane_index());
        commit_copies();
        await_copies<0>();
        __syncwarp();
#pragma unroll 1
        for (int i = 0; i < chunk.COLUMNS / 16 && lane_index() / 4 == token % PANEL / 4; i++) {
            const int column = blockIdx.y * chunk.COLUMNS + 16 * i + lane_index() % 4 * 4;
            at<float4>(output + size_t(row) * stride + column) = column >= columns ? float4{}
                                                                 : given           ? at<float4>(given + column)
                                                                         : chunk.weights(i, token % 4) * scale;
        }
    });
}

void launch_panel_embed(const struct launch *launch, const panel_stack *table, int columns, float *output, int stride,
                        float scale, bool by_token)
{
    const dim3 grid(launch->shape.rows, DIVIDE_UP(columns, coded_columns(layouts[table->layout].block)));
    start_kernel<panel_embed_kernel>(launch, {"embed"}, grid, 32, stage_bytes({*table}), *table, columns, output,
                                     stride, scale, by_token);
}

// A lane takes one output, and a warp eight rows.
__global__ void __launch_bounds__(4 * PANEL_TILE_ROWS)
    float_panel_kernel(context ctx, const __grid_constant__ panel_product_args args)
{
    await_inputs(ctx);
    const int first = threadIdx.x / 32 * 8, lane = lane_index();
    panel_task task;
    if (!task.find(args, blockIdx.y, blockIdx.x) || task.first_row + first >= task.end_row)
        return;
    const panel_stack &stack = task.part->stack;
    const uint8_t *panel = task.weights();
    const float *inputs[8];
    float sums[8] = {};
#pragma unroll
    for (int r = 0; r < 8; r++)
        inputs[r] = args.floats + size_t(task.input_row(args, first + r)) * args.floats_stride;
#pragma unroll 4
    for (int column = 0; column < (task.is_padding() ? 0 : args.columns); column++) {
        const int place = column * PANEL + lane;
        const uint32_t bits =
            stack.layout == LAYOUT_F32 ? at<uint32_t>(panel + 4 * place) : at<uint16_t>(panel + 2 * place) << 16;
        const float weight = stack.layout == LAYOUT_F16 ? __half22float2(as_half2(bits)).y : __uint_as_float(bits);
#pragma unroll
        for (int r = 0; r < 8; r++)
            sums[r] = fmaf(weight, inputs[r][column], sums[r]);
    }
#pragma unroll
    for (int r = 0; r < 8; r++) {
        if (stack.row_scales && !task.is_padding())
            sums[r] *= stack.row_scales[task.stack_index() * PANEL + lane];
        if (stack.biases && !task.is_padding())
            sums[r] += stack.biases[task.stack_index() * PANEL + lane];
        if (task.first_row + first + r < task.end_row)
            task.output(args, first + r)[lane] = sums[r];
    }
}

void launch_float_panels(const struct launch *launch, const panel_product_args *args)
{
    start_kernel<float_panel_kernel>(launch, traced_product(*args), dim3(padded_panels(*args), row_tiles(*args)),
                                     4 * PANEL_TILE_ROWS, 0, *args);
}
