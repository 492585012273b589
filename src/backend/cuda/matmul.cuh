// The one matrix product, for 1 row or thousands: output[row][feature] = sum of weights[feature] * input[row].
//
// Weights are the tensor cores' A operand, decoded in registers; WIDTH rows of the batch are the B operand, in shared
// memory. Four warps share a tile of weights. One more warp streams weights, starting while the previous kernel still
// runs, and another streams the input.
//
// Whatever the width or the path, a sum is the same chain of 16-column steps within each of the matrix's segments,
// and the segments are added in order: here when FOLD is set, and otherwise by the kernel that reads the output.
#pragma once

#include "backend/cuda/decode.cuh"
#include "backend/cuda/matmul_plan.h"
#include "backend/cuda/ring.cuh"

// A thread block's next piece of work.
struct matmul_item {
    int first_feature, first_row, end_row, segment, expert = 0;
    int first_block, end_block;
    matrix_part part;
    int items; // in all

    DEVICE matmul_item(const matmul_args &args, const matmul_plan &plan, int index)
    {
        if (args.tiles) { // read all at once, though the tile may lie past the list's end
            auto *tile = &args.tiles->tiles[index / plan.feature_tiles];
            first_row = load_settled(&tile->first_row), end_row = load_settled(&tile->end_row);
            segment = 0, expert = load_settled(&tile->expert);
            items = load_settled(&args.tiles->count) * plan.feature_tiles;
            first_feature = index % plan.feature_tiles * plan.tiles * TILE_ROWS;
        } else { // neighbours differ in their rows, so they find each other's weights in the L2 cache
            first_row = index % plan.row_tiles * plan.width, end_row = args.rows;
            items = plan.items;
            segment = index / plan.row_tiles % plan.segments;
            first_feature = index / plan.row_tiles / plan.segments * plan.tiles * TILE_ROWS;
        }
        first_block = args.matrix.blocks * segment / plan.segments;
        end_block = args.matrix.blocks * (segment + 1) / plan.segments;
        part = args.matrix.parts[0];
#pragma unroll
        for (int i = 1; i < MAX_PARTS; i++)
            if (i < args.matrix.part_count && first_feature >= args.matrix.parts[i].first_row)
                part = args.matrix.parts[i];
    }
};

template <bool BULK>
DEVICE void stream_weights(const matmul_args &args, const matmul_plan &plan, ring<BULK> weights)
{
    for (int index = blockIdx.x, items = index + 1; index < items; index += gridDim.x) {
        matmul_item item(args, plan, index);
        if (index >= (items = item.items))
            break;
        with_decoder(item.part.form, [&](auto decoder) {
            constexpr int bytes = 4 * decoder.BYTES, chunks = 4 / decoder.SLICES;
            size_t tile_stride = size_t(args.matrix.blocks) * chunks * bytes;
            const uint8_t *tile = item.part.tiles + item.expert * item.part.bytes +
                                  (item.first_feature - item.part.first_row) / TILE_ROWS * tile_stride;
#pragma unroll 1
            for (int chunk = item.first_block * chunks; chunk < item.end_block * chunks; chunk++)
                weights.fill(tile + chunk * bytes, tile_stride, bytes, plan.tiles, plan.read_once);
        });
    }
    if constexpr (BULK) // memory would otherwise be idle from here until the next product starts
        for (int run = blockIdx.x + gridDim.x * lane_index(); run < plan.warm.runs; run += 32 * gridDim.x)
            prefetch_bulk(plan.warm.start + run * plan.warm.stride, plan.warm.bytes);
    weights.finish_filling();
}

template <int WIDTH, bool BULK>
DEVICE void stream_input(const context &ctx, const matmul_args &args, const matmul_plan &plan, ring<BULK> input)
{
    constexpr int slices = input_stage_slices(WIDTH);
    size_t slice_stride = size_t(args.input.capacity) * SLICE_BYTES;
    for (int index = blockIdx.x, items = index + 1; index < items; index += gridDim.x) {
        matmul_item item(args, plan, index);
        if (index == blockIdx.x)
            await_inputs(ctx);
        if (index >= (items = item.items))
            break;
        auto *rows = reinterpret_cast<const uint8_t *>(args.input.values) +
                     (args.shared_input ? 0 : item.first_row) * SLICE_BYTES;
#pragma unroll 1
        for (int slice = 4 * item.first_block; slice < 4 * item.end_block; slice += slices)
            input.fill(rows + slice * slice_stride, slice_stride, WIDTH * SLICE_BYTES, slices, false);
    }
    input.finish_filling();
}

