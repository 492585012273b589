#include "model/block_drafting.h"

#include <math.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/half.h"

static float pair_score(const struct block_drafting *blocks, const float *summary, int32_t previous, int32_t token)
{
    size_t rank = (size_t)blocks->rank;
    float score = 0;
    for (size_t i = 0; i < rank; i++)
        score += bf16_to_float(blocks->predecessors[(size_t)previous * rank + i]) * summary[i] *
                 bf16_to_float(blocks->successors[(size_t)token * rank + i]);
    return score;
}

static int by_falling_score(const void *a, const void *b)
{
    const struct token_logprob *x = a, *y = b;
    return x->logprob == y->logprob ? x->token - y->token : x->logprob < y->logprob ? 1 : -1;
}

/* How many of the sorted candidates pass top-k and top-p. */
static int count_kept(const struct token_logprob *sorted, int count, const struct sampling *sampling)
{
    float masses[MAX_TOP_LOGPROBS], total = 0, above = 0;
    count = sampling->top_k ? MIN(count, sampling->top_k) : count;
    for (int i = 0; i < count; i++)
        total += masses[i] = expf((sorted[i].logprob - sorted[0].logprob) / sampling->temperature);
    int kept = 0;
    while (kept < count && above < sampling->top_p * total)
        above += masses[kept++];
    return kept;
}

int32_t block_drafting_pick(const struct block_drafting *blocks, const struct step_output *output, int32_t previous,
                            const struct sampling *sampling, int position)
{
    struct token_logprob scored[MAX_TOP_LOGPROBS];
    int count = 0;
    for (const struct token_logprob *top = output->result.top; top < output->result.top + blocks->candidates; top++) {
        float score =
            isfinite(top->logprob) ? top->logprob + pair_score(blocks, output->hidden, previous, top->token) : NAN;
        if (isfinite(score))
            scored[count++] = (struct token_logprob){top->token, score};
    }
    if (!count)
        return previous;
    qsort(scored, (size_t)count, sizeof *scored, by_falling_score);

    struct token_logprob best = {scored[0].token, -INFINITY};
    for (int i = 0, kept = sampling->temperature > 0 ? count_kept(scored, count, sampling) : 0; i < kept; i++) {
        float noise = -logf(-logf(sample_uniform(sampling->seed, position - 1, scored[i].token)));
        float drawn = (scored[i].logprob - scored[0].logprob) / sampling->temperature + noise;
        if (drawn > best.logprob)
            best = (struct token_logprob){scored[i].token, drawn};
    }
    return best.token;
}

void block_drafting_free(struct block_drafting *blocks)
{
    if (!blocks)
        return;
    free(blocks->predecessors);
    free(blocks->successors);
    free(blocks);
}
