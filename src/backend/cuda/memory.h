/* The planned memory: a step's scratch, and the pools of pages and states. These are back-end operations. */
#pragma once

#include "backend/cuda/device.h"

size_t memory_free_bytes(struct backend *backend);
size_t memory_scratch_bytes(struct backend *backend, const struct memory_plan *plan);
bool memory_reserve(struct backend *backend, const struct memory_plan *plan, struct error *err);
void memory_release(struct device *device);

void memory_copy_slot(struct backend *backend, enum slot_kind kind, int to, int from);
void memory_read_slot(struct backend *backend, enum slot_kind kind, int slot, void *bytes);
void memory_write_slot(struct backend *backend, enum slot_kind kind, int slot, const void *bytes);
