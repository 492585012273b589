#include "cache/restore.h"

#include "base/alloc.h"

bool restore_begin(struct restore *restore, const int32_t *tokens, int count, int in_memory, int first_page)
{
    if (restore->busy)
        return false;
    while (lane_finished(restore->lane)) /* what a cancelled one left */
        lane_pop(restore->lane);
    if (!lane_is_empty(restore->lane))
        return false;
    prefix_set(&restore->prefix, restore->disk, xmemdup(tokens, count, sizeof *tokens), count);
    restore->busy = true;
    restore->damaged = false;
    restore->in_memory = in_memory;
    restore->target = 0;
    lane_prepare(restore->lane,
                 (struct transfer){.op = TRANSFER_FIND, .prefix = &restore->prefix, .first_page = first_page});
    lane_submit(restore->lane);
    return true;
}

static void request_reads(struct restore *restore)
{
    while (restore->requested < restore->target) {
        int position = MIN(restore->requested + PAGE_TOKENS, restore->target);
        bool with_state = position == restore->target && restore->disk->slot_bytes[SLOT_STATE];
        struct transfer read = {.op = TRANSFER_READ, .prefix = &restore->prefix, .position = position};
        read.kind = with_state ? SLOT_STATE : SLOT_PAGE;
        if (!lane_prepare(restore->lane, read))
            return;
        lane_submit(restore->lane);
        restore->requested = position;
    }
}

static void take_finding(struct restore *restore, const struct transfer *found)
{
    restore->busy = found->position >= restore->in_memory + RESTORE_MIN_GAIN;
    restore->target = found->position;
    restore->requested = MIN(found->first_page, (found->position - 1) / PAGE_TOKENS) * PAGE_TOKENS;
    lane_pop(restore->lane);
    if (restore->busy)
        request_reads(restore);
}

const struct transfer *restore_next(struct restore *restore, double deadline)
{
    while (restore->busy) {
        lane_wait(restore->lane, deadline);
        const struct transfer *next = lane_finished(restore->lane);
        if (!next)
            break;
        if (next->op == TRANSFER_FIND) {
            take_finding(restore, next);
            continue;
        }
        restore->damaged |= !next->ok;
        if (!restore->damaged)
            return next;
        /* The rest is of no use now, but reading it weeds out other bad files, which a writer would take for good. */
        restore_pop(restore);
    }
    return NULL;
}

void restore_pop(struct restore *restore)
{
    lane_pop(restore->lane);
    request_reads(restore);
    restore->busy = !lane_is_empty(restore->lane);
}

void restore_cancel(struct restore *restore)
{
    restore->busy = false;
}
