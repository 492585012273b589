/* The matrices of a feed-forward network, or of a stack of experts. */
#pragma once

#include "backend/cpu/project.h"

struct network {
    struct packed_matrix gate, up, down; /* an ungated one has no gate rows */
};

bool network_load(struct cpu *cpu, struct network *network, const struct gated_ffn_spec *spec, struct error *err);

/* The first half: all that comes before `down`. */
struct projection network_up(const struct network *network, struct rows out);
