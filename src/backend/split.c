#include "backend/split.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/cpu/cpu.h"
#include "base/alloc.h"

enum { GPU, CPU, PARTS };

struct split {
    struct backend base, *parts[PARTS];
    int hidden, cpu_layers;
    float *residual;
    struct step *step;
    struct layer *const *layers;
    int layer_count;
};

static struct split *split_of(struct backend *backend)
{
    return (struct split *)backend;
}

static void close_split(struct backend *backend)
{
    struct split *split = split_of(backend);
    for (int i = 0; i < PARTS; i++)
        split->parts[i]->ops->close(split->parts[i]);
    free(split->residual);
    free(split);
}

static struct layer *load_layer(struct backend *backend, const struct layer_spec *spec, struct error *err)
{
    struct split *split = split_of(backend);
    struct backend *gpu = split->parts[GPU], *cpu = split->parts[CPU], *home = spec->on_cpu ? cpu : gpu;
    struct layer *layer = home->ops->load_layer(home, spec, err);
    split->hidden = spec->hidden;
    split->cpu_layers += spec->on_cpu;
    snprintf(backend->arithmetic, sizeof backend->arithmetic, "%.80s+%dx%.20s", gpu->arithmetic, split->cpu_layers,
             cpu->arithmetic);
    backend->weight_bytes = gpu->weight_bytes + cpu->weight_bytes;
    backend->log_row_bytes = gpu->log_row_bytes + cpu->log_row_bytes;
    for (int kind = 0; kind < 2; kind++)
        backend->slot_bytes[kind] = gpu->slot_bytes[kind] + cpu->slot_bytes[kind];
    return layer;
}

/* The engine plans one memory. A byte of a part's is worth at least this many of that, whatever it is spent on. */
static double worth(const struct backend *whole, const struct backend *part)
{
    double least = INFINITY;
    for (int kind = 0; kind < 2; kind++)
        if (part->slot_bytes[kind])
            least = MIN(least, (double)whole->slot_bytes[kind] / (double)part->slot_bytes[kind]);
    return isinf(least) ? 1 : least;
}

/* Half of main memory is left to the cache's second tier. */
static size_t free_bytes(struct backend *backend)
{
    struct backend *gpu = split_of(backend)->parts[GPU], *cpu = split_of(backend)->parts[CPU];
    return (size_t)fmin((double)gpu->ops->free_bytes(gpu) * worth(backend, gpu),
                        (double)cpu->ops->free_bytes(cpu) / 2 * worth(backend, cpu));
}

static size_t scratch_bytes(struct backend *backend, const struct memory_plan *plan)
{
    struct backend *gpu = split_of(backend)->parts[GPU];
    return (size_t)((double)gpu->ops->scratch_bytes(gpu, plan) * worth(backend, gpu));
}

static bool reserve(struct backend *backend, const struct memory_plan *plan, struct error *err)
{
    struct split *split = split_of(backend);
    split->residual = xrealloc(split->residual, (size_t)plan->max_rows, (size_t)split->hidden * sizeof(float));
    return split->parts[GPU]->ops->reserve(split->parts[GPU], plan, err) &&
           split->parts[CPU]->ops->reserve(split->parts[CPU], plan, err);
}

static void encode(struct backend *backend, struct step *step, struct layer *const *layers, int layer_count)
{
    struct split *split = split_of(backend);
    split->step = step;
    split->layers = layers;
    split->layer_count = layer_count;
}

/* The whole step runs here, since each stretch needs the one before. */
static bool submit(struct backend *backend, struct error *err)
{
    struct split *split = split_of(backend);
    for (int first = 0, end = 0; first < split->layer_count; first = end) {
        struct backend *part = split->layers[first]->backend;
        while (end < split->layer_count && split->layers[end]->backend == part)
            end++;
        struct step stretch = *split->step;
        stretch.residual = end - first < split->layer_count ? split->residual : NULL;
        stretch.output_count = end < split->layer_count ? 0 : stretch.output_count;
        part->ops->encode(part, &stretch, split->layers + first, end - first);
        if (!part->ops->submit(part, err) || !part->ops->await(part, err))
            return false;
    }
    return true;
}

static bool await(struct backend *backend, struct error *err)
{
    (void)backend, (void)err;
    return true;
}

static void copy_slot(struct backend *backend, enum slot_kind kind, int to, int from)
{
    for (struct backend **part = split_of(backend)->parts; part < split_of(backend)->parts + PARTS; part++)
        (*part)->ops->copy_slot(*part, kind, to, from);
}

static void read_slot(struct backend *backend, enum slot_kind kind, int slot, void *bytes)
{
    struct backend *gpu = split_of(backend)->parts[GPU], *cpu = split_of(backend)->parts[CPU];
    gpu->ops->read_slot(gpu, kind, slot, bytes);
    cpu->ops->read_slot(cpu, kind, slot, (char *)bytes + gpu->slot_bytes[kind]);
}

static void write_slot(struct backend *backend, enum slot_kind kind, int slot, const void *bytes)
{
    struct backend *gpu = split_of(backend)->parts[GPU], *cpu = split_of(backend)->parts[CPU];
    gpu->ops->write_slot(gpu, kind, slot, bytes);
    cpu->ops->write_slot(cpu, kind, slot, (const char *)bytes + gpu->slot_bytes[kind]);
}

static const struct backend_ops operations = {
    .close = close_split,
    .load_layer = load_layer,
    .free_bytes = free_bytes,
    .scratch_bytes = scratch_bytes,
    .reserve = reserve,
    .encode = encode,
    .submit = submit,
    .await = await,
    .copy_slot = copy_slot,
    .read_slot = read_slot,
    .write_slot = write_slot,
};

struct backend *split_open(struct backend *gpu, const struct backend_options *options, struct error *err)
{
    struct backend *cpu =
        cpu_open(&(struct backend_options){.threads = options->threads, .kv_bytes = options->kv_bytes}, err);
    if (!cpu) {
        gpu->ops->close(gpu);
        return NULL;
    }
    struct split *split = xcalloc(1, sizeof *split);
    *split = (struct split){.base = {.ops = &operations, .name = "cuda+cpu"}, .parts = {gpu, cpu}};
    snprintf(split->base.description, sizeof split->base.description, "%.100s, and the %.48s", gpu->description,
             cpu->description);
    return &split->base;
}
