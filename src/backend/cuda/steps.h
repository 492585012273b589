/* Encoding, submitting and awaiting steps. These are back-end operations. */
#pragma once

#include "backend/cuda/device.h"

void steps_encode(struct backend *backend, struct step *step, struct layer *const *layers, int layer_count);
bool steps_submit(struct backend *backend, struct error *err);
bool steps_await(struct backend *backend, struct error *err);

/* Graphs hold addresses, so they go whenever memory moves. */
void steps_forget_graphs(struct device *device);
