/* A queue of disk requests with a thread that performs them in order, so that the engine thread never blocks on a file.
 * The requests use a fixed ring of buffers. */
#pragma once

#include "cache/disk.h"

struct io_request {
    enum io_op {
        IO_FIND,  /* disk_find from `first_page` and beyond `position`; sets `position` */
        IO_TOUCH, /* before a write: sets `first_page` to the first one missing, and `state_stored`; fails if no room */
        IO_READ,
        IO_WRITE,
        IO_RECOUNT,
    } op;
    const struct prefix *prefix; /* must not change until the request is popped */
    enum slot_kind kind;
    int position, first_page;
    uint8_t *bytes; /* set by io_queue_prepare: room for an entry of that kind */
    enum disk_result result;
    bool state_stored;
};

struct io_queue;

size_t io_queue_bytes(const size_t slot_bytes[2]);

/* `wake` is called on the queue's thread after each request. The back end pins the buffers, if it can. */
struct io_queue *io_queue_start(struct disk *disk, struct backend *backend, void (*wake)(void *context), void *context,
                                struct error *err);
/* Finishes what was submitted. */
void io_queue_stop(struct io_queue *queue);

/* Copies `request` into the ring and gives it a buffer; NULL when none is free. A state needs an empty queue. */
struct io_request *io_queue_prepare(struct io_queue *queue, struct io_request request);
void io_queue_submit(struct io_queue *queue);

/* The oldest request, if it has finished. */
const struct io_request *io_queue_finished(struct io_queue *queue);
void io_queue_pop(struct io_queue *queue);

bool io_queue_is_empty(const struct io_queue *queue);
/* Blocks until the oldest request has finished, if there is one, or until clock_seconds() reaches the deadline. */
void io_queue_wait(struct io_queue *queue, double deadline);
