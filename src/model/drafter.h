/* A model's own multi-token predictor: an input layer, one block with attention, and a head. */
#pragma once

#include "model/family.h"

/* A drafting head's `first_tokens`. Ids are roughly in order of frequency, and the whole head would cost more than the
 * rest of a guess. */
static inline int drafted_tokens(int vocabulary)
{
    enum { MOST = 65536 };
    return vocabulary > MOST ? MOST : 0;
}

/* Adds its layers after the model's head, if the checkpoint or an mtp-*.gguf file beside it has one. */
void add_drafter(struct reader *reader, const struct family *family);
