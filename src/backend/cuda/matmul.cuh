// The one matrix product, for 1 row or thousands: output[row][feature] = sum of weights[feature] * input[row].
//
// Weights are the tensor cores' A operand, decoded in registers; WIDTH rows of the batch are the B operand, in shared
// memory. Four warps share a tile of weights. One more warp streams weights, starting while the previous kernel still
// runs, and another streams the input. Small products take matmul_strips.cu instead.
//
// Whatever the width or the path, a sum is the same chain of 16-column steps within each of the matrix's segments,
// and the segments are added in order: here when FOLD is set, and otherwise by the kernel that reads the output.
#pragma once

#include "backend/cuda/decode.cuh"
#include "backend/cuda/matmul_plan.h"
#include "backend/cuda/matmul_store.cuh"
#include "backend/cuda/ring.cuh"

// Each warp's walk through its thread block's pieces of work. No branch here may depend on the lane, as far as the
// compiler can tell, or the products' loops lose their uniform registers and a tenth of their speed.
// With GUESSED it takes the guessed tiles, then waits for the previous kernel, and then takes the missed ones.
template <bool GUESSED>
class matmul_item
{
    unsigned index = blockIdx.x;
    int listed = 0; // the next item's expert_tile, a word a lane
    int items;
    bool guessing = GUESSED;

    DEVICE const expert_tiles *list(const matmul_args &args) const
    {
        return !GUESSED ? args.tiles : guessing ? args.guess.tiles : args.missed;
    }

    // It may lie past the list's end.
    DEVICE void read_list(const matmul_args &args, const matmul_plan &plan)
    {
        listed = load_settled(&list(args)->tiles[index / plan.groups].expert + min(lane_index(), 2));
    }

    DEVICE void open_list(const matmul_args &args, const matmul_plan &plan)
    {
        read_list(args, plan);
        items = uniform(load_settled(&list(args)->count)) * plan.groups;
    }

    DEVICE int listed_word(int lane) const
    {
        return __shfl_sync(ALL_LANES, listed, lane);
    }

  public:
    int first_feature, first_row, end_row, segment, expert;
    int tiles; // fewer than the plan's at the end of a part
    int first_block, end_block;
    matrix_part part;
    part_share share;

    DEVICE matmul_item(const matmul_args &args, const matmul_plan &plan) : items(plan.items)
    {
        if (GUESSED || args.tiles)
            open_list(args, plan);
    }

    // False when there are no more.
    DEVICE bool advance(const context &ctx, const matmul_args &args, const matmul_plan &plan)
    {
        if (GUESSED && guessing && index >= items) {
            await_inputs(ctx);
            release_next_kernel();
            guessing = false, index -= items;
            open_list(args, plan);
        }
        const unsigned own = index;
        if (own >= items)
            return false;
        index += gridDim.x;
        if (!GUESSED && !args.tiles) {
            // Neighbours differ in their rows, so they find each other's weights in the L2 cache.
            expert = 0, first_row = own % plan.row_tiles * plan.width, end_row = args.rows;
            segment = own / plan.row_tiles % plan.segments;
            first_block = unsigned(args.matrix.blocks * segment) / plan.segments;
            end_block = unsigned(args.matrix.blocks * (segment + 1)) / plan.segments;
            find_group(args, plan, own / plan.row_tiles / plan.segments);
            return true;
        }
        segment = first_block = 0, end_block = args.matrix.blocks;
        find_group(args, plan, own % plan.groups);
        expert = listed_word(0), first_row = listed_word(1), end_row = listed_word(2);
        read_list(args, plan);
        return true;
    }

  private:
    DEVICE void find_group(const matmul_args &args, const matmul_plan &plan, int group)
    {
        part = args.matrix.parts[0];
        share = plan.parts[0];
#pragma unroll
        for (int i = 1; i < MAX_PARTS; i++)
            if (i < args.matrix.part_count && group >= plan.parts[i].first_group)
                part = args.matrix.parts[i], share = plan.parts[i];
        const int first_tile = (group - share.first_group) * plan.tiles;
        first_feature = part.first_row + first_tile * TILE_ROWS;
        tiles = min(plan.tiles, share.tiles - first_tile);
    }
};

// The first spans' states, a share for each thread block.
DEVICE void warm_states(const batch *batch, const state_warming &warm)
{
    const int share = warm.bytes / gridDim.x / 16 * 16;
    if (lane_index() < min(warm.spans, batch->span_count) && share)
        if (const int slot = batch->spans[lane_index()].state_in; slot != NO_STATE)
            prefetch_bulk(warm.start + slot * warm.stride + blockIdx.x * share, share);
}

