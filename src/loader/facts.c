#include "loader/facts.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/hash.h"
#include "chat/verdicts.h"
#include "hub/hub.h"
#include "loader/sight.h"
#include "model/description.h"
#include "runtime/placement.h"

static const unsigned task_capabilities[] = {
    [TASK_GENERATE] = CAN_COMPLETE, [TASK_EMBED] = CAN_EMBED, [TASK_RERANK] = CAN_RERANK};

unsigned facts_capabilities(unsigned of_weights, const struct service *service)
{
    if (!(of_weights & CAN_COMPLETE))
        return of_weights;
    return of_weights | (service->renderer ? CAN_CHAT : 0) | (service_can_think(service) ? CAN_THINK : 0) |
           (fim_is_supported(&service->text->fim) ? CAN_INSERT : 0);
}

struct model_facts facts_of_service(const struct service *service)
{
    const struct model *model = service->model;
    const struct backend *backend = model->backend;
    return (struct model_facts){
        .family = model->family,
        .gguf = !file_is_directory(service->path),
        .parameters = model->parameters,
        .hidden = model->hidden,
        .vocabulary = model->vocabulary,
        .max_context = model->max_context,
        .context = service->context,
        .capabilities = facts_capabilities(task_capabilities[model->task], service) |
                        (service_gives_verdicts(service) ? CAN_RERANK : 0) | (service->vision ? CAN_SEE : 0),
        .weight_bytes = backend->weight_bytes,
        .gpu_bytes = backend->can.host_memory ? 0 : backend->weight_bytes,
        .digest = {model->fingerprint[0], model->fingerprint[1]},
        .time = service->opened,
    };
}

static struct model_facts facts_of_files(const char *path, const struct description *description,
                                         const struct loader_options *options)
{
    struct graph graph = description_lower(description, (struct capabilities){.step_rows = CPU_STEP_ROWS});
    struct demand demand = placement_demand(&graph, options->model.backend.kv_bits);
    graph_free(&graph);
    struct stat status = {0};
    stat(path, &status);
    /* The weights' own fingerprint is known only once they have been read. */
    struct hash digest = hash_chain(hash_bytes(path, strlen(path)), &status.st_mtime, sizeof status.st_mtime);
    const struct pooling *pooling = description->pooling;
    int context = pooling ? pooling_context(pooling, description->max_context) : description->max_context;
    return (struct model_facts){
        .family = description->family,
        .gguf = !S_ISDIR(status.st_mode),
        .parameters = description->parameters,
        .hidden = description->hidden,
        .vocabulary = description->vocabulary,
        .max_context = description->max_context,
        .context = options->engine.context ? options->engine.context : context,
        .capabilities = task_capabilities[task_of(pooling)],
        .weight_bytes = demand.weights,
        .demand = demand,
        .digest = {digest.low, digest.high},
        .time = status.st_mtime,
    };
}

static void add_sight(const char *model, const char *path, const struct vision_options *options,
                      struct model_facts *facts)
{
    struct tower *tower;
    if (!sight_read(model, path, options, false, &tower, &(struct error){0}) || !tower)
        return;
    size_t bytes = tower_bytes(tower);
    facts->capabilities |= CAN_SEE;
    facts->demand.weights += bytes, facts->demand.compact += bytes;
    tower_free(tower);
}

bool facts_read(const char *model, const struct loader_options *options, struct model_facts *facts, struct error *err)
{
    struct model_options model_options = loader_model_options(options);
    char *path = hub_find(model, err);
    struct description *description = path ? description_read(path, &model_options, err) : NULL;
    if (description) {
        *facts = facts_of_files(path, description, options);
        add_sight(model, path, &options->vision, facts);
    }
    description_free(description);
    free(path);
    return description;
}
