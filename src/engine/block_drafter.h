/* Drafts with a model that guesses a whole block in one pass. */
#pragma once

#include "engine/drafter.h"
#include "model/model.h"

struct drafter *block_drafter_new(struct model *model);