// Likewise some guessed experts.
DEVICE void warm_guesses(const guess_warming &warm)
{
    const int share = warm.expert_bytes / gridDim.x / 16 * 16;
    if (const int tile = load_settled(&warm.guessed->count) - 1 - lane_index();
        tile >= 0 && lane_index() < warm.experts && share)
        prefetch_bulk(warm.start + load_settled(&warm.guessed->tiles[tile].expert) * warm.expert_bytes +
                          blockIdx.x * share,
                      share);
}

template <bool GUESSED, bool BULK>
DEVICE void stream_weights(const context &ctx, const matmul_args &args, const matmul_plan &plan, ring<BULK> stages)
{
    paced_filler<BULK> weights = {stages, plan.stages_in_flight};
    for (matmul_item<GUESSED> item(args, plan); item.advance(ctx, args, plan);) {
        const int bytes = item.share.chunk_bytes, chunks = item.share.block_chunks;
        const size_t tile_stride = size_t(args.matrix.blocks) * chunks * bytes;
        const uint8_t *tile = item.part.tiles + item.expert * item.part.bytes +
                              (item.first_feature - item.part.first_row) / TILE_ROWS * tile_stride;
#pragma unroll 1
        for (int chunk = item.first_block * chunks; chunk < item.end_block * chunks; chunk++)
            weights.fill(tile + chunk * bytes, tile_stride, bytes, item.tiles, plan.read_once);
    }
    if constexpr (BULK) { // memory would otherwise be idle from here until the next kernel starts
        if (args.states.spans)
            warm_states(ctx.batch, args.states);
        warm_weights(plan.warm);
        if (args.guesses.experts)
            warm_guesses(args.guesses);
    }
    weights.filled.finish_filling();
}

template <int WIDTH, bool GUESSED, typename Ring>
DEVICE void stream_input(const context &ctx, const matmul_args &args, const matmul_plan &plan, Ring input)
{
    constexpr int slices = input_stage_slices(WIDTH);
    size_t slice_stride = size_t(args.input.capacity) * SLICE_BYTES;
    matmul_item<GUESSED> item(args, plan);
    bool has_item = item.advance(ctx, args, plan);
    if constexpr (GUESSED)
        await_flag(args.guess.input_ready);
    else
        await_inputs(ctx);
    for (; has_item; has_item = item.advance(ctx, args, plan)) {
        auto *rows = reinterpret_cast<const uint8_t *>(args.input.values) +
                     (args.shared_input ? 0 : item.first_row) * SLICE_BYTES;
#pragma unroll 1
        for (int slice = 4 * item.first_block; slice < 4 * item.end_block; slice += slices)
            input.fill(rows + slice * slice_stride, slice_stride, WIDTH * SLICE_BYTES, slices, false);
    }
    input.finish_filling();
    count_experts(ctx, args.tiles);
    if (GUESSED && ctx.stamp && is_first_block()) {
        ctx.stamp->guesses = load_settled(&args.guess.tiles->count);
        ctx.stamp->misses = load_settled(&args.missed->count);
    }
}

// Where a lane's part of eight rows starts. The shuffle changes nothing, but ptxas then keeps it in a register.
DEVICE int operand_offset()
{
    const int row = lane_index() % 8, piece = lane_index() / 8;
    return __shfl_sync(ALL_LANES, row * SLICE_BYTES + (piece ^ row) * 16, lane_index());
}

