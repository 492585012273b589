/* Finds a card, and chooses its kernels. */
#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/cuda.h"

struct card {
    int ordinal;
    struct cudaDeviceProp properties;
    int architecture; /* that its kernels were written for, which is older if the driver compiled them */
    bool has_desktop;
};

struct kernel_path {
    const char *name;
    bool integer;
    bool own_features; /* otherwise it keeps to what an Ampere GeForce has */
};

/* Also makes it the thread's current device. */
bool card_find(int ordinal, struct card *card, struct error *err);

/* `wanted` may be NULL. */
const struct kernel_path *card_path(const struct card *card, const char *wanted, struct error *err);

bool card_has_hopper_kernels(const struct card *card);
