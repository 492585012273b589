#include "base/read_ahead.h"

enum { STRIPE = 2048 };

void read_ahead_renew(struct read_ahead *ahead, const struct read_ahead *plan)
{
    struct read_ahead old = *ahead;
    *ahead = *plan;
    for (int loop = 0; loop < READ_AHEAD_LOOPS; loop++)
        for (int old_loop = 0; old_loop < READ_AHEAD_LOOPS; old_loop++)
            for (int i = 0; i < 2; i++)
                if (old.ranges[old_loop][i].first == ahead->ranges[loop][i].first)
                    ahead->ranges[loop][i].fetched = old.ranges[old_loop][i].fetched;
}

/* Every other stripe comes first. A kernel computes on those while it waits for the ones between, whereas memory would
 * be idle during a long stretch that is all in the cache. */
static size_t next_offset(const struct read_range *range)
{
    size_t stripe = range->fetched / STRIPE, pairs = range->size / STRIPE / 2;
    if (stripe < 2 * pairs)
        stripe = stripe < pairs ? 2 * stripe : 2 * (stripe - pairs) + 1;
    return stripe * STRIPE + range->fetched % STRIPE;
}

const uint8_t *read_ahead_take(struct read_ahead *ahead)
{
    for (int loop = 0; loop < READ_AHEAD_LOOPS; loop++) {
        struct read_range *range = ahead->ranges[loop], *other = range + 1;
        if (other->fetched < other->size && (other->fetched < range->fetched || range->fetched >= range->size))
            range = other;
        if (range->fetched < range->size) {
            const uint8_t *bytes = range->first + next_offset(range);
            range->fetched += READ_AHEAD_STEP;
            return bytes;
        }
    }
    return NULL;
}
