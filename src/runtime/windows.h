/* The KV cache of sliding-window layers. A sequence keeps only its window, as a ring of pages inside its state, so the
 * cache checkpoints, stores and restores it as it does any state.
 *
 * A window page has the keys and values of PAGE_TOKENS positions, for all of a device's windowed pools. States are
 * padded to a whole number of such pages, so one table of page numbers can name those of any state, and the spare ones
 * that follow the last state. Kernels then read and write them just as they do ordinary pages.
 *
 * A span that stays in its state and adds few rows, as in decoding, writes straight into the ring. Any other writes to
 * spare pages, from which its checkpoints and its `state_out` are filled after the step. */
#pragma once

#include "backend/device.h"

/* Zero-initialised is that of a device with no such pools, for which all calls do nothing. */
struct windows {
    struct device *device;
    int window; /* the longest */
    size_t page_bytes;
    int ring_pages, state_pages; /* a ring is the last of its state's pages */
    uint8_t *states;
    int first_spare;
    int32_t *tables; /* [span][table_pages] */
    int table_pages;
};

/* Returns the bytes of a state whose recurrent pools take `recurrent_bytes`. */
size_t windows_init(struct windows *windows, struct device *device, int window, size_t page_bytes,
                    size_t recurrent_bytes);
void windows_free(struct windows *windows);

/* So many bytes must follow the plan's states. */
size_t windows_spare_bytes(const struct windows *windows, const struct memory_plan *plan);
void windows_reserve(struct windows *windows, const struct memory_plan *plan, uint8_t *states);

/* Sets each span's `window_pages`. */
void windows_map(struct windows *windows, struct step *step);

/* The copies that go before the step's ops, and after them. */
void windows_before_step(struct windows *windows, struct step *step);
void windows_after_step(const struct windows *windows, const struct step *step);

/* Gives the trunk's `state_out` the leaf's page. */
void windows_keep_leaf(const struct windows *windows, const struct step *step, int span);
