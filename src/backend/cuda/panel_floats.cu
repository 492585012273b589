// Panels as floats: embeddings from coded ones, and products of float ones, which need only keep up with the bus.
#include "backend/cuda/panel_task.cuh"

// A warp takes a chunk of the token's panel, and the four lanes that hold its row keep their values.
__global__ void panel_embed_kernel(context ctx, const __grid_constant__ panel_part part, int columns, float *output,
                                   int stride, float scale, bool by_token)
{
    release_next_kernel();
    const int row = blockIdx.x;
    const panel_stack &table = part.stack;
    await_inputs(ctx);
    if (row >= ctx.batch->row_count)
        return;
    const float *given = by_token ? nullptr : ctx.batch->rows[row].embedding;
    const int token = given ? 0 : ctx.batch->rows[row].token;
    scale *= table.row_scales ? table.row_scales[token] : 1;
    with_chunk(part, [&](auto chunk) {
        const int skipped = blockIdx.y * part.form.chunk_bytes, available = int(table.panel_bytes) - skipped;
        const uint8_t *from = table.panels + token / PANEL * table.panel_bytes + skipped;
        chunk.memory = dynamic_shared_memory();
        if (needs_expanding<decltype(chunk)>(part.form))
            expand_chunk<decltype(chunk)>(part.form, from, available, chunk.memory);
        else
            chunk.template fetch<32>(from, available, lane_index());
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

void launch_panel_embed(const struct launch *launch, const panel_part *table, int columns, float *output, int stride,
                        float scale, bool by_token)
{
    const dim3 grid(launch->shape.rows, DIVIDE_UP(columns, coded_columns(layouts[table->stack.layout].block)));
    start_kernel<panel_embed_kernel>(launch, {"embed"}, grid, 32, stage_bytes(*table), *table, columns, output, stride,
                                     scale, by_token);
}

// As the CPU widens it (cpu/fp8_panel.h).
static DEVICE float fp8_weight(int form, const uint8_t *panel, int column)
{
    const int scale_bytes = form == FP8_PLAIN ? 0 : LINE_BYTES;
    const uint8_t *slab = panel + column / FP8_BLOCK * (scale_bytes + FP8_BLOCK * PANEL);
    const uint32_t code = slab[scale_bytes + column % FP8_BLOCK * PANEL + lane_index()];
    const float value = __half22float2(e4m3_halves(code << 8)).x;
    if (form == FP8_PLAIN)
        return value;
    const uint32_t word = at<uint32_t>(slab + 4 * lane_index());
    if (form == FP8_BLOCKS)
        return __half22float2(as_half2(to_halves(value * (__uint_as_float(word) * 256), 0))).x;
    const float scale = fmaxf(__uint_as_float((word >> column % FP8_BLOCK / MX_BLOCK * 8 & 255) << 23), 0x1p-127f);
    const uint32_t bits = __float_as_uint(value * 256 * scale);
    return __uint_as_float((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

static DEVICE float float_weight(const panel_part &part, const uint8_t *panel, int column)
{
    if (part.form.index != NOT_COMPACT)
        return fp8_weight(part.form.index, panel, column);
    const int place = column * PANEL + lane_index();
    if (part.stack.layout == LAYOUT_F32)
        return at<float>(panel + 4 * place);
    const uint32_t bits = at<uint16_t>(panel + 2 * place) << 16;
    return part.stack.layout == LAYOUT_F16 ? __half22float2(as_half2(bits)).y : __uint_as_float(bits);
}

// A lane takes one output, and a warp eight rows.
__global__ void __launch_bounds__(4 * PANEL_TILE_ROWS)
    float_panel_kernel(context ctx, const __grid_constant__ panel_product_args args)
{
    await_inputs(ctx);
    if (threadIdx.x < 32)
        count_experts(ctx, args.tiles);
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
        const float weight = float_weight(*task.part, panel, column);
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
