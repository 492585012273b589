/* Model names to files, in the Hugging Face cache. */
#pragma once

#include "base/error.h"

/* Turns MODEL (a path, `org/repo`, `org/repo:Q4_K_M` or an alias) into the path of a GGUF file or a folder,
 * downloading what is missing. The caller frees it. */
char *hub_resolve(const char *model, struct error *err);
