// Sampling, as backend/sampling.h defines it.
//
// One kernel spreads over the vocabulary, and leaves the scores and the highest of each run of them. A second, with a
// thread block an output, uses those maxima to skip nearly all runs.
#include "backend/cuda/common.cuh"

constexpr int SCORE_THREADS = 256, BLOCK_RUNS = SCORE_THREADS / 32, BLOCK_TOKENS = BLOCK_RUNS * SCORE_RUN;
constexpr int PICK_THREADS = 1024, MAX_CANDIDATES = 2048, FEW_CANDIDATES = 128;
constexpr float LOWEST_SCALED = -28; // below this a token has no mass, and no noise can make it win

using mass = unsigned long long;

static DEVICE int run_count(const sample_args &args)
{
    return DIVIDE_UP(args.vocabulary, SCORE_RUN);
}

// Makes NaN minus infinity, and keeps infinity out of later subtractions.
static DEVICE float orderly(float score)
{
    return score == score ? fminf(score, 3e38f) + 0.0f : -INFINITY;
}

__global__ void __launch_bounds__(SCORE_THREADS) score_kernel(context ctx, const __grid_constant__ sample_args args)
{
    __shared__ float2 edits[BLOCK_TOKENS];
    release_next_kernel();
    const int output = blockIdx.y, first = blockIdx.x * BLOCK_TOKENS;
    if (output >= ctx.batch->output_count)
        return leave_idle(ctx);
    const sample_request request = ctx.batch->outputs[output].sample;
    for (int i = threadIdx.x; i < BLOCK_TOKENS; i += SCORE_THREADS)
        edits[i] = {1, 0};
    __syncthreads();
    for (int i = threadIdx.x; i < request.edit_count; i += SCORE_THREADS)
        if (logit_edit edit = request.edits[i]; unsigned(edit.token - first) < BLOCK_TOKENS)
            edits[edit.token - first] = {edit.repetition, edit.add};
    __syncthreads();

    await_inputs(ctx);
    const int run = blockIdx.x * BLOCK_RUNS + threadIdx.x / 32, lane_token = run * SCORE_RUN + lane_index();
    const size_t row = size_t(output) * args.stride;
    float logits[SCORE_RUN / 32], highest_score = -INFINITY, highest_logit = -INFINITY;
#pragma unroll
    for (int i = 0; i < SCORE_RUN / 32; i++)
        logits[i] = lane_token + 32 * i < args.vocabulary ? args.logits[row + lane_token + 32 * i] : 0;
#pragma unroll
    for (int i = 0; i < SCORE_RUN / 32; i++) {
        int token = lane_token + 32 * i;
        if (token >= args.vocabulary)
            break;
        float2 edit = edits[token - first];
        float score = orderly((logits[i] > 0 ? logits[i] / edit.x : logits[i] * edit.x) + edit.y);
        if (request.allowed && !(request.allowed[token / 32] >> token % 32 & 1))
            score = -INFINITY;
        args.scores[row + token] = score;
        highest_score = fmaxf(highest_score, score);
        highest_logit = fmaxf(highest_logit, orderly(logits[i]));
    }
    __syncwarp();
    highest_score = warp_max(highest_score), highest_logit = warp_max(highest_logit);
    if (lane_index() == 0 && run < run_count(args)) {
        args.maxima[2 * output * run_count(args) + run] = highest_score;
        args.maxima[(2 * output + 1) * run_count(args) + run] = highest_logit;
    }
}

// A value and a token in one number, so that the highest is the highest value with the lowest id.
static DEVICE mass rank_of(float value, int token)
{
    return mass(ordered_bits(value)) << 32 | uint32_t(~token);
}

static DEVICE token_logprob from_rank(mass rank)
{
    return {int(~uint32_t(rank)), from_ordered_bits(rank >> 32)};
}

static DEVICE mass mass_of(float scaled)
{
    return __float2ull_rz(expf(scaled) * float(1ull << SAMPLE_MASS_BITS));
}

template <typename Combine>
static DEVICE mass block_reduce(mass value, Combine combine)
{
    __shared__ mass values[32];
    auto across_warp = [&] {
        for (int distance = 16; distance; distance /= 2)
            value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    };
    across_warp();
    __syncthreads();
    if (lane_index() == 0)
        values[threadIdx.x / 32] = value;
    __syncthreads();
    value = values[lane_index()];
    across_warp();
    return value;
}

