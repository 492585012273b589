/* Drafts with the model's own multi-token predictor: one small step for each guess, of all streams together. */
#pragma once

#include "engine/drafter.h"
#include "model/model.h"

/* The model has draft layers. */
struct drafter *mtp_drafter_new(struct model *model, int max_streams);
