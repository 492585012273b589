#include "vision/vision.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/log.h"
#include "base/turns.h"
#include "model/description.h"
#include "runtime/devices.h"
#include "runtime/placement.h"

/* Raise it when the same files come to give an image other embeddings, so that stored states are not reused. */
enum { VISION_VERSION = 1 };

static int patches_of_token(const struct tower *tower)
{
    return tower->merge * tower->merge;
}

static bool fits_beside(const struct tower *tower, const struct model *model, int context, size_t room)
{
    const struct backend *backend = model->backend;
    context = context ? context : MIN(model->max_context, USUAL_CONTEXT / 2);
    size_t pages = (size_t)DIVIDE_UP(context, PAGE_TOKENS) * backend->slot_bytes[SLOT_PAGE];
    struct memory_plan step = {backend->can.step_rows, 1, 1, .context = context};
    size_t scratch = backend->ops->scratch_bytes(model->backend, &step);
    return tower_bytes(tower) + pages + scratch + 8 * backend->slot_bytes[SLOT_STATE] <= room / 8 * 7;
}

static struct backend *open_backend(const struct tower *tower, struct backend_options options, struct error *err)
{
    struct device *device = device_open(&options, err);
    if (!device)
        return NULL;
    struct graph graph = description_lower(tower->description, device->can);
    if (!device_yields_to_cpu(device, &graph, &options))
        return runtime_open(device, &graph, &options, err);
    device->ops->close(device);
    graph_free(&graph);
    return open_backend(tower, (struct backend_options){"cpu", .threads = options.threads, .shared = true}, err);
}

static struct hash fingerprint_of(const struct vision *vision)
{
    struct buffer record = {0};
    const struct description *description = vision->tower->description;
    const struct layer_spec *attention = &description->layers[1]->spec;
    buffer_printf(&record, "%d %s %s %d %a %d", VISION_VERSION, vision->backend->arithmetic,
                  vision->tower->family->image_token, attention->attention.heads, attention->epsilon,
                  vision->tower->bidirectional);
    description_record(description, &record);
    struct hash hash = hash_bytes(record.data, record.length);
    buffer_free(&record);
    return hash;
}

static bool reserve(struct vision *vision, const struct model *model, size_t room, struct error *err)
{
    struct backend *backend = vision->backend;
    int tokens = vision->tower->max_view_tokens, patches = tokens * patches_of_token(vision->tower);
    struct memory_plan plan = {.max_rows = patches, .max_spans = 1, .max_outputs = tokens, .context = patches};
    size_t bytes = backend->weight_bytes + backend->ops->scratch_bytes(backend, &plan);
    if (backend->can.host_memory == model->backend->can.host_memory) {
        if (bytes >= room)
            return failure(err, "its tower needs %zu MiB, and %zu are free", bytes >> 20, room >> 20);
        vision->model_room = room - bytes;
    }
    return backend->ops->reserve(backend, &plan, err);
}

/* A GPU that holds the weights may still be unable to take the largest image. */
static bool start(struct vision *vision, const struct model *model, struct backend_options options, size_t room,
                  struct error *err)
{
    struct backend *backend = vision->backend = open_backend(vision->tower, options, err);
    if (backend && reserve(vision, model, room, err))
        return true;
    if (!backend || backend->can.host_memory)
        return false;
    log_info("Images are encoded on the CPU: %s", err->message);
    backend->ops->close(backend);
    vision->model_room = 0;
    options.name = "cpu", options.kernels = NULL;
    return start(vision, model, options, room, err);
}

