/* The flags of every command that loads a model. */
#pragma once

#include <limits.h>

#include "cli/settings/flag.h"
#include "engine/engine.h"

/* Zero-initialised has the defaults. */
struct model_flags {
    struct model_options options;
    int context;
    struct draft_options drafts;

    const char *quantize, *draft, *kv, *devices; /* as they were written, until model_flags_finish */
    char drafter[PATH_MAX];                      /* what `options.drafter` points to */
};

void model_flags_offer(struct model_flags *model, struct flag_table *table);

/* Turns the words into options, which downloads a drafter if need be. */
bool model_flags_finish(struct model_flags *model, struct error *err);
