#version 450
// OP_ROUTE for one row. An expert's rank is the count of those before it, so even a row of NaNs chooses real experts.
#include "common.glsl"

ARGUMENTS(route_args);

shared uvec4 keys[MAX_EXPERTS / 4];
shared float chosen_weights[MAX_CHOSEN_EXPERTS];
shared int chosen_experts[MAX_CHOSEN_EXPERTS];

void main()
{
    int row = GROUP_ID.x, experts = args.logits.width;
    bool sigmoids = args.sigmoid_scoring != 0;
    float highest = -INFINITY, total = 0.0;
    for (int quad = THREAD; 4 * quad < experts; quad += THREADS) {
        uvec4 own = uvec4(~0u);
        [[unroll]] for (int i = 0; i < 4; i++) {
            int expert = 4 * quad + i;
            if (expert < experts) {
                float logit = get_one(args.logits, row, expert);
                highest = max(highest, logit);
                own[i] = rank_key((sigmoids ? sigmoid(logit) : logit) +
                                  (args.choice_bias != 0 ? Floats(args.choice_bias).at[expert] : 0.0));
            }
        }
        keys[quad] = own;
    }
    highest = workgroup_highest(highest);
    for (int expert = THREAD; expert < experts; expert += THREADS) {
        float logit = get_one(args.logits, row, expert), weight = sigmoids ? sigmoid(logit) : exp(logit - highest);
        uint key = keys[expert / 4][expert % 4];
        int rank = 0;
        for (int quad = 0; 4 * quad < experts; quad++) {
            uvec4 others = keys[quad];
            [[unroll]] for (int i = 0; i < 4; i++)
                rank += others[i] < key || (others[i] == key && 4 * quad + i < expert) ? 1 : 0;
        }
        if (rank < args.chosen)
            chosen_experts[rank] = expert, chosen_weights[rank] = weight;
        total += weight;
    }
    total = workgroup_sum(total);
    OutFloats weights = OutFloats(plus(args.weights, row * (args.chosen + 1) * 4));
    if (THREAD == args.chosen)
        weights.at[THREAD] =
            args.shared_gates != 0 ? sigmoid(Floats(args.shared_gates).at[row * args.logits.stride]) : 1.0;
    if (THREAD >= args.chosen)
        return;
    float chosen_total = 1e-20;
    for (int rank = 0; rank < args.chosen; rank++)
        chosen_total += chosen_weights[rank];
    float divisor = args.normalizes != 0 ? chosen_total : sigmoids ? 1.0 : total;
    float weight = chosen_weights[THREAD] * (args.scale / divisor);
    int expert = chosen_experts[THREAD];
    weights.at[THREAD] = args.expert_scales != 0 ? weight * Floats(args.expert_scales).at[expert] : weight;
    OutInts(args.choices).at[row * args.chosen + THREAD] = expert;
}