// The tokens whose values reach a bound: from a list in shared memory when they are few, else from their runs.
struct candidates {
    const float *values, *maxima;
    int vocabulary;
    float bound = -INFINITY;
    const token_logprob *list = nullptr;
    int count = 0;

    template <typename Visit>
    DEVICE void for_each(Visit visit) const
    {
        if (list) {
            for (int i = threadIdx.x; i < count; i += PICK_THREADS)
                if (list[i].logprob >= bound)
                    visit(list[i].logprob, list[i].token);
            return;
        }
        const int runs = DIVIDE_UP(vocabulary, SCORE_RUN), warp = threadIdx.x / 32;
        for (int first = 0; first < runs; first += PICK_THREADS) {
            int own = first + 32 * lane_index() + warp;
            for (unsigned left = __ballot_sync(ALL_LANES, own < runs && maxima[own] >= bound); left; left &= left - 1)
                visit_run(first + 32 * (__ffs(left) - 1) + warp, visit);
        }
    }

    template <typename Visit>
    DEVICE void visit_run(int run, Visit visit) const
    {
        const int first = run * SCORE_RUN + lane_index();
        float loaded[SCORE_RUN / 32];
#pragma unroll
        for (int i = 0; i < SCORE_RUN / 32; i++)
            loaded[i] = orderly(values[min(first + 32 * i, vocabulary - 1)]);
#pragma unroll
        for (int i = 0; i < SCORE_RUN / 32; i++)
            if (first + 32 * i < vocabulary && loaded[i] >= bound)
                visit(loaded[i], first + 32 * i);
    }

    // One list at a time: this ends the last one's life.
    DEVICE void gather(float lowest)
    {
        __shared__ token_logprob gathered[MAX_CANDIDATES];
        __shared__ int gathered_count;
        bound = lowest;
        __syncthreads();
        if (threadIdx.x == 0)
            gathered_count = 0;
        __syncthreads();
        for_each([&](float value, int token) {
            if (int i = atomicAdd(&gathered_count, 1); i < MAX_CANDIDATES)
                gathered[i] = {token, value};
        });
        __syncthreads();
        count = gathered_count;
        list = count <= MAX_CANDIDATES ? gathered : nullptr;
    }

    template <typename Measure>
    DEVICE mass highest(Measure measure) const
    {
        mass best = 0;
        for_each([&](float value, int token) { best = max(best, measure(value, token)); });
        return block_reduce(best, [](mass a, mass b) { return max(a, b); });
    }

    template <typename Weigh>
    DEVICE mass total(Weigh weigh) const
    {
        mass sum = 0;
        for_each([&](float value, int) { sum += weigh(value); });
        return block_reduce(sum, [](mass a, mass b) { return a + b; });
    }

    // The maxima themselves, as candidates.
    struct of_runs {
        const float *maxima;
        int runs;

        template <typename Visit>
        DEVICE void for_each(Visit visit) const
        {
            for (int run = threadIdx.x; run < runs; run += PICK_THREADS)
                visit(maxima[run], run);
        }
    };

    DEVICE of_runs runs() const
    {
        return {maxima, DIVIDE_UP(vocabulary, SCORE_RUN)};
    }
};

struct digit_choice {
    mass above;
    int digit;
};

// By one warp: the highest digit at which the weight from the top reaches `wanted`, or -1.
static DEVICE void choose_digit(const mass *bins, mass wanted, digit_choice &choice)
{
    const int top = 255 - 8 * lane_index();
    mass own = 0;
    for (int i = 0; i < 8; i++)
        own += bins[top - i];
    mass above = warp_sum_before(own);
    if (lane_index() == 31 && above + own < wanted)
        choice = {0, -1};
    for (int i = 0; i < 8; above += bins[top - i], i++)
        if (above < wanted && above + bins[top - i] >= wanted)
            choice = {above, top - i};
}