template <int WIDTH>
DEVICE void multiply_slice_by_warp(float (&sums)[WIDTH / 2], const fragment (&weights)[4], const uint8_t *input)
{
    int row = lane_index() % 8, piece = lane_index() / 8;
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
        for (int n = 0; n < WIDTH / 8; n++)
            mma_pair(&sums[4 * n], &weights[2 * half],
                     load_matrices(input + (8 * n + row) * SLICE_BYTES + (4 * half + piece ^ row) * 16));
}

template <int WIDTH>
DEVICE void start_slice_by_group(float (&sums)[WIDTH / 2], fragment (&weights)[4], const uint8_t *input)
{
    uint64_t rows = describe_rows(input);
    pin_registers(weights);
    wgmma_begin();
#pragma unroll
    for (int step = 0; step < 4; step++)
        wgmma<WIDTH>(sums, weights[step], rows + 2 * step);
    wgmma_commit();
}

// Adds the next `blocks` of both rings to the sums.
template <int WIDTH, bool WGMMA, typename Decoder, typename Ring>
DEVICE void accumulate(float (&sums)[WIDTH / 2], Decoder decoder, int blocks, Ring &weights, Ring &input)
{
    constexpr int stage_slices = input_stage_slices(WIDTH);
    fragment decoded[2][4]; // wgmma reads one slice while the next is decoded
    int last_stage = 0;
    pin_registers(sums);
#pragma unroll 1
    for (int block = 0; block < blocks; block++) {
#pragma unroll
        for (int slice = 0; slice < 4; slice++) {
            if (slice % Decoder::SLICES == 0) {
                weights.await_full();
                decoder.open(weights.data() + threadIdx.x / 32 * Decoder::BYTES);
            }
            decoder.decode(slice % Decoder::SLICES, decoded[slice % 2]);
            if (slice % stage_slices == 0)
                input.await_full();
            const uint8_t *rows = input.data() + slice % stage_slices * WIDTH * SLICE_BYTES;
            if constexpr (WGMMA)
                start_slice_by_group<WIDTH>(sums, decoded[slice % 2], rows);
            else
                multiply_slice_by_warp<WIDTH>(sums, decoded[slice % 2], rows);

            if ((slice + 1) % Decoder::SLICES == 0 || (!WGMMA && (slice + 1) % stage_slices == 0))
                weights.finish_reading();
            if ((slice + 1) % Decoder::SLICES == 0)
                weights.release(weights.advance());
            // With a product still running at the loop's end, ptxas would give up and run them all one by one.
            bool drained = !WGMMA || slice == 3;
            if (WGMMA && drained)
                wgmma_await<0>();
            else if (WGMMA)
                wgmma_await<1>();
            if (WGMMA && slice > 0 && slice % stage_slices == 0)
                input.release(last_stage);
            if ((slice + 1) % stage_slices == 0) {
                last_stage = input.advance();
                if (drained)
                    input.release(last_stage);
            }
        }
    }
    pin_registers(sums);
}

template <int WIDTH>
DEVICE void store_sums(const matmul_args &args, const matmul_item &item, const float (&sums)[WIDTH / 2])
{
    int feature = item.first_feature + threadIdx.x / 4 * 2, row = item.first_row + threadIdx.x % 4 * 2;
    int stride = args.stride;
    float *output = args.output + item.segment * args.segment_stride + size_t(row) * stride + feature;
#pragma unroll
    for (int n = 0; n < WIDTH / 8; n++)
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (row + 8 * n + i < item.end_row)
                at<float2>(output + (8 * n + i) * stride) = {sums[4 * n + i], sums[4 * n + 2 + i]};
}

// Rows are written eight at a time: each expert's start at a multiple of that, and the buffers end at one.
template <int WIDTH>
DEVICE void store_swiglu(const matmul_args &args, const matmul_item &item, const float (&sums)[WIDTH / 2])
{
    int column = item.first_feature / 2 + threadIdx.x / 32 * 8 + threadIdx.x % 4 * 2;
    uint16_t *output =
        args.activated.values + activation_index(args.activated.capacity, item.first_row + lane_index() / 4, column);
#pragma unroll
    for (int n = 0; n < WIDTH / 8; n++) {
        const float *four = &sums[4 * n];
        uint32_t two_columns = transpose_matrix(to_halves(swiglu(four[0], four[2]), swiglu(four[1], four[3])));
        if (item.first_row + 8 * n < item.end_row)
            at<uint32_t>(output + 8 * n * SLICE_COLUMNS) = two_columns;
    }
}

