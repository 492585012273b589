/* The vocabulary is scanned once, in vectors, for the peak of each chunk. The peaks then show which few chunks can
 * hold a token that matters. */
#include "backend/cpu/sampler.h"

#include <float.h>
#include <math.h>

#include "backend/cpu/internal.h"
#include "backend/cpu/maths.h"
#include "base/half.h"

enum { SMALLEST_CHUNK = 32, LARGEST_CHUNK = 256, ENOUGH_CHUNKS = 256 }; /* top-k needs well over k peaks */
enum { RADIX_BITS = 8, RADIX = 1 << RADIX_BITS };

struct sampler {
    const struct float_kernels *floats;
    int vocabulary, chunk, chunk_count;
    const float *scores;
    float *edited, *peaks;
    float highest;
    /* The tokens still in the running, in ascending order. */
    int count;
    int32_t *tokens;
    float *kept, *chances; /* their scores, and exp(scaled) */
    int32_t *indices;      /* for lowest_kept */
};

static struct sampler carve_sampler(struct carver *carver, int vocabulary)
{
    int chunk = LARGEST_CHUNK;
    while (chunk > SMALLEST_CHUNK && vocabulary / chunk < ENOUGH_CHUNKS)
        chunk /= 2;
    struct sampler s = {.vocabulary = vocabulary, .chunk = chunk, .chunk_count = DIVIDE_UP(vocabulary, chunk)};
    s.peaks = carve(carver, (size_t)s.chunk_count, sizeof(float));
    s.edited = carve(carver, (size_t)vocabulary, sizeof(float));
    s.tokens = carve(carver, (size_t)vocabulary, sizeof(int32_t));
    s.kept = carve(carver, (size_t)vocabulary, sizeof(float));
    s.chances = carve(carver, (size_t)vocabulary, sizeof(float));
    s.indices = carve(carver, (size_t)vocabulary, sizeof(int32_t));
    return s;
}

size_t sampler_bytes(int vocabulary)
{
    struct carver measure = {0};
    carve_sampler(&measure, vocabulary);
    return measure.used;
}

static void scan(struct sampler *s, const float *scores)
{
    s->scores = scores;
    for (int chunk = 0; chunk < s->chunk_count; chunk++)
        s->peaks[chunk] =
            s->floats->highest(scores + chunk * s->chunk, MIN(s->chunk, s->vocabulary - chunk * s->chunk));
    s->highest = s->floats->highest(s->peaks, s->chunk_count);
}

static void gather(struct sampler *s, float lowest)
{
    int count = 0;
    for (int chunk = 0; chunk < s->chunk_count; chunk++) {
        if (s->peaks[chunk] < lowest)
            continue;
        for (int token = chunk * s->chunk, end = MIN(token + s->chunk, s->vocabulary); token < end; token++) {
            s->tokens[count] = token;
            s->kept[count] = s->scores[token];
            count += s->scores[token] >= lowest;
        }
    }
    s->count = count;
}

static uint64_t mass_of(float chance)
{
    return (uint64_t)(int64_t)(chance * (float)(1LL << SAMPLE_MASS_BITS));
}

static uint64_t total_mass(const float *chances, int count)
{
    uint64_t total = 0;
    for (int i = 0; i < count; i++)
        total += mass_of(chances[i]);
    return total;
}

/* A digit of a key that falls as the score rises. */
static int rank_digit(float score, int shift)
{
    uint32_t bits = float_bits(score + 0.0f);
    return (int)((bits ^ ((bits >> 31) - 1) >> 1) >> shift) & (RADIX - 1);
}

/* The lowest score such that the strictly higher ones weigh less than `limit`, or else the highest.
 * Each weighs its mass, or 1 when there are no `chances`. A radix selection, from the highest digit. */
static float lowest_kept(const float *scores, const float *chances, int count, double limit, int32_t *indices)
{
    for (int i = 0; i < count; i++)
        indices[i] = i;
    uint64_t higher = 0;
    for (int shift = 32 - RADIX_BITS; shift >= 0 && count > 1; shift -= RADIX_BITS) {
        uint64_t weights[RADIX] = {0}, above = higher;
        bool present[RADIX] = {0};
        for (int i = 0; i < count; i++) {
            int digit = rank_digit(scores[indices[i]], shift);
            weights[digit] += chances ? mass_of(chances[indices[i]]) : 1;
            present[digit] = true;
        }
        int chosen = -1;
        for (int digit = 0; digit < RADIX && (chosen < 0 || (double)above < limit); above += weights[digit++]) {
            if (present[digit]) {
                chosen = digit;
                higher = above;
            }
        }
        int left = 0;
        for (int i = 0; i < count; i++) {
            indices[left] = indices[i];
            left += rank_digit(scores[indices[i]], shift) == chosen;
        }
        count = left;
    }
    return scores[indices[0]];
}

/* Gathers the tokens at or above both `lowest` and the k-th highest score. */
static void gather_top(struct sampler *s, int k, float lowest)
{
    if (k > 0 && k <= s->chunk_count)
        lowest = MAX(lowest, lowest_kept(s->peaks, NULL, s->chunk_count, k, s->indices));
    gather(s, lowest);
    if (k > 0 && k < s->count)
        gather(s, lowest_kept(s->kept, NULL, s->count, k, s->indices));
}

static float logprob_of(float logit, float log_total, const struct sampler *s)
{
    return logit > -INFINITY ? logit - s->highest - log_total : -INFINITY;
}

