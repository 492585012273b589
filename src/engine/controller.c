#include "engine/controller.h"

#include "base/alloc.h"

#define MIN_SPEED_UP 1.02 /* chances and costs are estimates, so a smaller gain may be a loss */
#define MIN_ROW_COST 0.001
#define LEARNING_RATE 0.3f
#define FORGETTING_RATE 0.002f

static int size_class(int count)
{
    int index = 0;
    while (index + 1 < SIZE_CLASSES && count > 1 << index)
        index++;
    return index;
}

/* Hopeful, since only rows that are tried are measured. */
static float first_guess(const struct controller *controller, int stream_class)
{
    float alone = controller->gpu ? 0.01f : 0.1f;
    return alone / (1 + alone * (float)((1 << stream_class) - 1));
}

struct controller controller_for(bool gpu)
{
    struct controller controller = {.gpu = gpu};
    for (int streams = 0; streams < SIZE_CLASSES; streams++)
        for (int rows = 0; rows < SIZE_CLASSES; rows++)
            controller.row_costs[streams][rows] = first_guess(&controller, streams);
    return controller;
}

static double rows_cost(const struct controller *controller, int streams, int rows)
{
    return (double)rows * controller->row_costs[size_class(streams)][size_class(rows)];
}

static double guessing_cost(const struct offer *offer, int count)
{
    return offer->block_cost + count * offer->guess_cost;
}

double controller_worth(const struct controller *controller, const struct offer *offer, int streams)
{
    double best = 0, tokens = 1, chance = 1;
    for (int count = 1; count <= offer->count; count++) {
        chance *= offer->chances[count - 1];
        tokens += chance;
        double cost = rows_cost(controller, streams, count * streams) + guessing_cost(offer, count);
        best = MAX(best, tokens / (1 + cost));
    }
    return best;
}

static struct offer *likeliest(struct offer *offers, int streams, double *chance)
{
    struct offer *best = NULL;
    *chance = 0;
    for (struct offer *offer = offers; offer < offers + streams; offer++) {
        if (offer->next_chance > *chance) {
            best = offer;
            *chance = offer->next_chance;
        }
    }
    return best;
}

/* Takes guesses from the likeliest down, and then goes back to where the speed was highest. */
double controller_choose(const struct controller *controller, struct offer *offers, int streams, int max_rows,
                         double max_cost)
{
    for (struct offer *offer = offers; offer < offers + streams; offer++) {
        offer->taken = 0;
        offer->next_chance = offer->count ? offer->chances[0] : 0;
    }
    struct offer *order[MAX_STEP_DRAFTS];
    double tokens = streams, guessing = 0, best_speed = streams * MIN_SPEED_UP, best_cost = 0, chance;
    int rows = 0, best_rows = 0;
    for (struct offer *offer; rows < MIN(max_rows, MAX_STEP_DRAFTS) && (offer = likeliest(offers, streams, &chance));) {
        order[rows++] = offer;
        offer->taken++;
        offer->next_chance = offer->taken < offer->count ? chance * offer->chances[offer->taken] : 0;
        tokens += chance;
        guessing = MAX(guessing, guessing_cost(offer, offer->taken));
        double cost = rows_cost(controller, streams, rows), speed = tokens / (1 + cost + guessing);
        if (speed > best_speed && cost + guessing <= max_cost) {
            best_speed = speed;
            best_rows = rows;
            best_cost = cost;
        }
    }
    while (rows > best_rows)
        order[--rows]->taken--;
    return best_cost;
}

void controller_learn(struct controller *controller, int streams, int rows, double cost)
{
    float *row_costs = controller->row_costs[size_class(streams)];
    if (!rows) {
        for (int i = 0; i < SIZE_CLASSES; i++)
            row_costs[i] +=
                (MIN(first_guess(controller, size_class(streams)), row_costs[i]) - row_costs[i]) * FORGETTING_RATE;
        return;
    }
    /* A step can be slow for reasons of its own, but a draft row never costs more than a stream. */
    float *known = &row_costs[size_class(rows)];
    double measured = MIN(MIN((cost - 1) / rows, 4 * *known + 0.01), 1.25 / streams);
    *known = (float)MAX(*known + (measured - *known) * LEARNING_RATE, MIN_ROW_COST);
    int *largest = &controller->largest_tried[size_class(streams)];
    *largest = MAX(*largest, size_class(rows));
    for (int i = *largest + 1; i < SIZE_CLASSES; i++)
        row_costs[i] = row_costs[*largest];
}
