#include "engine/controller.h"

#include <stdlib.h>

#include "base/alloc.h"

#define MIN_SPEED_UP 1.02 /* chances and costs are estimates, so a smaller gain may be a loss */
#define MIN_ROW_COST 0.001
#define LEARNING_RATE 0.3f
/* An initial cost is only a guess. But a GPU's first step of a shape is slow, so this is for the CPU alone. */
#define FIRST_LEARNING_RATE 0.5f
#define FORGETTING_RATE 0.002f

static int size_class(int count)
{
    int index = 0;
    while (index + 1 < SIZE_CLASSES && count > 1 << index)
        index++;
    return index;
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
    return (double)rows * controller->row_costs[size_class(decodes)][size_class(rows)];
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

/* Adds draft tokens in order of their chance of acceptance, then keeps as many as gave the highest expected speed. */
double controller_choose(const struct controller *controller, struct draft_estimate *estimates, int decodes,
                         int max_rows, double max_cost)
{
    for (struct draft_estimate *estimate = estimates; estimate < estimates + decodes; estimate++) {
        estimate->taken = 0;
        estimate->next_chance = estimate->count ? estimate->chances[0] : 0;
    }
    struct draft_estimate *order[MAX_STEP_DRAFTS];
    double tokens = decodes, drafting = 0, best_speed = decodes * MIN_SPEED_UP, best_cost = 0, chance;
    int rows = 0, best_rows = 0;
    for (struct draft_estimate *estimate;
         rows < MIN(max_rows, MAX_STEP_DRAFTS) && (estimate = likeliest(estimates, decodes, &chance));) {
        order[rows++] = estimate;
        estimate->taken++;
        estimate->next_chance = estimate->taken < estimate->count ? chance * estimate->chances[estimate->taken] : 0;
        tokens += chance;
        drafting = MAX(drafting, drafting_cost(estimate, estimate->taken));
        double cost = rows_cost(controller, decodes, rows);
        double speed = tokens / (1 + cost + drafting + controller_replay_cost(controller, decodes, tokens - decodes));
        if (speed > best_speed && cost + drafting <= max_cost) {
            best_speed = speed;
            best_rows = rows;
            best_cost = cost;
        }
    }
    while (rows > best_rows)
        order[--rows]->taken--;
    return best_cost;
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
    if (!rows) {
        for (int i = 0; i < SIZE_CLASSES; i++)
            row_costs[i] +=
                (MIN(initial_row_cost(controller, size_class(decodes)), row_costs[i]) - row_costs[i]) * FORGETTING_RATE;
        return;
    }
    /* Caps the measurement against noise: a draft row costs little more than a decode row at worst. */
    float *known = &row_costs[size_class(rows)];
    double measured = MIN(MIN((cost - 1) / rows, 4 * *known + 0.01), 1.25 / decodes);
    bool *classes = controller->measured[size_class(decodes)];
    float rate = !controller->gpu && nearest_measured(classes, 0) < 0 ? FIRST_LEARNING_RATE : LEARNING_RATE;
    *known = (float)MAX(*known + (measured - *known) * rate, MIN_ROW_COST);
    classes[size_class(rows)] = true;
    for (int i = 0; i < SIZE_CLASSES; i++)
        row_costs[i] = row_costs[nearest_measured(classes, i)];
}
