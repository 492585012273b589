// The kernels between matrix products that treat each row alone: embedding, residual and norm, gating.
#include "backend/cuda/coded_rows.cuh"
#include "backend/cuda/decode.cuh"

// One warp decodes a block of the token's strip, and the four lanes that hold its row keep their values.
template <bool SCALED>
__global__ void embed_kernel(context ctx, const __grid_constant__ packed_matrix table, float *output, int width,
                             float factor, bool by_token)
{
    release_next_kernel();
    int row = blockIdx.x, block = blockIdx.y;
    await_inputs(ctx);
    if (row >= ctx.batch->row_count)
        return;
    output += size_t(row) * width;
    if (const float *given = ctx.batch->rows[row].embedding; given && !(SCALED && by_token)) {
        for (int column = block * BLOCK_COLUMNS + threadIdx.x; column < min(width, (block + 1) * BLOCK_COLUMNS);
             column += 32)
            output[column] = given[column];
        return;
    }
    int token = ctx.batch->rows[row].token, odd = token % 2;
    float scale = table.finishes[token / 2].scales[odd];
    if constexpr (SCALED)
        scale *= factor;
    with_decoder(table.parts[0].form, [&](auto decoder) {
        constexpr int chunks = 4 / decoder.SLICES;
#pragma unroll
        for (int slice = 0; slice < 4; slice++) {
            size_t chunk = (size_t(token / TILE_ROWS) * table.blocks + block) * chunks + slice / decoder.SLICES;
            decoder.open(table.parts[0].tiles + (4 * chunk + token % TILE_ROWS / STRIP_ROWS) * decoder.BYTES);
            fragment weights[4];
            decoder.decode(slice % decoder.SLICES, weights);
#pragma unroll
            for (int n = 0; n < 8; n++) {
                const uint32_t *pair = &weights[n / 2].halves[n % 2 * 2];
                float2 values = __half22float2(as_half2(odd ? pair[1] : pair[0]));
                int column = block * BLOCK_COLUMNS + slice * SLICE_COLUMNS + 8 * n + lane_index() % 4 * 2;
                if (lane_index() / 4 == token % STRIP_ROWS / 2 && column < width)
                    at<float2>(output + column) = {values.x * scale, values.y * scale};
            }
        }
    });
}

void launch_embed(const struct launch *launch, const packed_matrix *table, float *output, int width)
{
    start_kernel<embed_kernel<false>>(launch, {"embed"}, dim3(launch->shape.rows, table->blocks), 32, 0, *table, output,
                                      width, 1.0f, false);
}

void launch_scaled_embed(const struct launch *launch, const packed_matrix *table, float *output, int width, float scale,
                         bool by_token)
{
    start_kernel<embed_kernel<true>>(launch, {"embed"}, dim3(launch->shape.rows, table->blocks), 32, 0, *table, output,
                                     width, scale, by_token);
}

cudaError_t kernels_probe(int *architecture)
{
    cudaFuncAttributes attributes = {};
    const cudaError_t status = cudaFuncGetAttributes(&attributes, reinterpret_cast<const void *>(embed_kernel<false>));
    *architecture = attributes.ptxVersion;
    return status;
}

cudaError_t kernels_prepare(void)
{
    return prepare_kernels();
}

static DEVICE float4 add_scaled(float4 sum, float4 x, float by)
{
    return {fmaf(x.x, by, sum.x), fmaf(x.y, by, sum.y), fmaf(x.z, by, sum.z), fmaf(x.w, by, sum.w)};
}

// A row's chosen experts. They were settled some kernels ago, so the usual number are fetched before the wait.
struct expert_mixer {
    static constexpr int EARLY = 8;
    const expert_choice *choices;
    expert_choice early[EARLY];
    float shared_weight;

    DEVICE expert_choice load(int rank) const
    {
        return {load_settled(&choices[rank].index), __uint_as_float(load_settled(&choices[rank].weight))};
    }

    DEVICE void prepare(const residual_update &update, int row)
    {
        choices = update.choices + row * CHOICE_STRIDE;
#pragma unroll
        for (int rank = 0; rank < EARLY; rank++)
            early[rank] = load(min(rank, update.experts_used - 1));
        shared_weight = load(update.experts_used).weight;
    }

    DEVICE float4 mix(const norm_args &args, int column, float4 shared) const
    {
        auto result = [&](expert_choice choice) {
            return at<float4>(args.update.expert_rows + size_t(choice.index) * args.width + column);
        };
        float4 results[EARLY], mixed = {};
#pragma unroll
        for (int rank = 0; rank < EARLY; rank++)
            results[rank] = result(early[rank]);
#pragma unroll
        for (int rank = 0; rank < EARLY; rank++)
            if (rank < args.update.experts_used)
                mixed = add_scaled(mixed, results[rank], early[rank].weight);
        for (int rank = EARLY; rank < args.update.experts_used; rank++)
            mixed = add_scaled(mixed, result(choices[rank]), choices[rank].weight);
        return add_scaled(mixed, shared, shared_weight);
    }
};

