/* What one thread will read from memory in its next loops, and how much of that it has fetched into its cache.
 *
 * A core's bandwidth is lost whenever it has no reads in flight, so a thread fetches from these ranges while it waits
 * for others. They are only prefetched, so need not stay valid. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { READ_AHEAD_LOOPS = 2, READ_AHEAD_STEP = 256 };

struct read_range {
    const uint8_t *first;
    size_t size, fetched;
};

/* Each loop reads one range, or two at the same pace. Unused ranges are zeros. */
struct read_ahead {
    struct read_range ranges[READ_AHEAD_LOOPS][2];
    const void *origin; /* lets its maker tell whether a thread has this plan already */
};

/* Moves on to a new plan. A range that starts where an old one did keeps its count of fetched bytes. */
void read_ahead_renew(struct read_ahead *ahead, const struct read_ahead *plan);

/* The next READ_AHEAD_STEP bytes to fetch, which then count as fetched. NULL when none are left. */
const uint8_t *read_ahead_take(struct read_ahead *ahead);
