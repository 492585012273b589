/* host_tier [OPTIONS] MODEL
 *
 * Times the copies of pages and states between a GPU and the prefix cache's host tier, in GB/s. Beside each is the
 * same copy with pageable memory, awaited slot by slot. A first save also pays for fresh memory. */
#include <stdio.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/system.h"
#include "cache/host_slots.h"
#include "cli/command.h"

enum { BYTES = 1 << 30 }; /* of each kind */
enum pass { FIRST_SAVE, SAVE, LOAD, PASSES };

static double rate(const struct host_slots *slots, double start)
{
    return 1e-9 * slots->count * (double)slots->backend->slot_bytes[slots->kind] / (clock_seconds() - start);
}

static double time_tier(struct host_slots *slots, enum pass pass)
{
    double start = clock_seconds();
    for (int slot = 0; slot < slots->count; slot++)
        (pass == LOAD ? host_slots_load : host_slots_save)(slots, slot, slot);
    host_slots_bytes(slots, 0);
    return rate(slots, start);
}

static double time_pageable(const struct host_slots *slots, uint8_t *memory, enum pass pass)
{
    struct backend *backend = slots->backend;
    double start = clock_seconds();
    for (int slot = 0; slot < slots->count; slot++, memory += backend->slot_bytes[slots->kind]) {
        if (pass == LOAD)
            backend->ops->write_slot(backend, slots->kind, slot, memory);
        else
            backend->ops->read_slot(backend, slots->kind, slot, memory);
    }
    return rate(slots, start);
}

static bool measure(struct backend *backend, enum slot_kind kind, int count, struct error *err)
{
    static const char *const names[PASSES] = {"first save", "save", "load"};
    struct host_slots slots = {0};
    uint8_t *pageable = system_allocate(BYTES, "the benchmark", err);
    bool opened = pageable && host_slots_open(&slots, backend, kind, count, err);
    for (enum pass pass = 0; opened && count && pass < PASSES; pass++) {
        double tier = time_tier(&slots, pass);
        printf("{\"slot\": \"%s\", \"slot_bytes\": %zu, \"copy\": \"%s\", \"host_tier\": %.1f, \"pageable\": %.1f}\n",
               kind == SLOT_PAGE ? "page" : "state", backend->slot_bytes[kind], names[pass], tier,
               time_pageable(&slots, pageable, pass));
    }
    host_slots_close(&slots);
    if (pageable)
        system_free(pageable, BYTES);
    return opened;
}

static int slots_for(const struct backend *backend, enum slot_kind kind)
{
    return backend->slot_bytes[kind] ? (int)(BYTES / backend->slot_bytes[kind]) : 0;
}

static bool measure_both(struct backend *backend, struct error *err)
{
    struct memory_plan plan = {.max_rows = 1, .max_spans = 1, .max_outputs = 1, .context = PAGE_TOKENS};
    plan.pages = slots_for(backend, SLOT_PAGE), plan.states = slots_for(backend, SLOT_STATE);
    return backend->ops->reserve(backend, &plan, err) && measure(backend, SLOT_PAGE, plan.pages, err) &&
           measure(backend, SLOT_STATE, plan.states, err);
}

int main(int argc, char **argv)
{
    static const struct command command = {"host_tier", "MODEL", "Time copies to and from the host tier", NULL};
    struct model_flags flags = {0};
    struct arguments arguments = {.model = &flags, .min_operands = 1, .max_operands = 1};
    struct error err = {0};
    bool parsed = arguments_parse(&arguments, &command, argc - 1, argv + 1, &err);
    struct model *model = parsed ? model_load(arguments.operands[0], &flags.options, &err) : NULL;
    bool measured = model && measure_both(model->backend, &err);
    model_free(model);
    if (!measured)
        fprintf(stderr, "%s\n", err.message);
    return !measured;
}
