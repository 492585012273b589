// Coded panels times many rows, at the pace of the tensor cores.
//
// A thread block takes *items* of four panels and 64 rows, one after another. Four warps fetch or expand their chunks
// into a ring of stages, and run on into the next item. Each of the other eight multiplies one panel by half of the
// rows.
#include <type_traits>

#include "backend/cuda/panel_task.cuh"

constexpr int OCTETS = 4, MULTIPLYING_WARPS = PART_PANELS * PANEL_TILE_ROWS / 8 / OCTETS;
constexpr int THREADS = 32 * (MULTIPLYING_WARPS + PART_PANELS), MAX_STAGES = 4, BARRIER_BYTES = 16 * MAX_STAGES;

struct tiles_plan {
    int tiles, groups; // an item is one of each
    int stages, stage_bytes, panel_bytes;
};

// A warp's place in the ring.
struct stage_ring {
    const tiles_plan &plan;
    uint64_t *full, *empty;
    int stage = 0, lap = 0;

    DEVICE uint8_t *panel() const
    {
        return dynamic_shared_memory() + stage * plan.stage_bytes + threadIdx.x / 32 % PART_PANELS * plan.panel_bytes;
    }

    DEVICE uint8_t *rows() const
    {
        return dynamic_shared_memory() + stage * plan.stage_bytes + PART_PANELS * plan.panel_bytes;
    }

    DEVICE void advance()
    {
        if (++stage == plan.stages)
            stage = 0, lap ^= 1;
    }
};

// This warp's panel of an item. Neighbouring items share the larger operand.
static DEVICE bool find_item(const panel_product_args &args, const tiles_plan &plan, int item, panel_task &task)
{
    const int tile = args.tiles ? item / plan.groups : item % plan.tiles;
    const int group = args.tiles ? item % plan.groups : item / plan.tiles;
    return task.find(args, tile, group * PART_PANELS + threadIdx.x / 32 % PART_PANELS);
}

// The warp's panel, and a quarter of the rows: four lanes to a row, twice.
template <bool COMPACT>
static DEVICE void fetch_item(const panel_product_args &args, const panel_task &task, stage_ring &ring)
{
    const coded_rows input = task.part->input;
    const panel_form &form = task.part->form;
    const bool expands = COMPACT && is_expanded(form);
    const int first = threadIdx.x / 32 % PART_PANELS * 16 + lane_index() / 4, piece = lane_index() % 4 * 16;
    const int row_bytes = coded_row_bytes(input.block), chunk_bytes = form.chunk_bytes;
    const int panel_bytes = task.is_padding() ? 0 : int(task.part->stack.panel_bytes);
    const uint8_t *weights = task.weights();
    const int rows[2] = {task.input_row(args, first), task.input_row(args, first + 8)};
#pragma unroll 1
    for (int chunk = 0; chunk * coded_columns(input.block) < args.columns; chunk++, ring.advance()) {
        barrier_await<true>(shared_address(&ring.empty[ring.stage]), ring.lap ^ 1);
        uint8_t *to = ring.panel() + swizzled(16 * lane_index());
#pragma unroll 4
        for (int offset = chunk * chunk_bytes + 16 * lane_index(); !expands && offset < (chunk + 1) * chunk_bytes;
             offset += 512, to += 512)
            copy_async(to, weights + offset, offset < panel_bytes);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint8_t *from = coded_chunk(input, chunk, rows[i]) + piece;
            to = ring.rows() + (first + 8 * i) * row_bytes + piece;
#pragma unroll
            for (int offset = 0; offset < coded_row_bytes(BLOCK_COLUMNS); offset += 64)
                if (offset + piece < row_bytes)
                    copy_async(to + offset, from + offset);
        }
        if (expands && panel_bytes)
            with_ordinary_chunk(task.part->stack.layout, [&](auto ordinary) INLINED {
                expand_chunk<decltype(ordinary)>(form, weights + chunk * chunk_bytes, panel_bytes - chunk * chunk_bytes,
                                                 ring.panel());
            });
        barrier_arrive_after_copies(shared_address(&ring.full[ring.stage]));
    }
}