static bool load(struct vision *vision, const struct model *model, const struct backend_options *options, int context,
                 struct error *err)
{
    struct tower *tower = vision->tower;
    if (tower->embedding_width != model->embedding_width || tower->family->grid_positions != model->grid_positions)
        return failure(err, "the tower in %s is another model's", tower->description->checkpoint->path);
    struct backend_options own = *options;
    own.kv_bits = 0;
    size_t room = model->backend->ops->free_bytes(model->backend);
    bool on_gpu = !model->backend->can.host_memory;
    bool needs_cpu = strcmp(model->backend->name, model->backend->device->name) != 0; /* it has layers there */
    bool crowded = on_gpu && !needs_cpu && !fits_beside(tower, model, context, room);
    if (crowded)
        log_info("The GPU has no room for the vision tower, so images are encoded on the CPU");
    if (on_gpu ? crowded || needs_cpu : device_is_gpu(&own))
        own.name = "cpu", own.kernels = NULL;
    if (!start(vision, model, own, room, err))
        return false;
    tenant_make_guest(vision->backend->tenant);
    vision->fingerprint = fingerprint_of(vision);
    description_free(tower->description);
    tower->description = NULL;
    return true;
}

struct vision *vision_open(struct tower *tower, const struct model *model, const struct backend_options *options,
                           int context, struct error *err)
{
    struct vision *vision = xcalloc(1, sizeof *vision);
    vision->tower = tower;
    if (load(vision, model, options, context, err))
        return vision;
    vision_close(vision);
    return NULL;
}

void vision_close(struct vision *vision)
{
    if (!vision)
        return;
    if (vision->backend)
        vision->backend->ops->close(vision->backend);
    tower_free(vision->tower);
    free(vision);
}

struct hash vision_key(const struct vision *vision, const struct image *image)
{
    struct image_layout layout = vision_layout(vision, image);
    int sizes[] = {layout.width, layout.height, vision->tower->longest_side};
    return hash_chain(hash_chain(vision->fingerprint, sizes, sizeof sizes), image->digest, sizeof image->digest);
}

static void copy_patch(const struct picture *view, int side, const int32_t *position, float *values)
{
    for (int y = 0; y < side; y++) {
        const uint8_t *bytes = picture_at(view, position[1] * side, position[0] * side + y);
        for (int i = 0; i < 3 * side; i++)
            *values++ = ((float)bytes[i] - 127.5f) / 127.5f;
    }
}

/* The patches of each token come together, since attention does not mind their order. */
bool vision_encode(struct vision *vision, const struct picture *view, float *embeddings, struct error *err)
{
    const struct tower *tower = vision->tower;
    int merge = tower->merge, joined = patches_of_token(tower), columns = view->width / (tower->patch * merge);
    size_t tokens = (size_t)columns * (size_t)(view->height / (tower->patch * merge));
    size_t patches = tokens * (size_t)joined, width = 3 * (size_t)tower->patch * (size_t)tower->patch;
    float *pixels = xcalloc(patches, width * sizeof *pixels);
    int32_t *positions = xcalloc(patches, ROPE_STREAMS * sizeof *positions);
    struct step_span span = {(int)patches, .state_in = NO_STATE, .state_out = NO_STATE, .rope_positions = positions};
    struct step step = {
        xcalloc(patches, sizeof *step.rows), &span, xcalloc(tokens, sizeof *step.outputs), span.row_count, 1,
        .output_count = (int)tokens};
    for (int i = 0; i < step.row_count; i++) {
        int32_t *position = positions + i * ROPE_STREAMS, token = i / joined;
        position[0] = token / columns * merge + i % joined / merge;
        position[1] = token % columns * merge + i % merge;
        copy_patch(view, tower->patch, position, pixels + (size_t)i * width);
        step.rows[i] = (struct step_row){.checkpoint = NO_STATE, .embedding = pixels + (size_t)i * width};
        step.outputs[token].row = i;
        step.outputs[token].hidden = embeddings + (size_t)token * (size_t)tower->embedding_width;
    }
    struct backend *backend = vision->backend;
    backend->ops->encode(backend, &step, PROGRAM_STEP);
    bool ran = backend->ops->submit(backend, err) && backend->ops->await(backend, err);
    free(step.rows);
    free(step.outputs);
    free(positions);
    free(pixels);
    return ran;
}
