#include "backend/cuda/panel_memory.h"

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
