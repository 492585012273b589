// The kernels before and after attention's tiles: placing queries, keys and values, and merging splits.
#include "backend/cuda/attention.cuh"
#include "backend/cuda/code_tables.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;

// By a warp, for one slice of a head. The bytes are 128 too high, and lie in the order that halves would.
template <int SIZE>
static DEVICE void store_bytes(uint8_t *tile, int token, int column, float2 x)
{
    const uint32_t scale_bits = to_halves(fminf(warp_max(fmaxf(fabsf(x.x), fabsf(x.y))) / 127, 512), 0);
    const float scale = __half22float2(as_half2(scale_bits)).x, inverse = scale > 0 ? 1 / scale : 0;
    auto code = [&](float value) { return int(rintf(fmaxf(fminf(value * inverse, 127), -127))) + 128; };
    at<uint16_t>(tile + activation_index(PAGE_TOKENS, token, column)) = code(x.x) | code(x.y) << 8;
    if (lane_index() == 0)
        at<uint16_t>(tile + PAGE_TOKENS * SIZE + 2 * (column / SLICE_COLUMNS * PAGE_TOKENS + token)) = scale_bits;
}

// A Hadamard rotation of a warp's slice, which is its own inverse. It spreads outliers over all 64 values, which 4 bits
// could not hold beside the others, and it keeps the product of a query and a key.
static DEVICE float2 spread_outliers(float2 x)
{
    x = {x.x + x.y, x.x - x.y};
    for (int distance = 1; distance < 32; distance *= 2) {
        const float2 other = {__shfl_xor_sync(ALL_LANES, x.x, distance), __shfl_xor_sync(ALL_LANES, x.y, distance)};
        x = lane_index() & distance ? float2{other.x - x.x, other.y - x.y} : float2{x.x + other.x, x.y + other.y};
    }
    return {x.x / 8, x.y / 8};
}

static DEVICE float nonlinear_level(int code)
{
    return float(int8_t(look_up<TABLE_NONLINEAR, 0>(code)));
}

static DEVICE int nearest_code(float value)
{
    int code = 0;
#pragma unroll
    for (int step = 8; step; step /= 2)
        code += 2 * value > nonlinear_level(code + step - 1) + nonlinear_level(code + step) ? step : 0;
    return code;
}

// As store_bytes, with the levels of TABLE_NONLINEAR. The largest value starts at the longer end of those, and the
// scale is then fitted to the codes.
template <int SIZE>
static DEVICE void store_nibbles(uint8_t *tile, int token, int column, float2 x)
{
    const float highest = warp_max(fmaxf(x.x, x.y)), lowest = -warp_max(-fminf(x.x, x.y));
    float scale = (highest > -lowest ? highest : lowest) / -127;
    int2 codes;
#pragma unroll 1
    for (int round = 0; round < 2; round++) {
        const float inverse = fabsf(scale) > 0x1p-100f ? 1 / scale : 0;
        codes = {nearest_code(x.x * inverse), nearest_code(x.y * inverse)};
        const float2 levels = {nonlinear_level(codes.x), nonlinear_level(codes.y)};
        scale = warp_sum(x.x * levels.x + x.y * levels.y) / warp_sum(levels.x * levels.x + levels.y * levels.y);
    }
    tile[activation_index(PAGE_TOKENS, token, column) / 2] = codes.x | codes.y << 4;
    if (lane_index() == 0)
        at<uint16_t>(tile + PAGE_TOKENS * SIZE / 2 + 2 * (column / SLICE_COLUMNS * PAGE_TOKENS + token)) =
            to_halves(fmaxf(fminf(scale, 512), -512), 0);
}

