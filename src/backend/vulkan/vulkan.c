#include "backend/vulkan/vulkan.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "backend/vulkan/internal.h"
#include "base/buffer.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/pool.h"

/* Goes up whenever a kernel's bits or a slot's layout change, since cached states outlive a release. */
enum { ARITHMETIC_VERSION = 1 };

enum {
    DRIVER_BYTES = 256 << 20,  /* for pipelines, command buffers and a step's tables */
    DESKTOP_BYTES = 512 << 20, /* for windows that are yet to open: Vulkan does not say which card drives a screen */
    VENDOR_NVIDIA = 0x10de,
    USUAL_TILED_FROM = 4096,
};

/* About a seventh of a second on an integrated GPU. Desktops reset a GPU whose submission takes 2. */
static const double usual_submission_work = 0x1p37;

static const char *const path_names[PATH_COUNT] = {"plain", "dot", "matrix"};

static size_t free_bytes(struct device *device)
{
    size_t bytes = memory_free_bytes(&vulkan_of(device)->memory);
    return bytes - MIN(bytes, DRIVER_BYTES);
}

static void release_block(struct vulkan *v)
{
    commands_flush(&v->commands);
    driver_note(&v->driver, v->driver.DeviceWaitIdle(v->driver.device));
    vulkan_forget_steps(v);
    memory_release_block(&v->memory);
    pool_free(v->packers);
    v->packers = NULL;
}

static uint8_t *allocate(struct device *device, size_t bytes, size_t scratch_bytes, struct error *err)
{
    struct vulkan *v = vulkan_of(device);
    release_block(v);
    uint8_t *block = memory_new_block(&v->memory, bytes, device->regions, err);
    if (!block)
        return NULL;
    if (scratch_bytes)
        commands_zero(&v->commands, memory_locate(&v->memory, block), scratch_bytes);
    commands_flush(&v->commands);
    return driver_check(&v->driver, "reserving memory", err) ? block : NULL;
}

static bool prepare(struct device *device, struct error *err)
{
    return vulkan_prepare_steps(vulkan_of(device), err);
}

/* Rows that cross to or from another device go through the host as one run, with the GPU's stride. */
static void copy_rows(struct vulkan *v, struct transfer t, bool to_device)
{
    struct vulkan *source = t.peer ? vulkan_of(t.peer) : to_device ? NULL : v;
    uint8_t *fetched = source ? xcalloc(t.count, t.from_stride) : NULL;
    uint8_t *sent = to_device ? xcalloc(t.count, t.to_stride) : NULL;
    if (source) {
        commands_download(&source->commands, fetched, memory_locate(&source->memory, t.from), t.count * t.from_stride);
        driver_note(&v->driver, source->driver.fault);
    }
    for (size_t i = 0; i < t.count; i++)
        memcpy((sent ? sent : (uint8_t *)t.to) + i * t.to_stride,
               (fetched ? fetched : (const uint8_t *)t.from) + i * t.from_stride, t.bytes);
    if (to_device)
        commands_upload(&v->commands, memory_locate(&v->memory, t.to), sent, t.count * t.to_stride);
    free(fetched);
    free(sent);
}

static void copy(struct device *device, struct transfer t)
{
    struct vulkan *v = vulkan_of(device);
    bool to_device = memory_is_in_block(&v->memory, t.to);
    if (!t.with_host)
        commands_copy(&v->commands, memory_locate(&v->memory, t.to), memory_locate(&v->memory, t.from), t.bytes);
    else if (t.to_stride)
        copy_rows(v, t, to_device);
    else if (to_device)
        commands_upload(&v->commands, memory_locate(&v->memory, t.to), t.from, t.bytes);
    else
        commands_download(&v->commands, t.to, memory_locate(&v->memory, t.from), t.bytes);
}

static struct rows rows_of(struct device *device, int value)
{
    const struct held_value *held = &vulkan_of(device)->values[value];
    return (struct rows){held->floats, (size_t)held->stride};
}

static void close_vulkan(struct device *device)
{
    struct vulkan *v = vulkan_of(device);
    if (v->driver.device) {
        release_block(v);
        v->driver.DestroyFence(v->driver.device, v->step_done, NULL);
        pipelines_close(&v->pipelines);
        commands_close(&v->commands, &v->memory);
        memory_close(&v->memory);
    }
    driver_close(&v->driver);
    for (int i = 0; device->graph && i < device->graph->weights_count; i++)
        if (device->graph->weights[i]->device == device->index)
            free(device->graph->weights[i]->loaded);
    free((char *)v->options.cache_folder);
    free(v->values);
    free(v->programs);
    free(v);
}

static const struct device_ops operations = {
    .close = close_vulkan,
    .supports = vulkan_supports,
    .load_weights = vulkan_load_weights,
    .load_vector = vulkan_load_vector,
    .compile = vulkan_compile,
    .plan_scratch = vulkan_plan_scratch,
    .free_bytes = free_bytes,
    .allocate = allocate,
    .prepare = prepare,
    .copy = copy,
    .rows_of = rows_of,
    .encode = vulkan_encode,
    .submit = vulkan_submit,
    .await = vulkan_await,
};

