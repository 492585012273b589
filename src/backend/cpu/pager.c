#include "backend/cpu/pager.h"

#include <stdlib.h>
#include <sys/queue.h>

#include "base/alloc.h"
#include "base/system.h"

enum { TASK_ROWS = 8 * PANEL };

struct paged_expert {
    struct paged_stack *stack;
    bool resident;
    TAILQ_ENTRY(paged_expert) by_age;
};

struct paged_stack {
    struct paged_stack *next;
    struct packed_matrix matrix;
    struct matrix_source source;
    size_t expert_bytes, bytes;
    struct paged_expert experts[];
};

struct fetch {
    const struct paged_stack *stack;
    int first_row, rows;
};

struct pager {
    struct paged_stack *stacks;
    TAILQ_HEAD(, paged_expert) resident; /* the oldest first */
    size_t room, least_room, used;
    struct fetch *fetches;
    size_t fetch_count, fetch_capacity;
};

bool pager_add(struct pager **pager, struct packed_matrix *matrix, const struct matrix_source *source, int stack,
               size_t more_room, struct error *err)
{
    if (!*pager) {
        *pager = xcalloc(1, sizeof **pager);
        TAILQ_INIT(&(*pager)->resident);
    }
    *matrix = packed_matrix_plan(source, stack);
    size_t expert_bytes = (size_t)matrix->panel_count * matrix->panel_bytes, bytes = (size_t)stack * expert_bytes;
    if (!(matrix->panels = system_reserve(bytes, "experts", err)))
        return false;
    if (source->row_scales)
        matrix->row_scales = xcalloc((size_t)stack * (size_t)matrix->panel_count, PANEL * sizeof(float));
    struct paged_stack *paged = matrix->paged = xcalloc(1, sizeof *paged + (size_t)stack * sizeof *paged->experts);
    *paged = (struct paged_stack){(*pager)->stacks, *matrix, *source, expert_bytes, bytes};
    for (int i = 0; i < stack; i++)
        paged->experts[i].stack = paged;
    (*pager)->stacks = paged;
    (*pager)->room += more_room;
    (*pager)->least_room = MAX((*pager)->least_room, 2 * bytes);
    return true;
}

void pager_want(struct pager *pager, const struct packed_matrix *matrix, int expert)
{
    struct paged_stack *stack = matrix->paged;
    if (!stack)
        return;
    struct paged_expert *wanted = &stack->experts[expert];
    if (wanted->resident) {
        TAILQ_REMOVE(&pager->resident, wanted, by_age);
    } else {
        wanted->resident = true;
        pager->used += stack->expert_bytes;
        for (int row = 0; row < matrix->rows; row += TASK_ROWS) {
            pager->fetches =
                xgrow(pager->fetches, &pager->fetch_capacity, pager->fetch_count + 1, sizeof *pager->fetches);
            pager->fetches[pager->fetch_count++] =
                (struct fetch){stack, expert * matrix->rows + row, MIN(TASK_ROWS, matrix->rows - row)};
        }
    }
    TAILQ_INSERT_TAIL(&pager->resident, wanted, by_age);
}

static void drop_oldest(struct pager *pager)
{
    struct paged_expert *oldest = TAILQ_FIRST(&pager->resident);
    const struct paged_stack *stack = oldest->stack;
    TAILQ_REMOVE(&pager->resident, oldest, by_age);
    oldest->resident = false;
    pager->used -= stack->expert_bytes;
    system_discard(stack->matrix.panels + (size_t)(oldest - stack->experts) * stack->expert_bytes, stack->expert_bytes);
}

static void fetch_task(void *context, int task, int thread)
{
    (void)thread;
    const struct fetch *fetch = (const struct fetch *)context + task;
    packed_matrix_fill(&fetch->stack->matrix, &fetch->stack->source, fetch->first_row, fetch->rows);
}

void pager_fetch(struct pager *pager, struct pool *pool)
{
    if (!pager || !pager->fetch_count)
        return;
    while (pager->used > MAX(pager->room, pager->least_room))
        drop_oldest(pager);
    pool_for(pool, (int)pager->fetch_count, fetch_task, pager->fetches);
    pager->fetch_count = 0;
}

size_t pager_unused_bytes(const struct pager *pager)
{
    return pager ? MAX(pager->room, pager->least_room) - pager->used : 0;
}

void pager_free(struct pager *pager)
{
    if (!pager)
        return;
    for (struct paged_stack *stack = pager->stacks, *next; stack; stack = next) {
        next = stack->next;
        system_free(stack->matrix.panels, stack->bytes);
        free(stack->matrix.row_scales);
        free(stack);
    }
    free(pager->fetches);
    free(pager);
}
