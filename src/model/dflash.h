/* DFlash and DFlash2: a few Qwen3 blocks that read the model's residual stream, and guess a block of tokens at once. */
#pragma once

#include "model/block_drafting.h"
#include "model/reader.h"

bool is_dflash(struct reader *reader);

/* Adds the drafter in the reader's checkpoint to the description of a model with so many blocks. */
void add_dflash(struct reader *reader, int model_blocks);
