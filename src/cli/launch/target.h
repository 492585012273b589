/* The server that an agent is pointed at. */
#pragma once

#include "base/error.h"

struct target {
    const char *url; /* with no path */
    const char *api_key;
    char *model;
    int context;
};

/* Asks the server at `url` for its model and context, waiting while it loads. ERROR_NOT_FOUND when nothing listens
 * there. The caller frees `model`. */
bool target_probe(struct target *target, struct error *err);
