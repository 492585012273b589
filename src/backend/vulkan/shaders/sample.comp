#version 450
// The rest of backend/sampling.h, for one output. Masses are integers and ties go to the lowest id, so the order in
// which threads gather the candidates changes nothing.
#include "common.glsl"
#include "scores.glsl"

layout(buffer_reference, buffer_reference_align = 4) coherent buffer Candidates { int at[]; };

const int RADIX = 256, RESULT_WORDS = 2 * 21; // struct sample_result
const int MAX_CHUNKS = 4096;
const float WHOLE_MASS = 1099511627776.0;

shared uint low_words[RADIX], high_words[RADIX], shared_least;
shared int live_chunks[MAX_CHUNKS], live_count, candidate_count;
shared uint64_t shared_sum;

uint64_t values, peaks; // logits or scores
float highest, temperature;

float value_of(int token)
{
    return ordinary(Floats(values).at[token]);
}

int candidate(int i)
{
    return Candidates(output_row(args.candidates)).at[i];
}

uint workgroup_least(uint x)
{
    barrier();
    if (THREAD == 0)
        shared_least = ~0u;
    barrier();
    if (x != ~0u)
        atomicMin(shared_least, x);
    barrier();
    return shared_least;
}

float chance_of(float value)
{
    float scaled = (value - highest) / temperature;
    return value == highest ? 1.0 : scaled > -64.0 ? exp(scaled) : 0.0;
}

uint64_t mass_of(float value)
{
    return uint64_t(chance_of(value) * WHOLE_MASS);
}

void clear_bins()
{
    barrier();
    low_words[THREAD] = high_words[THREAD] = 0;
    barrier();
}

// Not every device has atomics of 64 bits.
void add_to_bin(uint bin, uint64_t weight)
{
    uint low = uint(weight), high = uint(weight >> 32) + (atomicAdd(low_words[bin], low) + low < low ? 1u : 0u);
    if (high != 0)
        atomicAdd(high_words[bin], high);
}

uint64_t bin_weight(int bin)
{
    return uint64_t(high_words[bin]) << 32 | low_words[bin];
}

uint64_t workgroup_total(uint64_t x)
{
    clear_bins();
    if (x != 0)
        add_to_bin(0, x);
    barrier();
    return bin_weight(0);
}

void read_from(bool scores)
{
    values = output_row(scores ? args.scores : args.logits.at), peaks = output_peaks(scores);
    highest = -INFINITY;
    for (int chunk = THREAD; chunk < CHUNKS; chunk += THREADS)
        highest = max(highest, Floats(peaks).at[chunk]);
    highest = workgroup_highest(highest);
}

// Lists the tokens whose rank key is at most `last`, and returns how many.
int gather(uint last)
{
    barrier();
    if (THREAD == 0)
        live_count = candidate_count = 0;
    barrier();
    for (int chunk = THREAD; chunk < CHUNKS; chunk += THREADS)
        if (rank_key(Floats(peaks).at[chunk]) <= last)
            live_chunks[atomicAdd(live_count, 1)] = chunk;
    barrier();
    const int LOADS = 4; // in flight together
    for (int first = 0; first < live_count; first += LOADS) {
        int tokens[LOADS];
        uint keys[LOADS];
        [[unroll]] for (int k = 0; k < LOADS; k++) {
            tokens[k] = first + k < live_count ? live_chunks[first + k] * SCORE_CHUNK + THREAD : VOCABULARY;
            keys[k] = rank_key(value_of(min(tokens[k], VOCABULARY - 1)));
        }
        [[unroll]] for (int k = 0; k < LOADS; k++)
            if (tokens[k] < VOCABULARY && keys[k] <= last)
                Candidates(output_row(args.candidates)).at[atomicAdd(candidate_count, 1)] = tokens[k];
    }
    memoryBarrierBuffer();
    barrier();
    return candidate_count;
}

const int COUNT_PEAKS = 0, COUNT_CANDIDATES = 1, WEIGH_CANDIDATES = 2;

// The last rank key up to `last` before which all others weigh less than `limit`. A radix selection.
uint last_kept(int how, int count, uint last, uint64_t limit)
{
    uint found = 0, mask = 0;
    uint64_t before = 0;
    [[dont_unroll]] for (int shift = 24; shift >= 0; shift -= 8) {
        clear_bins();
        for (int i = THREAD; i < count; i += THREADS) {
            float value = how == COUNT_PEAKS ? Floats(peaks).at[i] : value_of(candidate(i));
            uint key = rank_key(value);
            if (key <= last && (key & mask) == found)
                add_to_bin(key >> shift & 255u, how == WEIGH_CANDIDATES ? mass_of(value) : 1ul);
        }
        barrier();
        uint64_t own_before = before;
        bool present = bin_weight(THREAD) != 0;
        for (int bin = 0; present && bin < THREAD; bin++)
            own_before += bin_weight(bin);
        uint digit = 255u - workgroup_least(present && own_before < limit ? uint(255 - THREAD) : ~0u);
        if (THREAD == digit)
            shared_sum = own_before;
        barrier();
        before = shared_sum, found |= digit << shift, mask |= 255u << shift;
    }
    return found;
}

