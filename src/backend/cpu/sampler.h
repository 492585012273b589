/* Sampling from one row of logits, by the rules in backend/sampling.h. */
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/sampling.h"

size_t sampler_bytes(int vocabulary);

/* `scratch` has sampler_bytes. */
struct sample_result sample(const struct float_kernels *floats, const float *logits, int vocabulary,
                            const struct sample_request *request, int position, void *scratch);
