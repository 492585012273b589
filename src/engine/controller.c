#include "engine/controller.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"

#define MIN_SPEED_UP 1.02 /* chances and costs are estimates, so a smaller gain may be a loss */
#define MIN_ROW_COST 0.001
#define LEARNING_RATE 0.3f
/* An initial cost is only a guess, but a GPU's is a close one. So this is for the CPU alone. */
#define FIRST_LEARNING_RATE 0.5f
#define FORGETTING_RATE 0.002f

/* A GPU's products take this many rows for the price of one. The next few cost more than leaves gain. */
enum { PADDED_ROWS = 8 };

static int size_class(int count)
{
    int index = 0;
    while (index + 1 < SIZE_CLASSES && count > 1 << index)
        index++;
    return index;
}

/* A GPU rounds a step up to a power of two rows. One sequence fills that with 7 drafts, so there a class ends at 7. */
static int row_class(const struct controller *controller, int rows)
{
    return size_class(rows + controller->gpu);
}

/* Deliberately low, since a cost is measured only when drafts are tried. */
static float initial_row_cost(const struct controller *controller, int decode_class)
{
    float alone = controller->gpu ? 0.01f : 0.1f;
    return alone / (1 + alone * (float)((1 << decode_class) - 1));
}

struct controller controller_for(bool gpu)
{
    struct controller controller = {.gpu = gpu};
    for (int decodes = 0; decodes < SIZE_CLASSES; decodes++)
        for (int rows = 0; rows < SIZE_CLASSES; rows++)
            controller.row_costs[decodes][rows] = initial_row_cost(&controller, decodes);
    return controller;
}

static double rows_cost(const struct controller *controller, int decodes, int rows)
{
    return (double)rows * controller->row_costs[size_class(decodes)][row_class(controller, rows)];
}

double controller_replay_cost(const struct controller *controller, int decodes, double tokens)
{
    return tokens * controller->replay_costs[size_class(decodes)];
}

static double drafting_cost(const struct draft_estimate *estimate, int count)
{
    return estimate->block_cost + count * estimate->token_cost;
}

double controller_speed_up(const struct controller *controller, const struct draft_estimate *estimate, int decodes)
{
    double best = 0, tokens = 1, chance = 1;
    for (int count = 1; count <= estimate->count; count++) {
        chance *= estimate->chances[count - 1];
        tokens += chance;
        double cost = rows_cost(controller, decodes, count * decodes) + drafting_cost(estimate, count) +
                      controller_replay_cost(controller, decodes, (tokens - 1) * decodes);
        best = MAX(best, tokens / (1 + cost));
    }
    return best;
}

static struct draft_estimate *likeliest(struct draft_estimate *estimates, int decodes, double *chance)
{
    struct draft_estimate *best = NULL;
    *chance = 0;
    for (struct draft_estimate *estimate = estimates; estimate < estimates + decodes; estimate++) {
        if (estimate->next_chance > *chance) {
            best = estimate;
            *chance = estimate->next_chance;
        }
    }
    return best;
}

/* Adds the likeliest leaf that there is room for, and returns whose it is. Or NULL. */
static struct draft_estimate *add_leaf(struct draft_estimate *estimates, int decodes, double *chance)
{
    struct draft_estimate *best = NULL;
    uint8_t *width = NULL;
    for (struct draft_estimate *estimate = estimates; estimate < estimates + decodes; estimate++) {
        int depths = estimate->taken + estimate->leaves < estimate->tree_rows ? estimate->taken : 0;
        double reached = 1;
        for (int depth = 0; depth < depths; reached *= estimate->chances[depth++]) {
            int rank = estimate->widths[depth];
            double own =
                rank < MAX_RUNNERS_UP ? reached * (1 - estimate->chances[depth]) * estimate->runners_up[rank] : -1;
            if (own >= 0 && (!best || own > *chance))
                best = estimate, width = &estimate->widths[depth], *chance = own;
        }
    }
    if (best)
        best->leaves++, ++*width;
    return best;
}

void controller_add_leaves(struct draft_estimate *estimates, int decodes, int leaves)
{
    for (double chance = 0; leaves > 0 && add_leaf(estimates, decodes, &chance);)
        leaves--;
}

static void drop_leaves(struct draft_estimate *estimates, int decodes)
{
    for (struct draft_estimate *estimate = estimates; estimate < estimates + decodes; estimate++) {
        memset(estimate->widths, 0, sizeof estimate->widths);
        estimate->leaves = 0;
    }
}

/* The drafts of a whole step, as they might be. */
struct option {
    int trunk_rows, leaves;
    double tokens, drafting, leaf_cost;
};

struct search {
    const struct controller *controller;
    struct draft_estimate *estimates;
    int decodes;
    double max_cost;
    struct option best;
    double best_speed, best_cost;
};

