#pragma once

#include "base/buffer.h"

/* Appends `text`, which is valid UTF-8, in Unicode's normalisation form C. */
void nfc_append(struct buffer *out, struct str text);
