/* The models that Ollama has already downloaded. Roton only reads them. */
#pragma once

#include "base/error.h"

#define OLLAMA_PREFIX "ollama:"

/* The GGUF file of a model as `ollama list` names it. The caller frees the path. */
char *ollama_find(const char *name, struct error *err);
