/* A thread that does disk work for the engine thread, in order, on a fixed ring of buffers. */
#pragma once

#include "cache/disk.h"

struct transfer {
    enum transfer_op {
        TRANSFER_FIND,  /* disk_find from `first_page`; sets `position` */
        TRANSFER_TOUCH, /* sets `first_page` to the first one missing, and `ok` if the prefix's state is there */
        TRANSFER_READ,
        TRANSFER_WRITE,
        TRANSFER_RECOUNT,
    } op;
    const struct prefix *prefix; /* stays as it is until the transfer is popped */
    enum slot_kind kind;
    int position, first_page;
    uint8_t *bytes; /* set by lane_prepare: room for an entry of that kind */
    bool ok;
};

struct lane;

size_t lane_bytes(const size_t slot_bytes[2]);

/* `wake` is called on the lane's thread after each transfer. */
struct lane *lane_start(struct disk *disk, void (*wake)(void *context), void *context, struct error *err);
/* Finishes what was submitted. */
void lane_stop(struct lane *lane);

/* Copies `transfer` into the ring and gives it a buffer; NULL when there is none. A state needs an empty lane. */
struct transfer *lane_prepare(struct lane *lane, struct transfer transfer);
void lane_submit(struct lane *lane);

/* The oldest transfer, if it has finished. */
const struct transfer *lane_finished(struct lane *lane);
void lane_pop(struct lane *lane);

bool lane_is_empty(const struct lane *lane);
/* Blocks until the oldest transfer has finished, if there is one, or until clock_seconds() reaches the deadline. */
void lane_wait(struct lane *lane, double deadline);
