// Coded panels times many rows, at the pace of the tensor cores.
//
// A thread block takes four panels and 64 rows, a chunk at a time, and fetches the next meanwhile. A warp multiplies one
// panel by half of the rows.
#include "backend/cuda/panel_task.cuh"

constexpr int OCTETS = 4, HALVES = PANEL_TILE_ROWS / 8 / OCTETS, THREADS = 32 * PART_PANELS * HALVES;
constexpr int ROW_THREADS = THREADS / PANEL_TILE_ROWS;

template <typename Chunk>
static DEVICE void multiply_tile(const panel_product_args &args, const panel_task &task)
{
    constexpr int ROWS_AT = PART_PANELS * Chunk::STAGE_BYTES, STAGE = ROWS_AT + PANEL_TILE_ROWS * Chunk::ROW_BYTES;
    static_assert(2 * STAGE <= PANEL_SHARED_LIMIT);
    const int chunks = DIVIDE_UP(args.columns, Chunk::COLUMNS), half = threadIdx.x / 32 / PART_PANELS;
    const int own_panel = threadIdx.x / 32 % PART_PANELS * Chunk::STAGE_BYTES, piece = threadIdx.x % ROW_THREADS * 16;
    const bool has_work = !task.is_padding() && task.first_row + 8 * OCTETS * half < task.end_row;
    const coded_rows &input = task.part->input;
    const uint8_t *weights = task.weights();
    const uint8_t *row = coded_chunk(input, 0, task.input_row(args, threadIdx.x / ROW_THREADS)) + piece;
    int available = task.is_padding() ? 0 : int(task.part->stack.panel_bytes);

    auto fetch = [&](uint8_t *stage) {
        Chunk{stage + own_panel}.template fetch<32 * HALVES>(weights, available, 32 * half + lane_index());
        stage += ROWS_AT + threadIdx.x / ROW_THREADS * Chunk::ROW_BYTES + piece;
#pragma unroll
        for (int offset = 0; offset < Chunk::ROW_BYTES; offset += 16 * ROW_THREADS)
            if (offset + 16 * ROW_THREADS <= Chunk::ROW_BYTES || offset + piece < Chunk::ROW_BYTES)
                copy_async(stage + offset, row + offset);
        commit_copies();
        weights += Chunk::BYTES, available -= Chunk::BYTES;
        row += size_t(input.capacity) * coded_row_stride(Chunk::BLOCK);
    };

    fetch(dynamic_shared_memory());
    octet_sums<float> sums[OCTETS] = {};
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; chunk++) {
        await_copies<0>();
        __syncthreads();
        if (chunk + 1 < chunks)
            fetch(dynamic_shared_memory() + (chunk + 1) % 2 * STAGE);
        if (!has_work)
            continue;
        uint8_t *stage = dynamic_shared_memory() + chunk % 2 * STAGE;
        auto start_of = [&](int own) { return stage + ROWS_AT + (8 * OCTETS * half + own) * Chunk::ROW_BYTES; };
        const octet_rows rows = {start_of(operand_row_index()),
                                 {start_of(lane_index() % 4), start_of(lane_index() % 4 + 4)}};
        Chunk{stage + own_panel}.template multiply<OCTETS>(rows, [&](int block, int n, const octet_sums<float> &terms) {
            add_terms(sums[n], terms, Chunk::row_scales(rows, block, n));
        });
    }
#pragma unroll
    for (int n = 0; n < OCTETS; n++)
        task.store(args, half * OCTETS + n, sums[n]);
}

// Only Hopper has the shared memory for two thread blocks. Elsewhere one may have all the registers.
__global__ void __launch_bounds__(THREADS, 1 + HAS_HOPPER)
    panel_tiles_kernel(context ctx, const __grid_constant__ panel_product_args args, int tiles, int groups)
{
    await_inputs(ctx);
    release_next_kernel();
    // Neighbours share whichever of the two operands is the larger.
    const int tile = args.tiles ? blockIdx.x / groups : blockIdx.x % tiles;
    const int group = args.tiles ? blockIdx.x % groups : blockIdx.x / tiles;
    panel_task task;
    if (!task.find(args, tile, group * PART_PANELS + threadIdx.x / 32 % PART_PANELS))
        return;
    with_chunk(task.part->stack.layout, [&](auto chunk) { multiply_tile<decltype(chunk)>(args, task); });
}

void launch_panel_tiles(const struct launch *launch, const panel_product_args *args)
{
    int stage = 0;
    for (const panel_part *part = args->parts; part < args->parts + args->part_count; part++)
        stage = MAX(stage, PART_PANELS * stage_bytes(*part) + PANEL_TILE_ROWS * coded_row_bytes(part->input.block));
    const int tiles = row_tiles(*args), groups = padded_panels(*args) / PART_PANELS;
    start_kernel<panel_tiles_kernel>(launch, traced_product(*args), tiles * groups, THREADS, 2 * stage, *args, tiles,
                                     groups);
}