// The highest value such that it and all above it weigh at least `wanted`; minus infinity if all weigh less.
template <typename Set, typename Weigh>
static DEVICE float select_threshold(const Set &set, mass wanted, Weigh weigh, mass *bins)
{
    __shared__ digit_choice choice;
    uint32_t prefix = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
        if (threadIdx.x < 256)
            bins[threadIdx.x] = 0;
        __syncthreads();
        set.for_each([&](float value, int) {
            if (uint32_t key = ordered_bits(value); (key ^ prefix) >> shift >> 8 == 0) {
                // Shared memory adds 32 bits at a time.
                auto *halves = reinterpret_cast<uint32_t *>(&bins[key >> shift & 255]);
                mass weight = weigh(value);
                if (uint32_t high = (weight + atomicAdd(halves, uint32_t(weight))) >> 32)
                    atomicAdd(halves + 1, high);
            }
        });
        __syncthreads();
        if (threadIdx.x < 32)
            choose_digit(bins, wanted, choice);
        __syncthreads();
        if (choice.digit < 0)
            return -INFINITY;
        wanted -= choice.above;
        prefix |= uint32_t(choice.digit) << shift;
    }
    return from_ordered_bits(prefix);
}

// The same for candidates. Of a short list, each warp tries some of the values, which saves the four rounds.
template <typename Weigh>
static DEVICE float threshold_among(const candidates &set, mass wanted, Weigh weigh, mass *bins)
{
    if (!set.list || set.count > FEW_CANDIDATES)
        return select_threshold(set, wanted, weigh, bins);
    mass best = ordered_bits(-INFINITY);
#pragma unroll 1
    for (int i = threadIdx.x / 32; i < set.count; i += PICK_THREADS / 32) {
        const float tried = set.list[i].logprob;
        mass weight = 0;
#pragma unroll 1
        for (int j = lane_index(); j < set.count; j += 32)
            weight += set.list[j].logprob >= tried ? weigh(set.list[j].logprob) : 0;
        for (int distance = 16; distance; distance /= 2)
            weight += __shfl_xor_sync(ALL_LANES, weight, distance);
        if (tried >= set.bound && weight >= wanted)
            best = max(best, mass(ordered_bits(tried)));
    }
    return from_ordered_bits(block_reduce(best, [](mass a, mass b) { return max(a, b); }));
}

struct count_each {
    DEVICE mass operator()(float) const
    {
        return 1;
    }
};

// At most the k-th highest value: the k-th highest of the runs' maxima, or for a small k of 32 sets of runs.
static DEVICE float below_kth_highest(const candidates &all, int k, mass *bins)
{
    __shared__ float set_maxima[32];
    if (k > 32)
        return select_threshold(all.runs(), k, count_each(), bins);
    float own = -INFINITY;
    for (int run = 32 * lane_index() + threadIdx.x / 32; run < all.runs().runs; run += PICK_THREADS)
        own = fmaxf(own, all.maxima[run]);
    own = warp_max(own);
    if (lane_index() == 0)
        set_maxima[threadIdx.x / 32] = own;
    __syncthreads();
    own = set_maxima[lane_index()];
    int reaching = 0;
#pragma unroll 4
    for (float other : set_maxima)
        reaching += other >= own;
    return warp_max(reaching >= k ? own : -INFINITY);
}

static DEVICE float highest_of_runs(const candidates &all)
{
    mass best = 0;
    all.runs().for_each([&](float value, int) { best = max(best, mass(ordered_bits(value))); });
    return from_ordered_bits(block_reduce(best, [](mass a, mass b) { return max(a, b); }));
}

template <typename Rank>
static DEVICE void list_runners_up(const candidates &scores, int winner, int count, sample_result &result, Rank rank)
{
    mass last = ~mass(0);
#pragma unroll 1
    for (int i = 0; i < count; i++) {
        last = scores.highest([&](float score, int token) {
            const mass own = token != winner && score > -INFINITY ? rank(score, token) : 0;
            return own < last ? own : 0;
        });
        if (threadIdx.x == 0)
            result.top[i] = {last ? from_rank(last).token : winner, 0};
    }
}

