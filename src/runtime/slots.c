/* Each device's memory: its scratch, and its share of every page, state and log row.
 *
 * A page is the shares of the KV pools in turn. A state is those of the recurrent pools, then the ring of window pages
 * (windows.h). Outside the devices, a slot is each device's share in turn: the cards' in the order of their layers,
 * and then the host's. */
#include <math.h>

#include "runtime/internal.h"

enum { REGION_ALIGNMENT = 1024 };

/* Adds up a device's pools of one kind. Given memory, it also tells each where its share is. */
static size_t lay_out_pools(const struct graph *graph, int device, enum pool_kind kind, uint8_t *base, size_t stride)
{
    size_t bytes = 0;
    for (int i = 0; i < graph->pool_count; i++) {
        struct state_pool *pool = graph->pools[i];
        if (pool->device != device || pool->kind != kind)
            continue;
        pool->base = base ? base + bytes : NULL;
        pool->stride = stride;
        bytes += pool->bytes;
    }
    return bytes;
}

static size_t lay_out_log(const struct graph *graph, int device, uint8_t *base, size_t stride)
{
    size_t bytes = 0;
    for (int i = 0; i < graph->pool_count; i++) {
        struct state_pool *pool = graph->pools[i];
        if (pool->device != device)
            continue;
        pool->log = base ? base + bytes : NULL;
        pool->log_stride = stride;
        bytes += pool->log_bytes;
    }
    return bytes;
}

static int longest_window(const struct graph *graph, int device)
{
    int window = 0;
    for (int i = 0; i < graph->pool_count; i++)
        if (graph->pools[i]->device == device && graph->pools[i]->kind == POOL_WINDOW_KV)
            window = MAX(window, graph->pools[i]->window);
    return window;
}

void slots_measure(struct runtime *runtime)
{
    const struct graph *graph = &runtime->graph;
    struct backend *backend = &runtime->backend;
    for (int i = 0; i < runtime->member_count; i++) {
        struct member *member = &runtime->members[i];
        member->slot_bytes[SLOT_PAGE] = lay_out_pools(graph, i, POOL_KV, NULL, 0);
        member->slot_bytes[SLOT_STATE] = windows_init(&member->windows, member->device, longest_window(graph, i),
                                                      lay_out_pools(graph, i, POOL_WINDOW_KV, NULL, 0),
                                                      lay_out_pools(graph, i, POOL_RECURRENT, NULL, 0));
        member->log_row_bytes = lay_out_log(graph, i, NULL, 0);
        backend->slot_bytes[SLOT_PAGE] += member->slot_bytes[SLOT_PAGE];
        backend->slot_bytes[SLOT_STATE] += member->slot_bytes[SLOT_STATE];
        backend->log_row_bytes += member->log_row_bytes;
        backend->has_windows |= member->windows.window > 0;
    }
    /* Windows replay from their own pages and need no log, but a size of 0 would say that they cannot replay. */
    backend->log_row_bytes = MAX(backend->log_row_bytes, backend->has_windows);
}

/* The engine plans one memory. A byte of a device's is worth at least this many of that, whatever it is spent on. */
static double worth(const struct backend *whole, const struct member *member)
{
    double least = INFINITY;
    for (int kind = 0; kind < 2; kind++)
        if (member->slot_bytes[kind])
            least = MIN(least, (double)whole->slot_bytes[kind] / (double)member->slot_bytes[kind]);
    return isinf(least) ? 1 : least;
}

/* Beside a GPU, half of main memory is left to the cache's second tier. */
size_t slots_free_bytes(struct backend *backend)
{
    const struct runtime *runtime = runtime_of(backend);
    double least = INFINITY;
    for (int i = 0; i < runtime->member_count; i++) {
        const struct member *member = &runtime->members[i];
        if (member->runs_ops)
            least = fmin(least, (double)member->device->ops->free_bytes(member->device) /
                                    (i == host_device(&runtime->graph) ? 2 : 1) * worth(backend, member));
    }
    return (size_t)least;
}

static size_t lay_out_scratch(struct device *device, const struct memory_plan *plan, uint8_t *base)
{
    struct scratch_plan *scratch = scratch_plan_new(device->graph);
    device->ops->plan_scratch(device, plan, scratch);
    return scratch_plan_finish(scratch, base);
}

size_t slots_scratch_bytes(struct backend *backend, const struct memory_plan *plan)
{
    const struct runtime *runtime = runtime_of(backend);
    double most = 0;
    for (const struct member *m = runtime->members; m < runtime->members + host_device(&runtime->graph); m++) {
        size_t bytes = lay_out_scratch(m->device, plan, NULL) + windows_spare_bytes(&m->windows, plan);
        most = fmax(most, (double)bytes * worth(backend, m));
    }
    return (size_t)most;
}