static void consider(struct search *s, struct option option)
{
    double cost = rows_cost(s->controller, s->decodes, option.trunk_rows + option.leaves) + option.leaf_cost;
    double replaying = controller_replay_cost(s->controller, s->decodes, option.tokens - s->decodes);
    double speed = option.tokens / (1 + cost + option.drafting + replaying);
    if (speed > s->best_speed && cost + option.drafting <= s->max_cost)
        s->best = option, s->best_speed = speed, s->best_cost = cost;
}

static void consider_leaves(struct search *s, struct option option, int most)
{
    double chance = 0;
    for (struct draft_estimate *estimate;
         option.leaves < most && (estimate = add_leaf(s->estimates, s->decodes, &chance));) {
        option.leaves++, option.tokens += chance, option.leaf_cost += estimate->leaf_cost;
        consider(s, option);
    }
    if (option.leaves)
        drop_leaves(s->estimates, s->decodes);
}

/* Adds draft tokens in order of their chance of acceptance, and at each length tries leaves likewise. Then it keeps
 * what gave the highest expected speed. */
double controller_choose(const struct controller *controller, struct draft_estimate *estimates, int decodes,
                         int max_rows, double max_cost)
{
    for (struct draft_estimate *estimate = estimates; estimate < estimates + decodes; estimate++) {
        estimate->taken = 0;
        estimate->next_chance = estimate->count ? estimate->chances[0] : 0;
    }
    drop_leaves(estimates, decodes);
    struct search s = {controller, estimates, decodes, max_cost, .best_speed = decodes * MIN_SPEED_UP};
    struct draft_estimate *order[MAX_STEP_DRAFTS];
    struct option chain = {.tokens = decodes};
    int tree_rows = isinf(max_cost) ? MIN(max_rows, PADDED_ROWS - decodes) : 0;
    double chance;
    for (struct draft_estimate *estimate;
         chain.trunk_rows < MIN(max_rows, MAX_STEP_DRAFTS) && (estimate = likeliest(estimates, decodes, &chance));) {
        order[chain.trunk_rows++] = estimate;
        estimate->taken++;
        estimate->next_chance = estimate->taken < estimate->count ? chance * estimate->chances[estimate->taken] : 0;
        chain.tokens += chance;
        chain.drafting = MAX(chain.drafting, drafting_cost(estimate, estimate->taken));
        consider(&s, chain);
        consider_leaves(&s, chain, MIN(controller->max_leaves, tree_rows - chain.trunk_rows));
    }
    while (chain.trunk_rows > s.best.trunk_rows)
        order[--chain.trunk_rows]->taken--;
    controller_add_leaves(estimates, decodes, s.best.leaves);
    return s.best_cost;
}

/* Or -1. Of two, the smaller. */
static int nearest_measured(const bool measured[SIZE_CLASSES], int index)
{
    int nearest = -1;
    for (int i = 0; i < SIZE_CLASSES; i++)
        if (measured[i] && (nearest < 0 || abs(i - index) < abs(nearest - index)))
            nearest = i;
    return nearest;
}

/* Only a step without drafts shows this cost alone. A replay is part of a row's work, which caps it against noise. */
static void learn_replay(struct controller *controller, int decodes, int replayed, double cost)
{
    float *known = &controller->replay_costs[size_class(decodes)];
    double measured = MAX(MIN((cost - 1) / replayed, rows_cost(controller, decodes, replayed) / replayed / 2), 0);
    *known += ((float)measured - *known) * LEARNING_RATE;
}

void controller_learn(struct controller *controller, int decodes, int replayed, int rows, double cost)
{
    float *row_costs = controller->row_costs[size_class(decodes)];
    if (replayed && !rows && cost > 0)
        learn_replay(controller, decodes, replayed, cost);
    cost -= controller_replay_cost(controller, decodes, replayed);
    /* On a GPU nearly every step drafts, and a class that once looked costly would never be measured again. */
    for (int i = 0; (!rows || controller->gpu) && i < SIZE_CLASSES; i++)
        row_costs[i] +=
            (MIN(initial_row_cost(controller, size_class(decodes)), row_costs[i]) - row_costs[i]) * FORGETTING_RATE;
    if (!rows)
        return;
    /* Caps the measurement against noise: a draft row costs little more than a decode row at worst. */
    float *known = &row_costs[row_class(controller, rows)];
    double measured = MIN(MIN((cost - 1) / rows, (controller->gpu ? 2 : 4) * (*known + 0.0025)), 1.25 / decodes);
    bool *classes = controller->measured[size_class(decodes)];
    float rate = !controller->gpu && nearest_measured(classes, 0) < 0 ? FIRST_LEARNING_RATE : LEARNING_RATE;
    *known = (float)MAX(*known + (measured - *known) * rate, MIN_ROW_COST);
    classes[row_class(controller, rows)] = true;
    for (int i = 0; i < SIZE_CLASSES; i++)
        row_costs[i] = row_costs[nearest_measured(classes, i)];
}