template <int WIDTH>
DEVICE void multiply_slice_by_warp(float (&sums)[WIDTH / 2], const fragment (&weights)[4], const uint8_t *input,
                                   int offset)
{
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
        for (int n = 0; n < WIDTH / 8; n++)
            mma_pair(&sums[4 * n], &weights[2 * half],
                     load_matrices(input + 8 * n * SLICE_BYTES + (offset ^ 64 * half)));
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
template <int WIDTH, bool WGMMA, typename Decoder, typename Weights, typename Input>
DEVICE void accumulate(float (&sums)[WIDTH / 2], Decoder decoder, int blocks, int warp, Weights &weights, Input &input)
{
    constexpr int stage_slices = input_stage_slices(WIDTH);
    fragment decoded[2][4]; // wgmma reads one slice while the next is decoded
    const int offset = WGMMA ? 0 : operand_offset();
    int last_stage = 0;
    pin_registers(sums);
#pragma unroll 1
    for (int block = 0; block < blocks; block++) {
#pragma unroll
        for (int slice = 0; slice < 4; slice++) {
            if (slice % Decoder::SLICES == 0) {
                weights.await_full();
                decoder.open(weights.data() + warp * Decoder::BYTES);
            }
            decoder.decode(slice % Decoder::SLICES, decoded[slice % 2]);
            if (slice % stage_slices == 0)
                input.await_full();
            const uint8_t *rows = input.data() + slice % stage_slices * WIDTH * SLICE_BYTES;
            if constexpr (WGMMA)
                start_slice_by_group<WIDTH>(sums, decoded[slice % 2], rows);
            else
                multiply_slice_by_warp<WIDTH>(sums, decoded[slice % 2], rows, offset);

            if ((slice + 1) % Decoder::SLICES == 0) {
                weights.finish_reading();
                weights.release(weights.advance());
            }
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

template <int WIDTH, bool FOLD, bool WGMMA, bool GUESSED, bool COMMON, typename Weights, typename Input>
DEVICE void compute(const context &ctx, const matmul_args &args, const matmul_plan &plan, int warp, Weights weights,
                    Input input)
{
    for (matmul_item<GUESSED> item(args, plan); item.advance(ctx, args, plan);) {
        // Warps without a tile multiply whatever their stages hold, and so keep step with the rings.
        const bool has_tile = WIDTH >= 128 || warp < 4 * item.tiles;
        const strip_place place = {item.first_feature + (has_tile ? warp * STRIP_ROWS : 0), item.first_row,
                                   item.end_row, item.segment};
        const float4 finish = load_finish(args, place.first_feature, item.expert);
        float total[WIDTH / 2] = {};
        const int segments = FOLD ? args.matrix.segments : 1, blocks = item.end_block - item.first_block;
#pragma unroll 1
        for (int segment = 0; segment < segments; segment++) {
            int count = blocks * (segment + 1) / segments - blocks * segment / segments;
            float sums[WIDTH / 2] = {};
            with_decoder<COMMON>(item.part.form, [&](auto decoder) {
                accumulate<WIDTH, WGMMA>(sums, decoder, count, warp, weights, input);
            });
#pragma unroll
            for (int i = 0; i < WIDTH / 2; i++) {
                // A matrix with a bias has one segment, so it is never folded.
                const float own_scale = (i % 4 < 2 ? finish.x : finish.y) * args.gain;
                total[i] =
                    FOLD ? total[i] + sums[i] * own_scale : fmaf(sums[i], own_scale, i % 4 < 2 ? finish.z : finish.w);
            }
        }
        if (FOLD)
            store_sums<WIDTH>(args, place, total);
        else if (has_tile)
            store_results<WIDTH>(args, place, total);
    }
}

template <int WIDTH, bool FOLD, bool BULK, bool WGMMA, bool GUESSED, bool COMMON>
__global__ void __launch_bounds__(matmul_threads(WIDTH, most_tiles(WIDTH, WGMMA), WGMMA), 1)
    matmul_kernel(context ctx, const __grid_constant__ matmul_args args, const __grid_constant__ matmul_plan plan)
{
    if constexpr (!BULK || HAS_HOPPER) {
        __shared__ ring_barriers barriers[2];
        constexpr int input_stage_bytes = input_stage_slices(WIDTH) * WIDTH * SLICE_BYTES;
        uint8_t *memory = aligned_shared_memory();
        // In the copy engine, a few rows of input would queue behind the weights.
        ring<BULK, WGMMA> input(memory, &barriers[0], input_stage_bytes, plan.input_stages);
        ring<BULK> weights(memory + plan.input_stages * input_stage_bytes, &barriers[1], plan.weight_stage_bytes,
                           plan.weight_stages);
        int warp = uniform(threadIdx.x / 32), computing_warps = 4 * plan.tiles;
        if (warp == 0)
            input.prepare(computing_warps);
        if (warp == 1)
            weights.prepare(computing_warps);
        __syncthreads();
        // Which weights to fetch is an input too. Once this has it, so do the kernels that it releases.
        if constexpr (!GUESSED) {
            if (args.tiles && !args.tiles_settled)
                await_inputs(ctx);
            release_next_kernel();
        }

        // Wide sums need more than an equal share of the registers.
        constexpr bool lend_registers = WGMMA && WIDTH >= 128;
        if (warp >= computing_warps) {
            if constexpr (lend_registers)
                set_register_count<40, false>();
            if (warp == computing_warps) {
                stream_weights<GUESSED>(ctx, args, plan, weights);
            } else if (warp == blockDim.x / 32 - 1) {
                stream_input<WIDTH, GUESSED>(ctx, args, plan, input);
            }
        } else {
            if constexpr (lend_registers)
                set_register_count<232, true>();
            compute<WIDTH, FOLD, WGMMA, GUESSED, COMMON>(ctx, args, plan, warp, weights, input);
        }
    }
}

template <int WIDTH, bool FOLD, bool BULK, bool WGMMA, bool GUESSED = false, bool COMMON = false>
void start_matmul_if_planned(const struct launch *launch, const matmul_args &args, const matmul_plan &plan)
{
    if (plan.width != WIDTH || plan.fold != FOLD || bool(args.guess.tiles) != GUESSED || plan.common != COMMON)
        return;
    start_kernel<matmul_kernel<WIDTH, FOLD, BULK, WGMMA, GUESSED, COMMON>>(
        launch, plan.traced, plan.blocks, matmul_threads(WIDTH, plan.tiles, WGMMA),
        plan.shared_bytes + SHARED_ALIGNMENT, args, plan);
}