static bool reserve_member(struct member *member, const struct memory_plan *plan, struct error *err)
{
    struct device *device = member->device;
    size_t page_bytes = member->slot_bytes[SLOT_PAGE], state_bytes = member->slot_bytes[SLOT_STATE];
    size_t pages = lay_out_scratch(device, plan, NULL);
    size_t states = ROUND_UP(pages + (size_t)plan->pages * page_bytes, REGION_ALIGNMENT);
    size_t log = ROUND_UP(states + (size_t)plan->states * state_bytes + windows_spare_bytes(&member->windows, plan),
                          REGION_ALIGNMENT);
    device->plan = *plan;
    device->regions[REGION_PAGES] = (struct slot_region){pages, page_bytes};
    device->regions[REGION_STATES] = (struct slot_region){states, state_bytes};
    device->regions[REGION_LOG] = (struct slot_region){log, member->log_row_bytes};
    uint8_t *memory = device->ops->allocate(device, log + (size_t)plan->log_rows * member->log_row_bytes, pages, err);
    if (!memory)
        return false;
    lay_out_scratch(device, plan, memory);
    member->slots[SLOT_PAGE] = memory + pages;
    member->slots[SLOT_STATE] = memory + states;
    member->log = memory + log;
    lay_out_pools(device->graph, device->index, POOL_KV, memory + pages, page_bytes);
    lay_out_pools(device->graph, device->index, POOL_RECURRENT, memory + states, state_bytes);
    lay_out_pools(device->graph, device->index, POOL_WINDOW_KV, memory + states, member->windows.page_bytes);
    lay_out_log(device->graph, device->index, memory + log, member->log_row_bytes);
    windows_reserve(&member->windows, plan, memory + states);
    return !device->ops->prepare || device->ops->prepare(device, err);
}

bool slots_reserve(struct backend *backend, const struct memory_plan *plan, struct error *err)
{
    struct runtime *runtime = runtime_of(backend);
    for (int i = 0; i < runtime->member_count; i++) {
        if (!reserve_member(&runtime->members[i], plan, err)) {
            backend->device->plan = (struct memory_plan){0};
            return false;
        }
    }
    leaves_reserve(runtime, plan);
    return true;
}

/* With `outside`, that takes the place of the slot that is NO_STATE. */
static void move_slot(struct backend *backend, enum slot_kind kind, int to, int from, uint8_t *outside)
{
    const struct runtime *runtime = runtime_of(backend);
    size_t offset = 0;
    for (int i = 0, cards = host_device(&runtime->graph); i < runtime->member_count; i++) {
        const struct member *m = &runtime->members[i < cards ? (i + 1) % cards : i];
        size_t bytes = m->slot_bytes[kind];
        struct transfer transfer = {
            .to = to == NO_STATE ? outside + offset : m->slots[kind] + (size_t)to * bytes,
            .from = from == NO_STATE ? outside + offset : m->slots[kind] + (size_t)from * bytes,
            .bytes = bytes,
            .count = 1,
            .with_host = outside != NULL,
            .in_background = true,
        };
        if (bytes && to != from)
            m->device->ops->copy(m->device, transfer);
        offset += bytes;
    }
}

void slots_copy(struct backend *backend, enum slot_kind kind, int to, int from)
{
    move_slot(backend, kind, to, from, NULL);
}

void slots_start_read(struct backend *backend, enum slot_kind kind, int slot, void *bytes)
{
    move_slot(backend, kind, NO_STATE, slot, bytes);
}

void slots_start_write(struct backend *backend, enum slot_kind kind, int slot, const void *bytes)
{
    move_slot(backend, kind, slot, NO_STATE, (uint8_t *)bytes);
}

void slots_finish_copies(struct backend *backend)
{
    const struct runtime *runtime = runtime_of(backend);
    for (const struct member *m = runtime->members; m < runtime->members + runtime->member_count; m++)
        if (m->device->ops->finish_copies)
            m->device->ops->finish_copies(m->device);
}

void slots_read(struct backend *backend, enum slot_kind kind, int slot, void *bytes)
{
    slots_start_read(backend, kind, slot, bytes);
    slots_finish_copies(backend);
}

void slots_write(struct backend *backend, enum slot_kind kind, int slot, const void *bytes)
{
    slots_start_write(backend, kind, slot, bytes);
    slots_finish_copies(backend);
}

/* What one card pins is pinned for all. */
bool slots_pin(struct backend *backend, void *bytes, size_t size)
{
    return backend->device->ops->pin && backend->device->ops->pin(backend->device, bytes, size);
}

void slots_unpin(struct backend *backend, void *bytes)
{
    backend->device->ops->unpin(backend->device, bytes);
}