template <int WIDTH>
DEVICE void store_squared_relu(const matmul_args &args, const matmul_item &item, const float (&sums)[WIDTH / 2])
{
    int column = item.first_feature + threadIdx.x / 4 * 2;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        int row = item.first_row + threadIdx.x % 4 * 2 + i;
        uint16_t *output = args.activated.values + activation_index(args.activated.capacity, row, column);
#pragma unroll
        for (int n = 0; n < WIDTH / 8; n++)
            if (row + 8 * n < item.end_row)
                at<uint32_t>(output + 8 * n * SLICE_COLUMNS) =
                    to_halves(squared_relu(sums[4 * n + i]), squared_relu(sums[4 * n + 2 + i]));
    }
}

template <int WIDTH, bool FOLD, bool WGMMA, typename Ring>
DEVICE void compute(const matmul_args &args, const matmul_plan &plan, Ring weights, Ring input)
{
    for (int index = blockIdx.x, items = index + 1; index < items; index += gridDim.x) {
        matmul_item item(args, plan, index);
        if (index >= (items = item.items))
            break;
        const float4 finish = at<float4>(args.matrix.finishes +
                                         (item.expert * args.matrix.rows + item.first_feature) / 2 + threadIdx.x / 4);
        const float2 scale = {finish.x * args.gain, finish.y * args.gain};
        float total[WIDTH / 2] = {};
        const int segments = FOLD ? args.matrix.segments : 1, blocks = item.end_block - item.first_block;
#pragma unroll 1
        for (int segment = 0; segment < segments; segment++) {
            int count = blocks * (segment + 1) / segments - blocks * segment / segments;
            float sums[WIDTH / 2] = {};
            with_decoder(item.part.form,
                         [&](auto decoder) { accumulate<WIDTH, WGMMA>(sums, decoder, count, weights, input); });
#pragma unroll
            for (int i = 0; i < WIDTH / 2; i++) {
                // A matrix with a bias has one segment, so it is never folded.
                const float own_scale = i % 4 < 2 ? scale.x : scale.y;
                total[i] =
                    FOLD ? total[i] + sums[i] * own_scale : fmaf(sums[i], own_scale, i % 4 < 2 ? finish.z : finish.w);
            }
        }
        if (FOLD || item.first_feature >= args.activated_rows)
            store_sums<WIDTH>(args, item, total);
        else if (args.activation == ACTIVATION_SWIGLU)
            store_swiglu<WIDTH>(args, item, total);
        else
            store_squared_relu<WIDTH>(args, item, total);
    }
}

template <int WIDTH, bool FOLD, bool BULK, bool WGMMA>
__global__ void __launch_bounds__(matmul_threads(WIDTH, 2, WGMMA), resident_blocks(WIDTH, WGMMA))
    matmul_kernel(context ctx, const __grid_constant__ matmul_args args, const __grid_constant__ matmul_plan plan)
{
    if constexpr (!BULK || HAS_HOPPER) {
        __shared__ ring_barriers barriers[2];
        constexpr int input_stage_bytes = input_stage_slices(WIDTH) * WIDTH * SLICE_BYTES;
        uint8_t *memory = aligned_shared_memory();
        ring<BULK> input(memory, &barriers[0], input_stage_bytes, plan.input_stages);
        ring<BULK> weights(memory + plan.input_stages * input_stage_bytes, &barriers[1], plan.weight_stage_bytes,
                           plan.weight_stages);
        int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), computing_warps = 4 * plan.tiles;
        if (warp == 0)
            input.prepare(computing_warps);
        if (warp == 1)
            weights.prepare(computing_warps);
        __syncthreads();
        // Which weights to fetch is an input too. Once this has it, so do the kernels that it releases.
        if (args.tiles && !args.tiles_settled)
            await_inputs(ctx);
        release_next_kernel();

        // Wide sums need more than an equal share of the registers.
        constexpr bool lend_registers = WGMMA && WIDTH >= 128;
        if (warp >= computing_warps) {
            if constexpr (lend_registers)
                set_register_count<40, false>();
            if (warp == computing_warps) {
                stream_weights(args, plan, weights);
            } else if (warp == blockDim.x / 32 - 1) {
                stream_input<WIDTH>(ctx, args, plan, input);
            }
        } else {
            if constexpr (lend_registers)
                set_register_count<232, true>();
            compute<WIDTH, FOLD, WGMMA>(args, plan, weights, input);
        }
    }
}

template <int WIDTH, bool FOLD, bool BULK, bool WGMMA>
void start_matmul_if_planned(const struct launch *launch, const matmul_args &args, const matmul_plan &plan)
{
    if (plan.width != WIDTH || plan.fold != FOLD)
        return;
    start_kernel<matmul_kernel<WIDTH, FOLD, BULK, WGMMA>>(launch, plan.traced, plan.blocks,
                                                          matmul_threads(WIDTH, plan.tiles, WGMMA),
                                                          plan.shared_bytes + SHARED_ALIGNMENT, args, plan);
}
