#include "backend/cpu/panel_stack.h"

#include "backend/cpu/packed.h"
#include "base/alloc.h"

/* The rows of a source from `first` on. */
struct window {
    struct matrix_source source;
    int first;
};

static void read_window(const struct matrix_source *source, int row, struct matrix_row *out)
{
    const struct window *window = source->context;
    window->source.read_row(&window->source, window->first + row, out);
}

struct panel_stack panel_stack_plan(const struct matrix_source *source, int stack)
{
    struct packed_matrix matrix = packed_matrix_plan(source, stack);
    return (struct panel_stack){.panel_bytes = matrix.panel_bytes,
                                .layout = matrix.layout,
                                .panel_count = matrix.panel_count,
                                .compact = matrix.compact};
}

void panel_stack_pack(const struct matrix_source *source, int stack, int panel, uint8_t *bytes, float *row_scales,
                      float *biases)
{
    int rows = source->rows / stack, panel_count = DIVIDE_UP(rows, PANEL), first = panel % panel_count * PANEL;
    struct window window = {*source, panel / panel_count * rows + first};
    struct matrix_source own = {MIN(PANEL, rows - first), source->columns,           source->layout, read_window,
                                .context = &window,       .compact = source->compact};
    struct packed_matrix matrix = packed_matrix_plan(&own, 1);
    matrix.panels = own.rows < PANEL ? memset(bytes, 0, matrix.panel_bytes) : bytes;
    matrix.row_scales = source->row_scales ? row_scales : NULL;
    packed_matrix_fill(&matrix, &own, 0, own.rows);
    if (source->bias)
        memcpy(biases, source->bias + window.first, (size_t)own.rows * sizeof *biases);
}