static void list_top(struct sampler *s, int wanted, float log_total, struct token_logprob *top)
{
    gather_top(s, wanted, -INFINITY);
    int listed = 0;
    for (int i = 0; i < s->count; i++) {
        int place = listed;
        for (; place > 0 && s->kept[i] > s->scores[top[place - 1].token]; place--)
            if (place < wanted)
                top[place] = top[place - 1];
        if (place < wanted)
            top[place] = (struct token_logprob){s->tokens[i], logprob_of(s->kept[i], log_total, s)};
        listed = MIN(listed + 1, wanted);
    }
    for (; listed < wanted; listed++)
        top[listed].logprob = -INFINITY;
}

static float log_of_total(struct sampler *s)
{
    s->floats->exponentiate(s->chances, s->scores, s->highest, 1, s->vocabulary);
    uint64_t total = total_mass(s->chances, s->vocabulary);
    return total ? (float)exact_log((double)total / (double)(1LL << SAMPLE_MASS_BITS)) : 0;
}

static void apply_edits(struct sampler *s, const float *logits, const struct sample_request *request)
{
    memcpy(s->edited, logits, (size_t)s->vocabulary * sizeof(float));
    for (const struct logit_edit *edit = request->edits; edit != request->edits + request->edit_count; edit++) {
        float logit = logits[edit->token];
        s->edited[edit->token] = (logit > 0 ? logit / edit->repetition : logit * edit->repetition) + edit->add;
    }
    for (int first = 0; request->allowed && first < s->vocabulary; first += 32) {
        for (uint32_t banned = ~request->allowed[first / 32]; banned; banned &= banned - 1) {
            int token = first + __builtin_ctz(banned);
            if (token < s->vocabulary)
                s->edited[token] = -INFINITY;
        }
    }
    scan(s, s->edited);
}

static float noise_of(float uniform)
{
    return -(float)exact_log(-exact_log(uniform));
}

/* At least -log(-log(uniform)), from the exponent of 1 - uniform alone. */
static float noise_ceiling(float uniform)
{
    return (float)(127 - (int)(float_bits(1 - uniform) >> 23)) * 0.7f;
}

static int32_t draw(struct sampler *s, const struct sampling *sampling, int position)
{
    /* Further down than this a token has no mass, and no noise can lift it to the top. */
    const float reach = 28;
    float temperature = sampling->temperature;
    gather_top(s, sampling->top_k, MAX(s->highest - reach * temperature, -FLT_MAX));
    s->floats->exponentiate(s->chances, s->kept, s->highest, temperature, s->count);
    float lowest = -INFINITY, best = -INFINITY;
    if (sampling->top_p < 1)
        lowest = lowest_kept(s->kept, s->chances, s->count,
                             (double)sampling->top_p * (double)total_mass(s->chances, s->count), s->indices);
    int32_t winner = 0;
    for (int i = 0; i < s->count; i++) {
        if (s->kept[i] < lowest || s->chances[i] < MIN(sampling->min_p, 1))
            continue;
        float scaled = (s->kept[i] - s->highest) / temperature;
        float uniform = sample_uniform(sampling->seed, position, s->tokens[i]);
        if (scaled + noise_ceiling(uniform) < best)
            continue;
        float noisy = scaled + noise_of(uniform);
        if (noisy > best) {
            best = noisy;
            winner = s->tokens[i];
        }
    }
    return winner;
}

static bool draws(const struct sampler *s, const struct sampling *sampling)
{
    return sampling->temperature > 0 && isfinite(s->highest);
}

static int32_t choose(struct sampler *s, const struct sampling *sampling, int position)
{
    if (s->highest == -INFINITY)
        return 0;
    if (draws(s, sampling))
        return draw(s, sampling, position);
    gather(s, s->highest);
    return s->tokens[0];
}

/* A draw has left the candidates gathered. */
static void list_runners_up(struct sampler *s, const struct sample_request *request, int position,
                            struct sample_result *result)
{
    const struct sampling *sampling = &request->sampling;
    int last = request->runners_up - 1;
    float scores[MAX_RUNNERS_UP];
    for (int i = 0; i <= last; i++)
        scores[i] = -INFINITY, result->top[i] = result->chosen;
    if (!draws(s, sampling))
        gather_top(s, request->runners_up + 1, -FLT_MAX);
    for (int i = 0; i < s->count; i++) {
        float score = s->kept[i];
        if (draws(s, sampling)) {
            float uniform = sample_uniform(sampling->seed, position, s->tokens[i]);
            score = (score - s->highest) / sampling->temperature;
            score = score + noise_ceiling(uniform) < scores[last] ? -INFINITY : score + noise_of(uniform);
        }
        if (score <= scores[last] || s->tokens[i] == result->chosen.token)
            continue;
        int place = last;
        for (; place > 0 && score > scores[place - 1]; place--)
            scores[place] = scores[place - 1], result->top[place] = result->top[place - 1];
        scores[place] = score, result->top[place].token = s->tokens[i];
    }
}

struct sample_result sample(const struct float_kernels *floats, const float *logits, int vocabulary,
                            const struct sample_request *request, int position, void *scratch)
{
    struct sample_result result = {0};
    struct sampler raw = carve_sampler(&(struct carver){.base = scratch}, vocabulary);
    raw.floats = floats;
    scan(&raw, logits);
    float log_total = request->logprobs || request->top_logprobs ? log_of_total(&raw) : 0;
    if (request->top_logprobs)
        list_top(&raw, request->top_logprobs, log_total, result.top);
    struct sampler scored = raw;
    if (request->edit_count || request->allowed)
        apply_edits(&scored, logits, request);
    result.chosen.token = choose(&scored, &request->sampling, position);
    if (request->runners_up)
        list_runners_up(&scored, request, position, &result);
    if (request->logprobs)
        result.chosen.logprob = logprob_of(logits[result.chosen.token], log_total, &raw);
    return result;
}
