#include "engine/pacer.h"

#include <math.h>

#include "base/alloc.h"

#define STREAM_SLOWDOWN 3.2  /* a stream's gap beside a prompt, in gaps of its own */
#define GPU_STREAM_GAP 0.040 /* a GPU needs hundreds of rows to be busy, and no reader notices this gap */
#define PROMPT_SECONDS 1.0
#define IDLE_SECONDS 0.1
#define STRETCH_TO_END_A_PROMPT 1.5 /* a short last step would read all the weights again for few rows */
#define ROWS_BESIDE_NEW_STATE 0.4   /* first writing a state's memory can take as long as a plain step */

enum { PROBES = 2, STEPS_BETWEEN_PROBES = 32 };

struct pacer pacer_for(const struct model *model)
{
    /* A first guess from the sizes of weights and keys. What it misses, the measured cost of work makes up. */
    double key_bytes = (double)model->backend->slot_bytes[SLOT_PAGE] / PAGE_TOKENS;
    return (struct pacer){
        .min_stream_gap = model->backend->host_memory ? 0 : GPU_STREAM_GAP,
        .new_states_are_slow = model->backend->host_memory,
        .doubling_depth = MAX((double)model->parameters / (4 * key_bytes), 1024),
    };
}

int pacer_min_rows(enum pace pace)
{
    static const int rows[] = {[PACE_STREAMS] = 1, [PACE_PROMPTS] = 128, [PACE_IDLE] = 8};
    return rows[pace];
}

static double budget(const struct pacer *pacer, enum pace pace)
{
    if (pace != PACE_STREAMS)
        return pace == PACE_IDLE ? IDLE_SECONDS : PROMPT_SECONDS;
    return MAX(STREAM_SLOWDOWN * pacer->decode_seconds, pacer->min_stream_gap);
}

bool pacer_wants_probe(struct pacer *pacer, double load)
{
    if (4 * fabs(load - pacer->decode_load) > pacer->decode_load) {
        pacer->decode_load = load;
        pacer->decode_seconds = INFINITY;
        pacer->probes_due = PROBES;
    }
    return pacer->probes_due || pacer->steps_since_probe >= STEPS_BETWEEN_PROBES;
}

double pacer_allowance(const struct pacer *pacer, enum pace pace, double spent)
{
    double cost = pacer->seconds_per_work[pace] ? pacer->seconds_per_work[pace] : pacer->seconds_per_work[PACE_PROMPTS];
    double seconds = budget(pacer, pace);
    if (pace == PACE_STREAMS)
        seconds = MAX(seconds - spent, seconds / 8);
    return cost ? seconds / cost : 1;
}

int pacer_prompt_rows(const struct pacer *pacer, enum pace pace, double work, struct paced_prompt prompt)
{
    double rows = work / pacer_row_work(pacer, prompt.position);
    if (pace == PACE_STREAMS && pacer->new_states_are_slow && rows >= prompt.rows_to_new_state)
        rows *= ROWS_BESIDE_NEW_STATE;
    if (pace == PACE_PROMPTS && prompt.rows_left <= MIN(rows * STRETCH_TO_END_A_PROMPT, prompt.most_rows))
        return prompt.rows_left;
    int possible = MIN(prompt.rows_left, prompt.most_rows);
    return (int)MAX(MIN(MAX(rows, prompt.least_rows), possible), 0);
}

/* Steps are slow now and then for reasons of their own, but never fast by chance. */
static void learn_decode(struct pacer *pacer, double seconds)
{
    double known = pacer->decode_seconds;
    if (pacer->probes_due) {
        pacer->probes_due--;
        pacer->decode_seconds = MIN(known, seconds);
    } else {
        pacer->decode_seconds += (MIN(seconds, 2 * known) - known) * (seconds < known ? 0.5 : 0.2);
    }
    pacer->steps_since_probe = 0;
}

void pacer_learn(struct pacer *pacer, struct paced_step step, double seconds)
{
    pacer->steps_since_probe += step.pace == PACE_STREAMS;
    if (!step.work && !step.drafts)
        learn_decode(pacer, seconds);
    if (!step.work)
        return;
    /* The step's fixed part is charged to its work. So a larger step costs less than this predicts, and steps grow to
     * their budget from below. But a short prompt, which bears that part alone, says little about a long one. */
    double cost = seconds / step.work, *known = &pacer->seconds_per_work[step.pace];
    if (!*known)
        *known = cost;
    else if (step.full || cost < *known || seconds > budget(pacer, step.pace))
        *known = sqrt(*known * cost);
}
