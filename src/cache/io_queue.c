#include "cache/io_queue.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/os.h"
#include "base/system.h"

enum { RING_BYTES = 16 << 20, MIN_RING = 4, MAX_RING = 64 };

struct io_queue {
    struct disk *disk;
    void (*wake)(void *context);
    void *context;
    uint8_t *buffers; /* a page for each place in the ring; a state entry uses them all, so it is queued alone */
    struct backend *pinned_by; /* or NULL */
    struct io_request ring[MAX_RING];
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

size_t io_queue_bytes(const size_t slot_bytes[2])
{
    return MAX(ring_size_for(slot_bytes) * slot_bytes[SLOT_PAGE], slot_bytes[SLOT_PAGE] + slot_bytes[SLOT_STATE]);
}

static void perform(struct disk *disk, struct io_request *t)
{
    switch (t->op) {
    case IO_FIND:
        t->position = disk_find(disk, t->prefix, t->first_page, t->position);
        break;
    case IO_TOUCH:
        t->first_page = disk_touch_pages(disk, t->prefix, 0);
        t->state_stored = disk_touch_state(disk, t->prefix, t->prefix->length);
        t->result = disk_check_space(disk, t->prefix->length) ? DISK_OK : DISK_FAILED;
        break;
    case IO_READ:
        t->result = disk_read(disk, t->prefix, t->kind, t->position, t->bytes);
        break;
    case IO_WRITE:
        t->result = disk_write(disk, t->prefix, t->kind, t->position, t->bytes) ? DISK_OK : DISK_FAILED;
        break;
    case IO_RECOUNT:
        disk_recount(disk);
        break;
    }
}

static struct io_request *await_work(struct io_queue *queue)
{
    pthread_mutex_lock(&queue->mutex);
    while (queue->finished == queue->submitted && !queue->stopping)
        pthread_cond_wait(&queue->changed, &queue->mutex);
    struct io_request *next =
        queue->finished < queue->submitted ? &queue->ring[queue->finished % queue->ring_size] : NULL;
    pthread_mutex_unlock(&queue->mutex);
    return next;
}

static void count_up(struct io_queue *queue, size_t *counter)
{
    pthread_mutex_lock(&queue->mutex);
    ++*counter;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->mutex);
}

static void *run(void *argument)
{
    struct io_queue *queue = argument;
    for (struct io_request *request; (request = await_work(queue));) {
        perform(queue->disk, request);
        count_up(queue, &queue->finished);
        queue->wake(queue->context);
    }
    return NULL;
}

static void free_queue(struct io_queue *queue)
{
    pthread_mutex_destroy(&queue->mutex);
    pthread_cond_destroy(&queue->changed);
    if (queue->pinned_by)
        queue->pinned_by->ops->unpin(queue->pinned_by, queue->buffers);
    system_free(queue->buffers, io_queue_bytes(queue->disk->slot_bytes));
    free(queue);
}

struct io_queue *io_queue_start(struct disk *disk, struct backend *backend, void (*wake)(void *context), void *context,
                                struct error *err)
{
    uint8_t *buffers = system_allocate(io_queue_bytes(disk->slot_bytes), "the disk cache's buffers", err);
    if (!buffers)
        return NULL;
    struct io_queue *queue = xcalloc(1, sizeof *queue);
    *queue = (struct io_queue){.disk = disk, .wake = wake, .context = context, .buffers = buffers};
    queue->pinned_by = backend->ops->pin(backend, buffers, io_queue_bytes(disk->slot_bytes)) ? backend : NULL;
    queue->ring_size = ring_size_for(disk->slot_bytes);
    pthread_mutex_init(&queue->mutex, NULL);
    pthread_cond_init(&queue->changed, NULL);
    int code = os_start_thread(&queue->thread, run, queue);
    if (code) {
        error_set(err, ERROR_FAILED, "cannot start the disk cache's thread: %s", strerror(code));
        free_queue(queue);
        return NULL;
    }
    return queue;
}

void io_queue_stop(struct io_queue *queue)
{
    pthread_mutex_lock(&queue->mutex);
    queue->stopping = true;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->mutex);
    pthread_join(queue->thread, NULL);
    free_queue(queue);
}

bool io_queue_is_empty(const struct io_queue *queue)
{
    return queue->popped == queue->submitted;
}

struct io_request *io_queue_prepare(struct io_queue *queue, struct io_request request)
{
    bool state_in_flight =
        !io_queue_is_empty(queue) && queue->ring[queue->popped % queue->ring_size].kind == SLOT_STATE;
    size_t room = request.kind == SLOT_STATE || state_in_flight ? 1 : queue->ring_size;
    if (queue->submitted - queue->popped >= room)
        return NULL;
    size_t index = queue->submitted % queue->ring_size;
    request.bytes = queue->buffers + (request.kind == SLOT_STATE ? 0 : index * queue->disk->slot_bytes[SLOT_PAGE]);
    queue->ring[index] = request;
    return &queue->ring[index];
}

void io_queue_submit(struct io_queue *queue)
{
    count_up(queue, &queue->submitted);
}

const struct io_request *io_queue_finished(struct io_queue *queue)
{
    if (io_queue_is_empty(queue))
        return NULL;
    pthread_mutex_lock(&queue->mutex);
    bool finished = queue->popped < queue->finished;
    pthread_mutex_unlock(&queue->mutex);
    return finished ? &queue->ring[queue->popped % queue->ring_size] : NULL;
}

void io_queue_pop(struct io_queue *queue)
{
    queue->popped++;
}

void io_queue_wait(struct io_queue *queue, double deadline)
{
    pthread_mutex_lock(&queue->mutex);
    while (queue->popped == queue->finished && !io_queue_is_empty(queue) &&
           os_wait_until(&queue->changed, &queue->mutex, deadline))
        continue;
    pthread_mutex_unlock(&queue->mutex);
}