/* Vulkan leaves the last bits of exp, log and division to the device and its driver, so the name has both. */
static void name_arithmetic(struct vulkan *v, bool fuses)
{
    const struct adapter *adapter = &v->driver.adapter;
    const uint32_t numbers[] = {adapter->properties.vendorID, adapter->properties.deviceID,
                                adapter->properties.driverVersion};
    struct hash hash = hash_chain(hash_bytes(numbers, sizeof numbers), adapter->driver_id, sizeof adapter->driver_id);
    hash = hash_chain(hash, adapter->properties.pipelineCacheUUID, VK_UUID_SIZE);
    snprintf(v->device.arithmetic, sizeof v->device.arithmetic, "vulkan-%d-%s-%016llx%s", ARITHMETIC_VERSION,
             fuses ? "fused" : "unfused", (unsigned long long)hash.low, kv_suffix(v->kv_bits));
}

static bool choose_path(struct vulkan *v, const char *name, struct error *err)
{
    struct buffer choices = {0};
    bool found = false;
    for (enum product_path path = 0; path < PATH_COUNT; path++) {
        if (!v->driver.adapter.has_path[path])
            continue;
        buffer_printf(&choices, "%s%s", choices.length ? ", " : "", path_names[path]);
        /* Matrices multiply twice for each weight, and have been seen to win only on one vendor's GPUs. */
        bool pays = path != PATH_MATRIX || v->driver.adapter.properties.vendorID == VENDOR_NVIDIA;
        if (name ? !strcasecmp(name, path_names[path]) : pays)
            v->path = path, found = true;
    }
    if (!found)
        error_set(err, ERROR_INVALID, "this GPU cannot run the Vulkan kernels '%s'; choose from %s", name,
                  choices.data);
    buffer_free(&choices);
    return found;
}

static bool confirm_path(struct vulkan *v, struct error *err)
{
    bool agree = true;
    if (v->path == PATH_MATRIX && !is_software(&v->driver.adapter) && !vulkan_probe_matrices(v, &agree, err))
        return false;
    if (!agree) {
        log_warning("this driver's cooperative matrices give wrong sums, so prompts are read without them");
        v->path = PATH_DOT;
    }
    return true;
}

static bool start(struct vulkan *v, const struct backend_options *options, struct error *err)
{
    struct driver *vk = &v->driver;
    struct card_list cards = options->cards;
    if (!cards.count && v->options.card)
        vulkan_cards(cards.ordinals);
    int ordinal = cards.count || v->options.card ? cards.ordinals[v->options.card] : -1;
    if (!driver_choose(vk, ordinal, &v->options, err) || !choose_path(v, options->kernels, err))
        return false;
    bool discrete = is_discrete(&vk->adapter), fuses;
    v->device.can.unified = !discrete;
    v->memory = (struct memory){
        .driver = vk,
        .allocation_bytes = v->options.allocation_bytes ? v->options.allocation_bytes : vk->adapter.allocation_bytes,
        .limit = options->gpu_memory ? options->gpu_memory : SIZE_MAX,
        .spared = discrete && !options->gpu_memory ? DESKTOP_BYTES : 0,
    };
    if (times_named(&cards, ordinal) > 1)
        v->memory.limit = memory_free_bytes(&v->memory) / (size_t)times_named(&cards, ordinal);
    if (!driver_start(vk, v->path, err) || !commands_open(&v->commands, &v->memory, err) ||
        !pipelines_open(&v->pipelines, vk, err) || !vulkan_probe_arithmetic(v, &fuses, err) || !confirm_path(v, err))
        return false;
    name_arithmetic(v, fuses);
    snprintf(v->device.description, sizeof v->device.description, "%.100s, Vulkan, %s kernels",
             vk->adapter.properties.deviceName, path_names[v->path]);
    VkFenceCreateInfo fence = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    driver_note(vk, vk->CreateFence(vk->device, &fence, NULL, &v->step_done));
    v->preamble = commands_new(&v->commands);
    return driver_check(vk, "starting", err);
}

struct device *vulkan_open(const struct backend_options *options, const struct vulkan_options *own, struct error *err)
{
    struct vulkan *v = xcalloc(1, sizeof *v);
    v->device = (struct device){.ops = &operations,
                                .name = "vulkan",
                                .can = {.compact_forms = true, .reads_main_memory = true, .step_rows = GPU_STEP_ROWS}};
    v->threads = options->threads, v->kv_bits = kv_bits_of(options);
    v->options = *own;
    v->options.cache_folder = own->cache_folder ? xstrdup(own->cache_folder) : NULL;
    v->options.submission_work = own->submission_work > 0 ? own->submission_work : usual_submission_work;
    v->options.tiled_from = own->tiled_from ? own->tiled_from : USUAL_TILED_FROM;
    if (start(v, options, err))
        return &v->device;
    close_vulkan(&v->device);
    return NULL;
}

bool vulkan_usable(struct error *err)
{
    struct driver driver = {0};
    bool usable = driver_choose(&driver, -1, &(struct vulkan_options){0}, err);
    driver_close(&driver);
    return usable;
}

int vulkan_cards(int ordinals[MAX_CARDS])
{
    struct driver driver = {0};
    int count = driver_choose(&driver, -1, &(struct vulkan_options){0}, &(struct error){0})
                    ? driver_list_alike(&driver, ordinals)
                    : 0;
    driver_close(&driver);
    return count;
}

int vulkan_kernel_names(const struct backend_options *options, const char **names, int capacity)
{
    struct driver driver = {0};
    int count = 0, card = options->cards.count ? options->cards.ordinals[0] : -1;
    if (driver_choose(&driver, card, &(struct vulkan_options){.allows_software = true}, &(struct error){0}))
        for (enum product_path path = 0; path < PATH_COUNT && count < capacity; path++)
            if (driver.adapter.has_path[path])
                names[count++] = path_names[path];
    driver_close(&driver);
    return count;
}
