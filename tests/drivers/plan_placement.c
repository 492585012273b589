/* plan_placement MODEL none|q8 HOST_MIB float|integer [GPU_MIB...]
 * Prints where the weights would live, as JSON. With no GPU, that is on the CPU back end. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model/description.h"
#include "runtime/placement.h"

enum { FIRST_GPU = 5 };

int main(int argc, char **argv)
{
    struct error err;
    bool usable = argc >= FIRST_GPU && argc <= FIRST_GPU + MAX_CARDS;
    struct model_options options = {.quantize = usable && !strcmp(argv[2], "q8") ? QUANTIZE_Q8 : 0};
    struct description *description = usable ? description_read(argv[1], &options, &err) : NULL;
    if (!description)
        return 1;
    struct placement_limits limits = {.host_bytes = strtoull(argv[3], NULL, 10) << 20,
                                      .max_context = description->max_context,
                                      .cpu_products = !strcmp(argv[4], "integer"),
                                      .compact_forms = !strcmp(argv[4], "integer")};
    for (int i = FIRST_GPU; i < argc; i++)
        limits.gpu_bytes[i - FIRST_GPU] = strtoull(argv[i], NULL, 10) << 20;
    struct graph graph = description_lower(description, (struct capabilities){0});
    struct placement p = placement_plan(&graph, limits);
    printf("{\"experts\": %d, \"networks\": %d, \"projections\": %d, \"cached\": %f, \"cpu_layers\": %d, "
           "\"second_card\": %d, \"pages_experts\": %d}\n",
           p.offloaded_layers[OFFLOAD_EXPERTS], p.offloaded_layers[OFFLOAD_NETWORK], p.offloaded_layers[OFFLOAD_OTHER],
           p.cached_share, p.cpu_layers, p.card_layers[1], p.pages_experts);
    graph_free(&graph);
    description_free(description);
    return 0;
}
