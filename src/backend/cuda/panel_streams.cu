// Coded panels times up to eight rows, at the pace of memory.
//
// A thread block takes one panel. Its warps take the chunks in turn, each streaming its own through shared memory, and
// start while the previous kernel still runs. The float sum must follow the order of the blocks, so it is handed from
// warp to warp, and only that last step waits.
#include "backend/cuda/panel_task.cuh"

constexpr int MAX_WARPS = 8, STAGES = 2, RESIDENT_WARPS = 16;

// Passes the sums to the warp that has the next chunk.
struct relay {
    uint64_t turns[MAX_WARPS];
    float4 held[2][32];

    DEVICE void take(octet_sums<float> &sums, int warp, int round) const
    {
        barrier_await(shared_address(&turns[warp]), (round - !warp) & 1);
        const float4 low = held[0][lane_index()], high = held[1][lane_index()];
        sums = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    }

    DEVICE void give(const octet_sums<float> &sums, int warp)
    {
        held[0][lane_index()] = {sums.of[0], sums.of[1], sums.of[2], sums.of[3]};
        held[1][lane_index()] = {sums.of[4], sums.of[5], sums.of[6], sums.of[7]};
        barrier_arrive(shared_address(&turns[warp]));
    }
};

// A warp's stages, and then any chunk that they are expanded to.
PACKING_INLINE int warp_room(bool expands, int stored_bytes, int expanded_bytes)
{
    return STAGES * ROUND_UP(stored_bytes, LINE_BYTES) + (expands ? expanded_bytes : 0);
}

// Returns whether this warp had the last chunk, and so has the sums.
template <bool COMPACT, typename Chunk>
static DEVICE bool stream_panel(const context &ctx, const panel_product_args &args, const panel_task &task,
                                Chunk staged, relay &relay, octet_sums<float> &sums)
{
    const int warp = threadIdx.x / 32, warps = blockDim.x / 32, chunks = DIVIDE_UP(args.columns, Chunk::COLUMNS);
    const int panel_bytes = int(task.part->stack.panel_bytes);
    const uint8_t *weights = task.weights();
    const panel_form &form = task.part->form;
    const bool expands = COMPACT && needs_expanding<Chunk>(form);
    const int stored = expands ? form.chunk_bytes : Chunk::BYTES, stage_size = ROUND_UP(stored, LINE_BYTES);
    uint8_t *memory = dynamic_shared_memory() + warp * warp_room(expands, stored, Chunk::STAGE_BYTES);
    auto fetch = [&](int stage, int chunk) {
        const uint8_t *from = weights + chunk * stored;
        const int available = panel_bytes - chunk * stored;
        staged.memory = memory + stage * stage_size;
        if (chunk < chunks && !expands)
            staged.template fetch<32>(from, available, lane_index());
        for (int offset = 16 * lane_index(); expands && offset < min(stored, available); offset += 16 * 32)
            copy_async(staged.memory + offset, from + offset);
        commit_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < STAGES; stage++)
        fetch(stage, warp + stage * warps);

    await_inputs(ctx);
    const coded_rows &input = task.part->input;
    auto start_of = [&](int row) { return coded_chunk(input, warp, task.input_row(args, row)); };
    octet_rows rows = {start_of(operand_row_index()), {start_of(lane_index() % 4), start_of(lane_index() % 4 + 4)}};
    const size_t advance = size_t(warps) * input.capacity * coded_row_stride(Chunk::BLOCK);
#pragma unroll 1
    for (int chunk = warp, round = 0; chunk < chunks; chunk += warps, round++) {
        octet_sums<float> terms[Chunk::BLOCKS];
        float2 scales[Chunk::BLOCKS];
        await_copies<STAGES - 1>();
        __syncwarp();
        staged.memory = memory + round % STAGES * stage_size;
        if (expands) {
            expand_chunk<Chunk>(form, staged.memory, panel_bytes - chunk * stored, memory + STAGES * stage_size);
            staged.memory = memory + STAGES * stage_size;
            __syncwarp();
        }
        staged.template multiply<1>(rows, [&](int block, int, const octet_sums<float> &own) {
            terms[block] = own, scales[block] = Chunk::row_scales(rows, block, 0);
        });
        __syncwarp();
        fetch(round % STAGES, chunk + STAGES * warps);
        rows = {rows.operand + advance, {rows.results[0] + advance, rows.results[1] + advance}};

        if (chunk && warps > 1)
            relay.take(sums, warp, round);
#pragma unroll
        for (int block = 0; block < Chunk::BLOCKS; block++)
            add_terms(sums, terms[block], scales[block]);
        if (chunk == chunks - 1)
            return true;
        if (warps > 1)
            relay.give(sums, warp + 1 < warps ? warp + 1 : 0);
    }
    return false;
}

