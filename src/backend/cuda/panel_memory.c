#include "backend/cuda/panel_memory.h"

#include <assert.h>
#include <stdlib.h>

#include "backend/compact_format.h"

static const uint32_t *upload_grid(struct gpu *gpu, struct panel_stack stack, struct error *err)
{
    const struct compact *form = stack.compact;
    int columns = form->point_columns, count = columns << form->index_bits;
    uint32_t *memory = gpu_allocate_weights(gpu, (size_t)count, err);
    if (!memory)
        return NULL;
    int8_t *values = xcalloc((size_t)count, 1);
    for (int i = 0; i < count; i++) {
        int size = form->grid[i / columns] >> i % columns * form->size_bits & ((1 << form->size_bits) - 1);
        values[i] = code_tables[layouts[stack.layout].table][form->offset + size];
    }
    gpu_note(gpu, cudaMemcpyAsync(memory, values, (size_t)count, cudaMemcpyHostToDevice, gpu->launch.stream));
    free(values);
    return memory;
}

bool add_panel_part(struct gpu *gpu, struct gpu_weights *weights, int source, struct panel_stack stack,
                    struct error *err)
{
    struct layout coding = layouts[stack.layout];
    struct panel_form form = {.index = stack.compact ? (int)(stack.compact - (coding.block ? compacts : fp8_compacts))
                                                     : NOT_COMPACT};
    assert(!stack.compact || !coding.block || fits_form(stack.layout, *stack.compact));
    if (coding.block)
        form.chunk_bytes = coded_columns(coding.block) / coding.block * stored_block_bytes(stack.compact, coding);
    if (stack.compact && stack.compact->grid) {
        const uint32_t **grid = &gpu->grids[form.index];
        if (!(form.grid = *grid = *grid ? *grid : upload_grid(gpu, stack, err)))
            return false;
    }
    weights->panels[weights->panel_parts++] = (struct panel_part){stack, weights->width, .form = form};
    weights->parts[source] = weights->width;
    weights->width += ROUND_UP(stack.panel_count * PANEL, PART_ROWS);
    return true;
}

struct gpu_weights carve_panels(const struct gpu_weights *like, int stack, struct carver *carver)
{
    struct gpu_weights weights = *like;
    for (int i = 0; i < weights.panel_parts; i++) {
        struct panel_stack *own = &weights.panels[i].stack;
        size_t panels = (size_t)stack * (size_t)own->panel_count;
        own->panels = carve(carver, panels, own->panel_bytes);
        own->row_scales = own->row_scales ? carve(carver, panels, PANEL * sizeof(float)) : NULL;
        own->biases = own->biases ? carve(carver, panels, PANEL * sizeof(float)) : NULL;
    }
    return weights;
}

static void send_array(struct gpu *gpu, struct panel_copy copy, const void *to, const void *from, size_t panel_bytes)
{
    size_t bytes = (size_t)copy.from->panel_count * panel_bytes;
    if (from)
        gpu_note(gpu, cudaMemcpyAsync((uint8_t *)to + (size_t)copy.to_first * bytes,
                                      (const uint8_t *)from + (size_t)copy.from_first * bytes,
                                      (size_t)copy.count * bytes, cudaMemcpyHostToDevice, copy.stream));
}

void send_panels(struct gpu *gpu, struct panel_copy copy)
{
    /* These two are not pinned, so the host would wait for the panels if they came later. */
    send_array(gpu, copy, copy.to->row_scales, copy.from->row_scales, PANEL * sizeof(float));
    send_array(gpu, copy, copy.to->biases, copy.from->biases, PANEL * sizeof(float));
    send_array(gpu, copy, copy.to->panels, copy.from->panels, copy.from->panel_bytes);
}
