/* Drafts with the model's multi-token prediction (MTP) head or a draft model: one small step for each
 * draft position, batched over all sequences. A back end that overlaps gets them all at once. */
#pragma once

#include "engine/drafter.h"
#include "model/model.h"

/* The model has draft layers. */
struct drafter *stepwise_drafter_new(struct model *model, int max_streams);
