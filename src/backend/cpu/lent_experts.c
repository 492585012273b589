#include "backend/cpu/lent_experts.h"

#include "backend/cpu/pager.h"
#include "backend/cpu/routed.h"

struct lent_experts {
    struct cpu *cpu;
    struct routed routed;
};

struct lent_experts *lent_experts_load(struct backend *backend, const struct experts_spec *spec, struct error *err)
{
    struct cpu *cpu = (struct cpu *)backend;
    struct lent_experts *lent = arena_take(&cpu->weights, sizeof *lent, err);
    if (!lent || !routed_load(cpu, &lent->routed, spec, err))
        return NULL;
    lent->cpu = cpu;
    struct carver measure = {0};
    routed_carve(&lent->routed, 1, &measure);
    AT_LEAST(cpu->needs.expert_bytes, measure.used);
    backend->weight_bytes = cpu->weights.taken_bytes;
    return lent;
}

static const struct packed_matrix *matrix_of(const struct lent_experts *lent, enum stack_role role)
{
    const struct network *stacks = &lent->routed.stacks;
    return role == STACK_GATE ? &stacks->gate : role == STACK_UP ? &stacks->up : &stacks->down;
}

struct panel_stack lent_experts_stack(const struct lent_experts *lent, enum stack_role role)
{
    const struct packed_matrix *matrix = matrix_of(lent, role);
    size_t panels = (size_t)lent->routed.count * (size_t)matrix->panel_count;
    struct panel_stack stack = {
        .panels = matrix->panels,
        .row_scales = matrix->row_scales,
        .bytes = panels * matrix->panel_bytes,
        .scale_bytes = matrix->row_scales ? panels * PANEL * sizeof(float) : 0,
        .panel_bytes = matrix->panel_bytes,
        .layout = matrix->layout,
        .rows = matrix->rows,
        .columns = matrix->columns,
        .panel_count = matrix->panel_count,
        .paged = matrix->paged != NULL,
    };
    if (layouts[matrix->layout].block) {
        struct coding coding = coding_of(matrix->layout);
        stack.sub_scales_offset = sub_scales_offset(coding);
        stack.codes_offset = codes_offset(coding);
        stack.run_bytes = run_bytes(coding);
        stack.block_bytes = block_bytes(coding);
    }
    return stack;
}

void lent_experts_fetch(struct lent_experts *lent, enum stack_role role)
{
    for (int expert = 0; expert < lent->routed.count; expert++)
        pager_want(lent->cpu->pager, matrix_of(lent, role), expert);
    pager_fetch(lent->cpu->pager, lent->cpu->pool);
}

void lent_experts_run(struct lent_experts *lent, int rows, float *input, struct expert_choice *choices, float *output,
                      size_t stride)
{
    struct cpu *cpu = lent->cpu;
    int used = lent->routed.used;
    struct routed_job job = routed_carve(&lent->routed, rows, &(struct carver){.base = cpu->scratch.experts});
    for (int pair = 0; pair < rows * used; pair++)
        job.choices[pair] = choices[pair / used * CHOICE_STRIDE + pair % used].index;
    job.out = (struct rows){output, stride};
    cpu->scratch.normed = (struct rows){input, stride};
    cpu->row_count = rows;
    routed_run(cpu, &lent->routed, &job);
    for (int pair = 0; pair < rows * used; pair++)
        choices[pair / used * CHOICE_STRIDE + pair % used].index = job.routing.places[pair];
}