// By a warp, from shared memory: to `query`, or if that is NULL to the token's place in a page's tile.
template <int SIZE, bool EXTRAS>
static DEVICE void store_head(const attention_args &args, const float *x, uint16_t *query, uint8_t *tile, int token)
{
#pragma unroll
    for (int column = 2 * lane_index(); column < SIZE; column += 64) {
        const bool nibbles = EXTRAS && args.kv_bits == 4;
        const float2 pair = nibbles ? spread_outliers({x[column], x[column + 1]}) : float2{x[column], x[column + 1]};
        if (query)
            at<uint32_t>(query + column) = to_halves(pair.x, pair.y);
        else if (nibbles)
            store_nibbles<SIZE>(tile, token, column, pair);
        else if (args.kv_bits == 8)
            store_bytes<SIZE>(tile, token, column, pair);
        else
            store_activations({reinterpret_cast<uint16_t *>(tile), PAGE_TOKENS}, token, column,
                              to_halves(pair.x, pair.y));
    }
}

// A warp norms and turns one query or key head of a row, or takes one value head, and stores it.
// Only with EXTRAS does it norm values, scale queries by their position, place queries alone, or store 4 bits.
template <int SIZE, bool EXTRAS>
__global__ void __launch_bounds__(THREADS) place_kernel(context ctx, const __grid_constant__ attention_args args)
{
    alignas(8) __shared__ float heads[WARPS][SIZE];
    release_next_kernel();
    const int row = blockIdx.y, index = blockIdx.x * WARPS + threadIdx.x / 32, lane = lane_index();
    if (row >= ctx.batch->row_count || index >= args.heads + (EXTRAS && args.reads_only ? 0 : 2 * args.kv_heads))
        return leave_idle(ctx);
    const batch_row &place = ctx.batch->rows[row];
    const int page = place.pages[args.window_pages], token = place.position % PAGE_TOKENS;
    const bool is_query = index < args.heads, is_value = index >= args.heads + args.kv_heads;
    const int head = is_query ? index : (index - args.heads) % args.kv_heads;
    const int offset = is_query ? args.query_offset + head * SIZE * (1 + args.gated)
                                : (is_value ? args.value_offset : args.key_offset) + head * SIZE;
    const float *norm = is_query ? args.query_norm : is_value ? nullptr : args.key_norm;
    const int pairs = is_value ? 0 : args.rotary_pairs;

    float weights[SIZE / 32], sines[SIZE / 64], cosines[SIZE / 64];
#pragma unroll
    for (int i = 0; i < SIZE / 32; i++)
        weights[i] = norm ? norm[32 * i + lane] : 1;
#pragma unroll
    for (int i = 0; i < SIZE / 64; i++) {
        if (const int j = 32 * i + lane; j < pairs) {
            float angle = 0;
            for (int stream = 0; stream < args.rope_streams; stream++)
                angle += float(place.rope[stream]) * args.frequencies[stream * pairs + j];
            sincosf(angle, &sines[i], &cosines[i]);
            sines[i] *= args.rope_scale, cosines[i] *= args.rope_scale;
        }
    }

    await_inputs(ctx);
    float *x = heads[threadIdx.x / 32], values[SIZE / 32], squares = 0;
#pragma unroll
    for (int i = 0; i < SIZE / 32; i++) {
        values[i] = args.projected[size_t(row) * args.stride + offset + 32 * i + lane];
        squares = fmaf(values[i], values[i], squares);
    }
    float factor =
        norm || (EXTRAS && is_value && args.norms_values) ? rms_factor(warp_sum(squares), SIZE, args.epsilon) : 1;
    if (EXTRAS && is_query && args.growth_period)
        factor *= 1 + args.growth_rate * logf(float(1 + place.position / args.growth_period));
#pragma unroll
    for (int i = 0; i < SIZE / 32; i++)
        x[32 * i + lane] = values[i] * factor * weights[i];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < SIZE / 64; i++) {
        if (int j = 32 * i + lane; j < pairs) {
            float a = x[j], b = x[j + pairs];
            x[j] = a * cosines[i] - b * sines[i];
            x[j + pairs] = b * cosines[i] + a * sines[i];
        }
    }
    __syncwarp();
    store_head<SIZE, EXTRAS>(args, x, is_query ? args.queries + (size_t(row) * args.heads + head) * SIZE : nullptr,
                             page_tile(args, page, head, is_value), token);
}