constexpr int NARROW_NORM_WIDTH = 2048;

// A thread block a row. Each thread has four columns in each of its parts.
template <bool EXPERTS, int PARTS, bool CODED>
__global__ void __launch_bounds__(PARTS == 1 ? NARROW_NORM_WIDTH / 4 : MAX_HIDDEN / 8)
    norm_kernel(context ctx, const __grid_constant__ norm_args args)
{
    release_next_kernel();
    int index = blockIdx.x, row = index;
    if (index >= (args.outputs_only ? ctx.batch->output_count : ctx.batch->row_count))
        return leave_idle(ctx);
    bool wants_hidden = args.unrounded;
    if (args.outputs_only) {
        row = args.picked ? index : ctx.batch->outputs[index].row;
        wants_hidden &= !args.only_if_asked || ctx.batch->outputs[index].wants_hidden;
    }
    const int columns[2] = {int(4 * threadIdx.x), int(4 * (threadIdx.x + blockDim.x))};
    float4 x[PARTS] = {}, weight[PARTS] = {};
#pragma unroll
    for (int i = 0; i < PARTS; i++)
        if (columns[i] < args.width)
            weight[i] = args.weight ? at<float4>(args.weight + columns[i]) : float4{1, 1, 1, 1};
    expert_mixer experts;
    if constexpr (EXPERTS)
        experts.prepare(args.update, row);

    await_inputs(ctx);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < PARTS; i++) {
        if (columns[i] >= args.width)
            continue;
        const size_t place = size_t(row) * args.width + columns[i];
        const float4 before = at<float4>(args.input + size_t(row) * args.input_stride + columns[i]);
        const float4 sum = sum_segments(args.update, place);
        x[i] = before + (EXPERTS ? experts.mix(args, columns[i], sum) : sum);
    }
#pragma unroll
    for (float4 part : x)
        squares = add_dot(squares, part, part);
    float factor = args.weight ? rms_factor(block_sum(squares), args.hidden, args.epsilon) : 1;
#pragma unroll
    for (int i = 0; i < PARTS; i++) {
        if (columns[i] >= args.width)
            continue;
        float4 normed = x[i] * factor * weight[i];
        if (args.normed.values && columns[i] < args.hidden)
            store_activations(args.normed, index, args.first_column + columns[i], to_halves(normed));
        if (args.sum)
            at<float4>(args.sum + size_t(row) * args.width + columns[i]) = x[i];
        if (wants_hidden)
            at<float4>(args.unrounded + size_t(index) * args.width + columns[i]) = normed;
        x[i] = normed;
    }
    if constexpr (CODED)
        store_coded(args.coded, index, columns, x, args.width);
}

template <int PARTS, bool CODED>
static void start_norm(const struct launch *launch, const norm_args &args)
{
    int rows = args.outputs_only ? launch->shape.outputs : launch->shape.rows;
    int threads = ROUND_UP(args.width / (4 * PARTS), 32);
    if (args.update.experts_used)
        start_kernel<norm_kernel<true, PARTS, CODED>>(launch, {"experts: add and norm"}, rows, threads, 0, args);
    else
        start_kernel<norm_kernel<false, PARTS, CODED>>(launch, {"norm"}, rows, threads, 0, args);
}

void launch_norm(const struct launch *launch, const norm_args *args)
{
    if (args->width <= NARROW_NORM_WIDTH)
        (args->coded.chunks ? start_norm<1, true> : start_norm<1, false>)(launch, *args);
    else
        (args->coded.chunks ? start_norm<2, true> : start_norm<2, false>)(launch, *args);
}

__global__ void swiglu_kernel(context ctx, const float *projected, int stride, int up_offset, int width,
                              activations gated)
{
    release_next_kernel();
    await_inputs(ctx);
    int row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    const float *gate = projected + size_t(row) * stride + column;
    if (column < width)
        store_activations(gated, row, column, uint16_t(to_halves(swiglu(gate[0], gate[up_offset]), 0)));
}

void launch_swiglu(const struct launch *launch, const matmul_args *product, int up_offset, int width)
{
    start_kernel<swiglu_kernel>(launch, {"swiglu"}, dim3(product->rows, DIVIDE_UP(width, 512)), 512, 0,
                                static_cast<const float *>(product->output), product->stride, up_offset, width,
                                product->activated);
}
