#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "backend/cuda/cuda.h"
#include "backend/vulkan/vulkan.h"
#include "base/alloc.h"
#include "base/file.h"
#include "base/system.h"
#include "cache/disk_folder.h"
#include "cli/commands.h"
#include "hub/name.h"
#include "runtime/devices.h"

#define GIB(bytes) ((double)(bytes) / (1 << 30))

enum { ENOUGH_FILES = 1024 };

/* Each leaves room for a long context. On a CPU, the cores must also keep replies coming at a useful speed. */
static const struct pick {
    const char *alias;
    double gpu_gib, host_gib;
    int threads;
} picks[] = {
    {"qwen3.5-27b", 22, INFINITY, 0}, {"qwen3.5-9b", 9.5, 15.5, 24}, {"qwen3.5-4b", 5, 7, 8},
    {"qwen3.5-2b", 3, 4, 4},          {"qwen3.5-0.8b", 0, 0, 0},
};

struct machine {
    struct system_limits limits;
    int threads;
    char gpu[sizeof((struct backend){0}).description]; /* empty when none is usable */
    size_t gpu_bytes;
    bool on_vulkan, integrated;
    struct error why_no_cuda, why_no_vulkan;
};

static void probe(struct machine *machine)
{
    *machine = (struct machine){.limits = system_probe("")};
    machine->threads = system_threads_for(&machine->limits);
    struct backend_options usual = {0};
    struct device *gpu = cuda_usable(&machine->why_no_cuda) ? cuda_open(&usual, 0, &machine->why_no_cuda) : NULL;
    if (!gpu && vulkan_may_find_gpu()) {
        gpu = vulkan_open(&usual, &(struct vulkan_options){0}, &machine->why_no_vulkan);
        machine->on_vulkan = gpu, machine->integrated = gpu && gpu->can.unified;
    }
    if (!gpu)
        return;
    memcpy(machine->gpu, gpu->description, sizeof machine->gpu);
    machine->gpu_bytes = gpu->ops->free_bytes(gpu);
    gpu->ops->close(gpu);
}

static bool suits(const struct pick *pick, const struct machine *machine)
{
    if (machine->gpu[0] && !machine->integrated) /* which is about as fast as the cores beside it */
        return GIB(machine->gpu_bytes) >= pick->gpu_gib;
    return GIB(machine->limits.available_memory) >= pick->host_gib && machine->threads >= pick->threads;
}

static const char *best_model(const struct machine *machine)
{
    const struct pick *pick = picks;
    while (!suits(pick, machine))
        pick++;
    return pick->alias;
}

/* The host's memory decides, since the GPU cannot run every family. A fifth more and 2 GiB leave room for a context. */
static void print_other_families(const struct machine *machine)
{
    const char *before = "Others   these fit in memory too:";
    for (const struct hub_alias *entry = hub_aliases; entry->alias; entry++) {
        if (entry->gib && 1.2 * entry->gib + 2 <= GIB(machine->limits.available_memory)) {
            printf("%s %s", before, entry->alias);
            before = "";
        }
    }
    if (!*before)
        putchar('\n');
}

static void print_cpu(const struct machine *machine)
{
    const char *names[16];
    int count = backend_kernel_names("cpu", names, COUNT_OF(names));
    printf("CPU      cores: %d, threads: %d", machine->limits.cores, machine->threads);
    if (isfinite(machine->limits.cpu_quota))
        printf(" (the cgroup's quota is %.1f cores)", machine->limits.cpu_quota);
    printf(", kernels:");
    for (int i = count - 1; i >= 0; i--)
        printf(" %s", names[i]);
    puts(count > 1 ? "" : "\nProblem  Roton has no vector kernels for this CPU, so it will be very slow");
    printf("Memory   %.1f GiB available of %.1f\n", GIB(machine->limits.available_memory),
           GIB(machine->limits.total_memory));
}

static void print_gpu(const struct machine *machine)
{
    if (machine->gpu[0])
        printf("GPU      %s, %.1f GiB free\n", machine->gpu, GIB(machine->gpu_bytes));
    else if (*machine->why_no_vulkan.message)
        printf("GPU      none is usable: %s\n", machine->why_no_vulkan.message);
    else
        puts("GPU      none was found");
    if ((!machine->gpu[0] || machine->on_vulkan) && file_exists("/dev/nvidiactl"))
        printf("Problem  this machine has an NVIDIA GPU that CUDA cannot use: %s\n", machine->why_no_cuda.message);
    const char *paths[3];
    int count = machine->on_vulkan ? backend_kernel_names("vulkan", paths, COUNT_OF(paths)) : (int)COUNT_OF(paths);
    if (count < (int)COUNT_OF(paths))
        printf("Note     the GPU, its driver or this build lacks %s, which can speed up prompts\n",
               count == 2 ? "cooperative matrices of bytes" : "integer dot products");
}

static void print_limits(void)
{
    struct error err;
    char *folder = folder_choose(NULL, &err);
    if (folder)
        printf("Cache    %s\n", folder);
    else
        printf("Problem  %s\n", err.message);
    free(folder);
    struct rlimit files;
    if (!getrlimit(RLIMIT_NOFILE, &files) && files.rlim_cur < ENOUGH_FILES)
        printf("Problem  only %d files may be open, which limits connections; raise it with ulimit -n\n",
               (int)files.rlim_cur);
}

static bool doctor(const struct command *command, int argc, char **argv, struct error *err)
{
    bool pick_only = false;
    const struct flag flags[] = {{"pick", FLAG_SWITCH, &pick_only, NULL, "print only the model that suits", 0, 0}, {0}};
    if (!arguments_parse(&(struct arguments){.flags = flags}, command, argc, argv, err))
        return false;
    struct machine machine;
    probe(&machine);
    if (pick_only) {
        puts(best_model(&machine));
        return true;
    }
    puts("Roton    " ROTON_VERSION);
    print_cpu(&machine);
    print_gpu(&machine);
    print_limits();
    printf("Model    %s suits this machine: roton serve %s\n", best_model(&machine), best_model(&machine));
    print_other_families(&machine);
    return true;
}

const struct command doctor_command = {"doctor", "", "Describe this machine, and pick a model for it", doctor};
