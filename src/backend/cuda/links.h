/* Carries what queued steps made into the next step's batch, on the device, so that the host need not wait for it. */
#pragma once

#include "backend/cuda/kernels.h"

struct batch_link {
    const int32_t *from;
    int32_t *to;
    int32_t count;
    int32_t most; /* a higher word is lowered to this */
};

/* A step's, in device memory. */
struct batch_links {
    const struct batch_link *items;
    int count, longest;
};

/* A step's first kernel may start beside this one. It is an embedding, which reads tokens only after await_inputs. */
void launch_links(const struct launch *launch, struct batch_links links);