// Also lists the runners-up.
static DEVICE int pick_token(candidates scores, const sample_request &request, int position, sample_result &result,
                             mass *bins)
{
    const sampling &rules = request.sampling;
    const float highest = highest_of_runs(scores);
    if (rules.temperature <= 0 || highest == -INFINITY) {
        auto rank = [](float score, int token) { return rank_of(score, token); };
        scores.bound = highest;
        if (request.runners_up)
            scores.gather(below_kth_highest(scores, 1 + request.runners_up, bins));
        const int winner = from_rank(scores.highest(rank)).token;
        list_runners_up(scores, winner, request.runners_up, result, rank);
        return winner;
    }
    auto scaled = [&](float score) { return (score - highest) / rules.temperature; };
    auto weigh = [&](float score) { return mass_of(scaled(score)); };

    float lowest = highest + LOWEST_SCALED * rules.temperature;
    scores.gather(rules.top_k > 0 ? fmaxf(lowest, below_kth_highest(scores, rules.top_k, bins)) : lowest);
    if (rules.top_k > 0)
        scores.bound = fmaxf(scores.bound, threshold_among(scores, rules.top_k, count_each(), bins));
    const candidates top_k = scores;
    if (rules.top_p < 1) {
        mass wanted = max(mass(ceil(double(rules.top_p) * double(scores.total(weigh)))), mass(1));
        scores.bound = fmaxf(scores.bound, threshold_among(scores, wanted, weigh, bins));
    }
    auto rank = [&](float score, int token) {
        return rank_of(scaled(score) - logf(-logf(sample_uniform(rules.seed, position, token))), token);
    };
    const mass best = scores.highest([&](float score, int token) {
        return score < highest && expf(scaled(score)) < rules.min_p ? mass(0) : rank(score, token);
    });
    list_runners_up(top_k, from_rank(best).token, request.runners_up, result, rank);
    return from_rank(best).token;
}

static DEVICE void write_logprobs(candidates logits, int chosen, int top_count, sample_result &result, mass *bins)
{
    const float highest = highest_of_runs(logits);
    logits.bound = highest + LOWEST_SCALED;
    mass total = logits.total([&](float logit) { return mass_of(logit - highest); });
    const float log_total = logf(float(total) / float(1ull << SAMPLE_MASS_BITS));
    if (threadIdx.x == 0)
        result.chosen.logprob = orderly(logits.values[chosen]) - highest - log_total;
    if (top_count == 0)
        return;
    logits.gather(below_kth_highest(logits, top_count, bins));
    mass last = ~mass(0);
    for (int i = 0; i < top_count; i++) {
        last = logits.highest(
            [&](float logit, int token) { return rank_of(logit, token) < last ? rank_of(logit, token) : 0; });
        if (threadIdx.x == 0)
            result.top[i] = {from_rank(last).token, from_rank(last).logprob - highest - log_total};
    }
}

__global__ void __launch_bounds__(PICK_THREADS) pick_kernel(context ctx, const __grid_constant__ sample_args args)
{
    __shared__ mass bins[256];
    const int output = blockIdx.x;
    if (output >= ctx.batch->output_count)
        return leave_idle(ctx);
    const sample_request request = ctx.batch->outputs[output].sample;
    const int position = ctx.batch->rows[ctx.batch->outputs[output].row].position;

    await_inputs(ctx);
    const size_t row = size_t(output) * args.stride;
    const float *maxima = args.maxima + 2 * output * run_count(args);
    int token = pick_token({args.scores + row, maxima, args.vocabulary}, request, position, args.results[output], bins);
    if (threadIdx.x == 0)
        args.results[output].chosen = {token, 0};
    if (request.logprobs)
        write_logprobs({args.logits + row, maxima + run_count(args), args.vocabulary}, token, request.top_logprobs,
                       args.results[output], bins);
}

void launch_sample(const struct launch *launch, const sample_args *args)
{
    dim3 grid(DIVIDE_UP(args->vocabulary, BLOCK_TOKENS), launch->shape.outputs);
    start_kernel<score_kernel>(launch, {"sample: score"}, grid, SCORE_THREADS, 0, *args);
    start_kernel<pick_kernel>(launch, {"sample: pick"}, launch->shape.outputs, PICK_THREADS, 0, *args);
}

__global__ void end_kernel(context ctx)
{
    await_inputs(ctx);
}

void launch_end_of_trace(const struct launch *launch)
{
    start_kernel<end_kernel>(launch, {"end"}, 1, 1, 0);
}
