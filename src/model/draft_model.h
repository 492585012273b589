/* A smaller model that drafts for a larger one with the same vocabulary. */
#pragma once

#include "model/description.h"

/* Checks that it can, and fits its tables and its head to a model with so many logits. */
bool draft_model_fit(struct description *draft, int vocabulary, struct error *err);

/* Whether it has recurrent layers. */
bool draft_model_has_state(const struct description *draft);
