/* Safetensors files. The file is untrusted; nothing is read unchecked. */
#pragma once

#include "base/file.h"
#include "weights/tensor.h"

/* Adds the file's tensors, which point into it. `path` is for messages. */
bool safetensors_list(const char *path, const struct mapped_file *file, struct tensor_list *list, struct error *err);
