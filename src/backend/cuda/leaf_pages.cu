// Fills the page of each leaf of a draft tree (backend/step.h) with the keys and values of its trunk's earlier tokens.
#include "backend/cuda/attention.cuh"

constexpr int THREADS = 256, PIECES = PAGE_SLICE_BYTES / sizeof(uint4) / THREADS;

// A thread block takes 64 columns of one head's keys or values. There each token's bytes lie together.
__global__ void __launch_bounds__(THREADS) leaf_pages_kernel(context ctx, const __grid_constant__ attention_args args)
{
    release_next_kernel();
    const int slice = blockIdx.x, leaf = blockIdx.z;
    if (leaf >= ctx.batch->leaf_count)
        return leave_idle(ctx);
    const batch_row &row = ctx.batch->rows[ctx.batch->row_count - ctx.batch->leaf_count + leaf];
    const size_t tile = size_t(blockIdx.y) * page_tile_bytes(args.key_size, args.kv_bits);
    const uint8_t *from = page_tile(args, ctx.batch->trunk_pages[leaf][args.window_pages], 0, 0) + tile;
    uint8_t *to = page_tile(args, row.pages[args.window_pages], 0, 0) + tile;
    const int tokens = row.position % PAGE_TOKENS, token_bytes = SLICE_COLUMNS * args.kv_bits / 8;
    const int first = slice * PAGE_TOKENS * token_bytes, last = tokens * token_bytes - sizeof(uint4);
    const int scale = gridDim.x * PAGE_TOKENS * token_bytes + 2 * (slice * PAGE_TOKENS + threadIdx.x);
    auto piece = [&](int i) { return first + min(int((i * THREADS + threadIdx.x) * sizeof(uint4)), last); };

    await_inputs(ctx);
    if (!tokens)
        return;
    uint4 pieces[PIECES]; // all in flight at once
#pragma unroll
    for (int i = 0; i < PIECES; i++)
        pieces[i] = at<uint4>(from + piece(i));
    if (args.kv_bits < 16 && threadIdx.x < tokens)
        at<uint16_t>(to + scale) = at<uint16_t>(from + scale);
#pragma unroll
    for (int i = 0; i < PIECES; i++)
        if ((i * THREADS + threadIdx.x) * sizeof(uint4) <= last)
            at<uint4>(to + piece(i)) = pieces[i];
}

void start_leaf_pages(const struct launch *launch, const attention_args &args)
{
    const dim3 grid(args.key_size / SLICE_COLUMNS, args.key_size == LATENT_KEY_SIZE ? 1 : 2 * args.kv_heads,
                    launch->shape.leaves);
    start_kernel<leaf_pages_kernel>(launch, {"attention: leaves"}, grid, THREADS, 0, args);
}
