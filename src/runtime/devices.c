#include "runtime/devices.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "backend/cpu/cpu.h"
#include "backend/cuda/cuda.h"
#include "backend/vulkan/vulkan.h"
#include "base/file.h"
#include "base/log.h"
#include "cache/disk_folder.h"

static bool nvidia_gpu_present(void)
{
    return file_exists("/dev/nvidiactl") || file_exists("/proc/driver/nvidia/gpus");
}

static bool is_cpu_kernel_set(const char *kernels)
{
    const char *names[16];
    int count = cpu_kernel_names(names, 16);
    for (int i = 0; i < count; i++)
        if (!strcasecmp(kernels, names[i]))
            return true;
    return false;
}

static bool is_automatic(const struct backend_options *options)
{
    return !options->name || !strcasecmp(options->name, "auto");
}

static bool is_vulkan(const struct device *device)
{
    return !strcmp(device->name, "vulkan");
}

static struct device *open_vulkan(const struct backend_options *options, int card, struct error *err)
{
    char *folder = options->keeps_kernels ? folder_choose(options->cache_dir, &(struct error){0}) : NULL;
    struct device *device =
        vulkan_open(options, &(struct vulkan_options){folder, .allows_software = !is_automatic(options), card}, err);
    free(folder);
    return device;
}

static bool has_vulkan_gpu(void)
{
    return vulkan_may_find_gpu() && vulkan_usable(&(struct error){0});
}

static struct device *open_best(const struct backend_options *options, struct error *err)
{
    if (options->kernels && is_cpu_kernel_set(options->kernels))
        return cpu_open(options, err);
    struct error why_not;
    bool has_cuda = cuda_usable(&why_not);
    if (!has_cuda && has_vulkan_gpu()) {
        struct device *device = open_vulkan(options, 0, err);
        if (device || err->kind == ERROR_INVALID || options->cards.count)
            return device;
        log_warning("Roton is using the CPU: %s", err->message);
        return cpu_open(options, err);
    }
    if (has_cuda || options->cards.count)
        return cuda_open(options, 0, err);
    if (nvidia_gpu_present())
        log_warning("this machine has an NVIDIA GPU, but Roton is using the CPU: %s", why_not.message);
    return cpu_open(options, err);
}

/* An integrated GPU may be allowed only a part of main memory, and placement moves nothing off one. */
static bool holds_weights(struct device *device, const struct graph *graph, struct error *why)
{
    if (!device->can.unified || !is_vulkan(device))
        return true;
    struct demand demand = placement_demand(graph, 0);
    return demand.weights + demand.scratch < device->ops->free_bytes(device) ||
           failure(why, "it is larger than the GPU's share of main memory");
}

bool device_yields_to_cpu(struct device *device, struct graph *graph, const struct backend_options *options)
{
    struct error why;
    bool supported = !is_automatic(options) || holds_weights(device, graph, &why);
    device->graph = graph;
    for (int i = 0; supported && is_automatic(options) && !device->can.host_memory && i < graph->op_count; i++)
        supported = graph->ops[i].device == host_device(graph) || device->ops->supports(device, &graph->ops[i], &why);
    device->graph = NULL;
    if (!supported)
        log_warning("this model runs on the CPU: %s", why.message);
    return !supported;
}

struct device *device_open(const struct backend_options *options, struct error *err)
{
    if (is_automatic(options))
        return open_best(options, err);
    if (!strcasecmp(options->name, "cpu"))
        return cpu_open(options, err);
    if (!strcasecmp(options->name, "cuda"))
        return cuda_open(options, 0, err);
    if (!strcasecmp(options->name, "vulkan"))
        return open_vulkan(options, 0, err);
    error_set(err, ERROR_INVALID, "unknown back end '%s'; choose auto, cpu, cuda or vulkan", options->name);
    return NULL;
}

void device_close(struct device *device)
{
    for (struct device *next; device; device = next) {
        next = device->next_card;
        device->ops->close(device);
    }
}

static size_t room_of(struct device *device)
{
    return device->can.host_memory ? 0 : MAX(device->ops->free_bytes(device), 1);
}

/* A card that was not asked for by name, and cannot be opened, is done without. */
static bool add_cards(struct device *main, const struct graph *graph, const struct backend_options *options,
                      struct placement_limits *limits, struct error *err)
{
    int named = options->cards.count,
        available = named ? named : (is_vulkan(main) ? vulkan_cards : cuda_cards)((int[MAX_CARDS]){0});
    struct device *last = main;
    for (int i = 1, count = 1; i < available && (named || !placement_fits(graph, *limits)); i++) {
        if ((last->next_card = (is_vulkan(main) ? open_vulkan : cuda_open)(options, i, err)))
            limits->gpu_bytes[count++] = room_of(last = last->next_card);
        else if (named)
            return false;
        else
            log_warning("a GPU is left out: %s", err->message);
    }
    return true;
}

struct device *device_fit(struct device *device, const struct graph *graph, const struct backend_options *options,
                          struct placement_limits *limits, struct error *err)
{
    limits->gpu_bytes[MAIN_DEVICE] = room_of(device);
    bool splits = !device->can.host_memory && (options->cards.count > 1 || !placement_fits(graph, *limits));
    struct backend_options own = *options;
    if (splits && !is_vulkan(device) && !own.kernels) {
        own.kernels = "integer";
        if (!device->can.cpu_products) { /* it was opened on another path */
            device_close(device);
            if (!(device = cuda_open(&own, 0, err)))
                return NULL;
        }
    }
    limits->quick_grids = device->can.host_memory ? device->can.quick_grids : cpu_has_quick_grids();
    limits->cpu_products = device->can.cpu_products;
    limits->compact_forms = device->can.compact_forms;
    limits->unified = device->can.unified;
    limits->reads_main_memory = device->can.reads_main_memory;
    if (!splits || add_cards(device, graph, &own, limits, err))
        return device;
    device_close(device);
    return NULL;
}

bool device_is_gpu(const struct backend_options *options)
{
    if (!is_automatic(options))
        return !strcasecmp(options->name, "cuda") || !strcasecmp(options->name, "vulkan");
    return !(options->kernels && is_cpu_kernel_set(options->kernels)) &&
           (options->cards.count || cuda_usable(&(struct error){0}) || has_vulkan_gpu());
}

size_t device_free_bytes(const struct backend_options *options)
{
    struct device *device = device_open(options, &(struct error){0});
    if (!device)
        return 0;
    size_t bytes = device->ops->free_bytes(device);
    device->ops->close(device);
    return bytes;
}

int backend_kernel_names(const char *backend_name, const char **names, int capacity)
{
    if (!strcasecmp(backend_name, "vulkan"))
        return vulkan_kernel_names(&(struct backend_options){0}, names, capacity);
    return strcasecmp(backend_name, "cuda") ? cpu_kernel_names(names, capacity) : cuda_kernel_names(names, capacity);
}
