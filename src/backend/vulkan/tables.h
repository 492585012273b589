/* Describes a step to the kernels. Its tables lie where its shape alone puts them, so one recording serves every step
 * of that shape. What varies in size follows them: page tables, embeddings, edits and masks. */
#pragma once

#include "backend/vulkan/internal.h"

struct step_tables {
    uint64_t rows, turns, spans, outputs;
};

struct shape shape_of(const struct step *step, struct program program);
int rounded_replays(int count);

struct step_tables tables_at(const struct vulkan *v, struct shape shape);

/* At least what the second writes into `written_tables`. */
size_t tables_bytes(const struct vulkan *v, const struct step *step, struct shape shape);
size_t tables_write(const struct vulkan *v, const struct step *step, struct shape shape);

/* Of a pool within its page or its state. */
int pool_offset(const struct vulkan *v, const struct state_pool *pool);

static inline size_t hidden_results_offset(const struct vulkan *v)
{
    return (size_t)rounded_count(v->device.plan.max_outputs) * sizeof(struct sample_result);
}
