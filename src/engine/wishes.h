/* The places in a prompt at which a recurrent state is worth keeping. */
#pragma once

#include "engine/engine.h"

enum { WORTH_SHARING = 32 }; /* fewer tokens are not worth a checkpoint or a wait of their own */

struct wish {
    int position;
    unsigned flags; /* checkpoint_flags */
};

struct wishes {
    struct wish *items; /* ascending */
    size_t count, capacity;
    int head; /* where the system prompt and tools end, or 0 */
};

/* The prompt's resume points, its turn's one state for the disk, and fallbacks at least `spacing` apart. */
void wishes_for_request(struct wishes *wishes, const struct generation_request *request, int spacing);
void wishes_free(struct wishes *wishes);

/* Another prompt parts from this one at `position`. */
void wishes_add_fork(struct wishes *wishes, int position);

/* The index of the first wish at or after `position`. */
size_t wishes_from(const struct wishes *wishes, int position);
