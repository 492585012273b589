/* The leaves of draft trees (backend/step.h). A leaf has the position of one of its trunk's rows, so it needs a page of
 * its own for its keys, and a log row. Those are the last of the plan's. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/internal.h"

/* An indexer's groups of keys and the hashes of n-grams are kept for one line of tokens. */
bool leaves_can_run(const struct runtime *runtime)
{
    for (const struct op *op = runtime->graph.ops; op < runtime->graph.ops + runtime->graph.op_count; op++)
        if (!runtime->members[op->device].device->can.leaves || op->kind == OP_SELECT_KEYS || op->kind == OP_NGRAMS)
            return false;
    return true;
}

static size_t table_pages(const struct memory_plan *plan)
{
    return (size_t)DIVIDE_UP(plan->context, PAGE_TOKENS);
}

void leaves_reserve(struct runtime *runtime, const struct memory_plan *plan)
{
    free(runtime->leaf_tables);
    runtime->leaf_tables = xcalloc((size_t)plan->leaves * table_pages(plan), sizeof *runtime->leaf_tables);
}

void leaves_map(struct runtime *runtime, struct step *step)
{
    const struct memory_plan *plan = &runtime->backend.device->plan;
    assert(step->leaf_count <= plan->leaves);
    for (int i = 0; i < step->leaf_count; i++) {
        struct step_span *leaf = &step->spans[first_leaf(step) + i];
        const struct step_span *trunk = &step->spans[leaf->trunk];
        int own = leaf->position / PAGE_TOKENS, end = trunk->position + trunk->row_count;
        int32_t *table = runtime->leaf_tables + (size_t)i * table_pages(plan);
        memcpy(table, trunk->pages, (size_t)own * sizeof *table);
        table[own] = plan->pages - 1 - i;
        leaf->pages = table;
        leaf->state_in = trunk->state_out, leaf->state_out = NO_STATE;
        if (!trunk->record_count)
            continue;
        leaf->replay = trunk->record, leaf->replay_count = leaf->position - (end - trunk->record_count);
        leaf->record = plan->log_rows - 1 - i, leaf->record_count = 1;
    }
}

void leaves_keep(struct backend *backend, const struct step *step, int span)
{
    const struct runtime *runtime = runtime_of(backend);
    const struct step_span *leaf = &step->spans[span];
    int own = leaf->position / PAGE_TOKENS;
    slots_copy(backend, SLOT_PAGE, step->spans[leaf->trunk].pages[own], leaf->pages[own]);
    for (const struct member *m = runtime->members; m < runtime->members + runtime->member_count; m++) {
        windows_keep_leaf(&m->windows, step, span);
        size_t bytes = m->log_row_bytes;
        if (leaf->record_count && bytes)
            m->device->ops->copy(m->device,
                                 (struct transfer){m->log + (size_t)(leaf->replay + leaf->replay_count) * bytes,
                                                   m->log + (size_t)leaf->record * bytes, bytes, .count = 1});
    }
}
