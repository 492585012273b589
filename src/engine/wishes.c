#include "engine/wishes.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "cache/cache.h"

enum { DENSE_FALLBACKS = 8 }; /* before the end; then the spacing doubles each time that the distance does */

size_t wishes_from(const struct wishes *wishes, int position)
{
    size_t low = 0, high = wishes->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (wishes->items[middle].position < position)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void add(struct wishes *wishes, int position, unsigned flags)
{
    if (position <= 0)
        return;
    size_t index = wishes_from(wishes, position);
    if (index < wishes->count && wishes->items[index].position == position) {
        wishes->items[index].flags |= flags;
        return;
    }
    wishes->items = xgrow(wishes->items, &wishes->capacity, wishes->count + 1, sizeof *wishes->items);
    memmove(&wishes->items[index + 1], &wishes->items[index], (wishes->count++ - index) * sizeof *wishes->items);
    wishes->items[index] = (struct wish){position, flags};
}

static unsigned head_flags(const struct wishes *wishes, int position)
{
    return position <= wishes->head ? CHECKPOINT_SHARED | CHECKPOINT_DURABLE : 0;
}

/* The last wish that is less than `reach` before `position`, or at it. */
static const struct wish *wish_just_before(const struct wishes *wishes, int position, int reach)
{
    size_t after = wishes_from(wishes, position + 1);
    return after && wishes->items[after - 1].position > position - reach ? &wishes->items[after - 1] : NULL;
}

/* Prompts part anywhere in the head, as tools, dates and folders change, and otherwise mostly near their end.
 * The positions are on one grid, so that all prompts with this prefix wish for the same ones. */
static void add_fallbacks(struct wishes *wishes, int length, int spacing)
{
    for (int cell = 1; cell * spacing < length; cell++) {
        int position = cell * spacing, stride = 1;
        while (position > wishes->head && (length - position) / spacing >= DENSE_FALLBACKS * stride)
            stride *= 2;
        if (cell % stride == 0 && !wish_just_before(wishes, position, spacing / 2))
            add(wishes, position, head_flags(wishes, position));
    }
}

void wishes_for_request(struct wishes *wishes, const struct generation_request *request, int spacing)
{
    *wishes = (struct wishes){0};
    if (!spacing)
        return;
    int turn = request->token_count - 1; /* the last token is always run, for its logits */
    for (int i = 0; i < request->resume_point_count; i++) {
        struct resume_point point = request->resume_points[i];
        if (point.position >= request->token_count)
            continue;
        if (point.kind == RESUME_HEAD)
            wishes->head = point.position;
        if (point.kind == RESUME_REPLY)
            turn = point.position;
        unsigned flags = point.kind == RESUME_MESSAGE ? 0 : CHECKPOINT_EXPECTED;
        add(wishes, point.position, flags | head_flags(wishes, point.position));
    }
    if (request->callbacks)
        add(wishes, turn, CHECKPOINT_EXPECTED | CHECKPOINT_DURABLE);
    add_fallbacks(wishes, request->token_count, spacing);
}

void wishes_free(struct wishes *wishes)
{
    free(wishes->items);
}

void wishes_add_fork(struct wishes *wishes, int position)
{
    const struct wish *near = wish_just_before(wishes, position, WORTH_SHARING);
    if (near)
        position = near->position;
    add(wishes, position, CHECKPOINT_EXPECTED | head_flags(wishes, position));
}
