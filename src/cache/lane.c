#include "cache/lane.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/system.h"

enum { RING_BYTES = 16 << 20, MIN_RING = 4, MAX_RING = 64 };

struct lane {
    struct disk *disk;
    void (*wake)(void *context);
    void *context;
    uint8_t *buffers; /* a page for each place in the ring; a state entry, which goes alone, lies over them all */
    struct transfer ring[MAX_RING];
    size_t ring_size;
    size_t popped; /* the engine thread's alone */
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    size_t submitted, finished;
    bool stopping;
};

static size_t ring_size_for(const size_t slot_bytes[2])
{
    return MIN(MAX(RING_BYTES / slot_bytes[SLOT_PAGE], MIN_RING), MAX_RING);
}

size_t lane_bytes(const size_t slot_bytes[2])
{
    return MAX(ring_size_for(slot_bytes) * slot_bytes[SLOT_PAGE], slot_bytes[SLOT_PAGE] + slot_bytes[SLOT_STATE]);
}

static void perform(struct disk *disk, struct transfer *t)
{
    switch (t->op) {
    case TRANSFER_FIND:
        t->position = disk_find(disk, t->prefix, t->first_page);
        break;
    case TRANSFER_TOUCH:
        t->first_page = disk_touch_pages(disk, t->prefix, 0);
        t->ok = disk_touch_state(disk, t->prefix, t->prefix->length);
        break;
    case TRANSFER_READ:
        t->ok = disk_read(disk, t->prefix, t->kind, t->position, t->bytes);
        break;
    case TRANSFER_WRITE:
        t->ok = disk_write(disk, t->prefix, t->kind, t->position, t->bytes);
        break;
    case TRANSFER_RECOUNT:
        disk_recount(disk);
        break;
    }
}

static struct transfer *await_work(struct lane *lane)
{
    pthread_mutex_lock(&lane->mutex);
    while (lane->finished == lane->submitted && !lane->stopping)
        pthread_cond_wait(&lane->changed, &lane->mutex);
    struct transfer *next = lane->finished < lane->submitted ? &lane->ring[lane->finished % lane->ring_size] : NULL;
    pthread_mutex_unlock(&lane->mutex);
    return next;
}

static void count_up(struct lane *lane, size_t *counter)
{
    pthread_mutex_lock(&lane->mutex);
    ++*counter;
    pthread_cond_broadcast(&lane->changed);
    pthread_mutex_unlock(&lane->mutex);
}

static void *run(void *argument)
{
    struct lane *lane = argument;
    for (struct transfer *transfer; (transfer = await_work(lane));) {
        perform(lane->disk, transfer);
        count_up(lane, &lane->finished);
        lane->wake(lane->context);
    }
    return NULL;
}

static void free_lane(struct lane *lane)
{
    pthread_mutex_destroy(&lane->mutex);
    pthread_cond_destroy(&lane->changed);
    system_free(lane->buffers, lane_bytes(lane->disk->slot_bytes));
    free(lane);
}

struct lane *lane_start(struct disk *disk, void (*wake)(void *context), void *context, struct error *err)
{
    uint8_t *buffers = system_allocate(lane_bytes(disk->slot_bytes), "the disk cache's transfers", err);
    if (!buffers)
        return NULL;
    struct lane *lane = xcalloc(1, sizeof *lane);
    *lane = (struct lane){.disk = disk, .wake = wake, .context = context, .buffers = buffers};
    lane->ring_size = ring_size_for(disk->slot_bytes);
    pthread_mutex_init(&lane->mutex, NULL);
    pthread_cond_init(&lane->changed, NULL);
    int code = pthread_create(&lane->thread, NULL, run, lane);
    if (code) {
        error_set(err, ERROR_FAILED, "cannot start the disk cache's thread: %s", strerror(code));
        free_lane(lane);
        return NULL;
    }
    return lane;
}

void lane_stop(struct lane *lane)
{
    pthread_mutex_lock(&lane->mutex);
    lane->stopping = true;
    pthread_cond_broadcast(&lane->changed);
    pthread_mutex_unlock(&lane->mutex);
    pthread_join(lane->thread, NULL);
    free_lane(lane);
}

bool lane_is_empty(const struct lane *lane)
{
    return lane->popped == lane->submitted;
}

struct transfer *lane_prepare(struct lane *lane, struct transfer transfer)
{
    bool state_in_flight = !lane_is_empty(lane) && lane->ring[lane->popped % lane->ring_size].kind == SLOT_STATE;
    size_t room = transfer.kind == SLOT_STATE || state_in_flight ? 1 : lane->ring_size;
    if (lane->submitted - lane->popped >= room)
        return NULL;
    size_t index = lane->submitted % lane->ring_size;
    transfer.bytes = lane->buffers + (transfer.kind == SLOT_STATE ? 0 : index * lane->disk->slot_bytes[SLOT_PAGE]);
    lane->ring[index] = transfer;
    return &lane->ring[index];
}

void lane_submit(struct lane *lane)
{
    count_up(lane, &lane->submitted);
}

const struct transfer *lane_finished(struct lane *lane)
{
    if (lane_is_empty(lane))
        return NULL;
    pthread_mutex_lock(&lane->mutex);
    bool finished = lane->popped < lane->finished;
    pthread_mutex_unlock(&lane->mutex);
    return finished ? &lane->ring[lane->popped % lane->ring_size] : NULL;
}

void lane_pop(struct lane *lane)
{
    lane->popped++;
}

void lane_wait(struct lane *lane, double deadline)
{
    pthread_mutex_lock(&lane->mutex);
    while (lane->popped == lane->finished && !lane_is_empty(lane) && clock_wait(&lane->changed, &lane->mutex, deadline))
        continue;
    pthread_mutex_unlock(&lane->mutex);
}