// Lists at least the k best of the tokens up to `last`. 0 is all.
int gather_best(int k, uint last)
{
    return gather(k > 0 && k <= CHUNKS ? min(last, last_kept(COUNT_PEAKS, CHUNKS, ~0u, uint64_t(k))) : last);
}

// Each thread brings its best rank key and the lowest token that has it, or ~0 for both.
uvec2 workgroup_best(uvec2 own)
{
    uint key = workgroup_least(own.x);
    return uvec2(key, workgroup_least(own.x == key ? own.y : ~0u));
}

bool precedes(uvec2 a, uvec2 b)
{
    return a.x < b.x || (a.x == b.x && a.y < b.y);
}

uint64_t mix_bits(uint64_t x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ul;
    x = (x ^ x >> 27) * 0x94d049bb133111ebul;
    return x ^ x >> 31;
}

float noise(output_entry request, int token)
{
    uint64_t bits =
        mix_bits(mix_bits(request.seed + 0x9e3779b97f4a7c15ul) ^ (uint64_t(request.position) << 32 | uint(token)));
    float chance = (float(uint(bits >> 41)) + 0.5) / 8388608.0;
    return -log(-log_one_plus(chance - 1.0));
}

int choose(output_entry request)
{
    const float REACH = 28.0; // further down a token has no mass, and no noise can lift it to the top
    read_from(true);
    if (rank_key(highest) == rank_key(-INFINITY))
        return 0;
    bool draws = request.temperature > 0.0 && rank_key(highest) != rank_key(INFINITY);
    temperature = request.temperature;
    uint last = rank_key(draws ? max(highest - REACH * temperature, -3.4e38) : highest);
    int k = draws ? request.top_k : 0, count = gather_best(k, last);
    if (k > 0 && k < count)
        last = last_kept(COUNT_CANDIDATES, count, last, uint64_t(k));
    if (draws && request.top_p < 1.0) {
        uint64_t total = 0, share = uint64_t(request.top_p * 4294967296.0);
        for (int i = THREAD; i < count; i += THREADS)
            total += rank_key(value_of(candidate(i))) <= last ? mass_of(value_of(candidate(i))) : 0ul;
        total = workgroup_total(total);
        uint64_t limit = (total >> 32) * share + (((total & 0xfffffffful) * share + 0xfffffffful) >> 32);
        last = last_kept(WEIGH_CANDIDATES, count, last, max(limit, 1ul));
    }
    uvec2 best = uvec2(~0u);
    for (int i = THREAD; i < count; i += THREADS) {
        int token = candidate(i);
        float value = value_of(token);
        if (rank_key(value) > last || (draws && chance_of(value) < min(request.min_p, 1.0)))
            continue;
        uvec2 own = uvec2(draws ? rank_key((value - highest) / temperature + noise(request, token)) : 0u, token);
        best = precedes(own, best) ? own : best;
    }
    return max(int(workgroup_best(best).y), 0);
}

void put_result(int place, int token, float logprob)
{
    if (THREAD == 0)
        OutWords2(plus(args.results, OUTPUT * RESULT_WORDS * 4)).at[place] = uvec2(token, floatBitsToUint(logprob));
}

float logprob_of(int token, float log_total)
{
    return token >= 0 && rank_key(value_of(token)) != rank_key(-INFINITY) ? value_of(token) - highest - log_total
                                                                          : -INFINITY;
}

void report_logprobs(output_entry request, int chosen)
{
    read_from(false);
    temperature = 1.0;
    uint64_t total = 0;
    for (int token = THREAD; token < VOCABULARY; token += THREADS)
        total += mass_of(value_of(token));
    float log_total = log_one_plus(float(workgroup_total(total) - (1ul << 40)) / WHOLE_MASS);
    put_result(0, chosen, request.logprobs != 0 ? logprob_of(chosen, log_total) : 0.0);
    if (request.top_logprobs == 0)
        return;
    int count = gather_best(request.top_logprobs, rank_key(-INFINITY));
    uvec2 last = uvec2(0);
    for (int place = 1; place <= request.top_logprobs; place++) {
        uvec2 best = uvec2(~0u);
        for (int i = THREAD; i < count; i += THREADS) {
            uvec2 own = uvec2(rank_key(value_of(candidate(i))), candidate(i));
            best = precedes(last, own) && precedes(own, best) ? own : best;
        }
        last = workgroup_best(best);
        int token = int(last.y);
        put_result(place, max(token, 0), logprob_of(token, log_total));
    }
}

void main()
{
    output_entry request = Outputs(args.outputs).at[OUTPUT];
    for (int column = THREAD; request.wants_hidden != 0 && column < args.hidden.width; column += THREADS)
        OutFloats(args.hidden_out).at[OUTPUT * args.hidden.width + column] = get_one(args.hidden, OUTPUT, column);
    int chosen = choose(request);
    if (request.logprobs != 0 || request.top_logprobs != 0)
        report_logprobs(request, chosen);
    else
        put_result(0, chosen, 0.0);
}