// A warp takes one of a row's queries, or its key. The key's latent is normed, and the slice after it turns in both.
__global__ void __launch_bounds__(THREADS) place_latent_kernel(context ctx, const __grid_constant__ attention_args args)
{
    alignas(8) __shared__ float heads[WARPS][LATENT_KEY_SIZE];
    release_next_kernel();
    const int row = blockIdx.y, head = int(blockIdx.x * WARPS + threadIdx.x / 32) - 1, lane = lane_index();
    await_inputs(ctx);
    if (row >= ctx.batch->row_count || head >= (args.latent_queries ? args.heads : 0))
        return;
    const batch_row &place = ctx.batch->rows[row];
    const float *from = head < 0 ? args.projected + size_t(row) * args.stride + args.key_offset
                                 : args.latent_queries + size_t(row) * args.latent_stride + head * LATENT_KEY_SIZE;
    float *x = heads[threadIdx.x / 32], squares = 0;
    for (int i = lane; i < LATENT_KEY_SIZE; i += 32) {
        x[i] = from[i];
        squares = i < LARGE_HEAD_SIZE ? fmaf(x[i], x[i], squares) : squares;
    }
    const float factor = rms_factor(warp_sum(squares), LARGE_HEAD_SIZE, args.epsilon);
    for (int i = lane; head < 0 && i < LARGE_HEAD_SIZE; i += 32)
        x[i] = x[i] * factor * args.key_norm[i];
    __syncwarp();
    if (lane < args.rotary_pairs) {
        float sine, cosine;
        sincosf(float(place.rope[0]) * args.frequencies[lane], &sine, &cosine);
        float &first = x[LARGE_HEAD_SIZE + (args.adjacent ? 2 * lane : lane)];
        float &second = (&first)[args.adjacent ? 1 : args.rotary_pairs];
        const float a = first * args.rope_scale, b = second * args.rope_scale;
        first = a * cosine - b * sine, second = b * cosine + a * sine;
    }
    __syncwarp();
    store_head<LATENT_KEY_SIZE, true>(
        args, x, head < 0 ? nullptr : args.queries + (size_t(row) * args.heads + head) * LATENT_KEY_SIZE,
        page_tile(args, place.pages[0], 0, 0), place.position % PAGE_TOKENS);
}

// A thread merges the splits of two columns of a spread row, loading AT_ONCE of them at a time.
template <bool SINKS, int AT_ONCE>
__global__ void __launch_bounds__(LARGE_HEAD_SIZE / 2, 1)
    merge_kernel(context ctx, const __grid_constant__ attention_args args)
{
    release_next_kernel();
    const int head = blockIdx.x, partial = blockIdx.y, column = 2 * threadIdx.x;
    const batch_tiling &tiling = ctx.batch->tilings[args.tiling];
    if (partial >= tiling.partial_count)
        return leave_idle(ctx);
    const int row = tiling.partial_rows[partial];
    const int splits = keys_of(args, ctx.batch->rows[row].position, ctx.batch->rows[row].span).splits;

    const float *partials = partial_of(args, partial, head, 0);
    const int stride = args.head_size + PARTIAL_EXTRA;

    await_inputs(ctx);
    const float2 gates = load_gates(args, row, head, column);
    softmax_state total;
    float2 sums = {};
    for (int first = 0; first < splits; first += AT_ONCE) {
        float2 states[AT_ONCE], parts[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const float *from = partials + min(first + i, splits - 1) * stride;
            states[i] = at<float2>(from + args.head_size), parts[i] = at<float2>(from + column);
        }
        // With a branch here, ptxas would move each load behind it, and wait for them one by one.
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            softmax_state merged = total;
            const merge_factors factors(merged, {states[i].x, states[i].y});
            const float2 added = {factors.apply(sums.x, parts[i].x), factors.apply(sums.y, parts[i].y)};
            const bool exists = first + i < splits;
            total = {exists ? merged.highest : total.highest, exists ? merged.weight : total.weight};
            sums = {exists ? added.x : sums.x, exists ? added.y : sums.y};
        }
    }
    if constexpr (SINKS)
        total.weight += sink_weight(args, head, total);
    finish_pair(args, row, head, column, sums, total.weight, gates);
}

