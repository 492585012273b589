/* The CUDA back end, for sm_80 and later. A build without nvcc has these functions too, and they say so. */
#pragma once

#include "backend/device.h"

/* When it is not, the error says why and how to fix it. */
bool cuda_usable(struct error *err);

/* Lists the GPUs that are new enough, and returns how many. */
int cuda_cards(int ordinals[MAX_CARDS]);

/* `index` counts the options' cards, or without any those of cuda_cards. */
struct device *cuda_open(const struct backend_options *options, int index, struct error *err);

/* The GPU paths that the first card can run. Returns how many. */
int cuda_kernel_names(const char **names, int capacity);
