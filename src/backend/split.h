/* A GPU and the CPU as one back end, for a dense model that the GPU cannot hold. Each runs its stretches of the layers
 * in turn, and every page and state has a part on each. The embedding, the head and all after it must be the GPU's. */
#pragma once

#include "backend/backend.h"

/* Takes the GPU, which has no layers yet, and closes it on failure too. */
struct backend *split_open(struct backend *gpu, const struct backend_options *options, struct error *err);