// Undoes the rotation of values in a head's result, and only then applies its gates.
__global__ void rotate_back_kernel(context ctx, const __grid_constant__ attention_args args)
{
    release_next_kernel();
    const int head = blockIdx.x, row = blockIdx.y, column = 2 * threadIdx.x;
    if (row >= ctx.batch->row_count)
        return leave_idle(ctx);
    await_inputs(ctx);
    const uint32_t halves =
        at<uint32_t>(args.output.values + activation_index(args.output.capacity, row, head * args.head_size + column));
    finish_pair(args, row, head, column, spread_outliers(__half22float2(as_half2(halves))), 1,
                load_gates(args, row, head, column));
}

static void start_placing(const struct launch *launch, const attention_args &args)
{
    const dim3 grid(DIVIDE_UP(args.heads + 2 * args.kv_heads, WARPS), launch->shape.rows);
    if (args.key_size == LATENT_KEY_SIZE)
        return start_kernel<place_latent_kernel>(launch, {"attention: place"}, grid, THREADS, 0, args);
    if (args.head_size == LARGE_HEAD_SIZE)
        return start_kernel<place_kernel<LARGE_HEAD_SIZE, true>>(launch, {"attention: place"}, grid, THREADS, 0, args);
    with_head_size(args, [&](auto size) {
        constexpr int SIZE = decltype(size)::value;
        if (args.norms_values || args.reads_only || args.growth_period || args.kv_bits == 4)
            start_kernel<place_kernel<SIZE, true>>(launch, {"attention: place"}, grid, THREADS, 0, args);
        else
            start_kernel<place_kernel<SIZE, false>>(launch, {"attention: place"}, grid, THREADS, 0, args);
    });
}

template <bool SINKS>
static void start_merging(const struct launch *launch, const attention_args &args)
{
    const auto &shape = launch->shape.tilings[args.tiling];
    const dim3 grid(args.heads, shape.partials);
    if (MAX(shape.splits[0], shape.splits[1]) <= 8 || grid.x * grid.y > 4u * launch->multiprocessors)
        start_kernel<merge_kernel<SINKS, 4>>(launch, {"attention: merge"}, grid, args.head_size / 2, 0, args);
    else
        start_kernel<merge_kernel<SINKS, 32>>(launch, {"attention: merge"}, grid, args.head_size / 2, 0, args);
}

static void start_tiles(const struct launch *launch, const attention_args *args)
{
    const auto &shape = launch->shape.tilings[args->tiling];
    if (shape.tiles[0])
        start_attention_portable(launch, *args, false);
    if (shape.tiles[1] &&
        has_hopper_tiles(launch->hopper, args->kv_bits, args->whole_span || args->seen.bits, args->head_size))
        start_attention_hopper(launch, *args);
    else if (shape.tiles[1])
        start_attention_portable(launch, *args, true);
    if (shape.partials)
        (args->sinks ? start_merging<true> : start_merging<false>)(launch, *args);
}

void launch_attention(const struct launch *launch, const attention_args *args, bool only_store)
{
    start_placing(launch, *args);
    if (launch->shape.leaves && !args->reads_only)
        start_leaf_pages(launch, *args);
    if (only_store)
        return;
    attention_args tiles = *args;
    tiles.gated &= args->kv_bits != 4;
    start_tiles(launch, &tiles);
    if (args->kv_bits == 4)
        start_kernel<rotate_back_kernel>(launch, {"attention: rotate"}, dim3(args->heads, launch->shape.rows),
                                         args->head_size / 2, 0, *args);
}
