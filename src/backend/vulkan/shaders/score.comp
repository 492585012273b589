#version 450
// Step 1 of backend/sampling.h, for one chunk of the vocabulary. The peaks then show which few chunks matter.
#include "common.glsl"
#include "scores.glsl"

struct logit_edit {
    int token;
    float repetition, add;
};
INPUTS(Edits, logit_edit, 4);

shared float scores[SCORE_CHUNK];

void main()
{
    output_entry request = Outputs(args.outputs).at[OUTPUT];
    int first = GROUP_ID.x * SCORE_CHUNK, token = first + THREAD;
    OutFloats logits = OutFloats(output_row(args.logits.at));
    float logit = -INFINITY;
    if (token < VOCABULARY) {
        logit = logits.at[token];
        if (args.softcap != 0.0)
            logits.at[token] = logit = 2.0 * args.softcap * sigmoid(logit * (2.0 / args.softcap)) - args.softcap;
    }
    scores[THREAD] = logit;
    float peak = workgroup_highest(ordinary(logit));
    for (int i = THREAD; i < request.edit_count; i += THREADS) {
        logit_edit edit = Edits(request.edits).at[i];
        if (uint(edit.token - first) < SCORE_CHUNK) {
            float old = scores[edit.token - first];
            scores[edit.token - first] = (old > 0.0 ? old / edit.repetition : old * edit.repetition) + edit.add;
        }
    }
    barrier();
    float score = -INFINITY;
    if (token < VOCABULARY) {
        if (request.allowed == 0 || (Ints(request.allowed).at[token >> 5] >> (token & 31) & 1) != 0)
            score = ordinary(scores[THREAD]);
        OutFloats(output_row(args.scores)).at[token] = score;
    }
    score = workgroup_highest(score);
    if (THREAD == 0) {
        OutFloats(output_peaks(false)).at[GROUP_ID.x] = peak;
        OutFloats(output_peaks(true)).at[GROUP_ID.x] = score;
    }
}
