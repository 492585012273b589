#include "backend/cpu/panel_packing.h"

#include <stdlib.h>

#include "backend/panel_format.h"
#include "base/alloc.h"

struct panel_packing panel_packing_start(const struct matrix_source *source, int stack)
{
    struct panel_packing packing = {source, stack, .sizes = panel_stack_plan(source, stack)};
    packing.total = stack * packing.sizes.panel_count;
    packing.row_scales = xcalloc((size_t)packing.total * PANEL, sizeof(float));
    packing.biases = xcalloc((size_t)packing.total * PANEL, sizeof(float));
    return packing;
}

void panel_packing_free(struct panel_packing *packing)
{
    free(packing->row_scales);
    free(packing->biases);
}

struct stretch {
    const struct panel_packing *packing;
    uint8_t *staging;
};

static void pack_panel(void *context, int task, int thread)
{
    (void)thread;
    const struct stretch *stretch = context;
    const struct panel_packing *p = stretch->packing;
    size_t lane = (size_t)(p->packed + task) * PANEL;
    panel_stack_pack(p->source, p->stack, p->packed + task, stretch->staging + (size_t)task * p->sizes.panel_bytes,
                     p->row_scales + lane, p->biases + lane);
}

static int packed_rows(const struct panel_packing *p)
{
    return p->packed / p->sizes.panel_count * (p->source->rows / p->stack) + p->packed % p->sizes.panel_count * PANEL;
}

// NOLINTNEXTLINE(readability-non-const-parameter): the tasks write it
void panel_packing_next(struct panel_packing *packing, int count, uint8_t *staging, struct pool *pool)
{
    int first_row = packed_rows(packing);
    pool_for(pool, count, pack_panel, &(struct stretch){packing, staging});
    packing->packed += count;
    if (packing->source->release_rows)
        packing->source->release_rows(packing->source, first_row, packed_rows(packing) - first_row);
}
