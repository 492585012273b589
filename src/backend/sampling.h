/* Sampling, as every back end does it. No part depends on an order of summation or of search.
 *
 *  1. score = logit, then each edit, then minus infinity where `allowed` has a clear bit. NaN counts as minus infinity.
 *  2. At temperature 0 the highest score wins. Ties, here and below, go to the lowest id.
 *  3. Otherwise scaled = (score - highest) / temperature, and a token's mass is the integer
 *     exp(scaled) * 2^SAMPLE_MASS_BITS. Filters keep whole runs of equal scores, in this order:
 *     top-k keeps scores at or above the k-th highest; top-p keeps a token while the mass of the strictly higher
 *     ones is under top_p of what top-k kept; min-p keeps exp(scaled) >= min_p. The highest is always kept.
 *  4. The kept token with the highest scaled - log(-log(sample_uniform(seed, position, token))) wins.
 *
 * Runners-up are the other tokens in the order of step 2 or 4, of those with any mass that top-k keeps. Where there are
 * too few, the winner stands in.
 *
 * Log-probabilities are those of the model's own logits, before step 1, with masses summed as integers too. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* For functions that the host and GPU kernels share. */
#ifdef __CUDACC__
#define SHARED_INLINE __host__ __device__ static inline
#else
#define SHARED_INLINE static inline
#endif

enum { SAMPLE_MASS_BITS = 40, MAX_TOP_LOGPROBS = 20, MAX_RUNNERS_UP = 3 };

struct sampling {
    float temperature;
    int top_k;   /* 0 is off */
    float top_p; /* 1 is off */
    float min_p; /* 0 is off */
    uint64_t seed;
};

/* Penalties and biases: score = (logit > 0 ? logit / repetition : logit * repetition) + add. */
struct logit_edit {
    int32_t token;
    float repetition, add;
};

struct sample_request {
    struct sampling sampling;
    const struct logit_edit *edits; /* a token appears at most once; in any order */
    int edit_count;
    const uint32_t *allowed; /* NULL, or bit (token % 32) of word (token / 32) over the whole vocabulary */
    bool logprobs;
    int top_logprobs; /* up to MAX_TOP_LOGPROBS */
    int runners_up;   /* the tokens that `top` is to get, in place of log-probabilities, if the back end takes leaves */
};

struct token_logprob {
    int32_t token;
    float logprob;
};

struct sample_result {
    struct token_logprob chosen;                /* its logprob is 0 unless asked for */
    struct token_logprob top[MAX_TOP_LOGPROBS]; /* the likeliest first */
};

SHARED_INLINE uint64_t sample_mix(uint64_t x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

/* Strictly between 0 and 1. `position` is that of the row whose logits are sampled. */
SHARED_INLINE float sample_uniform(uint64_t seed, int position, int32_t token)
{
    uint64_t place = (uint64_t)(uint32_t)position << 32 | (uint32_t)token;
    uint64_t bits = sample_mix(sample_mix(seed + 0x9e3779b97f4a7c15u) ^ place);
    return ((float)(uint32_t)(bits >> 41) + 0.5f) * 0x1p-23f;
}
