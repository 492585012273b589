#include "backend/cpu/read_ahead.h"

#include <string.h>

enum {
    MOST_BYTES = 128 << 10, /* more gains nothing, and crowds a core's cache */
    MOST_ROWS = 32,         /* with more, memory is not what a step waits for */
};

static void foresee(struct pool *pool, const struct sequel *sequel)
{
    int panels = 0;
    for (int i = 0; i < sequel->count; i++)
        panels += sequel->projections[i].matrix->panel_count;
    for (int thread = 0, first = 0, end; first < panels; thread++, first = end) {
        end = pool_first_task(pool, panels, thread + 1);
        int panel = first;
        const struct projection *projection = panel_owner(sequel->projections, &panel);
        const struct packed_matrix *matrix = projection->matrix, *second = projection->second;
        size_t size = (size_t)(end - first) * matrix->panel_bytes;
        pool_foresee(pool, thread, matrix->panels + (size_t)panel * matrix->panel_bytes,
                     second ? second->panels + (size_t)panel * second->panel_bytes : NULL,
                     MIN(size, (size_t)MOST_BYTES / (second ? 2 : 1)));
    }
}

void read_ahead_after(struct cpu *cpu, const struct projection *projections, int count, int rows)
{
    if (cpu->last_sequel) {
        memcpy(cpu->last_sequel->projections, projections, (size_t)count * sizeof *projections);
        cpu->last_sequel->count = count;
    }
    cpu->last_sequel = projections->matrix->sequel;
    if (rows <= MOST_ROWS)
        foresee(cpu->pool, cpu->last_sequel);
}