template <typename Chunk>
static DEVICE void multiply_item(const panel_product_args &args, const panel_task &task, Chunk staged, stage_ring &ring,
                                 octet_sums<float> (&sums)[OCTETS])
{
    const int first_octet = threadIdx.x / 32 / PART_PANELS * OCTETS;
    const bool has_work = !task.is_padding() && task.first_row + 8 * first_octet < task.end_row;
    auto start_of = [&](int row) { return ring.rows() + (8 * first_octet + row) * Chunk::ROW_BYTES; };
#pragma unroll 1
    for (int column = 0; column < args.columns; column += Chunk::COLUMNS, ring.advance()) {
        barrier_await(shared_address(&ring.full[ring.stage]), ring.lap);
        const octet_rows rows = {start_of(operand_row_index()),
                                 {start_of(lane_index() % 4), start_of(lane_index() % 4 + 4)}};
        staged.memory = ring.panel();
        if (has_work)
            staged.template multiply<OCTETS>(rows, [&](int block, int n, const octet_sums<float> &terms) {
                add_terms(sums[n], terms, Chunk::row_scales(rows, block, n));
            });
        barrier_arrive(shared_address(&ring.empty[ring.stage]));
    }
}

template <typename Chunk>
constexpr bool SERVES_COMPACT =
    !std::is_same_v<Chunk, panel_chunk<Chunk::LAYOUT_ID>> || may_need_expanding(Chunk::LAYOUT_ID);

// Compact parts have a kernel of their own, since their code would cost the others registers.
template <bool COMPACT>
__global__ void __launch_bounds__(THREADS, 1)
    panel_tiles_kernel(context ctx, const __grid_constant__ panel_product_args args,
                       const __grid_constant__ tiles_plan plan)
{
    __shared__ uint64_t full[MAX_STAGES], empty[MAX_STAGES];
    if (threadIdx.x < MAX_STAGES) {
        barrier_init(shared_address(&full[threadIdx.x]), 32 * PART_PANELS);
        barrier_init(shared_address(&empty[threadIdx.x]), 32 * MULTIPLYING_WARPS);
    }
    __syncthreads();
    await_inputs(ctx);
    release_next_kernel();
    stage_ring ring = {plan, full, empty};
    const int items = (args.tiles ? args.tiles->count : plan.tiles) * plan.groups;
#pragma unroll 1
    for (int item = blockIdx.x; item < items; item += gridDim.x) {
        panel_task task;
        if (!find_item(args, plan, item, task))
            continue;
        if (threadIdx.x >= 32 * MULTIPLYING_WARPS) {
            fetch_item<COMPACT>(args, task, ring);
            continue;
        }
        octet_sums<float> sums[OCTETS] = {};
        auto multiply = [&](auto chunk) INLINED {
            if constexpr (!COMPACT || SERVES_COMPACT<decltype(chunk)>)
                multiply_item(args, task, chunk, ring, sums);
        };
        if constexpr (COMPACT)
            with_chunk(*task.part, multiply);
        else
            with_ordinary_chunk(task.part->stack.layout, multiply);
        task.store(args, threadIdx.x / 32 / PART_PANELS * OCTETS, sums);
    }
    commit_copies(); // a warp must outlive its copies
    await_copies<0>();
    if (threadIdx.x >= THREADS - 32)
        count_experts(ctx, args.tiles);
}

template <bool COMPACT>
static void start_tiles(const struct launch *launch, const panel_product_args &all)
{
    panel_product_args args = all;
    args.part_count = 0;
    for (const panel_part *part = all.parts; part < all.parts + all.part_count; part++)
        if (bool(part->stack.compact) == COMPACT)
            args.parts[args.part_count++] = *part;
    if (!args.part_count)
        return;
    tiles_plan plan = {row_tiles(args), padded_panels(args) / PART_PANELS};
    int row_bytes = 0;
    for (const panel_part *part = args.parts; part < args.parts + args.part_count; part++) {
        plan.panel_bytes = MAX(plan.panel_bytes, stage_bytes(*part));
        row_bytes = MAX(row_bytes, coded_row_bytes(part->input.block));
    }
    plan.stage_bytes = PART_PANELS * plan.panel_bytes + PANEL_TILE_ROWS * row_bytes;
    plan.stages = MIN(MAX_STAGES, (PANEL_SHARED_LIMIT - BARRIER_BYTES) / plan.stage_bytes);
    start_kernel<panel_tiles_kernel<COMPACT>>(launch, traced_product(args),
                                              MIN(plan.tiles * plan.groups, launch->multiprocessors), THREADS,
                                              plan.stages * plan.stage_bytes, args, plan);
}

void launch_panel_tiles(const struct launch *launch, const panel_product_args *args)
{
    start_tiles<false>(launch, *args);
    start_tiles<true>(launch, *args);
}
