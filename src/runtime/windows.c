#include "runtime/windows.h"

#include <assert.h>
#include <stdlib.h>

size_t windows_init(struct windows *windows, struct device *device, int window, size_t page_bytes,
                    size_t recurrent_bytes)
{
    if (!window)
        return recurrent_bytes;
    /* The pages that a window reaches back over, the row's own, and one more for drafts that cross into the next. */
    int ring_pages = DIVIDE_UP(window - 1, PAGE_TOKENS) + 2;
    *windows = (struct windows){
        .device = device,
        .window = window,
        .page_bytes = page_bytes,
        .ring_pages = ring_pages,
        .state_pages = (int)DIVIDE_UP(recurrent_bytes, page_bytes) + ring_pages,
    };
    return (size_t)windows->state_pages * page_bytes;
}

void windows_free(struct windows *windows)
{
    free(windows->tables);
}

size_t windows_spare_bytes(const struct windows *windows, const struct memory_plan *plan)
{
    return (size_t)(plan->max_rows / PAGE_TOKENS + 2 * plan->max_spans) * windows->page_bytes;
}

void windows_reserve(struct windows *windows, const struct memory_plan *plan, uint8_t *states)
{
    if (!windows->window)
        return;
    windows->states = states;
    windows->first_spare = plan->states * windows->state_pages;
    windows->table_pages = DIVIDE_UP(plan->context, PAGE_TOKENS);
    free(windows->tables);
    windows->tables = xcalloc((size_t)plan->max_spans * (size_t)windows->table_pages, sizeof *windows->tables);
}

static int32_t ring_page(const struct windows *windows, int slot, int page)
{
    return (slot + 1) * windows->state_pages - windows->ring_pages + page % windows->ring_pages;
}

static int32_t *table_of(const struct windows *windows, int span)
{
    return windows->tables + (size_t)span * (size_t)windows->table_pages;
}

static int last_page(const struct step_span *span)
{
    return (span->position + span->row_count - 1) / PAGE_TOKENS;
}

static bool writes_in_ring(const struct step_span *span)
{
    return span->state_in != NO_STATE && span->state_in == span->state_out &&
           last_page(span) <= span->position / PAGE_TOKENS + 1;
}

void windows_map(struct windows *windows, struct step *step)
{
    for (int i = 0, spare = windows->first_spare; windows->window && i < step->span_count; i++) {
        struct step_span *span = &step->spans[i];
        assert(span->state_in != NO_STATE || span->position == 0);
        int32_t *table = table_of(windows, i);
        int own = span->position / PAGE_TOKENS;
        for (int page = window_first_page(windows->window, own); page < own; page++)
            table[page] =
                i < first_leaf(step) ? ring_page(windows, span->state_in, page) : table_of(windows, span->trunk)[page];
        for (int page = own; page <= last_page(span); page++)
            table[page] = writes_in_ring(span) ? ring_page(windows, span->state_in, page) : spare++;
        span->window_pages = table;
    }
}

static void copy_page(const struct windows *windows, int32_t to, int32_t from)
{
    size_t bytes = windows->page_bytes;
    if (to != from)
        windows->device->ops->copy(windows->device,
                                   (struct transfer){windows->states + (size_t)to * bytes,
                                                     windows->states + (size_t)from * bytes, bytes, .count = 1});
}

void windows_before_step(struct windows *windows, struct step *step)
{
    windows_map(windows, step);
    for (int i = 0; windows->window && i < first_leaf(step); i++) {
        const struct step_span *span = &step->spans[i];
        int own = span->position / PAGE_TOKENS;
        if (span->position % PAGE_TOKENS)
            copy_page(windows, table_of(windows, i)[own], ring_page(windows, span->state_in, own));
    }
}

/* Gives a slot the window of the row at `next`, and the pages from there to `last`. */
static void save_window(const struct windows *windows, const int32_t *table, int slot, int next, int last)
{
    int first = window_first_page(windows->window, next / PAGE_TOKENS);
    assert(last - first < windows->ring_pages);
    for (int page = first; page <= last; page++)
        copy_page(windows, ring_page(windows, slot, page), table[page]);
}

/* Saves go in the order of their rows. One into `state_in` then replaces only pages that no later one needs. */
void windows_after_step(const struct windows *windows, const struct step *step)
{
    const struct step_row *row = step->rows;
    for (int i = 0; windows->window && i < step->span_count; i++) {
        const struct step_span *span = &step->spans[i];
        for (int position = span->position, end = position + span->row_count; position < end; position++, row++) {
            if (row->checkpoint != NO_STATE)
                save_window(windows, table_of(windows, i), row->checkpoint, position + 1, position / PAGE_TOKENS);
            /* The state takes the drafts' keys too, so replaying them is only a matter of counting them. */
            bool commits = row->role != ROW_DRAFT && (position + 1 == end || row[1].role == ROW_DRAFT);
            if (commits && span->state_out != NO_STATE)
                save_window(windows, table_of(windows, i), span->state_out, position + 1, last_page(span));
        }
    }
}

void windows_keep_leaf(const struct windows *windows, const struct step *step, int span)
{
    const struct step_span *leaf = &step->spans[span];
    int own = leaf->position / PAGE_TOKENS;
    if (windows->window)
        copy_page(windows, ring_page(windows, leaf->state_in, own), table_of(windows, span)[own]);
}
