#include "base/turns.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/os.h"

/* Between its steps a model samples and schedules. Were the device given away each time, a model with short steps
 * would get one of them for each long step of another. */
static const double grace_seconds = 1e-3;

struct tenant {
    struct turns *turns;
    struct tenant *next;
    double last_turn; /* seconds */
    bool guest;
    /* Its user's alone. */
    int depth;
    double waited;
};

struct tenant *tenant_new(struct turns *turns)
{
    turns->tenants++;
    return xmemdup(&(struct tenant){.turns = turns}, 1, sizeof(struct tenant));
}

void tenant_free(struct tenant *tenant)
{
    if (!tenant)
        return;
    struct turns *turns = tenant->turns;
    pthread_mutex_lock(&turns->lock);
    if (turns->owner == tenant) {
        turns->owner = NULL;
        turns->in_use = false;
        pthread_cond_broadcast(&turns->changed);
    }
    turns->tenants -= !tenant->guest;
    pthread_mutex_unlock(&turns->lock);
    free(tenant);
}

static void set_end(struct turns *turns)
{
    turns->ends = turns->waiting ? turns->began + MIN(turns->waiting->last_turn, turns->quantum) : 0;
}

static void await_turn(struct turns *turns, struct tenant *tenant)
{
    struct tenant **end = &turns->waiting;
    while (*end)
        end = &(*end)->next;
    *end = tenant;
    tenant->next = NULL;
    set_end(turns);
    for (;;) {
        if (turns->in_use || turns->waiting != tenant) {
            pthread_cond_wait(&turns->changed, &turns->lock);
            continue;
        }
        double free_at = MIN(turns->ends, turns->last_left + grace_seconds);
        if (!turns->owner || clock_seconds() >= free_at)
            break;
        os_wait_until(&turns->changed, &turns->lock, free_at);
    }
    if (turns->owner)
        turns->owner->last_turn = turns->last_left - turns->began;
    turns->owner = tenant;
    turns->waiting = tenant->next;
    turns->began = clock_seconds();
    set_end(turns);
}

static void begin_use(struct tenant *tenant)
{
    struct turns *turns = tenant->turns;
    pthread_mutex_lock(&turns->lock);
    double now = clock_seconds();
    if (turns->owner != tenant || (turns->waiting && now >= turns->ends)) {
        await_turn(turns, tenant);
        tenant->waited += turns->began - now;
    }
    turns->in_use = true;
    pthread_mutex_unlock(&turns->lock);
}

static void end_use(struct turns *turns)
{
    pthread_mutex_lock(&turns->lock);
    turns->in_use = false;
    turns->last_left = clock_seconds();
    pthread_cond_broadcast(&turns->changed);
    pthread_mutex_unlock(&turns->lock);
}

void tenant_enter(struct tenant *tenant)
{
    if (tenant && !tenant->depth++)
        begin_use(tenant);
}

void tenant_leave(struct tenant *tenant)
{
    if (tenant && !--tenant->depth)
        end_use(tenant->turns);
}

bool tenant_is_wanted(const struct tenant *tenant)
{
    double ends = tenant ? atomic_load_explicit(&tenant->turns->ends, memory_order_relaxed) : 0;
    return ends && clock_seconds() >= ends;
}

void tenant_yield(struct tenant *tenant)
{
    if (!tenant)
        return;
    end_use(tenant->turns);
    begin_use(tenant);
}

void tenant_make_guest(struct tenant *tenant)
{
    if (!tenant)
        return;
    tenant->guest = true;
    tenant->turns->tenants--;
}

bool tenant_has_company(const struct tenant *tenant)
{
    return tenant && tenant->turns->tenants > 1;
}

double tenant_clock(const struct tenant *tenant)
{
    return clock_seconds() - (tenant ? tenant->waited : 0);
}
