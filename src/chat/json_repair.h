/* JSON as models write it, made strict. Numbers keep their digits, which a parser would round. */
#pragma once

#include "base/buffer.h"

/* Appends the one value that `text` spells, without white space. Also reads Python's True, False, None and single
 * quotes, raw control characters in strings, and trailing commas. On failure nothing is appended. */
bool json_repair(struct str text, struct buffer *out);