// Only with COMPACT does it take compact forms, whose code would slow the others.
template <bool COMPACT>
__global__ void __launch_bounds__(32 * MAX_WARPS, RESIDENT_WARPS / MAX_WARPS)
    panel_streams_kernel(context ctx, const __grid_constant__ panel_product_args args, int tiles, int panels)
{
    __shared__ relay relay;
    if (threadIdx.x < MAX_WARPS)
        barrier_init(shared_address(&relay.turns[threadIdx.x]), 32);
    __syncthreads();
    // Which weights to fetch is an input too. Once this has it, so do the kernels that it releases.
    if (args.tiles && !args.tiles_settled)
        await_inputs(ctx);
    release_next_kernel();
    if (threadIdx.x < 32)
        count_experts(ctx, args.tiles);
    // Without experts, neighbours differ in their rows, so they find each other's weights in the L2 cache.
    const int tile = args.tiles ? blockIdx.x / panels : blockIdx.x % tiles;
    panel_task task;
    if (!task.find(args, tile, args.tiles ? blockIdx.x % panels : blockIdx.x / tiles))
        return leave_idle(ctx);
    octet_sums<float> sums[1] = {};
    bool finished = threadIdx.x < 32;
    auto stream = [&](auto chunk) INLINED { finished = stream_panel<COMPACT>(ctx, args, task, chunk, relay, sums[0]); };
    if (task.is_padding())
        await_inputs(ctx);
    else if constexpr (COMPACT)
        with_chunk(*task.part, stream);
    else
        with_ordinary_chunk(task.part->stack.layout, stream);
    if (finished)
        task.store(args, 0, sums);
}

template <bool COMPACT>
static void start_streams(const struct launch *launch, const panel_product_args &args, int tiles, int panels, int warps,
                          int warp_bytes)
{
    start_kernel<panel_streams_kernel<COMPACT>>(launch, traced_product(args), tiles * panels, 32 * warps,
                                                warps * warp_bytes, args, tiles, panels);
}

void launch_panel_streams(const struct launch *launch, const panel_product_args *args)
{
    int warp_bytes = 0, chunks = MAX_COLUMNS;
    bool compact = false;
    for (const panel_part *part = args->parts; part < args->parts + args->part_count; part++) {
        warp_bytes = MAX(warp_bytes, warp_room(is_expanded(part->form), part->form.chunk_bytes, stage_bytes(*part)));
        chunks = MIN(chunks, DIVIDE_UP(args->columns, coded_columns(part->input.block)));
        compact |= bool(part->stack.compact);
    }
    // As many warps as can all be resident, but enough that the last thread blocks are soon done, and none that would
    // be a round short.
    const int tiles = row_tiles(*args), panels = padded_panels(*args);
    const int least = tiles == 1 ? MAX_WARPS / 2 : 1;
    const int most = MIN(MAX_WARPS, int(PANEL_SHARED_LIMIT - sizeof(relay)) / warp_bytes);
    const int wanted = MIN(MAX(launch->multiprocessors * RESIDENT_WARPS / (tiles * panels), least), most);
    const int warps = DIVIDE_UP(chunks, DIVIDE_UP(chunks, wanted));
    (compact ? start_streams<true> : start_streams<false>)(launch, *args, tiles, panels, warps, warp_bytes);
}
